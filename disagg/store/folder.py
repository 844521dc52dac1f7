"""Reads and writes the store's folder, in format 1 of docs/store.md. Every call waits for the disk."""

import contextlib
import errno
import fcntl
import json
import logging
import os
import sqlite3
import struct
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from cache_manager import Groups
from disagg.errors import DisaggError
from disagg.protocol.peers import Numerics
from disagg.store.catalog import Geometry, StoredBlock

FORMAT = 1

_MANIFEST, _INDEX, _BLOCKS = "store.json", "store.sqlite", "store.blocks"
_INDEX_FILES = (_INDEX, f"{_INDEX}-wal", f"{_INDEX}-shm")
_DEFAULT_BYTES = 16 << 30
_CHECKSUM_BYTES, _MIN_CELL_BYTES = 16, 4096
_ROW_BYTES, _JOURNAL_BYTES = 160, 1 << 20  # the index's size for each cell, and its fixed overhead
# The max times in a row that the blocks' file is cut by `_JOURNAL_BYTES` to make room for the index.
_MAX_CUTS = 8
_SCHEMA = """
    PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
    PRAGMA wal_autocheckpoint = 64; PRAGMA journal_size_limit = 262144;
    CREATE TABLE IF NOT EXISTS blocks
        (key BLOB PRIMARY KEY, cells BLOB, after BLOB, tail INTEGER, used INTEGER) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS numerics
        (kernels TEXT, isa TEXT, ranks INTEGER, PRIMARY KEY (kernels, isa, ranks)) WITHOUT ROWID;
"""
_NO_DAMAGE = (
    "SQLITE_BUSY",
    "SQLITE_LOCKED",
    "SQLITE_IOERR",
    "SQLITE_FULL",
    "SQLITE_CANTOPEN",
    "SQLITE_NOMEM",
)

T = TypeVar("T")

log = logging.getLogger(__name__)


class UnusableFolder(DisaggError):
    """The folder belongs to another model, or does not say which. The store then works without it."""


