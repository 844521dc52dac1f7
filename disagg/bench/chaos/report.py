"""The results of a chaos run: its figures, and whatever went wrong."""

import math
import statistics
from itertools import pairwise
from typing import get_args

from disagg.bench.chaos.run import Fault, Kind, Record, held

# A process leaks if the median of its last third of samples exceeds that of the middle third by more than
# this slack. The first third is warm-up.
_MEMORY_SLACK, _DESCRIPTOR_SLACK = 16 << 20, 2
# With fewer samples, one client that happens to be between two requests would look like a trend.
_MIN_SAMPLES = 9


def pause(record: Record, fault: Fault) -> float | None:
    """Returns the longest gap, in seconds, that a running stream had across a fault, or None if none ran.

    If tokens had to be computed again, the pause counts only until that began.
    """
    gaps = (pair for stream in record.streams for pair in pairwise(stream.times))
    longest = max((b - a for a, b in gaps if b > fault.at and a < fault.noticed_at), default=None)
    if longest is None or fault.recomputing_at is None:
        return longest
    return min(longest, fault.recomputing_at - fault.at)


def growth(samples: list[tuple[int, int]]) -> list[tuple[float, float]]:
    """Returns the medians of the samples' middle and last thirds: a pair for memory, then for descriptors."""
    third = max(1, len(samples) // 3)
    middle, last = samples[-2 * third : -third] or samples, samples[-third:]
    return [(statistics.median(s[i] for s in middle), statistics.median(s[i] for s in last)) for i in (0, 1)]


def problems(record: Record) -> list[str]:
    """Returns a description of each failure in a run: lost requests, changed answers, leaks and so on."""
    errors = [stream.error for stream in record.streams if stream.error]
    found = [f"{len(errors)} requests were lost; the first: {errors[0]}"] if errors else []
    found += [f"{record.different} answers differ"] * bool(record.different)
    if refused := record.refused_changes:
        found += [f"{len(refused)} changes of an adapter failed; the first: {refused[0]}"]
    found += ["memory is still held"] * bool(held(record.status))
    found += ["nothing was handed off"] * (not any(made for made, _ in record.handoffs.values()))
    for name, samples in record.footprints.items():
        if len(samples) < _MIN_SAMPLES:
            continue
        memory, descriptors = (late - early for early, late in growth(samples))
        found += [f"the memory of {name} grows"] * (memory > _MEMORY_SLACK)
        found += [f"the descriptors of {name} grow"] * (descriptors > _DESCRIPTOR_SLACK)
    return found


def figures(record: Record) -> dict[str, str]:
    """Returns the rows of the printed table, by their labels."""
    streams, status = record.streams, record.status
    handoffs, failed = map(sum, zip(*record.handoffs.values(), strict=True))
    gaps = [gap for stream in streams for gap in stream.gaps_ms if gap]  # tokens of one event have gap 0
    step = statistics.median(gaps or [math.nan]) / 1000
    invariant = all(worker["invariant"] for worker in status["workers"])
    rows = {
        "requests": f"{len(streams):,}, with {sum(len(stream.times) for stream in streams):,} tokens",
        "lost": str(sum(bool(stream.error) for stream in streams)),
        "with a different token": str(record.different)
        + " (the kernels are not invariant)" * (not invariant),
        "held at the end": str(held(status)),
        "answers about a picture": f"{record.with_images:,}",
        "answers from an adapter": f"{record.with_adapters:,}",
        "changes of an adapter": f"{record.adapter_changes:,}, and {len(record.refused_changes)} failed",
        "hand-offs": f"{handoffs:,}, and {failed} failed",
        "cut with their front end": str(record.cut),
        "decode step": f"{step * 1000:.1f} ms (the median gap)",
    }
    survived = [fault for fault in record.faults if fault.kind != "front-end kill"]
    for kind in get_args(Kind):
        faults = [f for f in survived if f.kind == kind and (f.migrations or kind != "drain")]
        if faults:
            label = f"pause for a {'migration' if kind == 'drain' else kind} ({len(faults)})"
            rows[label] = _describe_pauses(record, faults, step)
    for name, samples in record.footprints.items():
        memory, descriptors = growth(samples)
        rows[name] = "{:.0f} to {:.0f} MiB, ".format(*(size / 2**20 for size in memory))
        rows[name] += "{:g} to {:g} descriptors".format(*descriptors)
    return rows


def _describe_pauses(record: Record, faults: list[Fault], step: float) -> str:
    """Returns the median and the worst pause for faults of one kind. `step` is a decode step's seconds."""
    pauses = [seconds for fault in faults if (seconds := pause(record, fault)) is not None]
    if not pauses:
        return "not measured: no stream was running"
    median, worst = statistics.median(pauses), max(pauses)
    if faults[0].kind == "drain":
        return f"median {median / step - 1:.1f}, worst {worst / step - 1:.1f} decode steps"
    return f"median {median:.2f} s, worst {worst:.2f} s"
