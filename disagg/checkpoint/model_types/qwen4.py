"""Qwen4: dense, with experts, and its experimental predecessor with experts."""

from dataclasses import replace

from disagg.checkpoint.model_types.family import USUAL_DEFAULTS, Family
from disagg.checkpoint.model_types.towers import QWEN3_5, QWEN4

_DEFAULTS = USUAL_DEFAULTS | {
    "max_position_embeddings": 32768,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "hc_count": 4,
    "hc_lowrank": 320,
}
_INDEXER = {
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
_MIXTURE_DEFAULTS = _DEFAULTS | {
    "norm_topk_prob": True,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "ngram_vocab_size_base": 20_000_000,
    "make_ngram_vocab_size_divisible_by": 128,
}
_DENSE = Family(
    "qwen4",
    _DEFAULTS | _INDEXER | {"indexer_n_heads": 16},
    """
    attention_bias full_attention_interval linear_num_key_heads linear_num_value_heads output_gate_type
    indexer_n_heads indexer_kv_heads indexer_head_dim indexer_budget indexer_compress_ratio
    """,
    {
        "attention_bias": None,
        "attn_output_gate": (True,),
        "output_gate_type": ("sigmoid", "silu", "swish"),
        "partial_rotary_factor": (0.125, 0.25, 0.5, 0.75, 1),
        "indexer_kv_heads": (1,),
    },
    ignores="mtp",
    interval=4,
    layer_aliases=dict.fromkeys(("indexed_attention", "qwen_sparse_attention"), "full_attention"),
    tokenizer="Qwen3_5Tokenizer",
    tower=QWEN4,
)
_MIXTURE = replace(
    _DENSE,
    defaults=_MIXTURE_DEFAULTS | _INDEXER | {"indexer_n_heads": 4},
    # N-grams end at `eos_token_id`.
    reads=f"""
    {_DENSE.reads} num_experts num_experts_per_tok moe_intermediate_size shared_expert_intermediate_size
    mlp_only_layers decoder_sparse_step ple_layer_ids ple_embed_dim eos_token_id
    """,
    only=_DENSE.only
    | {
        "mlp_only_layers": ([],),
        "decoder_sparse_step": (1,),
        "ple_embedding_dtype": ("bfloat16", "float8_e4m3fn"),
    },
    aliases={"num_local_experts": "num_experts"},
    # The weights hold the multipliers that `seed` gave, and show how many shards a table has.
    ignores="mtp num_mtp_layers mtp_layer_types number_of_conv_states seed split_ngram_parts",
)

ROWS = {
    "qwen4": _DENSE,
    "qwen4_moe": _MIXTURE,
    "qwen4_exp": replace(_MIXTURE, defaults=_MIXTURE_DEFAULTS, forces_tokenizer="qwen4_exp", tower=QWEN3_5),
}
