"""The real keeper, router and engines, with pools that forget soon."""

import dataclasses
import logging

import pytest

from disagg.protocol.frontend import Attach
from disagg.protocol.messages import UseStores
from disagg.protocol.peers import Numerics
from disagg.router.dispatch.startup import STORE_PATIENCE
from disagg.router.session import ClientSession
from tests.sim.staging import prompt
from tests.sim.worker import MODEL, Shape
from tests.sim.world import World

BOTH = pytest.mark.parametrize("slots", [0, 4], ids=["dense", "hybrid"])
LONG = prompt(42)


def cluster(slots, *, disk_cells=400, store_pages=16, stores=1, **settings):
    shapes = [Shape(role, 16, slots) for role in ("prefill", "decode")]
    return World(shapes + [Shape("store", store_pages, slots, disk_cells=disk_cells)] * stores, **settings)


def serve(world, tokens, *arguments, **params):
    """Returns the tokens that came from a store."""
    before = world.dispatcher.counters.store_hit_tokens
    world.serve(tokens, *arguments, **params)
    world.run_until(world.idle)
    return world.dispatcher.counters.store_hit_tokens - before


def restart(world, *names):
    for name in names or list(world.workers):
        shape = world.workers[name].shape
        world.kill(world.workers[name])
        world.start(name, shape)
    world.run_until(world.idle)
    world.run_for(0.3)


@BOTH
@pytest.mark.parametrize("policy", ["strict", "adaptive"])
def test_prefixes_come_back_from_memory_and_from_disk_and_each_block_is_written_once(slots, policy):
    world = cluster(slots, policy=policy)
    serve(world, LONG)
    restart(world, "prefill-0", "decode-1")
    assert serve(world, LONG) == 40
    for other in range(1, 6):
        serve(world, prompt(42, other))
    restart(world)
    assert [serve(world, LONG, cache_salt="other"), serve(world, LONG)] == [0, 40]
    writes = world.platters["store-2"].writes
    assert len(writes) == len(set(writes)) > 70
    counters = world.finish()
    assert (counters.store_failures, counters.handoff_failures) == (0, 0)


def test_a_store_is_not_listed_before_the_router_knows_what_it_holds():
    world = cluster(0)
    serve(world, LONG)
    store, status = world.workers["store-2"], world.dispatcher.status
    world.kill(store)
    world.run_until(lambda: not status()["stores"])
    world.start("store-2", store.shape)
    world.run_until(lambda: status()["stores"])
    assert len(world.dispatcher.stores[0].cached) >= 10


@pytest.mark.parametrize("store_comes", [True, False])
def test_a_server_starts_when_the_store_that_waits_for_it_has_joined_or_is_given_up(store_comes, caplog):
    world = cluster(0)
    serve(world, LONG)
    shapes = {name: each.shape for name, each in world.workers.items()}
    for each in list(world.workers.values()):
        world.kill(each)
    world.restart_router(MODEL)
    waiting = world.start_frontend()  # as a store asks for the form of the blocks
    waiting.session = ClientSession(Attach("", MODEL, store="store-2"), 60, world.rng, world.now)
    world.run_for(2 * STORE_PATIENCE)
    world.start("decode-1", shapes["decode-1"])
    world.run_for(STORE_PATIENCE / 2)
    session = world.frontends[0].session
    assert session.state.workers
    assert session.state.starting
    if store_comes:
        world.start("store-2", shapes["store-2"])
    world.run_until(lambda: not session.state.starting, limit=STORE_PATIENCE)
    assert serve(world, LONG) == (40 if store_comes else 0)
    assert ("store store-2 has not joined" in caplog.text) != store_comes


@pytest.mark.parametrize("store_restarts", [True, False])
def test_a_store_that_another_instruction_set_filled_is_read_and_warned_of(store_restarts, caplog):
    world = cluster(0)
    serve(world, LONG)
    restart(world)
    assert "tokens can differ" not in caplog.text
    shape = world.workers["decode-1"].shape
    for name in ("prefill-0", "decode-1"):
        world.kill(world.workers[name])
    world.run_until(lambda: not world.dispatcher.workers)
    world.start("newer", dataclasses.replace(shape, isa="avx512"))
    restart(world, "store-2" if store_restarts else "newer")
    assert (
        "newer uses avx512 and store store-2 was filled with avx2, so their tokens can differ" in caplog.text
    )
    assert serve(world, LONG) == 40


