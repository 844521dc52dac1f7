# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""What cuBLAS cannot do in one launch: products with an activation or a sum attached, with experts,
and with quantized weights.

A matrix here is [outputs, inputs], or a stack of those. For "swiglu" it has the gates above the rest.
"""

import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.interface import Activation
from disagg.kernels.triton.weights import Matrix, load_weights
from linear_attn.triton.parts import block, ceil_div, count_tiles, dot, follow, kernel, locate, silu


@triton.jit
def _activated(y, up, ACTIVATION: tl.constexpr):
    if ACTIVATION == "swiglu":
        y = silu(y) * up
    elif ACTIVATION == "relu2":
        y = tl.maximum(y, 0) * tl.maximum(y, 0)
    return y


@kernel("rows")
def _activate(x, out, rows, x_stride, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, ITEMS: tl.constexpr):
    follow()
    item = tl.program_id(0).to(tl.int64) * ITEMS + tl.arange(0, ITEMS)
    row = item // WIDTH
    place = x + row * x_stride + item % WIDTH
    y = tl.load(place, row < rows).to(tl.float32)
    up = tl.load(place + WIDTH, row < rows).to(tl.float32) if ACTIVATION == "swiglu" else y
    tl.store(out + item, _activated(y, up, ACTIVATION), row < rows)


def activate(x: Tensor, activation: Activation, width: int) -> Tensor:
    rows = x.shape[0]
    out = x.new_empty(rows, width)
    _activate[(ceil_div(rows * width, 2048),)](
        x, out, rows, x.stride(0), WIDTH=width, ACTIVATION=activation, ITEMS=2048
    )
    return out


@triton.jit
def _finish(y, up, bias, output, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr):
    if bias is not None:
        y += tl.load(bias + output, output < OUTPUTS).to(tl.float32)
        if ACTIVATION == "swiglu":
            up += tl.load(bias + OUTPUTS + output, output < OUTPUTS).to(tl.float32)
    return _activated(y, up, ACTIVATION)


@kernel()
def _vector_product(
    x, weight, scales, factors, zeros, bias, ids, out, scale, x_stride,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, REPEATS: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, ACTIVATION: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    follow()
    pair = tl.program_id(1)
    output = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    row = tl.minimum(output, OUTPUTS - 1)[:, None].to(tl.int64)
    if ids is not None:
        row += tl.load(ids + pair) * (2 * OUTPUTS if ACTIVATION == "swiglu" else OUTPUTS)
    sums, up_sums = tl.full((ROWS, COLUMNS), 0, tl.float32), tl.full((ROWS, COLUMNS), 0, tl.float32)
    # Unrolled, so that several loads are in flight at once. Widening codes leaves no registers for many.
    STEPS: tl.constexpr = (INPUTS + COLUMNS - 1) // COLUMNS
    for step in tl.range(STEPS, loop_unroll_factor=STEPS if KIND == "float" else 1):
        column = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        live = column < INPUTS
        vector = tl.load(x + pair // REPEATS * x_stride + column, live, 0.0).to(tl.float32)
        sums += load_weights(weight, scales, factors, zeros, row, column, live, KIND, INPUTS, GROUP) * vector
        if ACTIVATION == "swiglu":
            up = load_weights(
                weight, scales, factors, zeros, row + OUTPUTS, column, live, KIND, INPUTS, GROUP
            )
            up_sums += up * vector
    y = tl.sum(sums, 1)
    y = _finish(y, tl.sum(up_sums, 1) if ACTIVATION == "swiglu" else y, bias, output, OUTPUTS, ACTIVATION)
    out += pair * OUTPUTS + output
    if scale is not None:
        y = tl.load(out, output < OUTPUTS) + scale * y
    tl.store(out, y, output < OUTPUTS)


def vector_product(
    out: Tensor, x: Tensor, matrix: Matrix, ids: Tensor | None = None, scale: float | None = None
) -> Tensor:
    """Each row of `out` reads a whole matrix: that of its expert in `ids`. With `scale`, add to `out`.

    Where `out` has more rows than x, each row of x serves several in turn.
    """
    x = _ordered(x, matrix)
    (pairs, width), inputs = out.shape, x.shape[1]
    columns = min(block(inputs), 1024)
    rows = (2048 if matrix.activation == "swiglu" else 4096) // columns
    _vector_product[ceil_div(width, rows), pairs](
        x, *matrix[:5], ids, out, scale, x.stride(0),
        INPUTS=inputs, OUTPUTS=width, REPEATS=pairs // x.shape[0], ROWS=rows, COLUMNS=columns,
        **matrix.constants, num_warps=8,
    )  # fmt: skip
    return out


def _ordered(x: Tensor, matrix: Matrix) -> Tensor:
    return x if matrix.order is None else x.index_select(1, matrix.order)


@kernel("pairs")
def _grouped_product(
    x, weight, scales, factors, zeros, bias, order, starts, out, pairs, x_stride,
    EXPERTS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, REPEATS: tl.constexpr,
    PAIRS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    follow()
    # Neighbouring programs share their inputs, and then their expert, in the L2 cache.
    BLOCKS: tl.constexpr = (OUTPUTS + ROWS - 1) // ROWS
    if order is None:
        expert, first, end = 0, tl.program_id(0) // BLOCKS * PAIRS, pairs
    else:
        expert, _, first, end = locate(starts, EXPERTS, tl.program_id(0) // BLOCKS, PAIRS)
    if first >= end:
        return
    rank = first + tl.arange(0, PAIRS)[:, None]
    pair = (rank if order is None else tl.load(order + rank, rank < end, 0)).to(tl.int64)
    output = tl.program_id(0) % BLOCKS * ROWS + tl.arange(0, ROWS)[None, :]
    x += pair // REPEATS * x_stride
    row = (
        expert * (2 * OUTPUTS if ACTIVATION == "swiglu" else OUTPUTS) + tl.minimum(output, OUTPUTS - 1)
    ).to(tl.int64)
    y, up = tl.full((PAIRS, ROWS), 0, tl.float32), tl.full((PAIRS, ROWS), 0, tl.float32)
    for base in range(0, INPUTS, COLUMNS):
        column = base + tl.arange(0, COLUMNS)
        vectors = tl.load(x + column[None, :], (rank < end) & (column < INPUTS)[None, :], 0.0)
        column, live = column[:, None], (column < INPUTS)[:, None]
        y = dot(
            vectors, load_weights(weight, scales, factors, zeros, row, column, live, KIND, INPUTS, GROUP), y
        )
        if ACTIVATION == "swiglu":
            tile = load_weights(
                weight, scales, factors, zeros, row + OUTPUTS, column, live, KIND, INPUTS, GROUP
            )
            up = dot(vectors, tile, up)
    y = _finish(y, up, bias, output, OUTPUTS, ACTIVATION)
    tl.store(out + pair * OUTPUTS + output, y, (rank < end) & (output < OUTPUTS))


@kernel("pairs")
def _group(ids, order, starts, pairs, ITEMS: tl.constexpr):
    """A counting sort, with a program for each expert. One more writes where the last expert's end."""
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


