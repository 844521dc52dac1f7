"""Who may join, how new weights take over, and workers of unlike sizes."""

import dataclasses

import pytest

from disagg.errors import UnavailableError
from disagg.protocol import wire
from tests.sim.staging import pair, prompt
from tests.sim.worker import FINGERPRINT, MODEL, Shape
from tests.sim.world import World

pytestmark = pytest.mark.parametrize("slots", [0, 8], ids=["dense", "hybrid"])


def retrained(shape):
    return dataclasses.replace(shape, differs_in="weights")


@pytest.mark.parametrize("field", FINGERPRINT)
def test_a_worker_that_differs_in_one_field_is_refused_with_its_name(slots, field, caplog):
    world, p, d = pair(slots, policy="strict")
    session = world.start("stranger", dataclasses.replace(d.shape, differs_in=field)).session
    world.run_until(lambda: session.refusal)
    assert f"differs in {field}: it has other, and the server has same" in session.refusal
    assert "It runs model of stranger, and the server model" in session.refusal
    assert session.refusal in caplog.text
    assert {member.info.id for member in world.dispatcher.workers} == {p.name, d.name}
    world.serve(prompt(20))
    assert world.finish().handoffs == 1


@pytest.mark.parametrize("field", ["weights", "tokenizer", "layer_types"])
def test_another_model_is_refused_even_when_every_worker_has_died(slots, field):
    world, p, d = pair(slots)
    world.kill(p)
    world.kill(d)
    world.run_until(lambda: not world.dispatcher.workers)
    session = world.start("stranger", dataclasses.replace(d.shape, differs_in=field)).session
    world.run_until(lambda: session.refusal)
    assert f"differs in {field}" in session.refusal


def test_a_worker_with_other_options_for_images_is_refused(slots):
    world, p, d = pair(slots)
    world.kill(p)
    world.kill(d)
    world.restart_router(dataclasses.replace(MODEL, images={"mrope_section": "[1, 2, 1]"}))
    session = world.start("stranger", d.shape).session
    world.run_until(lambda: session.refusal)
    assert "differs in mrope_section: it has none, and the server has [1, 2, 1]" in session.refusal


@pytest.mark.parametrize(("commit", "joins"), [("a" * 40, True), (None, True), ("b" * 40, False)])
def test_a_router_without_the_weights_goes_by_the_commit(slots, commit, joins):
    world, *workers = pair(slots)
    for worker in workers:
        world.kill(worker)
    world.router_weights = None
    world.restart_router(dataclasses.replace(MODEL, commit="a" * 40, weights=None))
    worker = world.start("new", dataclasses.replace(workers[0].shape, commit=commit))
    world.run_until(lambda: worker.session.joined or worker.session.refusal)
    assert worker.session.joined == joins
    assert ("differs in revision" in str(worker.session.refusal)) != joins


@pytest.mark.parametrize("weights", ["other", "dummy"])
def test_a_signal_to_the_last_worker_lets_no_other_weights_in(slots, weights):
    world = World([Shape("decode", 64, slots)])
    (old,) = world.workers.values()
    old.post(old.session.leave)
    world.run_until(lambda: not world.dispatcher.workers)
    stranger = world.start("stranger", dataclasses.replace(old.shape, differs_in="weights", other=weights))
    world.run_until(lambda: stranger.session.refusal)
    world.start(old.name, old.shape)
    world.finish()


@pytest.mark.parametrize("order", [1, -1], ids=["prefill first", "decode first"])
@pytest.mark.parametrize("policy", ["strict", "adaptive"])
@pytest.mark.parametrize("router_has_them", [True, False])
def test_new_weights_take_over_one_drain_at_a_time(slots, order, policy, router_has_them):
    """`World` checks that each answer is wholly that of one set of weights."""
    world, *old = pair(slots, num_pages=64, policy=policy)
    world.on_exit = lambda worker: world.after(0.5, world.start, worker.name, retrained(worker.shape))
    for number in range(80):
        world.after(0.1 * number, world.submit, prompt(11, number % 5), 12)
    world.run_for(1)
    world.router_weights = "other" if router_has_them else "same"
    for worker in old[::order]:
        world.drain(worker.name)
        world.run_until(lambda worker=worker: not worker.alive)
        world.run_for(1)
        assert world.dispatcher.workers or not router_has_them
    world.run_for(8)
    assert world.finish().handoff_failures == 0
    clients = world.clients
    assert all(client.complete for client in clients)
    assert (clients[0].weights, clients[-1].weights) == (0, 1)
    assert [member.info.model.weights for member in world.dispatcher.workers] == ["other", "other"]


