"""A pool of bytes that peers can read."""

import ctypes
import hashlib
import mmap
import os
import secrets
import sys
import weakref
import zlib
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from transfer.errors import TransferError, TransportUnavailable
from transfer.huge_pages import HUGE_PAGE, AlignedMapping
from transfer.spans import Table, checked

if TYPE_CHECKING:
    import torch

try:
    _native: ctypes.CDLL | None = ctypes.CDLL(str(Path(__file__).with_name("libcopy.so")))
except OSError:  # installed without a compiler
    _native = None
_SOURCE = Path(__file__).with_name("copy.c")
_MOVE_BYTES = 3 * np.int64().itemsize  # a row of `moves`, which copy.c reads as its struct Move
_MFD_CLOEXEC = 1


class Memory:
    """A pool's flat byte buffer. Each subclass allocates it in one place: on the host or on a GPU."""

    nbytes: int
    pointer: int
    device = "cpu"
    index = 0  # the device's index
    card = ""  # the GPU's UUID
    on_host = True

    @property
    def tensor(self) -> "torch.Tensor":
        raise NotImplementedError

    def enter(self) -> None:
        """Makes the pool's device current on this thread, for libraries that expect it."""

    def prepare(self, ranges: ArrayLike) -> None:
        """Backs the (offset, nbytes) ranges that are about to be written with huge pages, if this pool can.

        That only gains speed, and changes no byte. An endpoint calls it for its pulls. Any thread may.
        """

    def release(self) -> None:
        """Gives the memory back at once, whatever still refers to it. No transfer or kernel may be using it.

        Host memory then reads as zeros, also for peers, and may be used again. A GPU's must not be touched.
        """
        raise NotImplementedError

    def copy(self, moves: Table) -> None:
        """Copies rows of (source pointer, destination pointer, nbytes), and returns once all are complete."""
        raise NotImplementedError

    def copy_from_any_card(self, moves: Table) -> None:
        """Copies like `copy`, but from a GPU whose memory need not be mapped for this pool's GPU."""
        self.copy(moves)

    def scratch(self, nbytes: int, *, on_host: bool) -> "Memory":
        """Returns a staging buffer that `copy` reaches quickly: on the host, or else on the same device."""
        return HostMemory(nbytes)

    def checksums(self, ranges: Table) -> bytes:
        """Returns the four-byte CRC-32 of each (offset, nbytes) row, concatenated."""
        step = 4 << 20
        stage = None if self.on_host else self.scratch(step, on_host=True)
        sums = np.empty(len(ranges), "<u4")
        for row, (offset, nbytes) in enumerate(ranges.tolist()):
            crc = 0
            for at in range(offset, offset + nbytes, step):
                pointer, size = self.pointer + at, min(step, offset + nbytes - at)
                if stage:
                    self.copy(np.array([[pointer, stage.pointer, size]]))
                    pointer = stage.pointer
                crc = zlib.crc32(memoryview((ctypes.c_char * step).from_address(pointer))[:size], crc)
            sums[row] = crc
        return sums.tobytes()

    def share(self) -> list[Any]:
        """Returns plain values with which another process on this host can `attach` this memory."""
        raise TransportUnavailable("shm needs Linux")

    def can_attach(self, handle: list[Any]) -> bool:
        return False

    def attach(self, handle: list[Any], nbytes: int) -> tuple[int, Callable[[], None]]:
        """Maps a peer's memory for `copy` to read. Returns its pointer and a function that unmaps it."""
        raise NotImplementedError


class HostMemory(Memory):
    def __init__(self, nbytes: int, fd: int = -1) -> None:
        self.nbytes = nbytes
        self.array = self._map(fd)
        self.pointer = self.array.ctypes.data

    def _map(self, fd: int) -> NDArray[np.uint8]:
        return np.frombuffer(mmap.mmap(fd, self.nbytes), np.uint8)

    @cached_property
    def tensor(self) -> "torch.Tensor":
        import torch

        return torch.from_numpy(self.array)

    def copy(self, moves: Table) -> None:
        if _native:
            table = np.ascontiguousarray(moves, np.int64)
            _native.copy_blocks(ctypes.c_void_p(table.ctypes.data), ctypes.c_size_t(len(table)))
        else:
            for source, destination, nbytes in moves.tolist():
                ctypes.memmove(destination, source, nbytes)


