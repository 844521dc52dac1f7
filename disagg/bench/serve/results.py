"""What a benchmark records, and the versioned file that holds it. Times are seconds from a run's start."""

import json
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter, ValidationError

from disagg.errors import DisaggError

VERSION = 1


@dataclass(frozen=True)
class Settings:
    """The options of `disagg bench serve` that shape the workloads."""

    streams: int = 16
    long_prompt: int = 1536
    duration: float = 16.0
    rates: tuple[float, ...] = ()
    probes: int = 4
    ttft_target_ms: float = 2000.0
    gap_target_ms: float = 50.0
    vocab_size: int = 32000
    conversations: int = 4


@dataclass
class Stream:
    """The timings of one request. `lane` is its client: requests of one lane are sent one after another."""

    lane: int
    sent: float
    times: list[float] = field(default_factory=list)  # when each token arrived
    prompt_tokens: int = 0
    cached_tokens: int | None = None
    intruder: bool = False  # whether this is a long prompt, sent to disturb the other streams
    error: str | None = None

    @property
    def first_token_ms(self) -> float:
        return (self.times[0] - self.sent) * 1000

    @property
    def gaps_ms(self) -> list[float]:
        return [(later - earlier) * 1000 for earlier, later in pairwise(self.times)]


@dataclass
class Load:
    """The result of Poisson arrivals at one rate. The latencies are the p90 over the requests."""

    rate: float
    requests: int
    met_percent: float
    first_token_ms: float | None
    gap_p99_ms: float | None


@dataclass
class Run:
    """One repeat of one workload on one server."""

    server: str
    workload: str
    metrics: dict[str, float] = field(default_factory=dict)
    streams: list[Stream] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)


@dataclass
class Results:
    version: int
    settings: Settings
    models: dict[str, str]  # each server's model, by the server's name
    runs: list[Run]

    def of(self, server: str, workload: str) -> list[Run]:
        return [run for run in self.runs if (run.server, run.workload) == (server, workload)]

    def median(self, server: str, workload: str, metric: str) -> float | None:
        values = [run.metrics[metric] for run in self.of(server, workload) if metric in run.metrics]
        return statistics.median(values) if values else None

    @property
    def workloads(self) -> list[str]:
        return list(dict.fromkeys(run.workload for run in self.runs))

    def save(self, path: Path) -> None:
        try:
            path.write_bytes(TypeAdapter(Results).dump_json(self) + b"\n")
        except OSError as error:
            raise DisaggError(f"cannot write {path}: {error.strerror}") from None

    @staticmethod
    def load(path: Path) -> "Results":
        try:
            fields = json.loads(path.read_bytes())
            version = fields.get("version") if isinstance(fields, dict) else None
            if version != VERSION:
                raise DisaggError(f"{path} holds results of version {version}; this build reads {VERSION}")
            return TypeAdapter(Results).validate_python(fields)
        except ValidationError as error:
            raise DisaggError(f"{path}: {first_problem(error)}") from None
        except (OSError, ValueError) as error:
            raise DisaggError(f"cannot read {path}: {error}") from None


def first_problem(error: ValidationError) -> str:
    """Returns the first of pydantic's errors, as `field: message`."""
    problem = error.errors()[0]
    return ": ".join(filter(None, [".".join(map(str, problem["loc"])), problem["msg"]]))


def percentile(values: Iterable[float], percent: float) -> float | None:
    listed = list(values)
    return float(np.percentile(listed, percent)) if listed else None


def summarize(streams: list[Stream], seconds: float | None = None) -> dict[str, float]:
    """Returns the throughput and latency metrics of a run's streams.

    Throughput is over `seconds`, by default the time until the last token. Intruders count only in
    `long_first_token_ms`.
    """
    served = [stream for stream in streams if stream.times]
    own = [stream for stream in served if not stream.intruder]
    seconds = seconds or max((stream.times[-1] for stream in own), default=1.0)
    firsts = [stream.first_token_ms for stream in own]
    gaps = [gap for stream in own for gap in stream.gaps_ms]
    metrics = {
        "tokens_per_s": sum(len(stream.times) for stream in own) / seconds,
        "decode_tokens_per_s": 1000 * len(gaps) / sum(gaps) if sum(gaps) else None,
        "first_token_p50_ms": percentile(firsts, 50),
        "first_token_p99_ms": percentile(firsts, 99),
        "gap_p50_ms": percentile(gaps, 50),
        "gap_p99_ms": percentile(gaps, 99),
        "worst_gap_ms": percentile(gaps, 100),
        "long_first_token_ms": percentile((one.first_token_ms for one in served if one.intruder), 50),
    }
    return {name: value for name, value in metrics.items() if value is not None}
