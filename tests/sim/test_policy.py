"""What `--policy adaptive` decides, on workers whose step costs are known."""

import itertools

import pytest

from disagg.peer.leases import LEASE_SECONDS
from disagg.protocol.costs import DEFAULT_STRETCH
from tests.sim.staging import prompt
from tests.sim.worker import COSTS, Shape
from tests.sim.world import World


def cluster(prefill=1, decode=1, *, slots=64, policy="adaptive", **settings):
    roles = ["prefill"] * prefill + ["decode"] * decode
    world = World([Shape(role, 1024, slots, chunk=32) for role in roles], policy=policy, **settings)
    world.audit = lambda _: None  # these pools are too large to recount after every step
    return world


def worst_gap(client, skip=2):
    return max(later - earlier for earlier, later in itertools.pairwise(client.times[skip:]))


def next_turn(client, more):
    return client.prompt + [choice.token for choice in client.expected[0]] + more


@pytest.mark.parametrize("slots", [0, 64])
def test_a_short_suffix_is_prefilled_where_the_cache_is(slots):
    world = cluster(slots=slots)
    first = world.serve(prompt(200), 30)
    before = world.dispatcher.counters.handoffs
    second = world.serve(next_turn(first, [5, 6]))
    assert second.cached_tokens >= 228
    assert world.finish().handoffs == before


@pytest.mark.parametrize("slots", [0, 64])
def test_a_long_next_turn_pulls_the_reply_back_to_a_prefill_worker(slots):
    world = cluster(slots=slots)
    p, _ = world.workers.values()
    first = world.serve(prompt(100), 100)
    stream = world.submit(prompt(40, 1), 400)
    world.run_until(lambda: len(stream.times) > 3)
    before = p.computed
    second = world.serve(next_turn(first, prompt(300, 2)))
    assert second.cached_tokens >= 196
    assert 300 <= p.computed - before <= 304
    assert world.finish().handoff_failures == 0


def test_an_edited_history_reuses_only_what_is_unchanged():
    world = cluster(slots=0)
    history = next_turn(world.serve(prompt(100), 30), [5, 6])
    history[110] += 1
    assert world.serve(history).cached_tokens == 108
    world.finish()


@pytest.mark.parametrize(("prefill", "decode"), [(1, 1), (2, 1), (1, 3), (3, 3)])
def test_no_role_idles_while_the_other_queues(prefill, decode):
    def seconds(policy, length, max_tokens):
        world = cluster(prefill, decode, policy=policy)
        start = world.now
        clients = [world.submit(prompt(length, number), max_tokens) for number in range(48)]
        assert world.finish().handoff_failures == 0
        return max(client.times[-1] for client in clients) - start

    workers = prefill + decode
    for busy, length, max_tokens in ((prefill, 200, 2), (decode, 4, 100)):
        share = seconds("adaptive", length, max_tokens) / seconds("strict", length, max_tokens)
        assert share < busy / workers + 0.2


@pytest.mark.parametrize("target", [30, 50])
def test_prefill_on_a_decode_worker_keeps_its_streams_within_the_target(target):
    world = cluster(itl_target_ms=target)
    _, d = world.workers.values()
    stream = world.submit(prompt(20), 150)
    world.run_until(lambda: len(stream.times) > 3)
    for number in range(1, 9):
        world.submit(prompt(300, number), 1)
    world.finish()
    assert d.computed > 150 + 300
    assert worst_gap(stream) < 1.1 * target / 1000


def test_an_idle_prefill_worker_decodes_and_hands_over_when_a_long_prompt_arrives():
    world = cluster()
    p, _ = world.workers.values()
    streams = [world.submit(prompt(4, number), 200) for number in range(16)]
    world.run_until(lambda: min(len(stream.times) for stream in streams) > 30)
    assert len(world.member(p).jobs) >= 6
    long = world.submit(prompt(600, 99), 1)
    world.run_for(0.3)
    assert [job.request.name for job in world.member(p).jobs.values()] == [long.name]
    counters = world.finish()
    assert (counters.recomputed_tokens, counters.handoff_failures) == (0, 0)


