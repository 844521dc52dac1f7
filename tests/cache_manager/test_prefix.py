"""Reuse. `Engine.serve` compares every result with a cold run's, and returns the hit."""

import pytest

from cache_manager import CacheEvent, OutOfPages, page_digests, snapshot_digest
from tests.cache_manager.engine import Engine

both = pytest.mark.parametrize("slots", [0, 8], ids=["dense", "hybrid"])


def text(name, length):
    return [name * 1000 + i for i in range(length)]


@both
@pytest.mark.parametrize("length", [1, 2, 3, 4, 5, 7, 8, 9])
def test_the_same_prompt_hits_all_but_its_last_page(slots, length):
    engine = Engine(num_slots=slots)
    hits = [engine.serve(text(1, length), reply=[5, 6]) for _ in range(3)]
    assert hits == [0] + [(length - 1) // 4 * 4] * 2
    engine.assert_recovered()


@both
def test_only_the_same_tokens_and_salt_hit(slots):
    engine = Engine(64, num_slots=slots)
    prompt = [-1, 0, 0, 0, 0]
    engine.serve(prompt, salt="a")
    # Each of these collides with the prompt under Python's hash() or under a 32-bit encoding.
    for first in (-2, 2**32 - 1, -(2**61)):
        assert engine.serve([first, *prompt[1:]], salt="a") == 0
    assert engine.serve(prompt) == engine.serve(prompt, salt="\ud800") == 0
    assert engine.serve(prompt, salt="a", reuse=False) == 0
    assert engine.serve(prompt, salt="a") == 4


@both
def test_caching_can_be_turned_off(slots):
    engine = Engine(num_slots=slots, prefix_caching=False)
    assert [engine.serve(text(1, 9), reply=[1]) for _ in range(2)] == [0, 0]


@both
def test_each_chat_turn_continues_from_the_last(slots):
    engine, history = Engine(64, num_slots=slots), []
    for turn in range(6):
        prompt, reply = history + text(turn, 5), text(turn + 10, 6)
        assert engine.serve(prompt, reply) == (len(history) if slots else len(history) // 4 * 4)
        history = prompt + reply
    assert engine.manager.match(history, need_logits=False) == (66 if slots else 64)
    assert engine.serve([*history[:-1], 0, 0]) < len(history)  # an edited reply


@pytest.mark.parametrize("budget", [1, 2, 8])
def test_a_shared_system_prompt_hits_from_the_third_prompt_on(budget):
    engine = Engine(256, num_slots=budget + 1, max_snapshots=budget)
    hits = [engine.serve(text(0, 42) + text(user, 7), reply=[1, 2]) for user in range(1, 30)]
    assert hits == [0, 0] + [40] * 27


def test_pages_are_evicted_least_recently_used_and_leaves_first():
    engine = Engine(7)
    old, new = text(1, 13), text(2, 13)
    engine.serve(new)
    engine.serve(old)
    engine.serve(new)
    left = []
    for length in (8, 12, 16, 20):
        engine.manager.acquire(text(3, length)).release()
        left.append((engine.manager.match(old), engine.manager.match(new)))
    assert left == [(8, 12), (4, 12), (0, 12), (0, 8)]


def test_a_valuable_snapshot_outlives_cheap_ones_but_not_for_ever():
    engine = Engine(512, num_slots=3)
    engine.serve(text(0, 101))
    kept = []
    for cheap in range(1, 100):
        engine.serve(text(cheap, 5))
        kept.append(engine.manager.match(text(0, 101)) == 100)
    assert all(kept[:20])
    assert not kept[-1]
    assert engine.manager.match(text(99, 5)) == 4


def test_a_snapshot_gains_value_when_the_one_before_it_goes():
    engine, long = Engine(64, num_slots=4, max_snapshots=2), text(0, 45)
    engine.serve(long[:41])
    for cheap in range(1, 20):
        engine.serve(text(cheap, 5))  # ages the snapshot at 40 until it is next to go
    engine.serve(long, reuse=False)  # a snapshot at 44, which saves 4 tokens beside it
    for cheap in range(20, 30):
        engine.serve(text(cheap, 5))
    assert (engine.manager.match(long[:41]), engine.manager.match(long)) == (0, 44)


def test_the_budget_leaves_other_slots_free():
    engine = Engine(64, num_slots=8, max_snapshots=2)
    for name in range(5):
        engine.serve(text(name, 5))
    assert [engine.manager.match(text(name, 5)) for name in range(5)] == [0, 0, 0, 4, 4]


@both
@pytest.mark.parametrize("first_out", [0, 1])
def test_the_same_tokens_may_be_published_twice(slots, first_out):
    engine = Engine(8, num_slots=slots)
    twins = [engine.manager.acquire(text(1, 9)), engine.manager.acquire(text(1, 13))]
    for twin in twins:
        engine.prefill(twin)
    twins.pop(first_out).release()
    engine.serve(text(2, 12))  # takes the pages that were freed
    twins.pop().release()
    assert engine.serve(text(1, 13)) == 12
    engine.assert_recovered()


def test_a_snapshot_is_skipped_when_every_slot_is_pinned():
    engine = Engine(num_slots=2)
    with engine.manager.acquire([1]):
        assert [engine.serve(text(1, 9)) for _ in range(2)] == [0, 0]
    engine.assert_recovered()


def test_waiting_for_pages_with_a_hit_loses_no_slot():
    engine = Engine(6, num_slots=3)
    engine.serve(text(1, 9))
    with engine.manager.acquire(text(2, 16)):
        for _ in range(100):
            with pytest.raises(OutOfPages, match="pages"):
                engine.manager.acquire(text(1, 9))
        assert (engine.manager.pages_in_use, engine.manager.slots_in_use) == (4, 1)
    assert engine.serve(text(1, 9)) == 8
    engine.assert_recovered()


@both
def test_a_prefix_built_while_others_decode_is_right_later(slots):
    engine = Engine(32, num_slots=slots)
    with engine.manager.acquire([1]) as other, engine.manager.acquire(text(1, 13)) as a:
        for end in range(1, 13):
            other.extend([end])
            engine.compute(other)
            engine.compute(a, end)
            a.publish()
    assert engine.serve(text(1, 13), reply=[1]) == 12


def test_events_name_pages_and_snapshots_by_their_digests():
    engine = Engine(4, num_slots=2, record_events=True)
    first, second = page_digests(text(1, 9), 4, "salt")
    assert page_digests(text(1, 9), 4)[0] != first
    engine.serve(text(1, 9), salt="salt")
    stored = engine.manager.take_events()
    assert stored[:2] == [CacheEvent(first, False, True), CacheEvent(second, False, True)]
    assert stored[2:] == [CacheEvent(second, True, True, snapshot_digest(second, []))]
    engine.manager.acquire(text(2, 16))
    assert engine.manager.take_events() == [event._replace(stored=False) for event in reversed(stored)]
