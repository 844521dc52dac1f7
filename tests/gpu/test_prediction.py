"""The prediction layer's Triton kernels: attention that skips position 0, and shifted rows."""

import pytest
import torch

from disagg.kernels.interface import AttentionSpec
from disagg.kernels.torch_set import TorchKernels
from tests.disagg.kernels.batches import make_batch
from tests.gpu.comparing import MARKS, close, moved, padded, rows
from tests.linear_attn.cases import ints

pytestmark = MARKS

REFERENCE = TorchKernels(torch.float32)
DIM, PAGE = 24, 5


@pytest.mark.parametrize("window", [0, 7])
def test_nan_at_a_skipped_first_position_does_no_harm(kernels, dtype, window):
    spec = AttentionSpec(3, 1, DIM, PAGE, 0.3, None, window=window, skips_first=True)
    spans, tables = [(1, 2), (1, 4), (150, 152), (1, 70), (130, 160), (0, 9)], [list(range(32))] * 6
    batch = make_batch(spans, tables, answers=[1, 1, 1, 0, 0, 0], windows={window: tables} if window else ())
    cache, own = torch.randn(32, 1, 2, PAGE * DIM).to(dtype), padded(batch, kernels.device)
    cache[0, :, :, :DIM] = torch.nan
    q, defined = rows(len(own.tokens), 3 * DIM, dtype), batch.positions > 0
    found = kernels.attention(moved(q, kernels.device), spec, cache.to(kernels.device), own).cpu()
    expected = REFERENCE.attention(q[: len(defined)], spec, cache.float(), batch)
    assert expected[defined].isfinite().all()
    close(found[: len(defined)][defined], expected[defined], dtype)


@pytest.mark.parametrize("slots", [[2, 1, 3], [3, 1, 0]])
@pytest.mark.parametrize("width", [24, 1030])
def test_rows_are_shifted_through_their_slots_and_padding_writes_none(kernels, dtype, slots, width):
    batch = make_batch([(5, 6), (0, 4), (9, 14)], slots=slots)
    own, state = padded(batch, kernels.device), rows(4, width, dtype)
    state[1] = torch.nan
    x, found = rows(len(own.tokens), width, dtype), moved(state, kernels.device)
    kept = ints([1, 4, 2, 0, 0]).to(kernels.device)
    shifted = kernels.shift_rows(moved(x, kernels.device), kept, found, own).cpu()
    assert torch.equal(shifted[:10], REFERENCE.shift_rows(x[:10], ints([1, 4, 2]), state, batch))
    assert not shifted[10:].any()
    assert torch.equal(found.cpu(), state)
    assert torch.equal(state[slots], x[[0, 4, 6]])