def test_a_lone_stream_borrows_the_idle_core_and_gives_it_back():
    world = cluster(lend_cores=True)
    p, d = world.workers.values()
    stream = world.submit(prompt(4), 200)
    world.run_until(lambda: len(stream.times) > 10)
    assert sorted(len(worker.engine.cores) for worker in (p, d)) == [1, 2]
    for number in (1, 2):
        world.submit(prompt(600, number), 1)
    world.run_for(0.1)
    assert (p.engine.cores, d.engine.cores) == ([0], [1])
    world.finish()


def test_a_long_prompt_joins_the_streams_on_both_cores_within_their_target():
    world = cluster(lend_cores=True)
    p, d = world.workers.values()
    stream = world.submit(prompt(4), 400)
    world.run_until(lambda: len(stream.times) > 10)
    began, long = world.now, world.submit(prompt(600, 1), 1)
    world.run_for(0.1)
    assert not world.member(p).jobs
    assert len(d.engine.cores) == 2
    world.finish()
    assert long.times[0] - began < 600 * COSTS.token  # sooner than one core could compute it
    assert worst_gap(stream) < 1.1 * DEFAULT_STRETCH * COSTS.decode(1, 404)


def test_the_strict_policy_lends_no_core_and_so_spreads_prompts():
    world = cluster(prefill=2, policy="strict", lend_cores=True)
    first, second, _ = world.workers.values()
    world.submit(prompt(600, 1), 1)
    world.run_until(lambda: world.member(first).jobs or world.member(second).jobs)
    began, later = world.now, world.submit(prompt(600, 2), 1)
    world.run_for(0.01)
    assert world.member(first).jobs
    assert world.member(second).jobs
    world.finish()
    assert later.times[0] - began < 600 * COSTS.prefill_token(600) + 20 * COSTS.decode(1, 600)


def test_placement_prefers_the_worker_that_has_the_prefix_and_its_snapshot():
    world = cluster(prefill=3, policy="strict")
    firsts = [world.submit(prompt(101, number)) for number in range(3)]
    world.run_until(world.idle)
    assert len({first.handoff.prefill_pid for first in firsts}) == 3
    for number in (2, 0, 1):
        assert world.serve(prompt(101, number)).cached_tokens == 100
    world.finish()


@pytest.mark.parametrize("length", [300, 400, 500])
def test_a_stream_that_is_handed_off_does_not_wait_behind_a_full_chunk(length):
    world = World([Shape(role, 1024, chunk=256) for role in ("prefill", "decode")], policy="adaptive")
    _, d = world.workers.values()
    stream = world.submit(prompt(length), 20)
    for number in range(1, 9):
        world.submit(prompt(900, number), 1)
    world.run_until(lambda: len(stream.times) == 2)
    assert d.computed > 100  # it was busy with a prompt
    assert stream.times[1] - stream.times[0] < 128 * COSTS.token  # the transfer, and a short step
    assert world.finish().handoff_failures == 0


def test_a_request_whose_leases_keep_expiring_is_computed_where_it_decodes():
    world = cluster(policy="strict")

    def block_seconds(transfer):
        source = transfer.source
        world.after(0, source.post, lambda: source.engine.tick(world.now + LEASE_SECONDS + 1))
        return 0.01

    world.block_seconds = block_seconds
    assert world.serve(prompt(20)).handoff is None
    world.finish()


def test_a_drain_moves_one_stream_at_a_time():
    world = cluster(decode=2, policy="strict")
    streams = [world.submit(prompt(40, number), 200) for number in range(8)]
    world.run_until(lambda: min(len(stream.times) for stream in streams) > 3)
    member, held = world.member(world.workers["decode-1"]), set()
    moved = len(member.jobs)
    world.drain("decode-1")
    world.run_until(lambda: held.add(len(member.leases)) or member.retired)
    assert (moved > 2, held, world.finish().migrations) == (True, {0, 1}, moved)
