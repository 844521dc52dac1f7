"""Moves a page and a slot between workers of unlike tensor-parallel sizes, with real models' layouts."""

from itertools import product

import pytest
import torch

from disagg.runner import Ranks
from disagg.sharding import divisible, pieces, share
from tests.disagg.models.driving import TOKENS, on_ranks, start, step_logits, work

# The (heads, width) of each section of a convolution's channels: q, k, v, or x, B, C.
SECTIONS = {
    "llama": [],
    "qwen3_5": [(2, 16), (2, 16), (4, 24)],
    "nemotron_h": [(8, 12), (2, 16), (2, 16)],
    "granitemoehybrid": [(16, 8), (1, 24), (1, 24)],
}


def tensors(runner):
    """What page 1 and slot 1 hold, by name, as integers."""
    pool, layout = runner.pool, runner.layout
    views = {f"kv.{layer}": pool.layer(layer)[1] for layer in range(layout.num_layers)}
    views |= {state.name: pool.state(state.name)[1] for state in layout.states}
    return {
        name: view.view(torch.int32 if view.itemsize == 4 else torch.int16) for name, view in views.items()
    }


def held(whole, heads, rank, size, dim=0):
    """A rank's heads, worked out without the code under test."""
    each = whole.chunk(heads, dim)
    return each[rank // (size // heads)] if heads < size else whole.chunk(size, dim)[rank]


def part(name, whole, sections, rank, size):
    if not name.endswith("window"):
        return held(whole, len(whole), rank, size)
    split = whole.split([heads * width for heads, width in sections], dim=1)
    return torch.cat(
        [held(x, heads, rank, size, 1) for x, (heads, _) in zip(split, sections, strict=True)], 1
    )


def pull(sources, target, rank, size, pages):
    def block(runner, index, is_slot):
        layout, buffer = runner.layout, runner.pool.buffer
        if is_slot:
            return buffer[layout.slot_offset(runner.pool.num_pages) + index * layout.slot_bytes :]
        return buffer[index * layout.page_bytes :]

    for index, is_slot in [(1, True), *((page, False) for page in pages)]:
        runs = target.slot_runs if is_slot else target.page_runs
        for source, source_offset, offset, nbytes in pieces(runs, len(sources), rank, size):
            bytes_read = block(sources[source], index, is_slot)[source_offset:][:nbytes]
            block(target, index, is_slot)[offset:][:nbytes] = bytes_read


@pytest.mark.parametrize(("source_size", "size"), list(product([1, 2, 4], repeat=2)))
@pytest.mark.parametrize("family", SECTIONS)
def test_every_unique_value_arrives_in_its_place(checkpoint, family, source_size, size):
    folder, sections = checkpoint(family), SECTIONS[family]
    whole, count = {}, 0
    for name, view in tensors(start(folder)).items():
        whole[name] = torch.arange(count, count + view.numel()).view(view.shape).to(view.dtype)
        count += view.numel()
    assert count < 2**15
    sources = [start(folder, ranks=Ranks(rank, source_size)) for rank in range(source_size)]
    for rank, source in enumerate(sources):
        for name, view in tensors(source).items():
            view.copy_(part(name, whole[name], sections, rank, source_size))

    for rank in range(size):
        target = start(folder, ranks=Ranks(rank, size))
        pull(sources, target, rank, size, pages=[1])
        for name, view in tensors(target).items():
            assert torch.equal(view, part(name, whole[name], sections, rank, size)), name
            view.fill_(-1)
        assert (target.pool.buffer == 255).all(), "bytes landed outside the page and the slot"


@pytest.mark.parametrize(("source_size", "size"), [(1, 2), (2, 4), (4, 1)])
@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h"])
def test_a_sequence_continues_at_another_size(checkpoint, tmp_path, family, source_size, size):
    folder, head, tail = checkpoint(family), work(1, TOKENS[:40]), work(1, TOKENS[40:], 40)

    def prefill(ranks):
        runner = start(folder, dtype="float32", ranks=ranks)
        step_logits(runner, [head])
        return runner

    def resume(ranks):
        runner = start(folder, dtype="float32", ranks=ranks)
        pull(sources, runner, ranks.rank, size, head.pages)
        return step_logits(runner, [tail])

    sources = on_ranks(source_size, tmp_path, prefill)
    expected = step_logits(prefill(Ranks()), [tail])
    assert (on_ranks(size, tmp_path, resume)[0] - expected).abs().max() < 2e-4


def test_heads_are_split_or_replicated():
    assert [list(share(4, rank, 2)) for rank in range(2)] == [[0, 1], [2, 3]]
    assert [list(share(2, rank, 4)) for rank in range(4)] == [[0], [0], [1], [1]]
    assert [size for size in range(1, 13) if divisible(6, size)] == [1, 2, 3, 6, 12]