class SharedMemory(HostMemory):
    """Host memory in a memfd, which peers open through /proc. It is freed when its last user has gone.

    The file takes memory only as it is used. A range gets huge pages if `prepare` is called for it.
    """

    def __init__(self, nbytes: int) -> None:
        self._name = f"transfer-{secrets.token_hex(8)}"
        self.fd = _create_memfd(self._name)
        weakref.finalize(self, os.close, self.fd)
        os.ftruncate(self.fd, nbytes)
        super().__init__(nbytes, self.fd)
        self._unprepared = np.ones(nbytes // HUGE_PAGE, bool)  # for each whole huge page of the file

    def _map(self, fd: int) -> NDArray[np.uint8]:
        self._mapping = AlignedMapping(fd, self.nbytes, writable=True)
        return self._mapping.array()

    def prepare(self, ranges: ArrayLike) -> None:
        table = checked(ranges, self.nbytes)
        # For each range, `bounds` has the number of its first huge page, and the number after its last.
        bounds = np.stack([table[:, 0], table.sum(axis=1) + HUGE_PAGE - 1], axis=1) // HUGE_PAGE
        bounds = bounds.clip(max=len(self._unprepared))  # the file's end may not fill a huge page
        # Count the unprepared huge pages below each bound, so that the loop skips the ranges that have none.
        below = np.concatenate([[0], self._unprepared.cumsum()])[bounds]
        for first, end in bounds[below[:, 0] < below[:, 1]].tolist():
            if self._unprepared[first:end].any():  # an earlier range may have covered these pages
                self._unprepared[first:end] = False
                start, stop = first * HUGE_PAGE, end * HUGE_PAGE
                self.array[start:stop:HUGE_PAGE].max()  # a read gives each huge page its first small one
                self._mapping.use_huge_pages(start, stop)

    def release(self) -> None:
        self._mapping.free(0, self.nbytes)
        self._unprepared[:] = True

    def share(self) -> list[Any]:
        return [os.getpid(), self.fd, self._name]

    def can_attach(self, handle: list[Any]) -> bool:
        try:
            os.close(_open_shared(handle))
        except OSError:
            return False
        return True

    def attach(self, handle: list[Any], nbytes: int) -> tuple[int, Callable[[], None]]:
        fd = _open_shared(handle)
        try:
            if nbytes > os.fstat(fd).st_size:  # a read past the file's end would kill the process
                raise TransferError(f"the peer's memory is smaller than the {nbytes} bytes that it states")
            mapping = AlignedMapping(fd, nbytes, writable=False)
        finally:
            os.close(fd)
        return mapping.address, mapping.close


def _create_memfd(name: str) -> int:
    """Returns the descriptor of a new memfd, like `os.memfd_create`, which conda's Python lacks."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _open_shared(handle: list[Any]) -> int:
    match handle:
        case [int(pid), int(number), str(name)]:
            # Process ids are reused, so the path may now name another file. O_PATH refers to that file
            # without opening it, so that its name can be checked first.
            found = os.open(f"/proc/{pid}/fd/{number}", os.O_PATH)
            try:
                if os.readlink(f"/proc/self/fd/{found}") == f"/memfd:{name} (deleted)":
                    return os.open(f"/proc/self/fd/{found}", os.O_RDONLY)
            finally:
                os.close(found)
    raise FileNotFoundError("the peer's memory is gone")


@cache
def _built_from(library: ctypes.CDLL, source: Path) -> bool:
    """Returns whether the library holds the digest of `source`, or that file is not there to compare."""
    if not source.exists():
        return True
    digest = hashlib.sha256(source.read_bytes()).hexdigest()
    return hasattr(library, "source_digest") and ctypes.string_at(library.source_digest).decode() == digest


def host_memory(nbytes: int) -> HostMemory:
    if _native and not (
        _built_from(_native, _SOURCE) and ctypes.c_size_t.in_dll(_native, "sizeof_move").value == _MOVE_BYTES
    ):
        raise TransferError(
            f"{_native._name} is out of date. "
            "Rebuild it with pip install -e . in a clone, or else install the package again"
        )
    try:
        return SharedMemory(nbytes) if sys.platform == "linux" else HostMemory(nbytes)
    except (OSError, OverflowError) as error:
        raise TransferError(f"cannot allocate {nbytes} bytes: {error}") from error
