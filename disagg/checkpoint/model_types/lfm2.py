"""LFM2, dense or with experts."""

from typing import Any

from disagg.checkpoint.model_types.family import Family, layer_numbers, positive

# The options from which the dense models derive their MLPs' width, with transformers' defaults.
_WIDTH_RULE = {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256}


def _respell_dense(given: dict[str, Any]) -> dict[str, Any]:
    """Turns `full_attn_idxs` into `layer_types`, and makes `intermediate_size` the MLPs' actual width."""
    options = dict(given)
    if "full_attn_idxs" in given and "layer_types" not in given:
        layers = range(positive("num_hidden_layers", given.get("num_hidden_layers")))
        full = layer_numbers("full_attn_idxs", given["full_attn_idxs"], layers)
        options["layer_types"] = ["full_attention" if layer in full else "conv" for layer in layers]
    adjusts, multiplier, multiple = (given.get(name, default) for name, default in _WIDTH_RULE.items())
    if adjusts and "intermediate_size" in given:
        width = 2 * positive("intermediate_size", given["intermediate_size"]) // 3
        if multiplier is not None:
            width = int(positive("block_ffn_dim_multiplier", multiplier, fractional=True) * width)
            width += -width % positive("block_multiple_of", multiple)
        options["intermediate_size"] = width
    return options


_DEFAULTS = {
    "max_position_embeddings": 128000,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000000.0,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
    "conv_L_cache": 3,
}
_ONLY: dict[str, tuple[Any, ...] | None] = {"block_use_swiglu": (True,), "use_pos_enc": (True,)}
_ALIASES = {"norm_eps": "rms_norm_eps", "tie_embedding": "tie_word_embeddings"}
# Options of training, and copies of other options under the publisher's own names.
_IGNORES = """
    block_dim block_norm_eps block_mlp_init_scale block_out_init_scale block_use_xavier_init conv_dim
    conv_dim_out conv_use_xavier_init num_heads
"""

ROWS = {
    "lfm2": Family(
        "lfm2",
        _DEFAULTS,
        "conv_bias",
        _ONLY,
        _ALIASES | {"block_ff_dim": "intermediate_size"},
        ignores=" ".join([_IGNORES, "full_attn_idxs", *_WIDTH_RULE]),
        nullable="block_ffn_dim_multiplier",
        between="conv",
        respell=_respell_dense,
    ),
    "lfm2_moe": Family(
        "lfm2",
        _DEFAULTS
        | {
            "num_dense_layers": 2,
            "use_expert_bias": True,
            "routed_scaling_factor": 1.0,
            "norm_topk_prob": True,
        },
        "conv_bias num_experts num_experts_per_tok moe_intermediate_size",
        _ONLY,
        _ALIASES,
        ignores=_IGNORES,
        between="conv",
    ),
}
