"""The supported model types, and which options of config.json each reads, refuses or ignores."""

import math
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Family:
    """What must be known about a model type before torch is imported."""

    module: str  # the family's module in disagg.models.families
    defaults: dict[str, Any]  # transformers' defaults, for options that a config may leave out
    reads: str = ""  # the options that the family reads beside `SHARED` and `defaults`
    only: dict[str, tuple[Any, ...] | None] = field(default_factory=dict)  # overrides `ONLY`
    aliases: dict[str, str] = field(default_factory=dict)  # maps another name of an option to ours
    embedding: str = "model.embed_tokens"  # the embedding's module name in the checkpoint
    ignores: str = ""  # the options that change no answer of this family, beside `INERT`
    nullable: str = ""  # the options for which null does not stand for the default
    # If a config lists no `layer_types`, each `interval`-th layer is full attention, and the others are of
    # the kind `between`. The option `full_attention_interval` overrides `interval`, if the family reads it.
    between: str = "linear_attention"
    interval: float = 1
    # The class that `AutoTokenizer` picks if the files name none, and the values of `model_type` for which it
    # picks that class whatever the files name. The default class keeps the rules of tokenizer.json.
    tokenizer: str = "TokenizersBackend"
    forces_tokenizer: str = ""
    # If the family's module has a `prediction_layer`: a tensor that only checkpoints with that layer have.
    prediction: str = ""
    float16: bool = True  # False if the trained models' activations overflow float16

    @property
    def has_rope_by_kind(self) -> bool:
        """Whether the sliding layers have a RoPE of their own."""
        return "rope_local_base_freq" in self.defaults


def family_of(model_type: object) -> Family | None:
    """Returns the family of a config's `model_type`, or None if that type is not supported."""
    return FAMILIES.get(str(model_type).removesuffix("_text"))


