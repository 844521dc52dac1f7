"""Model configs that run on random weights (`--load-format dummy`), and so need no download."""

import json
import shutil
from pathlib import Path
from typing import Annotated, Any

import typer

from disagg.checkpoint.hub import fetch
from disagg.errors import DisaggError

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

_COMMON = {
    "dtype": "bfloat16",
    "tie_word_embeddings": True,
    "max_position_embeddings": 32768,
    "eos_token_id": 2,
}
_QWEN3_5 = _COMMON | {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "full_attention_interval": 4,
    "num_key_value_heads": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
# The base of "hybrid", which has 128M parameters and the vocabulary of SmolLM2's tokenizer.
_HYBRID = _QWEN3_5 | {
    "vocab_size": 49152,
    "num_hidden_layers": 12,
    "hidden_size": 768,
    "num_attention_heads": 6,
    "head_dim": 128,
    "linear_num_key_heads": 6,
    "linear_num_value_heads": 6,
}
# The base of the two Qwen4 presets, which have about the size of "hybrid".
_QWEN4 = _HYBRID | {
    "hc_lowrank": 96,
    "output_gate_type": "sigmoid",
    "indexer_n_heads": 4,
    "indexer_head_dim": 64,
    "indexer_budget": 512,
}
# The base of the presets that have the sizes of published Qwen3.5 models.
_PUBLISHED = _QWEN3_5 | {
    "vocab_size": 248320,
    "tie_word_embeddings": False,
    "num_attention_heads": 16,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}

PRESETS: dict[str, dict[str, Any]] = {
    "qwen3.5-0.8b": _PUBLISHED
    | {
        "tie_word_embeddings": True,
        "num_hidden_layers": 24,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "linear_num_value_heads": 16,
    },
    "qwen3.5-9b": _PUBLISHED
    | {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 12288, "num_key_value_heads": 4},
    "qwen3.5-35b-a3b": _PUBLISHED
    | {
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 40,
        "hidden_size": 2048,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    "hybrid": _HYBRID | {"intermediate_size": 2048},
    # "tiny" is so small that a benchmark measures the server's overhead, and hardly the model.
    "tiny": _HYBRID
    | {
        "num_hidden_layers": 4,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_attention_heads": 2,
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
    },
    # "mamba" has Granite 4's kinds of layers, at about the size of "hybrid".
    "mamba": _COMMON
    | {
        "architectures": ["GraniteMoeHybridForCausalLM"],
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
    # "moe" is "hybrid" with experts: 530M parameters, of which a token uses 140M.
    "moe": _HYBRID
    | {
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "model_type": "qwen3_5_moe_text",
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    "qwen4": _QWEN4  # 136M
    | {"architectures": ["Qwen4ForCausalLM"], "model_type": "qwen4_text", "intermediate_size": 1792},
    "qwen4-moe": _QWEN4  # 137M, with its n-gram table
    | {
        "architectures": ["Qwen4MoeForCausalLM"],
        "model_type": "qwen4_moe_text",
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 160,
        "shared_expert_intermediate_size": 160,
        "ple_layer_ids": [2],
        "ngram_vocab_size_base": 10000,
    },
    # "conv" has LFM2's kinds of layers, at about the size of "hybrid".
    "conv": _COMMON
    | {
        "architectures": ["Lfm2ForCausalLM"],
        "model_type": "lfm2",
        "vocab_size": 49152,
        "num_hidden_layers": 12,
        "layer_types": ["conv", "conv", "conv", "full_attention"] * 3,
        "hidden_size": 768,
        "intermediate_size": 2304,
        "block_auto_adjust_ff_dim": False,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
    },
    # "joint-norm" has MiniMax-M2's attention and routing, at about the size of "hybrid".
    "joint-norm": _COMMON
    | {
        "architectures": ["MiniMaxM2ForCausalLM"],
        "model_type": "minimax_m2",
        "bos_token_id": 1,  # transformers' default lies outside this vocabulary
        "vocab_size": 49152,
        "num_hidden_layers": 10,
        "hidden_size": 768,
        "intermediate_size": 384,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "rotary_dim": 64,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    # "kda" has Kimi Linear's kinds of attention and no experts, at about the size of "hybrid".
    "kda": _COMMON
    | {
        "architectures": ["KimiLinearForCausalLM"],
        "model_type": "kimi_linear",
        "pad_token_id": None,  # transformers' default lies outside this vocabulary
        "vocab_size": 49152,
        "num_hidden_layers": 12,
        "layer_types": ["linear_attention", "linear_attention", "linear_attention", "full_attention"] * 3,
        "first_k_dense_replace": 12,
        "hidden_size": 768,
        "intermediate_size": 2048,
        "num_attention_heads": 6,
        "num_key_value_heads": 6,
        "linear_num_heads": 6,
    },
    # "dsa" has GLM-5.2's sparse latent attention and no experts, at about the size of "hybrid".
    "dsa": _COMMON
    | {
        "architectures": ["GlmMoeDsaForCausalLM"],
        "model_type": "glm_moe_dsa",
        "vocab_size": 49152,
        "num_hidden_layers": 12,
        "first_k_dense_replace": 12,
        "hidden_size": 768,
        "intermediate_size": 2304,
        "num_attention_heads": 6,
        "num_key_value_heads": 6,
        "q_lora_rank": 384,
        "kv_lora_rank": 256,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "index_n_heads": 16,
        "index_topk": 512,
        "index_topk_freq": 2,
        "index_skip_topk_offset": 1,
    },
    # "gemma4" has the kinds of layers of Gemma 4's small models, and 135M parameters.
    "gemma4": _COMMON
    | {
        "architectures": ["Gemma4ForCausalLM"],
        "model_type": "gemma4_text",
        "vocab_size": 49152,
        "num_hidden_layers": 12,
        "layer_types": ["sliding_attention", "sliding_attention", "sliding_attention", "full_attention"] * 3,
        "num_kv_shared_layers": 4,
        "hidden_size": 768,
        "intermediate_size": 2048,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "global_head_dim": 256,
        "vocab_size_per_layer_input": 49152,
        "hidden_size_per_layer_input": 32,
        "final_logit_softcapping": 30.0,
    },
    # "gpt-oss" has gpt-oss's kinds of layers, and 132M parameters.
    "gpt-oss": _COMMON
    | {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "vocab_size": 49152,
        "num_hidden_layers": 12,
        "hidden_size": 768,
        "intermediate_size": 352,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
}


def write_preset(name: str, folder: Path) -> Path:
    """Writes a preset's config.json into `folder`, and returns the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(PRESETS[name], indent=2))
    return folder


def copy_tokenizer(model: str, folder: Path) -> Path:
    """Copies a model's tokenizer and chat template into `folder`, and returns the folder."""
    source = fetch(model, weights=False)
    folder.mkdir(parents=True, exist_ok=True)
    for path in [*source.glob("tokenizer*"), *source.glob("*.jinja")]:
        shutil.copyfile(path, folder / path.name)
    return folder


def command(
    name: Annotated[str, typer.Argument(help=f"The preset: one of {', '.join(PRESETS)}.")],
    folder: Annotated[Path, typer.Argument(help="The folder to write, which must be new or empty.")],
    tokenizer: Annotated[str, typer.Option(help="The model whose tokenizer to copy.")] = SMOLLM,
) -> None:
    """Write a preset's config and a tokenizer into a folder, to serve with --load-format dummy."""
    if name not in PRESETS:
        raise DisaggError(f"the preset must be one of {', '.join(PRESETS)}, not {name!r}")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise DisaggError(f"{folder} exists and is not an empty folder")
    try:
        write_preset(name, copy_tokenizer(tokenizer, folder))
    except OSError as error:
        raise DisaggError(f"cannot write {folder}: {error.strerror}") from None
    print(f"Serve it with: disagg serve {folder} --load-format dummy")
