"""Moves running work between workers, and lends idle cores to busy workers."""

from disagg.protocol import messages as m
from disagg.router.dispatch.cores import lend_cores
from disagg.router.dispatch.jobs import Jobs
from disagg.router.dispatch.phases import Phase
from disagg.router.dispatch.placement import Load, Placement
from disagg.router.dispatch.relay import Relay
from disagg.router.dispatch.state import Job, WorkerState
from disagg.settings.options import ServerOptions

# A move must be predicted to cut the time to this share, since predictions are rough and moves are not free.
_WORTH_MOVING = 0.75


def _movable(worker: WorkerState) -> list[Job]:
    return [job for job in worker.jobs.values() if job.staying and not job.request.pull_failed]


class Balancer:
    def __init__(
        self,
        workers: list[WorkerState],
        jobs: Jobs,
        placement: Placement,
        relay: Relay,
        settings: ServerOptions,
    ) -> None:
        self._workers = workers
        self._jobs = jobs
        self._placement = placement
        self._relay = relay
        self._settings = settings
        self._adaptive = settings.policy == "adaptive"

    def update(self) -> None:
        """Updates prefill budgets, drains, prefill workers' streams and lent cores.

        Call it after any change of jobs or workers.
        """
        split = len({worker.role for worker in self._workers if not worker.draining}) == 2
        target = self._settings.itl_target
        paced = target is not None or (self._adaptive and split)
        jobs = (job for worker in self._workers for job in worker.jobs.values())
        coming = paced and any(not job.staying for job in jobs)
        for worker in self._workers:
            budget = m.PrefillBudget(paced, target, expecting=coming and worker.role == "decode")
            if worker.budget != budget:
                worker.budget = budget
                worker.link.send(budget)
            if worker.draining:
                self._drain(worker)
            elif worker.role == "prefill":
                self._shed_streams(worker)
        if self._adaptive:
            lend_cores(self._workers)

    def _drain(self, worker: WorkerState) -> None:
        """Moves a draining worker's jobs to other workers, and retires the worker once it is empty.

        A job that no other worker can take finishes where it is. Streams move one at a time, so that none
        pauses for the transfers of the others.
        """
        moving = worker.sends_jobs or any(job.phase is Phase.MOVING for job in worker.jobs.values())
        for job in list(worker.jobs.values()):
            if not any(map(job.fits, self._placement.serving())):
                continue
            if job.phase is Phase.COMPUTING and not (moving and job.request.answering):
                self._jobs.move(job)
                moving = True
            elif job.phase in (Phase.PREFETCHING, Phase.PULLING):
                self._relay.redirect(job)
        if not worker.jobs and not worker.sends_jobs and not worker.retired:
            worker.retired = True
            worker.link.send(m.Retire())

    def _shed_streams(self, worker: WorkerState) -> None:
        """Moves a prefill worker's streams to decode workers.

        Under the adaptive policy, it does so only when the worker's prompts would hold the streams up.
        """
        load = Load.of(worker)
        if not load.streams:
            return
        slack = worker.costs.slack(load.streams, load.context, self._settings.itl_target)
        if self._adaptive and (load.backlog + load.tower) * worker.costs.token <= max(slack, 0):
            return
        for job in _movable(worker):
            if not job.prefill_tokens_left and any(map(job.fits, self._placement.serving("decode"))):
                self._jobs.move(job)

    def rebalance(self) -> None:
        """Gives each prefill worker that has no prompt some of a decode worker's load."""
        if not self._adaptive or self._jobs.queue:
            return
        if any(job.phase is Phase.MOVING for worker in self._workers for job in worker.jobs.values()):
            return  # loads are about to change
        decoders = sorted(self._placement.serving("decode"), key=lambda each: -len(each.jobs))
        speeds = self._placement.speeds()
        for idle in sorted(self._placement.serving("prefill"), key=lambda each: len(each.jobs)):
            if all(job.staying and not job.prefill_tokens_left for job in idle.jobs.values()):
                for busy in decoders:
                    if self._take_prompt(idle, busy, speeds) or self._take_streams(idle, busy, speeds[busy]):
                        decoders.remove(busy)
                        break

    def _take_prompt(self, idle: WorkerState, busy: WorkerState, speeds: dict[WorkerState, float]) -> bool:
        """Moves `busy`'s prompt with the most tokens left to `idle`, if it would end much sooner there.

        Returns whether it did.
        """
        job = max(_movable(busy), key=lambda each: each.prefill_tokens_left, default=None)
        if job is None or not job.prefill_tokens_left or not job.fits(idle):
            return False
        length, seconds = job.length, self._placement.prefill_seconds
        here = seconds(busy, Load.of(busy, speed=speeds[busy]), 0, length)
        left, pull = job.prefill_tokens_left, self._placement.pull_seconds(busy, length)
        tower = sum(self._placement.towers.work(idle, job.request, length - left).values())
        there = seconds(idle, Load(speed=speeds[idle]), left, length, tower) + 2 * pull
        if there < here * _WORTH_MOVING:
            self._jobs.move(job, idle)
        return job.phase is Phase.MOVING

    def _take_streams(self, idle: WorkerState, busy: WorkerState, speed: float) -> bool:
        """Moves streams from `busy` to `idle` to even out their step times. Returns whether it did.

        The move must beat what `busy` achieves now, at the `speed` that its borrowed cores give it.
        """
        ours, theirs = Load.of(idle), Load.of(busy)
        before = busy.costs.decode(theirs.streams, theirs.context) / speed
        slots = idle.info.num_slots or busy.usage.running + busy.usage.waiting
        moves, after = [], before
        for job in reversed(_movable(busy)):
            count = len(job.samples)
            context = count * job.length
            if job.prefill_tokens_left or not job.fits(idle):
                continue
            ours.streams, ours.context = ours.streams + count, ours.context + context
            theirs.streams, theirs.context = theirs.streams - count, theirs.context - context
            slowest = busy.costs.decode(theirs.streams, theirs.context)
            if idle.costs.decode(ours.streams, ours.context) > slowest:
                break
            if ours.streams >= slots or not idle.info.holds(ours.streams, 2 * ours.context):
                break
            moves.append(job)
            after = slowest
        if after >= before * _WORTH_MOVING:
            return False
        for job in moves:
            self._jobs.move(job, idle)
        return True
