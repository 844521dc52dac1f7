"""LFM2, dense and with experts."""

import json

_SHARED = {
    "num_hidden_layers": 3,
    "layer_types": ["conv", "full_attention", "conv"],
    "rope_theta": 5000.0,
    "tie_word_embeddings": False,  # a random table that is also the head makes a model repeat its last token
}
_WIDTH = {"intermediate_size": 100, "block_ffn_dim_multiplier": 1.25, "block_multiple_of": 24}  # gives 96
_EXPERTS = {
    "num_dense_layers": 1,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 40,
    "routed_scaling_factor": 1.5,
}
FAMILIES = {"lfm2": ("lfm2", _SHARED | _WIDTH), "lfm2_moe": ("lfm2_moe", _SHARED | _EXPERTS)}


def publish(folder):
    config = json.loads((folder / "config.json").read_text())
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    config["tie_embedding"] = config.pop("tie_word_embeddings")
    if config["model_type"] == "lfm2":
        kinds = config.pop("layer_types")
        config["full_attn_idxs"] = [layer for layer, kind in enumerate(kinds) if kind != "conv"]
        config["block_ff_dim"] = config.pop("intermediate_size")
        config |= dict.fromkeys(["block_dim", "conv_dim", "conv_dim_out"], config["hidden_size"])
        config |= dict.fromkeys(["block_use_swiglu", "block_use_xavier_init", "use_pos_enc"], True)
    (folder / "config.json").write_text(json.dumps(config))
