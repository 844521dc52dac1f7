"""The catalog of a store's disk: which blocks it holds, in which cells, and which to evict. It does no I/O.

A block is a page of any group, or a recurrent state. A cell is the fixed-size unit in which the blocks' file
is allocated.
"""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple

from cache_manager import CacheEvent, Groups, page_digests, snapshot_digest, window_digest
from cache_manager.tokens import window_of
from disagg.protocol.wire import Value


class StoredBlock(Value):
    """A block on the disk: a page, or a recurrent state with the partial last page that it covers."""

    key: bytes  # a page's digest, a `window_digest` or a `snapshot_digest`
    cells: list[int]
    after: bytes = b""  # for a state, the digest of its last whole page; empty for a page
    tail: int = 0  # for a state, the number of tokens that it covers beyond that page

    def event(self, stored: bool) -> CacheEvent:
        return (
            CacheEvent(self.after, True, stored, self.key)
            if self.after
            else CacheEvent(self.key, False, stored)
        )


class Geometry(NamedTuple):
    """The disk's capacity and the sizes of its blocks, in cells. An ordinary page takes one cell."""

    groups: Groups
    capacity: int
    state: int  # 0 for a model without state
    state_with_tail: int
    windows: dict[int, int]  # for each window's tokens, the cells of one of its pages

    def cells(self, block: StoredBlock) -> int:
        """Returns the cells that a block takes, or 0 if the model has no such block."""
        if block.after:
            return self.state_with_tail if block.tail else self.state
        return self.windows.get(window, 0) if (window := window_of(block.key)) else 1


