"""Drafts in the real engine. The simulator's proposer gets one in four wrong."""

import pytest

from disagg.protocol.speculation import Speculation
from disagg.worker.engine.engine import Engine
from tests.sim.worker import COSTS, Shape
from tests.sim.world import World

TUNED, FIXED = Speculation("ngram"), Speculation("ngram", tune=False)


def world_with(speculation, **settings):
    return World(
        [Shape("decode", num_pages=16384, page_size=1, max_num_seqs=256, chunk=256, speculation=speculation)],
        0,
        **settings,
    )


def two_turns():
    """Each first turn ends at a stop token, which some draw in the place of a rejected draft."""
    world = world_with(FIXED)
    for first in range(20):
        turn = world.serve([first], 60, stop_token_ids=list(range(100)))
        world.serve([first, *(choice.token for choice in turn.expected[0]), 5], 2)
    return world.finish()


def publication_of_a_rejected_draft(patch):
    """Under the name of the token that was drawn in its place. The sequence itself computes that again."""
    finish = Engine.finish

    def publish_one_more(self, outputs, seconds, now):
        plan = self.oldest_step
        for seq, output in zip(plan.streams, outputs, strict=False):
            if len(output.drawn) <= len(plan.step.streams.drafts.get(seq.id, ())):
                tokens = seq.tokens + [choice.token for choice in output.drawn]
                seq.allocation.extend(tokens[len(seq.allocation.tokens) :])
                seq.allocation.mark_computed(output.computed + 1)
                seq.allocation.publish()
                seq.allocation.pop_n(1)
                seq.room = 0
        finish(self, outputs, seconds, now)

    patch.setattr(Engine, "finish", publish_one_more)


def test_a_second_turn_reuses_pages_that_rejected_drafts_crossed(monkeypatch):
    counters = two_turns()
    assert counters.cached_tokens > 100
    assert 0 < counters.accepted_tokens < counters.drafted_tokens
    publication_of_a_rejected_draft(monkeypatch)
    with pytest.raises(AssertionError, match="is not the reference's"):
        two_turns()


@pytest.mark.parametrize(("streams", "gain", "share"), [(1, 1.3, 2), (60, 0.97, 0.3), (200, 0.97, 0.02)])
def test_drafts_dwindle_as_the_batch_grows_and_never_cost_much(streams, gain, share):
    """`share` is the most drafts for each token."""

    def run(speculation):
        world = world_with(speculation)
        clients = [world.submit([stream], 40) for stream in range(streams)]
        drafted = world.finish().drafted_tokens
        return max(client.times[-1] for client in clients) - clients[0].times[0], drafted

    (seconds, drafted), (plain, _) = run(TUNED), run(None)
    assert plain / seconds > gain
    assert drafted < share * streams * 40


@pytest.mark.parametrize("target", [None, 60], ids=["unpaced", "paced"])
@pytest.mark.parametrize("depth", [1, 2])
def test_a_stream_keeps_its_drafts_while_a_prompt_is_computed(target, depth):
    def tokens_meanwhile(speculation):
        shape = Shape("decode", 1024, chunk=64, depth=depth, speculation=speculation)
        world = World([shape], 0, itl_target_ms=target)
        stream = world.submit([1], 400)
        world.run_until(lambda: len(stream.times) > 10)
        began = world.now
        world.serve(list(range(600)), 1)
        assert stream.open
        return sum(at > began for at in stream.times) / (world.now - began)

    assert tokens_meanwhile(TUNED) > 1.3 * tokens_meanwhile(None)


def test_streams_that_all_need_masks_share_their_steps():
    world, sizes = World([Shape("decode", 512, depth=2)], 0), []
    world.mask_seconds = lambda: 0.0
    for stream in range(4):
        world.submit([stream, 2, 3], 60, structured_outputs={"grammar": "any"})
        world.run_for(0.017)
    world.kills = lambda _, step: sizes.append(step.num_sequences)
    world.finish()
    assert sizes.count(4) > 45


def test_a_step_without_a_time_teaches_no_cost():
    world = world_with(TUNED)
    worker = world.workers["decode-0"]
    finish = worker.engine.finish
    worker.engine.finish = lambda outputs, _, now: finish(outputs, None, now)
    world.serve([1], 40)
    assert world.finish().accepted_tokens > 0
    assert worker.engine.costs == COSTS


def test_drafts_keep_within_the_gap_target():
    def worst_gap(**settings):
        world = world_with(TUNED, **settings)
        client = world.submit([1], 100)
        world.finish()
        return max(later - earlier for earlier, later in zip(client.times, client.times[1:], strict=False))

    target = 1.3 * COSTS.decode(1, 100)
    assert worst_gap(itl_target_ms=1000 * target) < 1.15 * target < worst_gap(itl_target_ms=1000)


@pytest.mark.parametrize(("depth", "at_once"), [(1, 2), (2, 2), (2, 8)])
def test_drafts_gain_with_a_pipeline_and_behind_a_backlog(depth, at_once):
    def seconds(speculation):
        world = World([Shape("decode", 512, max_num_seqs=at_once, depth=depth, speculation=speculation)], 0)
        for stream in range(8):
            world.submit([stream, 2, 3], 60)
            world.run_for(0.017)
        drafted = world.finish().drafted_tokens
        return max(client.times[-1] for client in world.clients), drafted

    (drafting, drafted), (plain, _) = seconds(TUNED), seconds(None)
    assert (drafted > 100, drafting < plain) == (True, True)
