"""Prompts with images: what is pulled and encoded, when, and what a fault costs."""

import itertools

import pytest
from msgspec.structs import replace

from disagg.errors import DisaggError, InvalidRequestError
from disagg.protocol.costs import DEFAULT_STRETCH
from disagg.protocol.images import FIRST_IMAGE_TOKEN, TowerInfo
from disagg.worker.engine.pixel_pulls import PIXELS_PATIENCE
from tests.sim.images import picture
from tests.sim.model import Forms
from tests.sim.staging import prompt
from tests.sim.worker import COSTS, TOWER_SECONDS, Shape
from tests.sim.world import World

TOWER = TowerInfo(passes=4, capacity=24, band=8)
QUESTION = [1, 2, picture(1, 8), 3, picture(2, 8), 4, 5]


def cluster(*roles, tower=TOWER, forms=None, itl_target_ms=None, **shape):
    shapes = [Shape(role, **{"num_pages": 128, "tower": tower} | shape) for role in roles]
    world = World(shapes, forms=forms, itl_target_ms=itl_target_ms)
    return world, *world.workers.values()


def begins(worker):
    return worker.memory.tower.begins


@pytest.mark.parametrize("slots", [0, 8])
def test_a_hand_off_needs_neither_pixels_nor_the_tower(slots):
    world, prefill, decode = cluster("prefill", "decode", num_slots=slots)
    world.serve(QUESTION)
    assert prefill.pulled_images == begins(prefill) == 2
    assert decode.pulled_images == begins(decode) == 0
    counters = world.finish()
    assert counters.handoffs == 1
    assert counters.handoff_failures == 0


def test_a_prefix_hit_needs_no_pixels_even_if_the_embeddings_are_gone():
    world, worker = cluster("decode", tower=TowerInfo(4, 8))
    world.serve(QUESTION)
    world.serve([picture(3, 8), 1])
    assert world.serve([*QUESTION, 6]).cached_tokens == 20
    assert worker.pulled_images == 3


def test_embeddings_are_reused_under_another_prefix():
    world, worker = cluster("decode")
    world.serve(QUESTION)
    assert world.serve([9, picture(2, 8), picture(1, 8), picture(2, 8)]).cached_tokens == 0
    assert worker.pulled_images == begins(worker) == 2


@pytest.mark.parametrize("again", [[*QUESTION[:-2], 6, 7], [9, *QUESTION]], ids=["question", "prefix"])
def test_a_request_waits_a_little_for_the_worker_that_has_its_embeddings(again):
    world, *workers = cluster("prefill", "prefill", "decode", tower=TowerInfo(40, 24), chunk=32)
    world.serve(QUESTION)
    ahead = world.submit([8, 8, picture(2, 8), *prompt(12)])
    world.serve(again)
    world.finish()
    assert ahead.complete
    assert sum(map(begins, workers)) == 2


def test_text_goes_around_a_worker_whose_tower_is_busy():
    world, *_ = cluster("prefill", "prefill", "decode", tower=TowerInfo(100, 24), chunk=64)
    world.serve([picture(9, 2), 1])  # so that the tower's cost is known
    world.run_for(1)
    world.submit([picture(1, 8), 1])
    world.submit(prompt(14))
    world.submit(prompt(12, 1))
    world.run_until(lambda: sum(len(each.jobs) for each in world.dispatcher.workers) >= 3)
    [busy] = [each for each in world.dispatcher.workers if any(job.tower_work for job in each.jobs.values())]
    assert len(busy.jobs) == 1


def test_embeddings_are_not_shared_between_salts():
    world, worker = cluster("decode", tower=TowerInfo(4, 64))
    world.serve(QUESTION, cache_salt="ours")
    world.serve(QUESTION, cache_salt="theirs")
    assert begins(worker) == 4


def test_embeddings_are_not_shared_without_prefix_caching():
    world, worker = cluster("decode", tower=TowerInfo(4, 64), prefix_caching=False)
    world.serve(QUESTION)
    world.serve(QUESTION)
    assert begins(worker) == 4


def test_the_least_recently_used_embeddings_go_first():
    world, worker = cluster("decode")
    for turn, number in enumerate([1, 2, 3, 1, 4, 1, 3]):
        world.serve([turn, picture(number, 8)])
    assert begins(worker) == 4
    world.serve([9, picture(2, 8)])
    assert begins(worker) == 5


