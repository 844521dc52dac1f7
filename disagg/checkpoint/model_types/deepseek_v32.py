"""DeepSeek-V3.2 and GLM-5, which are DeepSeek-V3 with an indexer."""

from dataclasses import replace
from functools import partial
from typing import Any

from disagg.checkpoint.model_types.deepseek import ROWS as _DEEPSEEK
from disagg.checkpoint.model_types.family import kinds_of_layers, mlp_layer_types, positive
from disagg.errors import DisaggError

_V3 = _DEEPSEEK["deepseek_v3"]
_DENSE_LAYERS = 3  # the default of `first_k_dense_replace`
_LETTERS = {"F": "full", "S": "shared"}  # of `index_topk_pattern`


def _respell_deepseek(given: dict[str, Any]) -> dict[str, Any]:
    """Returns `_respell`'s options. Refuses layers without an indexer, since transformers gives each one."""
    options = _respell(given, interleaved=False)
    if "shared" in options["indexer_types"]:
        raise DisaggError(
            "config.json: layers without an indexer (indexer_types, index_topk_pattern or index_topk_freq) "
            "are not implemented for deepseek_v32"
        )
    return options


def _respell(given: dict[str, Any], *, interleaved: bool) -> dict[str, Any]:
    """Lists each layer's kinds of indexer and of feed-forward layer, and says how the indexer rotates."""
    layers = positive("num_hidden_layers", given.get("num_hidden_layers"))
    options = {"indexer_rope_interleave": interleaved} | given
    # GLM-5.2's own `head_dim` has no effect.
    options["head_dim"] = given.get("qk_rope_head_dim", _V3.defaults["head_dim"])
    options["mlp_layer_types"] = mlp_layer_types(given, layers, _DENSE_LAYERS)
    options["indexer_types"] = _indexer_types(given, layers)
    return options


def _indexer_types(given: dict[str, Any], layers: int) -> list[str]:
    """Returns "full" for each layer with an indexer, and "shared" for each that reuses a choice."""
    name = "indexer_types" if "indexer_types" in given else "index_topk_pattern"
    kinds = given.get(name)
    if kinds is None:
        name, every = "index_skip_topk_offset", positive("index_topk_freq", given.get("index_topk_freq") or 1)
        offset = positive(name, given.get(name, 2)) if given.get(name) != 0 else 0
        kinds = ["shared" if max(layer + 1 - offset, 0) % every else "full" for layer in range(layers)]
    elif isinstance(kinds, str):
        kinds = [_LETTERS.get(letter) for letter in kinds]
    kinds = kinds_of_layers(name, kinds, layers, "full", "shared")
    if kinds[0] == "shared":
        raise DisaggError(f"config.json: {name} gives the first layer no indexer, and no choice precedes it")
    return kinds


_V32 = replace(
    _V3,
    module="deepseek_v32",
    defaults={
        name: value
        for name, value in _V3.defaults.items()
        if name not in ("rope_interleave", "first_k_dense_replace")
    }
    | {"max_position_embeddings": 163840, "index_topk": 2048, "index_head_dim": 128, "index_n_heads": 64},
    reads=f"{_V3.reads} mlp_layer_types indexer_types indexer_rope_interleave",
    only=_V3.only | {"rope_interleave": (True,), "moe_router_dtype": ("float32",)},
    aliases=_V3.aliases | {"num_experts": "n_routed_experts"},
    ignores=f"""
    {_V3.ignores} first_k_dense_replace index_topk_pattern index_topk_freq index_skip_topk_offset
    index_share_for_mtp_iteration
    """,
    nullable="",
    layer_aliases=dict.fromkeys(("indexed_attention", "deepseek_sparse_attention"), "full_attention"),
)

ROWS = {
    "deepseek_v32": replace(
        _V32,
        only=_V32.only | {"indexer_rope_interleave": (False,)},
        respell=_respell_deepseek,
    ),
    "glm_moe_dsa": replace(
        _V32,
        defaults=_V32.defaults
        | {
            "max_position_embeddings": 202752,
            "rms_norm_eps": 1e-5,
            "q_lora_rank": 2048,
            "qk_nope_head_dim": 192,
            "v_head_dim": 256,
            "n_group": 1,
            "topk_group": 1,
            "index_n_heads": 32,
        },
        only=_V32.only | {"indexer_rope_interleave": (True,)},
        respell=partial(_respell, interleaved=True),
    ),
}
