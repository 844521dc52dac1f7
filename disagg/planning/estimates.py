"""Rough estimates from a load and a worker's costs: where the search begins, and how much to simulate."""

import bisect
import math
from dataclasses import replace

from disagg.errors import DisaggError
from disagg.planning.profiles import Profile
from disagg.planning.simulation import Cluster
from disagg.planning.workload import Workload

GOOD_SHARE = 0.9  # the share of the requests that must meet both targets
_FIRST_UTILIZATION = 0.9  # the share of its time that a worker is busy, in the first cluster that is tried


def fewest_workers(profile: Profile, load: Workload) -> tuple[int, int, int]:
    """Returns the min numbers of prefill workers, decode workers and unsplit workers that could keep up.

    An unsplit worker does both prefill and decode. Raises if even an idle worker would miss a target.
    """
    load = _as_computed(profile, load)
    new = load.prompt[0] + int(GOOD_SHARE * (load.prompt[1] - load.prompt[0]))
    cached = load.prefix + load.own_tokens - load.fresh_tokens
    if (alone := _prefill_seconds(profile, cached, new)) > load.first_token:
        what = f"{new} tokens" + (f" after {cached} cached ones" if cached else "")
        raise DisaggError(
            f"no number of workers meets the first-token target: a prompt of {what} takes "
            f"{1000 * alone:,.0f} ms on an idle one. Raise the target, or -tp"
        )
    answer = _answer_seconds(profile, load)
    misses_are_late = _prefill_seconds(profile, load.prefix, load.own_tokens) > load.first_token

    def fewest(other_seconds: float) -> int:
        def enough(workers: int) -> bool:
            busy = load.rate * (_prompt_seconds(profile, load, workers) + other_seconds)
            in_time = not misses_are_late or _room(profile, load, workers) >= GOOD_SHARE
            return in_time and busy <= _FIRST_UTILIZATION * workers

        return bisect.bisect_left(range(1 << 48), True, lo=1, key=enough)

    return fewest(0), math.ceil(load.rate * answer / _FIRST_UTILIZATION), fewest(answer)


def streams(cluster: Cluster, load: Workload) -> int:
    """Returns how many streams run at once, by Little's law."""
    if not cluster.decode:
        return 0
    profile, rate = cluster.profile, load.rate / cluster.decode
    load = _as_computed(profile, load)
    costs, tokens = profile.decode, rate * load.mean_output
    busy = tokens * (costs.decode(1, load.context) - costs.step)
    if not cluster.prefill:
        busy += rate * _prompt_seconds(profile, load, cluster.decode)
    return int(cluster.decode * min(_max_streams(profile, load), tokens * costs.step / max(1 - busy, 1e-9)))


def _as_computed(profile: Profile, load: Workload) -> Workload:
    """Returns the load as the workers see it. Without prefix caching, all of each prompt is new."""
    if profile.prefix_caching:
        return load
    shortest, longest = load.prefix + load.prompt[0], load.longest - load.output[1]
    return replace(load, prompt=(shortest, longest), prefix=0, turns=1, conversations=1)


def _prefill_seconds(profile: Profile, cached: int, tokens: int) -> float:
    costs, steps = profile.prefill, math.ceil(tokens / profile.chunk)
    return steps * (costs.step + cached * costs.context) + tokens * costs.prefill_token(cached + tokens / 2)


def _room(profile: Profile, load: Workload, workers: int) -> float:
    """Returns the cache capacity of `workers` workers, divided by the size of all conversations."""
    if load.turns == 1:
        return math.inf
    held = profile.sequences_held(load.own_tokens + load.mean_output, load.prefix)
    return workers * held / load.conversations


def _prompt_seconds(profile: Profile, load: Workload, workers: int) -> float:
    """Returns a prompt's mean prefill time among `workers` workers, which may have evicted its history."""
    hit = _prefill_seconds(profile, load.prefix + load.own_tokens - load.fresh_tokens, load.fresh_tokens)
    miss = _prefill_seconds(profile, load.prefix, load.own_tokens)
    room = _room(profile, load, workers)
    # With several workers, a turn may leave a second copy of its history, which evicts the oldest history.
    lost = math.exp(-room) if workers > 1 else max(0.0, 1 - room)
    return hit + (miss - hit) * lost


def _max_streams(profile: Profile, load: Workload) -> int:
    """Returns how many streams a worker can run at once, given its cache and `max_num_seqs`."""
    fitting = int(profile.sequences_held(load.context - load.prefix, load.prefix))
    return max(1, min(profile.max_num_seqs, fitting))


def _answer_seconds(profile: Profile, load: Workload) -> float:
    """Returns a decode worker's time for one answer, in the largest batch that keeps the gap target."""
    costs = profile.decode
    if (alone := costs.decode(1, load.context)) > load.gap:
        raise DisaggError(
            f"no number of workers meets the gap target: one stream's step takes {1000 * alone:,.1f} ms. "
            "Raise the target, or -tp"
        )
    batch = min(_max_streams(profile, load), int((load.gap - costs.step) / (alone - costs.step)))
    return load.mean_output * costs.decode(batch, batch * load.context) / batch
