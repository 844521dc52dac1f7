# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The kernels that compute adapters' terms, `b @ (a @ x)`, with one more launch for each product.

`shrink` multiplies each pair by the `a` of its own slot, as one chain of tensor-core steps over the inputs.
The product's own kernel then calls `add_terms`, which continues each output's chain over the columns of `b`.
A tile takes the `b` of several slots and sections, and an output meets zeros in all but its own. Zeros leave
a sum as it was, and a step of 16 columns never holds two slots or sections. So a row's bits depend on neither
its slot's number nor its neighbours' adapters.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.traits import TRAITS
from disagg.kernels.triton.pairs import Choices, list_pairs, tiles_of_pairs
from disagg.kernels.triton.tiles import Card, Tile, size_class
from disagg.kernels.triton.weights import Matrix, SlotFactors, prefetch
from linear_attn.triton.parts import INTERPRETED, MAX_REGISTERS, ceil_div, dot, follow, kernel, locate

RANK_STEP = tl.constexpr(TRAITS["triton"].rank_step)  # the columns of one tensor-core step
_NO_SLOT = tl.constexpr(1 << 30)  # above every slot

# With 64 rows for four warps, these tiles take the same instruction as the product's built-in ones.
_FEW_PAIRS, _MANY_PAIRS = Tile(16, 64, 128, 4, 4), Tile(64, 64, 64, 4, 4)
_FP32_FEW_PAIRS, _FP32_MANY_PAIRS = Tile(16, 16, 64, 4, 3), Tile(64, 16, 32, 8, 3)


class Shrunk(NamedTuple):
    """What a product's kernel needs to add the adapters' terms."""

    slots: Tensor  # [tokens]
    ranks: Tensor
    low: Tensor  # [pairs, heads, sections * rank]: a @ x, written only for the pairs that have an adapter
    b: Tensor
    top_k: int  # the pairs of each token
    rank: int
    bounds: tuple[int, ...]


@triton.jit
def _slots_of(slots, ranks, token, live):
    """Returns each token's slot, or 0 if that slot has no factors for this matrix."""
    slot = tl.load(slots + token, live, 0)
    return tl.where(tl.load(ranks + slot) > 0, slot, 0)


@triton.jit
def _next_slot(slot, after):
    """Returns the lowest of a tile's slots above `after`, or `_NO_SLOT`."""
    return tl.min(tl.where(slot > after, slot, _NO_SLOT))


