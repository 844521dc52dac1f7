"""Kimi Linear."""

from typing import Any

from disagg.checkpoint.model_types.family import Family, layer_numbers, mlp_layer_types, positive
from disagg.errors import DisaggError

_ROTARY_DIM = 64  # the default of `qk_rope_head_dim`
# Our names for the options in `linear_attn_config`.
_LINEAR = {
    "head_dim": "linear_head_dim",
    "num_heads": "linear_num_heads",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
}


def _respell(given: dict[str, Any]) -> dict[str, Any]:
    """Flattens `linear_attn_config`, and lists each layer's kinds of attention and of feed-forward layer."""
    linear: dict[str, Any] = given.get("linear_attn_config", {})
    if not isinstance(linear, dict):
        raise DisaggError("config.json: linear_attn_config must be an object")
    options = given | {_LINEAR.get(name, name): value for name, value in linear.items() if value is not None}
    # The publisher's `head_dim` and `rope_theta` have no effect.
    options["head_dim"] = given.get("qk_rope_head_dim", _ROTARY_DIM)
    options.pop("rope_theta", None)
    layers = range(positive("num_hidden_layers", given.get("num_hidden_layers")))
    if "layer_types" not in given:
        options["layer_types"] = _layer_types(linear, len(layers))
    options["mlp_layer_types"] = mlp_layer_types(given, len(layers), 1)
    return options


def _layer_types(linear: dict[str, Any], count: int) -> list[str]:
    """Returns the kinds of `count` layers. The lists in `linear_attn_config` number the layers from 1."""
    layers, lists = range(1, count + 1), ("full_attn_layers", "kda_layers")
    full = [*layers[4::4]]  # transformers' default
    if any(name in linear for name in lists):
        full, recurrent = (layer_numbers(name, linear.get(name), layers) for name in lists)
        if sorted(full + recurrent) != [*layers]:
            raise DisaggError("config.json: full_attn_layers and kda_layers must name each layer once")
    return ["full_attention" if layer in full else "linear_attention" for layer in layers]


ROWS = {
    "kimi_linear": Family(
        "kimi_linear",
        {
            "max_position_embeddings": 1048576,
            "rms_norm_eps": 1e-5,
            "kv_lora_rank": 512,
            "head_dim": _ROTARY_DIM,
            "qk_nope_head_dim": 128,
            "v_head_dim": 128,
            "linear_head_dim": 128,
            "linear_num_heads": 32,
            "linear_conv_kernel_dim": 4,
            "n_shared_experts": 1,
            "routed_scaling_factor": 2.446,
            "n_group": 1,
            "topk_group": 1,
            "norm_topk_prob": True,
        },
        """
        attention_bias q_lora_rank mlp_layer_types n_routed_experts num_experts_per_tok moe_intermediate_size
        """,
        {
            "attention_bias": None,
            "mla_use_nope": (True,),
            "rope_type": ("default",),
            "moe_router_activation_func": ("sigmoid",),
            "use_grouped_topk": (True,),
            "topk_method": ("noaux_tc",),
            "moe_layer_freq": (1,),
            # Kimi K3's text model has this type too, and these further options.
            "attn_res_block_size": (),
            "gate_lower_bound": (),
            "use_full_rank_gate": (False,),
            "mla_use_output_gate": (False,),
            "routed_expert_hidden_size": (),
        },
        {
            "qk_rope_head_dim": "head_dim",
            "model_max_length": "max_position_embeddings",
            "moe_renormalize": "norm_topk_prob",
            "num_expert_group": "n_group",
            "num_local_experts": "n_routed_experts",
            "num_experts": "n_routed_experts",
            "num_experts_per_token": "num_experts_per_tok",
            "num_shared_experts": "n_shared_experts",
        },
        ignores="qk_head_dim linear_attn_config full_attn_layers kda_layers first_k_dense_replace",
        forces_tokenizer="kimi_linear",
        respell=_respell,
    ),
}
