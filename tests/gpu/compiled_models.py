"""The published models whose kernels `compiling.py` compiles, and the ways in which it serves them."""

from tests.gpu import published


def gemma3(hidden, inner, heads, kv_heads, head_dim, window):
    """Two layers, one of each kind, launch all the kernels that the whole model does."""
    return {
        "model_type": "gemma3_text",
        "num_hidden_layers": 2,
        "sliding_window_pattern": 2,
        "vocab_size": 262144,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "sliding_window": window,
    }


def gemma4(hidden, inner, heads, kv_heads, global_kv_heads=None):
    """A sliding layer and a full one. The heads' widths and the vocabulary are the config's defaults."""
    return {
        "model_type": "gemma4_text",
        "num_hidden_layers": 2,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "attention_k_eq_v": bool(global_kv_heads),
        "num_global_key_value_heads": global_kv_heads,
        "hidden_size_per_layer_input": 0,
        "sliding_window": 1024,
        "final_logit_softcapping": 30.0,
    }


MODELS = published.MODELS | {
    "gemma-3-1b": gemma3(1152, 6912, 4, 1, 256, 512),
    "gemma-3-27b": gemma3(5376, 21504, 32, 16, 128, 1024),
    "gemma-3-default": gemma3(2304, 9216, 8, 4, 256, 4096),  # transformers' default sizes
    "gemma-4-E2B": gemma4(1536, 6144, 8, 1)
    | {
        "num_hidden_layers": 4,
        "layer_types": 2 * ["sliding_attention", "full_attention"],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 256,
    },
    "gemma-4-26B-A4B": gemma4(2816, 2112, 16, 8, global_kv_heads=2)
    | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    "gemma-4-31B": gemma4(5376, 21504, 32, 16, global_kv_heads=4),
    # The other sizes of gpt-oss are the config's defaults.
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 2, "num_local_experts": 32},
    "gpt-oss-120b": {"model_type": "gpt_oss", "num_hidden_layers": 2},
    "DeepSeek-V3": {  # the sizes of its latents are the config's defaults
        "model_type": "deepseek_v3",
        "num_hidden_layers": 2,
        "first_k_dense_replace": 1,
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_attention_heads": 128,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
    },
    "GLM-5.2": {  # the sizes of its latents and indexer are the config's defaults
        "model_type": "glm_moe_dsa",
        "num_hidden_layers": 2,
        "first_k_dense_replace": 1,
        "index_topk_pattern": "FS",
        "vocab_size": 154880,
        "hidden_size": 6144,
        "intermediate_size": 12288,
        "num_attention_heads": 64,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
    },
    "Qwen4-Exp": {
        "model_type": "qwen4_exp_text",
        "num_hidden_layers": 2,
        "full_attention_interval": 2,
        "vocab_size": 248320,
        "eos_token_id": 248044,
        "hidden_size": 2560,
        "num_attention_heads": 24,
        "num_key_value_heads": 2,
        "partial_rotary_factor": 0.25,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
        "output_gate_type": "sigmoid",
        "indexer_n_heads": 4,
        "indexer_head_dim": 128,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 640,
        "shared_expert_intermediate_size": 640,
        "ple_layer_ids": [1],
    },
    "MiniMax-M2": {
        "model_type": "minimax_m2",
        "num_hidden_layers": 1,
        "vocab_size": 200064,
        "hidden_size": 3072,
        "intermediate_size": 1536,
        "num_attention_heads": 48,
        "rotary_dim": 64,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
    },
    "LFM2-8B-A1B": {
        "model_type": "lfm2_moe",
        "layer_types": ["conv", "full_attention"],
        "num_dense_layers": 1,
        "vocab_size": 65536,
        "hidden_size": 2048,
        "intermediate_size": 7168,
        "num_attention_heads": 32,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1792,
    },
    "Kimi-Linear-48B-A3B": {  # the sizes of its heads and latents are the config's defaults
        "model_type": "kimi_linear",
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "vocab_size": 163840,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_attention_heads": 32,
        "num_experts": 256,
        "num_experts_per_token": 8,
        "moe_intermediate_size": 1024,
    },
}
MODELS["DeepSeek-V3.2"] = MODELS["DeepSeek-V3"] | {"model_type": "deepseek_v32"}
SHARDED = ("Qwen3-Next-80B-A3B/4", "Nemotron-3-Super-120B-A12B/8", "DeepSeek-V3/8")
QUANTIZED = (
    "Qwen3-30B-A3B:fp8",
    "Llama-3.1-8B:int8",
    "Qwen3.5-35B-A3B:int4",
    "Qwen3.6-27B:fp4",
    "gemma-3-27b:int4",
    "gemma-3-1b:fp8",
    "gemma-4-31B:fp4",
    "gemma-4-26B-A4B:fp4",
    "gpt-oss-20b:mxfp4",
    "gpt-oss-120b/4:mxfp4",
    "DeepSeek-V3/8:fp8",
    "MiniMax-M2/8e:fp8",
    "DeepSeek-V3.2/8:fp8",
    "GLM-5.2/8:fp4",
)
DRAFTING = ("Qwen3.5-9B+mtp", "Llama-3.1-8B+ngram", "Qwen4-Exp/2+ngram", "Kimi-Linear-48B-A3B+ngram")
ADAPTED = ("Qwen3.5-9B+mtp@16", "Qwen3.5-35B-A3B:int4@64", "DeepSeek-V3/8:fp8@8")
