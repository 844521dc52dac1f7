"""Finds whether a checkpoint has a vision tower that we can run, and reads that tower's options.

A model whose tower we cannot run still serves text. `NoTower` then says why it takes no images.
"""

import json
import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from disagg.checkpoint.config import Config, read_json
from disagg.checkpoint.image_tokens import ImageTokens
from disagg.checkpoint.model_types import INERT
from disagg.checkpoint.model_types.family import positive
from disagg.checkpoint.model_types.towers import SAVED_EVERYWHERE, TowerKind
from disagg.checkpoint.tensors import tensor_names
from disagg.errors import DisaggError

_HARMLESS = f"{INERT} {SAVED_EVERYWHERE} add_cross_attention is_encoder_decoder tie_word_embeddings"


class NoTower(DisaggError):
    """The model takes no images, for the reason in the message."""


class UnsupportedTower(NoTower):
    """The checkpoint has a tower, but with an option that is not implemented or not valid."""


@dataclass(frozen=True)
class Vision:
    """A tower's checked options. The tower's input for a pixel's byte is byte * scale + shift."""

    module: str  # the tower's module in disagg.models.towers
    options: dict[str, Any]  # has the keys of `TowerKind.defaults`
    scale: tuple[float, ...]  # for each channel
    shift: tuple[float, ...]
    unknown: list[str]  # the options of `vision_config` that we do not know, and ignore

    def __getitem__(self, name: str) -> Any:
        return self.options[name]


def find_vision(config: Config) -> Vision | None:
    """Returns the result of `read_vision`, or None if the model takes no images."""
    with suppress(NoTower):
        return read_vision(config)
    return None


def read_vision(config: Config) -> Vision:
    """Returns the options of a model's tower, or raises `NoTower`.

    If the folder has no weight files, the config alone decides whether there is a tower.
    """
    kind = config.family.tower
    if config.outer.get("vision_config") is None:
        raise NoTower("the model has no vision tower")
    if kind is None:
        raise NoTower(f"the vision tower of {config.model_type} is not implemented")
    if config.outer.get("language_model_only"):
        raise NoTower("the vision tower is not loaded, because of --language-model-only")
    if (names := tensor_names(config.folder)) and names.isdisjoint(kind.markers):
        raise NoTower(f"the checkpoint has no vision tower: its weights lack {kind.markers[0]}")
    return _described(config, kind)


def image_computation(config: Config) -> dict[str, Any]:
    """Returns the options that affect only prompts with images, whether or not the tower is loaded."""
    if not (kind := config.family.tower) or config.outer.get("vision_config") is None:
        return {}
    try:
        vision = _described(config, kind)
    except UnsupportedTower:
        return {}
    tokens = ImageTokens.of(config)
    return {f"vision_config's {name}": value for name, value in vision.options.items()} | {
        "the image processor's normalization": [vision.scale, vision.shift],
        "image_token_id": tokens.placeholder,
        "pad_token_id": tokens.padding,
        "mrope_section": tokens.sections,
        "use_bidirectional_attention": tokens.bidirectional,
    }


def _described(config: Config, kind: TowerKind) -> Vision:
    """Returns the tower that the config and the processor's files describe, or raises `UnsupportedTower`."""
    try:
        if ImageTokens.of(config).sections == ():
            raise DisaggError("config.json: mrope_section must be three counts of frequencies")
        for module, reason in config.unreadable.items():
            if "visual" in module or "vision" in module:
                raise DisaggError(f"{module}: {reason}")
        given = _given(config.outer, kind)
        options = {
            name: _checked(name, given.get(name, usual), usual) for name, usual in kind.defaults.items()
        }
        _check_sizes(options, config)
        scale, shift = _normalization(config.folder, kind)
    except DisaggError as error:
        raise UnsupportedTower(f"the vision tower is not loaded: {error}") from None
    known = {*options, *kind.only, *kind.ignores.split(), *_HARMLESS.split()}
    return Vision(kind.module, options, scale, shift, sorted(given.keys() - known))


