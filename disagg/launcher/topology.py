"""Topology files: a server's settings and workers as versioned TOML."""

import difflib
import tomllib
from collections.abc import Collection
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args

from disagg.errors import DisaggError
from disagg.launcher.plan import Group
from disagg.protocol.peers import Role
from disagg.settings import lora_modules
from disagg.settings.options import EngineOptions, FileOptions, ServerOptions, StoreOptions
from disagg.text_files import read_text

VERSION = 1

Backend = Literal["local", "ray"]
Document = dict[str, Any]

_ENGINE_KEYS = [each.name for each in fields(EngineOptions)]
_TABLES = {
    "server": [each.name for each in fields(ServerOptions)],
    "files": [each.name for each in fields(FileOptions)],
    "engine": _ENGINE_KEYS,
    "store": [each.name for each in fields(StoreOptions)],
    "prefill": ["workers", "tp", *_ENGINE_KEYS],
    "decode": ["workers", "tp", *_ENGINE_KEYS],
}
_PATHS = {
    "server": ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs"),
    "files": ("download_dir", "tokenizer", "generation_config"),
    "store": ("store_dir",),
}


@dataclass(frozen=True)
class Topology:
    model: str | None
    revision: str | None
    backend: Backend
    server: ServerOptions
    groups: list[Group]
    chose_prefill: bool = True  # the user configured the prefill workers, or chose the strict policy
    store: StoreOptions = field(default_factory=StoreOptions)
    files: FileOptions = field(default_factory=FileOptions)


def read_topology(path: Path) -> Document:
    """Reads a topology file, and checks it without any flags.

    A path in it that starts with "." is made relative to the file's folder.
    """
    text = read_text(path)
    try:
        document = tomllib.loads(text)
        _check_names(document)
        resolve(document, {})
    except (tomllib.TOMLDecodeError, DisaggError) as error:
        raise DisaggError(f"{path}: {error}") from None
    if document.get("model", "").startswith("."):
        document["model"] = str(path.resolve().parent / document["model"])
    for name, keys in _PATHS.items():
        for key in keys:
            if document.get(name, {}).get(key, "").startswith("."):
                document[name][key] = str(path.resolve().parent / document[name][key])
    if modules := document.get("server", {}).get("lora_modules"):
        document["server"]["lora_modules"] = lora_modules.anchored(modules, path.resolve().parent)
    for table in (document.get(name, {}) for name in ("engine", "prefill", "decode")):
        EngineOptions.anchor_paths(table, path.resolve().parent)
    return document


def resolve(file: Document, flags: Document) -> Topology:
    """Merges a file and the flags, which have the file's shape, into a `Topology`.

    Flags win over the file. Within each, a role's table wins over `[engine]`.
    """
    top = file | flags
    model, backend = top.get("model"), top.get("backend", "local")
    if model is not None and not (isinstance(model, str) and model):
        raise DisaggError(f"model must be a name or a folder, not {model!r}")
    # The file's revision belongs to the file's model, so it is dropped if the flags name another model.
    revision = (top if file.get("model") in (None, model) else flags).get("revision")
    if revision is not None and not isinstance(revision, str):
        raise DisaggError(f"revision must be a branch, a tag or a commit in quotes, not {revision!r}")
    if backend not in get_args(Backend):
        raise DisaggError(f"backend must be one of {', '.join(get_args(Backend))}, not {backend!r}")
    server = ServerOptions(**file.get("server", {}) | flags.get("server", {}))
    groups = []
    for role in get_args(Role):
        values = {
            k: v for side in (file, flags) for name in ("engine", role) for k, v in side.get(name, {}).items()
        }
        values.setdefault("enable_lora", bool(server.adapters))
        count, tp = values.pop("workers", 1), values.pop("tp", 1)
        groups.append(Group(role, count, tp, EngineOptions(**values)))
    store = StoreOptions(**file.get("store", {}) | flags.get("store", {}))
    store.check([group.options for group in groups])
    chose = bool(file.get("prefill") or flags.get("prefill") or server.policy == "strict")
    files = FileOptions(**file.get("files", {}) | flags.get("files", {}))
    return Topology(model, revision, backend, server, groups, chose, store, files)


def _check_names(document: Document) -> None:
    _check_keys(document, ["version", "model", "revision", "backend", *_TABLES], "at the top level")
    version = document.get("version")
    if version is None:
        raise DisaggError(f"it must start with `version = {VERSION}`")
    if type(version) is not int or version != VERSION:
        raise DisaggError(f"its version is {version!r}, and this release reads version {VERSION}")
    for name, keys in _TABLES.items():
        table = document.get(name, {})
        if not isinstance(table, dict):
            raise DisaggError(f"{name} must be a table, written [{name}]")
        _check_keys(table, keys, f"in [{name}]")


def _check_keys(table: Document, known: Collection[str], where: str) -> None:
    for key in table:
        if key not in known:
            home = next((name for name, keys in _TABLES.items() if key in keys), None)
            close = difflib.get_close_matches(key, known, 1)
            hint = f"; it belongs in [{home}]" if home else f"; did you mean {close[0]!r}?" if close else ""
            raise DisaggError(f"unknown key {key!r} {where}{hint}")
