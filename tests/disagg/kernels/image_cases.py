"""Checks of M-RoPE and of attention within images, which every kernel set must pass."""

from dataclasses import replace
from itertools import pairwise

import torch

from disagg.kernels.images import Sections
from disagg.kernels.interface import AttentionSpec
from disagg.kernels.sparse import IndexSpec
from disagg.protocol.images import Image
from disagg.runner.rotary_offsets import row_offsets
from tests.disagg.kernels.batches import make_batch
from tests.gpu.comparing import moved

DIM, HALF, PAGE, GROUP, LENGTH = 32, 12, 16, 4, 320
SECTIONS = Sections(3, 2)
# The last image crosses the end of a native key block, and each ends within an indexer's group.
IMAGES = [Image(b"a", 3, 2, 3), Image(b"b", 14, 9, 5), Image(b"c", 230, 5, 11)]
TABLE = list(range(LENGTH // PAGE))[::-1]


def rotary_positions():
    """Returns [LENGTH, 3]: each token's time, height and width, counted out one token at a time."""
    found, following = [], 0
    for image in [*IMAGES, Image(b"", LENGTH, 0, 0)]:
        while len(found) < image.start:
            found.append([following] * 3)
            following += 1
        found += [
            [following, following + y, following + x] for y in range(image.rows) for x in range(image.columns)
        ]
        following += max(image.rows, image.columns)
    return torch.tensor(found)


def rotary_tables():
    """Returns a rotary table, and the one that gives ordinary RoPE the angles of M-RoPE on `IMAGES`."""
    angles, positions = torch.rand(LENGTH, HALF) * 7, rotary_positions()
    mixed = angles[positions[:, 0]]
    for axis, count in enumerate(SECTIONS, 1):
        mixed[:, axis : 3 * count : 3] = angles[positions[:, axis], axis : 3 * count : 3]
    return [torch.stack([each.cos(), each.sin()], dim=1) for each in (angles, mixed)]


def chunk(start, end, **fields):
    return replace(make_batch([(start, end)], [TABLE], answers=[0], windows={40: [TABLE]}), **fields)


def with_offsets(start, end):
    return chunk(start, end, rotary_offsets=torch.from_numpy(row_offsets(IMAGES, start, end, GROUP)))


def empty_cache(kernels, *shape):
    return torch.full((len(TABLE), *shape), torch.nan, dtype=kernels.dtype, device=kernels.device)


def in_chunks(kernels, edges, batch_of, x, run):
    """Returns `run(rows of x, batch)` for the chunks between `edges`, joined."""
    chunks = [(x[slice(*span)], batch_of(*span)) for span in pairwise(edges)]
    return torch.cat([run(*(moved(each, kernels.device) for each in given)) for given in chunks]).cpu()


def check_rope(kernels, dtype):
    qkv, tables = torch.randn(LENGTH, 4 * DIM).to(dtype), rotary_tables()

    def run(table, edges, batch_of):
        spec = moved(AttentionSpec(2, 1, DIM, PAGE, 1, table, sections=SECTIONS), kernels.device)
        cache = empty_cache(kernels, 1, 2, PAGE * DIM)
        q = in_chunks(
            kernels, edges, batch_of, qkv, lambda x, batch: kernels.rope_store(x, spec, cache, batch)
        )
        return q, cache

    q, cache = run(tables[0], [0, 5, 30, LENGTH], with_offsets)
    expected_q, expected_cache = run(tables[1], [0, LENGTH], chunk)
    assert torch.equal(q, expected_q)
    assert torch.equal(cache, expected_cache)


def check_indexer(kernels, dtype):
    length, sparse = 64, kernels.sparse
    qk, norm, tables = torch.randn(length, 3 * DIM).to(dtype), torch.rand(DIM), rotary_tables()

    def run(table, edges, batch_of):
        spec = IndexSpec(2, DIM, GROUP, 4, PAGE, table, norm, norm, 1e-6, sections=SECTIONS)
        spec, keys = moved(spec, kernels.device), empty_cache(kernels, 1, 1, PAGE // GROUP * DIM)
        recent = empty_cache(kernels, GROUP - 1, DIM)

        def store(x, batch):
            q = sparse.pool_store(x, spec, keys, recent, batch)
            sparse.keep_recent(x[:, -DIM:], recent, batch)
            return q

        return in_chunks(kernels, edges, batch_of, qk, store), keys[TABLE[: length // PAGE]]

    q, keys = run(tables[0], [0, 5, 10, 31, 59, length], with_offsets)
    expected_q, expected_keys = run(tables[1], [0, length], chunk)
    # Two variants of a Triton kernel may sum the norm's squares in different orders.
    torch.testing.assert_close(q, expected_q)
    torch.testing.assert_close(keys, expected_keys)


def attend_within_images(kernels, qkv, edges):
    """Returns windowed attention in which each of `IMAGES` is bidirectional, computed in chunks."""
    spec = AttentionSpec(2, 1, DIM, PAGE, 0.2, None, window=40, bidirectional=True)
    cache, last = empty_cache(kernels, 1, 2, PAGE * DIM), last_visible()

    def batch_of(start, end):
        has_images = any(image.start < end and start < image.end for image in IMAGES)
        return chunk(start, end, last_visible=last[start:end].clone() if has_images else None)

    def run(x, batch):
        return kernels.attention(kernels.rope_store(x, spec, cache, batch), spec, cache, batch)

    return in_chunks(kernels, edges, batch_of, qkv, run)


def last_visible():
    last = torch.arange(LENGTH, dtype=torch.int32)
    for image in IMAGES:
        last[image.start : image.end] = image.end - 1
    return last


def expected_within_images(qkv):
    q, k, v = qkv.float().unflatten(1, (4, DIM)).transpose(0, 1).split([2, 1, 1])
    keys = torch.arange(LENGTH)
    visible = (keys <= last_visible()[:, None]) & (keys > keys[:, None] - 40)
    weights = (0.2 * q @ k.mT).masked_fill(~visible, -torch.inf).softmax(2)
    return (weights @ v).transpose(0, 1).flatten(1)
