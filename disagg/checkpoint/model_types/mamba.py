"""The hybrids with Mamba-2 layers: Nemotron-H and Granite 4."""

import math

from disagg.checkpoint.model_types.family import USUAL_DEFAULTS, Family

ROWS = {
    "nemotron_h": Family(
        "nemotron_h",
        {
            "max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            "head_dim": 128,
            "n_groups": 8,
            "conv_kernel": 4,
            "use_conv_bias": True,
            "routed_scaling_factor": 1.0,
            "n_group": 1,
            "topk_group": 1,
            "norm_topk_prob": True,
        },
        """
        mlp_bias use_bias mamba_num_heads mamba_head_dim ssm_state_size time_step_limit n_routed_experts
        num_experts_per_tok moe_intermediate_size moe_shared_expert_intermediate_size moe_latent_size
        """,
        {
            "mlp_bias": None,
            "mamba_proj_bias": (False,),
            "mlp_hidden_act": ("relu2",),
            "mamba_hidden_act": ("silu", "swish"),
            "n_shared_experts": (1,),
        },
        {
            "layer_norm_epsilon": "rms_norm_eps",
            "attention_head_dim": "head_dim",
            "hybrid_override_pattern": "layer_types",
            "layers_block_type": "layer_types",
            "mamba_n_groups": "n_groups",
            "mamba_d_conv": "conv_kernel",
            "mamba_dt_limit": "time_step_limit",
            "mamba_conv_bias": "use_conv_bias",
        },
        embedding="model.embeddings",
        prediction="mtp.layers.0.enorm.weight",
        prediction_count="num_nextn_predict_layers",
    ),
    "granitemoehybrid": Family(
        "granitemoehybrid",
        USUAL_DEFAULTS
        | {
            "embedding_multiplier": 1.0,
            "logits_scaling": 1.0,
            "residual_multiplier": 1.0,
            "attention_multiplier": 1.0,
            "num_local_experts": 8,
            "mamba_n_groups": 1,
            "mamba_d_conv": 4,
            "mamba_expand": 2,
            "mamba_conv_bias": True,
        },
        """
        attention_bias position_embedding_type mamba_n_heads mamba_d_state mamba_proj_bias time_step_limit
        num_experts_per_tok shared_intermediate_size
        """,
        {
            "attention_bias": None,
            "position_embedding_type": ("nope", "rope"),
            "normalization_function": ("rmsnorm",),
        },
        {"layers_block_type": "layer_types"},
        interval=math.inf,
        forces_tokenizer="granitemoehybrid",
    ),
}
