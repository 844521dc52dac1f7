# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The pairs of a product, and their division into tiles.

A pair is a token and one of its experts. For a dense matrix, or for heads' matrices, it is just a token.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from linear_attn.triton.parts import ceil_div, count_tiles, follow, kernel


class Choices(NamedTuple):
    """The expert that each pair of a batch goes to."""

    ids: Tensor  # each pair's expert; or, with `starts`, the pairs' indices sorted by expert
    starts: Tensor | None = None  # [experts + 1] where each expert's pairs begin in `ids`


def tiles_of_pairs(pairs: int, experts: int, choices: Choices | None, tile_pairs: int) -> int:
    """Returns how many tiles of at most `tile_pairs` pairs a launch needs. A tile has only one expert."""
    if choices is None:
        return ceil_div(pairs, tile_pairs)
    return pairs if choices.starts is None else count_tiles(pairs, experts, tile_pairs)


@triton.jit
def list_pairs(order, first, end, COUNT: tl.constexpr):
    """Returns a tile's pairs, and which of them exist. If pairs are sorted by expert, `order` lists them."""
    rank = first + tl.arange(0, COUNT)
    pair = tl.minimum(rank, end - 1)
    if order is not None:
        pair = tl.load(order + pair)
    return pair, rank < end


@kernel("pairs")
def _group(ids, order, starts, pairs, ITEMS: tl.constexpr):
    """Sorts the pairs by expert into `order`, and writes where each expert's pairs begin to `starts`.

    It is a counting sort, with a program for each expert. One more program writes where the last expert's
    pairs end. Pairs whose expert another rank holds are left out.
    """
    follow()
    expert, earlier = tl.program_id(0), tl.full((ITEMS,), 0, tl.int32)
    for base in range(0, pairs, ITEMS):
        pair = base + tl.arange(0, ITEMS)
        earlier += (tl.load(ids + pair, pair < pairs, expert) < expert).to(tl.int32)
    rank = tl.sum(earlier)
    tl.store(starts + expert, rank)
    for base in range(0, pairs, ITEMS):
        pair = base + tl.arange(0, ITEMS)
        own = (tl.load(ids + pair, pair < pairs, -1) == expert).to(tl.int32)
        tl.store(order + rank + tl.cumsum(own, 0) - 1, pair, own > 0)
        rank += tl.sum(own)


def arrange(ids: Tensor, experts: int) -> Choices:
    """Returns the `Choices` for the tokens' experts [tokens, top_k].

    The pairs are sorted by expert only if there are enough of them that tokens are likely to share experts.
    """
    if len(ids) == 1 or 4 * ids.numel() <= experts:
        return Choices(ids.contiguous())
    order, starts = ids.new_empty(ids.numel()), ids.new_empty(experts + 1)
    _group[(experts + 1,)](ids.contiguous(), order, starts, ids.numel(), ITEMS=2048)
    return Choices(order, starts)
