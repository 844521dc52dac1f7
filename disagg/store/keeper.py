"""A store's decisions: it leases the prefixes that the router fetches, and saves those that workers offer.

Both are ordinary hand-offs. The disk is treated as one more peer: a prefix is read from it with the cache
manager's `receive`, and a new prefix stays allocated until the disk has written it.
"""

import itertools
import logging
import operator
from dataclasses import dataclass, field
from typing import Protocol

from cache_manager import (
    CacheEvent,
    Groups,
    InvalidHandle,
    KVCacheManager,
    OutOfPages,
    PageAllocation,
    RemoteHandle,
)
from cache_manager.groups import FIRST_WINDOW, PAGES, SLOTS
from disagg.peer.actions import Action
from disagg.peer.leases import Leases
from disagg.peer.phases import Event, Phase
from disagg.peer.pulls import Pulls, Receiver
from disagg.protocol import messages as m
from disagg.protocol.peers import Numerics, StoreInfo
from disagg.protocol.wire import Value
from disagg.store.catalog import Catalog, StoredBlock

_MAX_PENDING_WRITES = 1024  # `_touch` queues no more than this, in case the disk hangs

log = logging.getLogger(__name__)


class Move(Value):
    """A block on the disk, and the blocks of the pool that it is read into or written from."""

    block: StoredBlock
    places: list[tuple[int, int]]  # as (group, block), in the order of the stored bytes


class Disk(Protocol):
    """The keeper's interface to the disk. No call waits for its work to end."""

    cell_bytes: int

    def read(self, job: int, moves: list[Move]) -> None:
        """Starts reading blocks into the pool, and reports the end to `Keeper.read_ended`."""

    def write(self, job: int, moves: list[Move], used: list[StoredBlock], dropped: list[bytes]) -> None:
        """Starts writing `moves` and updating the index. Jobs are reported to `Keeper.write_ended`, in order.

        `used` has a prefix's blocks in order from its start, and `dropped` the keys to delete from the index.
        """

    def record_numerics(self, numerics: Numerics) -> None:
        """Notes that blocks from a worker with these numerics are about to be written."""


class _Save(Receiver):
    """A prefix that a worker has offered, and that the store has yet to pull and commit."""

    def __init__(self, number: int, message: m.Save) -> None:
        super().__init__(number, message.ticket, message.source)
        self.handle, self.numerics = message.source.handle, message.numerics

    def overlaps(self, other: "_Save") -> bool:
        """Returns whether one worker offers both prefixes, and one has all the whole pages of the other."""
        ours, theirs = self.handle, other.handle
        last = min(len(ours.tokens), len(theirs.tokens)) // ours.page_size - 1
        return ours.incarnation == theirs.incarnation and ours.pages[last] == theirs.pages[last]


@dataclass
class _DiskJob:
    allocation: PageAllocation | None
    moves: list[Move]
    fetch: m.Fetch | None = None  # the fetch that waits for this read
    # All blocks of the prefix, not only those to move.
    blocks: list[StoredBlock] = field(default_factory=list)


