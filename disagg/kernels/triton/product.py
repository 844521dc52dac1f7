# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The one matrix product, for any number of tokens, dense or with experts, in every weight format.

Each output is one chain of tensor-core steps over the inputs, from the first to the last, and no sum is ever
split. So an output's bits depend on neither the other tokens nor the tile. The weights are always the left
operand: Hopper's `wgmma` needs 64 rows there, so it serves one token with the same instruction as thousands.

pairs.py says what a pair is. The heads' matrices are dense products that share one launch, with the head on
the grid's second axis. An adapter's term continues an output's chain, as low_rank.py describes.
"""

import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.interface import GATED, SWIGLU_ALPHA, SWIGLU_LIMIT
from disagg.kernels.triton.fp8 import quantize_rows
from disagg.kernels.triton.low_rank import Shrunk, add_terms
from disagg.kernels.triton.pairs import Choices, list_pairs, tiles_of_pairs
from disagg.kernels.triton.tiles import Tile
from disagg.kernels.triton.weights import STRIP, Matrix, load_strip, prefetch
from linear_attn.triton.parts import (
    MAX_REGISTERS,
    ceil_div,
    dot,
    follow,
    kernel,
    locate,
    overlapping,
    silu,
)

_BAND = tl.constexpr(8)  # how many tiles of tokens run side by side, to share weights in the L2 cache
_ALPHA, _LIMIT = tl.constexpr(SWIGLU_ALPHA), tl.constexpr(SWIGLU_LIMIT)
_NO_ADAPTERS = (None,) * len(Shrunk._fields)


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
def _write(out, y, scale, order, first, end, block, outputs, HEADS: tl.constexpr):
    pair, live = list_pairs(order, first, end, y.shape[1])
    output = block * y.shape[0] + tl.arange(0, y.shape[0])[:, None]
    place = out + pair.to(tl.int64)[None, :] * (HEADS * outputs) + output
    inside = live[None, :] & (output < outputs)
    if scale is not None:
        y = tl.fma(y, scale, tl.load(place, inside).to(tl.float32))
    tl.store(place, y, inside)


@kernel("pairs", "tokens")
def _product(
    x, x_scales, weight, terms, bias, ids, starts, out, scale, slots, ranks, low, b,
    pairs, tokens, x_stride, weight_stride, inputs, outputs,
    EXPERTS: tl.constexpr, HEADS: tl.constexpr, REPEATS: tl.constexpr,
    ACTIVATION: tl.constexpr, GATE: tl.constexpr,
    BITS: tl.constexpr, EXPONENT: tl.constexpr, GROUP: tl.constexpr, ZEROS: tl.constexpr, WHOLE: tl.constexpr,
    PAIRS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
    TOP_K: tl.constexpr, RANK: tl.constexpr, BOUNDS: tl.constexpr,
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
        if PAIRS <= 64 and overlapping():  # while the previous kernel still runs
            ahead = expert * rows + _rows(block, outputs, ROWS, GATE)
            prefetch(weight + ahead.to(tl.int64) * weight_stride, weight_stride)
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
    pair, live = list_pairs(order, first, end, PAIRS)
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
    if slots is not None:
        y = add_terms(
            y, slots, ranks, low, b, pair, live, _rows(block, outputs, ROWS, GATE), expert, rows,
            EXPERTS, HEADS, TOP_K, RANK, BOUNDS, min(COLUMNS, 64), min(STAGES, 4),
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
    shrunk: Shrunk | None = None,
) -> Tensor:
    """Writes y = activation(x @ weight.T + bias) to `out`, or adds scale * y to `out` if given a `scale`.

    `out` is contiguous, with a row for each pair, and is returned. If x has fewer rows than `out`, each row
    of x serves several consecutive pairs. With heads' matrices, a row of x or `out` has all heads' columns.
    With `shrunk`, each pair's product includes the term of its adapter.
    """
    if matrix.order is not None:
        x = x.index_select(1, matrix.order)
    x_scales = None
    if matrix.takes_fp8:
        x, x_scales = quantize_rows(x, STRIP.value)
    pairs, tokens = len(out), len(x)
    ids, starts = choices or (None, None)
    slots, ranks, low, b, top_k, rank, bounds = shrunk or _NO_ADAPTERS
    tiles = tiles_of_pairs(pairs, matrix.experts, choices, tile.pairs)
    _product[tiles * ceil_div(matrix.rows, tile.rows), matrix.heads](
        x, x_scales, matrix.weight, matrix.terms, matrix.bias, ids, starts, out, scale, slots, ranks, low, b,
        pairs, tokens, x.stride(0), matrix.weight.stride(0), matrix.inputs, matrix.outputs,
        EXPERTS=matrix.experts, HEADS=matrix.heads, REPEATS=pairs // tokens,
        ACTIVATION=matrix.activation, GATE=matrix.activation in GATED,
        BITS=matrix.format.bits, EXPONENT=matrix.format.exponent_bits,
        GROUP=matrix.group, ZEROS=matrix.has_zeros, WHOLE=matrix.inputs % tile.columns == 0,
        PAIRS=tile.pairs, ROWS=tile.rows, COLUMNS=tile.columns, STAGES=tile.stages,
        TOP_K=top_k, RANK=rank, BOUNDS=bounds,
        num_warps=tile.warps, num_stages=tile.stages, maxnreg=MAX_REGISTERS,
    )  # fmt: skip
    return out
