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


@pytest.mark.parametrize("policy", ["strict", "adaptive"])
def test_a_long_tool_loop_does_not_evict_the_window_of_its_system_prompt(policy):
    world = cluster("prefill", "decode", window_pages=16, policy=policy)
    chat = list(SYSTEM)
    for turn in range(12):
        chat += [turn] * 21
        world.serve(chat, 2, marks=[len(SYSTEM), len(chat) - 1])
    before = world.dispatcher.counters.cached_tokens
    world.serve([*SYSTEM, 99, 99], marks=[len(SYSTEM), len(SYSTEM) + 1])
    assert world.finish().cached_tokens - before == len(SYSTEM)


def replace_workers(world):
    """Leaves only the stores with a cache."""
    world.run_until(world.idle)
    for name, worker in list(world.workers.items()):
        world.kill(worker)
        world.start(name, worker.shape)
    world.run_until(world.idle)


@pytest.mark.parametrize("length", [200, 202])
@pytest.mark.parametrize("roles", [["decode"], ["prefill", "decode"]])
def test_a_store_serves_the_same_prompt_again_though_it_has_no_marks(roles, length):
    world = cluster(*roles, "store")
    world.serve(range(length), 30)
    replace_workers(world)
    world.serve(range(length))
    assert world.finish().store_hit_tokens == (length - 1) // 4 * 4


def test_a_store_gets_the_window_where_unmarked_prompts_diverge():
    world = cluster("prefill", "decode", "store")
    for number in range(2):
        world.serve([*SYSTEM, *[number] * 200])
    replace_workers(world)
    world.serve([*SYSTEM, 7])
    assert world.finish().store_hit_tokens == len(SYSTEM)


def test_a_draining_worker_offers_the_window_of_a_system_prompt_that_it_has_served():
    world = cluster("decode", window_pages=24)
    for number in range(2):
        prompt = [*SYSTEM, *[number] * 100]
        world.serve(prompt, marks=[len(SYSTEM), len(prompt) - 1])
    world.start("store", Shape("store", 256, window_pages=64))
    world.run_until(world.idle)
    world.drain("decode-0")
    world.run_until(lambda: "decode-0" not in world.workers)
    world.start("successor", Shape("decode", 256))
    world.run_until(world.idle)
    world.serve([*SYSTEM, 7])
    assert world.finish().store_hit_tokens == len(SYSTEM)


def test_a_store_pulls_a_prompt_once_though_several_of_its_prefixes_are_offered():
    world = cluster("prefill", "decode", "store")
    world.block_seconds = lambda _: 0.01
    world.serve(range(202), 1, marks=[180, 201])
    assert world.finish().bytes_stored == 50 * 100 + (2 + 2) * 300
