import dataclasses
import traceback
from collections import Counter

import pytest
from msgspec.structs import replace

from cache_manager import CacheError
from cache_manager.allocation import Ledger
from cache_manager.groups import PAGES, Groups
from disagg.peer.phases import TRANSITIONS, Event, Phase
from disagg.protocol.desired import DesiredState
from disagg.protocol.link import Link
from disagg.protocol.messages import LeaseStatus
from disagg.router.dispatch import phases as job
from disagg.router.dispatch.jobs import Jobs
from disagg.worker.engine.adapter_slots import AdapterSlots
from disagg.worker.engine.batching import Batcher
from disagg.worker.engine.embeddings import Embeddings
from disagg.worker.engine.engine import Engine
from disagg.worker.engine.exports import Exports
from disagg.worker.engine.images import SeqImages
from disagg.worker.engine.scheduler import Scheduler
from disagg.worker.engine.sequence import Sequence
from tests.sim import chaos
from tests.sim.worker import Worker
from tests.sim.world import World

SEEDS = range(380)


def test_seeds_pass_and_reach_every_mechanism():
    totals = Counter()
    for seed in SEEDS:
        try:
            world = chaos.run(seed)
        except Exception as error:
            error.add_note(f"replay it with: python -m tests.sim --first {seed} --seeds 1")
            raise
        totals.update(dataclasses.asdict(world.dispatcher.counters))
        totals["pulled_images"] += sum(worker.pulled_images for worker in world.by_address.values())
        totals["adapter_loads"] += sum(worker.adapter_loads for worker in set(world.by_address.values()))
        totals["changes"] += world.dispatcher.changes.state.serial
        totals["later_versions"] += sum(any(client.overlays.values()) for client in world.clients)
    for counter in (
        "handoffs",
        "handoff_failures",
        "failovers",
        "migrations",
        "preemptions",
        "cached_tokens",
        "stale_messages",
        "accepted_tokens",
        "store_hit_tokens",
        "pulled_images",
        "adapter_loads",
        "changes",
        "later_versions",
    ):
        assert totals[counter] > 50, totals


def test_a_seed_replays_its_run():
    def story(seed):
        world = chaos.run(seed)
        return world.now, [client.times for client in world.clients]

    stories = [story(seed) for seed in range(10)]
    assert stories == [story(seed) for seed in range(10)]
    assert stories[0] != stories[1]


def free_before_the_acknowledgement(patch):
    export, free = Exports.export, Exports.free

    def export_and_free(self, seq, allocation, now, *, final):
        export(self, seq, allocation, now, final=final)
        if final:
            self._manager.acknowledge(self._outbox[-1].increment.lease)

    patch.setattr(Exports, "export", export_and_free)
    patch.setattr(Exports, "free", lambda self, lease: free(self, lease) or True)


def no_lease_check_after_a_read(patch):
    advance = Engine.advance

    def commit_at_once(self, now, *, launch):
        step = advance(self, now, launch=launch)
        for seq in self._in_phase(Phase.CONFIRMING):
            self._confirm(seq)
        return step

    patch.setattr(Engine, "advance", commit_at_once)
    # Either side's table would stop it sooner.
    patch.setitem(job.TRANSITIONS[job.Phase.CONFIRMING], job.Event.REPORT, job.Phase.CONFIRMING)
    direct = Engine._direct
    patch.setattr(
        Engine,
        "_direct",
        lambda self, seq, message, now: isinstance(message, LeaseStatus) or direct(self, seq, message, now),
    )


def reuse_of_a_page_under_transfer(patch):
    patch.setitem(TRANSITIONS[Phase.PULLING], Event.END, Phase.ENDING)
    patch.setitem(TRANSITIONS[Phase.ENDED], Event.PULL_ENDED, Phase.ENDED)


