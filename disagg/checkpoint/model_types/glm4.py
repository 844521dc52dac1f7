"""GLM-4's mixture of experts."""

from disagg.checkpoint.model_types.family import Family

ROWS = {
    "glm4_moe": Family(
        "glm4_moe",
        {
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5,
            "rope_theta": 10000.0,
            "partial_rotary_factor": 0.5,
            "num_key_value_heads": 8,
            "first_k_dense_replace": 1,
            "n_shared_experts": 1,
            "routed_scaling_factor": 1.0,
            "n_group": 1,
            "topk_group": 1,
            "norm_topk_prob": True,
        },
        "attention_bias use_qk_norm n_routed_experts num_experts_per_tok moe_intermediate_size",
        {"attention_bias": None, "partial_rotary_factor": (0.125, 0.25, 0.5, 0.75, 1)},
        {"num_local_experts": "n_routed_experts"},
        ignores="num_mtp_layers",
        forces_tokenizer="glm4_moe",
    ),
}
