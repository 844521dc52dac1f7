"""`PageAllocation`: the pages and the state slot that one sequence holds.

Every method keeps one invariant: positions from `num_computed` on lie in private pages, and an allocation
that has such positions has a private slot. All other pages and slots may be shared, and are immutable.
"""

import math
import operator
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from threading import Lock
from typing import Self

from cache_manager.errors import CacheError, InvalidHandle, LeaseLost, OutOfPages
from cache_manager.index import Prefix, PrefixIndex
from cache_manager.remote import LeaseTable, PullPlan, RemoteHandle, slot_list
from cache_manager.tokens import checked


@dataclass
class Ledger:
    """The state that a manager shares with its allocations. Every public call holds `lock` throughout."""

    index: PrefixIndex
    leases: LeaseTable
    prefix_caching: bool
    snapshot_alignment: int
    lock: Lock = field(default_factory=Lock)
    allocations: set["PageAllocation"] = field(default_factory=set)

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
        self._pages: list[int] = []  # edited only through `_editable_pages`
        self._slot: int | None = None
        self._computed = 0
        self._room = 0  # how many positions are allocated: those of the tokens, and those reserved
        self._published = 0  # how many leading pages are in the prefix cache
        # Two positions that should get a snapshot, or 0 for none: where the prompt diverges from a cached
        # prompt, and the prompt's last snapshot boundary.
        self._junction = self._prompt_snapshot = 0
        self._marks: tuple[int, ...] | None = None  # the positions given to `snapshot_at`, if it was called
        self._pull: PullPlan | None = None
        self._uncommitted = self._released = False

    def __enter__(self) -> Self:
        return self._live()

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __repr__(self) -> str:
        held = f"{self._computed} of {len(self._tokens)} tokens computed, {len(self._pages)} pages"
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
        return self._live()._pages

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
        wanted = self._junction, self._prompt_snapshot, *(self._marks or ())
        if self._live()._computed >= max(wanted):
            return None
        return min((at for at in wanted if self._computed < at <= len(self._tokens)), default=None)

    @property
    def settled(self) -> bool:
        """Whether no copy into the allocation's pages or slot is pending. Until then no peer may read them.

        A copy is pending until `take_copies` returns it, or with `hold` until `Copies.release`.
        """
        with self._ledger.lock:
            pages, slots = self._index.pages, self._index.slots
            return not (pages.awaits_copy(self.pages) or slots.awaits_copy(slot_list(self._slot)))

    @property
    def page_map(self) -> dict[int, int]:
        """A map from remote page to local page, for each page to pull, in order. `follow` adds entries."""
        return self._received().page_map

    @property
    def slot_map(self) -> dict[int, int]:
        """A map from the remote slot to the local slot. It is empty until a handle has named a slot."""
        return self._received().slot_map

    def snapshot_within(self, n: int) -> None:
        """Moves the prompt's snapshot into the first `n` tokens, for a prompt whose end will not recur."""
        with self._ledger.lock:
            self._live()._prompt_snapshot = min(self._prompt_snapshot, self._ledger.snapshot_boundary(n))

    def snapshot_at(self, positions: Iterable[int]) -> None:
        """Requests extra snapshots at `positions`, where later prompts are expected to diverge.

        Each position is rounded down to a snapshot boundary. A snapshot that is already cached there counts
        as just used. Once the prompt's own snapshot is taken, the snapshots between it and the last of
        `positions` are the first to be evicted.
        """
        with self._ledger.lock:
            if not (self._live()._ledger.prefix_caching and self._index.max_snapshots):
                return
            ends = (clamped(_within("a position", at, 0, math.inf), self._shareable) for at in positions)
            self._marks = tuple(map(self._ledger.snapshot_boundary, ends))
            # A chat's turn diverges from the previous turn just after that turn's snapshot. Such a junction
            # does not end a shared prefix, so it gets no snapshot.
            if self._ledger.snapshot_boundary(max(0, self._junction - 1)) <= self._computed:
                self._junction = 0
            for at in self._marks:
                if 0 < at <= self._published * self._page_size:
                    self._index.use_snapshot(self._pages[at // self._page_size - 1])

    def mark_computed(self, n: int) -> None:
        """Records that the cache covers the first `n` tokens, or will before any later copy or step runs."""
        with self._ledger.lock:
            self._usable()
            self._computed = _within("n", n, self._computed, len(self._tokens))

    def extend(self, tokens: Iterable[int]) -> None:
        """Appends tokens, and makes their positions writable."""
        tokens = checked(tokens)
        with self._ledger.lock:
            end = len(self._live()._tokens) + len(tokens)
            if end > self._room:
                self._make_writable(end)
            self._tokens += tokens

    def reserve(self, n: int) -> None:
        """Makes the `n` positions after the tokens writable, so that extending into them cannot fail."""
        with self._ledger.lock:
            end = len(self._live()._tokens) + _within("n", n, 0, math.inf)
            if end > self._room:
                self._make_writable(end)

    def pop_n(self, n: int) -> None:
        """Removes the last `n` tokens, and any reservation.

        If the recurrent state covers a removed token, it falls back to an earlier snapshot or to position 0.
        Only in that case can the call need memory.
        """
        with self._ledger.lock:
            self._usable()
            end = len(self._tokens) - _within("n", n, 0, len(self._tokens))
            if self._slot is not None and end < self._computed:
                self._resume(self._snapshot_within(end), end)
            else:
                keep = self._pages_for(end)
                self._index.pages.drop(self._pages[keep:])
                del self._editable_pages()[keep:]
                self._room, self._computed = end, min(end, self._computed)
                self._published = min(self._published, end // self._page_size)
            del self._tokens[end:]

    def fork(self, at: int | None = None) -> "PageAllocation":
        """Returns a new allocation of the first `at` tokens, or of all, that shares the computed pages.

        If the recurrent state is beyond `at`, the fork starts from an earlier snapshot or from position 0.
        """
        with self._ledger.lock:
            self._usable()
            end = len(self._tokens) if at is None else _within("at", at, 0, len(self._tokens))
            child = PageAllocation(self._ledger, self._salt, self._shareable)
            if self._slot is not None and end < self._computed:
                child._resume(self._snapshot_within(end), end)
            else:
                length = min(end, self._computed)
                prefix = Prefix(length, self._pages[: self._pages_for(length)], self._slot)
                writing = self._room > self._computed
                contested = writing and length // self._page_size == self._computed // self._page_size
                child._resume(prefix if length else Prefix(), end, unshare=contested)
                child._published = min(child._published, self._published)
            child._tokens = self._tokens[:end]
            child._junction, child._prompt_snapshot = self._junction, self._prompt_snapshot
            child._marks = self._marks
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
            size, end = self._page_size, self._computed
            shared = clamped(end, self._shareable)
            whole = shared // size
            if whole > self._published:
                tokens = self._tokens[self._published * size : whole * size]
                self._index.add_pages(self._salt, self._pages, self._published, tokens)
                self._published = whole
            reusable = 0 < end == shared and end % self._ledger.snapshot_alignment == 0
            if snapshot and reusable and self._slot is not None and self._index.max_snapshots:
                pages, rest = self._pages[: self._pages_for(end)], self._tokens[whole * size : end]
                junction = end == self._junction or end in (self._marks or ())
                self._index.add_snapshot(self._salt, pages, rest, self._slot, junction)
                if self._room > end:
                    # This cannot fail: at worst it takes the new snapshot's slot and page back from the
                    # cache.
                    self._make_writable(self._room)
                if self._marks is not None and end == self._prompt_snapshot:
                    self._index.outgrow(pages[-1])

    def export(
        self, *, deadline: float | None = None, partial: bool = False, extending: RemoteHandle | None = None
    ) -> RemoteHandle:
        """Leases the cache of the computed tokens to one receiver, and returns the lease's handle.

        The lease lasts until it is acknowledged, or until `expire` is called at or after `deadline`.
        `partial` leases only whole pages, and no state. `extending` is the handle of such a partial lease,
        which then grows. Its deadline stays unless a new one is given.
        """
        with self._ledger.lock:
            self._usable()
            leases, index = self._ledger.leases, self._index
            end = self._computed - self._computed % self._page_size if partial else self._computed
            pages = tuple(self._pages[: self._pages_for(end)])
            slot = None if partial or not end else self._slot
            earlier = extending and leases.find(extending)
            if extending and not earlier:
                raise LeaseLost(f"lease {extending.lease} is not live")
            number = earlier.lease if earlier else next(leases.numbers)
            shape = self._page_size, index.pages.count, index.slots.count
            tokens = tuple(self._tokens[:end])
            handle = RemoteHandle(leases.incarnation, number, tokens, self._salt, pages, slot, *shape)
            if earlier and not handle.covers(earlier):
                raise InvalidHandle(f"lease {number} is complete, or holds other pages than this sequence's")
            if handle != earlier:
                self._lend(pages[len(earlier.pages) if earlier else 0 :], slot, unshare=not partial)
            standing = leases.deadlines.get(number, math.inf)
            leases.handles[number] = handle
            leases.deadlines[number] = standing if deadline is None else deadline
            return handle

    def follow(self, handle: RemoteHandle) -> None:
        """Adds the pages and slot of a later handle of the same lease to `page_map` and `slot_map`.

        An earlier or repeated handle changes nothing.
        """
        with self._ledger.lock:
            pull = self._received()
            if pull.handle.covers(handle):
                return
            if not self._uncommitted:
                raise CacheError("the allocation is already committed")
            handle.validate(self._page_size, self._slot is not None)
            if not handle.covers(pull.handle):
                raise InvalidHandle("the handle does not continue the one that was received")
            if handle.tokens != tuple(self._tokens[: len(handle.tokens)]):
                raise InvalidHandle("the handle's tokens are not the start of this sequence")
            if handle.slot is not None and len(handle.tokens) < pull.skipped * self._page_size:
                raise InvalidHandle("the handle's state ends before the pages that were cached here")
            pull.advance(handle, self._pages, self._slot)

    def commit(self) -> None:
        """Counts the pulled tokens as computed. Call it only after the source's `acknowledge` says True."""
        with self._ledger.lock:
            handle = self._received().handle
            if self._uncommitted:
                if self._slot is not None and handle.slot is None:
                    raise CacheError("no handle has brought the state yet: follow the final one first")
                self._computed = max(self._computed, len(handle.tokens))
                self._uncommitted = False

    def release(self) -> None:
        """Gives up the allocation's pages and slot. A second call does nothing.

        A receiver must first wait until no transfer can write to them any more.
        """
        with self._ledger.lock:
            if not self._released:
                self._released = True
                self._ledger.allocations.remove(self)
                self._index.pages.drop(self._pages)
                self._index.slots.drop(slot_list(self._slot))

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

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)

    def _editable_pages(self) -> list[int]:
        """Returns the page list for editing, copied first if a caller still holds it from `pages`.

        Copying it every time would make each new page cost O(n).
        """
        if sys.getrefcount(self._pages) > 2:  # 2 counts the attribute and getrefcount's argument
            self._pages = self._pages.copy()
        return self._pages

    def _snapshot_within(self, end: int) -> Prefix:
        """Returns the longest cached prefix of the first `end` tokens that ends at a snapshot."""
        end = clamped(end, self._shareable)
        return self._index.usable(self._index.path(self._tokens, end, self._salt), self._tokens, end)

    def _lend(self, pages: tuple[int, ...], slot: int | None, *, unshare: bool) -> None:
        """Takes references to `pages` and `slot` for a lease.

        With `unshare`, an allocation that has positions left to write moves to copies. The lease keeps the
        originals, so that a peer's read need not wait for a copy.
        """
        self._index.pages.hold(pages)
        self._index.slots.hold(slot_list(slot))
        try:
            if unshare and self._room > self._computed:
                self._make_writable(self._room)
        except OutOfPages:
            self._index.pages.drop(pages)
            self._index.slots.drop(slot_list(slot))
            raise

    def _resume(self, prefix: Prefix, end: int, *, unshare: bool = False) -> None:
        """Replaces the allocation's pages and slot with those of `prefix`, plus room for `end` positions.

        `unshare` copies a shared partial page and a shared slot even if no position is left to write. The
        pages and slots needed, less those about to be freed, are counted first, so that `OutOfPages` changes
        nothing.
        """
        pages, slots = self._index.pages, self._index.slots
        length, kept, slot = prefix
        unshare |= end > length
        needed = self._pages_for(end) - len(kept) + sum(not pages.refs[page] for page in kept)
        if unshare and length % self._page_size:
            needed += pages.holders(kept[-1]) > (kept[-1] in self._pages)
        if self._pages:
            needed -= sum(pages.refs[page] == 1 for page in set(self._pages).difference(kept))
        pages.require(needed)
        if slots.count and (slot is None or (unshare and slots.holders(slot) > (slot == self._slot))):
            slots.require(self._slot is None or slots.refs[self._slot] > 1)

        pages.hold(kept)
        slots.hold(slot_list(slot))
        pages.drop(self._pages)
        slots.drop(slot_list(self._slot))
        self._pages, self._slot = list(kept), slots.take() if slots.count and slot is None else slot
        self._computed, self._room, self._published = length, end, length // self._page_size
        self._ledger.allocations.add(self)
        if unshare:
            self._make_writable(end)

    def _make_writable(self, end: int) -> None:
        """Gives the positions from `num_computed` to `end` private pages, and makes the slot private.

        A shared partial page or slot is copied on write. If only the prefix cache shares it and there is no
        room for a copy, it is taken out of the cache. `OutOfPages` is raised before anything changes.
        """
        pages, slots = self._index.pages, self._index.slots
        number, row = divmod(self._computed, self._page_size)
        missing = self._pages_for(end) - len(self._pages)
        page = self._pages[number] if row and not pages.private(self._pages[number]) else None
        slot = self._slot if self._slot is not None and not slots.private(self._slot) else None
        if missing or page is not None:
            pages.require(missing + (page is not None and pages.holders(page) > 1))
        if slot is not None:
            slots.require(slots.holders(slot) > 1)
            if slots.holders(slot) == 1:
                self._index.yield_slot(slot)
        # Dropping a snapshot can make its page private, and uncaching a page can make the slot private, so
        # `private` is checked again before each copy.
        if page is not None and not pages.private(page) and pages.available == missing:
            pages.forget(page)

        if page is not None and not pages.private(page):
            self._editable_pages()[number] = pages.copy(page)
        if missing:
            self._editable_pages().extend([pages.take() for _ in range(missing)])
        if slot is not None and not slots.private(slot):
            self._slot = slots.copy(slot)
        self._room = end


def clamped(n: int, shareable: int | None) -> int:
    """Returns how many of a sequence's first `n` tokens are shareable."""
    return n if shareable is None else min(n, _within("shareable", shareable, 0, math.inf))


def _within(name: str, value: int, low: int, high: float) -> int:
    value = operator.index(value)
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {value}")
    return value
