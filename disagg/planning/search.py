"""Predicts a cluster's latencies under a load, and finds the smallest cluster that meets the targets."""

import functools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from disagg.errors import DisaggError
from disagg.planning import estimates
from disagg.planning.estimates import GOOD_SHARE
from disagg.planning.profiles import Profile
from disagg.planning.scale import Scale
from disagg.planning.simulation import Cluster, Simulation
from disagg.planning.worker import Record
from disagg.planning.workload import Workload
from disagg.protocol.costs import Costs

_WHOLE_WORKERS, _WHOLE_STREAMS = 8, 256  # beyond these, only a few of a cluster's workers are simulated
_MIN_REQUESTS = 120
_MIN_PROMPTS = 960  # the requests of a run that simulates only first tokens
_SHORT_RUN = 360  # the requests of a run in which each request is costly to simulate
_LONG_PROMPT_STEPS = 8  # a prompt of more chunks than this is costly to simulate
_CLEARLY_LATE = 40  # the min number of late first tokens that ends a run early
_GROWTH, _MAX_TRIES = 1.12, 8
_INSTANT = Costs(1e-6, 1e-9, 1e-9, 1e-12, 1e-12)


@dataclass(frozen=True)
class Prediction:
    """How a cluster performed in simulation. Times are in seconds."""

    cluster: Cluster
    tokens_per_s: float
    first_token: tuple[float, float]  # the median, and the `GOOD_SHARE` quantile over the requests
    gap: tuple[float, float]  # the median gap, and the `GOOD_SHARE` quantile of the requests' p99 gaps
    cached: float  # the share of the prompts' tokens that were not computed
    met: float  # the share of the requests that met both targets
    late_first_tokens: bool  # whether more requests missed the first-token target than the gap target
    whole: bool  # whether every worker was simulated

    @property
    def workers(self) -> int:
        return self.cluster.prefill + self.cluster.decode


def choices(base: Cluster, load: Workload) -> Iterator[Prediction]:
    """Yields a prediction for each cluster that the search tries: split clusters, then unsplit ones.

    Each kind starts from the fewest workers that could keep up, and grows until it meets the targets or has
    had `_MAX_TRIES` tries. Unsplit clusters also stop at the size of a split one that met the targets.
    """
    _check_room(base.profile, load)
    prefillers, decoders, unsplit = estimates.fewest_workers(base.profile, load)
    max_workers = math.inf
    for prefill, decode in (prefillers, decoders), (0, unsplit):
        for _ in range(_MAX_TRIES):
            yield (found := predict(replace(base, prefill=prefill, decode=decode), load))
            if found.met >= GOOD_SHARE or found.workers >= max_workers:
                max_workers = found.workers
                break
            if prefill and found.late_first_tokens:
                prefill = math.ceil(prefill * _GROWTH)
            else:
                decode = math.ceil(decode * _GROWTH)


def predict(cluster: Cluster, load: Workload) -> Prediction:
    """Simulates a cluster under a load, or a few of its workers if it is large, and returns the result."""
    profile, workers = cluster.profile, cluster.prefill + cluster.decode
    _check_room(profile, load)
    scale = Scale.choose(
        fresh=load.fresh_tokens,
        output=load.mean_output,
        longest=load.longest,
        chunk=profile.chunk,
        page_size=profile.layout.page_size,
    )
    streams = load.streams or estimates.streams(cluster, load)
    if whole := workers <= 2 or (workers <= _WHOLE_WORKERS and streams <= _WHOLE_STREAMS):
        prompts, rate = _simulate(cluster, load, scale)
        answers = prompts
    elif load.streams:
        raise DisaggError(
            f"--streams is for up to {_WHOLE_WORKERS} workers and {_WHOLE_STREAMS} streams: give --rate"
        )
    else:
        prompts, answers, rate = _simulate_parts(cluster, load, scale, streams)
    firsts = np.array([each.first_at - each.sent for each in prompts])
    worst = np.array([_worst_gap(each) for each in answers])
    timely, smooth = firsts <= load.first_token, worst <= load.gap
    return Prediction(
        cluster,
        rate,
        (float(np.median(firsts)), float(np.quantile(firsts, GOOD_SHARE))),
        (_median_gap(answers), float(np.quantile(worst, GOOD_SHARE))),
        max(0.0, 1 - sum(each.computed for each in prompts) / sum(each.prompt for each in prompts)),
        float(np.mean(timely & smooth) if answers is prompts else timely.mean() * smooth.mean()),
        bool(timely.mean() < smooth.mean()),
        whole,
    )


def _check_room(profile: Profile, load: Workload) -> None:
    if load.longest > profile.longest_sequence:
        raise DisaggError(
            f"a worker's cache holds {profile.longest_sequence:,} tokens, which is less than one request"
        )


