"""Checks of a folder from which tensors are staged."""

import contextlib
import fcntl
import os
import signal
from collections.abc import Iterator
from pathlib import Path

from disagg.checkpoint.hub import Checkpoint
from disagg.checkpoint.overrides import read_config
from disagg.errors import DisaggError


def existing(name: str) -> Path:
    """Returns the folder of this name, with links resolved, so that a moving link cannot mix two."""
    path = os.path.expanduser(name) if "\0" not in name else ""
    if not os.path.isdir(path):
        raise DisaggError(f"{name!r} is not a folder on the front end's host")
    return Path(path).resolve()


def check_same_model(name: str, served: Checkpoint) -> None:
    """Raises if a folder has a config.json, and that describes another model than `served`.

    Only tensors are taken from the folder, so the server would otherwise ignore, say, another `rope_theta`.
    """
    if not ((folder := existing(name)) / "config.json").exists():
        return
    theirs, ours = (read_config(each, served.files).computation() for each in (folder, served.folder))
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
        if not busy:
            yield
            busy = {path for path, _ in before.items() ^ _stamps(folder).items()}
    except OSError as error:
        raise DisaggError(f"cannot read {error.filename or folder}: {error.strerror}") from None
    if busy:
        raise DisaggError(f"{min(busy)} is being written; try again once the folder is complete")


def _stamps(folder: Path) -> dict[Path, tuple[int, ...]]:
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
            return not _is_remote(file.fileno())
        except OSError:
            return False
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False


def _is_remote(descriptor: int) -> bool:
    """Returns whether a file may be on a network's file system, which denies leases for other reasons."""
    return os.major(os.fstat(descriptor).st_dev) == 0  # such a file system has no block device
