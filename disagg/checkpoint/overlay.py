"""Writes an overlay: a model folder with another tokenizer or edited configs, for all processes to read.

An overlay holds the small files, and a link to the weights' folder. Its name has a digest of those contents,
so it is written once and never changes.
"""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import xxhash

from disagg.checkpoint.config import read_json
from disagg.checkpoint.facts import LONGEST_ANSWER, SAMPLING_FIELDS
from disagg.checkpoint.tensors import WEIGHTS_LINK
from disagg.errors import DisaggError
from disagg.protocol.sampling_params import SamplingParams
from disagg.settings.options import FileOptions

CONFIG_FILES = ["config.json", "generation_config.json", "hf_quant_config.json"]
TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]

_TOKENIZER_LINK = ".disagg-tokenizer"
_ROPE_TABLES = ("rope_parameters", "rope_scaling")

Json = dict[str, Any]


def overlay(model: Path, tokenizer: Path, options: FileOptions) -> Path:
    """Returns the folder of the model as `options` edit it, which is `model` if they change nothing."""
    if options == options.applied():
        return model
    paths = [model / name for name in CONFIG_FILES] + [tokenizer / name for name in TOKENIZER_FILES]
    files = {path.name: path.read_bytes() for path in paths if path.exists()}
    files |= {
        str(path.relative_to(tokenizer)): path.read_bytes()
        for path in tokenizer.glob("additional_chat_templates/*.jinja")
    }
    config = _overridden(read_json(model / "config.json"), json.loads(options.hf_overrides or "{}"))
    files["config.json"] = json.dumps(config).encode()
    files["generation_config.json"] = json.dumps(_generation_config(model, options)).encode()
    digest = xxhash.xxh3_128(os.fsencode(f"{model}\0{tokenizer}"))
    for name, content in sorted(files.items()):
        digest.update(f"{name} {len(content)}".encode() + content)
    cache = Path(options.download_dir or os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    folder = cache.absolute() / "disagg" / f"{model.name}-{digest.hexdigest()}"
    try:
        if not folder.exists():
            _write(folder, files, model, tokenizer)
    except OSError as error:
        if not folder.exists():  # if it exists, another process wrote it first
            cause = f"{error.strerror}; --download-dir names another place"
            raise DisaggError(f"cannot write the edited model to {folder.parent}: {cause}") from None
    return folder


def tokenizer_source(folder: Path) -> Path:
    """Returns the folder that a model's tokenizer came from. Its config.json affects the tokenizer class."""
    return link.readlink() if (link := folder / _TOKENIZER_LINK).is_symlink() else folder


def _write(folder: Path, files: dict[str, bytes], model: Path, tokenizer: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
        draft = Path(temporary, "model")
        for name, content in files.items():
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_bytes(content)
        (draft / WEIGHTS_LINK).symlink_to(model)
        if tokenizer != model:
            (draft / _TOKENIZER_LINK).symlink_to(tokenizer)
        draft.rename(folder)


def _overridden(config: Json, changes: Json) -> Json:
    """Returns `config` with `changes`, which are `hf_overrides`, applied.

    A change reaches the text model whether or not the config nests that under `text_config`. RoPE's options
    may be in `rope_scaling` or in `rope_parameters`.
    """
    own = {name: value for name, value in changes.items() if name not in ("text_config", *_ROPE_TABLES)}
    inner = changes.get("text_config", {})
    if not isinstance(inner, dict):
        raise DisaggError("hf_overrides: text_config must be an object")
    if isinstance(config.get("text_config"), dict):
        of_text = {
            name: value for name, value in changes.items() if name not in ("text_config", "model_type")
        }
        return config | own | {"text_config": _overridden(config["text_config"], of_text | inner)}
    if inner:
        return _overridden(config, {name: changes[name] for name in changes.keys() - {"text_config"}} | inner)
    rope: Json = {}
    for table in [
        config.get("rope_scaling") or config.get("rope_parameters"),
        *map(changes.get, _ROPE_TABLES),
    ]:
        if not isinstance(table, dict | None):
            raise DisaggError(f"hf_overrides: the options of RoPE must be an object, not {table!r}")
        rope |= {"rope_type" if name == "type" else name: value for name, value in (table or {}).items()}
    if any(changes.get(name, {}) is None for name in _ROPE_TABLES):
        rope = {name: rope[name] for name in rope.keys() & {"rope_theta", "partial_rotary_factor"}}
    rope |= {name: own[name] for name in own.keys() & rope.keys()}
    return config | own | {"rope_scaling": None, "rope_parameters": rope or None}


def _generation_config(model: Path, options: FileOptions) -> Json:
    """Returns the generation config that `options` choose, with their overrides applied.

    The model's end tokens are kept unless others are named. A `max_new_tokens` from the operator, unlike the
    model's own, is also a limit on every request.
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
    fixed = {"eos_token_id": own.get("eos_token_id"), LONGEST_ANSWER: operators.get("max_new_tokens")}
    return fixed | chosen | changes
