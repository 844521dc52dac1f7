"""Predicts a cluster's latencies under a load, and looks for the smallest that meets the targets."""

import dataclasses
import functools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from disagg.bench.serve.results import Stream
from disagg.errors import DisaggError
from disagg.planning.simulation import Cluster, Simulation
from disagg.protocol.costs import Costs

GOOD_SHARE = 0.9  # of the requests must meet both targets

_WHOLE_WORKERS, _WHOLE_STREAMS = 8, 256  # a larger cluster is simulated by a few of its workers
_LEAST_REQUESTS = 120
_IDLE_SHARE = 0.03  # a server that is less busy has the same latencies, and would take longer to simulate
_FIRST_LOAD, _GROWTH, _MOST_TRIES = 0.9, 1.12, 8
_INSTANT = Costs(1e-6, 1e-9, 1e-9, 1e-12, 1e-12)


@dataclass(frozen=True)
class Workload:
    """Poisson arrivals at `rate`; or else `streams` clients, each of which sends two requests in turn."""

    prompt: tuple[int, int]  # the fewest tokens, and the most
    output: tuple[int, int]
    rate: float
    streams: int
    first_token: float  # the targets, in seconds
    gap: float

    @property
    def context(self) -> int:
        """Of a stream, on average."""
        return sum(self.prompt) // 2 + sum(self.output) // 4


@dataclass(frozen=True)
class Prediction:
    cluster: Cluster
    tokens_per_s: float
    first_token: tuple[float, float]  # the median, and what `GOOD_SHARE` of the requests stay within
    gap: tuple[float, float]  # the median, and the p99 gap of their own that so many stay within
    met: float
    late_first_tokens: bool  # more of them than of late gaps
    whole: bool  # whether every worker was simulated

    @property
    def workers(self) -> int:
        return self.cluster.prefill + self.cluster.decode


