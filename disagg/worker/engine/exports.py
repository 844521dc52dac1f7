"""Exports a worker's sequences: it leases what they have computed, and tells the router."""

import math

from cache_manager import PageAllocation
from disagg.peer.leases import LEASE_SECONDS, Leases
from disagg.protocol.messages import Exported, handle_increment
from disagg.worker.engine.sequence import Sequence


class Exports(Leases):
    """A worker's leases, which include those of its sequences."""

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
            seq.sync()
            if (computed := seq.allocation.num_computed) and not seq.scoring:
                seq.allocation.pop_n(len(seq.allocation.tokens) - computed)
                return self.export(seq, seq.allocation, now, final=True)
        elif not seq.scoring and (hit := self._manager.match(seq.tokens, salt=salt, shareable=seq.shareable)):
            with self._manager.acquire(seq.tokens[:hit], salt=salt, need_logits=False) as allocation:
                return self.export(seq, allocation, now, final=True)
        return self._outbox.append(Exported(seq.ticket, list(seq.samples), None, True, seq.age))
