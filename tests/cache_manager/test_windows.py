"""Windowed groups: what a sequence holds, what is sent, and which prefixes can be resumed."""

import itertools
import json
from dataclasses import asdict, replace

import pytest

from cache_manager import (
    CacheLayout,
    Groups,
    InvalidHandle,
    KVCacheManager,
    KVPool,
    OutOfPages,
    PartSpec,
    RemoteHandle,
    StateSpec,
)
from tests.cache_manager.engine import Engine


def windowed(window_pages=16, num_pages=256):
    """Pages of 4 tokens, a window of 8, and chunks of 8."""
    return Engine(num_pages, windows={8: window_pages}, max_chunk=8)


def test_a_prompt_of_any_length_fits_the_pages_of_a_window_and_a_chunk():
    engine = windowed(Groups(4).peak_pages(8, 8))
    assert engine.serve(list(range(501)), range(40)) == 0
    engine.assert_recovered()


def test_pages_that_a_window_has_left_are_never_sent():
    source, receiver = windowed(), windowed()
    handle = source.export(list(range(102)))
    assert len(handle.pages) == 26
    assert [len(pages) for pages in handle.window_pages] == [3]
    assert source.manager.blocks_in_use == [26, 0, 3]
    with receiver.manager.receive(RemoteHandle(**json.loads(json.dumps(asdict(handle))))) as local:
        receiver.pull(source, local)
        assert source.manager.acknowledge(handle)
        local.commit()
        local.extend([1, 2, 3])
        receiver.prefill(local)
    source.assert_recovered()


def test_a_receiver_does_not_pull_the_part_of_a_window_that_it_has():
    source, receiver = windowed(), windowed()
    receiver.serve(list(range(96)))
    with receiver.manager.receive(source.export(list(range(102)))) as local:
        assert [len(pages) for pages in local.block_maps] == [2, 0, 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"windows": ((12, 16),)}, "windows are"),
        ({"windows": ()}, "windows are"),
        ({"window_pages": ((0, 1),)}, "do not fit"),
        ({"window_pages": ((0, 1, 1),)}, "do not fit"),
        ({"window_pages": ((0, 1, 16),)}, "outside its pool"),
    ],
)
def test_a_handle_with_wrong_windows_is_refused(change, message):
    handle = replace(windowed().export(list(range(102))), **change)
    with pytest.raises(InvalidHandle, match=message):
        windowed().manager.receive(handle)


def test_a_long_prompt_does_not_evict_the_windows_of_other_prompts():
    engine = windowed()
    engine.serve(chat := list(range(41)))
    engine.serve(list(range(1000, 1700)))
    assert engine.serve([*chat, 7]) == 40


def test_a_hit_ends_only_where_the_window_is_cached():
    engine = windowed(8)
    system = list(range(40))
    engine.serve([*system, *range(100, 200)])
    assert engine.serve([*system, *range(200, 300)]) < 40
    # The second prompt showed where prompts diverge, so the window there was kept.
    assert engine.serve([*system, *range(300, 400)]) == 40


def test_the_window_before_a_marked_position_is_kept():
    engine = windowed(10)
    system = list(range(40))
    with engine.manager.acquire([*system, *range(100, 200)]) as first:
        first.snapshot_at([40])
        assert first.next_snapshot is None
        engine.prefill(first)
    assert engine.serve([*system, 5]) == 40


def test_a_window_that_cannot_slide_refuses_and_changes_nothing():
    engine = windowed(5)
    with engine.manager.acquire(list(range(40))) as a:
        engine.compute(a, 8)
        handle = a.export()
        engine.compute(a, 16)
        with pytest.raises(OutOfPages, match="window of 8"):
            a.slide_windows(24)
        assert a.blocks_held == [10, 0, 4]
        with pytest.raises(ValueError, match="from 16 to 16"):
            a.mark_computed(24)
        engine.manager.acknowledge(handle)
        engine.prefill(a)


def test_the_usable_prefix_is_the_longest_that_has_its_state_and_all_its_windows():
    groups = Groups(page_size=2, stateful=True, windows=(2, 3))
    for bits in itertools.product([False, True], repeat=12):
        snapshots, cached = bits[:4], {2: bits[4:8], 3: bits[8:]}
        usable = [
            2 * pages
            for pages in range(1, 5)
            if snapshots[pages - 1] and cached[2][pages - 1] and all(cached[3][max(0, pages - 2) : pages])
        ]
        found = groups.usable_prefix(
            4,
            lambda pages, snapshots=snapshots: 2 * pages if pages and snapshots[pages - 1] else None,
            lambda window, number, cached=cached: cached[window][number],
        )
        assert found == max(usable, default=0)


PARTS = (
    PartSpec(3, 2, 4, window=32),
    PartSpec(2, 1, 6, tensors=1),
    PartSpec(2, 1, 8, tensors=1, every=4),
    PartSpec(1, 1, 2, window=8, dtype="float32"),
)


def test_every_part_has_bytes_of_its_own_in_its_own_group():
    layout = CacheLayout(1, 2, 4, 8, states=(StateSpec("state", (16,), "float32"),), parts=PARTS)
    assert layout.groups == Groups(8, True, (8, 32))
    assert layout.block_bytes == (256 + 192 + 64, 64, 128, 768)
    pool = KVPool(layout, 3, 2, 4, 5)
    assert [tuple(pool.layer(index).shape) for index in (0, 1, 4, 6, 8)] == [
        (3, 2, 2, 32),
        (5, 2, 2, 32),
        (3, 1, 1, 48),
        (3, 1, 1, 16),
        (4, 1, 2, 16),
    ]
    views = [pool.state("state"), *map(pool.layer, range(9))]
    for number, view in enumerate(views):
        view.fill_(number)
    for number, view in enumerate(views):
        assert (view == number).all()
    assert sum(view.nbytes for view in views) == len(pool.buffer)


def test_a_page_must_hold_whole_pooled_entries():
    with pytest.raises(ValueError, match="multiple of the 4 tokens"):
        CacheLayout(0, 0, 0, 6, parts=PARTS)


@pytest.mark.parametrize("layers", [0, 1])
@pytest.mark.parametrize("states", [(), (StateSpec("state", (100,), "float32"),)])
def test_a_split_fits_its_budget_and_serves_a_sequence(layers, states):
    layout = CacheLayout(layers, 2, 4, 8, states=states, parts=(PARTS[0], PARTS[3]))
    for budget, tokens in itertools.product(range(1700, 60_000, 997), (1, 20, 64, 1000, 100_000)):
        pages, slots, *windows = counts = layout.split(budget, tokens_per_sequence=tokens, chunk=16)
        assert layout.nbytes(*counts) <= budget
        manager = KVCacheManager(pages, 8, slots, windows=dict(zip((8, 32), windows, strict=True)))
        assert manager.acquire([1])
        if budget > 30_000:
            assert layout.nbytes(*counts) > 0.8 * budget
            assert windows[1] >= layout.groups.peak_pages(32, 16)


def test_the_search_for_a_usable_prefix_skips_a_whole_window_at_each_gap():
    asked = []
    groups = Groups(page_size=16, windows=(1024,))
    assert groups.usable_prefix(8192, lambda _: None, lambda _, number: bool(asked.append(number))) == 0
    assert len(asked) == 8192 // 64


def test_pages_that_take_no_bytes_are_not_too_many_for_a_manager():
    layout = CacheLayout(0, 2, 32, parts=(PartSpec(4, 2, 32, window=128),))
    pages, _, window_pages = layout.split(2**31, tokens_per_sequence=131_072)
    assert window_pages == 131_072
    assert 131_072 <= pages <= 2**20
