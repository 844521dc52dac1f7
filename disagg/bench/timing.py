"""Times several actions so that their times can be compared."""

import statistics
import time
from collections.abc import Callable, Sequence


def medians(actions: Sequence[Callable[[], object]], rounds: int, calls: int = 1) -> list[float]:
    """Returns each action's median seconds for one call, over `rounds` timings of `calls` calls each.

    The actions are interleaved, so that noise affects all alike. One extra timing of each warms up.
    """
    times: list[list[float]] = [[] for _ in actions]
    for _ in range(rounds + 1):
        for action, samples in zip(actions, times, strict=True):
            start = time.perf_counter()
            for _ in range(calls):
                action()
            samples.append((time.perf_counter() - start) / calls)
    return [statistics.median(samples[1:]) for samples in times]
