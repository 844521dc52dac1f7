"""Manages the router's stores: tells workers to offer prefixes, gives up slow reads, and removes stores."""

import logging

from disagg.protocol import messages as m
from disagg.router.dispatch.jobs import Jobs
from disagg.router.dispatch.state import StoreState, WorkerState
from disagg.router.dispatch.statistics import Counters

# Each tick multiplies a store's `seconds_per_byte` by this, so that a slow store is tried again.
_COST_DECAY = 0.99

log = logging.getLogger(__name__)


class Stores:
    def __init__(
        self, workers: list[WorkerState], stores: list[StoreState], jobs: Jobs, counters: Counters
    ) -> None:
        self._workers, self._stores, self._jobs, self._counters = workers, stores, jobs, counters

    def update(self) -> None:
        """Tells workers whether to offer prefixes, and retires each store that has drained.

        A store starts to drain when there are workers, but none of its variant.
        """
        for store in self._stores:
            store.draining |= bool(self._workers) and all(
                store.variant != each.variant for each in self._workers
            )
            if store.draining and not (store.jobs or store.leases or store.saves or store.retired):
                store.retired = True
                store.link.send(m.Retire())
        for worker in self._workers:
            if worker.offers != any(store.serves(worker) for store in self._stores):
                worker.offers = not worker.offers
                worker.link.send(m.UseStores(worker.offers))

    def abandon_slow_reads(self, now: float) -> None:
        """Requeues the jobs whose read from a store is past its deadline, so that they are computed.

        A request thus waits for a slow disk only about as long as computing would have taken. Each store's
        `seconds_per_byte` decays here too.
        """
        for store in self._stores:
            store.seconds_per_byte *= _COST_DECAY
            for job in list(store.jobs.values()):
                if not (read := job.request.store_read) or now < read.deadline:
                    continue
                names = job.request.name, store.info.id
                log.warning("request %s: store %s is too slow, so it will be computed", *names)
                self._counters.store_failures += 1
                seconds_per_byte = 2 * (now - read.began) / store.info.prefix_bytes(job.length)
                store.seconds_per_byte = max(store.seconds_per_byte, seconds_per_byte)
                self._jobs.requeue(job)

    def lose(self, store: StoreState, why: str) -> None:
        """Removes a store. What was being read from it is computed, and what it was saving is freed."""
        log.log(logging.INFO if store.retired else logging.WARNING, "store %s left: %s", store.info.id, why)
        self._stores.remove(store)
        self._counters.store_failures += len(store.jobs) + len(store.leases)
        for job in list(store.jobs.values()):
            self._jobs.requeue(job)
        for handoff in [*store.leases.values(), *(save.inbound for save in store.saves.values())]:
            self._jobs.close(handoff)
