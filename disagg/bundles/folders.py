"""Checks a folder before its tensors are copied: it must be complete, and be for the served model."""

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
# A save is assumed to pause for less than `QUIET_SECONDS` between two shards.
QUIET_SECONDS, _POLL_SECONDS = 10.0, 0.05
_Stamps = dict[Path, tuple[int, ...]]


def existing(name: str) -> Path:
    """Returns the folder of this name.

    Symbolic links are resolved once, so a link that is changed meanwhile cannot mix two folders' files.
    """
    with contextlib.suppress(ValueError):  # the name has a character that no path can have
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

    transformers writes the shards in order and the index last. So a save over an older save looks like that
    while it is between two shards. A finished copy of a folder may look like that too.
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
        # Linux grants a read lease only on a file that has no writer. A writer that opens the file during our
        # lease causes a signal. The default, SIGIO, would end the process, and SIGURG is ignored.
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
    """Returns whether a file is on a known local file system. A network file system may deny every lease."""
    path = path.resolve()
    mounts = [each for each in psutil.disk_partitions(all=True) if path.is_relative_to(each.mountpoint)]
    return bool(mounts) and max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype in _LOCAL
