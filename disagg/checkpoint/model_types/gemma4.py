"""Gemma 4, and its unified models, whose text model is the same."""

from typing import Any

from disagg.checkpoint.model_types.family import Family, positive
from disagg.checkpoint.model_types.towers import GEMMA4, GEMMA4_UNIFIED, TowerKind
from disagg.errors import DisaggError

_FULL, _SLIDING = "full_attention", "sliding_attention"
_INTERVAL, _GLOBAL_HEAD_DIM = 6, 512  # transformers' defaults
# Maps an option in `per_layer_config` to the publisher's name for its value in the full layers.
_GLOBAL_NAMES = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}

_DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "rope_theta": 1000000.0,
    "rope_local_base_freq": 10000.0,
}


def _respell(given: dict[str, Any]) -> dict[str, Any]:
    """States the layers' kinds, the full layers' heads and their RoPE, as transformers derives them."""
    options, known = dict(given), _DEFAULTS | given
    kinds = options["layer_types"] = _layer_types(known)
    if "per_layer_config" in given:
        full = _full_layers_options(options.pop("per_layer_config"), kinds)
    else:
        full = {"head_dim": given.get("global_head_dim", _GLOBAL_HEAD_DIM)}
        if given.get("attention_k_eq_v") and "num_global_key_value_heads" in given:
            full["num_key_value_heads"] = given["num_global_key_value_heads"]
    options |= {ours: full.get(name, known[name]) for name, ours in _GLOBAL_NAMES.items()}
    if "rope_parameters" not in given and "rope_scaling" not in given:
        options |= {
            "rope_type": "proportional",
            "partial_rotary_factor": given.get("partial_rotary_factor", 0.25),
        }
    if options["rope_type"] == "default":  # plain RoPE rotates whole heads, whatever the config says
        options.pop("partial_rotary_factor", None)
    elif positive("partial_rotary_factor", options.get("partial_rotary_factor", 1), fractional=True) > 1:
        raise DisaggError("config.json: partial_rotary_factor must be at most 1")
    return options


def _layer_types(options: dict[str, Any]) -> list[str]:
    """Returns each layer's kind, and checks that every layer without K and V has one to read."""
    layers = range(1, positive("num_hidden_layers", options["num_hidden_layers"]) + 1)
    given = options.get("layer_types") or [_SLIDING if layer % _INTERVAL else _FULL for layer in layers]
    if not isinstance(given, list):
        raise DisaggError("config.json: layer_types must be a list")
    kinds = [*map(str, given[:-1]), _FULL]  # transformers makes the last layer a full one
    if shared := options.get("num_kv_shared_layers"):
        storing = kinds[: -positive("num_kv_shared_layers", shared)]
        if lacking := {*kinds} - {*storing}:
            raise DisaggError(
                f"config.json: num_kv_shared_layers ({shared}) leaves no {min(lacking)} with K and V"
            )
    return kinds


def _full_layers_options(by_layer: Any, kinds: list[str]) -> dict[str, Any]:
    """Returns the options that `per_layer_config` gives to all full layers. It may hold nothing else."""
    if isinstance(by_layer, dict) and all(str(layer).isdecimal() for layer in by_layer):
        own = {int(layer): options for layer, options in by_layer.items() if options}
        last = own.get(len(kinds) - 1, {})
        expected = {layer: last for layer, kind in enumerate(kinds) if kind == _FULL and last}
        if own == expected and isinstance(last, dict) and last.keys() <= _GLOBAL_NAMES.keys():
            return last
    raise DisaggError(
        "config.json: per_layer_config is implemented only to give all full layers "
        "one head_dim and one num_key_value_heads"
    )


def _family(tower: TowerKind, defaults: dict[str, Any]) -> Family:
    return Family(
        "gemma4",
        _DEFAULTS | defaults,
        """
        attention_bias attention_k_eq_v global_head_dim num_global_key_value_heads num_kv_shared_layers
        use_double_wide_mlp final_logit_softcapping hidden_size_per_layer_input vocab_size_per_layer_input
        enable_moe_block num_experts top_k_experts moe_intermediate_size
        """,
        {
            **dict.fromkeys(("attention_bias", "sliding_window", "final_logit_softcapping")),
            "partial_rotary_factor": None,
            "rope_type": ("default", "proportional"),
            "hidden_act": None,  # transformers reads only `hidden_activation`
            "hidden_activation": ("gelu_pytorch_tanh",),
            "use_bidirectional_attention": ("vision",),  # text stays causal
        },
        {"expert_intermediate_size": "moe_intermediate_size"},
        ignores="""
        audio_config audio_token_id boa_token_id eoa_token_id eoa_token_index boi_token_id eoi_token_id
        vision_soft_tokens_per_image
        """,
        nullable="sliding_window",
        between=_SLIDING,
        float16=False,
        tower=tower,
        respell=_respell,
    )


ROWS = {
    "gemma4": _family(
        GEMMA4,
        {
            "max_position_embeddings": 131072,
            "sliding_window": 512,
            "hidden_size_per_layer_input": 256,
            "vocab_size_per_layer_input": 262144,
        },
    ),
    "gemma4_unified": _family(GEMMA4_UNIFIED, {"max_position_embeddings": 262144, "sliding_window": 1024}),
}
