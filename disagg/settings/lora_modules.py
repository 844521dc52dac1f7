"""Reads the entries of `--lora-modules`, each of which is NAME=PATH or a JSON object, as in vLLM."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from disagg.errors import DisaggError, InvalidRequestError

_MAX_NAME = 256


class LoraModule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    path: str  # a folder, or a name on Hugging Face
    # vLLM's other keys are ignored: there is one base model, and the tensors show their own layout.
    base_model_name: str | None = None
    is_3d_lora_weight: bool = False


def check_adapter_name(name: str, served_names: Iterable[str]) -> None:
    """Raises unless a request's `model` could name an adapter by `name`."""
    if not 0 < len(name) <= _MAX_NAME or not name.isprintable():
        raise InvalidRequestError(
            f"an adapter's name needs 1 to {_MAX_NAME} printable characters", "lora_name"
        )
    if name in served_names:
        raise InvalidRequestError(f"an adapter cannot be named {name}, since the model is", "lora_name")


def as_entries(given: Any) -> Any:
    """Returns the option as a list of texts, if it was given as tables, or as one JSON list."""
    listed = [given] if isinstance(given, str | Mapping) else given
    if not isinstance(listed, list | tuple):
        return given
    entries: list[Any] = []
    try:
        for each in listed:
            entries += msgspec.json.decode(each) if isinstance(each, str) and each.startswith("[") else [each]
        return [
            msgspec.json.encode(dict(each), enc_hook=os.fspath).decode()
            if isinstance(each, Mapping)
            else each
            for each in entries
        ]
    except (msgspec.DecodeError, TypeError) as error:
        raise DisaggError(f"lora_modules is not valid JSON: {error}") from None


def read_modules(entries: Iterable[str], served_names: Iterable[str] = ()) -> list[LoraModule]:
    modules = [_read(entry) for entry in entries if entry]
    for name, count in Counter(module.name for module in modules).items():
        check_adapter_name(name, served_names)
        if count > 1:
            raise DisaggError(f"lora_modules names {name} {count} times")
    return modules


def _read(entry: str) -> LoraModule:
    try:
        if entry.lstrip().startswith("{"):
            module = msgspec.json.decode(entry, type=LoraModule)
        else:
            module = LoraModule(*entry.partition("=")[::2])
    except msgspec.DecodeError as error:
        raise DisaggError(f"lora_modules cannot take {entry!r}: {error}") from None
    if not (module.name and module.path):
        raise DisaggError(f"lora_modules takes NAME=PATH, or JSON with a name and a path, not {entry!r}")
    return module


def anchored(given: Any, folder: Path) -> list[dict[str, str]]:
    """Returns a valid value of the option, with each path that starts with "." relative to `folder`."""
    return [
        {"name": each.name, "path": str(folder / each.path) if each.path.startswith(".") else each.path}
        for each in read_modules(as_entries(given))
    ]
