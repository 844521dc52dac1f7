"""Prompts with images in the graph runner."""

import pytest

from disagg.protocol.speculation import Speculation
from tests.disagg.runner.pictured import (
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
from tests.gpu.comparing import MARKS
from tests.gpu.test_runner import start
from tests.tiny.vision import make_vision_checkpoint

pytestmark = MARKS


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen4_moe", "gemma4_moe"])
def test_logprobs_match_transformers(device, tmp_path, name):
    folder = make_vision_checkpoint(name, tmp_path)
    runner, prompt = start(folder, device, max_image_tokens=18), make_prompt(folder)
    encode(runner, prompt)
    choices = answer(runner, prompt, edges=[0, chunk_edges(runner, prompt)[4], len(prompt.tokens)], count=3)
    assert worst_error(folder, prompt, choices) < 2e-3


def test_no_bit_depends_on_chunks_batches_or_drafts(device, dtype, tmp_path):
    folder = make_vision_checkpoint("qwen3_vl", tmp_path, num_hidden_layers=2)
    options = {"dtype": str(dtype).removeprefix("torch."), "speculation": Speculation("ngram")}
    runner, prompt = start(folder, device, **options), make_prompt(folder)
    encode(runner, prompt)
    alone = answer(runner, prompt, count=3)
    choices = prefill(runner, prompt, 2, [0, 9, 21, 23, len(prompt.tokens)], beside=[1])
    choices += runner.launch(stream_step(runner, 1, 2, drafts={2: [alone[-2].token]}))()[1].drawn
    assert choices == alone


def test_the_prediction_layer_drafts_at_the_rotary_positions(device, tmp_path, monkeypatch):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    folder = with_prediction_layer(make_vision_checkpoint("qwen3_5", tmp_path, **layers))
    runner = start(folder, device, speculation=Speculation("mtp"), enforce_eager=True)
    check_draft_positions(runner, make_prompt(folder, grids=[(2, 3)]), monkeypatch)


def test_decoding_after_images_takes_one_upload_and_a_graph(device, tmp_path, monkeypatch):
    folder = make_vision_checkpoint("qwen3_vl", tmp_path, num_hidden_layers=1)
    runner, prompt = start(folder, device), make_prompt(folder, grids=[(2, 3)])
    encode(runner, prompt)
    prefill(runner, prompt)
    calls = []
    for owner, name in (
        (runner._device, "upload"),
        (runner._device, "download"),
        (runner._captures, "for_step"),
    ):
        real = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *a, name=name, real=real, **k: calls.append(name) or real(*a, **k)
        )
    runner.launch(stream_step(runner, 1))()
    assert calls == ["for_step", "upload", "download"]
    assert not runner.warming_up
