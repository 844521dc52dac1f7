"""Brings each worker to the desired state, from whatever state it has, and says which workers may get jobs.

A worker is asked one thing at a time: to prepare a state, or to apply the one that it has just prepared.
"""

import logging
import math

from disagg.protocol import messages as m
from disagg.protocol.desired import DesiredState
from disagg.router.dispatch.membership import Membership
from disagg.router.dispatch.state import WorkerState

# How long a worker may take, besides the time for its new bundles. Waking may read the whole checkpoint.
PREPARE_SECONDS, APPLY_SECONDS = 120.0, 900.0
_SLOWEST_BYTES_PER_SECOND = 10e6
_FIRST_RETRY, _LONGEST_RETRY = 0.5, 8.0
_MAX_FAILURES = 4  # how often a worker may fail to prepare a state that another worker has applied

log = logging.getLogger(__name__)


class CatchUp:
    def __init__(self, membership: Membership) -> None:
        self._membership = membership

    @property
    def workers(self) -> list[WorkerState]:
        """The workers that are not about to exit."""
        return [each for each in self._membership.workers if not (each.retired or each.sync.expelled)]

    @property
    def sources(self) -> list[str]:
        """The addresses of the processes that may hold bundles."""
        addresses = [worker.sync.source for worker in self.workers]
        addresses += [frontend.source for frontend in self._membership.frontends]
        return [address for address in dict.fromkeys(addresses) if address]

    def prepare(self, worker: WorkerState, state: DesiredState, first_source: str, now: float) -> None:
        sources = [address for address in dict.fromkeys([first_source, *self.sources]) if address]
        self._ask(worker, state, now + PREPARE_SECONDS)
        worker.sync.prepared, worker.sync.holds_extra = None, True
        worker.link.send(m.Prepare(state, sources))

    def follow(self, worker: WorkerState, state: DesiredState, now: float) -> None:
        """Asks a worker to prepare or apply the committed `state`, unless it has it or owes a reply."""
        sync = worker.sync
        if sync.asked or (sync.applied is state and not sync.holds_extra):
            return
        if sync.prepared is state:
            self._ask(worker, state, now + APPLY_SECONDS)
            sync.applying = True
            worker.link.send(m.Apply(state))
        elif now >= sync.retry_at:
            self.prepare(worker, state, "", now)

    @staticmethod
    def _ask(worker: WorkerState, state: DesiredState, deadline: float) -> None:
        sync = worker.sync
        new = set(state.bundles).difference(sync.applied.bundles if sync.applied else ())
        sync.asked = state
        sync.deadline = deadline + sum(bundle.nbytes for bundle in new) / _SLOWEST_BYTES_PER_SECOND

    def prepared(self, worker: WorkerState, message: m.Prepared, state: DesiredState, now: float) -> None:
        """Records a worker's reply to `Prepare`. `state` is the committed one.

        A worker that cannot prepare the committed state tries again, since a source of its bundles may yet
        appear. It is expelled only if another worker has that state. A worker that was started on another
        checkpoint is never expelled for that: its replacement would load the same files, and the next update
        may bring every tensor that it needs.
        """
        sync = worker.sync
        asked, sync.asked, sync.deadline, sync.source = sync.asked, None, math.inf, message.source
        if message.refusal is None:
            sync.prepared = asked
        elif asked is state:
            if sync.refusal != message.refusal:
                log.warning("worker %s cannot take the server's state: %s", worker.info.id, message.refusal)
            sync.refusal = message.refusal
            sync.retry_at = now + min(_FIRST_RETRY * 2 ** min(sync.failures, 8), _LONGEST_RETRY)
            others_have_it = any(each.sync.applied is state for each in self.workers if each is not worker)
            sync.failures += 1
            has_other_files = state.needs_every_tensor(worker.info.model.weights)
            if others_have_it and sync.failures >= _MAX_FAILURES and not has_other_files:
                self.expel(worker, f"cannot take the server's adapters or weights: {message.refusal}")

    def applied(self, worker: WorkerState, message: m.Applied) -> None:
        sync = worker.sync
        assert sync.asked
        if sync.applied is None or sync.asked.empties_caches(sync.applied):
            worker.embedded.clear()
        sync.applied, sync.asked, sync.prepared, sync.deadline = sync.asked, None, None, math.inf
        sync.applying = sync.holds_extra = False
        sync.refusal, sync.failures, sync.retry_at = None, 0, 0.0
        if message.pool != worker.info.pool:
            self.unmap(worker)
            worker.info.pool = message.pool

    def unmap(self, worker: WorkerState) -> None:
        """Has the other peers forget a worker's pool, since their mappings would keep its memory."""
        for other in (*self._membership.workers, *self._membership.stores):
            if other is not worker:
                other.link.send(m.PeerGone(worker.info.pool.addresses))

    def expire(self, now: float) -> None:
        for worker in self.workers:
            if now > worker.sync.deadline:
                verb = "apply" if worker.sync.applying else "prepare"
                self.expel(worker, f"took too long to {verb} a change of adapters, weights or sleep")

    @staticmethod
    def expel(worker: WorkerState, reason: str) -> None:
        """Ends a worker. Its jobs go on elsewhere once it has exited."""
        log.error("refused: worker %s %s", worker.info.id, reason)
        worker.sync.expelled = True
        worker.link.send(m.Refused(f"worker {worker.info.id} {reason}"))

    def mark_ready(self, state: DesiredState) -> None:
        """Notes for each worker whether it may get jobs under the committed `state`, and for which adapters.

        A worker goes on serving during a change that leaves its cache valid.
        """
        for worker in self._membership.workers:
            sync = worker.sync
            sync.has_caught_up |= sync.applied is state
            owned = [sync.applied, sync.asked] if sync.applying else [sync.applied]
            sync.ready = (
                sync.has_caught_up
                and not (state.halted or sync.expelled)
                and all(own and not state.empties_caches(own) for own in owned)
            )
            sync.adapters = state.adapter_bundles if worker.info.adapter_slots else {}
            for own in owned:
                if own and own is not state:
                    sync.adapters = {d: each for d, each in sync.adapters.items() if d in own.adapter_bundles}
