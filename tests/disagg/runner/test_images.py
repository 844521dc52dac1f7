"""Prompts with images in the eager runner: against transformers, and the same however they are served."""

import functools
import json
import shutil

import pytest
from msgspec import structs

from disagg.kernels.native.replay import Recorder
from disagg.protocol.images import TowerWork
from disagg.protocol.speculation import Speculation
from disagg.protocol.step import SeqSetup, Step
from tests.disagg.models.driving import TOKENS, fuse_sums_into_norms, on_ranks, setup, start, work
from tests.disagg.runner.pictured import (
    PARAMS,
    answer,
    check_draft_positions,
    chunk_edges,
    encode,
    make_prompt,
    prefill,
    stream_step,
    with_prediction_layer,
    worst_error,
)
from tests.tiny.vision import IMAGE_TOKEN, TOWERS, make_vision_checkpoint, random_pixels

# Each of these treats images in its own way.
KINDS = ["idefics3", "qwen3_5", "qwen3_vl", "qwen4_moe", "gemma4", "gemma4_moe"]


@pytest.fixture(scope="module")
def pictured(tmp_path_factory):
    return functools.cache(lambda name: make_vision_checkpoint(name, tmp_path_factory.mktemp(name)))


def ready(folder, **options):
    """Returns a runner that has the embeddings of a prompt's images, and that prompt."""
    runner, prompt = start(folder, **options), make_prompt(folder)
    encode(runner, prompt)
    return runner, prompt


def edited(folder, target, change):
    shutil.copytree(folder, target)
    config = json.loads((target / "config.json").read_text())
    change(config)
    (target / "config.json").write_text(json.dumps(config))
    return target


@pytest.mark.parametrize("name", TOWERS)
def test_logprobs_match_transformers(pictured, name):
    runner, prompt = ready(pictured(name), kernels="torch", dtype="float32")
    assert (
        worst_error(pictured(name), prompt, answer(runner, prompt, edges=chunk_edges(runner, prompt))) < 3e-4
    )


@pytest.mark.parametrize("name", ["idefics3", "qwen3_5", "qwen3_vl", "gemma4", "gemma4_unified"])
def test_native_logprobs_match_transformers(pictured, name):
    runner, prompt = ready(pictured(name), kernels="native")
    assert worst_error(pictured(name), prompt, answer(runner, prompt)) < 0.15


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen4", "gemma4", "gemma4_moe"])
def test_ranks_match_transformers_and_each_other(pictured, tmp_path, name):
    folder = pictured(name)
    first, second = on_ranks(2, tmp_path, lambda ranks: answer(*ready(folder, dtype="float32", ranks=ranks)))
    assert first == second
    assert worst_error(folder, make_prompt(folder), first) < 3e-4


def test_deepstack_counts_once_where_the_ranks_sums_are_fused_into_norms(pictured, tmp_path, monkeypatch):
    folder, fused = pictured("qwen3_vl"), fuse_sums_into_norms(monkeypatch)
    choices, _ = on_ranks(2, tmp_path, lambda ranks: answer(*ready(folder, dtype="float32", ranks=ranks)))
    assert fused
    assert worst_error(folder, make_prompt(folder), choices) < 3e-4


@pytest.mark.parametrize("name", KINDS)
def test_no_bit_depends_on_the_chunks_or_the_batch(pictured, name):
    runner, prompt = ready(pictured(name), kernels="native")
    alone, other = answer(runner, prompt), make_prompt(pictured(name), seed=1, grids=[(2, 7)])
    encode(runner, other)
    prefill(runner, other, sequence=2)
    assert answer(runner, prompt, 3, chunk_edges(runner, prompt), beside=[2, 1]) == alone
    inputs = [each.chunk(runner, number, 0, len(each.tokens)) for number, each in enumerate([other, prompt])]
    output = runner.launch(stream_step(runner, 2, inputs=inputs))()[-1]
    assert output.scored + output.drawn == alone[: len(prompt.tokens)]


