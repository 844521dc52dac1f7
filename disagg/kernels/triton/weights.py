# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The layout of matrices on the GPU, where quantized ones stay packed, and the code that dequantizes them.

A quantized row is padded to whole strips of 128 inputs, and a strip is four pieces of 32. A strip is stored
as 16-bit words, and word j holds code j of several pieces: of all four, or of two if codes have eight bits.
So a shift and a mask give a whole piece, two elements to an instruction, and no element needs an index of its
own.

A strip's terms are the scales of its groups and then their zero points, in the activations' dtype. They are
loaded as 32-bit words, the smallest size that a card can fetch ahead of the loop that needs it.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.interface import GATED, Activation
from disagg.kernels.weight import Weight
from disagg.kernels.weight_formats import WeightFormat
from linear_attn.triton.parts import INTERPRETED

STRIP = tl.constexpr(128)
PIECE = tl.constexpr(32)


class SlotFactors(NamedTuple):
    """The factors of the adapters in a matrix's slots, padded with zeros to one rank.

    Slot 0 is always empty, so `a` and `b` begin with slot 1. Their `experts` may be heads.
    """

    a: Tensor  # [slots, experts, sections, rank, inputs]
    b: Tensor  # [slots, experts, rows, rank], times the adapter's scale
    ranks: Tensor  # int32 [1 + slots] each adapter's own rank, or 0 if it leaves this matrix as it is
    bounds: tuple[int, ...]  # the first row of each section
    # For each section: its index among the sections that were given to `adapt`, and which of that one's rows
    # it has. One of several matrices side by side has only some.
    sources: tuple[tuple[int, slice], ...]


class Matrix(NamedTuple):
    """A weight matrix on the GPU, or a matrix for each of a layer's experts or heads, stacked by rows.

    With a gated activation, the rows of the gate lie above those of the up projection.
    """

    weight: Tensor  # [rows, inputs] floats; or int16 words of codes; or e4m3, for the FP8 tensor cores
    terms: Tensor | None  # int32 [strips, words, rows]; with e4m3 weights, the strips' scales in fp32
    bias: Tensor | None
    order: Tensor | None  # GPTQ's permutation: the input that each column multiplies
    activation: Activation | None
    format: WeightFormat
    group: int  # the inputs that share a scale: a divisor of a strip
    has_zeros: bool
    inputs: int
    experts: int  # the number of stacked matrices
    by_head: bool  # whether the stacked matrices are heads': each takes its own columns of every token
    form: str  # the key for tuned tiles: shape, format and activation, as in "4096 x 1024 bfloat16 swiglu"
    factors: SlotFactors | None = None  # only in an adapted matrix

    @property
    def rows(self) -> int:
        """The rows of one expert or head, or of a dense matrix."""
        return len(self.weight) // self.experts

    @property
    def outputs(self) -> int:
        """The width of a result after the activation, or of one head's result."""
        return self.rows // (2 if self.activation in GATED else 1)

    @property
    def heads(self) -> int:
        """How many of the stacked matrices lie side by side in one row of a result."""
        return self.experts if self.by_head else 1

    @property
    def is_quantized(self) -> bool:
        return self.terms is not None

    @property
    def takes_fp8(self) -> bool:
        """Whether products with this matrix round their inputs to e4m3, for the FP8 tensor cores."""
        return self.weight.dtype == torch.float8_e4m3fn


