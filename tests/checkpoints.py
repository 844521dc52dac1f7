"""Tiny random checkpoints of every family, made with transformers and without the network.

They are sensitive: states decay slowly, no norm or bias has its neutral value, and sizes that could be
confused differ. All run on 2 and 4 tensor-parallel ranks.
"""

import copy
import functools
import json
from itertools import product
from pathlib import Path

from tests.tiny import MODULES

VOCAB_SIZE = 512
WINDOW = 24  # of Gemma's sliding layers; no multiple of a page
# As in Qwen3.5, the config names the end of a document, and only the tokenizer names the end of a turn.
END_OF_TEXT, EOS = 0, 2
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": END_OF_TEXT,
}
_DENSE = {"num_hidden_layers": 2, "rope_theta": 5000.0}
_DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "rope_theta": 5000.0,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
_SHARED = {"shared_expert_intermediate_size": 56}
_NEMOTRON = {
    "head_dim": 32,
    "mamba_num_heads": 8,
    "mamba_head_dim": 12,
    "ssm_state_size": 16,
    "n_groups": 2,
    "chunk_size": 32,
}
# Name: (model type, options).
FAMILIES = {
    "llama": ("llama", _DENSE),
    "qwen2": ("qwen2", _DENSE | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", _DENSE | {"head_dim": 32}),
    "qwen3_moe": ("qwen3_moe", _DENSE | _EXPERTS | {"num_hidden_layers": 3, "mlp_only_layers": [1]}),
    "qwen3_next": ("qwen3_next", _DELTA | _EXPERTS | _SHARED),
    "qwen3_5": ("qwen3_5_text", _DELTA),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DELTA | _EXPERTS | _SHARED),
    "nemotron_h": ("nemotron_h", _NEMOTRON | {"hybrid_override_pattern": "M-*M-"}),
    "nemotron_h_moe": (
        "nemotron_h",
        _NEMOTRON
        | {
            "hybrid_override_pattern": "ME*ME",
            "n_routed_experts": 8,
            "num_experts_per_tok": 3,
            "n_group": 4,
            "topk_group": 2,
            "routed_scaling_factor": 1.5,
            "moe_intermediate_size": 40,
            "moe_shared_expert_intermediate_size": 56,
        },
    ),
    "granitemoehybrid": (
        "granitemoehybrid",
        {
            "num_hidden_layers": 3,
            "layer_types": ["mamba", "attention", "mamba"],
            "position_embedding_type": "nope",
            "mamba_n_heads": 16,
            "mamba_d_state": 24,
            "mamba_chunk_size": 32,
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "intermediate_size": 40,
            "shared_intermediate_size": 56,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.7,
            "attention_multiplier": 0.2,
            "logits_scaling": 1.25,
        },
    ),
    "gemma3": (
        "gemma3_text",
        {
            "num_hidden_layers": 4,
            "sliding_window_pattern": 3,
            "sliding_window": WINDOW,
            "head_dim": 32,
            "query_pre_attn_scalar": 20,
            "rope_theta": 5000.0,
            "rope_local_base_freq": 300.0,
            "rope_scaling": {"rope_type": "linear", "factor": 2.0},
            # A random table that is both embedding and head makes a model repeat its last token.
            "tie_word_embeddings": False,
        },
    ),
    "deepseek_v3": (
        "deepseek_v3",
        {
            "num_hidden_layers": 3,
            "num_key_value_heads": 4,
            "q_lora_rank": 48,
            "kv_lora_rank": 32,
            "qk_rope_head_dim": 16,
            "qk_nope_head_dim": 24,
            "v_head_dim": 40,
            "first_k_dense_replace": 1,
            "n_routed_experts": 8,
            "num_experts_per_tok": 3,
            "n_group": 4,
            "topk_group": 2,
            "n_shared_experts": 2,
            "routed_scaling_factor": 1.5,
            "moe_intermediate_size": 40,
            "rope_theta": 5000.0,
            "rope_scaling": {
                "rope_type": "yarn",
                "factor": 4.0,
                "original_max_position_embeddings": 512,
                "mscale": 1.2,
                "mscale_all_dim": 0.7,
            },
        },
    ),
} | {family: module.FAMILIES[family] for family, module in MODULES.items()}


