from itertools import permutations

import numpy as np
import pytest

from cache_manager import CacheError, KVCacheManager, OutOfPages
from tests.cache_manager.engine import Engine

TOKENS = list(range(10))
both = pytest.mark.parametrize("slots", [0, 4], ids=["dense", "hybrid"])

USES = {
    "tokens": lambda a: a.tokens,
    "pages": lambda a: a.pages,
    "slot": lambda a: a.slot,
    "num_computed": lambda a: a.num_computed,
    "next_snapshot": lambda a: a.next_snapshot,
    "settled": lambda a: a.settled,
    "page_map": lambda a: a.page_map,
    "mark_computed": lambda a: a.mark_computed(1),
    "extend": lambda a: a.extend([1]),
    "reserve": lambda a: a.reserve(1),
    "pop_n": lambda a: a.pop_n(1),
    "fork": lambda a: a.fork(),
    "publish": lambda a: a.publish(),
    "export": lambda a: a.export(),
    "commit": lambda a: a.commit(),
    "with": lambda a: a.__enter__(),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_any_use_after_release_raises(use):
    manager = KVCacheManager(4)
    with pytest.raises(KeyError), manager.acquire(TOKENS) as a:
        raise KeyError
    assert manager.empty()
    a.release()
    with pytest.raises(CacheError, match="released"):
        use(a)
    manager.check()


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda m, a: a.mark_computed(11), ValueError, "from 5 to 10"),
        (lambda m, a: a.mark_computed(4), ValueError, "from 5 to 10"),
        (lambda m, a: a.mark_computed(6.0), TypeError, "integer"),
        (lambda m, a: a.pop_n(11), ValueError, "from 0 to 10"),
        (lambda m, a: a.pop_n(-1), ValueError, "from 0 to 10"),
        (lambda m, a: a.fork(11), ValueError, "at must be"),
        (lambda m, a: a.reserve(-1), ValueError, "n must be"),
        (lambda m, a: a.extend(7), TypeError, "sequence of 64-bit integers"),
        (lambda m, a: a.extend([1, 2**63]), TypeError, "sequence of 64-bit integers"),
        (lambda m, a: a.extend(range(99)), OutOfPages, "needs 25 more pages; 5 of 8"),
        (lambda m, a: a.commit(), CacheError, "not made by receive"),
        (lambda m, a: m.acquire("some text"), TypeError, "sequence of 64-bit integers"),
        (lambda m, a: m.acquire([1.5]), TypeError, "sequence of 64-bit integers"),
        (lambda m, a: m.acquire([1], salt=None), TypeError, "salt must be a string"),
        (lambda m, a: m.acquire(range(28)), OutOfPages, "pages"),
        (lambda m, a: KVCacheManager(0), ValueError, "positive"),
        (lambda m, a: KVCacheManager(1, 1, -1), ValueError, "negative"),
    ],
)
def test_misuse_is_named_and_changes_nothing(misuse, error, message):
    manager = KVCacheManager(8, 4)
    a = manager.acquire(np.arange(10))
    a.mark_computed(5)
    a.publish()
    with pytest.raises(error, match=message):
        misuse(manager, a)
    assert (a.tokens, a.num_computed, manager.pages_in_use) == (TOKENS, 5, 3)
    manager.check()


@both
@pytest.mark.parametrize("take", [False, True])
def test_forks_may_be_released_in_any_order(slots, take):
    for order in permutations(range(4)):
        manager = KVCacheManager(16, 4, slots)
        family = [manager.acquire(TOKENS)]
        family[0].mark_computed(10)
        for token in range(3):
            family.append(family[-1].fork())
            family[-1].extend([token])
        if take:
            assert len(manager.take_copies().pages) == 3
        for member in order:
            assert not manager.empty()
            family[member].release()
            manager.check()
        assert manager.empty()
        assert not manager.take_copies()


@both
def test_forks_share_until_they_write(slots):
    engine = Engine(num_slots=slots)
    a = engine.manager.acquire(TOKENS)
    engine.compute(a)
    b, handle = a.fork(), a.export()
    a.publish()
    assert (b.pages, b.slot) == (a.pages, a.slot) == (list(handle.pages), handle.slot)
    assert not engine.manager.take_copies()
    a.extend([1])
    b.extend([2])
    assert a.pages[:2] == b.pages[:2]
    assert len({a.pages[2], b.pages[2], handle.pages[2]}) == 3
    assert not a.settled
    for allocation in (a, b):
        engine.compute(allocation)
        engine.assert_right(allocation)
    assert a.settled