class Catalog:
    """The blocks on the disk, in least-recently-used order.

    A prefix's blocks are marked as used from the last to the first, so a prefix is evicted from its end.
    """

    def __init__(self, geometry: Geometry, blocks: Iterable[StoredBlock]) -> None:
        """Starts from the index's `blocks`, least recently used first. Drops those with invalid cells."""
        self.geometry, self.capacity = geometry, geometry.capacity
        self.events: list[CacheEvent] = []
        self.dropped: list[bytes] = []  # keys that have yet to be deleted from the index on the disk
        self._blocks: OrderedDict[bytes, StoredBlock] = OrderedDict()
        self._tails: dict[bytes, Counter[int]] = {}  # by page digest: the `tail`s of the states after it
        self._unwritten: set[bytes] = set()
        self._busy: Counter[bytes] = Counter()
        taken: set[int] = set()
        # Newest first: if the index has missed an eviction, the newer of two blocks has their cells.
        for block in reversed([*blocks]):
            cells = set(block.cells)
            whole = len(cells) == len(block.cells) == geometry.cells(block) > 0
            if whole and taken.isdisjoint(cells) and 0 <= min(cells) <= max(cells) < self.capacity:
                taken |= cells
                self._blocks[block.key] = block
                self._blocks.move_to_end(block.key, last=False)
                self._announce(block)
            else:
                self.dropped.append(block.key)
        self._unused = max(taken, default=-1) + 1  # this cell and all after it are unused
        self._free = sorted(set(range(self._unused)) - taken)

    def __len__(self) -> int:
        return len(self._blocks)

    @property
    def cells_in_use(self) -> int:
        return self._unused - len(self._free)

    def find(self, tokens: Sequence[int], salt: str) -> tuple[int, list[StoredBlock]]:
        """Returns the length and the blocks of the longest usable prefix of `tokens` that can be read."""
        groups = self.geometry.groups
        digests = list(takewhile(self._readable, page_digests(tokens, groups.page_size, salt)))

        def snapshot_from(pages: int) -> int | None:
            after, start = digests[pages - 1] if pages else b"", pages * groups.page_size
            for tail in sorted(self._tails.get(after, ()), reverse=True):
                if start + tail <= len(tokens) and self._readable(
                    snapshot_digest(after, tokens[start : start + tail])
                ):
                    return start + tail
            return None

        def has_page(window: int, number: int) -> bool:
            return self._readable(window_digest(digests[number], window))

        length = groups.usable_prefix(len(digests), snapshot_from, has_page)
        wanted = self._blocks_of(digests[: length // groups.page_size], tokens[:length])
        return length, [self._blocks[block.key] for block in wanted]

    def use(self, blocks: list[StoredBlock]) -> None:
        """Marks a prefix's blocks as the most recently used."""
        for block in reversed(blocks):
            self._blocks.move_to_end(block.key)

    def add(self, tokens: Sequence[int], salt: str) -> tuple[list[StoredBlock], list[int]]:
        """Allocates cells for a prefix, or for as much of its start as fits.

        Returns the prefix's blocks, and the indices of the new ones in that list. A new block is unreadable
        until `written` is called for it.
        """
        wanted = self._blocks_of(page_digests(tokens, self.geometry.groups.page_size, salt), tokens)
        self.use(held := [self._blocks[each.key] for each in wanted if each.key in self._blocks])
        self.hold(held)
        blocks: list[StoredBlock] = []
        new = []
        for block in wanted:
            if block.key not in self._blocks:
                if not self._make_room(count := self.geometry.cells(block)):
                    break
                block.cells = [self._take_cell() for _ in range(count)]
                self._blocks[block.key] = block
                self._unwritten.add(block.key)
                new.append(len(blocks))
            blocks.append(self._blocks[block.key])
        self.release(held)
        self.use(blocks)
        return blocks, new

    def written(self, block: StoredBlock, *, well: bool) -> None:
        """Makes a new block readable if it was written `well`, and otherwise drops it."""
        if well:
            self._unwritten.remove(block.key)
            self._announce(block)
        else:
            self.drop(block)

    def hold(self, blocks: list[StoredBlock]) -> None:
        """Protects blocks from eviction until `release`, such as while they are read."""
        self._busy.update(block.key for block in blocks)

    def release(self, blocks: list[StoredBlock]) -> None:
        self._busy -= Counter(block.key for block in blocks)

    def drop(self, block: StoredBlock) -> None:
        if self._blocks.get(block.key) is not block:
            return
        del self._blocks[block.key]
        self.dropped.append(block.key)
        for cell in block.cells:
            heapq.heappush(self._free, cell)
        if block.key in self._unwritten:
            self._unwritten.remove(block.key)
            return
        self.events.append(block.event(stored=False))
        if block.after and (tails := self._tails.pop(block.after) - Counter([block.tail])):
            self._tails[block.after] = tails

    def _blocks_of(self, digests: list[bytes], tokens: Sequence[int]) -> list[StoredBlock]:
        """Returns a prefix's blocks, without cells: its whole pages, any state, and each window's pages.

        `digests` are those of its whole pages.
        """
        groups = self.geometry.groups
        blocks = [StoredBlock(digest, []) for digest in digests]
        if groups.stateful and digests:
            tail = tokens[len(digests) * groups.page_size :]
            blocks.append(StoredBlock(snapshot_digest(digests[-1], tail), [], digests[-1], len(tail)))
        for window in groups.windows:
            held = digests[groups.first_page(window, len(tokens)) :]
            blocks += [StoredBlock(window_digest(digest, window), []) for digest in held]
        return blocks

    def _readable(self, key: bytes) -> bool:
        return key in self._blocks and key not in self._unwritten

    def _announce(self, block: StoredBlock) -> None:
        self.events.append(block.event(stored=True))
        if block.after:
            self._tails.setdefault(block.after, Counter())[block.tail] += 1

    def _make_room(self, count: int) -> bool:
        while self.capacity - self.cells_in_use < count:
            oldest = next(iter(self._blocks.values()), None)
            if oldest is None or oldest.key in self._busy or oldest.key in self._unwritten:
                return False
            self.drop(oldest)
        return True

    def _take_cell(self) -> int:
        if self._free:
            return heapq.heappop(self._free)
        self._unused += 1
        return self._unused - 1
