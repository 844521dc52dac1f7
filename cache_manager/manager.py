"""`KVCacheManager`, which makes allocations and ends leases. It handles page and slot ids, never tensors."""

import math
import secrets
import sys
from collections.abc import Iterator, Mapping, Sequence

from cache_manager.allocation import Ledger, PageAllocation, clamped
from cache_manager.audit import audit
from cache_manager.blocks import Blocks, Copies
from cache_manager.errors import InvalidHandle
from cache_manager.groups import Groups
from cache_manager.index import CacheEvent, Prefix, PrefixIndex, spelled
from cache_manager.remote import LeaseTable, PullPlan, RemoteHandle
from cache_manager.tokens import checked


class KVCacheManager:
    """An allocator of page and slot ids, with a prefix cache. It and its allocations are thread-safe.

    With `num_state_slots`, each allocation has a slot for recurrent state, and at most `max_snapshots`
    otherwise unused slots are kept as snapshots. `incarnation` distinguishes this manager's handles from
    those of other managers. Snapshots are taken only at multiples of `snapshot_alignment` tokens.

    `windows` maps the tokens of each window to the number of pages in its group. A window has room for at
    most `max_chunk` tokens that are not yet computed, so a long prompt never holds all of its pages at once.
    """

    def __init__(
        self,
        num_pages: int,
        page_size: int = 16,
        num_state_slots: int = 0,
        *,
        incarnation: int | None = None,
        prefix_caching: bool = True,
        max_snapshots: int | None = None,
        record_events: bool = False,
        snapshot_alignment: int = 1,
        windows: Mapping[int, int] | None = None,
        max_chunk: int = sys.maxsize,
    ) -> None:
        max_snapshots = num_state_slots if max_snapshots is None else min(max_snapshots, num_state_slots)
        if min(num_pages, page_size) < 1:
            raise ValueError(f"num_pages and page_size must be positive, not {num_pages} and {page_size}")
        if max_snapshots < 0:
            raise ValueError("num_state_slots and max_snapshots cannot be negative")
        if snapshot_alignment < 1:
            raise ValueError(f"snapshot_alignment must be positive, not {snapshot_alignment}")
        windows = dict(sorted((windows or {}).items()))
        if min((max_chunk, *windows, *windows.values())) < 1:
            raise ValueError("max_chunk, and each window's tokens and pages, must be positive")
        if windows:  # a window's partial page is never cached, so no snapshot can end within a page
            snapshot_alignment = math.lcm(snapshot_alignment, page_size)
        self.groups = Groups(page_size, num_state_slots > 0, tuple(windows))
        self.counts = num_pages, num_state_slots, *windows.values()  # the number of blocks in each group
        self.num_pages, self.page_size, self.num_state_slots = num_pages, page_size, num_state_slots
        self.prefix_caching = prefix_caching
        self.incarnation = secrets.randbits(63) if incarnation is None else incarnation
        self._index = PrefixIndex(self.groups, self.counts, max_snapshots, record_events)
        self._leases = LeaseTable(self._index, self.incarnation)
        self._ledger = Ledger(self._index, self._leases, prefix_caching, snapshot_alignment, max_chunk)
        self._lock = self._ledger.lock
        self._held: dict[int, Copies] = {}  # the copies taken and not yet released, by their `id()`

    @property
    def pages_in_use(self) -> int:
        """The number of pages that are neither free nor evictable."""
        with self._lock:
            return self.num_pages - self._index.pages.available

    @property
    def slots_in_use(self) -> int:
        with self._lock:
            return self.num_state_slots - self._index.slots.available

    @property
    def blocks_in_use(self) -> list[int]:
        """The number of each group's blocks that are neither free nor evictable."""
        with self._lock:
            return [blocks.count - blocks.available for blocks in self._index.by_group]

    @property
    def num_leases(self) -> int:
        return len(self._leases.handles)

    def acquire(
        self,
        tokens: Sequence[int],
        *,
        salt: str = "",
        reuse: bool = True,
        need_logits: bool = True,
        shareable: int | None = None,
    ) -> PageAllocation:
        """Allocates room for all the tokens, reusing the longest cached prefix, or raises `OutOfPages`.

        A cache hit leaves the last token to be computed, unless `need_logits` is false. With `shareable`, the
        allocation takes from the prefix cache, and publishes to it, only that many leading tokens.
        """
        with self._lock:
            if need_logits and self.num_state_slots:
                self._index.slots.require(1)  # if no slot is available, fail before searching the cache
            limit = clamped(len(tokens) - need_logits, shareable)
            path = self._index.path(tokens, limit if reuse else 0, salt)
            prefix = self._index.usable(path, tokens, limit) if reuse else Prefix()
            allocation = self._allocate(tokens, salt, prefix, shareable)
            if path and self._ledger.keeps_ends:
                allocation._points.junction = self._ledger.snapshot_boundary(path[-1].end)
            return allocation

    def match(
        self, tokens: Sequence[int], *, salt: str = "", need_logits: bool = True, shareable: int | None = None
    ) -> int:
        """Returns the `num_computed` that `acquire` would give now.

        It holds no pages, and does not change the order of eviction.
        """
        with self._lock:
            limit = clamped(len(tokens) - need_logits, shareable)
            return self._index.usable(self._index.path(tokens, limit, salt), tokens, limit).length

    def receive(
        self, handle: RemoteHandle, tokens: Sequence[int] | None = None, *, shareable: int | None = None
    ) -> PageAllocation:
        """Allocates room to pull a lease into. `tokens` must start with the handle's, which are the default.

        The allocation's `block_maps` list what to pull, and leave out the pages that are cached here.
        `shareable` is as in `acquire`: the pages beyond it are pulled even if they are cached here.
        """
        handle.validate(self.groups)
        covered = len(handle.tokens)
        if tokens is None:
            tokens = handle.tokens
        elif tuple(tokens[:covered]) != handle.tokens:
            raise InvalidHandle("the handle's tokens are not the start of this sequence")
        with self._lock:
            # Computing resumes where the pulled state and windows end. Cached pages are immutable, so they
            # must not extend past that position.
            ended = handle.slot is not None or handle.window_pages
            limit = covered if ended else max(covered, len(tokens) - 1)
            path = self._index.path(tokens, clamped(limit, shareable), handle.salt)
            allocation = self._allocate(
                tokens, handle.salt, self._index.whole_pages(path, limit), shareable, limit
            )
            if not self.groups.resumes_anywhere:
                allocation._holding.computed = allocation._holding.resumed_at = 0
            allocation._uncommitted = True
            allocation._pull = PullPlan(handle, allocation._holding.tables, allocation.slot)
            return allocation

    def acknowledge(self, lease: RemoteHandle | int) -> bool:
        """Ends a lease. Returns whether it was live until now, which makes everything read under it valid."""
        with self._lock:
            if handle := self._leases.find(lease):
                self._leases.end(handle.lease)
            return handle is not None

    revoke = acknowledge

    def renew(self, lease: RemoteHandle | int, deadline: float) -> bool:
        """Sets a lease's deadline. Returns False if the lease is no longer live."""
        with self._lock:
            if handle := self._leases.find(lease):
                self._leases.deadlines[handle.lease] = deadline
            return handle is not None

    def expire(self, now: float) -> list[int]:
        """Ends the leases whose deadline has come, and returns their numbers.

        `now` is read from whatever clock the caller used for the deadlines.
        """
        with self._lock:
            due = [lease for lease, deadline in self._leases.deadlines.items() if deadline <= now]
            for lease in due:
                self._leases.end(lease)
            return due

    def take_copies(self, *, hold: bool = False) -> Copies:
        """Returns the pending copies, which the caller must apply before the pool is next read or written.

        With `hold`, their pages and slots are not reused until `Copies.release`. Use it if anything, such as
        an incoming transfer, can write to the pool before the copies have been applied.
        """
        with self._lock:
            for blocks in self._index.by_group:
                if blocks.listed:
                    break
            else:
                return Copies([], [])
            if not hold:
                pages, slots, *windows = map(Blocks.take_copies, self._index.by_group)
                return Copies(pages, slots, windows)
            pages, slots, *windows = map(Blocks.start_copies, self._index.by_group)
            held = Copies(pages, slots, windows)
            self._held[id(held)] = held
        return Copies(pages[:], slots[:], [each[:] for each in windows], lambda: self._release_copies(held))

    def take_events(self) -> list[CacheEvent]:
        """Returns what entered and left the prefix cache since the last call, if `record_events` is set."""
        with self._lock:
            events, self._index.events = self._index.events, []
            return events

    def prefixes(self) -> Iterator[tuple[list[int], str]]:
        """Returns the tokens and salt of each snapshot or, without slots, of each longest cached prefix.

        With windows, a cached position that `snapshot_at` has named again ends a prefix too.
        """
        with self._lock:
            ends = self._index.ends()
        return map(spelled, ends)

    def evict(self, limit: int = sys.maxsize) -> int:
        """Evicts up to `limit` cached pages that nothing holds, with their snapshots and windows.

        Returns how many it evicted. With no limit, and if the manager is `empty`, nothing stays cached.
        """
        with self._lock:
            pages, evicted = self._index.pages, 0
            while pages.idle and evicted < limit:
                pages.forget(next(iter(pages.idle)))
                evicted += 1
            return evicted

    def empty(self) -> bool:
        """Returns whether no allocation or lease is live, and every block is free or evictable."""
        with self._lock:
            unused = sum(blocks.available for blocks in self._index.by_group)
            live = self._ledger.allocations or self._leases.handles
            return not live and unused == sum(self.counts)

    def check(self) -> None:
        """Recounts every reference, and raises `CacheError` if an invariant is broken. Slow: for tests."""
        with self._lock:
            audit(self._ledger, list(self._held.values()))

    def _allocate(
        self, tokens: Sequence[int], salt: str, prefix: Prefix, shareable: int | None, at: int | None = None
    ) -> PageAllocation:
        allocation = PageAllocation(self._ledger, salt, shareable)
        # A request that must wait asks again every step, so it is refused before its tokens are copied.
        self._index.pages.require(-(-len(tokens) // self.page_size) - len(prefix.pages))
        allocation._tokens = checked(tokens)
        allocation._holding.resume(prefix, len(tokens), at=at)
        self._ledger.allocations.add(allocation)
        if self._ledger.keeps_ends:
            last = clamped(len(tokens) - 1, shareable)
            allocation._points.prompt_snapshot = self._ledger.snapshot_boundary(last)
        return allocation

    def _release_copies(self, held: Copies) -> None:
        with self._lock:
            if self._held.pop(id(held), None):
                for blocks, copies in zip(self._index.by_group, held.by_group, strict=True):
                    blocks.finish_copies(copies)
