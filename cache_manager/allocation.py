"""`PageAllocation`: one sequence's tokens and cache, as the library's users see them.

An allocation checks each call and takes the manager's lock. Its `Holding` keeps the blocks, its
`ResumePoints` say where snapshots are wanted, and `remote.py` has the rules of a hand-off.
"""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from threading import Lock
from typing import Self

from cache_manager.errors import CacheError, InvalidHandle, LeaseLost
from cache_manager.groups import PAGES, SLOTS
from cache_manager.holding import Holding
from cache_manager.index import Prefix, PrefixIndex
from cache_manager.remote import LeaseTable, PullPlan, RemoteHandle, slot_list
from cache_manager.resume_points import ResumePoints
from cache_manager.tokens import checked


@dataclass
class Ledger:
    """The state that a manager shares with its allocations. Every public call holds `lock` throughout."""

    index: PrefixIndex
    leases: LeaseTable
    prefix_caching: bool
    snapshot_alignment: int
    max_chunk: int  # by default, a window has pages for at most this many tokens that are not yet computed
    lock: Lock = field(default_factory=Lock)
    allocations: set["PageAllocation"] = field(default_factory=set)

    @property
    def keeps_ends(self) -> bool:
        """Whether a cached prefix has a snapshot or windows at its end, besides its pages."""
        return self.prefix_caching and bool(self.index.max_snapshots or self.index.windows)

    def snapshot_boundary(self, n: int) -> int:
        """Returns the last position within `n` tokens that ends a page and may have a snapshot."""
        return n - n % math.lcm(self.index.page_size, self.snapshot_alignment)


