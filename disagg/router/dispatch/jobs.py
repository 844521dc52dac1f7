"""Tracks where every unfinished sample is: one job owns it, in the router's queue or on a worker."""

import bisect
import itertools

from disagg.protocol import messages as m
from disagg.protocol.peers import Numerics
from disagg.router.dispatch.phases import Event, Phase
from disagg.router.dispatch.state import Handoff, Job, PeerState, Request, Save, StoreState, WorkerState


class Jobs:
    def __init__(self) -> None:
        self.queue: list[Job] = []  # oldest first
        self.tickets = itertools.count(1)

    def enqueue(self, request: Request, samples: set[int]) -> None:
        request.jobs.append(job := Job(request, set(samples), Phase.QUEUED))
        if not request.answering and len(request.jobs) == 1:
            request.variant = None  # the client has seen no token yet, so any variant may serve the request
        bisect.insort(self.queue, job, key=lambda queued: m.age_of(queued.request.age, min(queued.samples)))

    def place(self, job: Job, worker: WorkerState, stop: m.Stop) -> None:
        self.queue.remove(job)
        job.on(Event.PLACE)
        if stop == "now":
            job.on(Event.MOVE)
        job.request.variant = worker.variant
        self._order(job, worker, stop)

    def fetch(self, job: Job, holder: PeerState) -> None:
        """Has a worker or a store export its cached prefix of a queued job's tokens."""
        if isinstance(holder, WorkerState):
            self.place(job, holder, "now")
            return
        self.queue.remove(job)
        job.on(Event.PLACE)
        job.on(Event.MOVE)
        request, samples = job.request, sorted(job.samples)
        request.variant = holder.variant
        job.ticket, job.peer = next(self.tickets), holder
        holder.jobs[job.ticket] = job
        tokens = request.prompt + (request.outputs[samples[0]] if len(samples) == 1 else [])
        del tokens[holder.reusable(request, len(tokens)) :]
        age = m.age_of(request.age, samples[0])
        holder.link.send(m.Fetch(job.ticket, tokens, request.params.cache_salt, samples, age))

    def save(self, handoff: Handoff, store: StoreState, numerics: Numerics) -> None:
        """Tells a store to pull a hand-off's lease, which a worker with these numerics holds."""
        handoff.receiver = save = Save(next(self.tickets), store, handoff)
        store.saves[save.ticket] = save
        store.link.send(m.Save(save.ticket, handoff.source(), numerics))

    def receive(
        self, handoff: Handoff, request: Request, samples: set[int], worker: WorkerState, stop: m.Stop
    ) -> Job:
        """Orders a worker to pull a hand-off's lease, and returns the new job on that worker."""
        phase = Phase.PREFETCHING if handoff.sender else Phase.PULLING
        handoff.receiver = job = Job(request, set(samples), phase, inbound=handoff)
        request.jobs.append(job)
        self._order(job, worker, stop)
        return job

    def _order(self, job: Job, worker: WorkerState, stop: m.Stop) -> None:
        job.ticket, job.peer, job.hands_off = next(self.tickets), worker, stop == "prefill"
        worker.jobs[job.ticket] = job
        request, source = job.request, job.inbound.source() if job.inbound else None
        if first := request.kept_orders.get(worker):
            worker.link.send(m.RepeatOrder(job.ticket, first, job.outputs, stop, source))
            return
        if keep := len(request.outputs) > 1:
            request.kept_orders[worker] = job.ticket
        worker.link.send(
            m.Order(
                job.ticket,
                request.age,
                request.prompt,
                job.outputs,
                request.params,
                stop,
                source,
                request.marks,
                keep,
                request.images,
            )
        )

    @staticmethod
    def forget_orders(request: Request) -> None:
        """Tells each worker that keeps an order of this request to drop it: no `RepeatOrder` will follow."""
        for worker, ticket in request.kept_orders.items():
            worker.link.send(m.ForgetOrder(ticket))
        request.kept_orders.clear()

    def withdraw(self, job: Job, samples: set[int], *, tell: bool = True) -> None:
        """Removes samples from a job and, with `tell`, cancels them on its worker.

        A job with no sample left ends. So does its hand-off, unless the job is the receiver and the sender is
        still extending the lease.
        """
        samples = samples & job.samples
        if not samples:
            return
        job.samples -= samples
        queued = job.phase is Phase.QUEUED
        if tell and not queued:
            job.peer.link.send(m.Cancel(job.ticket, sorted(samples)))
        if job.samples:
            return
        job.on(Event.END)
        job.request.jobs.remove(job)
        if queued:
            self.queue.remove(job)
        else:
            del job.peer.jobs[job.ticket]
        if job.inbound:
            job.inbound.receiver = None
            if job.inbound.sender is None:
                self.close(job.inbound)
        if job.outbound:
            self.close(job.outbound)

    def close(self, handoff: Handoff) -> None:
        """Drops a hand-off that will not be committed: frees its lease, and cancels its receiver.

        A receiver that is a job is requeued.
        """
        lease = handoff.handle.lease
        if handoff.holder.leases.pop(lease, None):
            handoff.holder.link.send(m.Acknowledge(lease, None))
        if handoff.sender:
            handoff.sender.outbound = None
        if isinstance(receiver := handoff.receiver, Save):
            receiver.on(Event.END)
            del receiver.peer.saves[receiver.ticket]
            receiver.peer.link.send(m.Cancel(receiver.ticket, []))
        elif receiver:
            self.requeue(receiver)

    def requeue(self, job: Job, *, tell: bool = True) -> None:
        """Takes a job from its worker, and queues its samples to continue from their tokens.

        The samples of a PREFETCHING job are not queued, since the sender's job still owns them.
        """
        samples = set() if job.phase is Phase.PREFETCHING else set(job.samples)
        self.withdraw(job, job.samples, tell=tell)
        if samples:
            self.enqueue(job.request, samples)

    @staticmethod
    def move(job: Job, target: WorkerState | None = None) -> None:
        """Tells a job's worker to stop and export it. `target` is the preferred receiver."""
        job.on(Event.MOVE)
        job.target = target
        job.worker.link.send(m.StopAndExport(job.ticket))