@pytest.mark.parametrize("name", KINDS)
def test_an_input_that_wants_only_its_last_row_draws_the_same(pictured, name):
    runner, prompt = ready(pictured(name), kernels="native")
    item = prompt.chunk(runner, 2, 0, len(prompt.tokens))
    item.requests = item.requests[-1:]
    assert runner.launch(Step([item]))()[0].drawn == prefill(runner, prompt)[-1:]


@pytest.mark.parametrize("name", KINDS)
def test_drafts_change_no_bit(pictured, name):
    runner, prompt = ready(pictured(name), kernels="native")
    expected = answer(runner, prompt, count=7)[-7:]
    tokens, choices = [choice.token for choice in expected], prefill(runner, prompt, sequence=2)[-1:]
    for drafts in ([tokens[1] ^ 1, 3, 4], [*tokens[2:6], tokens[6] ^ 1]):
        choices += runner.launch(stream_step(runner, 2, drafts={2: drafts}))()[0].drawn
    assert choices == expected


@pytest.mark.parametrize("name", ["qwen3_5", "qwen4_moe"])
def test_a_worker_without_a_tower_goes_on_from_a_hand_off(pictured, tmp_path, name):
    runner, prompt = ready(pictured(name), kernels="native")
    expected, first = answer(runner, prompt)[-5:], prefill(runner, prompt, sequence=2)[-1].token
    folder = edited(pictured(name), tmp_path / "text", lambda config: config.update(language_model_only=True))
    receiver = start(folder, kernels="native")
    assert receiver.tower_info is None
    receiver.pool.buffer.copy_(runner.pool.buffer)
    item = work(2, [first], len(prompt.tokens), samples=[0], setup=prompt.setup([first]))
    choices = receiver.launch(Step([item]))()[0].drawn
    for _ in range(4):
        choices += receiver.launch(stream_step(receiver, 2))()[0].drawn
    assert choices == expected
    with pytest.raises(ValueError, match="this model has no tower"):
        prefill(receiver, prompt)


def test_a_sibling_has_its_requests_images(pictured):
    runner, prompt = ready(pictured("qwen3_vl"), kernels="native")
    expected, item = answer(runner, prompt), prompt.chunk(runner, 2, 0, len(prompt.tokens))
    item.setup = SeqSetup(1, len(prompt.tokens))
    output = runner.launch(Step([item]))()[0]
    assert output.drawn + runner.launch(stream_step(runner, 2))()[0].drawn == expected[-6:-4]


def test_text_in_the_place_of_a_sequence_with_images_has_its_own_positions(pictured):
    runner, prompt = ready(pictured("qwen3_vl"), kernels="native")
    text = Step([work(1, TOKENS, samples=[0], setup=setup(len(TOKENS), TOKENS, **PARAMS))])
    expected = runner.launch(text)()
    answer(runner, prompt)
    assert runner.launch(text)() == expected


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen4", "gemma4"])
def test_decoding_after_images_is_replayed(pictured, monkeypatch, name):
    runner, prompt = ready(pictured(name), kernels="native")
    answer(runner, prompt, count=3)
    monkeypatch.setattr(Recorder, "record", None)
    monkeypatch.setattr(runner.model.stack, "forward", None)
    assert len(runner.launch(stream_step(runner, 1))()[0].drawn) == 1


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen4"])
def test_a_replay_takes_the_rotary_offsets_of_its_own_sequences(pictured, name):
    (replayed, prompt), (plain, _) = (ready(pictured(name), kernels="native") for _ in range(2))
    plain._replays = None
    for runner in replayed, plain:
        prefill(runner, prompt)
        text = [5 + index % 50 for index in range(len(prompt.tokens))]  # as long, so that the forms are equal
        runner.launch(Step([work(2, text, samples=[0], setup=setup(len(text), text, **PARAMS))]))()
    steps = [stream_step(plain, *sequences) for sequences in ([1], [2], [1, 2], [2, 1])]
    steps += [stream_step(plain, 1, 2, drafts={sequence: [3]}) for sequence in (1, 2)]
    for step in steps:
        assert replayed.launch(step)() == plain.launch(step)()