def last_token_applied_twice(patch):
    confirm = Engine._confirm

    def step_back(self, seq):
        confirm(self, seq)
        if seq.phase is Phase.RUNNING and seq.scheduled > 1:
            seq.scheduled -= 1

    patch.setattr(Engine, "_confirm", step_back)


def an_export_of_what_the_allocation_last_heard(patch):
    """The receiver then computes a stream's last tokens a second time, on a state that has them."""
    sync = Sequence.sync
    patch.setattr(Sequence, "sync", lambda self: self.phase is Phase.LEAVING or sync(self))


def no_room_for_the_proposer(patch):
    grow = Scheduler.grow_if_free
    patch.setattr(Scheduler, "grow_if_free", lambda self, seq, end: grow(self, seq, max(seq.room, end - 1)))


def stale_page_table(patch):
    free = Scheduler._free

    def keep_resident(self, seq):
        resident = seq.resident
        free(self, seq)
        seq.resident = resident
        self.freed.pop()

    patch.setattr(Scheduler, "_free", keep_resident)


def an_answers_cache_reused_as_a_prompts(patch):
    patch.setattr("cache_manager.allocation.clamped", lambda n, shareable: n)


def a_prompts_cache_reused_as_an_answers(patch):
    patch.setattr("cache_manager.manager.clamped", lambda n, shareable: n)


def an_unaligned_chunk(patch):
    size = Batcher._chunk_size
    patch.setattr(Batcher, "_chunk_size", lambda self, seq, budget: min(size(self, seq, 1000), budget))


def an_unaligned_snapshot(patch):
    patch.setattr("cache_manager.manager.Ledger", lambda *given: Ledger(*given[:3], 1, given[4]))


def an_input_that_crosses_the_prompts_end(patch):
    size = Batcher._chunk_size

    def one_more(self, seq, budget):
        count = size(self, seq, budget)
        return count + (seq.scheduled + count == seq.num_prompt < len(seq.tokens) and count > 0)

    patch.setattr(Batcher, "_chunk_size", one_more)


@pytest.mark.parametrize(
    "plant",
    [
        an_answers_cache_reused_as_a_prompts,
        a_prompts_cache_reused_as_an_answers,
        an_unaligned_chunk,
        an_unaligned_snapshot,
        an_input_that_crosses_the_prompts_end,
    ],
)
def test_a_planted_bug_of_the_two_forms_changes_a_token(monkeypatch, plant):
    seeds = [seed for seed in SEEDS if chaos.forms_of(seed).two]
    assert has_effect(monkeypatch, plant, "is not the reference's", seeds)


def test_a_planted_release_of_a_page_that_a_window_still_needs_is_caught(monkeypatch):
    def one_page_late(self, window, tokens):
        return max(0, tokens // self.page_size - max(1, self.pages_for(window) - 1))

    monkeypatch.setattr(Groups, "first_page", one_page_late)
    for symptom in ("a page that its window still needs", "never validly written"):
        assert any(symptom in str(error) for error in failures(filter(chaos.windows_of, SEEDS)))


def test_a_planted_hand_off_without_its_pooled_entries_is_caught(monkeypatch):
    end = Worker._end_transfer

    def lose_them(self, transfer, error):
        for group, number in transfer.targets:
            if group == PAGES:
                self.memory.blocks[group, number][self.shape.page_size :] = [0] * self.shape.page_size
        end(self, transfer, error)

    monkeypatch.setattr(Worker, "_end_transfer", lose_them)
    assert "is not the reference's" in str(next(failures()))


def two_images_of_one_size_share_embeddings(patch):
    named = SeqImages.named

    def by_size(given, scope):
        own = named(given, scope)
        for image, original in zip(own.images, given.images, strict=True):
            image.digest = bytes([image.count])
            own.digests[image.digest] = original.digest
        return own

    patch.setattr(SeqImages, "named", by_size)


def a_fork_forgets_its_images(patch):
    patch.setattr(SeqImages, "fork", lambda self: None)


def a_step_drops_embeddings_that_it_reads(patch):
    patch.setattr(Embeddings, "read", lambda *_: None)


def a_chunk_splits_a_bidirectional_image(patch):
    patch.setattr(SeqImages, "at", lambda *_: None)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (two_images_of_one_size_share_embeddings, "is not the reference's"),
        (a_fork_forgets_its_images, "is not the reference's"),
        (a_step_drops_embeddings_that_it_reads, "embeddings that the runner lacks"),
        (a_chunk_splits_a_bidirectional_image, "a chunk ends within an image"),
    ],
)
def test_a_planted_bug_about_images_is_caught_by_its_effect(monkeypatch, plant, symptom):
    assert has_effect(monkeypatch, plant, symptom, filter(chaos.has_images, SEEDS))


