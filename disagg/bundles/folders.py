"""Checks of a folder from which tensors are staged."""

import contextlib
import fcntl
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from disagg.checkpoint.config import Config
from disagg.checkpoint.overrides import read_config
from disagg.checkpoint.tensors import INDEX, shard_names
from disagg.errors import DisaggError
from disagg.settings.options import FileOptions

_LOCAL = ("ext4", "xfs", "btrfs", "zfs", "tmpfs", "overlay")
QUIET_SECONDS, _POLL_SECONDS = 10.0, 0.05  # a save is taken to pause for less than this between two shards
_Stamps = dict[Path, tuple[int, ...]]


def existing(name: str) -> Path:
    """Returns the folder of this name, with links resolved, so that a moving link cannot mix two."""
    with contextlib.suppress(ValueError):  # no path can have the name's characters
        if os.path.isdir(path := os.path.expanduser(name)):
            return Path(path).resolve()
    raise DisaggError(f"{name!r} is not a folder on the front end's host")


def has_config(name: str) -> bool:
    """Returns whether a folder has a config.json, as that of a whole model does."""
    return os.path.isfile(os.path.join(os.path.expanduser(name), "config.json"))


def check_same_model(name: str, served: Config, files: FileOptions) -> None:
    """Raises if a folder has a config.json, and that describes another model than `served`.

    Only tensors are taken from the folder, so the server would otherwise ignore, say, another `rope_theta`.
    The user's changes in `files` apply to both configs.
    """
    if not ((folder := existing(name)) / "config.json").exists():
        return
    theirs, ours = read_config(folder, files).computation(), served.computation()
    for option in {**ours, **theirs}:
        if theirs.get(option) != ours.get(option):
            raise DisaggError(
                f"{folder / 'config.json'} describes another model: its {option} is {theirs.get(option)}, "
                f"and the server's is {ours.get(option)}. That change needs a restart"
            )


@contextlib.contextmanager
def unchanged(folder: Path) -> Iterator[None]:
    """Raises if the folder's tensors or configs are being written, before or during the `with` block."""
    try:
        before = _stamps(folder)
        busy = {path for path in before if _has_writer(path)}
        if not busy and _may_be_half_saved(folder):
            busy = _changes_soon(folder, before)
        if not busy:
            yield
            busy = _changed(folder, before)
    except OSError as error:
        raise DisaggError(f"cannot read {error.filename or folder}: {error.strerror}") from None
    if busy:
        raise DisaggError(f"{min(busy)} is being written; try again once the folder is complete")


def _may_be_half_saved(folder: Path) -> bool:
    """Returns whether the first shards are newer than the index, and the others are not.

    transformers writes the shards in order and the index last, so a save over an older one looks like that
    between two shards. So may a finished copy.
    """
    shards = [folder / name for name in shard_names(folder)]
    if not shards or not all(shard.exists() for shard in shards):
        return False
    indexed = (folder / INDEX).stat().st_mtime_ns
    newer = [shard.stat().st_mtime_ns > indexed for shard in shards]
    return newer[0] and not newer[-1] and newer == sorted(newer, reverse=True)


def _changes_soon(folder: Path, before: _Stamps) -> set[Path]:
    """Waits until a file changes or the last write is `QUIET_SECONDS` old. Returns the changed files."""
    age = time.time() - max(path.stat().st_mtime for path in before)
    deadline = time.monotonic() + QUIET_SECONDS - max(age, 0)
    while not (changed := _changed(folder, before)) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return changed


def _changed(folder: Path, before: _Stamps) -> set[Path]:
    return {path for path, _ in before.items() ^ _stamps(folder).items()}


def _stamps(folder: Path) -> _Stamps:
    wanted = (".safetensors", ".safetensors.index.json", "config.json")
    found = {path: path.stat() for path in folder.iterdir() if path.name.endswith(wanted) and path.is_file()}
    return {path: (each.st_ino, each.st_size, each.st_ctime_ns) for path, each in found.items()}


def _has_writer(path: Path) -> bool:
    """Returns whether a process has the file open for writing. Linux tells this only to the file's owner."""
    with path.open("rb") as file:
        # A writer that comes while we hold the lease causes a signal. Unlike SIGIO, SIGURG is ignored.
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        try:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except BlockingIOError:
            return _is_local(path)
        except OSError:
            return False
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False


def _is_local(path: Path) -> bool:
    """Returns whether a file is known not to be on a network's file system, which may deny any lease."""
    path = path.resolve()
    mounts = [each for each in psutil.disk_partitions(all=True) if path.is_relative_to(each.mountpoint)]
    return bool(mounts) and max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype in _LOCAL
