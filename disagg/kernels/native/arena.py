"""Memory for packed weights, in huge pages: without them, streaming the weights is a tenth slower or more."""

import contextlib
import ctypes
import mmap
from typing import Protocol

import torch
from torch import Tensor

from transfer.huge_pages import HUGE_PAGE

_SLAB_BYTES = 64 << 20


class Region(Protocol):
    """A range of memory for packed weights, which stays mapped for as long as this object lives."""

    @property
    def address(self) -> int: ...

    def write(self, offset: int, data: Tensor) -> None:
        """Copies `data`, which must be contiguous, to `offset` bytes into the region."""


class Arena(Protocol):
    """An allocator of memory for packed weights."""

    def take(self, nbytes: int) -> Region:
        """Returns a new region. It is aligned to a cache line if all earlier sizes were multiples of one."""


class PrivateBlock:
    """A `Region` in this process's private memory."""

    def __init__(self, memory: Tensor) -> None:
        self.memory, self.address = memory, memory.data_ptr()

    def write(self, offset: int, data: Tensor) -> None:
        assert offset + data.nbytes <= len(self.memory)
        ctypes.memmove(self.address + offset, data.data_ptr(), data.nbytes)


class MovableRegion:
    """A `Region` that stands for another one, which can be exchanged under the matrices that refer to it."""

    def __init__(self, target: Region) -> None:
        self.move_to(target)

    def move_to(self, target: Region | None) -> None:
        """Lets go of the last target. Without a new one, no kernel may read the region."""
        self._target, self.address = target, target.address if target else 0

    def write(self, offset: int, data: Tensor) -> None:
        assert self._target
        self._target.write(offset, data)


class PrivateArena:
    """An `Arena` that cuts adjacent regions from large private mappings, called slabs.

    A slab is unmapped once no region refers to it.
    """

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, nbytes: int) -> PrivateBlock:
        if nbytes > len(self._free):
            slab = mmap.mmap(-1, max(nbytes, _SLAB_BYTES) + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):  # Linux may be built without huge pages
                slab.madvise(mmap.MADV_HUGEPAGE)
            # The unused end of the previous slab was never touched, so abandoning it costs no memory.
            whole = torch.frombuffer(slab, dtype=torch.uint8)
            self._free = whole[-whole.data_ptr() % HUGE_PAGE :]
        block, self._free = self._free[:nbytes], self._free[nbytes:]
        return PrivateBlock(block)
