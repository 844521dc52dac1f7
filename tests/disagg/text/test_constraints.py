"""A worker's masks come from its sandbox: in few messages, and the same whatever happens to its forks."""

import contextlib
import json

import pytest

from disagg import SamplingParams, StructuredOutputsParams
from disagg.checkpoint.hub import Checkpoint
from disagg.sandbox.forks import Fork
from disagg.text import Tokenizer
from disagg.text.answer import AnswerForm
from disagg.text.grammar import constraints as module
from disagg.text.grammar import pending
from disagg.text.grammar.writing import answer_grammar
from tests.checkpoints import END_OF_TEXT, write_tokenizer
from tests.disagg.api.served import until
from tests.disagg.text.unboxed import unboxed_constraints

GRAMMAR = answer_grammar(StructuredOutputsParams(json={"items": {"type": "integer"}}), AnswerForm())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_tokenizer(folder)
    config = {"model_type": "llama", "vocab_size": 530, "eos_token_id": END_OF_TEXT}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def constraints(folder):
    with contextlib.closing(module.Constraints(Checkpoint("model", folder), 530, lambda: None)) as opened:
        yield opened


def params():
    return SamplingParams(structured_outputs={"grammar": GRAMMAR})


def mask(constraint, tokens):
    until(lambda: constraint.mask(tokens, 0))
    return constraint.mask(tokens, 0)


def test_masks_are_the_same_after_a_fork_dies_and_after_a_move_to_another_lane(
    folder, constraints, monkeypatch
):
    monkeypatch.setattr(module, "_TOKENS_AT_ONCE", 20)
    tokens = Tokenizer.load(folder).encode(json.dumps(list(range(50))))[:80]
    boxed, plain = constraints(params()), unboxed_constraints(folder, 530)(params())
    for count in range(len(tokens)):
        assert mask(boxed, tokens[:count]) == mask(plain, tokens[:count])
        if count in (3, 50, 75):
            boxed.place.fork.kill()
    assert boxed.request.account.lane == module._PROVEN_LANE


def test_a_steps_masks_and_drafts_take_one_message_and_are_ready_for_that_step(
    folder, constraints, monkeypatch
):
    monkeypatch.setattr(pending, "_MIN_WAIT", 60)
    monkeypatch.setattr(pending, "MAX_WAIT", 60)
    tokens = Tokenizer.load(folder).encode("[1, 2, 3]")
    streams, batches, run = [constraints(params()) for _ in range(8)], [], Fork.run
    for stream in streams:
        mask(stream, [])
    monkeypatch.setattr(Fork, "run", lambda fork, jobs: batches.append(len(jobs)) or run(fork, jobs))
    drafted = 0
    for count in range(1, 4):
        for stream in streams:
            stream.expect(tokens[:count], 0, tokens[count : count + 1])
        for stream in streams:
            assert stream.mask(tokens[:count], 0)
            drafted += len(stream.masks_after(tokens[count : count + 1]))
    assert batches[-1] == len(streams)
    assert drafted > len(streams)


def test_a_closed_samples_matcher_is_freed(constraints):
    constraint = constraints(params())
    mask(constraint, [])
    fork = constraint.place.fork
    constraint.close()
    assert constraint.place.number in fork.notes


def test_a_request_whose_samples_together_are_slow_leaves_the_first_lane_and_holds_up_no_step(constraints):
    shared = params()
    samples = [constraints(shared) for _ in range(128)]
    for _ in range(20):
        samples[0].request.note(0.002, 2)
    samples[1].expect([], 0, [])
    assert not any(job.quick for job in constraints.unsent)
    assert mask(samples[1], [])
    assert samples[1].request.account.lane == module._SLOW_LANE


def test_one_step_waits_a_bounded_time_however_many_samples_are_new(constraints, monkeypatch):
    shared, waits, wait_for = params(), [], constraints.sandbox.news.wait_for
    monkeypatch.setattr(constraints.sandbox, "submit", lambda jobs: None)
    monkeypatch.setattr(
        constraints.sandbox.news,
        "wait_for",
        lambda done, seconds: waits.append(seconds) or wait_for(done, seconds),
    )
    for sample in [constraints(shared) for _ in range(128)]:
        assert sample.mask([], 0) is None
    assert waits
    assert sum(waits) < 2 * pending.MAX_WAIT
