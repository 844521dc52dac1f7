"""Caches whose bytes depend on more than their tokens: a shareable prefix, and aligned snapshots."""

import pytest

from cache_manager import KVCacheManager
from tests.cache_manager.engine import Engine

TEXT = list(range(100, 160))


def test_nothing_beyond_the_shareable_tokens_is_published():
    engine = Engine()
    engine.serve(TEXT[:10], TEXT[10:30], shareable=10)
    assert engine.manager.match(TEXT) == 8
    engine.assert_recovered()


def test_no_snapshot_beyond_the_shareable_tokens_is_published():
    engine = Engine(num_slots=4)
    engine.serve(TEXT[:30], TEXT[30:32], shareable=10)
    assert list(engine.manager.prefixes()) == [(TEXT[:8], "")]


@pytest.mark.parametrize("slots", [0, 4])
def test_a_hit_ends_within_the_shareable_tokens(slots):
    engine = Engine(num_slots=slots)
    engine.serve(TEXT[:9])
    engine.serve(TEXT[:21])
    assert engine.manager.match(TEXT[:30]) == 20
    assert engine.manager.match(TEXT[:30], shareable=10) == 8
    assert engine.serve(TEXT[:30], shareable=10) == 8


def test_a_receiver_pulls_what_lies_beyond_the_shareable_tokens():
    source, receiver = Engine(), Engine()
    receiver.serve(TEXT[:21])
    handle = source.export(TEXT[:20])
    with receiver.manager.receive(handle, TEXT[:21], shareable=10) as allocation:
        assert list(allocation.page_map) == list(handle.pages[2:])


def test_a_fork_keeps_the_limit():
    engine = Engine()
    with engine.manager.acquire(TEXT[:10], shareable=10) as parent:
        engine.prefill(parent)
        with parent.fork() as child:
            child.extend(TEXT[10:20])
            engine.prefill(child)
    assert engine.manager.match(TEXT) == 8


def test_a_pop_falls_back_to_a_snapshot_within_the_shareable_tokens():
    engine = Engine(num_slots=4)
    engine.serve(TEXT[:21])
    with engine.manager.acquire(TEXT[:30], shareable=10) as allocation:
        engine.prefill(allocation)
        allocation.pop_n(5)
        assert allocation.num_computed == 8


def test_wanted_snapshots_round_down_to_a_multiple_of_the_page_and_the_alignment():
    engine = Engine(32, num_slots=4, snapshot_alignment=6)
    engine.serve(TEXT[:22])
    assert engine.manager.match(TEXT) == 12
    with engine.manager.acquire(TEXT, reuse=False) as allocation:
        assert allocation.next_snapshot == 48
        allocation.snapshot_within(47)
        assert allocation.next_snapshot == 36


def test_a_junction_rounds_down_too():
    engine = Engine(32, num_slots=4, snapshot_alignment=6)
    engine.serve(TEXT[:50])
    with engine.manager.acquire(TEXT[:33] + [7] * 20) as allocation:
        assert allocation.next_snapshot == 24


@pytest.mark.parametrize(("length", "hit"), [(18, 18), (19, 12), (20, 12)])
def test_a_state_is_published_only_at_a_multiple_of_the_alignment(length, hit):
    engine = Engine(num_slots=4, snapshot_alignment=6)
    engine.serve(TEXT[:15], TEXT[15:length])
    assert engine.manager.match(TEXT) == hit
    engine.assert_recovered()


def test_bad_limits_are_refused():
    with pytest.raises(ValueError, match="snapshot_alignment"):
        KVCacheManager(4, snapshot_alignment=0)
    manager = KVCacheManager(4)
    with pytest.raises(ValueError, match="shareable"):
        manager.acquire([1, 2], shareable=-1)
    assert manager.empty()
