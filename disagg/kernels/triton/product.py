# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The one matrix product, for any number of tokens, dense or with experts, in every weight format.

Each output is one chain of tensor-core steps over the inputs, from the first to the last, and no sum is ever
split. So an output's bits depend on neither the other tokens nor the tile. The weights are always the left
operand: Hopper's `wgmma` needs 64 rows there, so it serves one token with the same instruction as thousands.

A pair is a token and one of its experts. For a dense matrix it is just a token. The heads' matrices are dense
products that share one launch, with the head on the grid's second axis.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.interface import GATED, SWIGLU_ALPHA, SWIGLU_LIMIT
from disagg.kernels.triton.fp8 import quantize_rows
from disagg.kernels.triton.tiles import Tile
from disagg.kernels.triton.weights import STRIP, Matrix, load_strip
from linear_attn.triton.parts import (
    MAX_REGISTERS,
    ceil_div,
    count_tiles,
    dot,
    follow,
    kernel,
    locate,
    overlapping,
    silu,
)

_BAND = tl.constexpr(8)  # how many tiles of tokens run side by side, to share weights in the L2 cache
_ALPHA, _LIMIT = tl.constexpr(SWIGLU_ALPHA), tl.constexpr(SWIGLU_LIMIT)


class Choices(NamedTuple):
    """The expert that each pair of a batch goes to."""

    ids: Tensor  # each pair's expert; or, with `starts`, the pairs' indices sorted by expert
    starts: Tensor | None = None  # [experts + 1] where each expert's pairs begin in `ids`


@triton.jit
def _prefetch(weight, row_length):
    """Starts to fetch the first KiB of each row into the L2 cache, while the previous kernel still runs."""
    LINE: tl.constexpr = 1024 // weight.dtype.element_ty.primitive_bitwidth
    lines = weight[:, None] + tl.minimum(tl.arange(0, 8) * LINE, row_length - 1)[None, :]
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [lines], tl.int32, False, 1)


@triton.jit
def _vectors(x, live, first, inputs, COLUMNS: tl.constexpr, WHOLE: tl.constexpr):
    """Loads COLUMNS inputs of each pair from input `first` on, as the right operand [COLUMNS, pairs]."""
    column = first + tl.arange(0, COLUMNS)[:, None]
    return tl.load(x[None, :] + column, live[None, :] if WHOLE else live[None, :] & (column < inputs), 0.0)


