"""Qwen4's sparse attention layer, against transformers' module."""

from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise

import pytest
import torch
from safetensors.torch import save_file
from transformers import Qwen4ExpTextConfig
from transformers.models.qwen4_exp import modeling_qwen4_exp as modeling

from cache_manager import KVPool
from disagg.checkpoint.config import Config
from disagg.errors import DisaggError
from disagg.kernels.torch_set import TorchKernels
from disagg.models.layers.indexed import IndexedAttention
from disagg.models.loader import Formats, Loader
from disagg.models.outline import Outline
from disagg.models.parallel.collectives import Collectives
from disagg.models.weights import DummyWeights, StoredWeights
from tests.disagg.kernels.batches import make_batch
from tests.linear_attn.cases import ints

OPTIONS = {
    "vocab_size": 64,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "attention_bias": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25},
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
PAGES = [4, 1, 5, 0, 2]
CHUNKS = (1, 1, 15, 4, 1, 1, 1, 1, 30, 2, 13)  # with edges at every place in a group, and around the budget
X = torch.randn(sum(CHUNKS), 32, generator=torch.Generator().manual_seed(0))


def load_layer(folder, weights, kernels=None, ranks=(0, 1), formats=None, **changes):
    """Returns the layer, attached to a pool that is full of NaN, and that pool."""
    config = Config(folder, {"model_type": "qwen4_exp_text"} | OPTIONS | changes)
    kernels = kernels or TorchKernels(torch.float32)
    load = Loader(config, weights, kernels, Collectives(*ranks), 16, 16 * len(PAGES), formats)
    layer = IndexedAttention(load, bias=True)
    pool = KVPool(load.parts.layout()[0], 6, 2)
    pool.buffer.fill_(255)
    load.parts.attach(pool)
    return layer, pool


def reference(folder, monkeypatch, **changes):
    """Saves the weights of a random transformers module, and returns its output for X."""
    torch.manual_seed(0)
    # transformers leaves ties to `topk`, unless it is asked to prefer the earlier group.
    stable = partial(modeling.select_topk_indices, deterministic=True)
    monkeypatch.setattr(modeling, "select_topk_indices", stable)
    config = Qwen4ExpTextConfig(**OPTIONS | changes, attn_implementation="eager")
    module = modeling.Qwen4ExpTextAttention(config, 0).requires_grad_(False)
    for parameter in module.parameters():
        parameter.normal_(std=0.2)
    save_file(module.state_dict(), folder / "model.safetensors")
    angles = modeling.Qwen4ExpTextRotaryEmbedding(config)(X, torch.arange(len(X))[None, None])
    return module(X[None], angles, torch.arange(len(X) + 1)[None])[0][0]


def step(layer, x, start, **changes):
    batch = replace(make_batch([(start, start + len(x))], [PAGES], [1]), **changes)
    out = torch.zeros_like(x)
    layer.add(out, x, batch, 1.0)
    return out


def in_chunks(layer, chunks=CHUNKS):
    return torch.cat([step(layer, X[a:b], a) for a, b in pairwise(accumulate(chunks, initial=0))])


@pytest.mark.parametrize("every", [1, 2, 4, 16])
@pytest.mark.parametrize("chunks", [CHUNKS, (len(X),)])
def test_the_layer_matches_transformers_beyond_the_budget(tmp_path, monkeypatch, every, chunks):
    expected = reference(tmp_path, monkeypatch, indexer_compress_ratio=every)
    layer, _ = load_layer(tmp_path, StoredWeights(tmp_path), indexer_compress_ratio=every)
    torch.testing.assert_close(in_chunks(layer, chunks), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("size", [2, 4])
def test_the_parts_of_all_ranks_sum_to_the_whole(tmp_path, monkeypatch, size):
    expected = reference(tmp_path, monkeypatch)
    layers = [load_layer(tmp_path, StoredWeights(tmp_path), ranks=(rank, size))[0] for rank in range(size)]
    torch.testing.assert_close(sum(map(in_chunks, layers)), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kept", [1, 2, 3, 6])
def test_rejected_drafts_leave_no_trace(tmp_path, monkeypatch, kept):
    expected = reference(tmp_path, monkeypatch)
    layer, _ = load_layer(tmp_path, StoredWeights(tmp_path))
    step(layer, X[:29], 0)
    step(layer, torch.cat([X[29 : 29 + kept], 9 * X[: 6 - kept]]), 29, trial=ints([1]))
    layer.apply_accepted(make_batch([(29, 29 + kept)], [PAGES], [1]), torch.arange(kept))
    found = step(layer, X[29 + kept :], 29 + kept)
    torch.testing.assert_close(found, expected[29 + kept :], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("start", "end"), [(0, 19), (0, 20), (10, 57), (41, 42), (43, 44), (998, 1001)])
def test_the_outline_counts_the_chosen_tokens_and_the_scored_groups(tmp_path, start, end):
    layer, pool = load_layer(tmp_path, DummyWeights())
    found = Outline((), pool.layout, 1, layer.reads)
    attended = sum(min(length, 16 + length % 4) for length in range(start + 1, end + 1))
    scored = [length // 4 if length // 4 > 4 else 0 for length in range(start + 1, end + 1)]
    assert found.attention_products(start, end) == attended * 4 * 2 * 32 + sum(scored) * 2 * 16
    assert found.decode_bytes(start, end) == attended * 512 + sum(scored) * 64
    assert found.chunk_bytes(start, end) == min(end, attended) * 512 + scored[-1] * 64


def test_fp8_pages_leave_the_indexer_in_the_models_dtype(tmp_path):
    layer, _ = load_layer(tmp_path, DummyWeights(), TorchKernels(), formats=Formats(fp8_pages=True))
    assert layer.kv.tensor.dtype == torch.float8_e4m3fn
    assert layer.keys.tensor.dtype == torch.bfloat16
    assert layer.recent.tensor.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"indexer_kv_heads": 2}, "indexer_kv_heads=2 is not implemented"),
        ({"indexer_budget": 18}, r"does not divide indexer_budget \(18\)"),
        ({"indexer_head_dim": 4}, "8 rotary dimensions exceed indexer_head_dim"),
        ({"indexer_budget": 18, "indexer_compress_ratio": 3}, "a page size that is a multiple of 3"),
    ],
)
def test_an_indexer_that_cannot_be_built_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(DisaggError, match=message):
        load_layer(tmp_path, DummyWeights(), **changes)
