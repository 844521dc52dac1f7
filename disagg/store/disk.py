"""Moves blocks between a store's pool and its folder, on two threads, so that no read waits for a write."""

import errno
import logging
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from disagg.protocol.peers import Numerics, PoolMap
from disagg.store.catalog import StoredBlock
from disagg.store.conversion import Conversion
from disagg.store.folder import Folder
from disagg.store.keeper import Keeper, Move

_COMPLAINT_SECONDS = 10.0

log = logging.getLogger(__name__)


class ThreadedDisk:
    """The keeper's `Disk`, with a reader and a writer thread. `post` runs a call on the keeper's thread."""

    keeper: Keeper

    def __init__(
        self,
        folder: Folder,
        memory: memoryview,
        pool: PoolMap,
        post: Callable[[Callable[[], None]], None],
        conversion: Conversion | None = None,
    ) -> None:
        self._folder, self._memory, self._pool, self._post = folder, memory, pool, post
        self._conversion, self.cell_bytes = conversion, folder.cell_bytes
        self._reader, self._writer = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._complain_at: dict[str, float] = {}

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)
        self._writer.shutdown(cancel_futures=True)

    def read(self, job: int, moves: list[Move]) -> None:
        def report(done: Future[list[StoredBlock]]) -> None:
            self._post(lambda: self.keeper.read_ended(job, done.result(), time.monotonic()))

        self._reader.submit(self._read, moves).add_done_callback(report)

    def write(self, job: int, moves: list[Move], used: list[StoredBlock], dropped: list[bytes]) -> None:
        def report(done: Future[tuple[int, bool]]) -> None:
            self._post(lambda: self.keeper.write_ended(job, done.result()[0], full=done.result()[1]))

        self._writer.submit(partial(self._write, moves, used, dropped)).add_done_callback(report)

    def record_numerics(self, numerics: Numerics) -> None:
        self._folder.note_numerics(numerics)

    def _read(self, moves: list[Move]) -> list[StoredBlock]:
        """Reads blocks into the pool, and returns those that are damaged.

        It goes on after a damaged block, so that all are found and computing the prefix once repairs them.
        """
        bad = []
        for move in moves:
            try:
                self._read_block(move)
            except (OSError, ValueError) as error:
                self._complain("a block cannot be read, so its tokens are computed again", error)
                bad.append(move.block)
        return bad

    def _write(self, moves: list[Move], used: list[StoredBlock], dropped: list[bytes]) -> tuple[int, bool]:
        """Writes blocks and updates the index. Returns (blocks written, whether the disk is full)."""
        written, full = 0, False
        try:
            for move in moves:
                self._write_block(move)
                written += 1
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            self._complain("a block cannot be written" + ", so the store stops growing" * full, error)
        lost = {move.block.key for move in moves[written:]}
        try:
            self._folder.record([block for block in used if block.key not in lost], dropped)
        except (sqlite3.Error, OSError) as error:
            self._complain("the index cannot be written, so a restart will lose blocks", error)
        return written, full

    def _read_block(self, move: Move) -> None:
        parts, conversion = self._parts(move), self._conversion
        stored = _blank(conversion, move) if conversion else parts
        self._folder.read(move.block, stored)
        if conversion:
            for (group, _), source, target in zip(move.places, stored, parts, strict=True):
                conversion.copy(group, source, target)

    def _write_block(self, move: Move) -> None:
        parts, conversion = self._parts(move), self._conversion
        stored = _blank(conversion, move) if conversion else parts
        if conversion:
            for (group, _), source, target in zip(move.places, parts, stored, strict=True):
                conversion.copy(group, source, target)
        self._folder.write(move.block, stored)

    def _parts(self, move: Move) -> list[memoryview]:
        offsets, sizes = self._pool.offsets, self._pool.block_bytes
        return [
            self._memory[offsets[group] + block * sizes[group] :][: sizes[group]]
            for group, block in move.places
        ]

    def _complain(self, what: str, error: Exception) -> None:
        if (now := time.monotonic()) >= self._complain_at.get(what, 0):
            self._complain_at[what] = now + _COMPLAINT_SECONDS
            log.warning("%s: %s: %s", self._folder.path, what, error)


def _blank(conversion: Conversion, move: Move) -> list[memoryview]:
    """Returns a buffer for each part of a block, in the folder's sizes."""
    return [memoryview(bytearray(conversion.block_bytes[group])) for group, _ in move.places]
