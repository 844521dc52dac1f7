"""A store's decisions: it serves prefixes for the router's orders, and pulls those that workers offer.

The disk is treated as one more peer. A prefix is read from it with the cache manager's `receive`, and a new
prefix stays allocated until the disk has written it.
"""

import itertools
import logging
from dataclasses import dataclass, field
from typing import Protocol

from cache_manager import CacheEvent, InvalidHandle, KVCacheManager, OutOfPages, PageAllocation, RemoteHandle
from disagg.protocol import messages as m
from disagg.protocol.costs import Costs
from disagg.protocol.wire import Value
from disagg.store.catalog import Catalog, StoredBlock
from disagg.worker.engine.actions import Action, StartPull
from disagg.worker.engine.exports import Exports

_COSTS = Costs(0.002, 1, 1, 1, 1)  # the router sees a store answer an order in one short step
_MAX_PENDING_WRITES = 1024  # `_touch` queues no more than this, in case the disk hangs

log = logging.getLogger(__name__)


class Move(Value):
    """A block on the disk, and the page and slot of the pool that it is read into or written from."""

    block: StoredBlock
    page: int | None
    slot: int | None


class Disk(Protocol):
    """The keeper's interface to the disk. No call waits for its work to end."""

    cell_bytes: int

    def read(self, job: int, moves: list[Move]) -> None:
        """Starts reading blocks into the pool, and reports the end to `Keeper.read_ended`."""

    def write(self, job: int, moves: list[Move], used: list[StoredBlock], dropped: list[bytes]) -> None:
        """Starts writing `moves` and updating the index. Jobs are reported to `Keeper.write_ended`, in order.

        `used` has a prefix's blocks in order from its start, and `dropped` the keys to delete from the index.
        """

    def record_numerics(self, numerics: m.Numerics) -> None:
        """Notes that blocks from a worker with these numerics are about to be written."""


@dataclass
class _Keep:
    """A prefix that a worker has offered, and that the store has yet to pull and commit."""

    source: m.Source
    numerics: m.Numerics
    allocation: PageAllocation | None = None  # None until the pool has room
    pulling: bool = False


@dataclass
class _DiskJob:
    allocation: PageAllocation | None
    moves: list[Move]
    order: m.Order | None = None  # the order that waits for this read
    # All blocks of the prefix, not only those to move.
    blocks: list[StoredBlock] = field(default_factory=list)


