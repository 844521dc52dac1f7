"""Both ends of a hand-off: the source's leases, and the receiver's record of what to pull."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

from cache_manager.errors import CacheError, InvalidHandle
from cache_manager.groups import FIRST_WINDOW, PAGES, SLOTS, Groups
from cache_manager.index import PrefixIndex
from cache_manager.table import PageTable


def slot_list(slot: int | None) -> list[int]:
    return [] if slot is None else [slot]


@dataclass(frozen=True)
class RemoteHandle:
    """A description of a lease: the blocks that hold `tokens` in the source's manager.

    Its fields are plain values, so any serializer can send it.
    """

    incarnation: int
    lease: int
    tokens: tuple[int, ...]
    salt: str
    pages: tuple[int, ...]
    slot: int | None
    page_size: int
    num_pages: int  # the size of the source's pool
    num_slots: int
    windows: tuple[tuple[int, int], ...] = ()  # the source's windows, each as (tokens, pages in its pool)
    # The pages that each window still needs after `tokens`. A lease that can grow has no such lists yet.
    window_pages: tuple[tuple[int, ...], ...] = ()

    def __post_init__(self) -> None:
        # JSON and MessagePack decode tuples as lists.
        object.__setattr__(self, "tokens", tuple(self.tokens))
        object.__setattr__(self, "pages", tuple(self.pages))
        if self.windows != ():
            object.__setattr__(self, "windows", tuple(map(tuple, self.windows)))
        if self.window_pages != ():
            object.__setattr__(self, "window_pages", tuple(map(tuple, self.window_pages)))

    @property
    def by_group(self) -> tuple[Sequence[int], ...]:
        """The leased blocks of each group. The windows are left out if the lease can still grow."""
        return self.pages, slot_list(self.slot), *self.window_pages

    @property
    def can_grow(self) -> bool:
        """Whether the lease can still be extended. A partial page, a slot or a window makes it final."""
        return self.slot is None and not (len(self.tokens) % self.page_size or self.window_pages)

    def covers(self, other: "RemoteHandle") -> bool:
        """Returns whether `other` is this handle, or an earlier handle of the same lease."""
        return (
            self is other
            or self == other
            or (
                self._source == other._source
                and other.can_grow
                and len(other.pages) * self.page_size == len(other.tokens)
                and self.pages[: len(other.pages)] == other.pages
                and self.tokens[: len(other.tokens)] == other.tokens
            )
        )

    @property
    def _source(self) -> tuple[object, ...]:
        return self.incarnation, self.lease, self.salt, self.page_size, self._counts

    @property
    def _counts(self) -> tuple[int, ...]:
        return self.num_pages, self.num_slots, *(pages for _, pages in self.windows)

    def validate(self, groups: Groups) -> None:
        """Raises `InvalidHandle` unless a manager with these groups could have made the handle."""
        if self.page_size != groups.page_size:
            raise InvalidHandle(f"the handle's page_size is {self.page_size}, and ours is {groups.page_size}")
        if bool(self.num_slots) != groups.stateful:
            raise InvalidHandle("only one of the two managers has state slots")
        if (self.windows or groups.windows) and (windows := tuple(dict(self.windows))) != groups.windows:
            raise InvalidHandle(f"the handle's windows are {windows}, and ours are {groups.windows}")
        if len(self.window_pages) not in (0, len(self.windows)):
            raise InvalidHandle("the handle has pages for only some of its windows")
        self._validate_pages(self.pages, groups.pages_for(len(self.tokens)), self.num_pages)
        for index, pages in enumerate(self.window_pages):
            window, count = self.windows[index]
            self._validate_pages(pages, len(groups.window_pages(window, len(self.tokens))), count)
        if self.slot is not None and not (type(self.slot) is int and 0 <= self.slot < self.num_slots):
            raise InvalidHandle("the handle names a slot outside its pool")

    def _validate_pages(self, pages: Sequence[int], expected: int, pool: int) -> None:
        """Raises `InvalidHandle` unless `pages` are `expected` distinct pages of a pool of that size."""
        if not len(set(pages)) == len(pages) == expected:
            raise InvalidHandle(f"the handle's pages do not fit its {len(self.tokens)} tokens")
        for page in pages:
            if type(page) is not int or not 0 <= page < pool:
                raise InvalidHandle("the handle names a page outside its pool")


class LeaseTable:
    """A source's live leases. Each holds the blocks of its latest handle. No number is reused."""

    def __init__(self, index: PrefixIndex, incarnation: int) -> None:
        self._index, self.incarnation = index, incarnation
        self.numbers = count(1)
        self.handles: dict[int, RemoteHandle] = {}
        self.deadlines: dict[int, float] = {}

    def find(self, lease: RemoteHandle | int) -> RemoteHandle | None:
        """Returns a live lease's latest handle, or None. A handle that it never issued gives None too."""
        if isinstance(lease, RemoteHandle):
            latest = self.handles.get(lease.lease)
            return latest if latest and latest.covers(lease) else None
        return self.handles.get(lease)

    def record(self, handle: RemoteHandle, deadline: float | None) -> None:
        """Makes `handle` its lease's latest. Without a `deadline`, the lease keeps any that it has."""
        standing = self.deadlines.get(handle.lease, math.inf)
        self.handles[handle.lease] = handle
        self.deadlines[handle.lease] = standing if deadline is None else deadline

    def end(self, lease: int) -> None:
        handle = self.handles.pop(lease)
        del self.deadlines[lease]
        for group, leased in enumerate(handle.by_group):
            if leased:
                self._index.by_group[group].drop(leased)