def test_popping_into_published_and_leased_pages_leaves_them_intact():
    engine = Engine()
    with engine.manager.acquire(TOKENS) as a:
        engine.prefill(a)
        handle = a.export()
        before = engine.read(handle.pages, None, 10)
        a.pop_n(8)
        a.extend([50, 51, 52])
        engine.prefill(a)
    assert engine.read(handle.pages, None, 10) == before
    assert engine.serve(TOKENS) == 8


def test_state_falls_back_to_a_snapshot_or_to_zero():
    engine = Engine(num_slots=6)
    a = engine.manager.acquire(TOKENS)
    engine.prefill(a)
    forks = [a.fork(at) for at in (10, 9, 8, 7)]
    assert [fork.num_computed for fork in forks] == [10, 8, 8, 0]
    a.pop_n(1)
    assert a.num_computed == 8
    for allocation in (a, *forks):
        engine.compute(allocation)
        engine.assert_right(allocation)


def test_held_copies_pin_both_ends():
    manager = KVCacheManager(4, 4, 2)
    with manager.acquire([1]) as a:
        a.mark_computed(1)
        with a.fork() as b:
            b.extend([2])
            copies = manager.take_copies(hold=True)
            assert (copies.pages, copies.slots) == ([(a.pages[0], b.pages[0])], [(a.slot, b.slot)])
            assert (a.settled, b.settled) == (True, False)
    assert (manager.pages_in_use, manager.slots_in_use, manager.empty()) == (2, 2, False)
    copies.release()
    copies.release()
    assert manager.empty()
    manager.check()


def test_a_page_whose_copy_was_never_taken_is_not_left_in_the_cache():
    manager = KVCacheManager(4, 4)
    with manager.acquire([1, 2]) as a:
        a.mark_computed(2)
        with a.fork() as b:
            b.extend([3, 4])
            b.mark_computed(4)
            b.publish()
    assert manager.match([1, 2, 3, 4, 5]) == 0
    assert manager.empty()


@pytest.mark.parametrize("slots", [0, 1])
def test_a_sequence_alone_fits_whatever_is_cached(slots):
    engine = Engine(3, 4, slots)
    engine.serve(TOKENS[:9], reply=[9])
    with engine.manager.acquire([*TOKENS, 10]) as a:
        assert a.num_computed == (10 if slots else 8)
        a.extend([11])
        engine.compute(a)
        a.publish()
        a.pop_n(2)
        a.extend([0, 0])
        engine.prefill(a)


def test_recently_freed_pages_are_used_first():
    manager, touched = KVCacheManager(1000, 4), set()
    for length in range(1, 41):
        with manager.acquire(range(length)) as a:
            touched.update(a.pages)
    assert touched == set(range(10))


@pytest.mark.parametrize(
    "damage",
    [
        lambda index, a: index.pages.free.pop(),
        lambda index, a: index.pages.hold(a.pages[:1]),
        lambda index, a: index.slots.free.append(a.slot),
        lambda index, a: index.roots.clear(),
        lambda index, a: a.tokens.reverse(),
    ],
)
def test_check_notices_damage(damage):
    engine = Engine(num_slots=2)
    a = engine.manager.acquire(TOKENS)
    engine.prefill(a)
    damage(engine.manager._index, a)
    with pytest.raises(CacheError, match="broken invariant"):
        engine.manager.check()


def test_a_page_list_never_changes_and_is_copied_only_when_the_pages_do():
    with KVCacheManager(8, 4).acquire(range(6)) as a:
        a.mark_computed(6)
        before = a.pages
        a.extend(range(2))
        assert a.pages is before
        a.extend(range(2))
        assert before == [0, 1]
        assert a.pages == [0, 1, 2]
        assert a.pages_between(7, 9) == [1, 2]
        a.pop_n(4)
        with a.fork():  # shares the partial page, which the first change replaces
            for change in (lambda: a.extend([7]), lambda: a.reserve(4), lambda: a.pop_n(4)):
                kept, before = a.pages, list(a.pages)
                change()
                assert kept == before != a.pages