class Folder:
    """A store's folder: its manifest, its file of blocks (pages and states), and their SQLite index.

    The constructor locks the folder and checks its format, but changes nothing in it.

    Without the index no block is found after a restart, so on a full disk the index comes first. The blocks'
    file grows only while the disk has `_JOURNAL_BYTES` to spare, and is truncated if the index needs more.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.filled_by: list[Numerics] = []  # the numerics of the workers that wrote blocks; set by `blocks`
        self._damage = ""  # why the manifest names no model
        with contextlib.ExitStack() as stack:
            try:
                path.mkdir(0o700, parents=True, exist_ok=True)
                stack.callback(os.close, lock := os.open(path, os.O_RDONLY))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._manifest = self._read_manifest()
            except BlockingIOError:
                raise DisaggError(f"another store has {path} open") from None
            except OSError as error:
                raise DisaggError(f"cannot open the store's folder {path}: {error.strerror}") from None
            self._closing = stack.pop_all()

    def close(self) -> None:
        self._closing.close()

    @property
    def model(self) -> dict[str, str]:
        """The manifest's description of the model, which is empty if the folder is new or damaged."""
        return self._manifest["model"] if self._manifest else {}

    def _read_manifest(self) -> dict[str, Any] | None:
        """Returns the manifest, or None if the folder is new or damaged. If damaged, it sets `_damage`."""
        path, names = self.path / _MANIFEST, set(os.listdir(self.path))
        try:
            text = path.read_bytes() if _MANIFEST in names else b""
            manifest = json.loads(text) if text else None
        except (OSError, ValueError, RecursionError) as error:
            self._damage = f"is damaged: {error}"
            return None
        match manifest:
            case None if not text:
                if others := sorted(names & {_BLOCKS, *_INDEX_FILES}):
                    self._damage = f"is empty or missing, so the model of {others[0]} is unknown"
            case {"format": int(version)} if version > FORMAT:
                raise DisaggError(
                    f"{self.path} is a store of format {version}, and this release reads format {FORMAT}"
                )
            case dict({"format": version, "model": dict()}) if version == FORMAT:
                return manifest
            case _:
                self._damage = "is damaged, or no store's"
        return None

    def open(self, model: dict[str, str], groups: Groups, block_bytes: list[int], budget: int | None) -> None:
        """Opens the blocks' file, sets `geometry`, and writes the manifest if the folder is new.

        Raises `UnusableFolder` unless the folder is new or was made for this very model. May also raise
        `OSError`.
        """
        page_bytes, slot_bytes, *window_bytes = block_bytes
        windows = dict(zip(groups.windows, window_bytes, strict=True))
        described = model | {"page_bytes": str(page_bytes), "slot_bytes": str(slot_bytes)}
        described |= {f"window_{window}_bytes": str(size) for window, size in windows.items()}
        if self._damage:
            raise UnusableFolder(f"{self.path / _MANIFEST} {self._damage}")
        if self._manifest is None:
            self._manifest = {"format": FORMAT, "model": described}
            with open(self.path / _MANIFEST, "w", opener=_private) as file:
                file.write(json.dumps(self._manifest, indent=2) + "\n")
                file.flush()
                os.fsync(file.fileno())
        theirs = self._manifest["model"]
        if differing := [name for name in described | theirs if described.get(name) != theirs.get(name)]:
            name = differing[0]
            sides = f"its {name} is {theirs.get(name)}, and ours {described.get(name)}"
            raise UnusableFolder(f"{self.path} is of another model: {sides}")
        self._seed = xxhash.xxh3_128_digest(json.dumps(described, sort_keys=True).encode())
        self.cell_bytes = cell = max(_MIN_CELL_BYTES, _CHECKSUM_BYTES + page_bytes)

        def cells(nbytes: int) -> int:
            return -(-(_CHECKSUM_BYTES + nbytes) // cell)

        state, with_tail = (slot_bytes and cells(slot_bytes + more) for more in (0, page_bytes))
        windows = {window: cells(size) for window, size in windows.items()}
        self._file = _private(self.path / _BLOCKS, os.O_RDWR | os.O_CREAT)
        self._closing.callback(os.close, self._file)
        held = -(-os.fstat(self._file).st_size // cell)
        fitting = ((budget or _DEFAULT_BYTES) - _JOURNAL_BYTES) // (cell + _ROW_BYTES)
        self.geometry = Geometry(groups, fitting if budget else max(fitting, held), state, with_tail, windows)
        if self.geometry.capacity < (shortest := 1 + state + sum(windows.values())):
            min_bytes = _JOURNAL_BYTES + shortest * (cell + _ROW_BYTES)
            raise DisaggError(f"store_disk is {budget} bytes, and the shortest prefix takes {min_bytes:,}")
        if held > self.geometry.capacity:
            log.warning("%s is larger than store_disk, so it loses %d cells", self.path, held - fitting)
            os.ftruncate(self._file, fitting * cell)
        self._may_grow, self._cuts = True, 0
        self._index = sqlite3.connect(":memory:")  # a placeholder, so that there is always an index to close
        self._closing.callback(lambda: self._index.close())

    def blocks(self) -> list[StoredBlock]:
        """Opens the index, and returns its blocks, least recently used first.

        It must be called only once. A damaged index is replaced by an empty one.
        """
        try:
            return self._with_room(self._read_index)
        except (sqlite3.DatabaseError, struct.error, TypeError, ValueError) as error:
            if getattr(error, "sqlite_errorname", "").startswith(_NO_DAMAGE):
                raise
            log.warning("the index in %s is damaged, so its blocks are lost: %s", self.path, error)
            self._index.close()
            for name in _INDEX_FILES:
                (self.path / name).unlink(missing_ok=True)
            return self._with_room(self._read_index)

    def _read_index(self) -> list[StoredBlock]:
        self._index.close()
        os.close(_private(self.path / _INDEX, os.O_RDWR | os.O_CREAT))
        self._index = sqlite3.connect(self.path / _INDEX, timeout=0.5, check_same_thread=False)
        self._index.executescript(_SCHEMA)
        rows = self._index.execute(
            "SELECT key, cells, after, tail, used FROM blocks ORDER BY used"
        ).fetchall()
        self._clock = rows[-1][4] + 0 if rows else 0
        if not rows:
            with self._index:
                self._index.execute("DELETE FROM numerics")
        recorded = self._index.execute("SELECT kernels, isa, ranks FROM numerics").fetchall()
        self._recorded = [Numerics("" + kernels, "" + isa, int(ranks)) for kernels, isa, ranks in recorded]
        self.filled_by = [Numerics()] if rows and not recorded else [*self._recorded]
        return [
            StoredBlock(b"" + key, [*struct.unpack(f"<{len(cells) // 4}I", cells)], b"" + after, tail + 0)
            for key, cells, after, tail, _ in rows
        ]

    def note_numerics(self, numerics: Numerics) -> None:
        """Adds to `filled_by`, from any thread. The next `record` writes the addition to the index."""
        self.filled_by = [*self.filled_by, numerics]

    def record(self, used: list[StoredBlock], dropped: list[bytes]) -> None:
        """Updates the index: deletes the `dropped` keys, and adds or refreshes the `used` blocks.

        `used` has a prefix's blocks in order from its start. Later ones are recorded as older, to be evicted
        first.
        """
        self._clock += len(used)
        rows = [
            (
                each.key,
                struct.pack(f"<{len(each.cells)}I", *each.cells),
                each.after,
                each.tail,
                self._clock - number,
            )
            for number, each in enumerate(used)
        ]
        filled_by = self.filled_by
        new = [(each.kernels, each.isa, each.ranks) for each in filled_by if each not in self._recorded]

        def commit() -> None:
            with self._index:
                self._index.executemany("REPLACE INTO numerics VALUES (?, ?, ?)", new)
                self._index.executemany("DELETE FROM blocks WHERE key = ?", [(key,) for key in dropped])
                self._index.executemany("REPLACE INTO blocks VALUES (?, ?, ?, ?, ?)", rows)

        self._with_room(commit)
        self._recorded = filled_by

    def _with_room(self, use_index: Callable[[], T]) -> T:
        """Calls `use_index`. While that fails for a full disk, cuts the end off the blocks' file and retries.

        A block in the lost cells fails its checksum when it is next read, and is then dropped. A cut may free
        nothing, as under a file system's snapshot or within root's reserve, so only `_MAX_CUTS` are tried.
        """
        while True:
            try:
                result = use_index()
            except sqlite3.OperationalError as error:
                size = os.fstat(self._file).st_size
                if not (size and self._cuts < _MAX_CUTS and self._is_for_want_of_room(error)):
                    raise
            else:
                self._cuts = 0
                return result
            cells = max(0, size - _JOURNAL_BYTES) // self.cell_bytes
            log.warning("the disk of %s is full, so its blocks give up room for its index", self.path)
            os.ftruncate(self._file, cells * self.cell_bytes)
            self._may_grow, self._cuts = False, self._cuts + 1

    def _is_for_want_of_room(self, error: sqlite3.Error) -> bool:
        """Returns whether a full disk or quota caused an SQLite error.

        SQLite reports a full quota as it does a broken disk, so an I/O error is tested by allocating a file.
        """
        if not (name := getattr(error, "sqlite_errorname", "")).startswith("SQLITE_IOERR"):
            return name == "SQLITE_FULL"
        try:
            with tempfile.TemporaryFile(dir=self.path) as probe:
                os.posix_fallocate(probe.fileno(), 0, _JOURNAL_BYTES)
        except OSError as refusal:
            return refusal.errno in (errno.ENOSPC, errno.EDQUOT)
        return False

    def _grow(self, cells: int) -> None:
        """Extends the blocks' file to at least `cells` cells, without holes, which would need room later."""
        size = os.fstat(self._file).st_size
        if (more := cells * self.cell_bytes - size) <= 0:
            return
        disk = os.fstatvfs(self._file)
        # `f_blocks` is 0 on a file system without a size limit.
        too_little = disk.f_blocks and disk.f_bavail * disk.f_frsize < more + _JOURNAL_BYTES
        if too_little or not self._may_grow:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        os.posix_fallocate(self._file, size, more)

    def write(self, block: StoredBlock, parts: list[memoryview]) -> None:
        self._grow(max(block.cells) + 1)
        data = memoryview(b"".join([self._checksum(block, parts), *parts]))
        for offset, piece in self._pieces(block, data):
            while piece:  # after a short write, the next write raises with the reason
                written = os.pwrite(self._file, piece, offset)
                offset, piece = offset + written, piece[written:]

    def read(self, block: StoredBlock, parts: list[memoryview]) -> None:
        """Reads a block into `parts`.

        Raises `ValueError` unless the bytes are those that were written for this key and this model.
        """
        data = memoryview(bytearray(_CHECKSUM_BYTES + sum(map(len, parts))))
        for offset, piece in self._pieces(block, data):
            os.preadv(self._file, [piece], offset)
        if data[:_CHECKSUM_BYTES] != self._checksum(block, [data[_CHECKSUM_BYTES:]]):
            raise ValueError("its checksum is wrong")
        at = _CHECKSUM_BYTES
        for part in parts:
            part[:], at = data[at : at + len(part)], at + len(part)

    def _pieces(self, block: StoredBlock, data: memoryview) -> Iterator[tuple[int, memoryview]]:
        for number, cell in enumerate(block.cells):
            yield cell * self.cell_bytes, data[number * self.cell_bytes : (number + 1) * self.cell_bytes]

    def _checksum(self, block: StoredBlock, parts: list[memoryview]) -> bytes:
        digest = xxhash.xxh3_128(self._seed + block.key)
        for part in parts:
            digest.update(part)
        return digest.digest()


def _private(path: Path | str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