def make_checkpoint(family, folder, *, seed=0, published=True, **options):
    """Write a bf16 checkpoint with a tokenizer, and return its folder. `options` change the config.

    It has the publisher's weight names and config spelling, or if not `published` transformers' own.
    """
    import torch
    import transformers

    folder = Path(folder)
    model_type, sizes = FAMILIES[family]
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(_COMMON | sizes | options))
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    module = MODULES.get(family)
    for name, tensor in model.state_dict().items():
        own = module.sensitive(name, tensor, generator) if hasattr(module, "sensitive") else None
        tensor.copy_(_sensitive(name, tensor, generator) if own is None else own)
    model.to(torch.bfloat16).save_pretrained(folder, save_original_format=published)
    if model_type.startswith(("qwen3_5", "qwen3_next")):
        _add_prediction_layer(folder, generator)
    if model_type == "nemotron_h" and config.num_nextn_predict_layers:
        _add_nemotron_prediction_layer(folder, config, generator)
    if published:
        getattr(module, "publish", _publish)(folder)
    write_tokenizer(folder)
    return folder


def _add_prediction_layer(folder, generator):
    """transformers saves none. It has the shapes of the model's first layer of full attention."""
    import torch
    from safetensors.torch import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    like = next((name.partition("self_attn")[0] for name in sorted(tensors) if "self_attn" in name), "none")
    shapes = {name.replace(like, "mtp.layers.0."): t.shape for name, t in tensors.items() if like in name}
    hidden = json.loads((folder / "config.json").read_text())["hidden_size"]
    shapes |= {
        f"mtp.{name}.weight": [hidden] for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    }
    for name, shape in sorted((shapes | {"mtp.fc.weight": [hidden, 2 * hidden]}).items()):
        tensors[name] = _sensitive(name, torch.zeros(shape), generator).bfloat16()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _add_nemotron_prediction_layer(folder, config, generator):
    """transformers saves none. Each of its blocks has the shapes of one of the model's own."""
    import torch
    from safetensors.torch import load_file, save_file

    tensors, hidden = load_file(folder / "model.safetensors"), config.hidden_size
    last = len(config.mtp_layers_block_type) - 1
    shapes = {f"{name}.weight": [hidden] for name in ("0.enorm", "0.hnorm", f"{last}.final_layernorm")}
    shapes["0.eh_proj.weight"] = [hidden, 2 * hidden]
    for index, kind in enumerate(config.mtp_layers_block_type):
        like = f".layers.{config.layers_block_type.index(kind)}."
        shapes |= {
            f"{index}.{name.partition(like)[2]}": t.shape for name, t in tensors.items() if like in name
        }
    for name, shape in sorted(shapes.items()):
        tensors[f"mtp.layers.{name}"] = _sensitive(name, torch.ones(shape), generator).bfloat16()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _sensitive(name, tensor, generator):
    import torch

    noise = torch.randn(tensor.shape, generator=generator)
    if name.endswith("A_log"):
        return -6 + 3 * torch.rand(tensor.shape, generator=generator)
    if "norm" in name or name.endswith(".D"):
        return tensor + 0.2 * noise
    if tensor.ndim == 1:
        return 0.2 * noise
    return noise * tensor.shape[-1] ** -0.5


def add_vision_tower(folder, *, old_names):
    """Turn a text-only Gemma 3 into the layout of the larger ones, with transformers' old or new names."""
    import torch
    import transformers
    from safetensors.torch import load_file, save_file

    text = json.loads((folder / "config.json").read_text())
    del text["architectures"]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "text_config": text,
        "vision_config": sizes | {"image_size": 8, "patch_size": 4, "vision_use_head": False},
        "mm_tokens_per_image": 4,
        "image_token_index": VOCAB_SIZE - 1,
    }
    if not text.pop("tie_word_embeddings"):
        config["tie_word_embeddings"] = False
    (folder / "config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        whole = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    tensors = {
        name.removeprefix("model.") if old_names else name: torch.ones(tensor.shape)
        for name, tensor in whole.state_dict().items()
        if name.startswith(("model.vision_tower", "model.multi_modal_projector"))
    }
    for name, tensor in load_file(folder / "model.safetensors").items():
        new_name = name.replace("model.", "model.language_model.", 1)
        tensors[f"language_model.{name}" if old_names else new_name] = tensor
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, **options):
    """Set options in config.json, where a published Qwen3.5 would have them."""
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(options)
    (folder / "config.json").write_text(json.dumps(config))


