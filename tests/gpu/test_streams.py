"""The Triton kernels of hyper-connections and n-gram embeddings."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from disagg.errors import DisaggError
from disagg.kernels.ngram import HostTable
from disagg.kernels.torch_set import TorchKernels
from disagg.kernels.triton.ngram import pin
from disagg.protocol.step import Step
from tests.checkpoints import END_OF_TEXT, make_checkpoint
from tests.disagg.kernels.streams import SLOTS, SPANS, TABLES, batch_of, is_state, run_all
from tests.disagg.models.driving import TOKENS, setup, work
from tests.gpu.comparing import MARKS, close, moved, padded
from tests.gpu.test_runner import check, start
from tests.linear_attn.cases import ints

pytestmark = MARKS


@pytest.mark.parametrize("table", TABLES)
def test_each_kernel_matches_the_reference_and_padding_touches_no_slot(kernels, device, dtype, table):
    batch, trial = batch_of(), [0, 0, 1, 1, 0] if table == "bf16" else [0] * 5
    on_device = replace(padded(batch, device), trial=ints([*trial, 0, 0]).to(device))
    found = run_all(kernels, on_device, table=table)
    reference = run_all(TorchKernels(dtype), replace(batch, trial=ints(trial)), table=table)
    for name, expected in reference.items():
        close(found[name][: len(expected)], expected, dtype)
    assert torch.equal(found["embed"][: len(batch.tokens)], reference["embed"])
    assert torch.equal(found["injected"], found["injected by norm"])


def test_a_sequence_has_the_same_bits_alone(kernels, device):
    together = run_all(kernels, moved(batch_of(SPANS[-2:], SLOTS[-2:]), device))
    for name, alone in run_all(
        kernels, moved(batch_of(SPANS[-1:], SLOTS[-1:]), device), slice(3, None)
    ).items():
        if is_state(name):
            assert torch.equal(alone[SLOTS[-1]], together[name][SLOTS[-1]]), name
        else:
            assert torch.equal(alone, together[name][3:]), name


class Owner:
    pass


def test_a_table_is_pinned_for_as_long_as_its_owner_lives():
    mapped, pinned, owner = np.frombuffer(bytes(64), np.uint8), {}, Owner()
    cudart = SimpleNamespace(
        cudaHostRegister=lambda address, *rest: pinned.update({address: rest}) or 0,
        cudaHostUnregister=pinned.pop,
    )
    pin(HostTable([], [mapped]), owner, cudart)
    assert pinned == {mapped.ctypes.data: (64, 1 | 2 | 8)}  # portable, mapped and read-only
    del owner
    assert pinned == {}


def test_a_table_that_cannot_be_pinned_is_refused():
    cudart = SimpleNamespace(cudaHostRegister=lambda *_: 801)
    with pytest.raises(DisaggError, match=r"cannot be pinned .* \(CUDA error 801\)"):
        pin(HostTable([], [np.zeros(8)]), Owner(), cudart)


def test_the_model_matches_transformers_with_the_same_bits_however_served(device, tmp_path):
    """A prompt of 22 tokens outgrows the indexer's budget and ends a text. An answer of 2 follows it."""
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    folder = make_checkpoint("qwen4_moe", tmp_path, ple_layer_ids=[1], **layers)
    tokens = [*TOKENS[:20], END_OF_TEXT, *TOKENS[21:25]]
    runner = start(folder, device, max_prefill_tokens=32, enforce_eager=device.type == "cpu")

    def rows(sequence, first, end):
        rules = None if first else setup(22, temperature=0, logprobs=0)
        return work(sequence, tokens[first:end], first, scored=tokens[first + 1 : end + 1], setup=rules)

    steps = [[rows(1, 0, 22)], [rows(1, 22, 23), rows(2, 0, 22)], [rows(2, 22, 24), rows(1, 23, 24)]]
    choices = {1: [], 2: []}
    for items in steps:
        for item, output in zip(items, runner.launch(Step(items))(), strict=True):
            choices[item.sequence] += output.scored
    check(folder, tokens, choices[1])
    assert choices[2] == choices[1]
