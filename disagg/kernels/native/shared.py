"""One copy of the packed weights for all of a user's workers on a host.

The copy is a memfd, so it has no name in any folder and ends with the last process that has it open. Workers
find it among their user's open files in /proc. The first worker to start packs the weights into it while it
holds a lock, and the others wait for that lock. Every worker maps the copy read-only.
"""

import contextlib
import fcntl
import logging
import mmap
import os
import struct
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import msgspec
import xxhash
from torch import Tensor

from disagg import memfd
from disagg.kernels.native.arena import PrivateArena, Region
from disagg.kernels.native.weights import Layout, Matrices, Matrix, Packer
from disagg.process import WEIGHTS_FILE, open_files
from transfer.huge_pages import HUGE_PAGE, AlignedMapping

# The file holds a header, then the note, and then the packed matrices. The header is the manifest's offset
# and size, and is all zeros until the file is complete.
_HEADER = struct.Struct("2q")
_NOTE_BYTES, _FIRST_BLOCK = 1024, mmap.PAGESIZE
_AHEAD_BYTES = 128 << 20
_STALLED_SECONDS, _POLL_SECONDS = 20.0, 0.01
_MAX_BYTES = 1 << 41  # the file's size during packing; it is sparse, so this costs no memory

_Manifest = dict[str, list[tuple[Layout, int]]]  # by weight name: each matrix's layout and file offset

log = logging.getLogger(__name__)


class _Mapping(AlignedMapping):
    """A read-only mapping of the weights file. It owns the file's descriptor."""

    def __init__(self, descriptor: int, nbytes: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        super().__init__(descriptor, nbytes, writable=False)

    def commit(self, start: int, stop: int) -> None:
        """Allocates this range of the file in huge pages. It first gives each a small page."""
        with contextlib.suppress(OSError):  # `SharedWeights.take` gets the error again if it needs the memory
            for at in range(start, stop, HUGE_PAGE):
                os.pwrite(self.descriptor, b"\0", at + HUGE_PAGE - 1)
        self.use_huge_pages(start, stop)


def _use_any_core() -> None:
    """Lets this thread run on any of the launcher's cores, since other workers wait for this one."""
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))


def _wait_for_packer(descriptor: int) -> None:
    """Waits until the worker that packs this file unlocks it, or until the file has stopped growing."""
    blocks, deadline = -1, 0.0
    while True:
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        if blocks != (blocks := os.fstat(descriptor).st_blocks):
            deadline = time.monotonic() + _STALLED_SECONDS
        elif time.monotonic() > deadline:
            log.warning("another worker has stalled while loading these weights, so this one loads them too")
            return None
        time.sleep(_POLL_SECONDS)


def _prefix(key: object) -> str:
    return f"{WEIGHTS_FILE}{xxhash.xxh3_128_hexdigest(repr(key).encode())}-"


def has_copy(key: object) -> bool:
    """Returns whether a process of this user holds a copy with this key, or is packing one."""
    copies = open_files(_prefix(key))
    for descriptor in copies.values():
        os.close(descriptor)
    return bool(copies)


class _SharedBlock:
    """A `Region` of the weights file. Writes go through the descriptor, since the mapping is read-only."""

    def __init__(self, mapping: _Mapping, start: int) -> None:
        self._mapping, self.start, self.address = mapping, start, mapping.address + start

    def write(self, offset: int, data: Tensor) -> None:
        os.pwrite(self._mapping.descriptor, data.numpy().data, self.start + offset)