@triton.jit
def _float_sums(y, x, live, weight, inputs, COLUMNS: tl.constexpr, WHOLE: tl.constexpr):
    for first in range(0, inputs, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        if WHOLE:
            weights = tl.load(weight[:, None] + column)
        else:
            weights = tl.load(weight[:, None] + column, column < inputs, 0.0)
        y = dot(weights, _vectors(x, live, first, inputs, COLUMNS, WHOLE), y)
    return y


@triton.jit
def _fp8_sums(y, x, live, x_scales, tokens, weight, scales, stride, inputs, STAGES: tl.constexpr):
    """Adds the product to y, multiplying each strip of 128 inputs on the FP8 tensor cores.

    The strips are added in fp32, each times its weights' scale and its inputs' scale.
    """
    for strip in tl.range(tl.cdiv(inputs, STRIP), num_stages=STAGES):
        weights = tl.load(weight[:, None] + strip * STRIP + tl.arange(0, STRIP)[None, :])
        part = tl.dot(weights, _vectors(x, live, strip * STRIP, inputs, STRIP, True))
        part *= tl.load(scales + strip * stride)[:, None]
        y = tl.fma(part, tl.load(x_scales + strip * tokens)[None, :], y)
    return y


@triton.jit
def _widened_sums(
    y, x, live, weight, terms, stride, inputs, BITS: tl.constexpr, EXPONENT: tl.constexpr,
    GROUP: tl.constexpr, ZEROS: tl.constexpr, WHOLE: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Adds the product to y, dequantizing each strip of 128 inputs' weights to the activations' dtype."""
    for strip in tl.range(tl.cdiv(inputs, STRIP), num_stages=STAGES):
        weights = load_strip(weight, terms, stride, strip, BITS, EXPONENT, GROUP, ZEROS, x.dtype.element_ty)
        y = dot(weights, _vectors(x, live, strip * STRIP, inputs, STRIP, WHOLE), y)
    return y


@triton.jit
def _rows(block, outputs, ROWS: tl.constexpr, GATE: tl.constexpr):
    """Returns the indices of the matrix's rows in one block of ROWS rows.

    With a GATE, eight gate rows alternate with eight up rows. In the tensor cores' layout one thread holds
    rows r and r + 8, so that thread has both factors of an output.
    """
    i = tl.arange(0, ROWS)
    if GATE:
        row = tl.minimum(block * (ROWS // 2) + i // 16 * 8 + i % 8, outputs - 1) + i // 8 % 2 * outputs
    else:
        row = tl.minimum(block * ROWS + i, outputs - 1)
    return row


@triton.jit
def gelu(x):
    """Returns GELU's tanh approximation, in which (1 + tanh(z)) / 2 is written as sigmoid(2 z)."""
    TWICE_ROOT: tl.constexpr = 1.5957691216057308  # 2 * sqrt(2 / pi)
    return x / (1 + tl.exp(-TWICE_ROOT * x * (1 + 0.044715 * x * x)))


@triton.jit
def _activate(y, ACTIVATION: tl.constexpr, GATE: tl.constexpr):
    if GATE:
        alternating = tl.reshape(y, (y.shape[0] // 16, 2, 8, y.shape[1]))
        gate, up = tl.split(tl.permute(alternating, (0, 2, 3, 1)))
        if ACTIVATION == "clamped_swiglu":
            gate, up = tl.minimum(gate, _LIMIT), tl.minimum(tl.maximum(up, -_LIMIT), _LIMIT) + 1
            gate *= tl.sigmoid(gate * _ALPHA)
        else:
            gate = silu(gate) if ACTIVATION == "swiglu" else gelu(gate)
        y = tl.reshape(gate * up, (y.shape[0] // 2, y.shape[1]))
    elif ACTIVATION == "relu2":
        y = tl.maximum(y, 0) * tl.maximum(y, 0)
    return y


@triton.jit
def _pairs(order, first, end, COUNT: tl.constexpr):
    """Returns a tile's pairs, and which of them exist. If pairs are sorted by expert, `order` lists them."""
    rank = first + tl.arange(0, COUNT)
    pair = tl.minimum(rank, end - 1)
    if order is not None:
        pair = tl.load(order + pair)
    return pair, rank < end


@triton.jit
def _write(out, y, scale, order, first, end, block, outputs, HEADS: tl.constexpr):
    pair, live = _pairs(order, first, end, y.shape[1])
    output = block * y.shape[0] + tl.arange(0, y.shape[0])[:, None]
    place = out + pair.to(tl.int64)[None, :] * (HEADS * outputs) + output
    inside = live[None, :] & (output < outputs)
    if scale is not None:
        y = tl.fma(y, scale, tl.load(place, inside).to(tl.float32))
    tl.store(place, y, inside)


@kernel("pairs", "tokens")
def _product(
    x, x_scales, weight, terms, bias, ids, starts, out, scale,
    pairs, tokens, x_stride, weight_stride, inputs, outputs,
    EXPERTS: tl.constexpr, HEADS: tl.constexpr, REPEATS: tl.constexpr,
    ACTIVATION: tl.constexpr, GATE: tl.constexpr,
    BITS: tl.constexpr, EXPONENT: tl.constexpr, GROUP: tl.constexpr, ZEROS: tl.constexpr, WHOLE: tl.constexpr,
    PAIRS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Computes one block of the matrix's rows, for one tile of pairs that have the same expert or head."""
    rows = outputs * (2 if GATE else 1)
    program, blocks = tl.program_id(0), tl.cdiv(rows, ROWS)
    if ids is None:
        band, within = program // (_BAND * blocks) * _BAND, program % (_BAND * blocks)
        height = tl.minimum(tl.cdiv(pairs, PAIRS) - band, _BAND)
        expert, first, end, block = 0, (band + within % height) * PAIRS, pairs, within // height
        if HEADS > 1:
            expert = tl.program_id(1)
            x += expert * inputs
            out += expert * outputs
        if PAIRS <= 64 and overlapping():
            ahead = expert * rows + _rows(block, outputs, ROWS, GATE)
            _prefetch(weight + ahead.to(tl.int64) * weight_stride, weight_stride)
        follow()
    else:
        follow()
        block = program % blocks
        if starts is None:
            first = program // blocks
            expert, end = tl.load(ids + first), first + 1
            if expert >= EXPERTS:  # another rank holds it
                return
        else:
            expert, _, first, end = locate(starts, EXPERTS, program // blocks, PAIRS)
            if first >= end:
                return
    order = None if starts is None else ids
    pair, live = _pairs(order, first, end, PAIRS)
    token, row = pair // REPEATS, expert * rows + _rows(block, outputs, ROWS, GATE)
    x += token.to(tl.int64) * x_stride
    weight += row.to(tl.int64) * weight_stride

    y = tl.full((ROWS, PAIRS), 0, tl.float32)
    if terms is None:
        y = _float_sums(y, x, live, weight, inputs, COLUMNS, WHOLE)
    elif x_scales is not None:
        y = _fp8_sums(
            y, x, live, x_scales + token, tokens, weight, terms + row, EXPERTS * rows, inputs, STAGES
        )
    else:
        y = _widened_sums(
            y, x, live, weight, terms + row, EXPERTS * rows, inputs,
            BITS, EXPONENT, GROUP, ZEROS, WHOLE, STAGES,
        )  # fmt: skip
    if bias is not None:
        y += tl.load(bias + row).to(tl.float32)[:, None]
    y = _activate(y, ACTIVATION, GATE)
    if scale is not None and ROWS * PAIRS > 128 * 128:  # the registers would not hold all of `out` beside y
        early, late = tl.split(tl.permute(tl.reshape(y, (y.shape[0], 2, PAIRS // 2)), (0, 2, 1)))
        _write(out, early, scale, order, first, end, block, outputs, HEADS)
        _write(out, late, scale, order, first + PAIRS // 2, end, block, outputs, HEADS)
    else:
        _write(out, y, scale, order, first, end, block, outputs, HEADS)


def product(
    out: Tensor,
    x: Tensor,
    matrix: Matrix,
    tile: Tile,
    choices: Choices | None = None,
    scale: float | None = None,
) -> Tensor:
    """Writes y = activation(x @ weight.T + bias) to `out`, or adds scale * y to `out` if given a `scale`.

    `out` is contiguous, with a row for each pair, and is returned. If x has fewer rows than `out`, each row
    of x serves several consecutive pairs. With heads' matrices, a row of x or `out` has all heads' columns.
    """
    if matrix.order is not None:
        x = x.index_select(1, matrix.order)
    x_scales = None
    if matrix.takes_fp8:
        x, x_scales = quantize_rows(x, STRIP.value)
    pairs, tokens = len(out), len(x)
    ids, starts = choices or (None, None)
    if ids is None:
        tiles = ceil_div(pairs, tile.pairs)
    else:
        tiles = pairs if starts is None else count_tiles(pairs, matrix.experts, tile.pairs)
    _product[tiles * ceil_div(matrix.rows, tile.rows), matrix.heads](
        x, x_scales, matrix.weight, matrix.terms, matrix.bias, ids, starts, out,
        scale, pairs, tokens, x.stride(0), matrix.weight.stride(0), matrix.inputs, matrix.outputs,
        EXPERTS=matrix.experts, HEADS=matrix.heads, REPEATS=pairs // tokens,
        ACTIVATION=matrix.activation, GATE=matrix.activation in GATED,
        BITS=matrix.format.bits, EXPONENT=matrix.format.exponent_bits,
        GROUP=matrix.group, ZEROS=matrix.has_zeros, WHOLE=matrix.inputs % tile.columns == 0,
        PAIRS=tile.pairs, ROWS=tile.rows, COLUMNS=tile.columns, STAGES=tile.stages,
        num_warps=tile.warps, num_stages=tile.stages, maxnreg=MAX_REGISTERS,
    )  # fmt: skip
    return out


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