def choices(base: Cluster, load: Workload) -> Iterator[Prediction]:
    """Split and unsplit clusters, each from the fewest workers that could keep up, until one is good."""
    prompt_seconds, stream_seconds = _prompt_seconds(base, sum(load.prompt) // 2), _stream_seconds(base, load)
    longest = load.prompt[0] + int(GOOD_SHARE * (load.prompt[1] - load.prompt[0]))
    if (alone := _prompt_seconds(base, longest)) > load.first_token:
        raise DisaggError(
            f"no number of workers meets the first-token target: a prompt of {longest} tokens takes "
            f"{1000 * alone:,.0f} ms on an idle one. Raise the target, or -tp"
        )

    def workers(seconds: float) -> int:
        return math.ceil(load.rate * seconds / _FIRST_LOAD)

    most = math.inf
    for prefill, decode in (
        (workers(prompt_seconds), workers(stream_seconds)),
        (0, workers(prompt_seconds + stream_seconds)),
    ):
        for _ in range(_MOST_TRIES):
            yield (found := predict(dataclasses.replace(base, prefill=prefill, decode=decode), load))
            if found.met >= GOOD_SHARE or found.workers >= most:
                most = found.workers
                break
            if prefill and found.late_first_tokens:
                prefill = math.ceil(prefill * _GROWTH)
            else:
                decode = math.ceil(decode * _GROWTH)


def predict(cluster: Cluster, load: Workload) -> Prediction:
    if load.prompt[1] + load.output[1] > (
        room := cluster.profile.num_pages * cluster.profile.layout.page_size
    ):
        raise DisaggError(f"a worker's cache holds {room:,} tokens, which is less than one request")
    workers = cluster.prefill + cluster.decode
    streams = load.streams or _streams(cluster, load)
    if whole := workers <= 2 or (workers <= _WHOLE_WORKERS and streams <= _WHOLE_STREAMS):
        prompts, rate = _simulate(cluster, load)
        answers = prompts
    elif load.streams:
        raise DisaggError(
            f"--streams is for up to {_WHOLE_WORKERS} workers and {_WHOLE_STREAMS} streams: give --rate"
        )
    else:
        prompts, answers, rate = _simulate_parts(cluster, load, streams)
    firsts = np.array([each.times[0] - each.sent for each in prompts])
    gaps = [np.diff(each.times) if len(each.times) > 1 else np.zeros(1) for each in answers]
    worst = np.array([np.quantile(each, 0.99) for each in gaps])
    timely, smooth = firsts <= load.first_token, worst <= load.gap
    return Prediction(
        cluster,
        rate,
        (float(np.median(firsts)), float(np.quantile(firsts, GOOD_SHARE))),
        (float(np.median(np.concatenate(gaps))), float(np.quantile(worst, GOOD_SHARE))),
        float(np.mean(timely & smooth) if answers is prompts else timely.mean() * smooth.mean()),
        bool(timely.mean() < smooth.mean()),
        whole,
    )


def _simulate_parts(
    cluster: Cluster, load: Workload, streams: int
) -> tuple[list[Stream], list[Stream], float]:
    """A few workers of each role, with their share of the load. A whole cluster evens out more.

    Returns the requests that show first tokens, those that show gaps, and the cluster's tokens a second.
    """
    replace, decode = dataclasses.replace, cluster.decode
    few = min(decode, max(1, min(4, _WHOLE_STREAMS * decode // max(1, 2 * streams))))
    share = replace(load, rate=load.rate * few / decode)
    if not cluster.prefill:
        requests, rate = _simulate(replace(cluster, decode=few), share)
        return requests, requests, rate * decode / few
    profile, strict = cluster.profile, replace(cluster.settings, policy="strict")
    fed = replace(profile, prefill=_INSTANT, chunk=1 << 20, cores=0)
    answers, rate = _simulate(replace(cluster, profile=fed, prefill=1, decode=few, settings=strict), share)
    some = min(cluster.prefill, _WHOLE_WORKERS)
    first = replace(load, rate=load.rate * some / cluster.prefill, output=(1, 1))
    prompts, served = _simulate(replace(cluster, prefill=some, decode=0, settings=strict), first)
    return prompts, answers, min(rate * decode / few, served * cluster.prefill / some * sum(load.output) / 2)


@functools.lru_cache(8)  # a search changes one role at a time
def _simulate(cluster: Cluster, load: Workload) -> tuple[list[Stream], float]:
    """The requests that count, and the tokens a second. Poisson arrivals count once the server has filled."""
    if load.rate and load.rate < (least := _IDLE_SHARE / _lone_seconds(cluster, load)):
        requests, rate = _simulate(cluster, dataclasses.replace(load, rate=least * 1.001))
        return requests, rate * load.rate / least
    world, rng = Simulation(cluster), random.Random(0)
    count = 2 * load.streams or max(
        _LEAST_REQUESTS * (1 if cluster.decode else 8), 3 * _streams(cluster, load)
    )
    pending = iter(zip(_lengths(load.prompt, count, rng), _lengths(load.output, count, rng), strict=True))

    def send() -> None:
        if lengths := next(pending, None):
            world.submit(*lengths, then=send if load.streams else lambda: None)

    if load.streams:
        arrivals = [0.0] * load.streams
    else:
        arrivals = [*accumulate(rng.expovariate(1) for _ in range(count))]
        arrivals = [at / arrivals[-1] * count / load.rate for at in arrivals]
    for at in arrivals:
        world.after(at, send)
    world.run(lambda: len(world.streams) == count and not world.open)
    counted = world.streams[0 if load.streams else count // 3 :]
    times = np.concatenate([each.times for each in world.streams])
    start, end = counted[0].sent, times.max() if load.streams else counted[-1].sent
    return counted, np.count_nonzero((times > start) & (times <= end)) / (end - start)


def _lengths(bounds: tuple[int, int], count: int, rng: random.Random) -> list[int]:
    """Evenly spread, so that a short run is no luckier than a long one."""
    low, high = bounds
    return rng.sample([low + round((high - low) * (index + 0.5) / count) for index in range(count)], count)


# What follows is arithmetic, which only says where to begin.


def _prompt_seconds(cluster: Cluster, tokens: int) -> float:
    costs = cluster.profile.prefill
    return math.ceil(tokens / cluster.profile.chunk) * costs.step + tokens * costs.prefill_token(tokens / 2)


def _lone_seconds(cluster: Cluster, load: Workload) -> float:
    answer = sum(load.output) / 2 * cluster.profile.decode.decode(1, load.context)
    return _prompt_seconds(cluster, sum(load.prompt) // 2) + answer


def _most_streams(cluster: Cluster, load: Workload) -> int:
    profile = cluster.profile
    pages = profile.num_pages * profile.layout.page_size // load.context
    return max(1, min(profile.max_num_seqs, pages, profile.num_slots or pages))


def _stream_seconds(cluster: Cluster, load: Workload) -> float:
    """Of a decode worker's time for one answer, in the largest batch that keeps the gap target."""
    costs = cluster.profile.decode
    if (alone := costs.decode(1, load.context)) > load.gap:
        raise DisaggError(
            f"no number of workers meets the gap target: one stream's step takes {1000 * alone:,.1f} ms. "
            "Raise the target, or -tp"
        )
    streams = min(_most_streams(cluster, load), int((load.gap - costs.step) / (alone - costs.step)))
    return sum(load.output) / 2 * costs.decode(streams, streams * load.context) / streams


def _streams(cluster: Cluster, load: Workload) -> int:
    """How many run at once, by Little's law."""
    if not cluster.decode:
        return 0
    costs, tokens = cluster.profile.decode, load.rate / cluster.decode * sum(load.output) / 2
    busy = tokens * (costs.decode(1, load.context) - costs.step)
    if not cluster.prefill:
        busy += load.rate / cluster.decode * _prompt_seconds(cluster, sum(load.prompt) // 2)
    return int(cluster.decode * min(_most_streams(cluster, load), tokens * costs.step / max(1 - busy, 1e-9)))