class SharedWeights:
    """A loader's `Keep` that maps matrices from the host's shared copy, or packs that copy if there is none.

    Build the model inside its `with` block. `key` must cover everything that the packed bytes depend on.
    """

    def __init__(self, packer: Packer, key: object) -> None:
        self._packer, self._private = packer, PrivateArena()
        self._manifest: _Manifest = {}
        self._end, self._committed = _FIRST_BLOCK, 0
        # In a virtual machine, touching new memory takes longer than packing, so a thread does it ahead.
        self._helper = ThreadPoolExecutor(1, initializer=_use_any_core)
        self._commits: deque[tuple[int, Future[None]]] = deque()
        self._mapping: _Mapping | None = None
        self._packing = False
        try:
            self._mapping = self._find(_prefix(key))
        except OSError as error:
            self._give_up(error)

    def _find(self, prefix: str) -> _Mapping:
        """Maps the oldest copy with this prefix once it is complete, or else a new one for us to pack."""
        unfinished: set[str] = set()
        while True:
            name = f"{prefix}{time.monotonic_ns():020}"
            with contextlib.ExitStack() as closing:
                closing.callback(os.close, own := memfd.create(name))
                os.fchmod(own, 0o600)
                fcntl.flock(own, fcntl.LOCK_EX)
                copies = open_files(prefix)
                for descriptor in copies.values():
                    closing.callback(os.close, descriptor)
                if (eldest := min({name, *copies} - unfinished)) == name:
                    os.ftruncate(own, _MAX_BYTES)
                    mapping, self._packing = _Mapping(os.dup(own), _MAX_BYTES), True
                    return mapping
                found = os.dup(copies[eldest])
            _wait_for_packer(found)
            start, size = _HEADER.unpack(os.pread(found, _HEADER.size, 0).ljust(_HEADER.size, b"\0"))
            if size:
                self._manifest = msgspec.msgpack.decode(os.pread(found, size, start), type=_Manifest)
                mapping = _Mapping(found, start + -start % HUGE_PAGE)
                mapping.use_huge_pages(0, start + -start % HUGE_PAGE)
                return mapping
            os.close(found)  # the worker that was packing this copy has died, stalled or given up
            unfinished.add(eldest)

    def __call__(self, name: str, pack: Callable[[], Matrices]) -> Matrices:
        """Returns the matrices of this name from the shared copy, or calls `pack` if the copy lacks them."""
        if self._mapping and name in self._manifest:
            return tuple(
                Matrix(layout, _SharedBlock(self._mapping, at)) for layout, at in self._manifest[name]
            )
        self._packer.arena = self if self._packing else self._private
        try:
            matrices = pack()
        except OSError as error:
            if not self._packing:
                raise
            self._give_up(error)
            return self(name, pack)
        finally:
            self._packer.arena = self._private
        if self._mapping and self._packing:
            self._manifest[name] = [
                (each.layout, each.block.address - self._mapping.address) for each in matrices
            ]
        return matrices

    def take(self, nbytes: int) -> Region:
        """Returns the file's next `nbytes`, as an `Arena` does. The helper thread allocates pages ahead."""
        assert self._mapping
        start, self._end = self._end, self._end + nbytes
        while self._committed < self._end + min(self._end, _AHEAD_BYTES):
            stop = self._committed + min(self._committed + HUGE_PAGE, _AHEAD_BYTES // 4)
            self._commits.append(
                (self._committed, self._helper.submit(self._mapping.commit, self._committed, stop))
            )
            self._committed = stop
        while self._commits and self._commits[0][0] < self._end:
            self._commits.popleft()[1].result()
        os.posix_fallocate(self._mapping.descriptor, start, nbytes)
        return _SharedBlock(self._mapping, start)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._helper.shutdown(cancel_futures=True)
        if failure:
            self._unlock()
        elif self._mapping and self._packing:
            descriptor, manifest = self._mapping.descriptor, msgspec.msgpack.encode(self._manifest)
            try:
                os.ftruncate(descriptor, self._end + -self._end % HUGE_PAGE)
                os.pwrite(descriptor, manifest, self._end)
                os.pwrite(descriptor, _HEADER.pack(self._end, len(manifest)), 0)
            except OSError as error:
                self._give_up(error)
            else:
                self._unlock()

    @property
    def note(self) -> bytes:
        """A short message that the last worker to start on this copy left for the next; empty if none."""
        stored = os.pread(self._mapping.descriptor, _NOTE_BYTES, _HEADER.size) if self._mapping else b""
        return stored.rstrip(b"\0")

    @note.setter
    def note(self, text: bytes) -> None:
        if self._mapping:
            os.pwrite(self._mapping.descriptor, text.ljust(_NOTE_BYTES, b"\0"), _HEADER.size)

    def _give_up(self, error: OSError) -> None:
        log.warning("this worker loads its own copy of the weights, since shared memory failed: %s", error)
        self._unlock()
        self._mapping = None

    def _unlock(self) -> None:
        if self._mapping:
            fcntl.flock(self._mapping.descriptor, fcntl.LOCK_UN)
        self._packing = False
