"""Loading and unloading adapters, their slots on a worker, and where their requests go."""

import contextlib
import dataclasses

import pytest

from cache_manager import OutOfPages
from disagg.protocol import frontend as f
from disagg.router.dispatch import proposals
from disagg.router.dispatch.changes import LINGER_SECONDS, RECOVERY_SECONDS
from tests.sim.operator import INVALID, bundle, load
from tests.sim.staging import pair, prompt, stream
from tests.sim.worker import Shape
from tests.sim.world import World


def loaded(world, *numbers):
    """Loads an adapter for each number, which is its digest."""
    for number in numbers:
        assert world.answer(load(world.frontends[0], f"adapter {number}", number)).refusal is None
    return world


def single(adapter_slots, adapters, **shape):
    world = World([Shape("decode", 256, adapter_slots=adapter_slots, **shape)])
    return loaded(world, *range(1, adapters + 1)), world.workers["decode-0"]


@pytest.mark.parametrize("slots", [0, 8], ids=["dense", "hybrid"])
def test_a_prefix_is_shared_by_an_adapters_content_and_not_by_its_name(slots):
    world = loaded(pair(slots, num_pages=64, adapter_slots=2)[0], 1)
    world.serve(prompt(21))
    assert world.serve(prompt(21), adapter="1").cached_tokens == 0
    world.change(f.UnloadAdapter, "adapter 1")
    world.answer(load(world.frontends[0], "adapter 1", 2))
    assert world.serve(prompt(21), adapter="2").cached_tokens == 0
    world.answer(load(world.frontends[0], "another name", 1))
    assert world.serve(prompt(21), adapter="1").cached_tokens == 20
    assert world.finish().handoffs == 4


def test_loading_and_unloading_disturb_no_running_request():
    world = loaded(pair(0, num_pages=64, adapter_slots=2)[0], 1)
    clients = [stream(world, 80), stream(world, 80, adapter="1")]
    loaded(world, 2)
    world.change(f.UnloadAdapter, "adapter 1")
    assert all(client.open for client in clients)
    assert world.dispatcher.status()["adapters"] == ["adapter 2"]
    assert world.finish().recomputed_tokens == 0
    assert all(client.complete for client in clients)
    world.run_until(world.agrees)
    assert [worker.shelf for worker in world.workers.values()] == [{bundle(2)}] * 2


@pytest.mark.parametrize("router_dies", [False, True])
def test_an_unloaded_adapter_waits_for_a_client_that_is_not_reading(router_dies):
    world, _ = single(1, 1)
    client = stream(world, adapter="1")
    world.pause(client, 2 * RECOVERY_SECONDS)
    world.change(f.UnloadAdapter, "adapter 1")
    if router_dies:
        world.restart_router()
    world.finish()
    assert client.complete


def test_a_request_for_an_adapter_that_is_gone_fails_by_name():
    world, _ = single(1, 1)
    world.change(f.UnloadAdapter, "adapter 1")
    world.serve(prompt(5), adapter="1")  # its front end may have resolved the name just before
    world.run_for(LINGER_SECONDS + 1)
    client = world.submit(prompt(5), adapter="1")
    world.finish()
    assert str(client.error) == "the adapter 'adapter 1' has been unloaded or replaced"


def test_refusals_name_their_cause(monkeypatch):
    world, worker = single(1, 1)
    frontend = world.frontends[0]
    assert "already been loaded" in world.answer(load(frontend, "adapter 1", 2)).refusal
    assert "no adapter is named 'x'" in world.answer(frontend.ask(f.UnloadAdapter, "x")).refusal
    assert (
        "the adapter 'x': bundle 3 does not fit"
        in world.answer(load(frontend, "x", 3, nbytes=INVALID)).refusal
    )
    monkeypatch.setattr(proposals, "MAX_ADAPTERS", 1)
    assert "at most 1 adapters" in world.answer(load(frontend, "x", 4)).refusal
    assert worker.shelf == {bundle(1)}
    world, _, _ = pair(0)
    assert "--enable-lora" in world.answer(load(world.frontends[0], "x", 1)).refusal


def test_a_restarted_front_end_does_not_bring_back_an_unloaded_adapter():
    world, _ = single(1, 0)
    world.answer(load(world.frontends[0], "a", 1, at_start=True))
    world.change(f.UnloadAdapter, "a")
    world.restart_router()
    assert world.answer(load(world.start_frontend(), "a", 1, at_start=True)).refusal is None
    assert world.dispatcher.status()["adapters"] == []


def test_only_workers_with_slots_get_an_adapter_and_its_requests():
    world = loaded(World([Shape("prefill"), Shape("decode", adapter_slots=1)]), 1)
    assert list(world.serve(prompt(9), adapter="1").timeline.workers) == ["decode-1"]
    assert not world.workers["prefill-0"].shelf


