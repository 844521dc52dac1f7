"""DeepSeek-V3.2 and GLM-5. The indexer keeps 20 tokens, and so leaves out most of a test's context."""

import json

_COMMON = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 24,
    "v_head_dim": 40,
    "index_n_heads": 22,  # with few heads, scores of 0 tie, and transformers breaks ties at will
    "index_head_dim": 28,
    "index_topk": 20,
    "first_k_dense_replace": 2,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 1.5,
    "moe_intermediate_size": 40,
    "rope_theta": 5000.0,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
_DEEPSEEK = {"n_group": 4, "topk_group": 2, "rope_scaling": _YARN | {"mscale": 1.2, "mscale_all_dim": 0.7}}
# The second layer reuses the first one's choice, and the fourth the third one's.
_GLM = {"num_hidden_layers": 4, "first_k_dense_replace": 3, "index_topk_freq": 2, "index_skip_topk_offset": 1}
FAMILIES = {
    "deepseek_v32": ("deepseek_v32", _COMMON | _DEEPSEEK),
    "glm_moe_dsa": ("glm_moe_dsa", _COMMON | _GLM),
}


def publish(folder):
    """The options of DeepSeek-V3.2's config, or of GLM-5.2's, and a prediction layer as one more layer."""
    from tests.checkpoints import _publish, _publish_deepseek_v3

    _publish(folder)
    config = json.loads((folder / "config.json").read_text()) | {"rope_interleave": True}
    _publish_deepseek_v3(folder, config)
    del config["layer_types"]
    if config["model_type"] == "deepseek_v32":
        del config["mlp_layer_types"]
    else:
        config |= {"rope_interleave": True, "indexer_rope_interleave": True, "moe_router_dtype": "float32"}
        config["head_dim"] = config["qk_nope_head_dim"]
    (folder / "config.json").write_text(json.dumps(config))