def _publish(folder):
    """Respell what transformers saved as the model's publisher does."""
    config = json.loads((folder / "config.json").read_text())
    model_type = config["model_type"]
    if model_type.startswith("qwen3_5"):
        outer = {"model_type": model_type.removesuffix("_text"), "vision_config": {"depth": 1}}
        config = outer | {"tie_word_embeddings": config["tie_word_embeddings"], "text_config": config}
        config["text_config"]["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [2, 1, 1]}
        _publish_qwen3_5_weights(folder)
        (folder / "generation_config.json").unlink()
    elif model_type == "gemma3_text":
        _publish_gemma3_config(config)
    elif rope := config.pop("rope_parameters", None):
        config |= {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
        config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    if model_type == "deepseek_v3":
        _publish_deepseek_v3(folder, config)
    if model_type == "qwen3_moe" and "num_local_experts" in config:
        config["num_experts"] = config.pop("num_local_experts")
    if model_type == "granitemoehybrid":
        names = {"linear_attention": "mamba", "full_attention": "attention"}
        config["layer_types"] = [names.get(kind, kind) for kind in config["layer_types"]]
    if model_type == "nemotron_h":
        letters = {"linear_attention": "M", "mamba": "M", "mlp": "-", "moe": "E"}
        pattern = "".join(letters.get(kind, "*") for kind in config.pop("layers_block_type"))
        config |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
        if config.get("num_nextn_predict_layers"):
            kinds = config.pop("mtp_layers_block_type")
            config["mtp_hybrid_override_pattern"] = "".join(letters.get(kind, "*") for kind in kinds)
    (folder / "config.json").write_text(json.dumps(config))


def _publish_gemma3_config(config):
    """Flat RoPE options, and a pattern in place of the list of layers where the pattern gives that list."""
    rope = config.pop("rope_parameters")
    full = rope["full_attention"]
    config["rope_theta"] = full.pop("rope_theta")
    config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
    config["rope_scaling"] = None if full["rope_type"] == "default" else full
    pattern = config["sliding_window_pattern"] = config.pop("_sliding_window_pattern")
    is_full = [kind == "full_attention" for kind in config["layer_types"]]
    if is_full == [layer % pattern == pattern - 1 for layer in range(len(is_full))]:
        del config["layer_types"]


def _publish_deepseek_v3(folder, config):
    """The publisher's own options, and a prediction layer stored as one more layer."""
    import torch
    from safetensors.torch import load_file, save_file

    for name in ("head_dim", "qk_head_dim", "num_mtp_layers"):
        config.pop(name, None)
    if config["rope_interleave"]:
        del config["rope_interleave"]
    if config["rope_scaling"]:
        config["rope_scaling"]["type"] = config["rope_scaling"].pop("rope_type")
    config |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "ep_size": 1}
    config["num_nextn_predict_layers"] = 1
    tensors = load_file(folder / "model.safetensors")
    tensors[f"model.layers.{config['num_hidden_layers']}.enorm.weight"] = torch.ones(config["hidden_size"])
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _publish_qwen3_5_weights(folder):
    """Two indexed shards, with the language model beside a vision tower."""
    import torch
    from safetensors.torch import load_file, save_file

    tensors = {"model.visual.pos_embed.weight": torch.ones(4, 4)}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.startswith("model.") and not name.startswith("model.language_model."):
            name = name.replace("model.", "model.language_model.", 1)
        tensors[name] = tensor
    for name in [name for name in tensors if name.endswith(".experts.0.down_proj.weight")]:
        prefix = name.removesuffix(".0.down_proj.weight")
        count = sum(other.startswith(prefix) for other in tensors) // 3
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}.{expert}.{part}_proj.weight") for expert in range(count)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], dim=1), f"{prefix}.down_proj": down}
    shards = {
        name: f"model.safetensors-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(tensors)
    }
    for shard in set(shards.values()):
        held = {name: tensor for name, tensor in tensors.items() if shards[name] == shard}
        save_file(held, folder / shard, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    (folder / "model.safetensors").unlink()


def write_tokenizer(folder):
    """Byte-level BPE: the special tokens, the 256 bytes, then pairs of common letters."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    singles = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = list(product("Ġetaoinshrdlucmw", "etaoinshrdlucmwf"))[: VOCAB_SIZE - len(singles)]
    pieces = singles + [left + right for left, right in merges]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": SPECIAL_TOKENS[EOS],
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def reference_logits(folder, tokens):
    """transformers' fp32 logits [len(tokens), vocabulary] after each token."""
    return _reference_logits(Path(folder), tuple(tokens))


@functools.lru_cache(maxsize=64)
def _reference_logits(folder, tokens):
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0]