def restart_by_hand(world, weights, name=MODEL.name):
    """The new router knows nothing of the last, and its folder holds `weights`."""
    world.router_weights = weights
    world.restart_router(dataclasses.replace(MODEL, name=name, weights=None))


def test_a_router_restarted_after_its_link_moved_keeps_the_workers_and_takes_new_ones(slots, caplog):
    world, p, d = pair(slots, num_pages=64)
    stream = world.submit(prompt(9), 100)
    world.run_until(lambda: stream.times)
    restart_by_hand(world, "other")
    world.run_until(lambda: not stream.open)
    assert stream.complete
    assert "goes on with weights that model no longer holds" in caplog.text
    new = world.start("new", retrained(d.shape))
    world.run_until(lambda: world.member(new))
    world.restart_router()  # as a supervisor does, in the middle of the rollout
    world.run_for(2)
    assert all(world.member(worker) for worker in (p, d, new))


def test_a_router_restarted_with_another_model_refuses_the_old_workers(slots):
    world, _, d = pair(slots)
    restart_by_hand(world, "other", name="a fine-tune")
    world.run_until(lambda: d.session.refusal)
    assert "differs in weights" in d.session.refusal


def test_an_answer_whose_weights_are_gone_fails_and_one_not_begun_starts_again(slots):
    world = World([Shape("decode", 64, slots)])
    (old,) = world.workers.values()
    begun = world.submit(prompt(5), 100)
    world.run_until(lambda: begun.times)
    unbegun = world.submit(prompt(90, 1))
    world.run_for(0.05)
    world.router_weights = "other"
    world.kill(old)
    world.start("new", retrained(old.shape))
    world.run_until(world.idle, limit=5)
    assert isinstance(begun.error, UnavailableError)
    assert "replaced" in str(begun.error)
    assert (unbegun.complete, unbegun.weights) == (True, 1)


def test_another_cache_layout_takes_over_while_requests_wait(slots):
    world = World([Shape("decode", 64, slots)])
    (old,) = world.workers.values()
    client = world.submit(prompt(90))
    world.run_for(0.05)
    world.kill(old)
    world.run_for(0.1)
    world.start("new", dataclasses.replace(old.shape, page_size=8, differs_in="page_size"))
    world.finish()
    assert client.complete


def test_a_worker_and_a_router_of_other_releases_name_both_versions(slots):
    _, _, d = pair(slots)
    d.receive(wire.encode((1, ["Frame", 1, 2, 0, 0, [], False])))
    assert f"protocol version 1, and we speak {wire.VERSION}" in d.session.refusal


def test_another_instruction_set_is_warned_of(slots, caplog):
    world, _, d = pair(slots)
    assert "DISAGG_ISA" not in caplog.text
    newer = world.start("newer", dataclasses.replace(d.shape, isa="avx512"))
    world.run_until(lambda: world.member(newer))
    assert "newer uses avx512 and worker prefill-0 uses avx2" in caplog.text
    assert "DISAGG_ISA" in caplog.text


def test_another_kernel_set_is_warned_of(slots, caplog):
    world, _, d = pair(slots)
    other = world.start("other", dataclasses.replace(d.shape, kernels="slow"))
    world.run_until(lambda: world.member(other))
    assert "other uses the slow kernels and worker prefill-0 uses the hash kernels" in caplog.text
    assert "DISAGG_ISA" not in caplog.text


def unlike_pair(slots, **settings):
    world = World([Shape("prefill", 11, slots), Shape("decode", 10, slots)], **settings)
    return world, *world.workers.values()


@pytest.mark.parametrize("n", [1, 2])
def test_a_request_is_placed_by_its_present_length_and_moves_when_it_outgrows_a_worker(slots, n):
    world, _, d = unlike_pair(slots)
    client = world.serve(prompt(5), 40, n=n, fills_context=True)
    assert len(client.times) == 40 * n
    assert d.computed >= 35 * n
    counters = world.finish()
    assert (counters.handoffs, counters.handoff_failures) == (1 + n, 0)


def test_an_answer_without_a_limit_ends_where_the_remaining_workers_do(slots):
    world, p, _ = unlike_pair(slots)
    client = world.submit(prompt(5), 40, fills_context=True)
    world.run_until(lambda: client.times)
    world.kill(p)
    world.run_until(lambda: not client.open, limit=2)
    assert (client.error, len(client.times)) == (None, 36)
    world.finish()


def test_an_answer_with_a_limit_waits_for_a_worker_that_can_finish_it(slots):
    world, p, _ = unlike_pair(slots)
    client = world.submit(prompt(5), 40)
    world.kill(p)
    world.run_for(5)
    assert len(client.times) == 36
    world.start(p.name, p.shape)
    world.finish()
    assert client.complete
