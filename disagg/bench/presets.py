"""Configs to run on random weights (`--load-format dummy`), for models that need no download."""

import json
from pathlib import Path
from typing import Any

__all__ = ["PRESETS", "write_preset"]

_COMMON = {"tie_word_embeddings": True, "max_position_embeddings": 32768, "eos_token_id": 2}
_QWEN3_5 = _COMMON | {
    "model_type": "qwen3_5_text",
    "full_attention_interval": 4,
    "num_key_value_heads": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
# 128M parameters, with the vocabulary of SmolLM2's tokenizer.
_HYBRID = _QWEN3_5 | {
    "vocab_size": 49152,
    "num_hidden_layers": 12,
    "hidden_size": 768,
    "num_attention_heads": 6,
    "head_dim": 128,
    "linear_num_key_heads": 6,
    "linear_num_value_heads": 6,
}

PRESETS: dict[str, dict[str, Any]] = {
    "qwen3.5-0.8b": _QWEN3_5
    | {
        "vocab_size": 248320,
        "num_hidden_layers": 24,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
    },
    "hybrid": _HYBRID | {"intermediate_size": 2048},
    # Granite 4's kinds of layers, at about the size of "hybrid".
    "mamba": _COMMON
    | {
        "model_type": "granitemoehybrid",
        "vocab_size": 49152,
        "num_hidden_layers": 12,
        "layer_types": ["mamba", "mamba", "mamba", "attention"] * 3,
        "hidden_size": 768,
        "intermediate_size": 2048,
        "shared_intermediate_size": 2048,
        "num_local_experts": 0,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "position_embedding_type": "nope",
        "attention_multiplier": 0.125,
        "mamba_n_heads": 24,
        "mamba_d_head": 64,
        "mamba_d_state": 128,
    },
    # "hybrid" with experts: 530M parameters, of which a token uses 140M.
    "moe": _HYBRID
    | {
        "model_type": "qwen3_5_moe_text",
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
}


def write_preset(name: str, folder: Path) -> Path:
    """Write a preset's config.json into `folder`, and return the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(PRESETS[name], indent=2))
    return folder
