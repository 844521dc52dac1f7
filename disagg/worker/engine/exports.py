"""The source's side of a hand-off: it leases a prefix, and frees it on acknowledgement or expiry."""

import math

from cache_manager import KVCacheManager, PageAllocation, RemoteHandle
from disagg.protocol.messages import (
    YOUNGEST,
    Acknowledge,
    Age,
    Exported,
    FromWorker,
    LeaseStatus,
    Revoked,
    handle_increment,
)
from disagg.worker.engine.actions import Action, Grant, Revoke
from disagg.worker.engine.sequence import Sequence

LEASE_SECONDS = 10.0


class Exports:
    def __init__(self, manager: KVCacheManager, outbox: list[FromWorker], actions: list[Action]) -> None:
        self._manager = manager
        self._outbox = outbox
        self._actions = actions
        self.finished: dict[int, Age] = {}  # the age of each final lease, which no sequence extends any more

    def export(self, seq: Sequence, allocation: PageAllocation, now: float, *, final: bool) -> None:
        """Leases what an allocation has computed, and tells the router.

        Until `final`, the lease covers whole pages only.
        """
        deadline = now + LEASE_SECONDS if final else math.inf
        handle = allocation.export(deadline=deadline, partial=not final, extending=seq.outbound)
        new = handle_increment(handle, seq.outbound)
        self._grant(new)
        self._outbox.append(Exported(seq.ticket, list(seq.samples), new, final, seq.age))
        seq.outbound = None if final else handle
        if final:
            self.finished[handle.lease] = seq.age

    def export_all(self, seq: Sequence, now: float) -> None:
        """Makes the final export of a sequence that has no step in flight.

        It leases what the sequence has computed or, if the sequence has no memory, its hit in the prefix
        cache. With neither, or while the prompt is being scored, the export has no lease.
        """
        salt = seq.params.cache_salt
        if hasattr(seq, "allocation"):
            if (computed := seq.allocation.num_computed) and not seq.scoring:
                seq.allocation.pop_n(len(seq.allocation.tokens) - computed)
                return self.export(seq, seq.allocation, now, final=True)
        elif not seq.scoring and (hit := self._manager.match(seq.tokens, salt=salt, shareable=seq.shareable)):
            with self._manager.acquire(seq.tokens[:hit], salt=salt, need_logits=False) as allocation:
                return self.export(seq, allocation, now, final=True)
        return self._outbox.append(Exported(seq.ticket, list(seq.samples), None, True, seq.age))

    def lease(self, allocation: PageAllocation, now: float) -> RemoteHandle:
        """Leases a cached prefix that belongs to no sequence. The lease gets the youngest age of all."""
        handle = allocation.export(deadline=now + LEASE_SECONDS)
        self._grant(handle)
        self.finished[handle.lease] = YOUNGEST
        return handle

    def _grant(self, new: RemoteHandle) -> None:
        self._actions.append(Grant(new.lease, list(new.pages), [] if new.slot is None else [new.slot]))

    def free(self, lease: int) -> bool:
        """Ends a lease, and returns whether it was live."""
        self.finished.pop(lease, None)
        self._actions.append(Revoke(lease))
        return self._manager.acknowledge(lease)

    def acknowledge(self, message: Acknowledge) -> None:
        """Frees a final lease and, if the message has a ticket, replies whether the lease was live.

        A lease that is still growing is left alone: its sequence frees it.
        """
        live = message.lease in self.finished and self.free(message.lease)
        if message.ticket is not None:
            self._outbox.append(LeaseStatus(message.ticket, live))

    def revoke(self, lease: int) -> None:
        """Ends a lease and tells the router, since a receiver may be waiting for it."""
        self.free(lease)
        self._outbox.append(Revoked(lease))

    def renew(self, leases: list[int], now: float) -> None:
        for lease in self.finished.keys() & leases:
            self._manager.renew(lease, now + LEASE_SECONDS)

    def expire(self, now: float) -> None:
        for lease in self._manager.expire(now):
            self.revoke(lease)