def pack(weight: Weight, dtype: torch.dtype, *, fp8_cores: bool) -> tuple[Tensor, Tensor | None, int]:
    """Returns a `Matrix`'s weight, terms and group. A group that does not divide a strip becomes several."""
    strip = STRIP.value
    if weight.scales is None:
        return weight.codes, None, strip
    group = strip if weight.group >= weight.inputs else math.gcd(weight.group, strip)
    codes = F.pad(weight.codes, (0, -weight.inputs % strip))
    firsts = torch.arange(0, codes.shape[1], group, device=codes.device)
    sources = (firsts.clamp(max=weight.inputs - 1) // weight.group).view(-1, strip // group)
    terms = weight.scales[:, sources]  # [rows, strips, groups of a strip]
    if weight.format.code_dtype == "float8_e4m3fn" and fp8_cores and group == strip:
        return codes.view(torch.float8_e4m3fn), terms.permute(1, 2, 0), group
    if weight.zeros is not None:
        terms = torch.cat([terms, weight.zeros[:, sources].float() - weight.format.zero_point], 2)
    terms = F.pad(terms, (0, terms.shape[2] * dtype.itemsize % 4 // 2)).to(dtype).contiguous()
    if weight.bits == 4:
        low, high = codes.unflatten(1, (-1, 2, PIECE.value)).unbind(2)
        codes = (low | high << 4).flatten(1)
    words = torch.stack(codes.unflatten(1, (-1, 2, PIECE.value)).unbind(2), 3).flatten(1).view(torch.int16)
    return words, terms.view(torch.int32).permute(1, 2, 0), group


def table_rows(table: Matrix, tokens: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the tokens' rows, in fp32, of a matrix of floats or of symmetric int8 codes."""
    rows = table.weight.index_select(0, tokens)
    if table.terms is None:
        return rows.float()
    codes = rows.view(torch.uint8).unflatten(1, (-1, PIECE.value, 2)).mT.flatten(1)
    terms = table.terms.index_select(2, tokens).permute(2, 0, 1).flatten().view(dtype)
    scales = terms.view(len(tokens), len(table.terms), -1)[:, :, : STRIP.value // table.group].flatten(1)
    values: Tensor = (codes.float() - table.format.zero_point) * scales.repeat_interleave(table.group, 1)
    return values[:, : table.inputs].contiguous()


@triton.jit
def prefetch(weight, row_length):
    """Starts to fetch the first KiB of each row into the L2 cache."""
    LINE: tl.constexpr = 1024 // weight.dtype.element_ty.primitive_bitwidth
    lines = weight[:, None] + tl.minimum(tl.arange(0, 8) * LINE, row_length - 1)[None, :]
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [lines], tl.int32, False, 1)


@triton.constexpr_function
def _format(dtype):
    """Returns a float dtype's number of fraction bits, its exponent's bias, and the uint type of its size."""
    return dtype.fp_mantissa_width, dtype.exponent_bias, tl.uint32 if dtype == tl.float32 else tl.uint16


@triton.jit
def _from_bits(bits, DTYPE: tl.constexpr):
    return bits.to(_format(DTYPE)[2]).to(DTYPE, bitcast=True)


@triton.jit
def _constant(words, VALUE: tl.constexpr, DTYPE: tl.constexpr):
    """Returns a tensor of the shape of `words`, filled with VALUE.

    The compiler dequantizes in the tensor cores' own layout only what it can trace to loads and whole
    constant tensors. A scalar or a range in the expression would send every dequantized weight through shared
    memory.
    """
    return tl.full(words.shape, VALUE, DTYPE)


@triton.constexpr_function
def field_assembly(source, count, target):
    """Returns PTX that does to both halves of a register what `_field` does to one word."""
    shift = f"shr.b32 t, $1, {source - target}" if source >= target else f"shl.b32 t, $1, {target - source}"
    mask = (((1 << count) - 1) << target) * 0x10001
    return f"{{ .reg .b32 t; {shift}; lop3.b32 $0, t, {mask:#x}, $2, 0x6a; }}"  # (t & mask) ^ $2


@triton.jit
def _field(words, SOURCE: tl.constexpr, COUNT: tl.constexpr, TARGET: tl.constexpr, rest, DTYPE: tl.constexpr):
    """Moves COUNT bits of each word from bit SOURCE to bit TARGET, and returns them XOR `rest`'s bits."""
    if INTERPRETED or tl.float32 == DTYPE:
        field = (words.to(tl.int32) >> SOURCE & ((1 << COUNT) - 1)) << TARGET
        values = _from_bits(field ^ rest.to(_format(DTYPE)[2], bitcast=True).to(tl.int32), DTYPE)
    else:  # PTX, as Triton would split each register's halves, at three times the instructions
        values = tl.inline_asm_elementwise(
            field_assembly(SOURCE, COUNT, TARGET), "=r,r,r", [words, rest], rest.dtype, True, 2
        )
    return values


@triton.jit
def _integers(words, LOW: tl.constexpr, BITS: tl.constexpr, DTYPE: tl.constexpr):
    """Returns the BITS-bit unsigned code at bit LOW of each word, minus the middle code, as a float.

    The code is written into the fraction bits of 2^FRACTION, which gives the float 2^FRACTION + code.
    """
    FRACTION: tl.constexpr = _format(DTYPE)[0]
    middle = _constant(words, 2.0**FRACTION + 2 ** (BITS - 1), DTYPE)
    if BITS > FRACTION:  # bfloat16's fraction holds 7 bits; the eighth chooses to subtract 128 or 256
        middle = _field(words, LOW + 7, 1, 7, middle, DTYPE)
    return _field(words, LOW, min(BITS, FRACTION), 0, _constant(words, 2.0**FRACTION, DTYPE), DTYPE) - middle


@triton.jit
def _floats(words, LOW: tl.constexpr, EXPONENT: tl.constexpr, FRACTION: tl.constexpr, DTYPE: tl.constexpr):
    """Returns the value of the narrow float (e4m3 or e2m1) at bit LOW of each word.

    Once its bits are moved into place in DTYPE, only the exponent's bias is wrong. A signed factor corrects
    that.
    """
    SIZE: tl.constexpr = EXPONENT + FRACTION
    factor = _constant(words, 2.0 ** (_format(DTYPE)[1] + 1 - 2 ** (EXPONENT - 1)), DTYPE)
    signed_factor = _field(words, LOW + SIZE, 1, DTYPE.primitive_bitwidth - 1, factor, DTYPE)
    return (
        _field(words, LOW, SIZE, _format(DTYPE)[0] - FRACTION, _constant(words, 0, DTYPE), DTYPE)
        * signed_factor
    )


@triton.jit
def _term(terms, stride, NUMBER: tl.constexpr, DTYPE: tl.constexpr):
    EACH: tl.constexpr = 32 // DTYPE.primitive_bitwidth
    return _from_bits(tl.load(terms + NUMBER // EACH * stride) >> (NUMBER % EACH * 16), DTYPE)[:, None]


@triton.jit
def _piece_terms(terms, stride, FIRST: tl.constexpr, GROUP: tl.constexpr, DTYPE: tl.constexpr):
    """Returns the terms of a piece's inputs: term FIRST, and the next if the piece has two groups."""
    values = _term(terms, stride, FIRST, DTYPE)
    if GROUP < PIECE:
        both = tl.permute(tl.join(values, _term(terms, stride, FIRST + 1, DTYPE)), (0, 2, 1))
        values = tl.reshape(tl.broadcast_to(both, (both.shape[0], 2, GROUP)), (both.shape[0], PIECE))
    return values


@triton.jit
def _piece(
    weight, terms, stride, strip, NUMBER: tl.constexpr,
    BITS: tl.constexpr, EXPONENT: tl.constexpr, GROUP: tl.constexpr, ZEROS: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """Returns the dequantized values of piece NUMBER of a strip, as [rows, 32] in DTYPE."""
    GROUPS: tl.constexpr = STRIP // GROUP
    first = strip * (STRIP * BITS // 16) + NUMBER * BITS // 16 * PIECE
    words = tl.load(weight[:, None] + first + tl.arange(0, PIECE)[None, :])
    LOW: tl.constexpr = NUMBER * BITS % 16
    terms += strip * ((GROUPS * (2 if ZEROS else 1) * DTYPE.primitive_bitwidth + 31) // 32) * stride
    if EXPONENT > 0:
        values = _floats(words, LOW, EXPONENT, BITS - 1 - EXPONENT, DTYPE)
    else:
        values = _integers(words, LOW, BITS, DTYPE)
    if ZEROS:
        values -= _piece_terms(terms, stride, GROUPS + NUMBER * PIECE // GROUP, GROUP, DTYPE)
    return values * _piece_terms(terms, stride, NUMBER * PIECE // GROUP, GROUP, DTYPE)


@triton.jit
def load_strip(
    weight, terms, stride, strip,
    BITS: tl.constexpr, EXPONENT: tl.constexpr, GROUP: tl.constexpr, ZEROS: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """Returns the values of a strip as [rows, 128] in DTYPE. Only the product with the scale is rounded.

    `weight` and `terms` point to each row's first word, and a row's words of terms lie `stride` apart. BITS
    and EXPONENT are the format's `bits` and `exponent_bits`.
    """
    first = _piece(weight, terms, stride, strip, 0, BITS, EXPONENT, GROUP, ZEROS, DTYPE)
    second = _piece(weight, terms, stride, strip, 1, BITS, EXPONENT, GROUP, ZEROS, DTYPE)
    third = _piece(weight, terms, stride, strip, 2, BITS, EXPONENT, GROUP, ZEROS, DTYPE)
    fourth = _piece(weight, terms, stride, strip, 3, BITS, EXPONENT, GROUP, ZEROS, DTYPE)
    pieces = tl.join(tl.join(first, third), tl.join(second, fourth))
    return tl.reshape(tl.permute(pieces, (0, 2, 3, 1)), (first.shape[0], STRIP))
