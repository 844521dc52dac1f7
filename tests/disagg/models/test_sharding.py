"""Moves a page and a slot between workers of unlike tensor-parallel sizes, with real models' layouts."""

import os
import shutil
from copy import copy
from itertools import product

import pytest
import torch
from msgspec.structs import replace

from disagg.models.families import llama
from disagg.models.layers.attention import Attention
from disagg.models.parallel.sharding import divisible, share
from disagg.peer.actions import Grant, StartPull
from disagg.settings.options import EngineOptions
from disagg.settings.specs import WorkerSpec
from disagg.worker.rank import Rank
from tests.checkpoints import FAMILIES, reference_logits
from tests.disagg.models.driving import TOKENS, pages_of, start, step_logits, together, work
from tests.disagg.models.test_weights import rewrite

# The (heads, width) of each section of a convolution's channels: q, k, v, or x, B, C.
SECTIONS = {
    "llama": [],
    "qwen3_5": [(2, 16), (2, 16), (4, 24)],
    "nemotron_h": [(8, 12), (2, 16), (2, 16)],
    "granitemoehybrid": [(16, 8), (1, 24), (1, 24)],
}


def tensors(runner, block):
    """What the page and the slot of this number hold, by name, as integers."""
    pool, layout = runner.pool, runner.layout
    views = {
        f"kv.{layer}": pool.layer(layer)[block]
        for layer in range(sum(part.num_layers for part in layout.parts))
    }
    views |= {state.name: pool.state(state.name)[block] for state in layout.states}
    return {
        name: view.view(torch.int32 if view.itemsize == 4 else torch.int16) for name, view in views.items()
    }


