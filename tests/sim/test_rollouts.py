"""Which weights are the newest in a rollout, and where requests go meanwhile."""

import dataclasses

import pytest

from tests.sim.staging import pair, prompt
from tests.sim.worker import MODEL


def start(world, name, like, weights):
    """Point the model's link at `weights`, and start a worker from it."""
    world.router_weights = weights
    worker = world.start(
        name, dataclasses.replace(like.shape, differs_in="weights" if weights == "other" else None)
    )
    world.run_until(lambda: world.member(worker))
    world.run_for(0.5)
    return worker


def outdated(world):
    return {worker["id"] for worker in world.dispatcher.status()["workers"] if worker["outdated"]}


def weights_of_new_requests(world):
    """Return which weights answer eight requests: 0 for the first weights, and 1 for the others."""
    return {world.serve(prompt(20, variant % 2)).weights for variant in range(8)}


@pytest.mark.parametrize("slots", [0, 8], ids=["dense", "hybrid"])
@pytest.mark.parametrize("policy", ["strict", "adaptive"])
def test_new_requests_get_the_new_weights_and_a_stream_finishes_on_the_old(slots, policy):
    world, p, d = pair(slots, num_pages=256, policy=policy)
    assert weights_of_new_requests(world) == {0}  # so the old workers have these prompts cached
    assert not outdated(world)
    stream = world.submit(prompt(9), 600)
    world.run_until(lambda: stream.times)
    start(world, "new", d, "other")
    assert stream.open
    assert outdated(world) == {p.name, d.name}
    assert weights_of_new_requests(world) == {1}
    world.finish()
    assert stream.complete
    assert stream.weights == 0


@pytest.mark.parametrize(("length", "max_tokens"), [(4, 100), (400, 1)], ids=["streams", "prompts"])
def test_outdated_workers_take_what_the_newest_have_no_room_or_time_for(length, max_tokens):
    world, _, d = pair(0, num_pages=256)
    world.audit = lambda _: None
    start(world, "new", d, "other")
    clients = [world.submit(prompt(length, number), max_tokens) for number in range(40)]
    world.finish()
    assert clients[0].weights == 1
    assert {client.weights for client in clients} == {0, 1}


def test_a_rollback_makes_the_first_weights_the_newest_again():
    world, _, d = pair(0, num_pages=64)
    start(world, "new", d, "other")
    start(world, "rolled back", d, "same")
    assert world.dispatcher.status()["weights"] == "same"
    assert outdated(world) == {"new"}
    assert weights_of_new_requests(world) == {0}


def test_a_late_worker_with_the_old_weights_is_no_rollback():
    world, p, d = pair(0, num_pages=64)
    start(world, "new", d, "other")
    late = world.start("late", d.shape)
    world.run_until(lambda: world.member(late))
    world.run_for(0.5)
    assert outdated(world) == {p.name, d.name, "late"}


@pytest.mark.parametrize("supervised", [True, False])
@pytest.mark.parametrize("rolled_back", [False, True])
def test_a_new_router_knows_which_weights_are_the_newest(supervised, rolled_back):
    world, p, d = pair(0, num_pages=64)
    start(world, "new", d, "other")
    world.router_weights = "same" if rolled_back else "other"
    world.restart_router(None if supervised else dataclasses.replace(MODEL, weights=None))
    world.run_until(lambda: len(world.dispatcher.workers) == 3)
    assert outdated(world) == ({"new"} if rolled_back else {p.name, d.name})
    assert weights_of_new_requests(world) == {0 if rolled_back else 1}