def test_prompt_lookup_reads_a_prompt_with_images(pictured):
    runner, prompt = ready(
        pictured("qwen3_vl"), kernels="native", speculation=Speculation("ngram", tune=False)
    )
    prompt.params |= {"logit_bias": {7: 100}}
    prefill(runner, prompt)
    assert runner.launch(stream_step(runner, 1, asked={1: 2}))()[0].drafts == [7, 7]
    assert runner.residents[1].prompt.count(IMAGE_TOKEN) == sum(image.count for image in prompt.images)


def test_the_prediction_layer_drafts_at_the_rotary_positions(tmp_path, monkeypatch):
    folder = with_prediction_layer(make_vision_checkpoint("qwen3_5", tmp_path))
    runner = start(folder, kernels="native", speculation=Speculation("mtp", tune=False))
    check_draft_positions(runner, make_prompt(folder), monkeypatch)


def test_a_draft_model_loads_no_tower_and_drafts_after_images(pictured):
    folder = pictured("qwen3_vl")
    runner, prompt = ready(
        folder, kernels="native", speculation=Speculation("draft_model", model=str(folder), tune=False)
    )
    assert runner.proposer._runner.tower_info is None
    prefill(runner, prompt)
    steps = [stream_step(runner, 1, asked={1: 2}, catch_up_seconds=9) for _ in range(4)]
    assert [len(runner.launch(step)()[0].drafts) for step in steps][-1] == 2


def test_stages_may_be_spread_over_steps_and_interleaved(pictured):
    runner, prompt = ready(pictured("qwen3_vl"), kernels="native")
    expected, names = answer(runner, prompt), [image.digest for image in prompt.images]
    runner.launch(Step([], dropped_images=names))
    whole = prompt.tower(runner)
    for stage in range(max(each.stop for each in whole)):
        work = [
            TowerWork(each.digest, stage, stage + 1, None if stage else each.pixels)
            for each in whole
            if stage < each.stop
        ]
        runner.launch(Step([], tower=work))
    assert answer(runner, prompt) == expected


def test_a_step_that_breaks_the_contract_is_refused(pictured):
    runner, prompt = ready(pictured("gemma4_moe"), kernels="native")
    first, *others = prompt.images
    with pytest.raises(ValueError, match="a chunk ends within an image"):
        prefill(runner, prompt, edges=[0, first.start + 1])
    with pytest.raises(ValueError, match="already has"):
        encode(runner, prompt)
    with pytest.raises(ValueError, match="not begun, or is finished"):
        runner.launch(Step([], tower=[TowerWork(first.digest, 1, 2)]))
    prompt.images = [structs.replace(first, rows=2), *others]
    with pytest.raises(ValueError, match="has 10 tokens, and the tower made 15"):
        prefill(runner, prompt)
    runner.launch(Step([], dropped_images=[first.digest]))
    with pytest.raises(ValueError, match="embeddings the runner lacks"):
        prefill(runner, prompt)
    with pytest.raises(ValueError, match="does not have"):
        runner.launch(Step([], dropped_images=[first.digest]))


def test_the_capacity_holds_two_of_the_largest_images_and_is_enforced(pictured, monkeypatch):
    monkeypatch.setattr("disagg.runner.embeddings._CACHE_TOKENS", 1)
    runner = start(pictured("qwen3_5"), kernels="native", max_image_tokens=64)
    assert runner.tower_info.capacity == 2 * 64 + 64
    begin = [TowerWork(bytes([number]), 0, 1, random_pixels(64, 64)) for number in range(4)]
    runner.launch(Step([], tower=begin[:3]))
    with pytest.raises(ValueError, match="more than the 192 tokens"):
        runner.launch(Step([], tower=begin[3:]))
    runner.launch(Step([], dropped_images=[b"\0"], tower=begin[3:]))
