"""What the router counts, and the status that any front end can ask for."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any, get_args

import msgspec

from cache_manager.groups import PAGES
from disagg.protocol.frontend import Ended, EndReason, Responded, ResponseKind
from disagg.protocol.messages import Usage
from disagg.protocol.peers import PeerInfo
from disagg.router.dispatch.state import FrontEndState, Request, StoreState, WorkerState

_SECONDS = [float(f"{lead}e{power}") for power in range(-3, 4) for lead in (1, 1.5, 2, 3, 5, 7.5)]
_COUNTS = [float(f"{lead}e{power}") for power in range(7) for lead in (1, 2, 5)]


def _counter(meaning: str, *vllm_names: str) -> int:
    """Declares a field of `Counters`, with its help text in `/metrics` and any names that vLLM has for it."""
    return field(default=0, metadata={"help": meaning, "vllm": vllm_names})


@dataclass
class Counters:
    """The server's totals, for `/status` and `/metrics`.

    A counter that is also a field of `Usage` includes what each worker and store has counted.
    """

    handoffs: int = _counter("Hand-offs committed.")
    handoff_failures: int = _counter("Hand-offs that failed.")
    bytes_transferred: int = _counter("Bytes of pages and state handed off.")
    recomputed_tokens: int = _counter("Tokens computed a second time.")
    prompt_tokens: int = _counter("Prompt tokens received.", "prompt_tokens", "prefix_cache_queries")
    generated_tokens: int = _counter("Tokens generated.", "generation_tokens")
    cached_tokens: int = _counter("Prompt tokens found in a prefix cache.", "prefix_cache_hits")
    failovers: int = _counter("Requests continued after their worker was lost.")
    migrations: int = _counter("Running requests moved to another worker.")
    preemptions: int = _counter("Requests paused for lack of memory.", "num_preemptions")
    stale_messages: int = _counter(
        "Control messages dropped because they crossed the end of what they concern."
    )
    drafted_tokens: int = _counter("Draft tokens verified.", "spec_decode_num_draft_tokens")
    accepted_tokens: int = _counter("Draft tokens that equalled the draw.", "spec_decode_num_accepted_tokens")
    store_hit_tokens: int = _counter("Tokens read from a store.")
    store_failures: int = _counter("Reads and writes of a store that failed, or took too long.")
    bytes_stored: int = _counter("Bytes of pages and state that went to a store.")

    def add_usage(self, before: Usage, after: Usage) -> None:
        """Adds what a worker or a store has counted between two of its reports."""
        for name in _COUNTED_BY_PEERS:
            setattr(self, name, getattr(self, name) + getattr(after, name) - getattr(before, name))


_COUNTED_BY_PEERS = [each.name for each in fields(Counters) if each.name in Usage.__struct_fields__]


@dataclass(slots=True)
class Histogram:
    """A histogram that is cheap enough to update for every token.

    The Prometheus client's own takes two locks and walks its buckets.
    """

    bounds: list[float] = field(default_factory=lambda: _SECONDS)
    counts: list[int] = field(default_factory=list)  # one for each bound's bucket, then one for larger values
    total: float = 0.0

    def __post_init__(self) -> None:
        self.counts = self.counts or [0] * (len(self.bounds) + 1)

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


@dataclass
class Timings:
    first_token: Histogram = field(default_factory=Histogram)
    token_gap: Histogram = field(default_factory=Histogram)
    queue: Histogram = field(default_factory=Histogram)
    transfer: Histogram = field(default_factory=Histogram)
    request: Histogram = field(default_factory=Histogram)


@dataclass
class Answers:
    """How answers ended, and their sizes and times. As in vLLM, each sample counts as a request."""

    reasons: dict[str, int] = field(default_factory=lambda: dict.fromkeys(get_args(EndReason), 0))
    prompt_tokens: Histogram = field(default_factory=lambda: Histogram(_COUNTS))
    tokens: Histogram = field(default_factory=lambda: Histogram(_COUNTS))
    max_tokens: Histogram = field(default_factory=lambda: Histogram(_COUNTS))
    longest_sample: Histogram = field(default_factory=lambda: Histogram(_COUNTS))
    samples: Histogram = field(default_factory=lambda: Histogram(_COUNTS))
    prefill: Histogram = field(default_factory=Histogram)
    decode: Histogram = field(default_factory=Histogram)
    inference: Histogram = field(default_factory=Histogram)
    mean_gap: Histogram = field(default_factory=Histogram)

    def observe(self, ended: Ended) -> None:
        """Counts a prompt's samples. A sample that never had a token counts only in `reasons`."""
        if longest := max(sample.tokens for sample in ended.samples):
            self.longest_sample.observe(longest)
            self.samples.observe(len(ended.samples))
        for sample in ended.samples:
            self.reasons[sample.reason] += 1
            if sample.tokens:
                self.prompt_tokens.observe(ended.prompt_tokens)
                self.tokens.observe(sample.tokens)
                self.max_tokens.observe(ended.max_tokens)
                self.prefill.observe(ended.prefill_seconds)
                self.decode.observe(sample.decode_seconds)
                self.inference.observe(ended.prefill_seconds + sample.decode_seconds)
            if sample.tokens > 1:
                self.mean_gap.observe(sample.decode_seconds / (sample.tokens - 1))


