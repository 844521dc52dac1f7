"""`PageAllocation`: the blocks that one sequence holds in each group of the cache.

Every method keeps one invariant: positions from `num_computed` on lie in private pages, and an allocation
that has such positions has a private slot. All other pages and slots may be shared, and are immutable.

The ordinary pages have room for all of a sequence's tokens. A window's pages slide: they reach back to the
window's start, and ahead by only a chunk.
"""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from threading import Lock
from typing import Self

from cache_manager.errors import CacheError, InvalidHandle, LeaseLost, OutOfPages
from cache_manager.groups import PAGES, SLOTS
from cache_manager.index import Prefix, PrefixIndex
from cache_manager.remote import LeaseTable, PullPlan, RemoteHandle, slot_list
from cache_manager.table import PageTable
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
        groups = ledger.index.groups
        self._table = PageTable(groups, 0, ledger.index.pages)
        self._tables = [self._table]
        for window, blocks in ledger.index.windows.items():
            self._tables.append(PageTable(groups, window, blocks))
        self._windows = self._tables[1:]
        self._slot: int | None = None
        self._computed = 0
        self._room = 0  # how many positions are allocated: those of the tokens, and those reserved
        self._private = 0  # positions before this need no new page or copy; sharing a block resets it to 0
        # Two positions that should get a snapshot and keep their windows, or 0 for none: where the prompt
        # diverges from a cached prompt, and the prompt's last snapshot boundary.
        self._junction = self._prompt_snapshot = 0
        self._marks: tuple[int, ...] | None = None  # the positions given to `snapshot_at`, if it was called
        self._resumed_at = 0  # the length of the cached prefix from which the sequence began
        self._pull: PullPlan | None = None
        self._uncommitted = self._released = False

    def __enter__(self) -> Self:
        return self._live()

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __repr__(self) -> str:
        held = f"{self._computed} of {len(self._tokens)} tokens computed, {len(self._table.pages)} pages"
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
            return self._live()._table.shown()

    @property
    def blocks_held(self) -> list[int]:
        """The number of blocks that the sequence holds in each group."""
        pages, *windows = (len(table.pages) for table in self._live()._tables)
        return [pages, int(self._slot is not None), *windows]

    def pages_between(self, start: int, end: int) -> list[int]:
        """Returns the pages of the positions from `start` to `end`. Unlike `pages`, it copies no others."""
        return self._live()._table.pages[start // self._page_size : -(-end // self._page_size)]

    def windows_between(self, start: int, end: int) -> list[list[int]]:
        """Returns what `pages_between` does, for each window. Pages that a window has left are omitted."""
        first, last = start // self._page_size, -(-end // self._page_size)
        return [table.between(first, last) for table in self._live()._windows]

    @property
    def slot(self) -> int | None:
        """The slot that holds the recurrent state after `num_computed` tokens, or None without state slots.

        While `num_computed` is 0 the slot's contents are undefined, and the model must start from zeros.
        """
        return self._live()._slot

    @property
    def num_computed(self) -> int:
        return self._live()._computed

    @property
    def next_snapshot(self) -> int | None:
        """The next position at which to end a chunk and `publish`, if a snapshot is wanted."""
        if not self._live()._index.max_snapshots:
            return None
        wanted = self._wanted_ends()
        if self._computed >= max(wanted):
            return None
        return min((at for at in wanted if self._computed < at <= len(self._tokens)), default=None)

    @property
    def resume_points(self) -> list[int]:
        """The positions at which a later sequence is likely to resume. Their windows stay cached."""
        return sorted(set(self._live()._wanted_ends()) - {0})

    @property
    def settled(self) -> bool:
        """Whether no copy into the allocation's pages or slot is pending. Until then no peer may read them.

        A copy is pending until `take_copies` returns it, or with `hold` until `Copies.release`.
        """
        with self._ledger.lock:
            if any(table.blocks.awaits_copy(table.pages) for table in self._live()._tables):
                return False
            return not self._index.slots.awaits_copy(slot_list(self._slot))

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
            self._live()._prompt_snapshot = min(self._prompt_snapshot, self._ledger.snapshot_boundary(n))

    def snapshot_at(self, positions: Iterable[int]) -> None:
        """Requests extra snapshots at `positions`, where later prompts are expected to diverge.

        Each position is rounded down to a snapshot boundary. A snapshot or a window that is cached there
        counts as just used. Once the prompt's own snapshot is taken, the snapshots between it and the last of
        `positions` are the first to be evicted. The windows that end at `positions` stay cached too.
        """
        with self._ledger.lock:
            if not self._live()._ledger.keeps_ends:
                return
            ends = (clamped(_within("a position", at, 0, math.inf), self._shareable) for at in positions)
            self._marks = tuple(map(self._ledger.snapshot_boundary, ends))
            # A chat's turn diverges from the previous turn just after that turn's snapshot. Such a junction
            # does not end a shared prefix, so it gets no snapshot.
            if self._ledger.snapshot_boundary(max(0, self._junction - 1)) <= self._computed:
                self._junction = 0
            for at in self._marks:
                if 0 < at <= self._table.published * self._page_size:
                    self._index.use_junction(self._table.pages[at // self._page_size - 1])

    def mark_computed(self, n: int) -> None:
        """Records that the cache covers the first `n` tokens, or will before any later copy or step runs."""
        with self._ledger.lock:
            self._usable()
            last = len(self._tokens)
            for table in self._windows:
                last = min(last, table.end * self._page_size)
            self._computed = _within("n", n, self._computed, last)

    def extend(self, tokens: Iterable[int]) -> None:
        """Appends tokens, and makes their positions writable: in a window, those within `max_chunk`."""
        tokens = checked(tokens)
        with self._ledger.lock:
            end = len(self._live()._tokens) + len(tokens)
            if end > self._room:
                if end > self._private:
                    self._make_writable(end)
                self._room = end
            self._tokens += tokens

    def reserve(self, n: int) -> None:
        """Makes the `n` positions after the tokens writable, so that extending into them cannot fail."""
        with self._ledger.lock:
            end = len(self._live()._tokens) + _within("n", n, 0, math.inf)
            if end > self._private and (end > self._room or (self._windows and end > self._computed)):
                self._make_writable(max(end, self._room), end)
            self._room = max(end, self._room)

    def slide_windows(self, end: int) -> None:
        """Gives up the pages that each window has left behind, and makes it writable up to position `end`.

        Call it before each chunk, and after `publish`, since an unpublished page is lost when it is left.
        """
        with self._ledger.lock:
            self._usable()
            if _within("end", end, 0, self._room) > max(self._private, self._computed):
                self._make_writable(self._room, end)
            else:
                self._slide()

    def pop_n(self, n: int) -> None:
        """Removes the last `n` tokens, and any reservation.

        If the recurrent state covers a removed token, or a window has left pages that it would need again,
        the sequence falls back to a cached prefix or to position 0. Only then can the call need memory.
        """
        with self._ledger.lock:
            self._usable()
            end = len(self._tokens) - _within("n", n, 0, len(self._tokens))
            if self._is_past(end):
                self._resume(self._cached_within(end), end)
            else:
                for table in self._tables:
                    table.truncate(end)
                self._room, self._computed, self._private = end, min(end, self._computed), 0
            del self._tokens[end:]

    def fork(self, at: int | None = None) -> "PageAllocation":
        """Returns a new allocation of the first `at` tokens, or of all, that shares the computed pages.

        If the recurrent state or a window is beyond `at`, the fork starts from a cached prefix or from 0.
        """
        with self._ledger.lock:
            self._usable()
            end = len(self._tokens) if at is None else _within("at", at, 0, len(self._tokens))
            child = PageAllocation(self._ledger, self._salt, self._shareable)
            if self._is_past(end):
                child._resume(self._cached_within(end), end)
            else:
                length = min(end, self._computed)
                windows = self._windows_of(length)
                prefix = Prefix(length, self._table.of_prefix(length), self._slot, windows)
                writing = self._room > self._computed
                contested = writing and length // self._page_size == self._computed // self._page_size
                child._resume(prefix if length else Prefix(), end, unshare=contested)
                for index, table in enumerate(child._tables):
                    table.published = min(table.published, self._tables[index].published)
            self._private = 0
            child._tokens = self._tokens[:end]
            child._junction, child._prompt_snapshot = self._junction, self._prompt_snapshot
            child._marks, child._resumed_at = self._marks, self._resumed_at
            return child

    def publish(self, *, snapshot: bool = True) -> None:
        """Adds the whole computed pages to the prefix cache, and a snapshot if a slot can be spared.

        Nothing beyond the shareable tokens is published. A snapshot is taken only if `num_computed` is a
        multiple of `snapshot_alignment`.
        """
        with self._ledger.lock:
            self._usable()
            if not self._ledger.prefix_caching:
                return
            size, end, table = self._page_size, self._computed, self._table
            shared = clamped(end, self._shareable)
            whole = shared // size
            if whole > table.published:
                tokens = self._tokens[table.published * size : whole * size]
                self._index.add_pages(self._salt, table.pages, table.published, tokens)
                table.published = whole
            for window in self._windows:
                first = max(window.first, window.published)
                for number, page in enumerate(window.between(first, whole), first):
                    self._index.add_window_page(window.window, page, beside=table.pages[number])
                    window.published = number + 1
            reusable = 0 < end == shared and end % self._ledger.snapshot_alignment == 0
            if snapshot and reusable and self._slot is not None and self._index.max_snapshots:
                pages, rest = table.of_prefix(end), self._tokens[whole * size : end]
                junction = end == self._junction or end in (self._marks or ())
                self._index.add_snapshot(self._salt, pages, rest, self._slot, junction)
                self._private = 0
                if self._room > end:
                    # This cannot fail: at worst it takes the new snapshot's slot and page back from the
                    # cache.
                    self._make_writable(self._room, end)
                if self._marks is not None and end == self._prompt_snapshot:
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
            self._usable()
            leases, index = self._ledger.leases, self._index
            end = self._computed - self._computed % self._page_size if partial else self._computed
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
                tuple(self._table.of_prefix(end)),
                self._slot if final else None,
                self._page_size,
                index.pages.count,
                index.slots.count,
                index.window_counts,
                self._windows_of(end) if final else (),
            )
            if earlier and not handle.covers(earlier):
                raise InvalidHandle(f"lease {number} is complete, or holds other pages than this sequence's")
            if not earlier or handle != earlier:
                pages = handle.pages[len(earlier.pages) :] if earlier else handle.pages
                self._lend([pages, slot_list(handle.slot), *handle.window_pages], unshare=not partial)
            standing = leases.deadlines.get(number, math.inf)
            leases.handles[number] = handle
            leases.deadlines[number] = standing if deadline is None else deadline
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
            handle.validate(self._index.groups)
            if not handle.covers(pull.handle):
                raise InvalidHandle("the handle does not continue the one that was received")
            if handle.tokens != tuple(self._tokens[: len(handle.tokens)]):
                raise InvalidHandle("the handle's tokens are not the start of this sequence")
            has_end = handle.slot is not None or handle.window_pages
            if has_end and len(handle.tokens) < pull.skipped * self._page_size:
                raise InvalidHandle("the handle's state ends before the pages that were cached here")
            pull.advance(handle)

    def commit(self) -> None:
        """Counts the pulled tokens as computed. Call it only after the source's `acknowledge` says True."""
        with self._ledger.lock:
            handle = self._received().handle
            if self._uncommitted:
                if (self._slot is not None and handle.slot is None) or (
                    self._windows and not handle.window_pages
                ):
                    raise CacheError(
                        "no handle has brought the state or windows yet: follow the final one first"
                    )
                self._computed = max(self._computed, len(handle.tokens))
                self._uncommitted = False
                # A window may have been allocated one page too early. Drop that page: it was not pulled.
                if self._windows:
                    self._slide()

    def release(self) -> None:
        """Gives up the allocation's pages and slot. A second call does nothing.

        A receiver must first wait until no transfer can write to them any more.
        """
        with self._ledger.lock:
            if not self._released:
                self._released = True
                self._ledger.allocations.remove(self)
                if self._windows:
                    self._slide()
                for table in self._tables:
                    table.blocks.drop(table.pages)
                if self._slot is not None:
                    self._index.slots.drop([self._slot])

    def _live(self) -> Self:
        if self._released:
            raise CacheError("the allocation has been released")
        return self

    def _usable(self) -> None:
        if self._live()._uncommitted:
            raise CacheError("a received allocation cannot be used before commit()")

    def _received(self) -> PullPlan:
        self._live()
        if self._pull is None:
            raise CacheError("the allocation was not made by receive()")
        return self._pull

    def _wanted_ends(self) -> tuple[int, ...]:
        """Returns the positions that should get a snapshot and keep their windows. A 0 stands for none."""
        return self._junction, self._prompt_snapshot, *(self._marks or ())

    def _windows_of(self, tokens: int) -> tuple[tuple[int, ...], ...]:
        """Returns the pages that each window needs to go on from the first `tokens` tokens."""
        return tuple(tuple(table.of_prefix(tokens)) for table in self._windows) if self._windows else ()

    def _is_past(self, end: int) -> bool:
        """Returns whether the state or a window has moved too far to be cut back to `end` tokens."""
        return end < self._computed and (
            self._slot is not None or any(table.first > table.first_for(end) for table in self._windows)
        )

    def _cached_within(self, end: int) -> Prefix:
        """Returns the longest usable prefix of the first `end` tokens that the prefix cache has."""
        end = clamped(end, self._shareable)
        return self._index.usable(self._index.path(self._tokens, end, self._salt), self._tokens, end)

    def _lend(self, leased: list[Sequence[int]], *, unshare: bool) -> None:
        """Takes references to each group's `leased` blocks.

        With `unshare`, an allocation that has positions left to write moves to copies. The lease keeps the
        originals, so that a peer's read need not wait for a copy.
        """
        groups = self._index.by_group
        for group, blocks in enumerate(leased):
            groups[group].hold(blocks)
        self._private = 0
        try:
            if unshare and self._room > self._computed:
                self._make_writable(self._room, self._computed)
        except OutOfPages:
            for group, blocks in enumerate(leased):
                groups[group].drop(blocks)
            raise

    def _resume(self, prefix: Prefix, end: int, *, unshare: bool = False, at: int | None = None) -> None:
        """Replaces the allocation's blocks with those of `prefix`, plus room for `end` positions.

        `unshare` copies a shared partial page and a shared slot even if no position is left to write. `at` is
        where computing will resume after a pull, and so where the windows lie. The blocks needed, less those
        about to be freed, are counted first, so that `OutOfPages` changes nothing.
        """
        slots, whole = self._index.slots, prefix.length // self._page_size
        length, pages, slot, windows = prefix
        unshare = unshare or end > length or at is not None
        at = length if at is None else at
        reach = min(end, at + self._ledger.max_chunk)
        copies = unshare and length % self._page_size > 0
        self._table.require_to_adopt(0, pages, end, unshare=copies)
        for index, table in enumerate(self._windows):
            table.require_to_adopt(
                table.first_for(at), windows[index] if windows else (), reach, unshare=copies
            )
        if slots.count and (slot is None or (unshare and slots.holders(slot) > (slot == self._slot))):
            slots.require(self._slot is None or slots.refs[self._slot] > 1)

        # Dropping an ordinary page can uncache other blocks, so those to keep are held first.
        if slot is not None:
            slots.hold([slot])
        for index, table in enumerate(self._windows):
            table.adopt(table.first_for(at), windows[index] if windows else (), whole)
        self._table.adopt(0, pages, whole)
        if self._slot is not None:
            slots.drop([self._slot])
        self._slot = slots.take() if slots.count and slot is None else slot
        self._computed = self._resumed_at = length
        self._room, self._private = end, 0
        self._ledger.allocations.add(self)
        if unshare:
            self._unshare(end, reach)

    def _make_writable(self, end: int, reach: int | None = None) -> None:
        """Gives the positions from `num_computed` to `end` private pages, and makes the slot private.

        The windows slide, and get pages up to position `reach`: by default, for at most a chunk. `OutOfPages`
        is raised before anything changes.
        """
        slots, start = self._index.slots, self._computed
        reach = min(end, start + self._ledger.max_chunk) if reach is None else reach
        self._table.require_to_write(start, end)
        for window in self._windows:
            window.require_to_write(start, reach)
        if self._slot is not None and slots.holders(self._slot) > 1:
            slots.require(1)
        self._unshare(end, reach)

    def _unshare(self, end: int, reach: int) -> None:
        """Does the work of `_make_writable`, once its blocks are known to be available.

        A shared slot is copied on write, or taken out of the prefix cache if only that shares it and there is
        no room for a copy.
        """
        slots, start, table = self._index.slots, self._computed, self._table
        slot = self._slot if self._slot is not None and not slots.private(self._slot) else None
        if slot is not None and slots.holders(slot) == 1:
            self._index.yield_slot(slot)
        # Dropping a snapshot can make its page private, and uncaching a page can make the slot and the
        # windows' pages private. So each is checked again before it is copied.
        table.make_writable(start, end)
        self._room, self._private = end, len(table.pages) * self._page_size
        if self._windows:
            self._slide()
            for window in self._windows:
                window.make_writable(start, reach)
                self._private = min(self._private, window.end * self._page_size)
        if slot is not None and not slots.private(slot):
            self._slot = slots.copy(slot)

    def _slide(self) -> None:
        """Gives up the pages that each window has left. Those that a likely hit needs stay cached longer."""
        for table in self._windows:
            if table.first < table.first_for(self._computed):
                ends = self._resumed_at, *self._wanted_ends()
                table.slide(
                    self._computed, [self._index.groups.window_pages(table.window, at) for at in ends]
                )


def clamped(n: int, shareable: int | None) -> int:
    """Returns how many of a sequence's first `n` tokens are shareable."""
    return n if shareable is None else min(n, _within("shareable", shareable, 0, math.inf))


def _within(name: str, value: int, low: int, high: float) -> int:
    value = operator.index(value)
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {value}")
    return value