class Keeper:
    """A store's counterpart of a worker's engine. `tier` is the disk and its catalog, if it has a folder."""

    steps_in_flight = 0

    def __init__(
        self, info: m.WorkerInfo, manager: KVCacheManager, tier: tuple[Catalog, Disk] | None
    ) -> None:
        self.info, self.manager, self.costs = info, manager, _COSTS
        self.outbox: list[m.FromWorker] = []
        self.actions: list[Action] = []
        self._exports = Exports(manager, self.outbox, self.actions)
        self._tier = tier
        self._keeps: dict[int, _Keep] = {}  # by ticket
        self._pulls: dict[int, tuple[int, _Keep]] = {}  # by pull id: (ticket, keep), even if it was cancelled
        # By ticket: orders that wait for room in the pool to read into.
        self._crowded: dict[int, m.Order] = {}
        self._reads: dict[int, _DiskJob] = {}
        self._writes: dict[int, _DiskJob] = {}
        self._sources: set[bytes] = set()
        self._ids = itertools.count()
        self._errors = 0
        self._longest_refused = 0
        self._reported: m.DiskUsage | None = None

    def usage(self) -> m.Usage:
        manager, unsaved = self.manager, len(self._keeps) + len(self._writes)
        return m.Usage(manager.pages_in_use, manager.slots_in_use, manager.num_leases, unsaved=unsaved)

    def take_events(self) -> list[CacheEvent]:
        events = self.manager.take_events()
        if self._tier:
            events += self._tier[0].events
            self._tier[0].events.clear()
        return events

    def handle(self, message: m.ToEngine, now: float) -> None:
        match message:
            case m.Order():
                self._fetch(message, now)
            case m.Keep(ticket, source, numerics):
                self._keeps[ticket] = _Keep(source, numerics)
            case m.UseForms(two):
                self.info.two_forms = two
            case m.LeaseStatus(ticket, live) if ticket in self._keeps:
                self._end_keep(ticket, commit=live)
            case m.Cancel(ticket) if ticket in self._keeps:
                self._end_keep(ticket, commit=False)
            case m.Cancel(ticket):
                self._crowded.pop(ticket, None)
            case m.Acknowledge():
                self._exports.acknowledge(message)
            case m.Renew(leases):
                self._exports.renew(leases, now)
            case m.PeerGone(addresses):
                self._sources.difference_update(addresses)
                self.actions.append(message)

    def tick(self, now: float) -> None:
        self._exports.expire(now)

    def retire(self) -> None:
        """Does nothing, since a store already writes to its disk all that it can."""

    def reset(self) -> None:
        self.handle(m.PeerGone(sorted(self._sources)), 0)
        for ticket in list(self._keeps):
            self._end_keep(ticket, commit=False)
        for lease in list(self._exports.finished):
            self._exports.free(lease)
        for job in self._reads.values():
            job.order = None
        self._crowded.clear()
        self._reported = None
        self.outbox.clear()

    # Reads.

    def _fetch(self, order: m.Order, now: float) -> None:
        """Answers an order with a lease of the longest stored prefix that leaves a token to compute.

        If the disk has a longer prefix than the pool, that is read first, and `read_ended` calls this again.
        """
        output = next(iter(order.outputs.values())) if len(order.outputs) == 1 else []
        tokens, salt, manager = (order.prompt + output)[:-1], order.params.cache_salt, self.manager
        tokens = tokens[: self.info.shareable(len(order.prompt))][: manager.num_pages * manager.page_size]
        hit = manager.match(tokens, salt=salt, need_logits=False)
        length, blocks = self._tier[0].find(tokens, salt) if self._tier else (0, [])
        if length > hit:
            if self._load(order, tokens[:length], blocks):
                return
            if self._reads or self._writes or self._pulls or self.manager.num_leases:
                self._crowded[order.ticket] = order
                return
        handle, samples = None, list(order.outputs)
        if hit:
            with manager.acquire(tokens[:hit], salt=salt, need_logits=False) as allocation:
                handle = self._exports.lease(allocation, now)
        self._touch(blocks)
        self.outbox.append(m.Exported(order.ticket, samples, handle, True, m.age_of(order.age, min(samples))))

    def _load(self, order: m.Order, tokens: list[int], blocks: list[StoredBlock]) -> bool:
        """Starts reading a prefix from the disk for `order`. Returns False if the pool has no room."""
        assert self._tier
        size, slots = self.info.page_size, int(bool(self.info.num_slots))
        pages = tuple(range(-(-len(tokens) // size)))
        salt, slot = order.params.cache_salt, 0 if slots else None
        try:
            allocation = self.manager.receive(
                RemoteHandle(0, 0, tuple(tokens), salt, pages, slot, size, len(pages), slots)
            )
        except OutOfPages:
            return False
        missing = [
            number for number, block in enumerate(blocks) if block.after or number in allocation.page_map
        ]
        self._reads[job := next(self._ids)] = read = _DiskJob(
            allocation, _moves(allocation, blocks, missing), order, blocks
        )
        self._tier[0].hold(blocks)
        self._tier[1].read(job, read.moves)
        return True

    def read_ended(self, job: int, bad: list[StoredBlock], now: float) -> None:
        """Ends a read, and goes on with its order. The order gets only the prefix before any `bad` block."""
        assert self._tier
        read = self._reads.pop(job)
        assert read.allocation
        self._tier[0].release(read.blocks)
        for block in bad:
            self._tier[0].drop(block)
        if bad:
            self._errors += 1
            read.allocation.release()
        else:
            read.allocation.commit()
            read.allocation.publish()
        if read.order:
            self._fetch(read.order, now)
        read.allocation.release()

    # Writes.

    def advance(self, now: float, *, launch: bool) -> None:
        for ticket in list(self._crowded):
            self._fetch(self._crowded.pop(ticket), now)
        for ticket, keep in list(self._keeps.items()):
            if keep.allocation is None and not self._crowded:
                self._start_keep(ticket, keep)
        if self._tier:
            catalog, size = self._tier[0], self._tier[1].cell_bytes
            usage = m.DiskUsage(
                len(catalog), catalog.cells_in_use * size, catalog.capacity * size, self._errors
            )
            if usage != self._reported:
                self.outbox.append(usage)
                self._reported = usage

    def _start_keep(self, ticket: int, keep: _Keep) -> None:
        """Starts pulling an offered prefix, or declines one that is already stored or too long.

        The pull waits while over half of the pool is in use, as behind a slow disk, since reads need room
        too.
        """
        handle, manager = keep.source.handle, self.manager
        if self._tier:
            length, blocks = self._tier[0].find(handle.tokens, handle.salt)
        else:
            length, blocks = manager.match(handle.tokens, salt=handle.salt, need_logits=False), []
        too_long = len(handle.pages) > manager.num_pages
        if too_long and len(handle.tokens) > 2 * self._longest_refused:
            self._longest_refused = len(handle.tokens)
            log.warning("a prefix of %d tokens is not kept: store_memory holds fewer", len(handle.tokens))
        if too_long or length == len(handle.tokens):
            self._touch(blocks)
            self._fail_keep(ticket, "")
            return
        if 2 * manager.pages_in_use > manager.num_pages or 2 * manager.slots_in_use > manager.num_state_slots:
            return
        try:
            keep.allocation = manager.receive(handle)
        except OutOfPages:
            return
        except InvalidHandle as error:
            self._fail_keep(ticket, str(error))
            return
        keep.pulling, pull, pool = True, next(self._ids), keep.source.pool
        self._pulls[pull] = ticket, keep
        self._sources.update(pool.addresses)
        pages, slots = list(keep.allocation.page_map.items()), list(keep.allocation.slot_map.items())
        if pages or slots:
            self.actions.append(StartPull(pull, pool, handle.lease, pages, slots))
        else:  # the pool already has the whole prefix, and only the disk lacks it
            self.pull_ended(pull, None, 0)

    def pull_ended(self, pull: int, error: str | None, now: float, transport: str = "") -> None:
        ticket, keep = self._pulls.pop(pull)
        assert keep.allocation
        keep.pulling = False
        if self._keeps.get(ticket) is not keep:
            keep.allocation.release()
        elif error is not None:
            self._fail_keep(ticket, error)
        else:
            pages, slots = len(keep.allocation.page_map), len(keep.allocation.slot_map)
            self.outbox.append(m.Pulled(ticket, pages, self.info.pool.nbytes(pages, slots), 0, transport))

    def _fail_keep(self, ticket: int, reason: str) -> None:
        """Tells the router that an offer is not kept. An empty `reason` means unwanted, not failed."""
        self.outbox.append(m.PullFailed(ticket, reason))
        self._end_keep(ticket, commit=False)

    def _end_keep(self, ticket: int, *, commit: bool) -> None:
        keep = self._keeps.pop(ticket)
        if keep.allocation is None or keep.pulling:
            return
        if commit:
            keep.allocation.commit()
            keep.allocation.publish()
            if keep.numerics not in self.info.filled_by:
                self.info.filled_by.append(keep.numerics)
                if self._tier:
                    self._tier[1].record_numerics(keep.numerics)
        if commit and self._tier:
            blocks, new = self._tier[0].add(keep.allocation.tokens, keep.source.handle.salt)
            self._write(keep.allocation, _moves(keep.allocation, blocks, new), blocks)
        else:
            keep.allocation.release()

    def _touch(self, blocks: list[StoredBlock]) -> None:
        """Marks blocks as recently used, in the catalog and the index, which puts off their eviction."""
        if len(self._writes) < _MAX_PENDING_WRITES:
            self._write(None, [], blocks)

    def _write(self, allocation: PageAllocation | None, moves: list[Move], used: list[StoredBlock]) -> None:
        if self._tier and (allocation or used or self._tier[0].dropped):
            catalog, disk = self._tier
            catalog.use(used)
            self._writes[job := next(self._ids)] = _DiskJob(allocation, moves)
            dropped, catalog.dropped = catalog.dropped, []
            disk.write(job, moves, used, dropped)

    def write_ended(self, job: int, written: int, *, full: bool) -> None:
        """Ends a write job, of whose moves the first `written` succeeded.

        If the disk is `full`, the catalog's capacity shrinks to the cells that the file already has.
        """
        assert self._tier
        write, catalog = self._writes.pop(job), self._tier[0]
        for number, move in enumerate(write.moves):
            catalog.written(move.block, well=number < written)
        self._errors += written < len(write.moves)
        if full:
            catalog.capacity = min(catalog.capacity, max(write.moves[written].block.cells))
        if write.allocation:
            write.allocation.release()

    def check(self) -> None:
        """Asserts the invariants, which hold between any two calls of the other methods."""
        assert self.manager.num_leases == len(self._exports.finished), "nobody will free a lease"
        assert all(keep.pulling for _, keep in self._pulls.values())
        assert not self.manager.take_copies(), "a store has no step in which to copy"


def _moves(allocation: PageAllocation, blocks: list[StoredBlock], numbers: list[int]) -> list[Move]:
    """Returns the moves of the `blocks` with indices `numbers`.

    Block n of a prefix is page n of `allocation`. A state is its slot, and also page n if the state has a
    tail.
    """
    return [
        Move(
            block,
            allocation.pages[n] if block.tail or not block.after else None,
            allocation.slot if block.after else None,
        )
        for n, block in zip(numbers, map(blocks.__getitem__, numbers), strict=True)
    ]
