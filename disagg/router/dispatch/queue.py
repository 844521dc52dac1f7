"""The jobs in the router's queue: each is placed on a worker, or fails if none can serve it."""

from disagg.errors import InvalidRequestError, UnavailableError
from disagg.router.dispatch.jobs import Jobs
from disagg.router.dispatch.phases import Phase
from disagg.router.dispatch.placement import Load, Placement
from disagg.router.dispatch.requests import Requests
from disagg.router.dispatch.state import Request, StoreRead, StoreState, WorkerState

# Requests with this many strikes or more run one at a time, so one that crashes workers fails no other.
_SUSPECT_STRIKES = 2
# How far into the queue placement looks for a job that suits a worker with room.
_LOOKAHEAD = 32
# In a rollout, a request waits this many seconds for a worker with the newest weights before an outdated
# worker may take it.
_NEWEST_WEIGHTS_WAIT = 2.0
_STORE_PATIENCE = 0.5  # the minimum seconds that a request waits for a read from a store


class Queue:
    def __init__(
        self, workers: list[WorkerState], jobs: Jobs, placement: Placement, requests: Requests, wait: float
    ) -> None:
        self._workers, self._jobs, self._placement, self._requests = workers, jobs, placement, requests
        self._worker_wait = wait
        self.had_tower = False  # whether a worker with a vision tower has ever joined this router

    def place(self, now: float) -> None:
        """Places queued jobs on workers.

        A job for which no worker has room stays in the queue, from where it can still go anywhere. A worker's
        less urgent prompts take no room from a job, since the worker lets the job overtake them.
        """
        if not self._jobs.queue:
            return
        most_urgent = self._jobs.queue[0].request.params.priority
        loads = {worker: Load.of(worker, most_urgent) for worker in self._workers if not worker.retired}
        has_room, passed = self._placement.has_room, 0
        for job in list(self._jobs.queue):
            speeds = self._placement.speeds()  # placing the previous job may have taken back lent cores
            for worker, load in loads.items():
                load.count_up_to(job.request.params.priority, worker)
                load.speed = speeds[worker]
            if passed == _LOOKAHEAD or not any(has_room(worker, load, 1) for worker, load in loads.items()):
                break
            request, candidates = job.request, self._placement.candidates(job)
            if not candidates or (request.strikes >= _SUSPECT_STRIKES and self._other_suspect_runs(request)):
                continue
            decision = self._placement.decide(job, candidates, loads)
            store = decision.holder if isinstance(decision.holder, StoreState) else None
            if not has_room(decision.worker, loads[decision.worker], decision.prefill_tokens_left) or (
                store and not self._placement.can_read(store, job.length)
            ):
                passed += 1
            elif decision.holder is None:
                job.prefill_tokens_left = decision.prefill_tokens_left
                self._jobs.place(
                    job, decision.worker, self._placement.stop_for(request, job.samples, decision.worker)
                )
                self._placement.towers.assign(job)
            else:
                request.fetched, job.target = True, decision.worker
                if store:
                    request.store_read = StoreRead(now, now + max(_STORE_PATIENCE, decision.saved))
                self._jobs.fetch(job, decision.holder)
            loads[decision.worker].add_prompt(decision.prefill_tokens_left, decision.worker)
            loads[decision.worker].tower += decision.tower

    def _other_suspect_runs(self, request: Request) -> bool:
        jobs = (job for worker in self._workers for job in worker.jobs.values())
        return any(job.request.strikes >= _SUSPECT_STRIKES and job.request is not request for job in jobs)

    def fail_stranded(self, now: float, *, delayed: bool) -> None:
        """Fails the queued jobs that no worker can ever serve, or that have lacked a worker for too long.

        `delayed` says that the jobs may be waiting for a pause or a change to end. That wait has no timeout.
        """
        wait, variants = self._worker_wait, {worker.variant for worker in self._workers}
        for job in list(self._jobs.queue):
            job.overdue = now - job.request.submitted_at > _NEWEST_WEIGHTS_WAIT
            if job.phase is Phase.ENDED or delayed or job.request.held or self._placement.candidates(job):
                job.stranded_at = None
            elif variants and job.request.variant not in (None, *variants):
                self._requests.fail(
                    job.request, UnavailableError("the model was replaced while it was answering")
                )
            elif job.request.images and self.all_lack_towers():
                reason = (
                    "the model takes no images here: no worker has a vision tower, for a reason in its log"
                )
                self._requests.fail(job.request, InvalidRequestError(reason))
            elif job.stranded_at is None:
                job.stranded_at = now
            elif now - job.stranded_at > wait:
                reason = f"no worker could serve the request for {wait:g} s"
                if any(worker.sync.stuck for worker in self._workers):
                    reason += ": a worker cannot take the server's adapters or weights, and /status says why"
                self._requests.fail(job.request, UnavailableError(reason))

    def all_lack_towers(self) -> bool:
        """Returns whether there are workers, and none that has ever joined this router had a vision tower."""
        return bool(self._workers) and not self.had_tower