@pytest.mark.parametrize(
    ("numerics", "named"),
    [
        (Numerics("slow", "avx2", 1), "the slow kernels"),
        (Numerics("hash", "avx2", 2), "size 2"),
        (Numerics(), "kernels that an earlier release did not record"),
    ],
)
def test_other_numerics_in_a_folder_are_named(numerics, named, caplog):
    world = cluster(0)
    world.platters["store-2"].filled_by.append(numerics)
    restart(world, "store-2")
    assert f"store store-2 was filled with {named}, so their tokens can differ" in caplog.text


def test_a_store_follows_the_forms_of_workers_that_join_later():
    world = cluster(0)
    store = world.member(world.workers["store-2"])
    assert not store.two_forms
    later = world.start("later", Shape("decode", 16, two_forms=True))
    world.run_for(1)
    assert store.two_forms
    world.kill(later)
    world.run_for(1)
    assert not store.two_forms


def test_a_hit_ends_where_both_pages_and_state_exist():
    world = cluster(4)
    serve(world, LONG[:22], 1)
    serve(world, LONG, 1)
    platter = world.platters["store-2"]
    last = {block.after for block in platter.index.values()} - {b""}
    assert len(last) == 2
    deepest = platter.writes[-2:]
    platter.index = {key: block for key, block in platter.index.items() if key not in deepest}
    restart(world)
    assert serve(world, LONG) == 22
    world.finish()


@BOTH
def test_the_disk_stays_within_its_size_and_keeps_what_was_used_last(slots):
    world = cluster(slots, disk_cells=50)
    for other in range(1, 8):
        serve(world, LONG, 1)
        serve(world, prompt(42, other), 1)
    assert max(world.platters["store-2"].cells) < 50
    restart(world)
    assert [serve(world, each, 1) for each in (prompt(42, 7), LONG, prompt(42, 1))] == [40, 40, 0]
    writes = world.platters["store-2"].writes
    assert writes.count(writes[0]) == 1


@BOTH
def test_one_computation_mends_a_prefix_however_much_of_it_is_damaged(slots):
    world = cluster(slots)
    serve(world, LONG)
    restart(world)
    world.platters["store-2"].cells.clear()
    assert serve(world, LONG) == 0
    restart(world)
    assert serve(world, LONG) == 40


@BOTH
def test_a_burst_of_more_prefixes_than_the_store_has_memory_for_all_hit(slots):
    world, prompts = cluster(slots, store_pages=32), [prompt(42, other) for other in range(12)]
    for each in prompts:
        serve(world, each, 1)
    restart(world)
    for each in prompts:
        world.submit(each, 1)
    counters = world.finish()
    assert (counters.store_hit_tokens, counters.store_failures) == (12 * 40, 0)


def test_a_prompt_does_not_wait_for_a_slow_disk_while_a_stream_runs():
    def first_token(disk_seconds):
        world = World([Shape("decode", 256, chunk=64), Shape("store", 64, disk_cells=4000)])
        world.audit, world.disk_seconds = lambda _: None, lambda: disk_seconds
        for other in range(9):
            world.serve(prompt(100, other), 1)
        world.submit(prompt(5, 98), 600)
        world.step_slowdown = lambda: 5
        world.run_for(1)
        began = world.now
        return world.serve(prompt(320, 77), 1).times[0] - began

    assert first_token(60) < first_token(0.003) + 0.6


def test_a_prefix_that_is_too_long_for_the_store_is_named(caplog):
    world = cluster(0, store_pages=8)
    serve(world, LONG, 1)
    assert "a prefix of 40 tokens is not kept" in caplog.text


@BOTH
def test_a_failover_reads_the_store(slots):
    world = cluster(slots)
    client = world.submit(LONG, 20)
    world.run_until(lambda: len(client.times) == 10)
    restart(world, "prefill-0", "decode-1")
    counters = world.finish()
    assert (counters.failovers, counters.store_hit_tokens) == (1, 40)


