"""The torch kernels' steps around the paged cache: rotation, writing entries, and attention over them."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from disagg.kernels.images import Sections
from disagg.kernels.interface import Batch
from disagg.kernels.weight_formats import FP8_MAX


def store_entries(new: Tensor, cache: Tensor, table: Tensor, batch: Batch) -> None:
    """Writes each row's fp32 entry, of `new` [T, heads, tensors, dim], to its place in a layer's pages."""
    entries = indexable(cache).unflatten(3, (-1, new.shape[3]))
    page_size = entries.shape[3]
    pages = table[batch.sequences, batch.positions // page_size]
    new = (new.clamp(-FP8_MAX, FP8_MAX) if cache.itemsize == 1 else new).to(cache.dtype)
    entries[pages, :, :, batch.positions % page_size] = indexable(new)


def attend(
    queries: Tensor,
    cache: Tensor,
    batch: Batch,
    scale: float,
    window: int = 0,
    skips_first: bool = False,
    sinks: Tensor | None = None,
    last_visible: Tensor | None = None,
) -> Tensor:
    """Returns attention for `queries` [T, heads, dim]: causal, or up to each row's `last_visible`.

    A layer's first tensor in the cache has the keys, and its last the values.
    """
    out, dim = torch.empty_like(queries), queries.shape[2]
    page_size = cache.shape[3] // dim
    sequences = zip(pairwise(batch.starts.tolist()), batch.lengths.tolist(), batch.table(window), strict=True)
    for (first, last), length, pages in sequences:
        reach = window or length
        # `oldest` is the first position that any row attends to.
        oldest = max(int(skips_first and length > 1), length - (last - first) - reach + 1)
        held = indexable(cache)[pages[oldest // page_size : -(-length // page_size)]].view(cache.dtype)
        held = held.to(queries.dtype).permute(2, 1, 0, 3).reshape(cache.shape[2], 1, cache.shape[1], -1, dim)
        held = held.narrow(3, oldest % page_size, length - oldest)
        distance = batch.positions[first:last, None] - torch.arange(oldest, length, device=queries.device)
        ahead = 0 if last_visible is None else (last_visible - batch.positions)[first:last, None]
        visible = (distance >= -ahead) & (distance < reach)
        if sinks is not None:  # a key and a value of zeros, to whose score the mask adds the sink
            held = functional.pad(held, (0, 0, 0, 1))
            scores = torch.where(visible, 0.0, -torch.inf).expand(len(sinks), -1, -1)
            visible = torch.cat([scores, sinks[:, None, None].expand(-1, last - first, 1)], dim=2)[None]
            visible = visible.to(queries.dtype)
        out[first:last] = functional.scaled_dot_product_attention(
            queries[None, first:last].transpose(1, 2),
            held[0],
            held[-1],
            visible,
            scale=scale,
            enable_gqa=True,
        )[0].transpose(0, 1)
    return out


def indexable(x: Tensor) -> Tensor:
    return x.view(torch.uint8) if x.itemsize == 1 else x


def angles_at(rotary: Tensor, positions: Tensor, offsets: Tensor | None, sections: Sections) -> Tensor:
    """Returns `rotate`'s angles for these positions, to which each frequency adds its axis's offset.

    The first columns of `offsets` [T, columns] are those of the axes.
    """
    if offsets is None:
        return rotary[positions]
    axes = [sections.axis(frequency) for frequency in range(rotary.shape[2])]
    return rotary.gather(0, (positions[:, None] + offsets[:, axes]).long()[:, None].expand(-1, 2, -1))


def rotate(x: Tensor, angles: Tensor, distance: int = 0) -> Tensor:
    """Rotates the first rotary_dim / 2 pairs of each head of x [T, heads, head_dim].

    `angles` is [T, 2, rotary_dim / 2]: the cosines and the sines. A pair's elements lie `distance` apart, by
    default rotary_dim / 2.
    """
    cos, sin = angles[:, None].unbind(2)
    half = angles.shape[2]
    gap = (distance or half) - half
    low, between, high, rest = x.float().split_with_sizes([half, gap, half, x.shape[2] - 2 * half - gap], 2)
    return torch.cat([low * cos - high * sin, between, high * cos + low * sin, rest], dim=2)
