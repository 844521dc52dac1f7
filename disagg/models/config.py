"""A checkpoint's config.json, in its publisher's spelling or in transformers'.

It is read plainly, because importing transformers would add seconds to every process's start.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from disagg.errors import DisaggError

__all__ = ["FAMILIES", "Config", "Family", "read_json"]


@dataclass(frozen=True)
class Family:
    """What must be known about a model type before torch is imported."""

    module: str  # in disagg.models.families
    defaults: dict[str, Any]  # transformers' own, for options that a config may leave out
    only: dict[str, tuple[Any, ...]] = field(default_factory=dict)  # implemented values, besides null
    aliases: dict[str, str] = field(default_factory=dict)  # another spelling: ours


_ONLY: dict[str, tuple[Any, ...]] = {
    "quantization_config": (),
    "dual_chunk_attention_config": (),
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "rope_interleaved": (False,),
    "use_sliding_window": (False,),
    "partial_rotary_factor": (1,),
    "rope_type": ("default", "linear", "llama3", "yarn"),
    "mscale": (),
    "mscale_all_dim": (),
}
_QWEN = {"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 10000.0}
_LLAMA = _QWEN | {"max_position_embeddings": 2048}
_GATED = _QWEN | {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_GATED_ONLY: dict[str, tuple[Any, ...]] = {
    "attn_output_gate": (True,),
    "output_gate_type": ("silu", "swish"),
    "partial_rotary_factor": (0.125, 0.25, 0.5, 0.75, 1),
}
_EXPERTS = {"num_local_experts": "num_experts"}

FAMILIES = {
    "llama": Family("llama", _LLAMA, {"sliding_window": ()}),
    "qwen2": Family("qwen2", _QWEN),
    "qwen3": Family("qwen3", _QWEN | {"head_dim": 128}),
    "qwen3_moe": Family("qwen3", _QWEN, aliases=_EXPERTS),
    "qwen3_next": Family("qwen3_5", _GATED | {"norm_topk_prob": True}, _GATED_ONLY, _EXPERTS),
    "qwen3_5": Family("qwen3_5", _GATED, _GATED_ONLY),
    "qwen3_5_moe": Family(
        "qwen3_5", _GATED | {"norm_topk_prob": True}, _GATED_ONLY | {"norm_topk_prob": (True,)}, _EXPERTS
    ),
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
        {
            "sliding_window": (),
            "attention_bias": (False,),
            "mamba_proj_bias": (False,),
            "mlp_hidden_act": ("relu2",),
            "mamba_hidden_act": ("silu", "swish"),
            "n_shared_experts": (1,),
        },
        {
            "layer_norm_epsilon": "rms_norm_eps",
            "attention_head_dim": "head_dim",
            "layers_block_type": "layer_types",
            "mamba_n_groups": "n_groups",
            "mamba_d_conv": "conv_kernel",
            "mamba_dt_limit": "time_step_limit",
            "mamba_conv_bias": "use_conv_bias",
        },
    ),
    "granitemoehybrid": Family(
        "granitemoehybrid",
        _LLAMA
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
        {"position_embedding_type": ("nope", "rope"), "normalization_function": ("rmsnorm",)},
        {"layers_block_type": "layer_types"},
    ),
}

_LAYER_SPELLINGS = {
    "mamba": "linear_attention",
    "attention": "full_attention",
    "M": "linear_attention",
    "*": "full_attention",
    "-": "mlp",
    "E": "moe",
}


class Config:
    """The text model's options in one flat table, RoPE's among them. A null counts as left out."""

    def __init__(self, folder: Path) -> None:
        outer = read_json(folder / "config.json")
        self.model_type = str(outer.get("model_type")).removesuffix("_text")
        if self.model_type not in FAMILIES:
            raise DisaggError(
                f"model_type {outer.get('model_type')!r} is not supported; these are: {', '.join(FAMILIES)}"
            )
        self.family = FAMILIES[self.model_type]
        given = _flatten(outer)
        given |= {ours: given[other] for other, ours in self.family.aliases.items() if other in given}
        for name, implemented in (_ONLY | self.family.only).items():
            if name in given and given[name] not in implemented:
                value = "" if isinstance(given[name], dict) else f"={json.dumps(given[name])}"
                raise DisaggError(f"config.json: {name}{value} is not implemented for {self.model_type}")
        self._options = self.family.defaults | given
        self.used: dict[str, Any] = {"model_type": self.model_type}  # what a model's identity depends on

    def get(self, name: str, default: Any = None) -> Any:
        value = self.used[name] = self._options.get(name, default)
        return value

    def flag(self, name: str) -> bool:
        return bool(self.get(name, False))

    def size(self, name: str, default: int | None = None) -> int:
        return int(self._positive(name, default, (int,), "integer"))

    def number(self, name: str, default: float | None = None) -> float:
        return float(self._positive(name, default, (int, float), "number"))

    def layer_types(self, *known: str, period: int | None = 1) -> list[str]:
        """Each layer's kind. Where the config lists none, each `period`-th is full attention."""
        listed = self.get("layer_types") or self.get("hybrid_override_pattern")
        if not listed:
            layers = range(1, self.size("num_hidden_layers") + 1)
            listed = [
                "full_attention" if period and layer % period == 0 else "linear_attention" for layer in layers
            ]
        kinds = [_LAYER_SPELLINGS.get(str(kind), str(kind)) for kind in listed]
        for kind in kinds:
            if kind not in known:
                raise DisaggError(f"config.json: {kind!r} in layer_types is not implemented")
        if len(kinds) != self.size("num_hidden_layers", len(kinds)):
            raise DisaggError(f"config.json: num_hidden_layers is not the {len(kinds)} of layer_types")
        return kinds

    def _positive(self, name: str, default: float | None, types: tuple[type, ...], kind: str) -> Any:
        value = self.get(name, default)
        if value is None:
            raise DisaggError(f"config.json lacks {name}")
        if type(value) not in types or not value > 0:
            raise DisaggError(f"config.json: {name} must be a positive {kind}, not {json.dumps(value)}")
        return value


def read_json(path: Path) -> dict[str, Any]:
    def untag(table: dict[str, Any]) -> Any:
        # How transformers writes an infinity.
        return float(table["__float__"]) if table.keys() == {"__float__"} else table

    try:
        content = json.loads(path.read_bytes(), object_hook=untag)
    except OSError as error:
        raise DisaggError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise DisaggError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise DisaggError(f"{path} must hold a JSON object")
    return content


def _flatten(outer: dict[str, Any]) -> dict[str, Any]:
    def table(parent: dict[str, Any], name: str) -> dict[str, Any]:
        inner = parent.get(name) or {}
        if not isinstance(inner, dict):
            raise DisaggError(f"config.json: {name} must be an object")
        return {key: value for key, value in inner.items() if value is not None}

    options = {key: value for key, value in outer.items() if value is not None} | table(outer, "text_config")
    if "tie_word_embeddings" in outer:  # the output layer belongs to the outer model
        options["tie_word_embeddings"] = outer["tie_word_embeddings"]
    rope = table(options, "rope_scaling") or table(options, "rope_parameters")
    return options | {"rope_type": rope.get("type", "default")} | rope