@BOTH
def test_a_draining_worker_saves_what_it_cached_before_there_was_a_store(slots):
    world = World([Shape("decode", 32, slots)])
    serve(world, LONG)
    world.start("store", Shape("store", 32, slots))
    world.run_until(world.idle)
    world.drain("decode-0")
    world.run_until(lambda: "decode-0" not in world.workers)
    world.start("decode-0", Shape("decode", 32, slots))
    world.run_until(world.idle)
    assert serve(world, LONG) == 40


@BOTH
def test_a_migrating_stream_is_saved_only_once_it_has_moved(slots):
    world = World([Shape(role, 64, slots) for role in ("decode", "decode", "store")])
    client = world.submit(prompt(3), 100)
    world.run_until(lambda: len(client.times) > 30)
    [source] = [worker.info.id for worker in world.dispatcher.workers if worker.jobs]
    engine, counters, leases = world.workers[source].engine, world.dispatcher.counters, {0}
    world.drain(source)
    world.run_until(lambda: leases.add(engine.manager.num_leases) or counters.migrations)
    assert max(leases) == 1
    world.finish()
    restart(world, "decode-1" if source == "decode-0" else "decode-0")
    answer = [each.token for each in client.received[0]]
    assert serve(world, prompt(3) + answer) == (102 if slots else 100)


def test_two_stores_divide_the_prefixes():
    world = cluster(0, stores=2)
    for other in range(12):
        serve(world, prompt(42, other), 1)
    first, second = (set(platter.writes) for platter in world.platters.values())
    assert (len(first) + len(second), bool(first), bool(second), first & second) == (120, True, True, set())


@BOTH
@pytest.mark.parametrize("fault", ["slow disk", "frozen", "killed", "lost block"])
def test_a_fault_of_the_store_costs_only_time(slots, fault, caplog):
    world = cluster(slots)
    serve(world, LONG)
    restart(world)
    store = world.workers["store-2"]
    world.disk_seconds = lambda: 20 if fault == "slow disk" else 0.2
    store.frozen = fault == "frozen"
    if fault == "killed":
        world.after(0.1, world.kill, store)
    if fault == "lost block":
        del store.platter.cells[0]
    began, caplog.handler.level = world.now, logging.WARNING
    world.serve(LONG)
    assert world.now - began < 1.5
    store.thaw()
    counters = world.finish()
    assert (counters.store_hit_tokens, counters.handoff_failures, counters.failovers) == (0, 0, 0)
    assert counters.store_failures == (fault != "lost block")


def test_a_frozen_store_keeps_no_memory_from_requests():
    world = cluster(1)
    world.workers["store-2"].frozen = True
    began = world.now
    for other in range(3):
        world.serve(prompt(42, other))
    assert world.now - began < 5


def test_a_slow_store_is_passed_over_and_later_tried_again():
    world = cluster(0, store_pages=11)
    for other in range(3):
        serve(world, prompt(42, other), 1)
    restart(world)
    world.disk_seconds = lambda: 1
    assert [serve(world, prompt(42, other), 1) for other in range(2)] == [0, 0]
    assert world.dispatcher.counters.store_failures == 1
    world.disk_seconds = lambda: 0.003
    world.run_for(120)
    assert serve(world, prompt(42, 2), 1) == 40


def test_a_full_disk_stops_the_growth_and_not_the_store():
    world = cluster(0)
    world.disk_is_full = lambda move: max(move.block.cells) >= 25
    for other in range(6):
        serve(world, prompt(42, other), 1)
    assert world.dispatcher.stores[0].disk.errors == 1
    restart(world)
    assert serve(world, prompt(42, 5), 1) == 40


def test_a_state_that_a_step_is_still_copying_is_not_cached_for_a_peer_to_pull():
    """A sample is cancelled while it waits for its mask, and a step copies the prompt's state for it."""
    world = World([Shape("decode", 32, 2), Shape("store", 32, 8)])
    worker, delays = world.workers["decode-0"], iter([0])
    world.mask_seconds = lambda: next(delays, 1)
    worker.post(lambda: worker.engine.handle(UseStores(False), world.now))  # an offer would hold a slot
    client = world.submit(range(6), n=2, structured_outputs={"grammar": "any"})
    world.run_until(lambda: any(step.copies and not step.num_sequences for step in worker.steps))
    worker.post(lambda: worker.engine.handle(UseStores(True), world.now))
    world.cancel(client, 0)
    world.finish()