@kernel("pairs")
def _shrink(
    x, a, slots, ranks, ids, starts, low, pairs, x_stride, inputs,
    EXPERTS: tl.constexpr, HEADS: tl.constexpr, REPEATS: tl.constexpr, TOP_K: tl.constexpr,
    RANK: tl.constexpr, WIDTH: tl.constexpr, PAIRS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Computes one block of the WIDTH rows of `a`, for one tile of pairs that have the same expert or head.

    The programs along the grid's third axis divide the slots among them.
    """
    follow()
    BLOCKS: tl.constexpr = (WIDTH + ROWS - 1) // ROWS
    tile, head = tl.program_id(0) // BLOCKS, tl.program_id(1)
    if ids is None:
        expert, first, end = head, tile * PAIRS, pairs
    elif starts is None:
        expert, first, end = tl.load(ids + tile), tile, tile + 1
        if expert >= EXPERTS:  # another rank holds it
            return
    else:
        expert, _, first, end = locate(starts, EXPERTS, tile, PAIRS)
        if first >= end:
            return
    pair, live = list_pairs(None if starts is None else ids, first, end, PAIRS)
    own = _slots_of(slots, ranks, pair // TOP_K, live)
    own = tl.where(own % tl.num_programs(2) == tl.program_id(2), own, 0)
    row = tl.program_id(0) % BLOCKS * ROWS + tl.arange(0, ROWS)
    x += (pair // REPEATS).to(tl.int64)[None, :] * x_stride + head * inputs
    low += (pair.to(tl.int64)[None, :] * HEADS + head) * WIDTH + row[:, None]

    slot = _next_slot(own, 0)
    while slot < _NO_SLOT:
        chosen, used = (own == slot)[None, :], (row < WIDTH) & (row % RANK < tl.load(ranks + slot))
        factor = a + (((slot - 1) * EXPERTS + expert).to(tl.int64) * WIDTH + tl.where(used, row, 0)) * inputs
        if not INTERPRETED:  # few programs read `a`, so each would wait for the card's memory in every pass
            for ahead in range(0, inputs, 8192 // a.dtype.element_ty.primitive_bitwidth):
                prefetch(factor + ahead, inputs - ahead)
        y = tl.full((ROWS, PAIRS), 0, tl.float32)
        for base in range(0, inputs, COLUMNS):
            column = base + tl.arange(0, COLUMNS)
            weights = tl.load(
                factor[:, None] + column[None, :], used[:, None] & (column < inputs)[None, :], 0.0
            )
            y = dot(weights, tl.load(x + column[:, None], chosen & (column[:, None] < inputs), 0.0), y)
        tl.store(low, y, chosen & (row < WIDTH)[:, None])
        slot = _next_slot(own, slot)


def shrink(
    x: Tensor, matrix: Matrix, slots: Tensor, pairs: int, choices: Choices | None, card: Card
) -> Shrunk:
    """Multiplies each of a product's `pairs` by the `a` of its token's slot. x is as `product` takes it."""
    assert matrix.factors
    a, b, ranks, bounds, _ = matrix.factors
    count, experts, sections, rank, inputs = a.shape
    width, top_k = sections * rank, pairs // len(slots)
    few, many = (_FP32_FEW_PAIRS, _FP32_MANY_PAIRS) if a.itemsize == 4 else (_FEW_PAIRS, _MANY_PAIRS)
    tile = few if size_class(matrix, pairs) < many.pairs else many
    programs = tiles_of_pairs(pairs, experts, choices, tile.pairs) * ceil_div(width, tile.rows)
    # Slots get programs of their own only while the card has room for them.
    lanes = min(count, len(slots), ceil_div(2 * card.multiprocessors, programs * matrix.heads))
    low, (ids, starts) = a.new_empty(pairs, matrix.heads, width), choices or (None, None)
    _shrink[programs, matrix.heads, lanes](
        x, a, slots, ranks, ids, starts, low, pairs, x.stride(0), inputs,
        EXPERTS=experts, HEADS=matrix.heads, REPEATS=pairs // len(x), TOP_K=top_k, RANK=rank, WIDTH=width,
        PAIRS=tile.pairs, ROWS=tile.rows, COLUMNS=tile.columns,
        num_warps=tile.warps, num_stages=tile.stages, maxnreg=MAX_REGISTERS,
    )  # fmt: skip
    return Shrunk(slots, ranks, low, b, top_k, rank, bounds)


@triton.jit
def add_terms(
    y, slots, ranks, low, b, pair, live, row, expert, rows,
    EXPERTS: tl.constexpr, HEADS: tl.constexpr, TOP_K: tl.constexpr, RANK: tl.constexpr, BOUNDS: tl.constexpr,
    COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Adds `b @ low` to a product's tile y [row, pair]. `row` counts within one expert's or head's `rows`.

    The loop runs over the columns of `b` for each section of the tile, of each slot from the tile's lowest to
    its highest. So the loads of several slots are in flight at once, and a tile without adapters makes none.
    """
    STEPS: tl.constexpr = RANK // RANK_STEP
    own = _slots_of(slots, ranks, pair // TOP_K, live)
    lowest, highest = _next_slot(own, 0), tl.max(own)
    of_row, first_section, sections = tl.full(row.shape, 0, tl.int32), 0, 1
    if len(BOUNDS) > 1:
        for index in tl.static_range(1, len(BOUNDS)):
            of_row += (row >= BOUNDS[index]).to(tl.int32)
        first_section = tl.min(of_row)
        sections = tl.max(of_row) - first_section + 1
    b += (expert * rows + row).to(tl.int64)[:, None] * RANK
    low += (pair.to(tl.int64)[None, :] * HEADS + (expert if HEADS > 1 else 0)) * (len(BOUNDS) * RANK)

    columns = tl.maximum(highest - lowest + 1, 0) * sections * RANK
    for first in tl.range(0, columns, COLUMNS, num_stages=STAGES):
        column = first + tl.arange(0, COLUMNS)
        step = column // RANK_STEP
        slot, section = lowest + step // STEPS // sections, first_section + step // STEPS % sections
        within = step % STEPS * RANK_STEP + column % RANK_STEP
        place = (slot - 1).to(tl.int64) * (EXPERTS * rows) * RANK + within
        weights = tl.load(
            b + place[None, :], (slot <= highest)[None, :] & (of_row[:, None] == section[None, :]), 0.0
        )
        y = dot(
            weights, tl.load(low + (section * RANK + within)[:, None], slot[:, None] == own[None, :], 0.0), y
        )
    return y


@kernel("count")
def _embed_terms(
    out, tokens, slots, ranks, a, b, count, vocabulary,
    WIDTH: tl.constexpr, RANK: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    follow()
    index = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    slot = tl.load(slots + index, index < count, 0)
    rank = tl.load(ranks + slot)
    inside, entry = (rank > 0) & (column < WIDTH), (slot - 1).to(tl.int64)
    a += entry * (RANK * WIDTH) + column
    b += (entry * vocabulary + tl.load(tokens + index, rank > 0, 0)) * RANK
    out += index.to(tl.int64) * WIDTH + column
    y = tl.load(out, inside, 0.0)
    for r in range(tl.max(rank)):
        weight = tl.load(b + r, r < rank, 0.0).to(tl.float32)
        term = tl.load(a + r * WIDTH, inside & (r < rank), 0.0).to(tl.float32)
        y = tl.where(r < rank, tl.fma(term, weight, y), y)
    tl.store(out, y, inside)


def add_embedding_terms(out: Tensor, tokens: Tensor, slots: Tensor, factors: SlotFactors) -> None:
    """Adds to each row of `out`, which is contiguous fp32, its token's row of its slot's `b @ a`."""
    (count, width), (vocabulary, rank) = out.shape, factors.b.shape[2:]
    _embed_terms[ceil_div(count, 4), ceil_div(width, 256)](
        out, tokens.contiguous(), slots, factors.ranks, factors.a, factors.b, count, vocabulary,
        WIDTH=width, RANK=rank, TOKENS=4, COLUMNS=256,
    )  # fmt: skip
