"""Lends the cores of idle workers to the busy workers of the same core group.

That changes no token: their kernels give the same bits on any number of cores.
"""

import itertools

from disagg.protocol import messages as m
from disagg.router.dispatch.phases import Phase
from disagg.router.dispatch.state import WorkerState


def lend_cores(workers: list[WorkerState]) -> None:
    """Tells each worker whose share of the idle cores has changed."""
    for group in {worker.info.core_group for worker in workers} - {""}:
        for worker, cores in _shares(workers, group).items():
            if worker.borrowed != cores:
                worker.borrowed = cores
                worker.link.send(m.UseCores(worker.info.cores + cores))


def speed_with_a_job(worker: WorkerState, workers: list[WorkerState]) -> float:
    """Returns how many times faster than on its own cores a worker is assumed to be, once it has a job."""
    if not worker.info.core_group:
        return 1.0
    borrowed = _shares(workers, worker.info.core_group, starting=worker)[worker]
    return 1 + len(borrowed) / max(1, len(worker.info.cores))


def _shares(
    workers: list[WorkerState], group: str, starting: WorkerState | None = None
) -> dict[WorkerState, list[int]]:
    """Returns the idle cores that each worker of a group gets. `starting` counts as busy."""
    members = [worker for worker in workers if worker.info.core_group == group]
    busy = [
        worker
        for worker in members
        if worker is starting or any(job.phase is not Phase.PREFETCHING for job in worker.jobs.values())
    ]
    idle = {core for worker in members for core in worker.info.cores}
    idle.difference_update(*(worker.info.cores for worker in busy))
    shares: dict[WorkerState, list[int]] = {worker: [] for worker in members}
    for core, worker in zip(sorted(idle), itertools.cycle(busy)):
        shares[worker].append(core)
    return shares
