"""Decides which sequences hold memory: admission, preemption, and the one place that frees their pages.

Older requests have priority for memory, and age is the same on every worker. Sequences are admitted in order,
and one that must grow preempts younger ones. A worker that can do nothing else evicts whatever is younger
than its oldest blocked sequence, final leases too. So the oldest request anywhere always advances.

A sequence with an adapter needs that adapter's slot as well as memory, and holds both for the same time.
"""

import bisect
import operator
import sys
from collections.abc import Callable, Iterator

from cache_manager import InvalidHandle, KVCacheManager, OutOfPages
from disagg.peer.phases import TRANSITIONS, Event, Phase
from disagg.peer.pulls import Inbound
from disagg.protocol.messages import Age, FromPeer, OrderFailed, PullFailed, Started
from disagg.protocol.peers import WorkerInfo
from disagg.worker.engine.adapter_slots import AdapterSlots
from disagg.worker.engine.exports import Exports
from disagg.worker.engine.offers import Offers
from disagg.worker.engine.sequence import Sequence

_AGE = operator.attrgetter("age")


class Scheduler:
    def __init__(
        self,
        manager: KVCacheManager,
        exports: Exports,
        offers: Offers,
        outbox: list[FromPeer],
        info: WorkerInfo,
    ) -> None:
        self._manager = manager
        self._exports, self._offers = exports, offers
        self._outbox = outbox
        self._max_num_seqs, self._chunk, self._slides = info.max_num_seqs, info.chunk, bool(info.windows)
        self._page_size = info.page_size
        self.waiting: list[Sequence] = []  # the sequences without memory, oldest first
        self.running: list[Sequence] = []  # the sequences with memory, oldest first
        # The oldest sequence that was refused memory since the last plan began.
        self.blocked: Sequence | None = None
        self.freed: list[int] = []  # ids of sequences whose memory was freed; the engine empties this
        self.preemptions = 0
        self.slots = AdapterSlots(info.adapter_slots)
        self.wants_a_slot = False  # a slot's holders are to be preempted once their steps have ended

    def add(self, seq: Sequence) -> None:
        bisect.insort(self._queue_of(seq), seq, key=_AGE)

    def _admissible(self) -> Iterator[Sequence]:
        """Yields the waiting sequences, oldest first, except those that wait for an adapter's slot."""
        waiting = list(self.waiting)
        return self.slots.admissible(waiting) if waiting and self.slots.holders else iter(waiting)

    def find(self, ticket: int) -> list[Sequence]:
        return [seq for seq in (*self.running, *self.waiting) if seq.ticket == ticket]

    def admit(self, *phases: Phase, max_uncached: int | None = None) -> Sequence | None:
        """Gives memory to the oldest waiting sequence in one of these phases, and returns that sequence.

        Returns None if there is none, if it does not fit, or if an older sequence is blocked. With
        `max_uncached`, only a sequence with at most that many tokens to compute is admitted.
        """
        for seq in self._admissible():
            elders = bisect.bisect(self.running, seq.age, key=_AGE)
            if elders >= self._max_num_seqs or (self.blocked and self.blocked.age < seq.age):
                break
            if seq.phase in phases and (max_uncached is None or self._uncached(seq) <= max_uncached):
                try:
                    self._acquire(seq)
                except OutOfPages:
                    if self._offers.revoke_overdue():
                        return self.admit(*phases, max_uncached=max_uncached)
                    self._block(seq)
                    break
                except InvalidHandle as error:
                    self.fail_pull(seq, str(error))
                else:
                    return seq
        return None

    def admit_elders(self) -> None:
        """Admits waiting sequences that are older than a running one, before that one can take freed memory.

        If such a sequence finds no memory, it preempts the samples of later rounds, so that one request
        cannot hold the whole pool.
        """
        while (
            self.running and (eldest := next(self._admissible(), None)) and eldest.age < self.running[-1].age
        ):
            if self.admit(Phase.WAITING, Phase.WAITING_TO_PULL):
                continue
            end_of_round = eldest.age[0], eldest.age[1], sys.maxsize
            if self.blocked is not eldest or self._offers.leases or not self._preempt_after(end_of_round):
                break
            self.blocked = None

    def free_a_slot(self) -> None:
        """Preempts the holders of an adapter's slot, if the oldest sequence that lacks one must not wait.

        That sequence waits for older holders, and for holders of its own round that will end by themselves. A
        holder may never end if memory is short or if its source is still computing, because the memory or the
        source may in turn be waiting for that sequence.
        """
        self.wants_a_slot = False
        if not (waiter := self.slots.first_without(self.waiting)):
            return

        def gives_way(holder: Sequence) -> bool:
            may_be_stuck = self.blocked is not None or bool(
                holder.inbound and not holder.inbound.source.final
            )
            outranked = holder.age[:2] > waiter.age[:2] or (holder.age > waiter.age and may_be_stuck)
            return outranked and Event.PREEMPT in TRANSITIONS[holder.phase]

        candidates = [list(each) for each in self.slots.holders.values() if all(map(gives_way, each))]
        victims = min(candidates, key=len, default=[])
        self.wants_a_slot = any(victim.steps_in_flight for victim in victims)
        for victim in () if self.wants_a_slot else victims:
            self._preempt(victim)

    def start(self, seq: Sequence) -> None:
        """Tells the router how much of a sequence is cached, as it starts to run."""
        seq.computed = seq.scheduled = seq.allocation.num_computed
        remaining = len(seq.tokens) - seq.scheduled
        self._outbox.append(Started(seq.ticket, seq.first_sample, seq.scheduled, remaining))

    def grow(self, seq: Sequence) -> bool:
        """Makes room for a sequence's known tokens, preempting younger sequences. Returns whether it could.

        A window gets room for only the next chunk.
        """
        allocation = seq.allocation

        def extend() -> None:
            if missing := seq.tokens[len(allocation.tokens) :]:
                allocation.extend(missing)
            if self._slides:
                allocation.slide_windows(min(len(seq.tokens), seq.scheduled + self._chunk))

        seq.sync()
        return self._insist(seq, extend)

    def grow_stream(self, seq: Sequence) -> bool:
        """Makes room for a stream's next row, preempting younger sequences. Returns whether it could."""
        return self._insist(seq, lambda: self._reserve(seq, seq.scheduled + 1))

    def grow_if_free(self, seq: Sequence, end: int) -> bool:
        """Makes room for a stream up to position `end`, without preempting. Returns whether it could."""
        try:
            self._reserve(seq, end)
        except OutOfPages:
            return False
        return True

    def _reserve(self, seq: Sequence, end: int) -> None:
        """Gives a stream room up to the end of the page of position `end`, so it seldom needs to ask."""
        seq.sync()
        room = min(end + -end % self._page_size, seq.limit)
        seq.allocation.reserve(room - len(seq.allocation.tokens))
        seq.room = room

    def _insist(self, seq: Sequence, take_memory: Callable[[], None]) -> bool:
        """Calls `take_memory` until it succeeds, and preempts younger sequences. Returns whether it did.

        A sequence with a step in flight preempts nothing, since it may need less afterwards.
        """
        while True:
            try:
                take_memory()
            except OutOfPages:
                if seq.steps_in_flight or not self.evict_for(seq, leases=False):
                    self._block(seq)
                    return False
            else:
                return True

    def evict_for(self, seq: Sequence, *, leases: bool) -> bool:
        """Preempts the youngest sequence that is younger than `seq`. Returns whether memory was taken back.

        Failing that, and with `leases`, it revokes the youngest final lease that is younger than `seq`. While
        prefixes are on offer to a store, it only revokes overdue offers: their memory comes back soon.
        """
        if self._offers.leases:
            return self._offers.revoke_overdue()
        if self._preempt_after(seq.age):
            return True
        younger = [(age, lease) for lease, age in self._exports.finished.items() if age > seq.age]
        if not leases or not younger:
            return False
        self._exports.revoke(max(younger)[1])
        self.preemptions += 1
        return True

    def _preempt_after(self, age: Age) -> bool:
        """Preempts the youngest sequence that is younger than `age` and has no step in flight.

        Returns whether there was one whose phase allows that.
        """
        for victim in reversed(self.running):
            if victim.age > age and Event.PREEMPT in TRANSITIONS[victim.phase] and not victim.steps_in_flight:
                self._preempt(victim)
                return True
        return False

    def _preempt(self, victim: Sequence) -> None:
        self._move(victim, Event.PREEMPT)
        self._free(victim)
        self.preemptions += 1

    def fail_pull(self, seq: Sequence, reason: str) -> None:
        self._outbox.append(PullFailed(seq.ticket, reason))
        self.end(seq)

    def refuse(self, seq: Sequence, reason: str, *, invalid: bool = True) -> None:
        """Ends a sequence, and has the router fail its request. With `invalid`, the client is at fault."""
        self._outbox.append(OrderFailed(seq.ticket, reason, invalid))
        self.end(seq)

    def end(self, seq: Sequence) -> None:
        self._queue_of(seq).remove(seq)
        seq.samples.clear()
        if seq.constraint:
            seq.constraint.close()
        seq.on(Event.END)
        self.release_if_at_rest(seq)

    def release_if_at_rest(self, seq: Sequence) -> None:
        """Frees an ended sequence's memory, unless a step or a transfer may still write it."""
        if seq.phase is Phase.ENDING and not seq.steps_in_flight:
            seq.on(Event.RELEASE)
            self._free(seq)

    def _queue_of(self, seq: Sequence) -> list[Sequence]:
        return self.waiting if seq.phase in (Phase.WAITING, Phase.WAITING_TO_PULL) else self.running

    def _move(self, seq: Sequence, event: Event) -> None:
        self._queue_of(seq).remove(seq)
        seq.on(event)
        self.add(seq)

    def _block(self, seq: Sequence) -> None:
        self.blocked = min(seq, self.blocked or seq, key=_AGE)

    def _uncached(self, seq: Sequence) -> int:
        salt = seq.params.cache_salt
        cached = 0 if seq.scoring else self._manager.match(seq.tokens, salt=salt, shareable=seq.shareable)
        return len(seq.tokens) - cached

    def _acquire(self, seq: Sequence) -> None:
        if seq.inbound:
            seq.allocation = self._manager.receive(
                seq.inbound.source.handle, seq.tokens, shareable=seq.shareable
            )
        else:
            salt = seq.params.cache_salt
            seq.allocation = self._manager.acquire(
                seq.tokens, salt=salt, reuse=not seq.scoring, shareable=seq.shareable
            )
            self.start(seq)
        if seq.marks and not seq.has_output:
            seq.allocation.snapshot_at(seq.marks[:-1])
            seq.allocation.snapshot_within(seq.marks[-1])
        self.slots.hold(seq)
        self._move(seq, Event.ADMIT)

    def _free(self, seq: Sequence) -> None:
        """Releases a sequence's memory.

        What it computed stays in the prefix cache, but what it pulled without confirmation does not.
        """
        allocation = seq.allocation
        if seq.outbound:
            self._exports.revoke(seq.outbound.lease)
        if seq.inbound:
            seq.inbound = Inbound(seq.inbound.source)
        else:
            seq.sync()
            allocation.pop_n(len(allocation.tokens) - allocation.num_computed)
            # A peer may pull a snapshot at once, so a state that a step is still copying does not become one.
            allocation.publish(snapshot=allocation.settled)
            # Offer the prefix to a store, with two exceptions. A hybrid's prompt that is handed off was
            # offered at its snapshot. And for a migrating sequence, the store's pull would lengthen the
            # pause.
            if allocation.slot is None if seq.hands_off else not seq.exported:
                self._offers.add(allocation.tokens, allocation.num_computed, seq.params.cache_salt)
        allocation.release()
        del seq.allocation
        self.slots.release(seq)
        if seq.images:
            seq.images.release()
        seq.outbound = None
        seq.computed = seq.scheduled = 0
        seq.resident = seq.streaming = False
        self.freed.append(seq.id)
