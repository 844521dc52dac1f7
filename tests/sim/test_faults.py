"""Faults that servers of this kind have shipped, each staged exactly. `World` checks every token."""

import dataclasses
import itertools

import pytest
from msgspec.structs import replace

from disagg.errors import UnavailableError
from disagg.peer.leases import LEASE_SECONDS
from disagg.peer.pulls import PULL_SECONDS
from disagg.peer.session import ROUTER_PATIENCE
from disagg.protocol import messages as m
from disagg.protocol.phases import ImpossibleEvent
from disagg.protocol.sampling_params import SamplingParams
from disagg.router.dispatch.dispatcher import MAX_STRIKES
from tests.sim.model import VOCABULARY
from tests.sim.staging import cut_off, pair, prompt, restart_on_exit, tamper
from tests.sim.worker import Shape
from tests.sim.world import World

pytestmark = pytest.mark.parametrize("slots", [0, 8], ids=["dense", "hybrid"])


def test_cancel_during_a_transfer_then_kill_the_source_again_and_again(slots):
    world, p, d = pair(slots, num_pages=16)
    for number in range(10):  # each takes a third of the pool
        world.stalls = lambda transfer: transfer.source.alive
        client = world.submit(prompt(20, number))
        world.run_until(lambda: d.transfers)
        world.cancel(client)
        world.run_for(1)
        assert d.manager.pages_in_use
        world.kill(p)
        p = world.start(p.name, p.shape)
        world.run_until(world.idle, limit=1)
    world.stalls = lambda _: False
    world.finish()


def test_the_source_frees_at_once_when_the_receiver_refuses(slots):
    world, p, _ = pair(slots)
    tamper(world, lambda handle: dataclasses.replace(handle, tokens=(0, *handle.tokens[1:])))
    client = world.submit(prompt(3))
    world.run_until(lambda: p.manager.num_leases)
    world.run_until(p.manager.empty, limit=0.01)
    assert world.finish().handoff_failures == 1
    assert client.complete


def test_one_lease_is_renewed_and_ten_newer_ones_expire(slots):
    world, p, _ = pair(slots * 3, num_pages=64)
    world.stalls = lambda _: True
    clients = [world.submit(prompt(6, number)) for number in range(11)]
    world.run_until(lambda: p.manager.num_leases == 11)
    world.run_for(1)
    member = world.member(p)
    leases, send = set(member.leases), member.link.send
    oldest = min(leases)
    member.link.send = lambda message: send(m.Renew([oldest]) if isinstance(message, m.Renew) else message)
    world.run_for(LEASE_SECONDS + 1)
    assert len(leases) == 11
    assert leases & p.granted.keys() == {oldest}
    world.stalls = lambda _: False
    world.finish()
    assert all(client.complete for client in clients)


def test_a_prefix_hit_that_waits_for_pages_loses_no_slot(slots):
    world = World([Shape("decode", num_pages=20, num_slots=slots)])
    (d,) = world.workers.values()
    world.serve(prompt(9), 1)
    hog = world.submit(prompt(40, 1), 30)
    waiter = world.submit(prompt(9) + prompt(50, 2))
    world.run_until(lambda: d.engine.usage().waiting and hog.times)
    while len(hog.times) < 25:
        world.run_for(0.01)
        assert d.manager.slots_in_use <= 2
        assert not waiter.times
    world.finish()
    assert waiter.complete


def test_abandoned_handoffs_are_freed_on_an_idle_source(slots):
    world, p, _ = pair(slots, num_pages=12)
    world.stalls = lambda _: True
    for number in range(6):
        world.submit(prompt(8, number))
    world.run_until(lambda: p.manager.pages_in_use == 12 and not p.steps)
    mend = cut_off(world, p)
    world.run_until(p.manager.empty, limit=max(LEASE_SECONDS, ROUTER_PATIENCE) + 1)
    mend()
    world.stalls = lambda _: False
    world.finish()


def test_a_write_that_lands_after_every_timeout_harms_nobody(slots):
    world, _, d = pair(slots, num_pages=8)
    world.stalls = lambda _: True
    late = world.submit(prompt(8))
    world.run_until(lambda: d.transfers)
    (stalled,) = d.transfers
    world.stalls = lambda transfer: transfer is stalled
    world.cancel(late)
    world.run_for(2 * PULL_SECONDS)
    client = world.submit(prompt(6, 1), 12)
    world.run_until(lambda: len(client.times) == 3)
    world.stalls, world.step_slowdown = lambda _: False, lambda: 10
    world.run_until(lambda: stalled not in d.transfers)
    assert client.open
    world.finish()
    assert client.complete


