"""Pauses, sleep, resets of the caches, and an operator's abort."""

import pytest

from disagg.errors import UnavailableError
from disagg.protocol import frontend as f
from disagg.protocol.images import TowerInfo
from disagg.protocol.messages import PeerGone
from disagg.worker.engine import engine
from tests.sim.images import picture
from tests.sim.operator import load, update
from tests.sim.staging import pair, prompt, stream
from tests.sim.worker import Shape
from tests.sim.world import World


def states(world):
    return {worker["state"] for worker in world.dispatcher.status()["workers"]}


def assert_refused(world):
    client = world.submit(prompt(5))
    world.run_until(lambda: client.error)
    assert isinstance(client.error, UnavailableError)
    assert "paused" in str(client.error)


@pytest.mark.parametrize("router_dies", [False, True])
def test_a_pause_that_keeps_holds_old_and_new_requests_without_a_timeout(router_dies):
    world, _, _ = pair(0, worker_wait=2)
    old = stream(world)
    world.change(f.Pause, "keep", False)
    tokens, new = len(old.times), world.submit(prompt(5))
    if router_dies:
        world.restart_router()
    world.run_for(5)
    assert states(world) == {"paused"}
    assert len(old.times) == tokens
    assert not new.times
    world.change(f.Resume)
    world.finish()
    assert old.complete
    assert new.complete


def test_a_pause_that_aborts_ends_every_request_with_its_tokens_and_refuses_new_ones():
    world, _, _ = pair(0)
    running, unread = stream(world, n=2), stream(world)
    world.pause(unread, 10)
    world.change(f.Pause, "abort", True)
    assert running.aborted
    assert unread.aborted
    assert_refused(world)
    world.change(f.Resume)
    world.finish()


def test_a_pause_that_waits_is_answered_when_the_requests_have_finished():
    world, _, _ = pair(0)
    client = stream(world)
    asked = world.frontends[0].ask(f.Pause, "wait", True)
    assert_refused(world)
    assert client.open
    world.answer(asked)
    assert client.complete
    assert_refused(world)


def test_a_pause_does_not_wait_for_ever_for_a_request_that_no_worker_can_serve():
    world, p, d = pair(0, worker_wait=2)
    client = stream(world)
    world.kill(p)
    world.kill(d)
    world.change(f.Pause, "wait", True)
    assert "no worker could serve" in str(client.error)


@pytest.mark.parametrize(("clear_cache", "cached"), [(False, 20), (True, 0)])
def test_a_pause_clears_the_caches_if_asked(clear_cache, cached):
    world, _, _ = pair(0)
    world.serve(prompt(21))
    world.change(f.Pause, "keep", clear_cache)
    world.change(f.Resume)
    assert world.serve(prompt(21)).cached_tokens == cached


@pytest.mark.parametrize("slots", [0, 8], ids=["dense", "hybrid"])
def test_a_reset_empties_the_workers_and_hides_what_the_store_has(monkeypatch, slots):
    monkeypatch.setattr(engine, "_EVICTIONS_AT_ONCE", 2)
    world = World([Shape(role, 64, slots, tower=TowerInfo(1, 20)) for role in ("decode", "store")])
    worker, items = world.workers["decode-0"], [picture(1), *prompt(21)]
    world.serve(items)
    world.run_until(lambda: world.idle() and world.dispatcher.stores[0].cached)
    assert world.change(f.ResetCaches, False) is True
    assert not list(worker.manager.prefixes())
    assert not worker.memory.tower.kept
    assert not world.member(worker).cached
    assert world.serve(items).cached_tokens == 0


def test_running_requests_prevent_a_reset_unless_they_are_to_be_computed_again():
    world, _, _ = pair(0)
    client = stream(world)
    assert world.change(f.ResetCaches, False) is False
    assert world.dispatcher.counters.recomputed_tokens == 0
    assert world.change(f.ResetCaches, True) is True
    assert world.finish().recomputed_tokens > 9
    assert client.complete


@pytest.mark.parametrize("mode", ["abort", "wait", "keep"])
def test_requests_wait_during_sleep_and_wake_under_the_weights_that_came_meanwhile(mode):
    world, p, d = pair(4, adapter_slots=1, worker_wait=2)
    world.answer(load(world.frontends[0], "a", 1))
    old = stream(world, adapter="1")
    asked = world.frontends[0].ask(f.Sleep, 2, mode)
    world.run_for(0.1)
    new = world.submit(prompt(9), adapter="1")
    world.answer(asked)
    assert states(world) == {"asleep"}
    assert old.aborted == (mode == "abort")
    assert old.complete == (mode == "wait")
    world.answer(update(world.frontends[0], 7))
    world.kill(p)
    world.start(p.name, p.shape)
    world.run_for(5)
    assert not new.times
    world.change(f.WakeUp)
    assert world.finish().handoff_failures == 0
    assert new.versions == {0: [("7", 0)]}
    assert d.name in new.timeline.workers
    assert old.complete == (mode != "abort")


def test_a_worker_ends_the_lease_of_an_offer_before_it_sleeps():
    world = World([Shape("decode"), Shape("store", 64)])
    worker = world.workers["decode-0"]
    world.delays = lambda peer, frame: [0.05 if peer is worker else 0.001]
    world.frontends[0].ask(f.Sleep, 1, "keep")
    world.run_until(lambda: world.dispatcher.changes.state.sleep_level)
    with worker.manager.acquire(prompt(9)) as allocation:
        allocation.mark_computed(9)
        allocation.publish()
    worker.post(worker.engine.retire)
    assert worker.granted
    world.run_until(world.agrees)
    assert not worker.granted


def test_peers_forget_the_pool_of_a_sleeping_worker_and_pull_from_its_next_one(monkeypatch):
    world, p, d = pair(0)
    actions, address = [], p.address
    monkeypatch.setattr(d, "perform", actions.append)
    world.change(f.Sleep, 1, "abort")
    assert actions == [PeerGone([address])]
    monkeypatch.undo()
    world.change(f.WakeUp)
    assert p.address != address
    assert world.serve(prompt(9)).handoff


def test_an_operator_aborts_requests_by_name():
    world, _, _ = pair(0)
    first, second = stream(world), stream(world)
    assert world.change(f.AbortRequests, [first.name, "unknown"]) == 1
    world.finish()
    assert first.aborted
    assert second.complete