class PullPlan:
    """The blocks that a receiver must pull, as a map from remote to local for each group.

    The pages that the receiver's `tables` have published were in its cache already, and are not pulled.
    """

    def __init__(self, handle: RemoteHandle, tables: Sequence[PageTable], slot: int | None) -> None:
        self._tables, self._slot = tables, slot
        self._skipped = tables[0].published  # how many leading pages were cached
        self.maps: list[dict[int, int]] = [{}, {}]
        for _ in tables[1:]:
            self.maps.append({})
        self._advance(handle)

    def follow(self, handle: RemoteHandle, tokens: Sequence[int], groups: Groups) -> None:
        """Maps a later handle's blocks, or raises `InvalidHandle` unless it suits the receiver's `tokens`."""
        handle.validate(groups)
        if not handle.covers(self.handle):
            raise InvalidHandle("the handle does not continue the one that was received")
        if handle.tokens != tuple(tokens[: len(handle.tokens)]):
            raise InvalidHandle("the handle's tokens are not the start of this sequence")
        has_end = handle.slot is not None or handle.window_pages
        if has_end and len(handle.tokens) < self._skipped * groups.page_size:
            raise InvalidHandle("the handle's state ends before the pages that were cached here")
        self._advance(handle)

    def require_complete(self) -> None:
        """Raises `CacheError` unless the latest handle has the state and windows that the receiver needs."""
        lacks_state = self._slot is not None and self.handle.slot is None
        lacks_windows = len(self._tables) > 1 and not self.handle.window_pages
        if lacks_state or lacks_windows:
            raise CacheError("no handle has brought the state or windows yet: follow the final one first")

    def _advance(self, handle: RemoteHandle) -> None:
        """Maps the blocks that are new in `handle` to the receiver's own."""
        if handle.window_pages:
            self.maps[FIRST_WINDOW:] = [
                _window_map(table, remote, len(handle.pages))
                for table, remote in zip(self._tables[1:], handle.window_pages, strict=True)
            ]
        self.handle = handle
        first = self._skipped + len(self.maps[PAGES])
        self.maps[PAGES].update(zip(handle.pages[first:], self._tables[0].pages[first:], strict=False))
        if handle.slot is not None and self._slot is not None:
            self.maps[SLOTS][handle.slot] = self._slot


def _window_map(table: PageTable, remote: Sequence[int], end: int) -> dict[int, int]:
    """Returns a map from a window's `remote` pages, whose numbers end before `end`, to those of `table`."""
    first = end - len(remote)
    if first < table.first or end > table.end:
        raise InvalidHandle("the handle's windows do not end where this sequence's do")
    uncached = max(first, table.published)
    return dict(zip(remote[uncached - first :], table.between(uncached, end), strict=True))
