"""Sparse attention on the native kernels, with NaN in all that was never written."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest
import torch

from disagg.kernels.native.replay import Recorder, Watch
from tests.disagg.kernels.batches import overwrite
from tests.disagg.kernels.native_sets import close, rounding
from tests.disagg.kernels.sparse_cases import REFERENCE, LatentLayer, Layer, joined
from tests.linear_attn.cases import ints

BF16 = torch.bfloat16
SHAPES = [
    {},
    {"top": 70, "index_heads": 5, "index_dim": 64},  # more chosen tokens than a key block
    {"every": 1, "top": 9},
    {"every": 2, "page": 2, "dim": 10, "index_dim": 10},
    {"every": 3, "page": 6, "top": 90},
    {"every": 32, "page": 32, "top": 2},
]


def in_chunks(layer, kernels, cache, edges):
    return joined([layer.step(kernels, cache, layer.batch({0: span})) for span in pairwise(edges)])


@pytest.mark.parametrize("pages_dtype", [BF16, torch.float8_e4m3fn])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_kernel_matches_the_reference(kernels, shape, pages_dtype):
    layer = Layer(331, **shape)
    cache = layer.cache(BF16, pages_dtype)
    found = in_chunks(layer, kernels, cache, [0, 1, 2, 21, 26, 27, 300, 330, 331])
    layer.assert_matches_reference(found, cache, partial(close, tolerance=rounding(kernels)))


@pytest.mark.parametrize("pages_dtype", [BF16, torch.float8_e4m3fn])
@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"top": 270, "index_heads": 64},
        {"page": 2, "heads": 13, "rank": 10, "index_heads": 3, "index_dim": 10},
    ],
    ids=str,
)
def test_every_kernel_over_latents_matches_the_reference(kernels, shape, pages_dtype):
    layer = LatentLayer(301, **shape)
    cache = layer.cache(BF16, pages_dtype)
    found = in_chunks(layer, kernels, cache, [0, 1, 2, 21, 26, 27, 290, 300, 301])
    layer.assert_matches_reference(found, cache, partial(close, tolerance=rounding(kernels)))


def test_latents_that_a_row_did_not_choose_do_not_affect_it(kernels):
    layer = LatentLayer(70)
    cache = layer.cache(BF16)
    whole = in_chunks(layer, kernels, cache, [0, 70])
    layer.spoil_unchosen(cache, whole.chosen[-1], 69)
    assert torch.equal(layer.step(kernels, cache, layer.batch({0: (69, 70)})).out, whole.out[-1:])


def test_ties_go_to_the_earlier_tokens_under_negative_weights(kernels):
    layer = LatentLayer(64, top=18)
    keys = layer.cache(BF16).keys.fill_(-1)
    keys[layer.tables[0, 1]] = 1  # tokens 16 to 31 score below 0, and the others 0
    given = torch.ones(1, 19 * 24), layer.index, keys, layer.batch({0: (63, 64)}), -torch.ones(1, 19)
    for each in (kernels, REFERENCE):
        assert each.sparse.select(*given).tolist() == [[*range(16), 32, 33]]


@pytest.mark.parametrize("kind", [Layer, LatentLayer])
def test_a_row_has_the_same_bits_in_any_chunk_and_batch_and_on_any_threads(kernels, kind):
    layer = kind(90)
    whole, cache = in_chunks(layer, kernels, layer.cache(BF16), [0, 90]), layer.cache(BF16)
    kernels.use_cores([0])
    for spans in ({0: (0, 22), 1: (0, 1)}, {2: (0, 61), 1: (1, 50), 0: (22, 23)}, {1: (50, 51), 2: (61, 90)}):
        found = layer.step(kernels, cache, batch := layer.batch(spans))
        assert torch.equal(found.chosen, whole.chosen[batch.positions])
        assert torch.equal(found.out, whole.out[batch.positions])


def test_rows_within_the_reach_have_dense_attentions_bits(kernels):
    layer = Layer(30)
    cache, batch, reach = layer.cache(BF16), layer.batch({0: (0, 30)}), layer.index.reach
    found = layer.step(kernels, cache, batch).out
    dense = kernels.attention(layer.qkv[:, : 6 * 32], layer.spec, cache.kv, batch, layer.gate)
    assert torch.equal(found[:reach], dense[:reach])
    assert not torch.equal(found[reach], dense[reach])


def test_pages_that_a_row_did_not_choose_do_not_affect_it(kernels):
    layer = Layer(203)
    cache = layer.cache(BF16)
    whole = in_chunks(layer, kernels, cache, [0, 202, 203])
    unread = sorted({*range(12)} - {*(whole.chosen[-1] // 4).tolist()})
    cache.kv[layer.tables[0, unread]] = torch.nan
    found = layer.step(kernels, cache, layer.batch({0: (202, 203)}), whole.chosen[-1:])
    assert torch.equal(found.out, whole.out[-1:])


def test_ties_go_to_the_earlier_groups(kernels):
    layer = Layer(64)
    keys = layer.cache(BF16).keys.fill_(-1)
    keys[layer.tables[0, 2]] = 1  # only groups 8 to 11 score above 0
    for each in (kernels, REFERENCE):
        chosen = each.sparse.select(torch.ones(1, 48), layer.index, keys, layer.batch({0: (63, 64)}))
        assert chosen.tolist() == [[0, 8, 9, 10, 11]]


def test_a_sequence_with_drafts_leaves_its_slot_unwritten(kernels):
    layer = Layer(40)
    recent = layer.cache(BF16).recent.fill_(7)
    batch = replace(layer.batch({0: (30, 33), 1: (30, 31)}), trial=ints([1, 0]))
    kernels.sparse.keep_recent(torch.ones(4, 24), recent, batch)
    assert recent[:, :, 0].tolist() == [[7, 7, 7], [7, 7, 1], [7, 7, 7]]


def test_a_step_recorded_within_the_reach_is_replayed_beyond_it(kernels):
    layer, sparse, calls = Layer(40), kernels.sparse, []
    expected, cache = in_chunks(layer, kernels, layer.cache(BF16), [0, 40]).out, layer.cache(BF16)
    qkv, gate, qk = inputs = [each[:1].clone() for each in (layer.qkv, layer.gate, layer.qk)]

    def forward(batch, rows=None):
        calls.append(batch)
        q = kernels.rope_store(qkv, layer.spec, cache.kv, batch)
        queries = sparse.pool_store(qk, layer.index, cache.keys, cache.recent, batch)
        sparse.keep_recent(qk[:, -24:], cache.recent, batch)
        chosen = sparse.select(queries, layer.index, cache.keys, batch)
        return sparse.attention(q, layer.spec, cache.kv, batch, gate, layer.index, chosen)

    recorded = layer.batch({0: (0, 1)})
    with Watch() as watch:
        recording = Recorder(kernels, forward, 1).record(recorded)
    assert not watch.torch_computed
    for position in range(40):
        for given, source in zip(inputs, (layer.qkv, layer.gate, layer.qk), strict=True):
            given.copy_(source[position])
        overwrite(recorded, layer.batch({0: (position, position + 1)}))
        assert torch.equal(recording.replay()[0], expected[position])
    assert len(calls) == 1


def test_bad_arguments_are_refused(kernels):
    layer = Layer(40)
    cache, batch = layer.cache(BF16), layer.batch({0: (0, 40)})
    with pytest.raises(ValueError, match="chosen groups must be from 0 to 11"):
        layer.step(kernels, cache, batch, torch.full((40, 5), 12, dtype=torch.int32))
    with pytest.raises(ValueError, match="need 3 recent keys, not 2"):
        kernels.sparse.pool_store(layer.qk, layer.index, cache.keys, cache.recent[:, :2], batch)
    with pytest.raises(ValueError, match="a page's pooled keys must be"):
        kernels.sparse.select(layer.qk[:, :48], layer.index, cache.kv, batch)
    with pytest.raises(ValueError, match="a multiple of a group's 3 tokens"):
        kernels.sparse.select(layer.qk[:, :48], replace(layer.index, every=3), cache.keys, batch)


def test_bad_arguments_for_latents_are_refused(kernels):
    layer = LatentLayer(40)
    cache, batch, q = layer.cache(BF16), layer.batch({0: (0, 40)}), torch.ones(40, 19 * 24)
    with pytest.raises(ValueError, match="chosen groups must be from 0 to 47"):
        layer.step(kernels, cache, batch, torch.full((40, 9), 48, dtype=torch.int32))
    with pytest.raises(ValueError, match="the bias of a LayerNorm"):
        kernels.sparse.token_store(q, q[:, :24], replace(layer.index, k_bias=None), cache.keys, batch)
    with pytest.raises(ValueError, match="weights"):
        kernels.sparse.select(q, layer.index, cache.keys, batch, q[:, :18])