def test_concurrent_requests_encode_an_image_once():
    world, worker = cluster("decode")
    clients = [world.submit([first, picture(1, 8), 2], n=2) for first in range(4)]
    world.finish()
    assert all(client.complete for client in clients)
    assert begins(worker) == 1


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize(("forms", "capacity"), [(Forms(), 6), (Forms(True, 8), 18)])
def test_prompts_with_more_image_tokens_than_the_capacity_all_advance(forms, capacity, depth):
    tower = TowerInfo(3, capacity)
    world, worker = cluster("decode", tower=tower, forms=forms, num_slots=8, depth=depth, chunk=16)
    clients = [world.submit([1, *(picture(10 * each + n, 6) for n in range(10))]) for each in range(4)]
    world.finish()
    assert all(client.complete for client in clients)
    assert begins(worker) <= 44  # hardly any of the 40 images is dropped before it is used


def test_a_long_prompt_is_not_starved_by_a_flood_of_short_ones():
    world, _ = cluster("decode", tower=TowerInfo(4, 6), num_pages=512)
    long = world.submit([picture(n, 6) for n in range(10)])
    for number in range(100, 300):
        world.after((number - 100) * 0.02, world.submit, [picture(number, 6)], 1)
    world.run_for(3)
    assert long.complete


def test_a_short_text_does_not_wait_for_the_tower():
    world, worker = cluster("decode", tower=TowerInfo(200, 24), itl_target_ms=30, chunk=32)
    stream = world.submit(prompt(4), 300)
    world.run_until(lambda: stream.times)
    pictured = world.submit([picture(1, 8), 1])
    world.run_until(lambda: begins(worker))
    world.serve(prompt(6, 1), 1)
    assert not pictured.times


def test_a_bidirectional_image_is_one_chunk_however_tight_the_gap():
    world, _ = cluster("decode", tower=TowerInfo(4, 24, bidirectional=True), itl_target_ms=1)
    stream = world.submit(prompt(4), 100)
    world.run_until(lambda: stream.times)
    world.serve(QUESTION)
    assert stream.open


def test_the_tower_keeps_a_streams_gap_and_learns_its_cost():
    world, worker = cluster("decode", tower=TowerInfo(40, 24), itl_target_ms=50, chunk=32, num_pages=256)
    stream = world.submit(prompt(4), 300)
    world.run_until(lambda: stream.times)
    world.serve([picture(n, 4) for n in range(12)], 1)
    gaps = [later - earlier for earlier, later in itertools.pairwise(stream.times)]
    assert stream.open
    assert max(gaps[8:]) < 0.05 * 1.15
    learned = worker.engine.embeddings.costs.seconds(worker.shape.tower.pieces(4))
    assert learned == pytest.approx(40 * 4 * TOWER_SECONDS, rel=0.1)
    assert worker.engine.costs.token == pytest.approx(COSTS.token, rel=0.1)


def test_a_pass_that_is_longer_than_the_gap_is_cut():
    tokens = round(0.2 / TOWER_SECONDS)
    world, _ = cluster(
        "decode", tower=TowerInfo(2, tokens, band=2), itl_target_ms=50, chunk=32, num_pages=512
    )
    stream = world.submit(prompt(4), 200)
    world.run_until(lambda: stream.times)
    world.serve([picture(1, tokens), 1], 1)
    assert stream.open
    assert max(later - earlier for earlier, later in itertools.pairwise(stream.times)) < 0.05 * 1.15


def test_the_tower_keeps_a_streams_gap_on_an_unpaced_worker():
    world, _ = cluster("decode", tower=TowerInfo(100, 24), chunk=64)
    world.serve([picture(n, 2) for n in range(2, 10)], 1)  # so that the tower's cost is known
    stream = world.submit(prompt(4), 100)
    world.run_until(lambda: stream.times)
    world.serve([picture(1, 2)], 1)
    gaps = [later - earlier for earlier, later in itertools.pairwise(stream.times)]
    assert stream.open
    assert max(gaps) < 1.1 * DEFAULT_STRETCH * COSTS.decode(1, 100)


