"""Native attention over a window and over latents, with NaN wherever it must not read."""

import copy
import dataclasses
from itertools import pairwise

import pytest
import torch

from disagg.kernels.interface import AttentionSpec, LatentSpec
from disagg.kernels.native.replay import Recorder, Watch
from tests.disagg.kernels import native_sets
from tests.disagg.kernels.batches import make_batch, overwrite
from tests.disagg.kernels.native_sets import CORES, REFERENCE, close, exact, rounding

DTYPES = [torch.bfloat16, torch.float8_e4m3fn]
LENGTH = 560  # more than two key blocks
EDGES = [0, 1, 2, 5, 16, 17, 54, 255, 256, 257, 261, 262, 300, 301, 500, 511, 512, 513, 559, LENGTH]
NAN = 0xFF  # as every byte of a bf16 or e4m3 number


def rotary(dim):
    angles = torch.rand(LENGTH, dim // 2) * 7
    return torch.stack([angles.cos(), angles.sin()], dim=1)


class Layer:
    """Three sequences on scattered pages of a cache full of NaN. No sequence has the last page."""

    def __init__(self, kernels, spec, page_shape, dtype, width):
        self.kernels, self.spec, self.inputs = kernels, spec, exact(3, LENGTH, width)
        pages = -(-LENGTH // spec.page_size)
        self.tables = torch.randperm(3 * pages).view(3, pages).tolist()
        # The cache is one of two layers, so its pages are not adjacent.
        self.both = torch.empty(3 * pages + 1, page_shape[0], 2, *page_shape[1:], dtype=dtype)
        self.cache = self.both[:, :, 1]
        self.clear()

    def clear(self):
        self.both.view(torch.uint8).fill_(NAN)

    def rows(self, spans):
        return torch.cat([self.inputs[s, slice(*span)] for s, span in enumerate(spans)])

    def run(self, spans):
        out = self.forward(self.kernels, self.rows(spans), self.cache, self.batch(spans))
        return out.split([end - start for start, end in spans])


class Windowed(Layer):
    def __init__(self, kernels, heads, kv_heads, dim, page_size, window, dtype=torch.bfloat16):
        spec = AttentionSpec(heads, kv_heads, dim, page_size, dim**-0.5, rotary(dim), window=window)
        super().__init__(kernels, spec, (kv_heads, 2, page_size * dim), dtype, (heads + 2 * kv_heads) * dim)

    def oldest(self, position):
        return max(0, position - self.spec.window + 1)

    def batch(self, spans):
        """Returns a batch whose released pages are the page of NaN, with no page in the unwindowed group."""
        released = [self.oldest(start) // self.spec.page_size for start, _ in spans]
        tables = [[len(self.cache) - 1] * count + self.tables[s][count:] for s, count in enumerate(released)]
        return make_batch(spans, [[]] * len(spans), windows={self.spec.window: tables})

    def forward(self, kernels, qkv, cache, batch):
        return kernels.attention(kernels.rope_store(qkv, self.spec, cache, batch), self.spec, cache, batch)

    def forget(self, s, position):
        """Writes NaN over the entries before the window of `position`, in the page where it begins."""
        size, dim = self.spec.page_size, self.spec.head_dim
        page, count = divmod(self.oldest(position), size)
        keys, values = self.cache[self.tables[s][page]].view(torch.uint8).unbind(1)
        keys.unflatten(1, (dim // 2, size, -1))[:, :, :count] = NAN
        for token in range(count):
            values.unflatten(1, (size // 2, dim, 2, -1))[:, token // 2, :, token % 2] = NAN

    def in_token_order(self):
        size, dim = self.spec.page_size, self.spec.head_dim
        keys, values = self.cache.float().unbind(2)
        keys = keys.unflatten(2, (dim // 2, size, 2)).transpose(2, 3).flatten(2)
        return torch.stack([keys, values.unflatten(2, (size // 2, dim, 2)).mT.flatten(2)], dim=2)


class Latent(Layer):
    def __init__(self, kernels, heads, rank, rotary_dim, page_size, dtype=torch.bfloat16):
        dim, norm = rank + rotary_dim, torch.rand(rank) + 0.5
        spec = LatentSpec(heads, rank, rotary_dim, page_size, dim**-0.5, rotary(rotary_dim), norm, 0.01)
        self.widths = [heads * rank, heads * rotary_dim, dim]
        super().__init__(kernels, spec, (1, 1, page_size * dim), dtype, sum(self.widths))

    def batch(self, spans):
        return make_batch(spans, self.tables[: len(spans)])

    def forward(self, kernels, x, cache, batch):
        q_latent, q_rotary, kv = x.split_with_sizes(self.widths, dim=1)
        rotated = kernels.latent_store(q_rotary, kv, self.spec, cache, batch)
        return kernels.latent_attention(q_latent, rotated, self.spec, cache, batch)

    def in_token_order(self):
        return self.cache.float()


class OverStoredEntries:
    """The torch set, with attention reading `stored`, so that a differently rounded entry is no error."""

    def __init__(self, stored):
        self.rope_store, self.latent_store = REFERENCE.rope_store, REFERENCE.latent_store
        self.attention = lambda q, spec, _, batch: REFERENCE.attention(q, spec, stored, batch)
        self.latent_attention = lambda *a: REFERENCE.latent_attention(*a[:3], stored, a[4])


def run_and_compare_with_torch(layer, spans):
    found, stored = layer.run(spans), layer.in_token_order()
    unrounded = torch.full_like(stored, torch.nan)
    expected = layer.forward(OverStoredEntries(stored), layer.rows(spans), unrounded, layer.batch(spans))
    close(torch.cat(found), expected, rounding(layer.kernels))
    written = ~unrounded.isnan()
    close(stored[written], unrounded[written], torch.finfo(layer.cache.dtype).eps / 2)
    assert stored[~written].isnan().all()
    assert layer.both[:, :, 0].isnan().all()
    return found


@pytest.mark.parametrize("window", [1, 5, 16, 37, 256, 300])
@pytest.mark.parametrize(
    ("shape", "dtype"),  # heads, KV heads, head size, page size
    [
        ((4, 2, 32, 16), torch.bfloat16),
        ((7, 1, 22, 6), torch.bfloat16),
        ((1, 1, 16, 512), torch.bfloat16),
        ((2, 2, 16, 32), torch.float8_e4m3fn),
        ((3, 1, 6, 2), torch.float8_e4m3fn),
    ],
    ids=str,
)
def test_a_window_whole_and_in_pieces(kernels, shape, dtype, window):
    layer = Windowed(kernels, *shape, window, dtype)
    whole = run_and_compare_with_torch(layer, [(0, LENGTH), (0, 1), (0, 290)])

    layer.forget(0, 530)
    layer.forget(2, 289)
    batched = layer.run([(530, 533), (0, 1), (289, 290)])
    assert torch.equal(batched[0], whole[0][530:533])
    assert torch.equal(batched[2], whole[2][289:])

    layer.clear()
    kernels.use_cores(CORES[:1])
    for start, end in pairwise(EDGES):
        layer.forget(0, start)
        assert torch.equal(layer.run([(start, end)])[0], whole[0][start:end])


def test_a_window_that_holds_the_whole_sequence_changes_no_bit(kernels):
    layer = Windowed(kernels, 4, 2, 32, 16, LENGTH)
    [windowed] = layer.run([(0, LENGTH)])
    layer.spec = dataclasses.replace(layer.spec, window=0)
    batch = make_batch([(0, LENGTH)], layer.tables[:1])
    assert torch.equal(layer.forward(kernels, layer.inputs[0], layer.cache, batch), windowed)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "shape",  # heads, rank, rotary size, page size
    [(4, 32, 16, 16), (13, 22, 6, 6), (1, 2, 2, 2), (3, 40, 8, 512), (29, 6, 10, 32)],
    ids=str,
)
def test_latents_whole_and_in_pieces(kernels, shape, dtype):
    layer = Latent(kernels, *shape, dtype)
    whole = run_and_compare_with_torch(layer, [(0, 301), (0, 1), (0, 33)])
    batched = layer.run([(297, 300), (0, 1), (32, 33)])
    assert torch.equal(batched[0], whole[0][297:300])
    assert torch.equal(batched[2], whole[2][32:])

    layer.clear()
    kernels.use_cores(CORES[:1])
    for start, end in pairwise(EDGES[: EDGES.index(301) + 1]):
        assert torch.equal(layer.run([(start, end)])[0], whole[0][start:end])


def test_latents_at_the_sizes_of_deepseek_v3(kernels):
    layer = Latent(kernels, 128, 512, 64, 16)
    [whole] = run_and_compare_with_torch(layer, [(0, 19)])
    for threads in (1, 2, 3):
        kernels.use_cores(CORES[:threads])
        assert torch.equal(layer.run([(18, 19)])[0], whole[18:])


def test_a_latent_beyond_e4m3_saturates(kernels):
    layer = Latent(kernels, 1, 2, 2, 2, torch.float8_e4m3fn)
    layer.spec.norm.fill_(1e4)
    layer.inputs[0, 0, 4:6] = torch.tensor([1, -1])
    assert layer.run([(0, 1)])[0].tolist() == [[448, -448]]


def test_each_table_is_checked_against_its_own_group():
    layer = Windowed(native_sets.load(native_sets.SETS[0]), 2, 1, 8, 4, window=6)

    def run(tables, windows):
        batch = make_batch([(0, 5)], tables, windows=windows)
        return layer.forward(layer.kernels, layer.inputs[0, :5], layer.cache[:3], batch)

    assert run([[99]], {6: [[2, 0]], 7: [[99]]}).isfinite().all()
    for message, windows in [
        ("outside the cache's 3", {6: [[2, 3]]}),
        ("outside the cache's 3", {6: [[-1, 0]]}),
        ("do not fit", {6: [[0]]}),
        ("no page table for a window of 6", {7: [[0, 1]]}),
        ("window 6's table must be", {6: [[0, 1], [0, 1]]}),
    ]:
        with pytest.raises(ValueError, match=message):
            run([[0, 1]], windows)


def test_refuses_latents_that_do_not_fit():
    layer = Latent(native_sets.load(native_sets.SETS[0]), 2, 6, 4, 4)
    good = layer.spec
    for message, change in [
        ("even latent rank", {"rank": 5}),
        ("latents must be", {"rank": 8}),
        ("rotary must be", {"rotary": rotary(2)}),
        ("norm must be", {"norm": torch.ones(5)}),
        ("q must be", {"heads": 3}),
        ("do not fit", {"rotary": good.rotary[:1]}),
    ]:
        layer.spec = dataclasses.replace(good, **change)
        with pytest.raises(ValueError, match=message):
            layer.run([(0, 2)])


def test_a_pass_with_windows_latents_and_norms_after_is_replayed(kernels):
    windowed, latent = Windowed(kernels, 2, 1, 8, 4, window=6), Latent(kernels, 2, 6, 4, 4)
    table, norm = kernels.matrix(exact(50, 32)), torch.rand(32)
    by_head, down = kernels.head_matrices(exact(2, 15, 8)), kernels.matrix(exact(32, 6))
    gated, router = kernels.matrix(exact(12, 12), None, "geglu"), kernels.matrix(exact(5, 32), fp32=True)
    passes = []

    def forward(batch, rows=None):
        passes.append(batch)
        residual = kernels.embed(batch.tokens, table, 1.5)
        x = windowed.forward(kernels, residual, windowed.cache, batch)
        x = latent.forward(kernels, kernels.linear_by_head(x, by_head), latent.cache, batch)
        part = kernels.zeros_like(residual)
        kernels.linear_add(part, kernels.linear(x, gated), down)
        kernels.norm_add(residual, part, norm, 0.01)
        return kernels.logits(residual, router)

    def batch(position):
        spans = [(position, position + 1)] * 2
        tokens, tables = torch.tensor([position, 49 - position]).int(), latent.batch(spans).page_table
        return dataclasses.replace(windowed.batch(spans), tokens=tokens, page_table=tables)

    expected = [forward(batch(position)) for position in range(20)]
    for each in (windowed, latent, passes):
        each.clear()
    recorded = copy.deepcopy(batch(0))
    with Watch() as watch:
        recording = Recorder(kernels, forward, 50).record(recorded)
    assert not watch.torch_computed
    for position in range(20):
        overwrite(recorded, batch(position))
        assert torch.equal(recording.replay(), expected[position])
    assert len(passes) == 1

    recorded.window_tables[6][0, 0] = len(windowed.cache)
    with pytest.raises(ValueError, match="outside the cache"):
        recording.replay()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(4, 2, 32, 16), (3, 1, 6, 2)])  # heads, KV heads, head size, page size
def test_nan_at_a_skipped_first_position_does_no_harm(kernels, shape, dtype):
    layer = Windowed(kernels, *shape, 0, dtype)
    layer.spec = spec = dataclasses.replace(layer.spec, skips_first=True)
    layer.inputs[:, 0] = torch.nan
    for spans in [(0, 1), (0, 20), (0, 300)], [(1, 2), (20, 23), (300, 301)]:
        batch = make_batch(spans, layer.tables)
        q = kernels.rope_store(layer.rows(spans), spec, layer.cache, batch)
        found, defined = kernels.attention(q, spec, layer.cache, batch), batch.positions > 0
        expected = REFERENCE.attention(q, spec, layer.in_token_order(), batch)
        assert found[defined].isfinite().all()
        close(found[defined], expected[defined], rounding(kernels))
