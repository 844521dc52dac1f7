"""Gemma 4: one with per-layer embeddings and shared K and V, and one with experts and K equal to V."""

import json

_SLIDING, _FULL = "sliding_attention", "full_attention"
_SHARED = {
    "pad_token_id": 0,  # transformers needs one beside towers
    "sliding_window": 24,
    "head_dim": 16,
    "global_head_dim": 32,
    "final_logit_softcapping": 6.0,
    "rope_parameters": {
        _SLIDING: {"rope_type": "default", "rope_theta": 300.0},
        _FULL: {"rope_type": "proportional", "rope_theta": 5000.0, "partial_rotary_factor": 0.375},
    },
    "tie_word_embeddings": False,  # a random table that is also the head makes a model repeat its last token
}
_SMALL = {
    "num_hidden_layers": 5,
    "layer_types": [_SLIDING, _FULL, _SLIDING, _SLIDING, _FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 24,
    "vocab_size_per_layer_input": 512,
}
_MIXTURE = {
    "num_hidden_layers": 2,
    "layer_types": [_SLIDING, _FULL],
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 40,
}
FAMILIES = {"gemma4": ("gemma4_text", _SHARED | _SMALL), "gemma4_moe": ("gemma4_text", _SHARED | _MIXTURE)}


def sensitive(name, tensor, generator):
    import torch

    if name.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
        factor = 8 if name.endswith("router.scale") else 1  # the router divides by the root of its width
        return factor * (0.6 + 0.6 * torch.rand(tensor.shape, generator=generator))
    if name.endswith("q_norm.weight"):  # the scores have no scale of their own
        return (1 + 0.2 * torch.randn(tensor.shape, generator=generator)) * len(tensor) ** -0.5
    if name.endswith("embed_tokens_per_layer.weight"):
        return 0.2 * torch.randn(tensor.shape, generator=generator)
    if name == "lm_head.weight":  # larger, to make up for what the cap takes from the highest logits
        return 1.4 * torch.randn(tensor.shape, generator=generator) * tensor.shape[1] ** -0.5
    return None


def publish(folder):
    """The text model lies beside towers, and the full layers' heads have options of their own."""
    import torch
    from safetensors.torch import load_file, save_file

    text = json.loads((folder / "config.json").read_text())
    del text["architectures"]
    full = next(iter(text.pop("per_layer_config", {}).values()), {})
    text["global_head_dim"] = full.get("head_dim", text["head_dim"])
    text["num_global_key_value_heads"] = full.get("num_key_value_heads")
    config = {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "model_type": text["model_type"].removesuffix("_text"),
        "text_config": text | {"use_bidirectional_attention": "vision"},
        "audio_config": None,
        "vision_config": None,
        "tie_word_embeddings": text["tie_word_embeddings"],
        "vision_soft_tokens_per_image": 280,
    }
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {f"model.{tower}_tower.norm.weight": torch.ones(4) for tower in ("vision", "audio")}
    for name, tensor in load_file(folder / "model.safetensors").items():
        tensors[name.replace("model.", "model.language_model.", name.startswith("model."))] = tensor
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
