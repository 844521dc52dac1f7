"""An image through a hand-off between cards, on fakes that enforce CUDA's and NCCL's rules."""

import json
import subprocess
import sys

import pytest

from tests.disagg.runner.pictured import make_prompt, reference_logprobs
from tests.gpu.fakes import Machine
from tests.gpu.test_fake_cards import ROOT
from tests.tiny.vision import IMAGE_TOKEN, make_vision_checkpoint

pytestmark = pytest.mark.triton

PROGRAM = """
import json, sys
from disagg import LLM, SamplingParams
from PIL import Image

folder, tokens, size, pixels = json.load(sys.stdin)
picture = Image.frombytes("RGB", size, bytes.fromhex(pixels))
options = dict(num_pages=32, max_num_seqs=2, max_num_batched_tokens=15, max_model_len=32)
options |= dict(prefill=1, decode=1, decode_tp=1)
with LLM(folder, kernels="triton", dtype="float32", policy="strict", prefill_tp=2, **options) as llm:
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=0, ignore_eos=True)
    [output] = llm.generate({"prompt_token_ids": tokens, "multi_modal_data": {"image": picture}}, params)
logprobs = [each[token].logprob for token, each in zip(output.token_ids, output.outputs[0].logprobs)]
print(json.dumps([bool(output.handoff), list(output.token_ids), logprobs]))
"""


def test_two_ranks_prefill_an_image_and_a_third_card_decodes_with_graphs(tmp_path):
    folder = make_vision_checkpoint("qwen3_vl", tmp_path / "model", num_hidden_layers=2)
    machine, prompt = Machine(tmp_path, 3), make_prompt(folder, grids=[(3, 5)])
    [image], [pixels] = prompt.images, prompt.pixels
    tokens = [*prompt.tokens[: image.start], IMAGE_TOKEN, *prompt.tokens[image.end :]]
    given = json.dumps([str(folder), tokens, [pixels.width, pixels.height], pixels.data.hex()])
    command = [sys.executable, "-c", PROGRAM]
    done = subprocess.run(
        command, input=given, cwd=ROOT, env=machine.environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    handed_off, drawn, logprobs = json.loads(done.stdout.splitlines()[-1])
    expected = reference_logprobs(folder, prompt, drawn)[-5:-1]
    assert handed_off
    assert logprobs == pytest.approx(
        [row[token].item() for row, token in zip(expected, drawn, strict=True)], abs=1e-3
    )
    assert machine.seen("fault") == []
    assert machine.seen("replayed")
