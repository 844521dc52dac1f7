"""Qwen2, Qwen3, Qwen3-VL, Qwen3-Next and Qwen3.5."""

from typing import Any

from disagg.checkpoint.model_types.family import USUAL_DEFAULTS, Family
from disagg.checkpoint.model_types.towers import QWEN3_5, QWEN3_VL

_QWEN = USUAL_DEFAULTS | {"max_position_embeddings": 32768}
_VISION = USUAL_DEFAULTS | {"max_position_embeddings": 128000, "rope_theta": 500000.0}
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


ROWS = {
    "qwen2": Family("qwen2", _QWEN, only=_QWEN_ONLY, tokenizer="Qwen2Tokenizer", forces_tokenizer="qwen2"),
    "qwen3": Family(
        "qwen3", _QWEN | {"head_dim": 128}, "attention_bias", _QWEN_ONLY, tokenizer="Qwen2Tokenizer"
    ),
    "qwen3_moe": Family(
        "qwen3", _QWEN, f"attention_bias {_EXPERTS}", _QWEN_ONLY, _LOCAL_EXPERTS, tokenizer="Qwen2Tokenizer"
    ),
    "qwen3_vl": Family(
        "qwen3",
        _VISION | {"head_dim": 128},
        "attention_bias",
        _QWEN_ONLY,
        tokenizer="Qwen2Tokenizer",
        tower=QWEN3_VL,
    ),
    "qwen3_vl_moe": Family(
        "qwen3",
        _VISION | {"norm_topk_prob": True},
        f"attention_bias {_EXPERTS}",
        _QWEN_ONLY | {"norm_topk_prob": (True,)},
        _LOCAL_EXPERTS,
        tokenizer="Qwen2Tokenizer",
        tower=QWEN3_VL,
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
        prediction_count="mtp_num_hidden_layers",
        tower=QWEN3_5,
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
        prediction_count="mtp_num_hidden_layers",
        tower=QWEN3_5,
    ),
}