class Responses:
    """The HTTP responses of each front end that has joined. The front ends own the counts."""

    def __init__(self) -> None:
        self._totals: dict[FrontEndState, dict[ResponseKind, int]] = {}

    def update(self, frontend: FrontEndState, message: Responded) -> None:
        self._totals.setdefault(frontend, {}).update(message.totals)

    def forget(self, frontend: FrontEndState) -> None:
        self._totals.pop(frontend, None)

    def rows(self) -> list[tuple[str, ResponseKind, int]]:
        """Returns rows of (front end's name, kind, count).

        Containers may give two front ends one name, and their counts are then added up.
        """
        counts = Counter[tuple[str, ResponseKind]]()
        for frontend, totals in self._totals.items():
            counts.update({(frontend.name, kind): count for kind, count in totals.items()})
        return [(name, kind, count) for (name, kind), count in counts.items()]


@dataclass
class Figures:
    """The figures that only `/metrics` shows. They follow the status in the answer to `GetStatus`."""

    timings: Timings
    answers: Answers
    responses: list[tuple[str, ResponseKind, int]]


def adapters_in_use(requests: Iterable[Request]) -> dict[str, list[str]]:
    """Names the adapters whose requests a worker has begun, and those whose requests wait."""
    uses = sorted({(each.adapter_name, each.reached is not None) for each in requests if each.params.adapter})
    return {
        "running_adapters": [name for name, begun in uses if begun],
        "waiting_adapters": [name for name, begun in uses if not begun],
    }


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
        "dtype": info.dtype,
        "invariant": info.invariant,
        "weights": worker.checkpoint,
        "outdated": worker.outdated,
        "tp": len(info.pool.addresses),
        "cores": len(info.cores),
        "core_group": info.core_group,
        "chunk": info.chunk,
        "max_num_seqs": info.max_num_seqs,
        "costs": msgspec.structs.asdict(worker.costs),
        "backlog": sum(job.prefill_tokens_left for job in worker.jobs.values()),
        "page_size": info.page_size,
        "page_bytes": info.pool.block_bytes[PAGES],
        **_pool_sizes(info),
        "draining": worker.draining,
        **_sync_status(worker),
        **msgspec.structs.asdict(worker.usage),
    }


def _sync_status(worker: WorkerState) -> dict[str, Any]:
    sync, applied = worker.sync, worker.sync.applied
    if sync.stuck:
        state = "stuck"
    elif sync.asked:
        state = "applying" if sync.applying else "preparing"
    elif applied and applied.halted:
        state = "asleep" if applied.sleep_level else "paused"
    else:
        state = "ready"
    adapters = applied.adapters if applied else ()
    return {
        "state": state,
        "stuck_because": sync.refusal,
        "version": applied.version if applied else None,
        "adapter_slots": worker.info.adapter_slots,
        "max_lora_rank": worker.info.max_lora_rank,
        "adapters_in_slots": [each.name for each in adapters if each.bundle.digest in worker.in_slots],
    }


def _pool_sizes(info: PeerInfo) -> dict[str, int]:
    return {
        "num_pages": info.num_pages,
        "num_slots": info.num_slots,
        "num_window_pages": sum(info.windows.values()),
    }


def store_status(store: StoreState) -> dict[str, Any]:
    info, disk = store.info, store.disk
    usage = "pages_in_use", "slots_in_use", "window_pages_in_use", "leases", "unsaved"
    return {
        "id": info.id,
        "pid": info.pid,
        "host": info.host,
        **_pool_sizes(info),
        "draining": store.draining,
        **{name: getattr(store.usage, name) for name in usage},
        "disk_blocks": disk.blocks,
        "disk_bytes": disk.nbytes,
        "disk_capacity": disk.capacity,
        "disk_errors": disk.errors,
    }
