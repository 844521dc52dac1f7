"""Maps a file that lives in memory so that Linux can back it with huge pages.

By default Linux gives such a file small pages. Each small page takes a fault in every process that maps it,
and reading many of them misses the TLB, which is costly above all in a virtual machine.
"""

import ctypes
import mmap
import os
import weakref

import numpy as np
from numpy.typing import NDArray

HUGE_PAGE = 2 << 20
_MADV_COLLAPSE, _MAP_FIXED, _MAP_NORESERVE = 25, 0x10, 0x4000

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int] * 3 + [ctypes.c_long]
_libc.munmap.argtypes = ctypes.c_size_t, ctypes.c_size_t
_libc.madvise.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int


class AlignedMapping:
    """A shared mapping of a file's first `nbytes`, which starts at a multiple of `HUGE_PAGE`.

    It calls libc, because Python's mmap cannot align a file's mapping. It is unmapped by `close`, or once
    nothing refers to it.
    """

    def __init__(self, descriptor: int, nbytes: int, *, writable: bool) -> None:
        unused = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        reserved = _checked(_libc.mmap(0, nbytes + HUGE_PAGE, 0, unused, -1, 0))
        self._unmap = weakref.finalize(self, _libc.munmap, reserved, nbytes + HUGE_PAGE)
        self._unmap.atexit = False  # a daemon thread may still be using the memory
        aligned, flags = reserved + -reserved % HUGE_PAGE, mmap.MAP_SHARED | _MAP_FIXED
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        self.address = _checked(_libc.mmap(aligned, nbytes, protection, flags, descriptor, 0))
        self.__array_interface__ = {
            "version": 3,
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (self.address, not writable),
        }

    def array(self) -> NDArray[np.uint8]:
        """Returns the mapped bytes, as an array that keeps this mapping alive."""
        return np.asarray(self)

    def use_huge_pages(self, start: int, stop: int) -> None:
        """Asks Linux to back this range with huge pages. A failure is ignored, and only costs speed.

        Linux makes a huge page only where the file already has a small one. From 6.1 on, it does so unless
        its `shmem_enabled` is `deny`. The bytes do not change, and others may use them meanwhile.
        """
        _libc.madvise(self.address + start, stop - start, _MADV_COLLAPSE)

    def free(self, start: int, stop: int) -> None:
        """Gives back this range's memory. The file then has zeros there, for everyone who has mapped it."""
        _checked(_libc.madvise(self.address + start, stop - start, mmap.MADV_REMOVE))

    def close(self) -> None:
        self._unmap()


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