def _worst_gap(record: Record) -> float:
    """Returns the p99 of a request's gaps."""
    return float(np.quantile(np.repeat(record.gaps, record.repeats), 0.99)) if record.gaps else 0.0


def _median_gap(records: list[Record]) -> float:
    gaps = np.concatenate([each.gaps or [0.0] for each in records])
    repeats = np.concatenate([each.repeats or [1] for each in records])
    order = np.argsort(gaps)
    return float(gaps[order[np.searchsorted(repeats[order].cumsum(), repeats.sum() / 2)]])


def _simulate_parts(
    cluster: Cluster, load: Workload, scale: Scale, streams: int
) -> tuple[list[Record], list[Record], float]:
    """Simulates a few workers of each role, with their share of the load.

    Returns the requests from which to take first-token times, those from which to take gaps, and the whole
    cluster's tokens a second. The whole cluster would even out bursts better than these few workers do.
    """
    decode = cluster.decode
    few = min(decode, max(1, min(4, _WHOLE_STREAMS * decode // max(1, 2 * streams))))
    share = load.part(few / decode)
    if not cluster.prefill:
        requests, rate = _simulate(replace(cluster, decode=few), share, scale)
        return requests, requests, rate * decode / few
    fed = replace(cluster.profile, prefill=_INSTANT, chunk=1 << 20, cores=0)
    strict = replace(cluster.settings, policy="strict")
    decoders = replace(cluster, profile=fed, prefill=1, decode=few, settings=strict)
    answers, rate = _simulate(decoders, share, scale)
    some = min(cluster.prefill, _WHOLE_WORKERS)
    prefillers = replace(cluster, prefill=some, decode=0)
    prompts, served = _simulate(prefillers, load.part(some / cluster.prefill), scale)
    return prompts, answers, min(rate * decode / few, served * cluster.prefill / some * load.mean_output)


@functools.lru_cache(8)  # the search grows one role at a time, so the other role's simulation repeats
def _simulate(cluster: Cluster, load: Workload, scale: Scale) -> tuple[list[Record], float]:
    """Runs one simulation, and returns the requests that count and the tokens a second.

    With Poisson arrivals, the first third of the requests only fills the server, and does not count.
    """
    world, rng = Simulation(cluster, load, scale), random.Random(0)
    count = _run_length(cluster, load)
    pending = iter(zip(_lengths(load.prompt, count, rng), _lengths(load.output, count, rng), strict=True))

    def send() -> None:
        nonlocal count
        if not load.streams and _clearly_late(world, load):
            count = len(world.records)
        if len(world.records) < count:
            world.submit(*next(pending), then=send if load.streams else lambda: None)

    if load.streams:
        arrivals = [0.0] * load.streams
    else:
        arrivals = [*accumulate(rng.expovariate(1) for _ in range(count))]
        arrivals = [at / arrivals[-1] * count / load.rate for at in arrivals]
    for at in arrivals:
        world.after(at, send)
    world.run(lambda: len(world.records) == count and not world.open)
    counted = world.records[0 if load.streams else count // 3 :]
    start, end = counted[0].sent, max(each.last_at for each in counted) if load.streams else counted[-1].sent
    return counted, sum(tokens for at, tokens in world.delivered if start < at <= end) / (end - start)


def _run_length(cluster: Cluster, load: Workload) -> int:
    """Returns how many requests to simulate."""
    if load.streams:
        return 2 * load.streams
    if cluster.decode:
        turnover = min(_SHORT_RUN, 3 * load.conversations)  # so that the conversations compete for the caches
        return max(_MIN_REQUESTS, 3 * estimates.streams(cluster, load), turnover)
    heavy = load.turns > 1 or load.own_tokens > _LONG_PROMPT_STEPS * cluster.profile.chunk
    return _SHORT_RUN if heavy else _MIN_PROMPTS


def _clearly_late(world: Simulation, load: Workload) -> bool:
    """Returns whether so many first tokens are late that more requests would only lengthen the queue."""
    if len(world.records) < _MIN_REQUESTS:
        return False
    counted = world.records[len(world.records) // 3 :]
    late = sum((each.first_at or world.now) - each.sent > load.first_token for each in counted)
    return late >= max(_CLEARLY_LATE, len(counted) / 3)


def _lengths(bounds: tuple[int, int], count: int, rng: random.Random) -> list[int]:
    """Returns shuffled lengths within `bounds`, evenly spread so that a short run is typical too."""
    low, high = bounds
    return rng.sample([low + round((high - low) * (index + 0.5) / count) for index in range(count)], count)