def test_a_worker_that_joins_gets_the_adapters_from_another_worker():
    world, first = single(1, 2)
    world.kill_frontend(world.frontends[0])
    second = world.start("second", first.shape)
    world.run_until(lambda: len(second.state.adapters) == 2)
    world.kill(first)
    world.start_frontend()
    world.serve(prompt(9), adapter="2")


def test_a_joining_worker_that_cannot_take_an_adapter_is_refused_with_the_reason():
    world, first = single(1, 1)
    small = world.start("small", dataclasses.replace(first.shape, max_bundle=50))
    world.serve(prompt(9), 100)
    world.run_until(lambda: not small.alive)
    assert "bundle 1 does not fit the model" in small.session.refusal
    assert small.computed == 0


def test_adapters_that_no_process_holds_any_more_can_be_unloaded():
    world, first = single(1, 2)
    world.kill(first)
    world.kill_frontend(world.frontends[0])
    world.start_frontend()
    second = world.start("second", first.shape)
    world.run_for(30)
    assert second.alive
    assert world.dispatcher.status()["workers"][0]["stuck_because"] == "no source has bundle 2"
    assert world.frontends[0].session.state.workers["second"].stuck
    world.change(f.UnloadAdapter, "adapter 1")
    world.change(f.UnloadAdapter, "adapter 2")
    world.finish()


def test_the_least_recently_used_slot_is_loaded_again():
    world, worker = single(2, 3)
    for adapter in "1213":
        world.serve(prompt(5), adapter=adapter)
    assert worker.adapter_loads == 3
    assert world.dispatcher.status()["workers"][0]["adapters_in_slots"] == ["adapter 1", "adapter 3"]


@pytest.mark.parametrize("depth", [1, 2])
def test_a_flow_of_requests_for_loaded_adapters_starves_no_other(depth):
    world, _ = single(2, 3, depth=depth)
    for number in range(60):
        world.after(0.05 * number, lambda n=number: world.submit(prompt(5, n), 20, adapter=str(1 + n % 2)))
    world.run_for(0.3)
    late = world.serve(prompt(5), 2, adapter="3")
    assert len(world.clients) < 40
    world.run_for(3)
    assert world.finish().preemptions == 0
    assert late.complete


def test_a_request_that_waits_for_a_slot_holds_up_no_request_without_an_adapter():
    world, _ = single(1, 2)
    holder, waiter = stream(world, 100, adapter="1"), world.submit(prompt(5), adapter="2")
    world.serve(prompt(5))
    assert holder.open
    assert not waiter.times
    world.finish()


@pytest.mark.parametrize("depth", [1, 2])
def test_an_urgent_request_takes_the_slot_of_a_less_urgent_one(depth):
    world, _ = single(1, 2, depth=depth)
    holder = stream(world, 100, adapter="1", n=2)
    world.serve(prompt(5), adapter="2", priority=-1)
    assert holder.open == {0, 1}
    world.finish()
    assert holder.complete


def with_a_frozen_prefiller():
    """Returns a world with two adapters, and its workers. Each has one slot, and the first is frozen."""
    shapes = [Shape(role, 64, adapter_slots=1) for role in ("prefill", "prefill", "decode")]
    world = loaded(World(shapes, worker_timeout=60), 1, 2)
    world.workers["prefill-0"].frozen = True
    return world, world.workers.values()


def test_a_receiver_whose_source_has_stalled_gives_its_slot_to_an_elder():
    world, (first, second, decoder) = with_a_frozen_prefiller()
    elder = world.submit(prompt(9), adapter="1")
    young = world.submit(prompt(100, 1), adapter="2")
    world.run_until(lambda: decoder.engine.slots.adapters == ["2"])
    second.frozen = True
    first.thaw()
    world.run_until(lambda: elder.complete, limit=2)
    second.thaw()
    assert world.finish().handoff_failures == 0
    assert young.complete


def test_a_slots_holder_that_lacks_memory_gives_its_slot_to_an_elder():
    world, (first, _, decoder) = with_a_frozen_prefiller()
    elder = world.submit(prompt(5), 3, adapter="1")
    young = world.submit(prompt(40, 1), 100, adapter="2")
    world.run_until(lambda: len(young.times) > 2)
    with contextlib.ExitStack() as taken:
        with contextlib.suppress(OutOfPages):
            for variant in range(64):
                taken.enter_context(decoder.manager.acquire(prompt(3, variant)))
        first.thaw()
        world.run_until(lambda: elder.complete, limit=2)
        assert young.open
    world.finish()
    assert young.complete


def test_a_request_goes_to_the_worker_that_has_its_adapter_in_a_slot():
    world = loaded(World([Shape("decode", 64, adapter_slots=1)] * 2), 1, 2)
    first = [stream(world, adapter=adapter) for adapter in "12"]
    world.run_until(world.idle)
    for variant, adapter in enumerate("2121", 1):
        client = world.serve(prompt(9, variant), adapter=adapter)
        assert client.timeline.workers.keys() == first[int(adapter) - 1].timeline.workers.keys()
    assert [worker.adapter_loads for worker in world.workers.values()] == [1, 1]
