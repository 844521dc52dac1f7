"""A request with many samples: they share their parameters, and leave room for other clients."""

import pytest

from disagg.protocol import wire
from disagg.protocol.messages import ExpectGrammars
from disagg.protocol.sampling_params import SamplingParams
from disagg.protocol.speculation import Speculation
from tests.sim.staging import prompt
from tests.sim.test_traffic import sent_bytes
from tests.sim.worker import Shape
from tests.sim.world import World

BIAS = dict.fromkeys(range(20_000), 0.5)
BIAS_BYTES = len(wire.encode(SamplingParams(logit_bias=BIAS)))


def unaudited(*shapes, **settings):
    world = World(list(shapes), **settings)
    world.audit = world.check = lambda _: None  # too slow for so many sequences
    return world


def steps_of(worker):
    """A list that gets each step that the worker launches from now on."""
    steps, launch = [], worker.launch
    worker.launch = lambda step: (steps.append(step), launch(step))
    return steps


@pytest.mark.parametrize("slots", [0, 8])
def test_samples_that_move_apart_share_one_copy_of_their_parameters(slots):
    world = World([Shape("decode", 256, slots and 40) for _ in range(2)])
    sizes = sent_bytes(world)
    client = world.submit(prompt(9), 30, n=16, logit_bias=BIAS)
    world.run_until(lambda: len(client.times) > 32)
    source, target = sorted(world.workers.values(), key=lambda worker: -worker.computed)
    steps = steps_of(target)
    world.drain(source.name)
    assert world.finish().migrations == 16
    assert client.complete
    assert sum(sizes) < 4 * BIAS_BYTES  # to the router, and to each worker
    assert sum(len(wire.encode(step)) for step in steps) < 2 * BIAS_BYTES  # to another rank


@pytest.mark.parametrize("slots", [0, 8])
def test_samples_share_their_parameters_through_preemptions(slots):
    world = World([Shape("decode", 12, slots and 5, max_num_seqs=4)])
    clients = [world.submit(prompt(9, k), 12, n=6, seed=k, presence_penalty=k) for k in range(2)]
    assert world.finish().preemptions > 0
    assert all(client.complete for client in clients)


@pytest.mark.parametrize("late", ["sample", "other client"])
def test_a_late_sample_that_ends_early_does_not_put_new_requests_behind_the_others(late):
    world = unaudited(Shape("decode", 512, max_num_seqs=8))
    large = [world.submit(prompt(5, k), 30, n=16, place=16 * k) for k in range(3)]
    if late == "sample":
        world.run_until(lambda: large[0].received[15])
        world.cancel(large[0], 15)
    else:
        quick = world.submit(prompt(5, 9), 1, n=48)
        world.run_until(lambda: quick.complete or len(large[0].times) > 40)
        world.cancel(quick)
    world.serve(prompt(5, 99), 4)
    assert sum(len(each.open) for each in large) >= 47
    world.finish()


def test_a_new_request_takes_a_slot_from_the_later_samples_of_another():
    world = unaudited(Shape("decode", 4000, num_slots=8))
    large = world.submit(prompt(5), 100, n=16)
    world.run_until(lambda: len(large.received[0]) > 30)
    world.serve(prompt(40, 1), 4)
    assert len(large.open) == 16
    world.finish()
    assert large.complete


@pytest.mark.parametrize(("penalty", "speculation"), [(1, None), (0, Speculation("ngram"))])
def test_samples_whose_history_is_read_share_one_copy_of_their_prompt(penalty, speculation):
    world = unaudited(Shape("decode", 512, chunk=64, speculation=speculation))
    steps = steps_of(*world.workers.values())
    world.serve(prompt(200), 3, n=8, presence_penalty=penalty)
    setups = [item.setup for step in steps for item in step.inputs if item.setup]
    assert 200 <= sum(len(setup.history) for setup in setups) < 3 * 200


@pytest.mark.parametrize("depth", [1, 2])
def test_a_stream_that_waits_for_its_mask_keeps_its_place_in_the_runner(depth):
    world = unaudited(Shape("decode", 1024, chunk=256, depth=depth, max_num_seqs=4))
    steps = steps_of(*world.workers.values())
    world.serve(prompt(200), 60, n=6, structured_outputs={"grammar": "any"})
    assert sum(item.setup is not None for step in steps for item in step.inputs) <= 2 * 6


def test_a_step_draws_for_a_bounded_number_of_samples():
    world = unaudited(Shape("decode", 512, chunk=64, max_num_seqs=16))
    steps = steps_of(*world.workers.values())
    for k in range(8):
        world.submit(prompt(3, k), 1, n=16, place=16 * k)
    world.finish()
    assert max(sum(len(item.requests) for item in step.inputs) for step in steps) <= 32


def test_small_requests_that_keep_coming_do_not_starve_a_large_one():
    world = unaudited(Shape("decode", 512, max_num_seqs=4))
    large, small = world.submit(prompt(5), 4, n=16), []
    while large.open:
        small.extend(world.submit(prompt(5, k), 4) for k in range(1, 9))
        world.run_until(lambda: sum(bool(each.open) for each in small) <= 6)
        assert len(small) < 400
    world.finish()


def test_the_first_grammar_tells_every_worker_once_to_start_its_sandbox():
    world, told = World([Shape("decode", 256) for _ in range(3)]), []
    for name, worker in world.workers.items():

        def perform(action, name=name, perform=worker.perform):
            told.append(name) if isinstance(action, ExpectGrammars) else perform(action)

        worker.perform = perform
    world.serve(prompt(9), 4)
    assert not told
    for _ in range(2):
        world.serve(prompt(9), 4, structured_outputs={"grammar": "any"})
    assert sorted(told) == sorted(world.workers)
