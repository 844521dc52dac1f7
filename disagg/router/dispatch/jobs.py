"""Where every unfinished sample is: each has one job that owns it, queued here or on a worker."""

import bisect
import itertools

from disagg.protocol import messages as m
from disagg.router.dispatch.phases import Event, Phase
from disagg.router.dispatch.state import Handoff, Job, Request, WorkerState


class Jobs:
    def __init__(self) -> None:
        self.queue: list[Job] = []  # eldest first
        self.tickets = itertools.count(1)

    def enqueue(self, request: Request, samples: set[int]) -> None:
        request.jobs.append(job := Job(request, set(samples), Phase.QUEUED))
        if not request.answering and len(request.jobs) == 1:
            request.variant = None  # its client has seen nothing yet
        bisect.insort(self.queue, job, key=lambda queued: m.age_of(queued.request.age, min(queued.samples)))

    def place(self, job: Job, worker: WorkerState, stop: m.Stop) -> None:
        self.queue.remove(job)
        job.on(Event.PLACE)
        if stop == "now":
            job.on(Event.MOVE)
        job.request.variant = worker.variant
        self._order(job, worker, stop)

    def receive(
        self, handoff: Handoff, request: Request, samples: set[int], worker: WorkerState, stop: m.Stop
    ) -> Job:
        """Have a worker pull a lease."""
        phase = Phase.PREFETCHING if handoff.sender else Phase.PULLING
        handoff.receiver = job = Job(request, set(samples), phase, inbound=handoff)
        request.jobs.append(job)
        self._order(job, worker, stop)
        return job

    def _order(self, job: Job, worker: WorkerState, stop: m.Stop) -> None:
        job.ticket, job.worker, job.hands_off = next(self.tickets), worker, stop == "prefill"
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
            )
        )

    @staticmethod
    def forget_orders(request: Request) -> None:
        """Tell the workers that keep an order of this request that no other will repeat it."""
        for worker, ticket in request.kept_orders.items():
            worker.link.send(m.ForgetOrder(ticket))
        request.kept_orders.clear()

    def withdraw(self, job: Job, samples: set[int], *, tell: bool = True) -> None:
        """Take samples from a job. With the last one goes the job, and any hand-off that it is part of."""
        samples = samples & job.samples
        if not samples:
            return
        job.samples -= samples
        queued = job.phase is Phase.QUEUED
        if tell and not queued:
            job.worker.link.send(m.Cancel(job.ticket, sorted(samples)))
        if job.samples:
            return
        job.on(Event.END)
        job.request.jobs.remove(job)
        if queued:
            self.queue.remove(job)
        else:
            del job.worker.jobs[job.ticket]
        if job.inbound:
            job.inbound.receiver = None
            if job.inbound.sender is None:
                self.close(job.inbound)
        if job.outbound:
            self.close(job.outbound)

    def close(self, handoff: Handoff) -> None:
        """Forget a hand-off that will not be committed, and free its lease."""
        lease = handoff.handle.lease
        if handoff.holder.leases.pop(lease, None):
            handoff.holder.link.send(m.Acknowledge(lease, None))
        if handoff.sender:
            handoff.sender.outbound = None
        if handoff.receiver:
            self.requeue(handoff.receiver)

    def requeue(self, job: Job, *, tell: bool = True) -> None:
        """Take a job from its worker. Its samples go on from their tokens, unless another job owns them."""
        samples = set() if job.phase is Phase.PREFETCHING else set(job.samples)
        self.withdraw(job, job.samples, tell=tell)
        if samples:
            self.enqueue(job.request, samples)

    @staticmethod
    def move(job: Job, target: WorkerState | None = None) -> None:
        """Have a job's worker stop and export."""
        job.on(Event.MOVE)
        job.target = target
        job.worker.link.send(m.StopAndExport(job.ticket))
