"""Kernels with two forms: what a cache may share, and where a chunk may end. Clients check every token."""

import itertools

import pytest

from disagg.protocol.messages import Order
from disagg.protocol.peers import WorkerInfo
from disagg.protocol.sampling_params import SamplingParams
from disagg.router.dispatch.placement import cached_tokens
from tests.sim.model import Forms
from tests.sim.staging import prompt
from tests.sim.test_stores import restart, serve
from tests.sim.worker import Shape
from tests.sim.world import World

BOTH = pytest.mark.parametrize("slots", [0, 8], ids=["dense", "hybrid"])
TWO = Forms(True, 8)


def answer(client):
    return [choice.token for choice in client.expected[0]]


def record_steps(world):
    """Returns a list that gains the (start, end) of each input, step by step."""
    steps = []
    world.kills = lambda worker, step: steps.append(worker.memory.spans(step))
    return steps


def spans(steps):
    return list(itertools.chain.from_iterable(steps))


@pytest.mark.parametrize(("slots", "hit"), [(0, 20), (8, 16)], ids=["dense", "hybrid"])
def test_the_next_turn_computes_the_answer_again_as_a_prompt(slots, hit):
    world = World([Shape("decode", 32, slots)], forms=TWO)
    first = world.serve(prompt(22), 20)
    world.serve(first.prompt + answer(first) + [5])
    assert world.finish().cached_tokens == hit


@pytest.mark.parametrize(
    ("slots", "chunks"),
    [(0, [(0, 11), (11, 22), (22, 29)]), (8, [(0, 8), (8, 16), (16, 24), (24, 29)])],
    ids=["dense", "hybrid"],
)
def test_only_a_model_with_state_aligns_its_chunks(slots, chunks):
    world = World([Shape("decode", 32, slots, chunk=11)], forms=TWO)
    steps = record_steps(world)
    world.serve(prompt(29), 1)
    assert spans(steps) == chunks


def test_the_budget_that_rounding_leaves_goes_to_the_next_prompt():
    world = World([Shape("decode", 64, 8, chunk=14)], forms=TWO)
    engine = world.workers["decode-0"].engine
    for ticket, length in enumerate([100, 5]):
        order = Order(
            ticket, (0, 0, ticket), prompt(length, ticket), {0: []}, SamplingParams(), "never", None
        )
        engine.handle(order, world.now)
    step = engine.advance(world.now, launch=True)
    assert [(item.start, item.end) for item in step.inputs] == [(0, 8), (0, 5)]


def test_a_pacing_budget_below_the_alignment_still_advances():
    world = World([Shape("decode", 256, 8, chunk=32)], forms=TWO, policy="adaptive", itl_target_ms=1)
    stream = world.submit(prompt(3), 200)
    world.run_until(lambda: len(stream.times) > 3)
    steps = record_steps(world)
    world.serve(prompt(40, 1), 1)
    assert stream.open
    assert [span for span in spans(steps) if span[1] - span[0] > 1] == list(
        itertools.pairwise(range(0, 41, 8))
    )


def overtaken(slots, others=(), **settings):
    """A stream on decode-0, whose prompt and whole answer the worker `holder` has cached as one prompt."""
    world = World([Shape("decode", 64, slots), *others], forms=TWO, **settings)
    world.start("holder", Shape("decode", 64, slots))
    world.run_until(world.idle)
    stream = world.submit(prompt(16), 100)
    world.run_until(lambda: stream.times)
    assert world.member(world.workers["decode-0"]).jobs
    member = world.member(world.workers["decode-0"])
    candidates = world.dispatcher._placement.candidates
    world.dispatcher._placement.candidates = lambda job: [w for w in candidates(job) if w is not member]
    for length in (1, 9):  # a hybrid gets a snapshot at the prompt's end, and one inside the answer
        world.serve(stream.prompt + answer(stream)[:length], 1)
    del world.dispatcher._placement.candidates
    world.run_until(lambda: len(stream.times) > 30)
    return world, stream


@BOTH
def test_a_failover_takes_only_its_prompt_from_a_longer_prompt(slots):
    world, stream = overtaken(slots)
    steps = record_steps(world)
    world.kill(world.workers["decode-0"])
    world.finish()
    assert stream.complete
    assert spans(steps)[0] == (16, 24)


@BOTH
def test_a_migration_pulls_its_answer_though_the_receiver_has_those_tokens(slots):
    world, stream = overtaken(slots)
    world.drain("decode-0")
    counters = world.finish()
    assert stream.complete
    assert counters.migrations == 1
    assert counters.recomputed_tokens == 0


@BOTH
def test_a_store_gives_a_failover_only_its_prompt(slots):
    world, stream = overtaken(slots, [Shape("store", 64, slots, disk_cells=400)])
    before = world.dispatcher.counters.store_hit_tokens
    world.kill(world.workers["holder"])
    world.kill(world.workers["decode-0"])
    world.start("new", Shape("decode", 64, slots))
    assert world.finish().store_hit_tokens - before == 16
    assert stream.complete


@BOTH
def test_a_peer_exports_only_the_prompt_of_an_answer_that_goes_on(slots):
    world, stream = overtaken(slots)
    (job,) = world.member(world.workers["decode-0"]).jobs.values()
    world.dispatcher.jobs.requeue(job)
    (job,) = world.dispatcher.jobs.queue
    job.target = world.member(world.workers["decode-0"])
    world.dispatcher.jobs.place(job, world.member(world.workers["holder"]), "now")
    assert world.finish().handoffs == 1
    assert stream.complete


def test_the_router_expects_no_hit_inside_an_answer():
    world, stream = overtaken(0)
    world.dispatcher.lose(world.dispatcher.frontends[0], "the front end submits its streams again")
    world.run_until(lambda: world.dispatcher.requests)
    (request,) = world.dispatcher.requests
    assert len(request.prefix) > 24
    assert cached_tokens(world.member(world.workers["holder"]), request) == len(stream.prompt)


def test_an_unaligned_snapshot_in_an_older_folder_is_read_and_the_next_chunk_is_aligned():
    world = World([Shape("decode", 32, 4), Shape("store", 32, 4, disk_cells=400)], forms=Forms(True, 1))
    serve(world, prompt(22))
    world.forms = TWO
    restart(world)
    steps = record_steps(world)
    assert serve(world, prompt(45), 1) == 20
    assert spans(steps) == [(20, 24), (24, 32), (32, 40), (40, 45)]


def test_a_worker_whose_chunk_is_below_its_alignment_is_an_error():
    world = World([Shape("decode", 32, 4)], forms=TWO)
    info = world.workers["decode-0"].engine.info
    with pytest.raises(ValueError, match="alignment"):
        WorkerInfo(**{name: getattr(info, name) for name in info.__struct_fields__} | {"chunk": 7})
