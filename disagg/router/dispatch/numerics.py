"""Warns when two workers or stores round differently, since a request's tokens then depend on its route."""

import logging
from typing import NamedTuple

from disagg.protocol.peers import Numerics
from disagg.router.dispatch.state import StoreState, WorkerState

log = logging.getLogger(__name__)


class _Difference(NamedTuple):
    first: str
    second: str
    remedy: str


def warn_of_other_workers(new: WorkerState, others: list[WorkerState]) -> None:
    """Warns once if a new worker has other kernels or another instruction set than one of the `others`."""
    for other in others:
        if difference := _kernel_difference(new.info.numerics, other.info.numerics):
            _warn(new, f"worker {other.info.id} uses", difference)
            return


def warn_of_store(store: StoreState, workers: list[WorkerState]) -> None:
    """Warns once if a store holds a cache that one of its `workers` would have computed differently."""
    for worker in (each for each in workers if each.variant == store.variant):
        for filled_by in store.info.filled_by:
            if difference := _difference_from_stored(worker.info.numerics, filled_by):
                remedy = "give the store an empty folder, and workers of one kind"
                _warn(worker, f"store {store.info.id} was filled with", difference._replace(remedy=remedy))
                return


def _warn(worker: WorkerState, other: str, difference: _Difference) -> None:
    log.warning(
        "worker %s uses %s and %s %s, so their tokens can differ: %s",
        *(worker.info.id, difference.first, other, difference.second, difference.remedy),
    )


def _kernel_difference(first: Numerics, second: Numerics) -> _Difference | None:
    if first.kernels != second.kernels:
        remedy = "give all workers the same --kernels"
        return _Difference(f"the {first.kernels} kernels", f"the {second.kernels} kernels", remedy)
    if first.isa and second.isa and first.isa != second.isa:
        remedy = (
            "use one kind of GPU and one version of Triton, or on CPUs set DISAGG_ISA on all workers "
            "to an instruction set that all have"
        )
        return _Difference(first.isa, second.isa, remedy)
    return None


def _difference_from_stored(own: Numerics, stored: Numerics) -> _Difference | None:
    if stored == Numerics():
        return _Difference(f"the {own.kernels} kernels", "kernels that an earlier release did not record", "")
    if own.ranks != stored.ranks:
        return _Difference(f"tensor-parallel size {own.ranks}", f"size {stored.ranks}", "")
    return _kernel_difference(own, stored)
