"""Reads a model's config.json and generation_config.json with the changes that `FileOptions` ask for."""

import json
from pathlib import Path
from typing import Any

from disagg.checkpoint.config import Config, flatten_rope, read_json
from disagg.checkpoint.model_types import family_of
from disagg.errors import DisaggError
from disagg.protocol.sampling_params import SamplingParams
from disagg.settings.options import FileOptions

SAMPLING_FIELDS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
}
_ROPE_TABLES = ("rope_parameters", "rope_scaling")
_UNSCALED_ROPE = {"rope_theta", "rope_local_base_freq", "partial_rotary_factor"}  # what a null table leaves

Json = dict[str, Any]


def read_config(model: Path | str, options: FileOptions) -> Config:
    """Returns the config in the folder `model`, with `hf_overrides` applied."""
    content, changes = read_json(Path(model, "config.json")), json.loads(options.hf_overrides or "{}")
    if changes and (family := family_of((content | changes).get("model_type"))):
        content = _overridden(content, changes, family.has_rope_by_kind)
    elif changes:
        content |= changes  # for `Config` to refuse the model type
    if options.language_model_only:
        content["language_model_only"] = True
    return Config(Path(model), content)


def text_config(folder: Path) -> Config:
    """Returns the config in `folder` without its vision tower, which a draft model never runs."""
    return Config(folder, read_json(folder / "config.json") | {"language_model_only": True})


def _overridden(config: Json, changes: Json, by_kind: bool) -> Json:
    """Returns `config` with `changes`, which are `hf_overrides`, applied.

    A change reaches the text model whether or not the config nests that under `text_config`. RoPE's options
    may be in `rope_scaling` or in `rope_parameters`, and if `by_kind`, nested there by kind of layer.
    A `vision_config` keeps the options that the changes do not name.
    """
    own = {name: value for name, value in changes.items() if name not in ("text_config", *_ROPE_TABLES)}
    if isinstance(own.get("vision_config"), dict) and isinstance(config.get("vision_config"), dict):
        own["vision_config"] = config["vision_config"] | own["vision_config"]
    inner = changes.get("text_config", {})
    if not isinstance(inner, dict):
        raise DisaggError("hf_overrides: text_config must be an object")
    if isinstance(config.get("text_config"), dict):
        of_text = {
            name: value for name, value in changes.items() if name not in ("text_config", "model_type")
        }
        return config | own | {"text_config": _overridden(config["text_config"], of_text | inner, by_kind)}
    if inner:
        return _overridden(
            config, {name: changes[name] for name in changes.keys() - {"text_config"}} | inner, by_kind
        )
    rope: Json = {}
    parameters, scaling = map(config.get, _ROPE_TABLES)
    stored = [parameters, scaling] if by_kind else [scaling or parameters]  # the tables that `Config` reads
    for table in [*stored, *map(changes.get, _ROPE_TABLES)]:
        if not isinstance(table, dict | None):
            raise DisaggError(f"hf_overrides: the options of RoPE must be an object, not {table!r}")
        flat = flatten_rope(table or {}) if by_kind else table or {}
        rope |= {"rope_type" if name == "type" else name: value for name, value in flat.items()}
    if any(changes.get(name, {}) is None for name in _ROPE_TABLES):
        rope = {name: rope[name] for name in rope.keys() & _UNSCALED_ROPE}
    rope |= {name: own[name] for name in own.keys() & rope.keys()}
    return config | own | {"rope_scaling": None, "rope_parameters": rope or None}


def read_generation_config(model: Path, options: FileOptions) -> tuple[Json, int | None]:
    """Returns the generation config that `options` choose and override, and the limit on an answer's tokens.

    The model's end tokens are kept unless others are named. A `max_new_tokens` from the operator, unlike the
    model's own, is the limit, which holds for every request.
    """
    own = read_json(path) if (path := model / "generation_config.json").exists() else {}
    chosen = own if options.generation_config == "auto" else {}
    if options.generation_config not in ("auto", "vllm"):
        chosen = read_json(Path(options.generation_config).expanduser() / "generation_config.json")
    changes: Json = json.loads(options.override_generation_config or "{}")
    if "max_tokens" in changes:
        changes["max_new_tokens"] = changes.pop("max_tokens")
    if unknown := changes.keys() - {*SAMPLING_FIELDS, "eos_token_id"}:
        raise DisaggError(
            f"override_generation_config takes {', '.join(SAMPLING_FIELDS)}, not {min(unknown)}"
        )
    values = {SAMPLING_FIELDS[name]: changes[name] for name in changes.keys() & SAMPLING_FIELDS}
    SamplingParams(
        **{name: value for name, value in values.items() if value is not None}
    )  # raises if a value is invalid
    operators = changes if options.generation_config == "auto" else chosen | changes
    return {"eos_token_id": own.get("eos_token_id")} | chosen | changes, operators.get("max_new_tokens")
