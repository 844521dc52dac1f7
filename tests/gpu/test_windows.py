"""Sliding-window attention on the Triton kernels, with NaN in all that a window must not read."""

import pytest
import torch

from disagg.kernels.interface import AttentionSpec
from disagg.kernels.torch_set import TorchKernels
from disagg.kernels.triton import running_softmax
from tests.disagg.kernels.batches import make_batch
from tests.gpu.comparing import MARKS, close, moved, padded, rows

pytestmark = MARKS

REFERENCE = TorchKernels(torch.float32)
DIM, PAGE = 24, 5


def make_spec(window, heads=3):
    return AttentionSpec(heads, 1, DIM, PAGE, 0.3, None, window=window)


def cached(spec, qkv, spans, answers):
    """Returns a cache and a batch. Each span has its own copy of the window before its first row.

    The rest is NaN, and so is all of page 0, which the tables name before each window.
    """
    width = -(-len(qkv) // PAGE)
    cache = torch.full((1 + len(spans) * width, 1, 2, PAGE * DIM), torch.nan, dtype=qkv.dtype)
    tables = (1 + torch.randperm(len(spans) * width)).view(len(spans), width)
    for table, (start, _) in zip(tables, spans, strict=True):
        held = torch.arange(max(0, start - spec.window + 1), start)
        entries = qkv[held, -2 * DIM :].unflatten(1, (2, DIM))
        cache.unflatten(3, (PAGE, DIM))[table[held // PAGE], 0, :, held % PAGE] = entries
        table[: max(0, start - spec.window + 1) // PAGE] = 0
    windows = {spec.window: tables.tolist()}
    return cache, make_batch(spans, [[0] * width] * len(spans), answers=answers, windows=windows)


def attend(kernels, spec, qkv, spans, answers):
    """Returns the spans' rows, from a padded batch. `qkv` has a row for each position."""
    cache, batch = cached(spec, qkv, spans, answers)
    given = spec, cache.to(kernels.device), padded(batch, kernels.device)
    q = kernels.rope_store(qkv[given[2].positions.cpu()].to(kernels.device), *given)
    return kernels.attention(q, *given)[: len(batch.tokens)].cpu()


@pytest.mark.parametrize("window", [1, 7, 64, 150])
def test_both_forms_match_the_reference(kernels, dtype, window):
    spec, qkv = make_spec(window), rows(420, 5 * DIM, dtype)
    spans = [(0, 70), (333, 420), (0, 1), (window - 1, window + 2), (399, 402), (415, 416)]
    answers = [0, 0, 1, 1, 1, 1]
    cache, batch = cached(spec, qkv.float(), spans, answers)
    q = REFERENCE.rope_store(qkv[batch.positions], spec, cache, batch)
    close(attend(kernels, spec, qkv, spans, answers), REFERENCE.attention(q, spec, cache, batch), dtype)


@pytest.mark.parametrize("window", [7, 150])
def test_a_prompts_row_has_the_same_bits_in_any_chunk(kernels, dtype, window):
    given = kernels, make_spec(window), rows(300, 5 * DIM, dtype)
    chunks = attend(*given, [(0, 1), (1, 70), (70, 213), (213, 299), (299, 300)], [0] * 5)
    assert torch.equal(chunks, attend(*given, [(0, 300)], [0]))


@pytest.mark.parametrize(("window", "heads"), [(7, 1), (128, 2), (150, 3)])
def test_an_answers_row_has_the_same_bits_alone_and_among_drafts(kernels, dtype, window, heads):
    """The rows cross a multiple of 16, where the start of their splits moves."""
    given = kernels, make_spec(window, heads), rows(293, (heads + 2) * DIM, dtype)
    alone = attend(*given, [(position, position + 1) for position in range(283, 293)], [1] * 10)
    assert torch.equal(alone, attend(*given, [(283, 293)], [1]))


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize("answer", [0, 1])
def test_the_work_does_not_grow_with_the_context(kernels, dtype, monkeypatch, answer):
    blocks, dot = [], running_softmax.dot
    monkeypatch.setattr(running_softmax, "dot", lambda *operands: blocks.append(1) or dot(*operands))
    counts = []
    for start in (256, 8448):
        blocks.clear()
        attend(kernels, make_spec(150), rows(start + 2, 5 * DIM, dtype), [(start, start + 2)], [answer])
        counts.append(len(blocks))
    assert counts[0] > 0
    assert counts[1] == counts[0]


def test_layers_with_and_without_a_window_share_a_batch(kernels, dtype):
    """The launcher keeps a batch's lists of splits, and those of one window must not serve another."""
    table = [list(range(60))]
    batch = make_batch([(299, 300)], table, windows={7: table, 150: table})
    q, cache = rows(1, 3 * DIM, dtype), torch.randn(60, 1, 2, PAGE * DIM).to(dtype)
    own = moved(batch, kernels.device)
    for spec in map(make_spec, (7, 0, 150)):
        found = kernels.attention(moved(q, kernels.device), spec, cache.to(kernels.device), own)
        close(found, REFERENCE.attention(q, spec, cache.float(), batch), dtype)