class PageAllocation:
    """One sequence's tokens, with the pages and the state slot that hold their cache.

    `KVCacheManager.acquire` and `receive` make allocations. A call that raises has changed nothing.
    """

    def __init__(self, ledger: Ledger, salt: str, shareable: int | None) -> None:
        self._ledger, self._index, self._salt = ledger, ledger.index, salt
        self._shareable = shareable  # how many leading tokens may come from or go to the prefix cache
        self._page_size = ledger.index.page_size
        self._tokens: list[int] = []
        self._points = ResumePoints()
        self._holding = Holding(ledger.index, ledger.max_chunk, self._points)
        self._pull: PullPlan | None = None
        self._uncommitted = self._released = False

    def __enter__(self) -> Self:
        return self._live()

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __repr__(self) -> str:
        computed, pages = self._holding.computed, len(self._holding.table.pages)
        held = f"{computed} of {len(self._tokens)} tokens computed, {pages} pages"
        return f"<PageAllocation: {'released' if self._released else held}>"

    @property
    def tokens(self) -> list[int]:
        """The sequence's tokens, as the allocation's own list, which later calls change. Do not edit it."""
        return self._live()._tokens

    @property
    def pages(self) -> list[int]:
        """The sequence's page ids, in order. Do not edit the list.

        Later calls never change a list that was returned, so read `pages` and `slot` again for each step.
        """
        with self._ledger.lock:
            return self._live()._holding.table.shown()

    @property
    def blocks_held(self) -> list[int]:
        """The number of blocks that the sequence holds in each group."""
        pages, *windows = (len(table.pages) for table in self._live()._holding.tables)
        return [pages, int(self._holding.slot is not None), *windows]

    def pages_between(self, start: int, end: int) -> list[int]:
        """Returns the pages of the positions from `start` to `end`. Unlike `pages`, it copies no others."""
        return self._live()._holding.table.pages[start // self._page_size : -(-end // self._page_size)]

    def windows_between(self, start: int, end: int) -> list[list[int]]:
        """Returns what `pages_between` does, for each window. Pages that a window has left are omitted."""
        first, last = start // self._page_size, -(-end // self._page_size)
        return [table.between(first, last) for table in self._live()._holding.windows]

    @property
    def slot(self) -> int | None:
        """The slot that holds the recurrent state after `num_computed` tokens, or None without state slots.

        While `num_computed` is 0 the slot's contents are undefined, and the model must start from zeros.
        """
        return self._live()._holding.slot

    @property
    def num_computed(self) -> int:
        return self._live()._holding.computed

    @property
    def next_snapshot(self) -> int | None:
        """The next position at which to end a chunk and `publish`, if a snapshot is wanted."""
        if not self._live()._index.max_snapshots:
            return None
        return self._points.first_after(self._holding.computed, len(self._tokens))

    @property
    def resume_points(self) -> list[int]:
        """The positions at which a later sequence is likely to resume. Their windows stay cached."""
        return sorted(set(self._live()._points.positions) - {0})

    @property
    def settled(self) -> bool:
        """Whether no copy into the allocation's pages or slot is pending. Until then no peer may read them.

        A copy is pending until `take_copies` returns it, or with `hold` until `Copies.release`.
        """
        with self._ledger.lock:
            if any(table.blocks.awaits_copy(table.pages) for table in self._live()._holding.tables):
                return False
            return not self._index.slots.awaits_copy(slot_list(self._holding.slot))

    @property
    def block_maps(self) -> list[dict[int, int]]:
        """Each group's map from remote block to local block: `page_map`, `slot_map` and each window's."""
        return self._received().maps

    @property
    def page_map(self) -> dict[int, int]:
        """A map from remote page to local page, for each page to pull, in order. `follow` adds entries."""
        return self._received().maps[PAGES]

    @property
    def slot_map(self) -> dict[int, int]:
        """A map from the remote slot to the local slot. It is empty until a handle has named a slot."""
        return self._received().maps[SLOTS]

    def snapshot_within(self, n: int) -> None:
        """Moves the prompt's snapshot into the first `n` tokens, for a prompt whose end will not recur."""
        with self._ledger.lock:
            points = self._live()._points
            points.prompt_snapshot = min(points.prompt_snapshot, self._ledger.snapshot_boundary(n))

    def snapshot_at(self, positions: Iterable[int]) -> None:
        """Requests extra snapshots at `positions`, where later prompts are expected to diverge.

        Each position is rounded down to a snapshot boundary. A snapshot or a window that is cached there
        counts as just used. Once the prompt's own snapshot is taken, the snapshots between it and the last of
        `positions` are the first to be evicted. The windows that end at `positions` stay cached too.
        """
        with self._ledger.lock:
            held = self._live()._holding
            if not self._ledger.keeps_ends:
                return
            ends = (clamped(_within("a position", at, 0, math.inf), self._shareable) for at in positions)
            self._points.marks = tuple(map(self._ledger.snapshot_boundary, ends))
            # A chat's turn diverges from the previous turn just after that turn's snapshot. Such a junction
            # does not end a shared prefix, so it gets no snapshot.
            if self._ledger.snapshot_boundary(max(0, self._points.junction - 1)) <= held.computed:
                self._points.junction = 0
            for at in self._points.marks:
                if 0 < at <= held.table.published * self._page_size:
                    self._index.use_junction(held.table.pages[at // self._page_size - 1])

    def mark_computed(self, n: int) -> None:
        """Records that the cache covers the first `n` tokens, or will before any later copy or step runs."""
        with self._ledger.lock:
            held = self._usable()._holding
            last = len(self._tokens)
            for table in held.windows:
                last = min(last, table.end * self._page_size)
            held.computed = _within("n", n, held.computed, last)

    def extend(self, tokens: Iterable[int]) -> None:
        """Appends tokens, and makes their positions writable: in a window, those within `max_chunk`."""
        tokens = checked(tokens)
        with self._ledger.lock:
            held = self._live()._holding
            end = len(self._tokens) + len(tokens)
            if end > held.room:
                if end > held.private:
                    held.make_writable(end)
                held.room = end
            self._tokens += tokens

    def reserve(self, n: int) -> None:
        """Makes the `n` positions after the tokens writable, so that extending into them cannot fail."""
        with self._ledger.lock:
            held = self._live()._holding
            end = len(self._tokens) + _within("n", n, 0, math.inf)
            if end > held.private and (end > held.room or (held.windows and end > held.computed)):
                held.make_writable(max(end, held.room), end)
            held.room = max(end, held.room)

    def slide_windows(self, end: int) -> None:
        """Gives up the pages that each window has left behind, and makes it writable up to position `end`.

        Call it before each chunk, and after `publish`, since an unpublished page is lost when it is left.
        """
        with self._ledger.lock:
            held = self._usable()._holding
            if _within("end", end, 0, held.room) > max(held.private, held.computed):
                held.make_writable(held.room, end)
            else:
                held.slide()

    def pop_n(self, n: int) -> None:
        """Removes the last `n` tokens, and any reservation.

        If the recurrent state covers a removed token, or a window has left pages that it would need again,
        the sequence falls back to a cached prefix or to position 0. Only then can the call need memory.
        """
        with self._ledger.lock:
            held = self._usable()._holding
            end = len(self._tokens) - _within("n", n, 0, len(self._tokens))
            if held.is_past(end):
                held.resume(self._cached_within(end), end)
            else:
                held.truncate(end)
            del self._tokens[end:]

    def fork(self, at: int | None = None) -> "PageAllocation":
        """Returns a new allocation of the first `at` tokens, or of all, that shares the computed pages.

        If the recurrent state or a window is beyond `at`, the fork starts from a cached prefix or from 0.
        """
        with self._ledger.lock:
            held = self._usable()._holding
            end = len(self._tokens) if at is None else _within("at", at, 0, len(self._tokens))
            child = PageAllocation(self._ledger, self._salt, self._shareable)
            if held.is_past(end):
                child._holding.resume(self._cached_within(end), end)
            else:
                child._holding.fork_from(held, end)
            held.private = 0
            child._tokens = self._tokens[:end]
            child._points.inherit(self._points)
            child._holding.resumed_at = held.resumed_at
            self._ledger.allocations.add(child)
            return child

    def publish(self, *, snapshot: bool = True) -> None:
        """Adds the whole computed pages to the prefix cache, and a snapshot if a slot can be spared.

        Nothing beyond the shareable tokens is published. A snapshot is taken only if `num_computed` is a
        multiple of `snapshot_alignment`.
        """
        with self._ledger.lock:
            held = self._usable()._holding
            if not self._ledger.prefix_caching:
                return
            size, end, table = self._page_size, held.computed, held.table
            shared = clamped(end, self._shareable)
            whole = shared // size
            if whole > table.published:
                tokens = self._tokens[table.published * size : whole * size]
                self._index.add_pages(self._salt, table.pages, table.published, tokens)
                table.published = whole
            for window in held.windows:
                first = max(window.first, window.published)
                for number, page in enumerate(window.between(first, whole), first):
                    self._index.add_window_page(window.window, page, beside=table.pages[number])
                    window.published = number + 1
            reusable = 0 < end == shared and end % self._ledger.snapshot_alignment == 0
            if snapshot and reusable and held.slot is not None and self._index.max_snapshots:
                pages, rest = table.of_prefix(end), self._tokens[whole * size : end]
                self._index.add_snapshot(self._salt, pages, rest, held.slot, self._points.is_junction(end))
                held.private = 0
                if held.room > end:
                    # This cannot fail: at worst it takes the new snapshot's slot and page back from the
                    # cache.
                    held.make_writable(held.room, end)
                if self._points.marks is not None and end == self._points.prompt_snapshot:
                    self._index.outgrow(pages[-1])

    def export(
        self, *, deadline: float | None = None, partial: bool = False, extending: RemoteHandle | None = None
    ) -> RemoteHandle:
        """Leases the cache of the computed tokens to one receiver, and returns the lease's handle.

        The lease lasts until it is acknowledged, or until `expire` is called at or after `deadline`.
        `partial` leases only whole pages, and no state or window. `extending` is the handle of such a partial
        lease, which then grows. Its deadline stays unless a new one is given.
        """
        with self._ledger.lock:
            held = self._usable()._holding
            leases, index = self._ledger.leases, self._index
            end = held.computed - held.computed % self._page_size if partial else held.computed
            final = not partial and end > 0
            earlier = extending and leases.find(extending)
            if extending and not earlier:
                raise LeaseLost(f"lease {extending.lease} is not live")
            number = earlier.lease if earlier else next(leases.numbers)
            handle = RemoteHandle(
                leases.incarnation,
                number,
                tuple(self._tokens if end == len(self._tokens) else self._tokens[:end]),
                self._salt,
                tuple(held.table.of_prefix(end)),
                held.slot if final else None,
                self._page_size,
                index.pages.count,
                index.slots.count,
                index.window_counts,
                held.windows_of(end) if final else (),
            )
            if earlier and not handle.covers(earlier):
                raise InvalidHandle(f"lease {number} is complete, or holds other pages than this sequence's")
            if not earlier or handle != earlier:
                pages = handle.pages[len(earlier.pages) :] if earlier else handle.pages
                held.lend([pages, slot_list(handle.slot), *handle.window_pages], unshare=not partial)
            leases.record(handle, deadline)
            return handle

    def follow(self, handle: RemoteHandle) -> None:
        """Adds the blocks of a later handle of the same lease to `page_map`, `slot_map` and `block_maps`.

        An earlier or repeated handle changes nothing.
        """
        with self._ledger.lock:
            pull = self._received()
            if pull.handle.covers(handle):
                return
            if not self._uncommitted:
                raise CacheError("the allocation is already committed")
            pull.follow(handle, self._tokens, self._index.groups)

    def commit(self) -> None:
        """Counts the pulled tokens as computed. Call it only after the source's `acknowledge` says True."""
        with self._ledger.lock:
            pull, held = self._received(), self._holding
            if self._uncommitted:
                pull.require_complete()
                held.computed = max(held.computed, len(pull.handle.tokens))
                self._uncommitted = False
                # A window may have been allocated one page too early. Drop that page: it was not pulled.
                if held.windows:
                    held.slide()

    def release(self) -> None:
        """Gives up the allocation's pages and slot. A second call does nothing.

        A receiver must first wait until no transfer can write to them any more.
        """
        with self._ledger.lock:
            if not self._released:
                self._released = True
                self._ledger.allocations.remove(self)
                self._holding.release()

    def _live(self) -> Self:
        if self._released:
            raise CacheError("the allocation has been released")
        return self

    def _usable(self) -> Self:
        if self._live()._uncommitted:
            raise CacheError("a received allocation cannot be used before commit()")
        return self

    def _received(self) -> PullPlan:
        self._live()
        if self._pull is None:
            raise CacheError("the allocation was not made by receive()")
        return self._pull

    def _cached_within(self, end: int) -> Prefix:
        """Returns the longest usable prefix of the first `end` tokens that the prefix cache has."""
        end = clamped(end, self._shareable)
        return self._index.usable(self._index.path(self._tokens, end, self._salt), self._tokens, end)


def clamped(n: int, shareable: int | None) -> int:
    """Returns how many of a sequence's first `n` tokens are shareable."""
    return n if shareable is None else min(n, _within("shareable", shareable, 0, math.inf))


def _within(name: str, value: int, low: int, high: float) -> int:
    value = operator.index(value)
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {value}")
    return value
