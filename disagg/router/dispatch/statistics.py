"""What the router counts, and the status that any front end can ask for."""

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Any

import msgspec

from disagg.router.dispatch.state import WorkerState

BOUNDS = [float(f"{lead}e{power}") for power in range(-3, 2) for lead in (1, 1.5, 2, 3, 5, 7.5)]


@dataclass
class Counters:
    handoffs: int = 0
    handoff_failures: int = 0
    bytes_transferred: int = 0
    recomputed_tokens: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    cached_tokens: int = 0
    failovers: int = 0
    migrations: int = 0
    preemptions: int = 0
    stale_messages: int = 0  # dropped, since they crossed the end of what they concern
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    store_hit_tokens: int = 0
    store_failures: int = 0  # reads and writes; each costs only time
    bytes_stored: int = 0


@dataclass(slots=True)
class Histogram:
    """It is told of every token. Prometheus's own takes two locks and walks its buckets."""

    counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS) + 1))
    total: float = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS, seconds)] += 1
        self.total += seconds


@dataclass
class Timings:
    first_token: Histogram = field(default_factory=Histogram)
    token_gap: Histogram = field(default_factory=Histogram)
    queue: Histogram = field(default_factory=Histogram)
    transfer: Histogram = field(default_factory=Histogram)
    request: Histogram = field(default_factory=Histogram)


def worker_status(worker: WorkerState) -> dict[str, Any]:
    info = worker.info
    return {
        "id": info.id,
        "role": worker.role,
        "pid": info.pid,
        "host": info.host,
        "transport": worker.transport,
        "kernels": info.kernels,
        "isa": info.isa,
        "invariant": info.invariant,
        "weights": info.model.weights,
        "tp": len(info.pool.addresses),
        "cores": len(info.cores),
        "core_group": info.core_group,
        "chunk": info.chunk,
        "max_num_seqs": info.max_num_seqs,
        "costs": msgspec.structs.asdict(worker.costs),
        "backlog": sum(job.prefill_tokens_left for job in worker.jobs.values()),
        "page_size": info.page_size,
        "page_bytes": info.pool.page_bytes,
        "num_pages": info.num_pages,
        "num_slots": info.num_slots,
        "draining": worker.draining,
        **msgspec.structs.asdict(worker.usage),
    }


def store_status(store: WorkerState) -> dict[str, Any]:
    names = "id pid host num_pages num_slots draining pages_in_use slots_in_use leases unsaved"
    status, disk = worker_status(store), store.disk
    return {name: status[name] for name in names.split()} | {
        "disk_blocks": disk.blocks,
        "disk_bytes": disk.nbytes,
        "disk_capacity": disk.capacity,
        "disk_errors": disk.errors,
    }