class Keeper:
    """A store's counterpart of a worker's engine. `tier` is the disk and its catalog, if it has a folder."""

    def __init__(self, info: StoreInfo, manager: KVCacheManager, tier: tuple[Catalog, Disk] | None) -> None:
        self.info, self.manager = info, manager
        self.outbox: list[m.FromPeer] = []
        self.actions: list[Action] = []
        self._leases = Leases(manager, self.outbox, self.actions)
        self._pulls = Pulls[_Save](info, self.outbox, self.actions)
        self._tier = tier
        self._saves: dict[int, _Save] = {}  # by ticket
        # The fetches that wait for room in the pool to read into, by ticket.
        self._crowded: dict[int, m.Fetch] = {}
        self._reads: dict[int, _DiskJob] = {}
        self._writes: dict[int, _DiskJob] = {}
        self._ids = itertools.count()
        self._errors = 0
        self._longest_refused = 0
        self._reported: m.DiskUsage | None = None

    def usage(self) -> m.Usage:
        (pages, slots, *windows), unsaved = self.manager.blocks_in_use, len(self._saves) + len(self._writes)
        return m.Usage(
            pages, slots, self.manager.num_leases, unsaved=unsaved, window_pages_in_use=sum(windows)
        )

    def take_events(self) -> list[CacheEvent]:
        events = self.manager.take_events()
        if self._tier:
            events += self._tier[0].events
            self._tier[0].events.clear()
        return events

    def handle(self, message: m.ToKeeper, now: float) -> None:
        match message:
            case m.Fetch():
                self._fetch(message, now)
            case m.Save(ticket):
                self._saves[ticket] = _Save(next(self._ids), message)
            case m.LeaseStatus(ticket, live=True) if ticket in self._saves:
                self._commit(self._saves.pop(ticket))
            case m.LeaseStatus(ticket) if ticket in self._saves:
                self._give_up(self._saves[ticket], "")
            case m.Cancel(ticket) if ticket in self._saves:
                self._end(self._saves[ticket])
            case m.Cancel(ticket):
                self._crowded.pop(ticket, None)
            case m.Acknowledge():
                self._leases.acknowledge(message)
            case m.Renew(leases):
                self._leases.renew(leases, now)
            case m.PeerGone(addresses):
                self._pulls.forget(addresses)

    def advance(self, now: float) -> None:
        """Starts the reads and pulls for which there is now room, and reports the disk's usage."""
        for ticket in list(self._crowded):
            self._fetch(self._crowded.pop(ticket), now)
        for save in list(self._saves.values()):
            if save.phase is Phase.WAITING_TO_PULL and not self._crowded:
                self._admit(save)
            if save.phase is Phase.RECEIVING:
                self._pulls.advance(save, now)
        if self._tier:
            catalog, size = self._tier[0], self._tier[1].cell_bytes
            usage = m.DiskUsage(
                len(catalog), catalog.cells_in_use * size, catalog.capacity * size, self._errors
            )
            if usage != self._reported:
                self.outbox.append(usage)
                self._reported = usage

    def tick(self, now: float) -> None:
        self._leases.expire(now)
        for save in [save for save in self._saves.values() if save.overdue(now)]:
            self._give_up(save, "the transfer timed out")

    def retire(self) -> None:
        """Does nothing, since a store already writes to its disk all that it can."""

    def reset(self) -> None:
        self._pulls.forget()
        for save in list(self._saves.values()):
            self._end(save)
        self._leases.free_all()
        for job in self._reads.values():
            job.fetch = None
        self._crowded.clear()
        self._reported = None
        self.outbox.clear()

    # Reads.

    def _fetch(self, fetch: m.Fetch, now: float) -> None:
        """Answers a fetch with a lease of the longest stored prefix of its tokens.

        If the disk has a longer prefix than the pool, that is read first, and `read_ended` calls this again.
        """
        salt, manager = fetch.salt, self.manager
        tokens = fetch.tokens[: manager.num_pages * manager.page_size]
        hit = manager.match(tokens, salt=salt, need_logits=False)
        length, blocks = self._tier[0].find(tokens, salt) if self._tier else (0, [])
        if length > hit:
            if self._load(fetch, tokens[:length], blocks):
                return
            if self._reads or self._writes or self._pulls.open or self.manager.num_leases:
                self._crowded[fetch.ticket] = fetch
                return
        handle = self._leases.lease_cached(tokens[:hit], salt, now) if hit else None
        self._touch(blocks)
        self.outbox.append(m.Exported(fetch.ticket, fetch.samples, handle, True, fetch.age))

    def _load(self, fetch: m.Fetch, tokens: list[int], blocks: list[StoredBlock]) -> bool:
        """Starts reading a prefix from the disk for `fetch`. Returns False if the pool has no room."""
        assert self._tier
        try:
            allocation = self.manager.receive(_disk_handle(self.manager.groups, tokens, fetch.salt))
        except OutOfPages:
            return False
        empty = {
            (group, block) for group, pulled in enumerate(allocation.block_maps) for block in pulled.values()
        }
        moves = [move for move in _moves(allocation, blocks) if move.places[0] in empty]
        self._reads[job := next(self._ids)] = _DiskJob(allocation, moves, fetch, blocks)
        self._tier[0].hold(blocks)
        self._tier[1].read(job, moves)
        return True

    def read_ended(self, job: int, bad: list[StoredBlock], now: float) -> None:
        """Ends a read, and goes on with its fetch. The fetch gets only a prefix that needs no `bad` block."""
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
        if read.fetch:
            self._fetch(read.fetch, now)
        read.allocation.release()

    # Saves.

    def _admit(self, save: _Save) -> None:
        """Gives memory to an offered prefix, or declines one that is already stored or too long.

        The prefix waits while over half of the pool is in use, as behind a slow disk, since reads need room
        too. It also waits while a prefix that overlaps it is being pulled, so that their pages move once.
        """
        if any(
            each.phase is not Phase.WAITING_TO_PULL and save.overlaps(each) for each in self._saves.values()
        ):
            return
        handle, manager = save.handle, self.manager
        if self._tier:
            length, blocks = self._tier[0].find(handle.tokens, handle.salt)
        else:
            length, blocks = manager.match(handle.tokens, salt=handle.salt, need_logits=False), []
        too_long = any(map(operator.gt, manager.groups.blocks_for(len(handle.tokens)), manager.counts))
        if too_long and len(handle.tokens) > 2 * self._longest_refused:
            self._longest_refused = len(handle.tokens)
            log.warning("a prefix of %d tokens is not kept: store_memory holds fewer", len(handle.tokens))
        if too_long or length == len(handle.tokens):
            self._touch(blocks)
            self._give_up(save, "")
            return
        if any(2 * used > count for used, count in zip(manager.blocks_in_use, manager.counts, strict=True)):
            return
        try:
            save.allocation = manager.receive(handle)
        except OutOfPages:
            return
        except InvalidHandle as error:
            self._give_up(save, str(error))
        else:
            save.on(Event.ADMIT)

    def pull_ended(self, pull: int, error: str | None, now: float, transport: str = "") -> None:
        save = self._pulls.ended(pull, transport, now)
        if save.phase is Phase.RECEIVING and error is not None:
            self._give_up(save, error)
        self._release_if_at_rest(save)

    def _give_up(self, save: _Save, reason: str) -> None:
        """Tells the router that an offer is not saved. An empty `reason` means that nothing has failed."""
        self.outbox.append(m.PullFailed(save.ticket, reason))
        self._end(save)

    def _end(self, save: _Save) -> None:
        del self._saves[save.ticket]
        save.on(Event.END)
        self._release_if_at_rest(save)

    @staticmethod
    def _release_if_at_rest(save: _Save) -> None:
        if save.phase is Phase.ENDING:
            save.on(Event.RELEASE)
            save.allocation.release()

    def _commit(self, save: _Save) -> None:
        """Caches a confirmed prefix, and has the disk write the blocks that it lacks."""
        save.confirm()
        save.allocation.publish()
        if save.numerics not in self.info.filled_by:
            self.info.filled_by.append(save.numerics)
            if self._tier:
                self._tier[1].record_numerics(save.numerics)
        if not self._tier:
            save.allocation.release()
            return
        blocks, new = self._tier[0].add(save.handle.tokens, save.handle.salt)
        moves = _moves(save.allocation, blocks)
        self._write(save.allocation, [moves[number] for number in new], blocks)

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
        assert self.manager.num_leases == len(self._leases.finished), "nobody will free a lease"
        assert all(save.phase in (Phase.PULLING, Phase.ABANDONED) for save, _ in self._pulls.open.values())
        assert not self.manager.take_copies(), "a store has no step in which to copy"


def _disk_handle(groups: Groups, tokens: list[int], salt: str) -> RemoteHandle:
    """Returns a handle for a prefix on the disk, as if from a pool that holds just that prefix."""
    pages, slots, *window_pages = groups.blocks_for(len(tokens))
    numbers, *of_windows = (tuple(range(count)) for count in (pages, *window_pages))
    pool = groups.page_size, pages, slots, tuple(zip(groups.windows, window_pages, strict=True))
    return RemoteHandle(0, 0, tuple(tokens), salt, numbers, 0 if slots else None, *pool, tuple(of_windows))


def _moves(allocation: PageAllocation, blocks: list[StoredBlock]) -> list[Move]:
    """Returns a move for each of `blocks`: the allocation's first blocks, in the catalog's order."""
    places = [[(PAGES, page)] for page in allocation.pages]
    if allocation.slot is not None:
        # A state is stored together with the partial page that it covers.
        tail = places.pop() if any(block.tail for block in blocks) else []
        places.append([*tail, (SLOTS, allocation.slot)])
    for group, pages in enumerate(allocation.windows_between(0, len(allocation.tokens)), FIRST_WINDOW):
        places += [[(group, page)] for page in pages]
    return list(map(Move, blocks, places))
