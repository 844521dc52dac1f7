"""Runs sparse attention's kernels, of any set, on a cache that starts full of NaN."""

from dataclasses import replace
from types import SimpleNamespace

import torch

from disagg.kernels.interface import AttentionSpec, LatentSpec
from disagg.kernels.sparse import IndexSpec
from disagg.kernels.torch_set import TorchKernels
from tests.disagg.kernels.batches import make_batch
from tests.gpu.comparing import moved

REFERENCE = TorchKernels(torch.float32)
SEQUENCES = 3


class Layer:
    """One layer's specs, and the inputs of one text. Every sequence has that text, in its own pages."""

    def __init__(self, length, every=4, top=5, page=16, dim=32, index_heads=2, index_dim=24):
        self.generator = torch.Generator().manual_seed(0)
        self.length, angles = length, self.random(length, 4)
        rotary, norms = torch.stack([angles.cos(), angles.sin()], 1), 1 + self.random(2, index_dim) / 4
        self.spec = AttentionSpec(6, 2, dim, page, 0.2, None)
        self.index = IndexSpec(index_heads, index_dim, every, top, page, rotary, *norms, 1e-6)
        self.qkv, self.gate = self.random(length, 10 * dim), self.random(length, 6 * dim)
        self.qk = self.random(length, (index_heads + 1) * index_dim)
        pages = SEQUENCES * -(-length // page)
        self.tables = torch.randperm(pages, generator=self.generator).view(SEQUENCES, -1)

    def random(self, *shape):
        """Returns random numbers that bf16 holds."""
        return torch.randn(shape, generator=self.generator).bfloat16().float()

    def cache(self, dtype, pages_dtype=None, device="cpu"):
        def nans(count, *shape, dtype=dtype):
            return torch.full((count, 2, *shape), torch.nan, device=device).to(dtype)[:, 1]

        index, pages = self.index, self.tables.numel()
        return SimpleNamespace(
            kv=nans(pages, 2, 2, index.page_size * self.spec.head_dim, dtype=pages_dtype or dtype),
            keys=nans(pages, 1, 1, index.page_size // index.every * index.head_dim),
            recent=nans(SEQUENCES, max(1, index.every - 1), index.head_dim),
        )

    def batch(self, spans, answers=None):
        """`spans` maps a sequence to its first position and its end."""
        return make_batch([*spans.values()], self.tables[[*spans]].tolist(), [*spans], answers=answers)

    def step(self, kernels, cache, batch, chosen=None):
        """Returns the rows' index queries, chosen groups and results. `chosen` overrides the choice."""
        sparse, index = kernels.sparse, moved(self.index, kernels.device)
        dtype = torch.float32 if kernels.name == "native" else kernels.dtype
        positions, real = batch.positions.cpu(), int(batch.starts[-1])
        qkv, gate, qk = (each[positions].to(kernels.device, dtype) for each in (self.qkv, self.gate, self.qk))
        q = kernels.rope_store(qkv, self.spec, cache.kv, batch)
        queries = sparse.pool_store(qk, index, cache.keys, cache.recent, batch)
        sparse.keep_recent(qk[:, -index.head_dim :], cache.recent, batch)
        if chosen is None:
            chosen = sparse.select(queries, index, cache.keys, batch)
        out = sparse.attention(q, self.spec, cache.kv, batch, gate, index, chosen)
        return SimpleNamespace(q=queries[:real].cpu(), chosen=chosen[:real].cpu(), out=out[:real].cpu())

    def assert_matches_reference(self, found, cache, close):
        """Checks sequence 0's whole text, one kernel at a time, so that a rounding flips no choice."""
        batch, own = self.batch({0: (0, self.length)}), self.cache(cache.keys.dtype, cache.kv.dtype)
        expected = self.step(REFERENCE, own, batch, found.chosen)
        keys, pages = cache.keys.cpu(), self.tables[0]
        close(found.q, expected.q)
        torch.testing.assert_close(keys[pages], own.keys[pages], equal_nan=True)
        assert torch.equal(cache.recent[0].cpu(), own.recent[0])
        assert torch.equal(found.chosen, REFERENCE.sparse.select(found.q, self.index, keys, batch))
        close(found.out, expected.out)


class LatentLayer(Layer):
    """A layer with latents, whose indexer has a key for each token and a weight for each head."""

    def __init__(self, length, top=9, page=16, heads=6, rank=24, index_heads=19, index_dim=24):
        super().__init__(length, 1, top, page, index_heads=index_heads, index_dim=index_dim)
        self.index = replace(self.index, q_norm=None, k_bias=self.random(index_dim))
        self.spec = LatentSpec(
            heads, rank, 8, page, rank**-0.5, self.index.rotary, 1 + self.random(rank) / 4, 0.01
        )
        self.widths = [heads * rank, heads * 8, rank + 8, index_heads * index_dim, index_dim, index_heads]
        self.x = self.random(length, sum(self.widths))

    def cache(self, dtype, pages_dtype=None, device="cpu"):
        def nans(width, dtype):
            shape = self.tables.numel(), 2, 1, 1, self.spec.page_size * width
            return torch.full(shape, torch.nan, device=device).to(dtype)[:, 1]

        return SimpleNamespace(
            kv=nans(self.widths[2], pages_dtype or dtype), keys=nans(self.widths[4], dtype)
        )

    def step(self, kernels, cache, batch, chosen=None):
        sparse, index, spec = (
            kernels.sparse,
            moved(self.index, kernels.device),
            moved(self.spec, kernels.device),
        )
        dtype, real = torch.float32 if kernels.name == "native" else kernels.dtype, int(batch.starts[-1])
        x = self.x[batch.positions.cpu()].to(kernels.device, dtype)
        q_latent, q_rotary, kv, q, k, weights = x.split_with_sizes(self.widths, 1)
        q_rotary = kernels.latent_store(q_rotary, kv, spec, cache.kv, batch)
        queries = sparse.token_store(q, k, index, cache.keys, batch)
        if chosen is None:
            chosen = sparse.select(queries, index, cache.keys, batch, weights)
        out = sparse.latent_attention(
            q_latent, q_rotary, spec, cache.kv, batch, index, chosen.to(kernels.device)
        )
        return SimpleNamespace(q=queries[:real].cpu(), chosen=chosen[:real].cpu(), out=out[:real].cpu())

    def assert_matches_reference(self, found, cache, close):
        """Checks sequence 0's whole text. The reference attends to the entries that `cache` holds."""
        batch, own = self.batch({0: (0, self.length)}), self.cache(cache.keys.dtype, cache.kv.dtype)
        keys, kv = cache.keys.cpu(), cache.kv.cpu()
        q_latent, q_rotary, *_, weights = self.x.split_with_sizes(self.widths, 1)
        close(found.q, self.step(REFERENCE, own, batch).q)
        torch.testing.assert_close(keys, own.keys, equal_nan=True)
        assert torch.equal(found.chosen, REFERENCE.sparse.select(found.q, self.index, keys, batch, weights))
        q_rotary = REFERENCE.latent_store(q_rotary, self.x[:, : self.widths[2]], self.spec, own.kv, batch)
        given = q_latent, q_rotary, self.spec, kv, batch, self.index, found.chosen
        close(found.out, REFERENCE.sparse.latent_attention(*given))

    def spoil_unchosen(self, cache, chosen, position):
        """Writes NaN over every latent of sequence 0 before `position` that is not `chosen`."""
        unread, size = torch.tensor(sorted({*range(position)} - {*chosen.tolist()})), self.spec.page_size
        cache.kv[:, 0, 0].unflatten(1, (size, -1))[self.tables[0, unread // size], unread % size] = torch.nan


def joined(steps):
    """Returns the results of several steps as those of one."""
    names = vars(steps[0])
    return SimpleNamespace(**{name: torch.cat([getattr(each, name) for each in steps]) for name in names})