def test_a_transfer_that_never_ends_is_given_up(slots):
    world, _, d = pair(slots)
    world.stalls = lambda _: True
    client = world.submit(prompt(8))
    world.run_until(lambda: client.complete, limit=PULL_SECONDS + 1)
    assert d.transfers
    world.stalls = lambda _: False
    assert world.finish().handoff_failures == 1


@pytest.mark.parametrize("kind", ["consumed", "expired", "out of range", "from before a restart"])
def test_a_stale_handle_is_refused_and_the_request_recomputed(slots, kind):
    world, p, d = pair(slots, num_pages=8)
    world.stalls = lambda _: kind != "out of range"
    if kind == "out of range":
        tamper(world, lambda handle: dataclasses.replace(handle, pages=(99,)))
    client = world.submit(prompt(3))
    if kind != "out of range":
        world.run_until(lambda: d.transfers)
        (lease,) = p.granted
        if kind == "consumed":
            p.manager.acknowledge(lease)
        elif kind == "expired":
            p.manager.expire(world.now + LEASE_SECONDS + 1)
        else:
            world.kill(p)
            world.run_until(lambda: not world.member(p))
            p = world.start(p.name, p.shape)
            world.run_until(lambda: world.member(p))
        p.granted.clear()
        world.serve(prompt(30, 1), 1)  # recycles every page
        world.stalls = lambda _: False
    counters = world.finish()
    assert client.complete
    assert (counters.handoffs, counters.handoff_failures) == (0, 1)
    assert counters.recomputed_tokens == 3


def test_a_source_that_recycles_pages_under_a_slow_read_poisons_nothing(slots):
    world, p, d = pair(slots, num_pages=16)
    world.block_seconds = lambda _: 0.5
    client = world.submit(prompt(16))
    world.run_until(lambda: client.times and d.transfers)
    world.cancel(client)
    for number in range(1, 4):
        world.serve(prompt(60, number), 1)
    assert d.transfers or d.manager.match(prompt(17)) == 0
    world.block_seconds = lambda _: 0.001
    world.kill(p)
    assert world.serve(prompt(16)).cached_tokens == 0
    world.finish()


@pytest.mark.parametrize("piece", range(5))
def test_a_transfer_that_fails_at_any_piece_is_noticed_promptly_and_publishes_nothing(slots, piece):
    length = 15 if slots else 19  # five pieces: four pages and the state, or five pages
    world, _, d = pair(slots, chunk=32)
    pieces = itertools.count()
    world.breaks = lambda _: next(pieces) == piece
    client = world.submit(prompt(length))
    world.run_until(lambda: world.dispatcher.counters.handoff_failures, limit=0.2)
    assert d.manager.match(prompt(length + 1)) == 0
    world.run_until(lambda: client.complete, limit=0.5)
    world.serve(prompt(length))
    counters = world.finish()
    assert (counters.handoffs, counters.handoff_failures) == (1, 1)


def test_a_frozen_source_leaves_the_receiver_room_to_recompute(slots):
    world, p, d = pair(slots, num_pages=24, one_sided=False)
    world.stalls = lambda _: not p.frozen
    clients = [world.submit(prompt(7, number), 4) for number in range(12)]
    world.run_for(1)
    assert len(d.transfers) >= 4
    p.frozen = True
    world.run_until(lambda: all(client.complete for client in clients), limit=6)
    assert d.transfers
    world.stalls = lambda _: False
    p.thaw()
    world.finish()


@pytest.mark.parametrize("victim", ["prefill-0", "decode-1"])
def test_either_side_restarts_under_load(slots, victim):
    world, *_ = pair(slots)
    restart_on_exit(world)
    clients = [world.submit(prompt(9, number), 12) for number in range(30)]
    for _ in range(3):
        world.run_for(0.3)
        world.kill(world.workers[victim])
    assert world.dispatcher.requests
    before = world.finish().handoffs
    assert all(client.complete for client in clients)
    assert world.dispatcher.counters.handoffs == before + 1


def test_a_pair_recovers_from_a_refused_first_connection(slots):
    world, *_ = pair(slots)
    attempts = itertools.count()
    world.breaks = lambda _: next(attempts) == 0
    for number in range(3):
        world.serve(prompt(3, number))
    counters = world.finish()
    assert (counters.handoffs, counters.handoff_failures) == (2, 1)


