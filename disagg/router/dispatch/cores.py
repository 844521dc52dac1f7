"""Lends the cores of idle workers to the busy workers of the same core group.

That changes no token: their kernels give the same bits on any number of cores.
"""

from collections import defaultdict
from collections.abc import Iterator

from disagg.protocol import messages as m
from disagg.router.dispatch.phases import Phase
from disagg.router.dispatch.state import WorkerState


def is_busy(worker: WorkerState) -> bool:
    """Returns whether a worker has a job to compute, and so needs its own cores."""
    return any(job.phase is not Phase.PREFETCHING for job in worker.jobs.values())


def lend_cores(workers: list[WorkerState]) -> None:
    """Tells each worker whose share of the idle cores has changed."""
    for members, shares, _ in _groups(workers):
        for worker in members:
            if worker.borrowed != (cores := shares.get(worker, [])):
                worker.borrowed = cores
                worker.link.send(m.UseCores(worker.info.cores + cores))


def speeds(workers: list[WorkerState]) -> dict[WorkerState, float]:
    """Returns how many times faster than on its own cores each worker is assumed to compute a new job.

    A busy worker keeps its share of the idle cores. An idle one would take back its own, and get a share of
    the rest.
    """
    found = dict.fromkeys(workers, 1.0)
    for members, shares, idle_cores in _groups(workers):
        for worker in members:
            if worker in shares:
                borrowed = len(shares[worker])
            else:
                others = len(idle_cores) - len(idle_cores.intersection(worker.info.cores))
                borrowed = others // (len(shares) + 1)
            found[worker] += borrowed / max(1, len(worker.info.cores))
    return found


def _groups(
    workers: list[WorkerState],
) -> Iterator[tuple[list[WorkerState], dict[WorkerState, list[int]], set[int]]]:
    """Yields each core group's workers, each busy one's share of the idle cores, and all of those cores."""
    groups = defaultdict(list)
    for worker in workers:
        if worker.info.core_group:
            groups[worker.info.core_group].append(worker)
    for members in groups.values():
        busy = [*filter(is_busy, members)]
        idle_cores = {core for worker in members for core in worker.info.cores}
        idle_cores.difference_update(*(worker.info.cores for worker in busy))
        ordered = sorted(idle_cores)
        yield members, {worker: ordered[n :: len(busy)] for n, worker in enumerate(busy)}, idle_cores