def held(whole, heads, rank, size, dim=0):
    """A rank's heads, worked out without the code under test."""
    each = whole.chunk(heads, dim)
    return each[rank // (size // heads)] if heads < size else whole.chunk(size, dim)[rank]


def part(name, whole, sections, rank, size):
    if not name.endswith("inputs"):
        return held(whole, len(whole), rank, size)
    split = whole.split([heads * width for heads, width in sections], dim=1)
    return torch.cat(
        [held(x, heads, rank, size, 1) for x, (heads, _) in zip(split, sections, strict=True)], 1
    )


@pytest.fixture
def worker():
    """worker(folder, size) makes a worker's ranks, with NaN in pools whose sizes differ between workers."""
    made, stores = [], []

    def make(folder, size, dtype="auto"):
        options = EngineOptions(dtype=dtype, max_model_len=128)
        spec = WorkerSpec(id="", role="decode", model=str(folder), options=options, tp=size)
        stores.append(store := os.memfd_create("ranks"))
        ranks = together(lambda index: Rank(spec, index, store), range(size))
        for rank in ranks:
            layout, pages = rank.runner.layout, 32 + len(made)
            rank.open(pages, 4 if layout.states else 0, *[pages] * len(layout.groups.windows))
            rank.runner.pool.buffer.fill_(255)
        made.extend(ranks)
        return ranks

    yield make
    for rank in made:
        rank.exchange.endpoint.close()
    for store in stores:
        os.close(store)


def hand_off(sources, targets, pages, slot):
    """Each target rank pulls these (remote, local) blocks over the transport."""
    groups = sources[0].runner.layout.groups
    blocks = [pages, [slot] * groups.stateful, *[pages] * len(groups.windows)]
    for rank in sources:
        rank.exchange.perform(Grant(7, [[remote for remote, _ in pairs] for pairs in blocks]))
    pool = replace(sources[0].exchange.pool, addresses=[rank.exchange.endpoint.address for rank in sources])
    pull = StartPull(0, pool, 7, blocks)
    for transfer in [transfer for rank in targets for transfer in rank.exchange.perform(pull)]:
        transfer.result()


@pytest.mark.parametrize(("source_size", "size"), list(product([1, 2, 4], repeat=2)))
@pytest.mark.parametrize("family", SECTIONS)
def test_every_unique_value_arrives_in_its_place(checkpoint, worker, family, source_size, size):
    folder, sections = checkpoint(family), SECTIONS[family]
    whole, count = {}, 0
    for name, view in tensors(start(folder), 0).items():
        whole[name] = torch.arange(count, count + view.numel()).view(view.shape).to(view.dtype)
        count += view.numel()
    assert count < 2**15
    sources, targets = worker(folder, source_size), worker(folder, size)
    for index, rank in enumerate(sources):
        for name, view in tensors(rank.runner, 1).items():
            view.copy_(part(name, whole[name], sections, index, source_size))

    hand_off(sources, targets, pages=[(1, 2)], slot=(1, 2))
    for index, rank in enumerate(targets):
        for name, view in tensors(rank.runner, 2).items():
            assert torch.equal(view, part(name, whole[name], sections, index, size)), name
            view.fill_(-1)
        assert (rank.runner.pool.buffer == 255).all(), "bytes landed outside the page and the slot"


def move(sources, targets, source, target):
    """Hands the cache of the sequence `source` over, into the blocks of the sequence `target`."""
    hand_off(sources, targets, list(zip(pages_of(source), pages_of(target), strict=True)), (source, target))


def head_on(ranks):
    together(lambda rank: step_logits(rank.runner, [work(1, TOKENS[:40])]), ranks)


def tail_on(ranks, sequence):
    """Returns the logits of the tokens that follow those of `head_on`."""
    return together(lambda rank: step_logits(rank.runner, [work(sequence, TOKENS[40:], 40)]), ranks)[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_sequence_continues_at_other_sizes(checkpoint, worker, family):
    two, four, one = (worker(checkpoint(family), size, "float32") for size in (2, 4, 1))
    head_on(two)
    move(two, four, 1, 2)
    move(four, one, 2, 3)
    expected = reference_logits(checkpoint(family), TOKENS)[40:]
    assert (tail_on(four, 2) - expected).abs().max() < 2e-4
    assert (tail_on(one, 3) - expected).abs().max() < 2e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_a_cache_that_comes_back_through_other_sizes_changes_no_bit(checkpoint, worker, family):
    """Each size rounds its own sums differently, so only the size that computed a cache can show `==`."""
    two, four, one = (worker(checkpoint(family), size) for size in (2, 4, 1))
    head_on(two)
    move(two, one, 1, 2)
    move(one, four, 2, 3)
    move(four, two, 3, 0)
    assert torch.equal(tail_on(two, 0), tail_on(two, 1))


@pytest.fixture
def unlike_layers(dense_model, tmp_path, monkeypatch):
    """The dense model, with each KV head of its second layer stored twice, which changes no logit."""
    folder = shutil.copytree(dense_model, tmp_path / "model")

    def double(tensors):
        for name in (f"model.layers.1.self_attn.{part}_proj.weight" for part in "kv"):
            tensors[name] = tensors[name].unflatten(0, (2, -1)).repeat_interleave(2, 0).flatten(0, 1)

    def attention(load, **options):
        if ".1." in load._prefix:
            load.config = copy(load.config)
            load.config._options = load.config._options | {"num_key_value_heads": 4}
        return Attention(load, **options)

    rewrite(folder, double)
    monkeypatch.setattr(llama, "Attention", attention)
    return folder


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-4), ("auto", 0.3)])
@pytest.mark.parametrize(("source_size", "size"), [(1, 4), (4, 2)])
def test_layers_with_unlike_heads_continue_at_another_size(
    dense_model, unlike_layers, worker, source_size, size, dtype, tolerance
):
    sources, targets = worker(unlike_layers, source_size, dtype), worker(unlike_layers, size, dtype)
    assert sources[0].runner.fingerprint == targets[0].runner.fingerprint
    head_on(sources)
    move(sources, targets, 1, 2)
    assert (tail_on(targets, 2) - reference_logits(dense_model, TOKENS)[40:]).abs().max() < tolerance


def test_heads_are_split_or_replicated():
    assert [list(share(4, rank, 2)) for rank in range(2)] == [[0, 1], [2, 3]]
    assert [list(share(2, rank, 4)) for rank in range(4)] == [[0], [0], [1], [1]]
    assert [size for size in range(1, 13) if divisible(6, size)] == [1, 2, 3, 6, 12]
