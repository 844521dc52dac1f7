"""Kimi Linear."""

import json

FAMILIES = {
    "kimi_linear": (
        "kimi_linear",
        {
            "num_hidden_layers": 3,
            "layer_types": ["linear_attention", "full_attention", "linear_attention"],
            "num_key_value_heads": 4,
            "kv_lora_rank": 32,
            "qk_rope_head_dim": 16,
            "qk_nope_head_dim": 24,
            "v_head_dim": 40,
            "linear_num_heads": 4,
            "linear_head_dim": 20,
            "num_local_experts": 8,
            "num_experts_per_tok": 3,
            "routed_scaling_factor": 1.5,
            "moe_intermediate_size": 40,
        },
    )
}
_PUBLISHED_NAMES = {
    "max_position_embeddings": "model_max_length",
    "norm_topk_prob": "moe_renormalize",
    "n_group": "num_expert_group",
    "num_local_experts": "num_experts",
    "num_experts_per_tok": "num_experts_per_token",
    "n_shared_experts": "num_shared_experts",
}


def sensitive(name, tensor, generator):
    """Spreads the channels of a head from slow decays to fast ones."""
    return tensor.clone().normal_(0, 3, generator=generator) if name.endswith("dt_bias") else None


def publish(folder):
    from safetensors.torch import load_file, save_file

    saved = json.loads((folder / "config.json").read_text())
    config = {_PUBLISHED_NAMES.get(name, name): value for name, value in saved.items()}
    kinds, dense = config.pop("layer_types"), config.pop("mlp_layer_types").count("dense")
    config["linear_attn_config"] = {
        "full_attn_layers": [layer for layer, kind in enumerate(kinds, 1) if kind == "full_attention"],
        "kda_layers": [layer for layer, kind in enumerate(kinds, 1) if kind == "linear_attention"],
        "head_dim": config.pop("linear_head_dim"),
        "num_heads": config.pop("linear_num_heads"),
        "short_conv_kernel_size": config.pop("linear_conv_kernel_dim"),
    }
    config |= {"first_k_dense_replace": dense, "head_dim": 72, "rope_theta": 10000.0}
    config |= {"mla_use_nope": True, "moe_router_activation_func": "sigmoid", "use_grouped_topk": True}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {
        name.replace("block_sparse_moe", "mlp")
        if "moe" in name and int(name.split(".")[2]) < dense
        else name: tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
