"""The router's part in a hand-off: it finds each lease a receiver, and relays between source and receiver."""

import logging

from disagg.protocol import messages as m
from disagg.protocol.frontend import HandedOff, HandoffReport
from disagg.router.dispatch.jobs import Jobs
from disagg.router.dispatch.phases import Event, Phase
from disagg.router.dispatch.placement import Placement
from disagg.router.dispatch.state import Handoff, Job, PeerState, Request, Save, StoreState, WorkerState
from disagg.router.dispatch.statistics import Counters, Timings

_MAX_LOST_LEASES = 8

log = logging.getLogger(__name__)


class Relay:
    def __init__(self, jobs: Jobs, placement: Placement, counters: Counters, timings: Timings) -> None:
        self._jobs = jobs
        self._placement = placement
        self._counters = counters
        self._timings = timings

    def exported(self, holder: PeerState, message: m.Exported, now: float) -> None:
        """Starts a hand-off with a lease's first increment, and passes each later one on to its receiver."""
        job, increment = holder.jobs.get(message.ticket), message.increment
        if job is None or not (samples := job.samples.intersection(message.samples)):
            self._counters.stale_messages += 1
            if increment:
                holder.link.send(m.Acknowledge(increment.lease, None))
            return
        job.on(Event.REPORT)
        request = job.request
        if increment is None:
            self._jobs.withdraw(job, samples, tell=False)
            self._jobs.enqueue(request, samples)
            return

        if handoff := holder.leases.get(increment.lease):
            handoff.handle = m.extend_handle(handoff.handle, increment)
        else:
            handoff = Handoff(holder, increment, message.age, job)
            job.outbound = holder.leases[increment.lease] = handoff
        if message.final:
            handoff.sender, job.outbound = None, None
            handoff.final_at = now
            handoff.migration = job.phase is Phase.MOVING and request.cached_tokens is not None
            self._jobs.withdraw(job, samples, tell=False)
        if not isinstance(receiver := handoff.receiver, Job):
            self._find_receiver(handoff, request, samples, job.target)
        elif message.final and len(handoff.handle.tokens) < request.length(samples) - 1:
            # The sender stopped early, and the receiver was chosen to decode, not to prefill.
            self.redirect(receiver)
        else:
            receiver.on(Event.FINAL if message.final else Event.EXTEND)
            outputs = receiver.outputs if message.final else None
            receiver.worker.link.send(m.ExtendSource(receiver.ticket, increment, outputs))

    def offered(self, holder: WorkerState, message: m.Offered) -> None:
        """Starts a hand-off of an offered prefix to a store, or frees its lease if no store takes it."""
        handoff = holder.leases[message.handle.lease] = Handoff(holder, message.handle, m.YOUNGEST, None)
        if store := self._placement.store_for(holder, message.handle):
            self._jobs.save(handoff, store, holder.info.numerics)
        else:
            self._jobs.close(handoff)

    def _find_receiver(
        self, handoff: Handoff, request: Request, samples: set[int], preferred: WorkerState | None
    ) -> None:
        worker = self._placement.receiver(request, samples, handoff.holder, preferred)
        final = handoff.sender is None
        if worker is not None:
            left = request.length(samples) - len(handoff.handle.tokens) if final else 0
            stop = self._placement.stop_for(request, samples, worker) if left > 1 else "never"
            job = self._jobs.receive(handoff, request, samples, worker, stop)
            job.prefill_tokens_left = left if left > 1 else 0
            self._placement.towers.assign(job)
        elif final:
            self._jobs.close(handoff)
            self._jobs.enqueue(request, samples)

    def redirect(self, job: Job) -> None:
        """Withdraws a receiver's job, and looks again for a receiver of its unacknowledged lease."""
        handoff, samples = job.inbound, set(job.samples)
        assert handoff is not None
        job.inbound = handoff.receiver = None
        self._jobs.withdraw(job, samples)
        self._find_receiver(handoff, job.request, samples, None)

    def revoked(self, handoff: Handoff) -> None:
        """Closes a hand-off whose source has revoked the lease.

        That counts as no failure, and the request may be handed off again, until it has lost
        `_MAX_LOST_LEASES` leases.
        """
        if isinstance(job := handoff.receiver, Job):
            job.request.lost_leases += 1
            job.request.pull_failed |= job.request.lost_leases >= _MAX_LOST_LEASES
        self._jobs.close(handoff)

    def pulled(self, receiver: Job | Save, message: m.Pulled) -> None:
        """Asks the source to free a lease that has been pulled, and to say whether it was still live."""
        receiver.on(Event.PULLED)
        assert receiver.inbound is not None
        receiver.inbound.pulled = message
        receiver.inbound.holder.link.send(m.Acknowledge(receiver.inbound.handle.lease, receiver.ticket))

    def lease_status(self, holder: PeerState, message: m.LeaseStatus, now: float) -> None:
        """Passes the source's reply on to the receiver, and completes the hand-off if the lease was live."""
        for handoff in holder.leases.values():
            receiver, pulled = handoff.receiver, handoff.pulled
            if receiver and pulled and receiver.ticket == message.ticket:
                break
        else:
            self._counters.stale_messages += 1
            return
        receiver.peer.link.send(message)
        if not message.live:
            return  # the receiver reports the failure
        receiver.on(Event.CONFIRM)
        del holder.leases[handoff.handle.lease]
        if isinstance(receiver, Job):
            receiver.inbound = None
        match holder, receiver:
            case WorkerState() as worker, Job() as job:
                self._count_handoff(worker, job, handoff, now)
            case StoreState() as store, Job() as job:
                self._count_store_hit(store, job.request, handoff, now)
            case WorkerState() as worker, Save(ticket=ticket, peer=store):
                del store.saves[ticket]
                self._counters.bytes_stored += pulled.nbytes
                if worker.info.numerics not in store.info.filled_by:
                    store.info.filled_by.append(worker.info.numerics)

    def _count_handoff(self, holder: WorkerState, job: Job, handoff: Handoff, now: float) -> None:
        pulled = handoff.pulled
        assert pulled
        if pulled.transport:
            holder.transport = job.worker.transport = pulled.transport
        self._counters.handoffs += 1
        self._counters.migrations += handoff.migration
        self._counters.bytes_transferred += pulled.nbytes
        self._placement.observe_transfer(pulled.nbytes, pulled.seconds)
        self._timings.transfer.observe(pulled.seconds)
        ms = (now - handoff.final_at) * 1000
        report = HandoffReport(holder.info.pid, job.worker.info.pid, pulled.pages, pulled.nbytes, ms)
        job.request.frontend.send(HandedOff(job.request.id, report))

    def _count_store_hit(self, store: StoreState, request: Request, handoff: Handoff, now: float) -> None:
        assert handoff.pulled
        assert request.store_read
        covered, size = len(handoff.handle.tokens), store.info.page_size
        had = covered - handoff.pulled.pages * size if store.groups.resumes_anywhere else 0
        self._counters.store_hit_tokens += covered - had
        if nbytes := handoff.pulled.nbytes:  # the time that the receiver waited for memory is not the store's
            seconds = handoff.final_at - request.store_read.began + handoff.pulled.seconds
            store.seconds_per_byte += 0.25 * (seconds / nbytes - store.seconds_per_byte)

    def not_saved(self, save: Save, reason: str) -> None:
        """Closes the hand-off of a prefix that a store did not want or, with a `reason`, could not pull."""
        save.on(Event.PULL_FAILED)
        if reason:
            self._counters.store_failures += 1
            names = save.peer.info.id, save.inbound.holder.info.id
            log.warning("store %s could not pull a prefix from %s: %s", *names, reason)
        self._jobs.close(save.inbound)

    def failed(self, job: Job, reason: str) -> None:
        """Requeues a job whose pull has failed, so that its tokens are computed instead."""
        job.on(Event.PULL_FAILED)
        if job.inbound and isinstance(job.inbound.holder, StoreState):
            log.warning(
                "request %s: a read from a store failed, so it will be computed: %s", job.request.name, reason
            )
            self._counters.store_failures += 1
        else:
            log.warning(
                "request %s: a hand-off failed, so it will be recomputed: %s", job.request.name, reason
            )
            self._counters.handoff_failures += 1
            job.request.pull_failed = True
        self._jobs.requeue(job, tell=False)