def test_a_failover_pulls_the_pixels_again():
    world, prefill, decode = cluster("prefill", "decode")
    client = world.submit(QUESTION, 20)
    world.run_until(lambda: len(client.times) > 5)
    world.kill(prefill)
    world.kill(decode)
    spare = world.start("spare", decode.shape)
    world.finish()
    assert client.complete
    assert spare.pulled_images == 2


def test_a_preempted_sequence_pulls_the_pixels_again():
    world, worker = cluster("decode", tower=TowerInfo(2, 8), num_pages=12)
    clients = [world.submit([picture(each, 8), picture(10 + each, 8)], 30) for each in range(2)]
    assert world.finish().preemptions > 0
    assert all(client.complete for client in clients)
    assert worker.pulled_images > 4


def test_a_request_outlives_its_router_and_a_pause():
    world, worker = cluster("decode", tower=TowerInfo(50, 24))
    client = world.submit(QUESTION)
    world.run_until(lambda: begins(worker))
    world.restart_router()
    world.run_until(lambda: begins(worker) > 1)
    world.pause(client, 0.5)
    world.finish()
    assert client.complete


def test_a_failed_pull_is_tried_again():
    world, _ = cluster("decode")
    world.breaks = lambda _: world.now < 3
    world.serve(QUESTION)
    assert world.now > 3


def test_an_unreachable_front_end_fails_only_its_requests_with_images():
    world, _ = cluster("decode")
    world.breaks = lambda _: True
    client = world.submit(QUESTION)
    world.serve(prompt(30))
    assert client.open
    world.run_for(PIXELS_PATIENCE + 1)
    assert type(client.error) is DisaggError
    assert "its images cannot be pulled: the front end did not send them" in str(client.error)
    world.finish()


def test_a_dead_front_end_does_not_delay_another_with_the_same_image():
    world, _ = cluster("decode")
    doomed = world.start_frontend()
    world.run_until(world.idle)
    world.submit(QUESTION, frontend=doomed)
    world.kill_frontend(doomed, noticed_after=1000)
    began = world.now
    world.serve([7, *QUESTION])
    assert world.now - began < 1
    world.finish()


def test_a_cancel_drops_an_unfinished_image():
    world, worker = cluster("decode", tower=TowerInfo(50, 24))
    client = world.submit(QUESTION)
    world.run_until(lambda: begins(worker))
    world.cancel(client)
    world.run_until(world.idle)
    assert not worker.memory.tower.kept
    assert not world.frontends[0].session.pixels


def test_pixels_are_held_until_their_last_request_ends():
    world, _ = cluster("decode")
    long = world.submit([picture(1)], 50)
    world.serve([picture(1), picture(2)], 1)
    assert [*world.frontends[0].session.pixels.values()] == [picture(1)]
    world.run_until(lambda: not long.open)
    assert not world.frontends[0].session.pixels


def test_images_go_only_to_workers_with_a_tower():
    world = World([Shape("prefill"), Shape("decode"), Shape("decode", tower=TOWER)])
    assert [*world.serve(QUESTION).timeline.workers] == ["decode-2"]


@pytest.mark.parametrize(
    ("tower", "cause"),
    [
        (None, "no worker has a vision tower"),
        (TowerInfo(4, 8), "the embeddings of 9 image tokens at once, and 8 fit"),
        (TowerInfo(4, 24, bidirectional=True), "raise --max-num-batched-tokens"),
    ],
)
def test_an_image_that_no_worker_can_compute_is_refused(tower, cause):
    world, _ = cluster("decode", tower=tower)
    client = world.submit([1, picture(1, 9)])
    world.run_for(0.5)
    assert isinstance(client.error, InvalidRequestError)
    assert cause in str(client.error)
    world.finish()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda given: given.tokens.append(FIRST_IMAGE_TOKEN), "a token outside the vocabulary"),
        (lambda given: given.images.append(given.images[0]), "do not lie on their tokens"),
        (lambda given: given.images.insert(0, replace(given.images.pop(0), start=0)), "do not lie on"),
    ],
)
def test_a_worker_refuses_image_tokens_without_their_image(spoil, cause):
    world, _ = cluster("decode")
    world.freeze_router()
    client = world.submit(QUESTION)
    session = client.frontend.session
    session.pause(client)
    spoil(client.pictured)
    session.submit(client)
    world.thaw_router()
    world.run_for(0.5)
    assert cause in str(client.error)
    world.finish()
