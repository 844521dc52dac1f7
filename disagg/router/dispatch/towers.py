"""Predicts the vision tower's work on a prompt, for placement.

The work is counted as the number of text tokens that take as long to prefill. The latest measurement from any
worker is used for all, so a worker that has never run its tower looks neither better nor worse than one that
has.
"""

from disagg.protocol.tower_costs import TowerCosts
from disagg.router.dispatch.state import Job, Request, WorkerState


class Towers:
    """The tower's latest costs, and an estimate of which embeddings each worker keeps.

    The estimate follows from the jobs that a worker was given. If it is wrong, the worker only takes longer.
    """

    def __init__(self) -> None:
        # The latest costs, and their worker's seconds for a text token.
        self._measured: tuple[TowerCosts, float] | None = None

    def observe(self, worker: WorkerState, costs: TowerCosts) -> None:
        self._measured = costs, worker.costs.token

    def work(self, worker: WorkerState, request: Request, start: int) -> dict[int, float]:
        """Returns the tower's work for a worker to prefill a request from position `start`.

        The result maps the end of each image whose embeddings the worker lacks to the work on that image.
        """
        if not request.images or not (tower := worker.info.tower):
            return {}
        costs, token = self._measured or (TowerCosts.guess(worker.costs, tower), worker.costs.token)
        lacking = {
            image.digest: image
            for image in reversed(request.images.images)
            if image.end > start and (request.params.cache_salt, image.digest) not in worker.embedded
        }
        counts = {image.count for image in lacking.values()}
        work = {count: costs.seconds(tower.pieces(count)) / token for count in counts}
        return {image.end: work[image.count] for image in lacking.values()}

    def assign(self, job: Job) -> None:
        """Records the tower's work for a job that a worker has just got, and the embeddings it will keep."""
        request, worker = job.request, job.worker
        if not request.images or not worker.info.tower or not job.prefill_tokens_left:
            return
        start, kept = job.length - job.prefill_tokens_left, worker.embedded
        job.tower_work = self.work(worker, request, start)
        for image in request.images.images:
            if image.end > start:
                name = request.params.cache_salt, image.digest
                kept[name] = kept.pop(name, image.count)
        excess = sum(kept.values()) - worker.info.tower.capacity
        while excess > 0:
            excess -= kept.pop(next(iter(kept)))