ROPE = """
    rope_type rope_theta partial_rotary_factor factor original_max_position_embeddings low_freq_factor
    high_freq_factor attention_factor beta_fast beta_slow truncate mscale mscale_all_dim
"""
SHARED = f"""
    vocab_size hidden_size intermediate_size num_hidden_layers layer_types num_attention_heads
    num_key_value_heads head_dim max_position_embeddings rms_norm_eps tie_word_embeddings {ROPE}
"""
# Options that are ignored: those of training, other runtimes, generation, and layers that change no answer.
INERT = """
    _name_or_path _attn_implementation_autoset architectures auto_map model_type transformers_version
    transformers.js_config is_llama_config unsloth_fixed unsloth_version dtype torch_dtype use_cache
    return_dict output_attentions output_hidden_states output_router_logits chunk_size_feed_forward id2label
    label2id problem_type bos_token_id eos_token_id pad_token_id initializer_range pretraining_tp
    attention_dropout hidden_dropout router_aux_loss_coef rescale_prenorm_residual time_step_floor
    time_step_max time_step_min num_logits_to_keep use_mamba_kernels chunk_size mamba_chunk_size expand
    mamba_d_head norm_eps residual_in_fp32 mamba_ssm_dtype mamba_ssm_cache_dtype moe_shared_expert_overlap
    max_window_layers rope_scaling rope_parameters type mrope_interleaved mrope_section text_config
    vision_config language_model_only image_token_id video_token_id vision_start_token_id
    vision_end_token_id mtp_num_hidden_layers mtp_use_dedicated_embeddings mtp_hybrid_override_pattern
    mtp_layers_block_type num_nextn_predict_layers
"""
# Options that change the computation, each with the values that are implemented. A null in config.json is
# always accepted. None in place of the tuple accepts any value.
ONLY: dict[str, tuple[Any, ...] | None] = {
    "quantization": (),
    "per_layer_config": (),
    "dual_chunk_attention_config": (),
    "attention_chunk_size": (),
    "sliding_window": (),
    "use_sliding_window": (False,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "clip_qkv": (),
    "alibi": (False,),
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "add_cross_attention": (False,),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "rope_interleaved": (False,),
    "mscale": (),
    "mscale_all_dim": (),
    "partial_rotary_factor": (1,),
    "rope_type": ("default", "linear", "llama3", "yarn"),
}

_QWEN = {"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 10000.0}
_LLAMA = _QWEN | {"max_position_embeddings": 2048}
_GATED = _QWEN | {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_GATED_MOE = _GATED | {"norm_topk_prob": True}
_EXPERTS = """
    num_experts num_experts_per_tok moe_intermediate_size norm_topk_prob mlp_only_layers decoder_sparse_step
"""
_DELTA = "attention_bias full_attention_interval linear_num_key_heads linear_num_value_heads"
_DELTA_EXPERTS = f"{_DELTA} {_EXPERTS} shared_expert_intermediate_size"
# Qwen's `sliding_window` may have any value, because it has no effect without `use_sliding_window`.
_QWEN_ONLY: dict[str, tuple[Any, ...] | None] = {"sliding_window": None, "attention_bias": None}
_GATED_ONLY = _QWEN_ONLY | {
    "attn_output_gate": (True,),
    "output_gate_type": ("silu", "swish"),
    "partial_rotary_factor": (0.125, 0.25, 0.5, 0.75, 1),
}
_LOCAL_EXPERTS = {"num_local_experts": "num_experts"}
_QWEN_MTP = "mtp.norm.weight"

FAMILIES = {
    "llama": Family("llama", _LLAMA, "attention_bias mlp_bias", {"attention_bias": None, "mlp_bias": None}),
    "qwen2": Family("qwen2", _QWEN, only=_QWEN_ONLY, tokenizer="Qwen2Tokenizer", forces_tokenizer="qwen2"),
    "qwen3": Family(
        "qwen3", _QWEN | {"head_dim": 128}, "attention_bias", _QWEN_ONLY, tokenizer="Qwen2Tokenizer"
    ),
    "qwen3_moe": Family(
        "qwen3", _QWEN, f"attention_bias {_EXPERTS}", _QWEN_ONLY, _LOCAL_EXPERTS, tokenizer="Qwen2Tokenizer"
    ),
    "qwen3_next": Family(
        "qwen3_5",
        _GATED_MOE,
        _DELTA_EXPERTS,
        _GATED_ONLY,
        _LOCAL_EXPERTS,
        interval=4,
        tokenizer="Qwen2Tokenizer",
        prediction=_QWEN_MTP,
    ),
    "qwen3_5": Family(
        "qwen3_5",
        _GATED,
        _DELTA,
        _GATED_ONLY | {"mlp_only_layers": None},
        interval=4,
        tokenizer="Qwen3_5Tokenizer",
        forces_tokenizer="qwen3_5",
        prediction=_QWEN_MTP,
    ),
    "qwen3_5_moe": Family(
        "qwen3_5",
        _GATED_MOE,
        _DELTA_EXPERTS,
        _GATED_ONLY | {"norm_topk_prob": (True,)},
        _LOCAL_EXPERTS,
        interval=4,
        tokenizer="Qwen3_5Tokenizer",
        forces_tokenizer="qwen3_5_moe qwen3_5_moe_text",
        prediction=_QWEN_MTP,
    ),
    "nemotron_h": Family(
        "nemotron_h",
        {
            "max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            "head_dim": 128,
            "n_groups": 8,
            "conv_kernel": 4,
            "use_conv_bias": True,
            "routed_scaling_factor": 1.0,
            "n_group": 1,
            "topk_group": 1,
            "norm_topk_prob": True,
        },
        """
        mlp_bias use_bias mamba_num_heads mamba_head_dim ssm_state_size time_step_limit n_routed_experts
        num_experts_per_tok moe_intermediate_size moe_shared_expert_intermediate_size moe_latent_size
        """,
        {
            "mlp_bias": None,
            "mamba_proj_bias": (False,),
            "mlp_hidden_act": ("relu2",),
            "mamba_hidden_act": ("silu", "swish"),
            "n_shared_experts": (1,),
        },
        {
            "layer_norm_epsilon": "rms_norm_eps",
            "attention_head_dim": "head_dim",
            "hybrid_override_pattern": "layer_types",
            "layers_block_type": "layer_types",
            "mamba_n_groups": "n_groups",
            "mamba_d_conv": "conv_kernel",
            "mamba_dt_limit": "time_step_limit",
            "mamba_conv_bias": "use_conv_bias",
        },
        embedding="model.embeddings",
        prediction="mtp.layers.0.enorm.weight",
    ),
    "granitemoehybrid": Family(
        "granitemoehybrid",
        _LLAMA
        | {
            "embedding_multiplier": 1.0,
            "logits_scaling": 1.0,
            "residual_multiplier": 1.0,
            "attention_multiplier": 1.0,
            "num_local_experts": 8,
            "mamba_n_groups": 1,
            "mamba_d_conv": 4,
            "mamba_expand": 2,
            "mamba_conv_bias": True,
        },
        """
        attention_bias position_embedding_type mamba_n_heads mamba_d_state mamba_proj_bias time_step_limit
        num_experts_per_tok shared_intermediate_size
        """,
        {
            "attention_bias": None,
            "position_embedding_type": ("nope", "rope"),
            "normalization_function": ("rmsnorm",),
        },
        {"layers_block_type": "layer_types"},
        interval=math.inf,
        forces_tokenizer="granitemoehybrid",
    ),
    "gemma3": Family(
        "gemma3",
        {
            "vocab_size": 262208,
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_hidden_layers": 26,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-6,
            "tie_word_embeddings": True,
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
            "rope_theta": 1000000.0,
            "rope_local_base_freq": 10000.0,
        },
        "attention_bias full_attention_interval",
        {
            "attention_bias": None,
            "sliding_window": None,
            "hidden_act": None,  # transformers reads only `hidden_activation`
            "hidden_activation": ("gelu_pytorch_tanh",),
            "use_bidirectional_attention": (False,),
        },
        {"sliding_window_pattern": "full_attention_interval"},
        ignores="""
        _sliding_window_pattern cache_implementation mm_tokens_per_image boi_token_index eoi_token_index
        image_token_index
        """,
        nullable="sliding_window",
        between="sliding_attention",
        interval=6,
        tokenizer="GemmaTokenizer",
        float16=False,
    ),
    "deepseek_v3": Family(
        "deepseek_v3",
        {
            "max_position_embeddings": 4096,
            "rms_norm_eps": 1e-6,
            "rope_theta": 10000.0,
            "rope_interleave": True,
            "q_lora_rank": 1536,
            "kv_lora_rank": 512,
            "head_dim": 64,
            "qk_nope_head_dim": 128,
            "v_head_dim": 128,
            "first_k_dense_replace": 3,
            "n_shared_experts": 1,
            "routed_scaling_factor": 2.5,
            "n_group": 8,
            "topk_group": 4,
            "norm_topk_prob": True,
        },
        "attention_bias n_routed_experts num_experts_per_tok moe_intermediate_size",
        {
            "attention_bias": None,
            "mscale": None,
            "mscale_all_dim": None,
            "scoring_func": ("sigmoid",),
            "topk_method": ("noaux_tc",),
            "moe_layer_freq": (1,),
        },
        {"qk_rope_head_dim": "head_dim", "num_local_experts": "n_routed_experts"},
        ignores="qk_head_dim num_mtp_layers ep_size aux_loss_alpha seq_aux",
        nullable="q_lora_rank rope_interleave norm_topk_prob n_shared_experts",
    ),
}
