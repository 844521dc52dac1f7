"""Plans for prompts that are mostly cached."""

import re
from dataclasses import replace

import pytest

from cache_manager import CacheLayout, StateSpec
from disagg import DisaggError
from disagg.bench.presets import write_preset
from disagg.planning.profiles import Profile
from disagg.planning.search import choices, predict
from disagg.planning.simulation import Cluster
from disagg.planning.workload import Workload
from disagg.protocol.costs import Costs
from disagg.settings.options import ServerOptions
from tests.e2e.cluster import refusal, succeed

COSTS = Costs(step=0.01, token=1e-4, sequence=1e-4, context=1e-6, pair=1e-8)
DENSE = Profile(COSTS, COSTS, CacheLayout(1, 1, 256), 4096, 0, 1024, 64, 1, "made up")  # 1 KiB a token
HYBRID = replace(
    DENSE, layout=replace(DENSE.layout, states=(StateSpec("s", (16,), "float32"),)), num_slots=256
)
ONE = Workload((256, 256), (4, 4), 0, 1, 1.0, 0.05)
TURNS = replace(ONE, rate=0.5, streams=0, turns=8, conversations=16)  # 64k tokens hold them all
both_kinds = pytest.mark.parametrize("profile", [DENSE, HYBRID], ids=["dense", "hybrid"])


def cluster(profile, prefill=0, link=1e12):
    return Cluster(profile, prefill, 1, ServerOptions(policy="strict"), link)


@both_kinds
def test_a_shared_prefix_is_not_computed_but_is_attended_to(profile):
    found = predict(cluster(profile), replace(ONE, prefix=8192))
    steps = 2 if profile.num_slots else 1  # a hybrid's chunk ends at its snapshot
    tokens = 256 * (COSTS.token + COSTS.pair * (8192 + 128))
    assert found.first_token[0] == pytest.approx(steps * COSTS.decode(1, 8448) + tokens, rel=0.05)
    assert found.gap[0] == pytest.approx(COSTS.decode(1, 8448), rel=0.02)
    assert found.cached == pytest.approx(8192 / 8448, abs=0.002)


@both_kinds
def test_a_hand_off_leaves_out_what_the_receiver_has(profile):
    slow = cluster(profile, prefill=1, link=256 * 1024)  # a second for the new tokens
    found = predict(slow, replace(ONE, prefix=8192))
    assert 0.9 < found.gap[1] < 1.2


@both_kinds
def test_histories_hit_only_while_the_cache_holds_them(profile):
    held = predict(cluster(profile), TURNS)
    assert held.cached == pytest.approx(1 - TURNS.fresh_tokens / TURNS.own_tokens, abs=0.02)
    crowded = predict(cluster(replace(profile, num_pages=256)), TURNS)
    assert crowded.cached < 0.2
    assert crowded.first_token[0] > 2 * held.first_token[0]


@both_kinds
def test_without_prefix_caching_every_prompt_is_computed_whole(profile):
    uncached = cluster(replace(profile, prefix_caching=False))
    found = predict(uncached, replace(ONE, prefix=8192))
    whole = predict(uncached, replace(ONE, prompt=(8448, 8448)))
    assert found.cached < 0.01
    assert found.first_token[0] == pytest.approx(whole.first_token[0], rel=0.05)


def test_a_search_without_prefix_caching_counts_the_prefix():
    uncached = cluster(replace(DENSE, prefix_caching=False))
    with pytest.raises(DisaggError, match="a prompt of 8448 tokens takes"):
        next(choices(uncached, replace(ONE, prefix=8192, rate=1, streams=0)))


def test_a_hybrids_history_hits_only_with_a_snapshot():
    assert predict(cluster(replace(HYBRID, num_slots=3)), TURNS).cached < 0.25


def test_a_search_adds_workers_to_hold_histories_that_are_too_slow_to_compute():
    load = replace(TURNS, turns=30, conversations=12, rate=0.2, first_token=0.2)
    small = cluster(replace(DENSE, num_pages=1024))  # each holds four conversations
    best = min((each for each in choices(small, load) if each.met >= 0.9), key=lambda each: each.workers)
    assert 3 <= best.workers <= 8


def test_a_history_that_no_cache_holds_is_refused():
    with pytest.raises(DisaggError, match="less than one request"):
        next(choices(cluster(DENSE), replace(TURNS, turns=300)))


def test_the_flags(tmp_path):
    plan = "plan", write_preset("hybrid", tmp_path), "--card", "l4", "--decode", 1, "--streams", 2
    done = succeed(
        *plan, "--random-prefix-len", 2048, "--turns", 3, "--prompt-tokens", 64, "--output-tokens", 4
    )
    assert "Open conversations: 2, of 132 tokens" in done.stdout, done.stderr
    assert re.search(r"100% +9\d%", done.stdout)
    uncached = succeed(*plan, "--prefix-len", 2048, "--output-tokens", 4, "--no-enable-prefix-caching")
    assert re.search(r"% +0%", uncached.stdout), uncached.stderr
    assert "needs --turns" in refusal(*plan, "--conversations", 4)