def _given(outer: dict[str, Any], kind: TowerKind) -> dict[str, Any]:
    """Returns the tower's options as one table, under our names. Refuses values that are not implemented."""
    own = outer["vision_config"]
    rope = (own.get("rope_scaling") or own.get("rope_parameters") or {}) if isinstance(own, dict) else None
    if not isinstance(rope, dict):
        raise DisaggError("config.json: vision_config and its rope_parameters must be objects")
    flat = own | {"rope_type": rope.get("type")} | rope | {name: outer.get(name) for name in kind.outer}
    given = {kind.aliases.get(name, name): value for name, value in flat.items() if value is not None}
    for name, implemented in kind.only.items():
        if name in given and given[name] not in implemented:
            raise DisaggError(
                f"config.json: vision_config's {name}={json.dumps(given[name])} is not implemented"
            )
    return given


def _checked(name: str, value: Any, default: Any) -> Any:
    """Returns an option's value, which must be of the same sort as its default."""
    if isinstance(default, bool):
        return bool(value)
    if not isinstance(default, list):
        return positive(f"vision_config's {name}", value, fractional=isinstance(default, float))
    if not isinstance(value, list) or any(type(each) is not int for each in value):
        raise DisaggError(f"config.json: vision_config's {name} must be a list of layers")
    return value


def _check_sizes(options: dict[str, Any], config: Config) -> None:
    """Raises unless the tower's sizes fit each other and the text model."""

    def require(holds: bool, name: str, rule: str) -> None:
        if not holds:
            raise DisaggError(f"config.json: vision_config's {name} ({options[name]}) must {rule}")

    if heads := options.get("num_attention_heads"):
        width = "head_dim" if "head_dim" in options else "hidden_size"
        # Pairs of a head's dimensions are packed together, and RoPE gives half of the pairs to each axis.
        multiple = (4 if "rope_theta" in options else 2) * (1 if width == "head_dim" else heads)
        require(options[width] % multiple == 0, width, f"be a multiple of {multiple}")
        kv_heads = options.get("num_key_value_heads", heads)
        require(heads % kv_heads == 0, "num_key_value_heads", f"divide the {heads} heads")
    if "image_size" in options:
        require(options["image_size"] >= options["patch_size"], "image_size", "hold a patch")
    if positions := options.get("num_position_embeddings"):
        require(math.isqrt(positions) ** 2 == positions, "num_position_embeddings", "be a square")
    if outputs := options.get("out_hidden_size"):
        require(outputs == config.size("hidden_size"), "out_hidden_size", "be the text model's hidden_size")


def processor_settings(folder: Path) -> dict[str, Any]:
    """Returns the image processor's settings. transformers 5 saves them within processor_config.json."""
    files = [folder / f"{name}_config.json" for name in ("processor", "preprocessor")]
    outer, own = (read_json(path) if path.exists() else {} for path in files)
    return nested if isinstance(nested := outer.get("image_processor"), dict) else own


def _normalization(folder: Path, kind: TowerKind) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Returns each channel's scale and shift, which do what the image processor does after resizing."""
    given = processor_settings(folder)

    def channels(name: str, default: Any, applies: str, by_default: bool, neutral: float) -> list[float]:
        value = default if given.get(name) is None else given[name]
        values = [*value] if isinstance(value, list | tuple) else [value] * 3
        if not given.get(applies, by_default):
            return [neutral] * 3
        if len(values) != 3 or any(
            type(each) not in (int, float) or (neutral and each <= 0) for each in values
        ):
            raise DisaggError(f"the image processor's {name} cannot be {json.dumps(value)}")
        return values

    factors = channels("rescale_factor", 1 / 255, "do_rescale", True, 1)
    # A copy of a model may lack both of the processor's files. Then use 0.5 for the mean and the deviation,
    # as every published model that normalizes does.
    mean, std = (kind.mean, kind.std) if given else (0.5, 0.5)
    means = channels("image_mean", mean, "do_normalize", kind.normalizes, 0)
    stds = channels("image_std", std, "do_normalize", kind.normalizes, 1)
    return (
        tuple(factor / std for factor, std in zip(factors, stds, strict=True)),
        tuple(-mean / std for mean, std in zip(means, stds, strict=True)),
    )
