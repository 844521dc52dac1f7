"""The cores and GPUs of a rank's process. This is imported before torch, whose set-up depends on them."""

import os

from disagg.settings.specs import WorkerSpec


def rank_cores(spec: WorkerSpec, rank: int) -> list[int]:
    cores = spec.cores
    first = rank * len(cores) // spec.tp
    return cores[first : max(first + 1, (rank + 1) * len(cores) // spec.tp)]


def rank_device(spec: WorkerSpec, rank: int) -> str:
    """Returns torch's name for a rank's device in this process.

    Under the loopback transport the process sees other workers' GPUs too, so the index is looked up.
    """
    if not spec.gpus:
        return "cpu"
    card, listed = spec.gpus[rank], os.environ.get("CUDA_VISIBLE_DEVICES")
    return f"cuda:{card if listed is None else [name.strip() for name in listed.split(',')].index(card)}"


def environment(spec: WorkerSpec, rank: int) -> dict[str, str]:
    """Returns the environment variables of a rank's process. It sees all its worker's GPUs, and no other."""
    return {
        "CUDA_VISIBLE_DEVICES": ",".join(dict.fromkeys(spec.gpus)),
        "OMP_NUM_THREADS": str(len(rank_cores(spec, rank)) or 1),
        "OPENBLAS_NUM_THREADS": "1",
    }


def pin(cores: list[int]) -> None:
    """Restricts the calling thread to these cores. Threads that it starts later inherit that."""
    if cores and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cores)
