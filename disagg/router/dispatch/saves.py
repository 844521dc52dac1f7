"""The router's part in writing to stores: it gives each offered prefix to one, and relays its reply."""

import hashlib
import logging
from typing import NamedTuple

from disagg.protocol import messages as m
from disagg.router.dispatch.jobs import Jobs
from disagg.router.dispatch.state import WorkerState
from disagg.router.dispatch.statistics import Counters

log = logging.getLogger(__name__)


class _Save(NamedTuple):
    holder: WorkerState
    lease: int
    store: WorkerState


class Saves:
    def __init__(
        self, workers: list[WorkerState], stores: list[WorkerState], jobs: Jobs, counters: Counters
    ) -> None:
        self._workers, self._stores, self._jobs, self._counters = workers, stores, jobs, counters
        self.open: dict[int, _Save] = {}  # by ticket

    def update(self) -> None:
        """Tells workers whether to offer prefixes, and retires each store that has drained.

        A store starts to drain when there are workers, but none of its variant.
        """
        for store in self._stores:
            store.draining |= bool(self._workers) and all(
                store.variant != each.variant for each in self._workers
            )
            busy = store.jobs or store.leases or any(save.store is store for save in self.open.values())
            if store.draining and not (busy or store.retired):
                store.retired = True
                store.link.send(m.Retire())
        for worker in self._workers:
            if worker.offers != bool(self._stores_for(worker)):
                worker.offers = not worker.offers
                worker.link.send(m.UseStores(worker.offers))

    def _stores_for(self, worker: WorkerState) -> list[WorkerState]:
        return [store for store in self._stores if store.variant == worker.variant and not store.draining]

    def offered(self, holder: WorkerState, message: m.Offered) -> None:
        """Tells a store to pull an offered prefix, or frees the lease if there is no store for it.

        Prefixes with the same first page go to the same store, so that no page is kept twice.
        """
        handle = message.handle
        first = repr((handle.salt, handle.tokens[: handle.page_size])).encode()
        stores = self._stores_for(holder)
        if not (store := max(stores, key=lambda each: _rendezvous_hash(each.info.id, first), default=None)):
            holder.link.send(m.Acknowledge(handle.lease, None))
            return
        self.open[ticket := next(self._jobs.tickets)] = _Save(holder, handle.lease, store)
        source = m.Source(holder.info.pool, handle, True, m.YOUNGEST)
        store.link.send(m.Keep(ticket, source, holder.info.numerics))

    def handle(self, message: m.Pulled | m.PullFailed | m.LeaseStatus) -> None:
        """Relays a message between a save's store and its worker. The message's ticket must be in `open`."""
        holder, lease, store = self.open[message.ticket]
        if isinstance(message, m.Pulled):
            self._counters.bytes_stored += message.nbytes
            if holder.info.numerics not in store.info.filled_by:
                store.info.filled_by.append(holder.info.numerics)
            holder.link.send(m.Acknowledge(lease, message.ticket))
            return
        del self.open[message.ticket]
        if isinstance(message, m.LeaseStatus):
            store.link.send(message)
            return
        holder.link.send(m.Acknowledge(lease, None))
        if message.reason:
            self._counters.store_failures += 1
            log.warning(
                "store %s could not pull a prefix from %s: %s", store.info.id, holder.info.id, message.reason
            )

    def leases_of(self, holder: WorkerState) -> list[int]:
        return [save.lease for save in self.open.values() if save.holder is holder]

    def close(self, peer: WorkerState, lease: int | None = None) -> None:
        """Ends the saves that a lost peer is part of or, with `lease`, the save of that revoked lease."""
        for ticket, save in list(self.open.items()):
            if (save.holder is peer and lease in (None, save.lease)) or (
                save.store is peer and lease is None
            ):
                del self.open[ticket]
                save.holder.link.send(m.Acknowledge(save.lease, None))
                save.store.link.send(m.Cancel(ticket, []))


def _rendezvous_hash(name: str, page: bytes) -> bytes:
    return hashlib.blake2b(name.encode() + page, digest_size=8).digest()
