"""A model with sliding windows: what its workers hold and send, and where its prefixes hit."""

import pytest

from tests.sim.model import Parts
from tests.sim.worker import Shape
from tests.sim.world import World

WINDOW = 8
SYSTEM = list(range(100, 160))


def cluster(*roles, window_pages=12, **settings):
    shapes = [Shape(role, 256, window_pages=window_pages, disk_cells=2000) for role in roles]
    return World(shapes, parts=Parts(windows=(WINDOW,)), **settings)


@pytest.mark.parametrize("depth", [1, 2])
def test_a_long_request_needs_only_the_pages_of_a_window_and_a_chunk(depth):
    shapes = [Shape(role, 256, window_pages=5, depth=depth) for role in ("prefill", "decode")]
    world = World(shapes, parts=Parts(windows=(WINDOW,)))
    world.serve(range(402), 100)
    counters = world.finish()
    assert counters.handoffs == 1
    assert counters.bytes_transferred == 101 * 100 + 3 * 300
    assert counters.preemptions == 0


def test_a_window_with_too_few_pages_for_that_limits_a_sequence():
    world = cluster("decode", window_pages=4)
    world.serve(range(10), 7)
    assert world.dispatcher.workers[0].capacity == 16


def test_streams_that_crowd_a_window_are_preempted_and_all_end():
    world = cluster("decode", window_pages=7)
    for first in range(6):
        world.submit([first], 40)
    assert world.finish().preemptions


def test_a_marked_prefix_hits_from_its_second_use_however_long_the_prompts_after_it():
    world = cluster("prefill", "decode")
    for number in range(3):
        prompt = [*SYSTEM, *[number] * 200]
        world.serve(prompt, marks=[len(SYSTEM), len(prompt) - 1])
    assert world.finish().cached_tokens == 2 * len(SYSTEM)


def test_the_router_expects_no_hit_where_a_window_has_gone():
    world = cluster("decode", "decode", policy="adaptive")
    world.serve([*SYSTEM, *range(200)])
    world.serve([*SYSTEM, 7])
    counters = world.finish()
    assert counters.handoffs == 0
    assert counters.cached_tokens < len(SYSTEM)


def test_a_store_keeps_the_windows_at_marks_and_ends_and_no_others():
    world = cluster("prefill", "decode", "store")
    prompt = [*SYSTEM, *range(201)]
    world.serve(prompt, 1, marks=[len(SYSTEM), len(prompt) - 1])
    world.run_until(world.idle)
    assert len(world.platters["store-2"].index) == 65 + 2 + 2
    for name, worker in list(world.workers.items()):
        world.kill(worker)
        world.start(name, worker.shape)
    world.run_until(world.idle)
    world.serve([*SYSTEM, 7])
    assert world.dispatcher.counters.store_hit_tokens == len(SYSTEM)
    assert world.serve([*prompt, 7]).complete
    counters = world.finish()
    assert counters.store_hit_tokens >= 260
    assert counters.store_failures == 0
