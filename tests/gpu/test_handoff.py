"""The whole engine on the Triton kernels."""

import pytest
import torch

from disagg import LLM, SamplingParams
from disagg.launcher.hardware import Hardware
from tests.checkpoints import reference_logits
from tests.disagg.models.driving import TOKENS
from tests.gpu.comparing import MARKS

pytestmark = MARKS

PROMPTS = [TOKENS[:18], TOKENS[30:31], TOKENS[40:43]]


def hand_off(folder, transport, dtype="float32", tolerance=1e-3, **options):
    """Returns the number of the workers' processes, and the transport that they used."""
    params = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=0)
    options = {"kernels": "triton", "max_num_seqs": 4, "num_pages": 32, "verify_transfers": True} | options
    with LLM(folder, transport=transport, dtype=dtype, **options) as llm:
        outputs, status = llm.generate(PROMPTS, params), llm.status()
    assert (status["handoffs"], status["handoff_failures"], status["recomputed_tokens"]) == (3, 0, 0)
    assert [worker["kernels"] for worker in status["workers"]] == [options["kernels"]] * 2
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        expected = reference_logits(folder, prompt + output.token_ids[:-1])[-3:].log_softmax(1)
        for row, choice in zip(expected, output.logprobs, strict=True):
            assert choice.logprob == pytest.approx(row[choice.token].item(), abs=tolerance)
            assert row[choice.token] >= row.max() - 2 * tolerance
    return len({worker["pid"] for worker in status["workers"]}), status["workers"][-1]["transport"]


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_a_handoff_matches_transformers(device, checkpoint, family):
    # A start times steps of these sizes, which the interpreter makes slow.
    sizes = {"num_state_slots": 8, "max_num_batched_tokens": 20, "max_model_len": 64}
    assert hand_off(checkpoint(family), "loopback", **sizes) == (1, "loopback")


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    ("transport", "options"),
    [("shm", {"num_pages": None}), ("tcp", {"enforce_eager": True}), ("gloo", {"kernels": "torch"})],
)
def test_a_handoff_between_two_processes_on_one_card(device, hybrid_model, transport, options, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", Hardware.detect().gpus[0])
    used = hand_off(hybrid_model, transport, "bfloat16", 0.3, gpu_memory_utilization=0.2, **options)
    assert used == (2, transport)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize(("transport", "options"), [("auto", {}), ("nccl", {}), ("auto", {"prefill_tp": 2})])
def test_a_handoff_between_two_cards(device, hybrid_model, transport, options):
    """`auto` would hide a failure of IPC by taking tcp."""
    processes, used = hand_off(
        hybrid_model, transport, "bfloat16", 0.3, gpu_memory_utilization=0.2, **options
    )
    assert processes == 2
    if transport == "nccl" or torch.cuda.can_device_access_peer(0, 1):
        assert used == ("shm" if transport == "auto" else transport)