def test_a_snapshot_is_skipped_when_every_slot_is_pinned(slots):
    world = World([Shape("decode", num_slots=min(slots, 2))])
    world.submit(prompt(3, 1), 40)
    world.serve(prompt(10))
    # Its own state is kept when it ends, but that covers more than the prompt.
    assert world.serve(prompt(10)).cached_tokens == (0 if slots else 8)
    world.finish()


@pytest.mark.parametrize("small", ["prefill", "decode"])
@pytest.mark.parametrize("policy", ["strict", "adaptive"])
def test_demand_of_many_times_the_pool_is_served_in_order_of_arrival(slots, small, policy):
    shapes = [Shape(role, 8 if role == small else 400, slots) for role in ("prefill", "decode")]
    world = World(shapes, policy=policy)
    clients = [world.submit(prompt(18, number), 12) for number in range(40)]
    assert world.finish().handoff_failures == 0
    assert all(client.complete for client in clients)
    ends = [client.times[-1] for client in clients]
    # With both workers decoding, neighbours may pass each other; nobody falls further behind.
    overtaken = max(sum(later < end for later in ends[i:]) for i, end in enumerate(ends))
    assert overtaken <= (0 if policy == "strict" else 6)


def test_a_prefix_that_was_built_while_others_decoded_is_hit_later(slots):
    world, *_ = pair(slots, num_pages=64)
    for number in range(3):
        world.submit(prompt(5, number + 1), 30)
    world.serve(prompt(21))
    world.run_until(world.idle)
    assert world.serve(prompt(21)).cached_tokens == 20
    world.finish()


@pytest.mark.parametrize("chunks", [0, 1, 2])
def test_nothing_is_emitted_from_a_partial_cache(slots, chunks):
    world, p, d = pair(slots)
    client = world.submit(prompt(30))
    world.kills = lambda worker, _: worker is p and p.computed == chunks * p.shape.chunk
    world.run_until(lambda: not p.alive)
    assert bool(d.manager.pages_in_use) == bool(chunks)
    assert not client.times
    assert world.finish().handoffs == 0
    assert client.complete


def test_prompts_that_share_a_system_prompt_hit_its_end_from_the_third_on(slots):
    world, *_ = pair(slots, num_pages=64)
    hits = [world.serve(prompt(24) + prompt(9, number)).cached_tokens for number in range(1, 6)]
    assert hits[2:] == [24, 24, 24]
    world.finish()


def test_a_long_step_is_not_taken_for_death(slots):
    world, *_ = pair(slots)
    world.step_slowdown = lambda: 3000
    world.serve(prompt(10), 3)
    counters = world.finish()
    assert (counters.handoffs, counters.failovers) == (1, 0)


def test_a_frozen_worker_that_wakes_cannot_emit_and_rejoins(slots):
    world, _, d = pair(slots, num_pages=64)
    client = world.submit(prompt(5), 200)
    world.run_until(lambda: len(client.times) == 5)
    d.frozen = True
    world.run_until(lambda: len(client.times) == 50, limit=5)
    d.thaw()
    assert world.finish().failovers == 1
    assert client.complete
    assert world.member(d)


def test_a_request_that_keeps_killing_workers_is_failed_alone(slots):
    world, *_ = pair(slots)
    restart_on_exit(world)
    world.kills = lambda _, step: any(item.tokens[:1] == [666] and not item.start for item in step.inputs)
    innocent = [world.submit(prompt(5, number), 20) for number in range(3)]
    guilty = world.submit([666, 1, 2])
    innocent += [world.submit(prompt(5, number), 20) for number in range(3, 6)]
    world.finish()
    assert f"{MAX_STRIKES} workers in a row died" in str(guilty.error)
    assert len(world.by_address) == 2 + MAX_STRIKES
    assert all(client.complete for client in innocent)


def test_with_no_worker_a_request_waits_for_a_restart_and_then_fails(slots):
    world, p, d = pair(slots, worker_wait=20)
    patient = world.submit(prompt(5), 30)
    world.run_until(lambda: len(patient.times) == 5)
    world.kill(p)
    world.kill(d)
    world.run_for(19)
    p = world.start(p.name, p.shape)
    world.run_until(lambda: patient.complete, limit=1)
    world.kill(p)
    unlucky = world.submit(prompt(5))
    world.run_for(21)
    assert isinstance(unlucky.error, UnavailableError)
    world.start(d.name, d.shape)
    world.finish()


