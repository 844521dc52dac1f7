"""Multi-head latent attention on the Triton kernels, with NaN wherever nothing was written."""

import pytest
import torch

from disagg.kernels.interface import LatentSpec
from disagg.kernels.torch_set import TorchKernels
from disagg.kernels.triton import attention
from tests.disagg.kernels.batches import make_batch
from tests.gpu.comparing import MARKS, close, moved, padded, rows

pytestmark = MARKS

REFERENCE = TorchKernels(torch.float32)


def make_spec(heads, rank, rotary_dim, page_size):
    angles = torch.randn(600, rotary_dim // 2)
    rotary, scale = torch.stack([angles.cos(), angles.sin()], 1), (rank + rotary_dim) ** -0.5
    return LatentSpec(heads, rank, rotary_dim, page_size, scale, rotary, torch.randn(rank), 0.01)


def cached(spec, spans, dtype):
    """Returns the second of two layers' caches, with each span's past, and the tables. Page 0 is unused."""
    width = -(-max(end for _, end in spans) // spec.page_size)
    cache = torch.full((1 + len(spans) * width, 2, spec.page_size, spec.rank + spec.rotary_dim), torch.nan)
    tables = (1 + torch.randperm(len(spans) * width)).view(len(spans), width)
    for table, (start, _) in zip(tables, spans, strict=True):
        held = torch.arange(start)
        cache[table[held // spec.page_size], 1, held % spec.page_size] = torch.randn(start, cache.shape[3])
    return cache.to(dtype).flatten(2)[:, None, 1:], tables.tolist()


@pytest.mark.parametrize(
    ("sizes", "fp8", "spans"),
    [
        ((3, 24, 6, 5), False, [(0, 1), (70, 113), (599, 600), (0, 2)]),
        ((18, 40, 8, 16), True, [(30, 35), (255, 256), (256, 257)]),
        ((32, 512, 64, 16), False, [(30, 33), (40, 41)]),
    ],
)
def test_storing_and_both_forms_match_the_reference(kernels, dtype, sizes, fp8, spans):
    spec, device = make_spec(*sizes), kernels.device
    cache, tables = cached(spec, spans, torch.float8_e4m3fn if fp8 else dtype)
    batch = make_batch(spans, tables)
    count, widths = len(batch.tokens), (spec.heads * spec.rank, spec.heads * spec.rotary_dim)
    q_latent, q, kv = (rows(count + 2, width, dtype) for width in (*widths, spec.rank + spec.rotary_dim))

    own = moved(cache, device)
    given = moved(spec, device), own, padded(batch, device)
    q_rotary = kernels.latent_store(moved(q, device), moved(kv, device), *given)
    found = kernels.latent_attention(moved(q_latent, device), q_rotary, *given)

    close(q_rotary[:count], REFERENCE.latent_store(q[:count], kv[:count], spec, cache, batch), dtype)
    close(own, cache, dtype)
    queries = q_latent[:count], q_rotary[:count].cpu()
    close(found[:count], REFERENCE.latent_attention(*queries, spec, own.float().cpu(), batch), dtype)


def test_an_e4m3_entry_saturates(kernels, dtype):
    spec, device = make_spec(1, 16, 2, 1), kernels.device
    spec.norm.fill_(1e4)
    cache, batch = torch.zeros(1, 1, 1, 18, device=device).to(torch.float8_e4m3fn), make_batch([(0, 1)])
    kv = torch.tensor([[1.0, -1.0] * 9], dtype=dtype, device=device)
    kernels.latent_store(kv[:, :2], kv, moved(spec, device), cache, moved(batch, device))
    assert cache.float().flatten()[:16].tolist() == [448, -448] * 8


@pytest.fixture
def attend(kernels, dtype):
    """attend(spans, answers) returns the spans' rows, which all read the same 260 entries."""
    spec, device = make_spec(3, 24, 6, 5), kernels.device
    cache, tables = cached(spec, [(260, 260)], dtype)
    queries = [torch.randn(260, 3 * width).to(device, dtype) for width in (24, 6)]

    def run(spans, answers):
        batch = padded(make_batch(spans, tables * len(spans), answers=answers), device, 0)
        own = (each[batch.positions] for each in queries)
        return kernels.latent_attention(*own, moved(spec, device), moved(cache, device), batch)

    return run


def test_a_prompts_row_has_the_same_bits_in_any_chunk(attend):
    assert torch.equal(attend([(0, 1), (1, 37), (37, 69), (69, 70)], [0] * 4), attend([(0, 70)], [0]))


def test_an_answers_row_has_the_same_bits_alone_and_among_drafts(attend, monkeypatch):
    """The rows cross the edges of a split, of a tile and of a slab."""
    alone = torch.cat([attend([(position, position + 1)], [1]) for position in range(253, 258)])
    monkeypatch.setattr(attention, "_SLAB_ELEMENTS", 6 * 3 * 24)
    assert torch.equal(attend([(5, 6), (0, 3), (253, 258)], [1, 0, 1])[4:], alone)
