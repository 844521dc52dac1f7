"""Sparse attention on the Triton kernels, in padded batches, with NaN in all that was never written."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from disagg.kernels.triton import sparse
from tests.disagg.kernels.sparse_cases import REFERENCE, LatentLayer, Layer, joined
from tests.gpu.comparing import MARKS, close, moved, padded
from tests.linear_attn.cases import ints

pytestmark = MARKS


def run(layer, kernels, cache, spans, answers):
    return layer.step(kernels, cache, padded(layer.batch(spans, answers), kernels.device))


@pytest.mark.parametrize(
    ("shape", "pages_dtype"),
    [
        ({}, None),
        ({"every": 1, "top": 21, "index_heads": 3}, torch.float8_e4m3fn),
        ({"every": 3, "page": 6, "top": 7, "dim": 24}, None),
    ],
    ids=str,
)
def test_every_kernel_matches_the_reference_in_both_forms(kernels, dtype, shape, pages_dtype):
    layer = Layer(38, **shape)
    cache = layer.cache(dtype, pages_dtype, kernels.device)
    steps = [((0, 1), 0), ((1, 6), 1), ((6, 29), 0), ((29, 30), 1), ((30, 35), 1), ((35, 38), 0)]
    found = joined([run(layer, kernels, cache, {0: span}, [answer]) for span, answer in steps])
    layer.assert_matches_reference(found, cache, partial(close, dtype=dtype))


@pytest.mark.parametrize(
    ("shape", "pages_dtype"),
    [({"top": 11}, None), ({"top": 13, "heads": 18, "page": 5}, torch.float8_e4m3fn)],
    ids=str,
)
def test_every_kernel_over_latents_matches_the_reference_in_both_forms(kernels, dtype, shape, pages_dtype):
    layer = LatentLayer(20, **shape)
    cache = layer.cache(dtype, pages_dtype, kernels.device)
    steps = [((0, 3), 1), ((3, 16), 0), ((16, 17), 1), ((17, 20), 1)]
    found = joined([run(layer, kernels, cache, {0: span}, [answer]) for span, answer in steps])
    layer.assert_matches_reference(found, cache, partial(close, dtype=dtype))


def test_a_row_reads_only_its_chosen_latents_in_several_splits(kernels, dtype):
    layer = LatentLayer(400, top=270, heads=16, rank=512, index_heads=1)
    cache, spans = layer.cache(dtype), {0: (399, 400)}
    expected = layer.step(REFERENCE, cache, layer.batch({0: (0, 400)}))
    layer.spoil_unchosen(cache, expected.chosen[-1], 399)
    cache.kv, cache.keys = moved(cache.kv, kernels.device), moved(cache.keys, kernels.device)
    found = layer.step(kernels, cache, moved(layer.batch(spans), kernels.device), expected.chosen[-1:])
    close(found.out, expected.out[-1:], dtype)


def test_a_row_reads_only_its_chosen_pages_in_several_splits(kernels, dtype):
    layer = Layer(700, top=40)
    cache, batch = layer.cache(dtype), layer.batch({0: (698, 699)})
    expected = layer.step(REFERENCE, cache, layer.batch({0: (0, 699)}))
    cache.kv[layer.tables[0, sorted({*range(43)} - {*(expected.chosen[-1] // 4).tolist()})]] = torch.nan
    given = layer.qkv[698:699, : 6 * 32].to(dtype), layer.spec, cache.kv, batch, layer.gate[698:699].to(dtype)
    given += layer.index, expected.chosen[-1:]
    found = kernels.sparse.attention(*(moved(each, kernels.device) for each in given))
    close(found, expected.out[-1:], dtype)


@pytest.mark.parametrize("answer", [0, 1])
@pytest.mark.parametrize("layer", [Layer(27, top=3), LatentLayer(27, top=19)], ids=["K and V", "latents"])
def test_a_row_has_the_same_bits_in_any_chunk_and_batch(kernels, dtype, monkeypatch, layer, answer):
    whole = run(layer, kernels, layer.cache(dtype, device=kernels.device), {0: (0, 27)}, [answer])
    cache = layer.cache(dtype, device=kernels.device)
    monkeypatch.setattr(sparse, "_MAX_SCORES", 1)
    monkeypatch.setattr(sparse, "_MIN_SLAB", 16)
    for spans in ({0: (0, 18), 1: (0, 1)}, {1: (1, 22), 0: (18, 19)}, {0: (19, 21), 1: (22, 27)}):
        found = run(layer, kernels, cache, spans, [answer] * 2)
        assert torch.equal(found.chosen, whole.chosen[layer.batch(spans).positions])
        assert torch.equal(found.out, whole.out[layer.batch(spans).positions])


@pytest.mark.parametrize("top", [3, 700, 1090])
def test_ties_go_to_the_earlier_groups_across_blocks_of_scores(kernels, dtype, monkeypatch, top):
    monkeypatch.setattr(sparse, "_CHOICE_BLOCK", 512)
    layer = Layer(1100, every=1, top=top)
    keys, batch = layer.cache(dtype).keys, layer.batch({0: (1099, 1100), 1: (1094, 1096)})
    keys.copy_(layer.random(*keys.shape).sign())  # small integers, whose scores are exact and often equal
    given = layer.random(3, 48).sign().to(dtype), layer.index, keys, batch
    found = kernels.sparse.select(*(moved(each, kernels.device) for each in given))
    assert torch.equal(found.cpu(), REFERENCE.sparse.select(*given))


@pytest.mark.parametrize("heads", [1, 64])
def test_ties_go_to_the_earlier_tokens_under_weights_of_either_sign(kernels, dtype, monkeypatch, heads):
    monkeypatch.setattr(sparse, "_WEIGHTED_PROGRAMS", 6)  # so that a program scores several blocks
    layer = LatentLayer(300, top=200, index_heads=heads, index_dim=128)
    keys, batch = layer.cache(dtype).keys, layer.batch({0: (299, 300), 1: (290, 292)})
    keys.copy_(layer.random(*keys.shape).sign())
    weights = layer.random(3, heads).sign() * torch.tensor([[1], [-1], [2]])
    given = layer.random(3, heads * 128).sign().to(dtype), layer.index, keys, batch, weights.to(dtype)
    found = kernels.sparse.select(*(moved(each, kernels.device) for each in given))
    assert torch.equal(found.cpu(), REFERENCE.sparse.select(*given))


@pytest.mark.parametrize("kind", ["distinct", "neighbours", "extremes", "nan"])
def test_the_choice_is_exact_for_any_bits(device, kind):
    """The scores fill two blocks and part of a third. A NaN whose bits are all set is the lowest score."""
    count, top, generator = 2 * sparse._CHOICE_BLOCK + 5, 2048, torch.Generator().manual_seed(0)
    picks = torch.randint(4, (count,), generator=generator)
    scores = {
        "distinct": torch.randn(count, generator=generator),
        "neighbours": -1 - picks * 2.0**-23,
        "extremes": torch.tensor([-torch.inf, -1e-45, 0, torch.inf])[picks],
        "nan": -(picks > 0).int(),
    }[kind].view(torch.float32)
    chosen = torch.full((top + 1,), -1, dtype=torch.int32, device=device)
    sparse._choose_groups[(1,)](
        scores.to(device), chosen, ints([count - 1]).to(device), 0, count,
        TOP=top, EVERY=1, BLOCK=sparse._CHOICE_BLOCK, num_warps=8,
    )  # fmt: skip
    best = scores.nan_to_num(-1).argsort(descending=True, stable=True)[:top]
    assert chosen.tolist() == [*sorted(best.tolist()), -1]


def test_padding_writes_no_key_of_a_token(kernels, dtype):
    layer = LatentLayer(40)
    cache = layer.cache(dtype, device=kernels.device)
    run(layer, kernels, cache, {1: (0, 3)}, [0])
    assert cache.keys.isfinite().sum() == 3 * 24


def test_neither_drafts_nor_padding_write_to_the_cache(kernels, dtype):
    layer = Layer(40)
    cache = layer.cache(dtype, device=kernels.device)
    cache.recent.fill_(7)
    batch = padded(layer.batch({1: (28, 31), 2: (30, 31)}), kernels.device)
    batch = replace(batch, trial=ints([1] + [0] * (len(batch.slots) - 1)).to(kernels.device))
    qk = torch.ones(len(batch.tokens), 72, dtype=dtype, device=kernels.device)
    kernels.sparse.pool_store(qk, moved(layer.index, kernels.device), cache.keys, cache.recent, batch)
    kernels.sparse.keep_recent(qk[:, -24:], cache.recent, batch)
    assert cache.recent[:, :, 0].tolist() == [[7, 7, 7], [7, 7, 7], [7, 7, 1]]
    assert cache.keys.isnan().all()