@pytest.mark.parametrize("n", [1, 3])
def test_a_drain_moves_streams_without_recomputing(slots, n):
    world = World([Shape(role, 256, slots * 2) for role in ("prefill", "decode", "decode")])
    clients = [world.submit(prompt(9, number), 40, n=n) for number in range(4)]
    world.run_until(lambda: all(len(client.times) > 3 * n for client in clients))
    world.drain("decode-1")
    world.run_until(lambda: "decode-1" not in world.workers, limit=0.5)
    counters = world.finish()
    assert all(client.complete for client in clients)
    assert counters.migrations >= 2
    assert (counters.recomputed_tokens, counters.failovers, counters.handoff_failures) == (0, 0, 0)


def test_workers_join_a_restarted_router_with_their_caches(slots):
    world, p, d = pair(slots)
    world.serve(prompt(13))
    client = world.submit(prompt(5, 1), 100)
    world.run_until(lambda: len(client.times) == 5)
    world.restart_router()
    world.run_until(world.idle, limit=3)
    assert client.complete
    assert list(world.workers.values()) == [p, d]
    world.run_until(lambda: world.member(p).cached, limit=0.01)
    assert world.serve(prompt(13)).cached_tokens == 12
    world.finish()


def test_the_eldest_gets_the_only_place_from_a_sequence_that_an_older_lease_keeps_from_growing(slots):
    """The middle request's lease is older than the youngest, so only the eldest's claim can revoke it."""
    world = World([Shape("decode", num_pages=8, num_slots=slots, max_num_seqs=1)])
    (d,) = world.workers.values()
    cut_off(world, d)  # this test plays the router
    params, engine, draws = SamplingParams(max_tokens=20, seed=0), d.engine, []
    d.session._link.send = lambda message: draws.extend(getattr(message, "drawn", ()))

    def order(arrival, length, stop="never"):
        message = m.Order(
            arrival, (0, arrival, arrival), prompt(length, arrival), {0: []}, params, stop, None
        )
        d.post(lambda: engine.handle(message, world.now))

    order(2, 20, "prefill")
    world.run_until(lambda: engine.manager.num_leases and not engine.usage().running)
    order(3, 11)
    world.run_for(0.5)
    assert [ticket for ticket, _, _ in draws] == [2, 3, 3]
    assert (engine.manager.pages_in_use, engine.steps_in_flight) == (8, 0)
    order(1, 4)
    world.run_until(lambda: sum(ticket == 1 for ticket, _, _ in draws) == 20, limit=1)


@pytest.mark.parametrize("fault", ["a token outside the vocabulary", "an order that cannot be read"])
def test_a_worker_fails_one_request_and_serves_the_others(slots, fault):
    world, p, d = pair(slots)
    before = world.submit(prompt(9))
    request = world.submit([1, VOCABULARY])
    if "order" in fault:
        link = world.member(p).link
        send = link.send
        link.send = lambda each: send(
            replace(each, prompt=[1.5]) if getattr(each, "prompt", 0) == request.prompt else each
        )
    after = world.submit(prompt(9, 2))
    assert world.finish().failovers == 0
    assert "cannot serve this request" in str(request.error)
    assert (before.complete, after.complete, p.alive, d.alive) == (True, True, True, True)


def test_a_late_message_is_counted_and_an_impossible_one_raises(slots):
    world, _, d = pair(slots)
    client = world.submit(prompt(5), 100)
    world.run_until(lambda: len(client.times) == 5)
    (ticket,) = world.member(d).jobs
    with pytest.raises(ImpossibleEvent, match="CONFIRM cannot happen in phase RUNNING"):
        d.engine.handle(m.LeaseStatus(ticket, True), world.now)
    with pytest.raises(ImpossibleEvent, match="PULLED cannot happen in phase COMPUTING"):
        world.dispatcher._handle(world.member(d), m.Pulled(ticket, 0, 0, 0, ""), world.now)
    world.run_until(lambda: client.complete)
    d.post(lambda: d.engine.handle(m.LeaseStatus(ticket, True), world.now))
    d.post(lambda: d.engine.outbox.append(m.Pulled(ticket, 0, 0, 0, "")))
    world.run_for(0.1)
    assert world.finish().stale_messages == 2


def test_a_grammar_that_is_slow_holds_up_nobody_and_one_that_fails_fails_alone(slots):
    world, *_ = pair(slots, num_pages=64)
    world.mask_seconds = lambda: 5
    broken = world.submit(prompt(9), 8, n=2, structured_outputs={"grammar": "breaks"})
    world.serve(prompt(9, 1), 20)
    assert not broken.times
    world.finish()
    assert str(broken.error).endswith("its grammar failed: too many items")
