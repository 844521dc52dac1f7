"""How many bytes workers and the router send each other."""

import pytest

from disagg.protocol import wire
from tests.sim.staging import pair, prompt
from tests.sim.worker import Shape
from tests.sim.world import World

pytestmark = pytest.mark.parametrize("slots", [0, 8], ids=["dense", "hybrid"])


def sent_bytes(world):
    """A list that gets the size of each frame from now on."""
    sizes, delays = [], world.delays
    world.delays = lambda worker, frame: sizes.append(len(frame)) or delays(worker, frame)
    return sizes


def test_a_long_prompt_in_chunks_sends_only_what_is_new(slots):
    def traffic(length):
        world, *_ = pair(slots, num_pages=1000)
        world.audit, sizes = lambda _: None, sent_bytes(world)
        world.serve(prompt(length))
        assert world.finish().handoffs == 1
        return sum(sizes)

    assert traffic(2000) < 4.4 * traffic(500)


def test_a_large_cache_reaches_a_new_router_in_pieces_that_hold_up_no_token(slots):
    world = World([Shape("decode", num_slots=slots)])
    (d,) = world.workers.values()
    d.session._cached.apply((number.to_bytes(16), False, 1) for number in range(300_000))
    world.delays = lambda peer, _: [0.03 if peer is d else 0.001]
    sizes = sent_bytes(world)
    world.restart_router()
    world.step_slowdown = lambda: 0.01
    world.run_until(lambda: world.member(d))
    world.serve(prompt(5), 1)
    assert len(world.member(d).cached) < 150_000
    world.run_until(lambda: len(world.member(d).cached) >= 300_000, limit=3)
    assert max(sizes) <= wire.MAX_BYTES
    assert sum(sizes) < 300_000 * 22  # each entry went once
