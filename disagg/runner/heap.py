"""Tunes the C heap while a model loads."""

import contextlib
import ctypes
from collections.abc import Iterator


@contextlib.contextmanager
def recycling_memory() -> Iterator[None]:
    """Makes glibc reuse freed memory during the block, and gives that memory back at the end.

    Otherwise each large temporary of loading would be mapped afresh.
    """
    libc, trim_threshold, mmap_threshold, mmap_max = ctypes.CDLL(None), -1, -3, -4
    if not hasattr(libc, "malloc_trim"):
        yield
        return
    libc.mallopt(mmap_max, 0)
    libc.mallopt(trim_threshold, 1 << 30)
    try:
        yield
    finally:  # restore the values that glibc's own tuning would reach
        for option, value in ((mmap_max, 1 << 16), (mmap_threshold, 32 << 20), (trim_threshold, 64 << 20)):
            libc.mallopt(option, value)
        libc.malloc_trim(0)
