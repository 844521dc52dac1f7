"""DeepSeek-V3."""

from disagg.checkpoint.model_types.family import Family

ROWS = {
    "deepseek_v3": Family(
        "deepseek_v3",
        {
            "max_position_embeddings": 4096,
            "rms_norm_eps": 1e-6,
            "rope_theta": 10000.0,
            "rope_interleave": True,
            "q_lora_rank": 1536,
            "kv_lora_rank": 512,
            "head_dim": 64,
            "qk_nope_head_dim": 128,
            "v_head_dim": 128,
            "first_k_dense_replace": 3,
            "n_shared_experts": 1,
            "routed_scaling_factor": 2.5,
            "n_group": 8,
            "topk_group": 4,
            "norm_topk_prob": True,
        },
        "attention_bias n_routed_experts num_experts_per_tok moe_intermediate_size",
        {
            "attention_bias": None,
            "mscale": None,
            "mscale_all_dim": None,
            "scoring_func": ("sigmoid",),
            "topk_method": ("noaux_tc",),
            "moe_layer_freq": (1,),
        },
        {"qk_rope_head_dim": "head_dim", "num_local_experts": "n_routed_experts"},
        ignores="qk_head_dim num_mtp_layers ep_size aux_loss_alpha seq_aux",
        nullable="q_lora_rank rope_interleave norm_topk_prob n_shared_experts",
    ),
}
