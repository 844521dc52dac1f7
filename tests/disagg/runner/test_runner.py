import logging
import os

import pytest
import torch

from cache_manager import Groups
from disagg.errors import DisaggError
from disagg.kernels import load_kernels
from disagg.kernels.native import instruction_sets
from disagg.protocol.step import Growth, SeqInput, SeqOutput, Step, Streams
from disagg.runner.residents import Residents
from disagg.runner.rows import Fields, PageTables
from tests.checkpoints import FAMILIES, VOCAB_SIZE, reference_logits
from tests.disagg.models.driving import (
    TOKENS,
    pages_of,
    random_tokens,
    setup,
    start,
    streams,
    window_pages_of,
    work,
)

PARAMS = {"seed": 3, "temperature": 0.9, "top_p": 0.9, "frequency_penalty": 0.5, "logprobs": 3}
PROMPTS = [random_tokens(length, seed=length) for length in (1, 4, 17, 50)]
needs_native = pytest.mark.skipif(not instruction_sets(), reason="the native kernels were not built")


def run(runner, *items, **copies):
    return runner.launch(Step(list(items), **copies))()


def generate(runner, sequences, chunk, outputs=5):
    """The choices for each of these prompts: its own tokens scored, then those drawn."""
    tokens = {sequence: list(PROMPTS[sequence]) for sequence in sequences}
    done, choices = dict.fromkeys(sequences, 0), {sequence: [] for sequence in sequences}
    while live := [s for s in sequences if len(tokens[s]) < len(PROMPTS[s]) + outputs]:
        items, decoding = [], [s for s in live if len(tokens[s]) > len(PROMPTS[s])]
        prefilling = [s for s in live if s not in decoding]
        for s in prefilling:
            first, done[s] = done[s], min(done[s] + chunk, len(tokens[s]))
            samples = [0] * (done[s] == len(tokens[s]))
            new = None if first else setup(len(PROMPTS[s]), PROMPTS[s], prompt_logprobs=1, **PARAMS)
            scored = PROMPTS[s][first + 1 : done[s] + 1]
            own, windows = tokens[s][first : done[s]], runner.layout.groups.windows
            items.append(work(s, own, first, samples=samples, scored=scored, setup=new, windows=windows))
        step = streams(*decoding, inputs=items)
        for growth in step.growth:
            growth.windows = [window_pages_of(growth.sequence) for _ in runner.layout.groups.windows]
        for s, outcome in zip(decoding + prefilling, runner.launch(step)(), strict=True):
            choices[s] += outcome.scored + outcome.drawn
            tokens[s] += [choice.token for choice in outcome.drawn]
    return choices


@needs_native
@pytest.mark.parametrize("family", FAMILIES)
def test_native_results_are_identical_however_batched_chunked_or_threaded(checkpoint, family):
    runner = start(checkpoint(family), kernels="native")
    alone = {sequence: generate(runner, [sequence], 100)[sequence] for sequence in range(4)}
    assert [len(choices) for choices in alone.values()] == [len(prompt) + 4 for prompt in PROMPTS]
    assert generate(runner, [3, 1, 0, 2], 100) == alone
    assert generate(runner, [0, 1, 2, 3], 1) == alone
    runner.kernels.use_cores(sorted(os.sched_getaffinity(0))[:2])
    assert generate(runner, [2, 3, 0, 1], 7) == alone


def test_prompt_logprobs_match_transformers_in_blocks(hybrid_model, monkeypatch):
    monkeypatch.setattr("disagg.runner.eager._LOGITS_AT_ONCE", 7 * VOCAB_SIZE)
    runner, blocks = start(hybrid_model, dtype="float32"), []
    logits = runner.model.logits
    runner.model.logits = lambda hidden, slots: blocks.append(len(hidden)) or logits(hidden, slots)
    greedy = setup(temperature=0, prompt_logprobs=1)
    unscored, outcome = run(
        runner, work(0, TOKENS[:9]), work(1, TOKENS, samples=[0], scored=TOKENS[1:], setup=greedy)
    )

    expected = reference_logits(hybrid_model, TOKENS).log_softmax(1)
    assert unscored == SeqOutput(9)
    assert [choice.token for choice in outcome.scored] == TOKENS[1:]
    logprobs = [expected[row, token].item() for row, token in enumerate(TOKENS[1:])]
    assert [choice.logprob for choice in outcome.scored] == pytest.approx(logprobs, abs=1e-4)
    assert [*(choice.top[0][0] for choice in outcome.scored), outcome.drawn[0].token] == expected.argmax(
        1
    ).tolist()
    assert (max(blocks), sum(blocks)) == (7, len(TOKENS))