def group_by_expert(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The flat indices of `ids` in order of expert, and where each expert's begin among them."""
    order, starts = ids.new_empty(ids.numel()), ids.new_empty(experts + 1)
    _group[(experts + 1,)](ids.contiguous(), order, starts, ids.numel(), ITEMS=2048)
    return order, starts


def grouped_product(out: Tensor, x: Tensor, matrix: Matrix, groups: tuple[Tensor, Tensor] | None) -> Tensor:
    """As `vector_product`, but the rows of one expert share a read of its matrix. With no groups, all do."""
    x = _ordered(x, matrix)
    (pairs, width), experts = out.shape, len(matrix.weight) if groups else 1
    tile, rows = 16 if pairs <= 16 * experts else 128, 64 if matrix.activation == "swiglu" else 128
    quantized = matrix.kind != "float"  # its codes, scales and values all need registers
    rows //= 1 + quantized
    _grouped_product[(count_tiles(pairs, experts, tile) * ceil_div(width, rows),)](
        x, *matrix[:5], *groups or (None, None), out, pairs, x.stride(0),
        EXPERTS=experts, INPUTS=x.shape[1], OUTPUTS=width, REPEATS=pairs // x.shape[0], PAIRS=tile, ROWS=rows,
        COLUMNS=128 // x.itemsize, **matrix.constants, num_warps=8 if quantized or tile > 16 else 4,
    )  # fmt: skip
    return out
