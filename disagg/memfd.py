"""Files that have no path and live in memory."""

import ctypes
import os

_libc = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC = 1


def create(name: str) -> int:
    """Returns the descriptor of a new memfd, like `os.memfd_create`, which conda's Python lacks."""
    descriptor: int = _libc.memfd_create(os.fsencode(name), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