def test_a_chunk_that_draws_nothing_still_fills_the_cache(mamba_model):
    runner = start(mamba_model, dtype="float32")
    assert run(runner, work(0, TOKENS[:40], setup=setup(seed=1, logprobs=0))) == [SeqOutput(40)]
    (outcome,) = run(runner, work(0, TOKENS[40:], 40, samples=range(8)))
    expected = reference_logits(mamba_model, TOKENS)[-1].log_softmax(0)
    assert len({choice.token for choice in outcome.drawn}) > 4
    for choice in outcome.drawn:
        assert choice.logprob == pytest.approx(expected[choice.token].item(), abs=1e-4)


def test_a_stream_runs_and_penalizes_the_token_just_drawn(hybrid_model):
    runner = start(hybrid_model)
    # Token 7 wins unless it has been seen.
    params = {"temperature": 0, "logit_bias": {7: 100}, "repetition_penalty": 1000, "logprobs": 1}

    def second(step):
        (first,) = run(runner, work(0, [1, 2, 3], samples=[0], setup=setup(3, [1, 2, 3], **params)))
        assert first.drawn[0].token == 7
        assert run(runner) == []
        return runner.launch(step)()[0].drawn[0]

    resumed = Step([work(0, [7], 3, samples=[0], setup=setup(3, [1, 2, 3, 7], **params))])
    assert second(streams(0)) == second(resumed)
    assert second(streams(0)).token != 7


def test_a_stream_without_room_is_refused(dense_model):
    runner = start(dense_model)
    run(runner, work(0, TOKENS[:16], samples=[0]))
    with pytest.raises(ValueError, match="do not fit"):
        runner.launch(Step([], streams=Streams([0])))


def test_copies_come_before_the_work(hybrid_model):
    runner, rules = start(hybrid_model), setup(21, TOKENS[:21], **PARAMS)
    original, fork = (work(sequence, TOKENS[20:21], 20, samples=[0], setup=rules) for sequence in (0, 1))
    run(runner, work(0, TOKENS[:20]))
    forked = run(runner, fork, copies=[list(zip(pages_of(0), pages_of(1), strict=True)), [(0, 1)]])
    assert forked == run(runner, original)


def test_a_batch_describes_each_row_from_what_is_kept_and_what_has_changed():
    residents = Residents(Groups(page_size=2), vocab_size=44, max_num_seqs=2, max_model_len=6)
    tables, fields = torch.zeros(residents.table_shape, dtype=torch.int32), Fields()
    first = [
        SeqInput(9, 0, [1, 2, 3, 4], [1, 2], None, [], setup()),
        SeqInput(7, 0, [1], [0], 0, [], setup()),
    ]
    second = [SeqInput(8, 0, [5, 6, 7], [4, 9], 2, [], setup(3))]
    for step in (Step(first), Step(second, released=[7], growth=[Growth(9, 5, [6], None)])):
        places, pages = torch.from_numpy(residents.apply(step).page_writes)
        tables.put_(places.long(), pages)
    fields.add(residents[8].index, residents[8].slot, 0, [5, 6, 7], answer=False)
    fields.add(residents[9].index, residents[9].slot, 4, [44])
    batch = fields.shape.view(
        torch.from_numpy(fields.shape.pack(fields)), PageTables((), tables), drafts=True
    )
    assert {
        name: value if isinstance(value, int | dict) else value.tolist()
        for name, value in vars(batch).items()
        if value is not None
    } == {
        "tokens": [5, 6, 7, 44],
        "positions": [0, 1, 2, 4],
        "sequences": [0, 0, 0, 1],
        "starts": [0, 3, 4],
        "lengths": [3, 5],
        "page_table": [[4, 9, 0], [1, 2, 6]],
        "slots": [2, 0],
        "fresh": [1, 0],
        "trial": [0, 0],
        "stepwise": [0, 1],
        "longest": 3,
        "stepwise_rows": 4,
        "window_tables": {},
        "chunked": True,
    }


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        (SeqInput(0, 0, [1] * 17, [0], None, [], setup()), "do not fit"),
        (work(0, [1], 128, setup=setup()), "longer than"),
    ],
)
def test_work_that_overruns_is_refused(dense_model, item, cause):
    with pytest.raises(ValueError, match=cause):
        run(start(dense_model), item)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dtype": "int8"}, "dtype must be"),
        ({"kernels": "cuda"}, "kernels must be"),
        ({"load_format": "gguf"}, "load format"),
        ({"kernels": "native", "dtype": "float32"}, "bfloat16"),
        ({"page_size": 0}, "page size"),
        pytest.param({"kernels": "native", "page_size": 3}, "even page size", marks=needs_native),
    ],
)
def test_bad_options_are_named(dense_model, options, cause):
    with pytest.raises(DisaggError, match=cause):
        start(dense_model, **options)


@needs_native
def test_auto_picks_native_and_falls_back_with_a_warning(monkeypatch, caplog):
    assert load_kernels("auto", torch.bfloat16, "cpu").name == "native"
    assert load_kernels("auto", torch.float32, "cpu").name == "torch"
    assert not caplog.records
    monkeypatch.setattr("disagg.kernels.load.instruction_sets", list)
    assert load_kernels("auto", torch.bfloat16, "cpu").name == "torch"
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
