"""A reader of config.json, whether it uses the publisher's option names or transformers'.

The file is read as plain JSON, because importing transformers would add seconds to every process's start.
"""

import json
import math
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any

from disagg.checkpoint.model_types import FAMILIES, INERT, ONLY, SHARED, Family
from disagg.checkpoint.model_types.family import positive
from disagg.checkpoint.quantization import Unreadable, read_quantization
from disagg.checkpoint.unquantized import Unquantized
from disagg.errors import DisaggError

_LAYER_SPELLINGS = {
    "mamba": "linear_attention",
    "attention": "full_attention",
    "M": "linear_attention",
    "*": "full_attention",
    "-": "mlp",
    "E": "moe",
}
_ROPE_NEEDS = {
    "default": (),
    "proportional": (),
    "linear": ("factor",),
    "yarn": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
}
_GENERATORS = ("ForCausalLM", "ForConditionalGeneration")


class Config:
    """The text model's options, RoPE's included, in one flat table.

    A null value counts as absent, except in the family's `nullable` options.
    """

    def __init__(self, folder: Path, content: dict[str, Any] | None = None) -> None:
        """Reads the folder's config.json, or takes `content` in its place.

        The model that is served may have `hf_overrides`, so its config comes from `overrides.read_config`.
        """
        self.folder, outer = folder, content or read_json(folder / "config.json")
        self.outer = outer  # the file's content, which `vision.py` reads too
        self.model_type = str(outer.get("model_type")).removesuffix("_text")
        if self.model_type not in FAMILIES:
            raise DisaggError(
                f"model_type {outer.get('model_type')!r} is not supported; these are: {', '.join(FAMILIES)}"
            )
        self.family = family = FAMILIES[self.model_type]
        given = _flatten(outer, family)
        given |= {ours: given[other] for other, ours in family.aliases.items() if other in given}
        given = family.respell(given)
        self._refuse_unimplemented(given)
        modelopt = read_json(path) if (path := folder / "hf_quant_config.json").exists() else None
        declared = given.pop("quantization_config", None) or given.pop("compression_config", None)
        # The modules in a format that is not implemented, which text does not need.
        self.unreadable: Unreadable = {}
        self.quantization = read_quantization(declared, modelopt, self.unreadable)
        self.unquantized = Unquantized(modelopt or declared)
        if self.quantization and self.quantization.method == "mxfp4" and not family.mxfp4:
            raise DisaggError(f"quantization_config: mxfp4 is not implemented for {self.model_type}")
        self._names = {*SHARED.split(), *family.reads.split(), *family.defaults}
        self._options = family.defaults | given
        self._complete_rope()
        known = {*self._names, *INERT.split(), *family.ignores.split(), *ONLY, *family.only, *family.aliases}
        self.unknown = sorted(given.keys() - known)
        # Each entry is an id, a list of ids, or None.
        self.eos_token_ids = [outer.get("eos_token_id"), given.get("eos_token_id")]

    def _refuse_unimplemented(self, given: dict[str, Any]) -> None:
        for name, implemented in (ONLY | self.family.only).items():
            if name in given and implemented is not None and given[name] not in implemented:
                value = "" if isinstance(given[name], dict) else f"={json.dumps(given[name])}"
                raise DisaggError(f"config.json: {name}{value} is not implemented for {self.model_type}")
        classes = given.get("architectures")
        if isinstance(classes, list) and classes and not any(str(c).endswith(_GENERATORS) for c in classes):
            raise DisaggError(f"config.json: architectures names {classes[0]}, which generates no text")

    def _complete_rope(self) -> None:
        """Derives YaRN's factor if it is left out, as transformers does, and checks the scaling's options."""
        if self.get("rope_type") == "yarn" and self.get("factor") is None:
            positions = self.size("max_position_embeddings")
            self._options["factor"] = positions / self.size("original_max_position_embeddings", positions)
        for name in _ROPE_NEEDS[self.get("rope_type")]:
            self.number(name)

    def reads(self, name: str) -> bool:
        """Returns whether the family has an option of this name."""
        return name in self._names

    def get(self, name: str, default: Any = None) -> Any:
        assert self.reads(name), f"{name} must be listed for its family, or a model's identity omits it"
        return self._options.get(name, default)

    def inert(self, name: str) -> Any:
        """Returns an option's value or None, for an option that cannot change the answer to a text prompt.

        The prediction layer's options are examples.
        """
        assert name in INERT.split(), f"{name} must be listed in INERT"
        return self._options.get(name)

    def flag(self, name: str) -> bool:
        return bool(self.get(name, False))

    def size(self, name: str, default: int | None = None) -> int:
        """Returns an option that must be a positive integer. Without `default`, it must be present."""
        return int(positive(name, self.get(name, default)))

    def number(self, name: str, default: float | None = None) -> float:
        """Returns an option that must be a positive number. Without `default`, it must be present."""
        return float(positive(name, self.get(name, default), fractional=True))

    def count(self, name: str) -> int:
        """Returns an option that must be zero or a positive integer. An absent one is zero."""
        return self.size(name) if self.get(name) else 0

    @property
    def head_dim(self) -> int:
        return self.size("head_dim", self.size("hidden_size") // self.size("num_attention_heads"))

    @property
    def max_positions(self) -> int:
        positions = self.size("max_position_embeddings")
        if self.get("rope_type") != "yarn":
            return positions
        trained = self.size("original_max_position_embeddings", positions)
        return max(positions, int(trained * self.number("factor")))

    def layer_types(self, *implemented: str) -> list[str]:
        """Returns each layer's kind. If `implemented` lists kinds, any other kind is refused."""
        kinds = self.layer_kinds(self.get("layer_types") or ())
        if not kinds:
            interval = self.family.interval
            if self.reads("full_attention_interval"):
                interval = self.size("full_attention_interval", int(interval))
            layers = range(1, self.size("num_hidden_layers") + 1)
            kinds = [self.family.between if layer % interval else "full_attention" for layer in layers]
        for kind in kinds:
            if kind not in (implemented or (*_LAYER_SPELLINGS.values(), self.family.between)):
                raise DisaggError(f"config.json: {kind!r} in layer_types is not implemented")
        if len(kinds) != self.size("num_hidden_layers", len(kinds)):
            raise DisaggError(f"config.json: num_hidden_layers is not the {len(kinds)} of layer_types")
        return kinds

    def layer_kinds(self, listed: Iterable[object]) -> list[str]:
        """Returns our names for the kinds of layers in a list, or in a pattern with a letter for each."""
        spellings = _LAYER_SPELLINGS | self.family.layer_aliases
        return [spellings.get(str(kind), str(kind)) for kind in listed]

    def computation(self) -> dict[str, Any]:
        """Returns the options that the model's outputs depend on.

        The result is the same for the publisher's config and for one that transformers saved. Options that
        are off, or have a neutral value, are left out.
        """
        options = {name: self.get(name) for name in sorted(self._names - {"full_attention_interval"})}
        options |= {
            "head_dim": self.head_dim,
            "num_key_value_heads": self.size("num_key_value_heads", self.size("num_attention_heads")),
            "layer_types": self.layer_types(),
            "num_hidden_layers": len(self.layer_types()),
            "quantization": self.quantization and str(self.quantization),
        }
        neutral = {"time_step_limit": [0, math.inf], "partial_rotary_factor": 1, "decoder_sparse_step": 1}
        return {"model_type": self.model_type} | {
            name: value
            for name, value in options.items()
            if value not in (None, [], neutral.get(name, name == "truncate"))
        }


def read_json(path: Path) -> dict[str, Any]:
    def untag(table: dict[str, Any]) -> Any:
        # transformers writes an infinity as an object whose only key is `__float__`.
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


def _flatten(outer: dict[str, Any], family: Family) -> dict[str, Any]:
    """Returns one table of the top-level options, those in `text_config` and those of RoPE."""
    nullable = family.nullable.split()
    options = _without_nulls(outer, nullable) | _table(outer, "text_config", nullable)
    if "tie_word_embeddings" in outer:  # the output layer belongs to the outer model
        options["tie_word_embeddings"] = outer["tie_word_embeddings"]
    scaling = _table(options, "rope_scaling")
    if family.has_rope_by_kind:
        rope = flatten_rope(_table(options, "rope_parameters") | scaling)
    else:
        rope = scaling or _table(options, "rope_parameters")
    if nested := [name for name, value in rope.items() if isinstance(value, dict)]:
        raise DisaggError(
            f"config.json: a RoPE option for each kind of layer ({nested[0]}) is not implemented"
        )
    return options | {"rope_type": rope.get("type", "default")} | rope


def flatten_rope(rope: dict[str, Any]) -> dict[str, Any]:
    """Respells RoPE options that are nested by kind of layer as the flat ones of Gemma 3's publisher.

    The full layers' options become the model's own, and the sliding layers' base is `rope_local_base_freq`.
    """
    full, sliding = _table(rope, "full_attention"), _table(rope, "sliding_attention")
    flat = {
        name: value for name, value in rope.items() if name not in ("full_attention", "sliding_attention")
    }
    if "type" in flat:  # the older name of `rope_type`, which must override the nested one
        flat.setdefault("rope_type", flat["type"])
    if "rope_theta" in sliding:
        flat["rope_local_base_freq"] = sliding.pop("rope_theta")
    for name, value in sliding.items():
        if name not in ("rope_type", "type") or value != "default":
            raise DisaggError(
                f"config.json: {name}={json.dumps(value)} is not implemented for sliding layers' RoPE"
            )
    return full | flat


def _table(parent: dict[str, Any], name: str, nullable: Container[str] = ()) -> dict[str, Any]:
    """Returns the options in the object `parent[name]`, which may be absent."""
    inner = parent.get(name) or {}
    if not isinstance(inner, dict):
        raise DisaggError(f"config.json: {name} must be an object")
    return _without_nulls(inner, nullable)


def _without_nulls(options: dict[str, Any], nullable: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None or name in nullable}
