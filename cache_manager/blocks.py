"""Reference counts and pending copies for the blocks of one group: pages, or state slots."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from cache_manager.errors import OutOfPages

Entry = TypeVar("Entry")


@dataclass
class Copies:
    """Pending copies of pages, of slots and of each window's pages, as (source, destination) pairs.

    Apply them in order, before the next read or write of the pool.
    """

    pages: list[tuple[int, int]]
    slots: list[tuple[int, int]]
    windows: Sequence[list[tuple[int, int]]] = ()
    _unpin: Callable[[], None] | None = field(default=None, repr=False, compare=False)

    def __bool__(self) -> bool:
        return bool(self.pages or self.slots) or any(self.windows)

    @property
    def by_group(self) -> list[list[tuple[int, int]]]:
        """The copies of each group, in the order that `KVPool.copy` takes them."""
        return [self.pages, self.slots, *self.windows]

    def release(self) -> None:
        """Reports that copies taken with `hold` have been applied, which unpins their pages and slots.

        It does nothing on a second call, or if the copies were not held.
        """
        if self._unpin:
            self._unpin()


class Blocks(Generic[Entry]):
    """The allocator of one group's blocks.

    Each block is free, in use (referenced), or idle (kept only by its entry in the prefix cache). The prefix
    cache supplies the eviction policy as callbacks: `park` is told that a block has become idle, `victim`
    returns the idle block to evict, and `forget` must `uncache` the block that it is given.
    """

    def __init__(
        self,
        name: str,
        count: int,
        *,
        park: Callable[[int], None],
        victim: Callable[[], int],
        forget: Callable[[int], None],
    ) -> None:
        self.name, self.count = name, count
        self._park, self._victim, self.forget = park, victim, forget
        self.refs = [0] * count
        self.free = list(reversed(range(count)))  # a stack, so that few distinct blocks are ever touched
        self.idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.entries: list[Entry | None] = [None] * count
        # Destination to source, for the copies that `start_copies` has not yet taken.
        self.listed: dict[int, int] = {}
        self.landing: set[int] = set()  # the destinations of the copies started and not yet finished
        self.pins: Counter[int] = Counter()  # how many of each block's `refs` belong to copies

    @property
    def available(self) -> int:
        return len(self.free) + len(self.idle)

    def require(self, count: int) -> None:
        if count > self.available:
            raise OutOfPages(f"needs {count} more {self.name}; {self.available} of {self.count} can be had")

    def holders(self, block: int) -> int:
        """Returns how many allocations and leases hold the block.

        Pending copies do not count, because they are applied before anyone writes.
        """
        return self.refs[block] - self.pins.get(block, 0)

    def private(self, block: int) -> bool:
        """Returns whether the block may be written: it has one holder, and is not in the prefix cache."""
        return self.entries[block] is None and self.holders(block) == 1

    def awaits_copy(self, blocks: Iterable[int]) -> bool:
        pending = self.landing.union(self.listed)
        return bool(pending) and not pending.isdisjoint(blocks)

    def take(self) -> int:
        """Returns a block with one reference, evicting an idle block if none is free."""
        if not self.free:
            self.forget(self._victim())
        block = self.free.pop()
        self.refs[block] = 1
        return block

    def take_many(self, count: int) -> list[int]:
        """Returns what `count` calls of `take` would, and is quicker while that many blocks are free."""
        if count > len(self.free):
            return [self.take() for _ in range(count)]
        blocks, refs = self.free[: -count - 1 : -1], self.refs
        del self.free[-count:]
        for block in blocks:
            refs[block] = 1
        return blocks

    def hold(self, blocks: Iterable[int]) -> None:
        refs = self.refs
        for block in blocks:
            if not refs[block]:
                del self.idle[block]
            refs[block] += 1

    def drop(self, blocks: Iterable[int]) -> None:
        """Drops a reference to each block, last first, so that a sequence's last page is evicted first."""
        stack, refs = list(blocks), self.refs
        while stack:
            block = stack.pop()
            refs[block] = left = refs[block] - 1
            if left:
                continue
            # If this block is the destination of a listed copy, nobody is left to read it, so the copy is
            # withdrawn.
            source = self.listed.pop(block, None)
            if self.entries[block] is None:
                self.free.append(block)
            else:
                self.idle[block] = None
                (self._park if source is None else self.forget)(block)
            if source is not None:
                stack.append(self._unpinned(source))

    def uncache(self, block: int) -> None:
        self.entries[block] = None
        if not self.refs[block]:
            del self.idle[block]
            self.free.append(block)

    def copy(self, source: int) -> int:
        """Lists a copy of `source` into a new block, and returns the new block.

        The caller's reference to `source` passes to the listed copy.
        """
        destination = self.take()
        self.listed[destination] = source
        self.pins[source] += 1
        return destination

    def take_copies(self) -> list[tuple[int, int]]:
        """Takes the listed copies as (source, destination) pairs, which count as applied from now on."""
        copies = [(source, destination) for destination, source in self.listed.items()]
        self.listed.clear()
        for source, _ in copies:
            self.drop([self._unpinned(source)])
        return copies

    def start_copies(self) -> list[tuple[int, int]]:
        """Takes the listed copies as (source, destination) pairs. Both stay pinned until `finish_copies`."""
        listed, self.listed = self.listed, {}
        self.hold(listed)
        self.pins.update(listed.keys())
        self.landing.update(listed)
        return [(source, destination) for destination, source in listed.items()]

    def finish_copies(self, copies: Iterable[tuple[int, int]]) -> None:
        for source, destination in copies:
            self.landing.remove(destination)
            self.drop([self._unpinned(source), self._unpinned(destination)])

    def _unpinned(self, block: int) -> int:
        self.pins[block] -= 1
        if not self.pins[block]:
            del self.pins[block]
        return block