def names_without_the_adapter(patch):
    name = DesiredState.prefix_name
    patch.setattr(DesiredState, "prefix_name", lambda self, salt, adapter: name(self, salt, ""))


def names_without_the_weights(patch):
    """Workers drop their own caches, so only a store can then serve a prefix of the old weights."""
    name = DesiredState.prefix_name
    patch.setattr(DesiredState, "prefix_name", lambda self, *given: name(replace(self, weights=None), *given))


def a_load_that_keeps_the_slots_last_adapter(patch):
    take, first = AdapterSlots.take_loads, {}
    patch.setattr(
        AdapterSlots,
        "take_loads",
        lambda self: [(slot, first.setdefault((self, slot), digest)) for slot, digest in take(self)],
    )


@pytest.mark.parametrize(
    "plant",
    [
        names_without_the_adapter,
        names_without_the_weights,
        a_load_that_keeps_the_slots_last_adapter,
    ],
)
def test_a_planted_mix_of_adapters_or_versions_changes_a_token(monkeypatch, plant):
    assert has_effect(monkeypatch, plant, "not the reference's", filter(chaos.has_changes, SEEDS))


def failures(seeds=SEEDS):
    for seed in seeds:
        try:
            chaos.run(seed)
        except (AssertionError, AttributeError, CacheError) as error:  # an ended sequence has no allocation
            yield error


def has_effect(monkeypatch, plant, symptom, seeds=SEEDS):
    """Returns whether a planted bug fails some seed with `symptom`, while the invariants are not checked."""
    plant(monkeypatch)
    monkeypatch.setattr(World, "check", lambda *_: None)
    return any(symptom in str(error) for error in failures(seeds))


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (free_before_the_acknowledgement, "writes a block that is leased"),
        (no_lease_check_after_a_read, "never validly written"),
        (reuse_of_a_page_under_transfer, "writes a block that is under transfer"),
        (last_token_applied_twice, "is not the reference's"),
        (an_export_of_what_the_allocation_last_heard, "is not the reference's"),
        (no_room_for_the_proposer, "a proposer has no page"),
    ],
)
def test_a_planted_bug_is_caught_by_its_effect(monkeypatch, plant, symptom):
    assert has_effect(monkeypatch, plant, symptom)


def a_confirmation_that_is_sent_twice(patch):
    send = Link.send
    patch.setattr(
        Link, "send", lambda self, m: [send(self, m) for _ in range(1 + isinstance(m, LeaseStatus))]
    )


def a_sample_without_a_job(patch):
    patch.setattr(Jobs, "requeue", lambda self, job, **_: self.withdraw(job, job.samples))


@pytest.mark.parametrize(
    ("plant", "where"),
    [
        (reuse_of_a_page_under_transfer, "check"),
        (a_sample_without_a_job, "check"),
        (stale_page_table, "check"),
        (a_confirmation_that_is_sent_twice, "transition"),
    ],
)
def test_a_planted_bug_is_caught_where_it_happens(monkeypatch, plant, where):
    plant(monkeypatch)
    assert traceback.extract_tb(next(failures()).__traceback__)[-1].name == where
