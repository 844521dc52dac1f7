"""The cluster key: the secret that a server's processes share. It is the user's, or generated in a file."""

import contextlib
import os
import secrets
import stat
import tempfile
from pathlib import Path

from disagg.errors import DisaggError

VARIABLE = "DISAGG_CLUSTER_KEY"
_MIN_LENGTH = 16
# Fallbacks for a user whose home is not writable. A container with a read-only root still has /dev/shm.
_SHARED_FOLDERS = ("/tmp", "/dev/shm")


def given(file: Path | None) -> bytes:
    """Returns the key in `file` or in the environment, or b"" if none is given.

    No flag takes the key itself, because other users can read a process's command line.
    """
    try:
        text = file.read_bytes() if file else os.fsencode(os.environ.get(VARIABLE, ""))
    except OSError as error:
        raise DisaggError(f"cannot read the cluster key {file}: {error.strerror}") from None
    return _parse(text, file or VARIABLE) if file or text.strip() else b""


def default() -> bytes:
    """Returns this user's default key on this host, and creates its file if there is none yet."""
    paths = _default_paths()
    for path in paths:
        if key := _read_private(path):
            return key
    for path in paths:
        # If this fails, another command has just created the file, or the next path may work.
        with contextlib.suppress(OSError):
            _create(path)
        if key := _read_private(path):
            return key
    raise DisaggError(f"cannot keep a cluster key in any of {', '.join(map(str, paths))}: set {VARIABLE}")


def find(file: Path | None) -> bytes:
    """Returns the given key, or else the default one."""
    return given(file) or default()


def _default_paths() -> list[Path]:
    folders = os.environ.get("XDG_STATE_HOME", ""), os.path.expanduser("~/.local/state")
    in_home = [Path(folder, "disagg", "cluster.key") for folder in folders if os.path.isabs(folder)]
    return in_home[:1] + [Path(folder, f"disagg-{os.geteuid()}.key") for folder in _SHARED_FOLDERS]


def _parse(text: bytes, source: Path | str) -> bytes:
    key = text.strip().removeprefix(b"\xef\xbb\xbf")
    if len(key) < _MIN_LENGTH:
        raise DisaggError(
            f"the cluster key needs at least {_MIN_LENGTH} characters, and {source} has {len(key)}: "
            "try `openssl rand -hex 32`"
        )
    return key


def _read_private(path: Path) -> bytes:
    """Returns the key at `path`, or b"" unless that is a regular file which this user owns.

    In a shared folder, another user may have put something at that path.
    """
    try:
        with open(path, "rb", opener=_open_without_following) as file:
            status = os.fstat(file.fileno())
            if status.st_uid != os.geteuid() or not stat.S_ISREG(status.st_mode):
                return b""
            text = file.read()
    except OSError:
        return b""
    if status.st_mode & 0o077:
        raise DisaggError(f"other users can open the cluster key {path}: delete it, and a new one is made")
    return _parse(text, path)


def _open_without_following(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)  # opening a pipe would wait for a writer


def _create(path: Path) -> None:
    """Writes a new key to `path`, unless that file exists.

    The key is written to a temporary file and then hard-linked. So it appears whole, and if several commands
    race, only the first succeeds.
    """
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as temporary:
        if os.fstat(temporary.fileno()).st_mode & 0o077:  # this file system has no private files
            return
        temporary.write(secrets.token_hex(32).encode() + b"\n")
        os.fsync(temporary.fileno())
        os.link(temporary.name, path)
