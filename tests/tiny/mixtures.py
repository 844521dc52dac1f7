"""Mistral, Mixtral, MiniMax-M2 and GLM-4's mixture."""

import json

WINDOW = 24  # of Mistral; no multiple of a page
_DENSE = {"num_hidden_layers": 2, "rope_theta": 5000.0}
_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 40}
_GLM = {
    "head_dim": 32,
    "attention_bias": True,
    "use_qk_norm": True,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 1.5,
    "moe_intermediate_size": 40,
}
FAMILIES = {
    "mistral": ("mistral", _DENSE | {"sliding_window": WINDOW, "head_dim": 32}),
    "mixtral": ("mixtral", _DENSE | _EXPERTS),
    "minimax_m2": ("minimax_m2", _DENSE | _EXPERTS | {"head_dim": 32, "partial_rotary_factor": 0.5}),
    "glm4_moe": ("glm4_moe", _DENSE | _GLM),
}


def sensitive(name, tensor, generator):
    """Makes the heads of q and k unlike in size, so that a norm over only some of them shows."""
    if not name.endswith(("q_proj.weight", "k_proj.weight")):
        return None
    sizes = tensor.new_tensor([0.5, 1.3]).repeat_interleave(len(tensor) // 2)[:, None]
    return tensor.clone().normal_(0, tensor.shape[1] ** -0.5, generator=generator) * sizes


def publish(folder):
    config = json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    if config["model_type"] == "minimax_m2":
        config["rotary_dim"] = int(config.pop("partial_rotary_factor") * config["head_dim"])
        config["attn_type_list"] = [1] * config["num_hidden_layers"]
        config |= {"use_qk_norm": True, "qk_norm_type": "per_layer", "shared_intermediate_size": 0}
        config |= {"scoring_func": "sigmoid", "use_routing_bias": True, "use_mtp": True, "num_mtp_modules": 3}
    (folder / "config.json").write_text(json.dumps(config))
