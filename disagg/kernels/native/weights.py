"""The packing of weights into the panels that csrc/gemm.h describes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from disagg.kernels.interface import GATED, Activation
from disagg.kernels.native.arena import Arena, PrivateArena, Region
from disagg.kernels.weight import Weight
from disagg.kernels.weight_formats import FORMATS, Kind

_PIECE_ELEMENTS = 1 << 18  # elements packed at a time, so that the temporaries stay in the CPU's cache
NO_NORM = 0, 0.0  # the `norm` and `eps` of a `struct gemm` that takes its rows as they are
ACTIVATION_NUMBERS = {
    None: 0,
    "swiglu": 1,
    "relu2": 2,
    "geglu": 3,
    "clamped_swiglu": 4,
}  # the values of gemm.h's `enum activation`
_CACHE_LINE = 64


class Layout(NamedTuple):
    """The description of a packed matrix, apart from its address.

    The matrix's memory holds the panels, then the bias, and then GPTQ's permutation of columns (the order).
    """

    inputs: int
    outputs: int  # the width of a result, after the activation
    activation: Activation | None
    kind: Kind
    group: int
    has_zeros: bool
    panel_bytes: int
    bias_at: int  # the bias's offset in bytes; 0 if there is no bias
    order_at: int  # the order's offset in bytes; 0 if there is no order
    fp32: bool = False  # see `Packer.pack_fp32`
    experts: int = 1  # the number of experts or heads, whose panels are stored one after another


@dataclass(frozen=True)
class Matrix:
    """A packed matrix: its layout, and the memory that holds it."""

    layout: Layout
    block: Region

    @property
    def fields(self) -> tuple[int, ...]:
        """The fields of gemm.h's `struct matrix`, in order."""
        own, start = self.layout, self.block.address  # new weights move the block
        pointers = start, own.bias_at and start + own.bias_at, own.order_at and start + own.order_at
        return pointers + self._sizes

    @cached_property
    def _sizes(self) -> tuple[int, ...]:
        own = self.layout
        codes = ACTIVATION_NUMBERS[own.activation], FORMATS[own.kind].native_number
        return own.inputs, own.outputs, *codes, own.group, own.has_zeros, own.panel_bytes


Matrices = tuple[Matrix, ...]  # one matrix, several side by side, or the experts' up and down


class Packer:
    """A packer of weights into the C library's panels. It takes their memory from `arena`."""

    def __init__(self, panel_width: int, chunk_length: int) -> None:
        self._width = panel_width
        self._chunk = chunk_length
        self.arena: Arena = PrivateArena()

    def pack_fp32(self, weight: Tensor) -> Matrix:
        """Packs an fp32 matrix without rounding, as three stacked bf16 matrices whose sum is exactly it."""
        high = weight.bfloat16().float()
        middle = (weight.float() - high).bfloat16().float()
        stacked = self.pack([Weight(torch.cat([high, middle, weight.float() - high - middle]))])
        return Matrix(stacked.layout._replace(fp32=True), stacked.block)

    def pack(
        self, weights: Sequence[Weight], activation: Activation | None = None, bias: Tensor | None = None
    ) -> Matrix:
        """Packs weights of one shape and format back to back: one matrix, or a layer's experts or heads.

        `bias` is a vector for one matrix, or has a row for each of several.
        """
        first, parts = weights[0], 2 if activation in GATED else 1
        shape = first.codes.shape
        if len(shape) != 2 or not shape.numel() or shape[0] % parts:
            raise ValueError(f"{list(shape)} is no shape for a matrix with activation {activation}")
        if not all(each.codes.shape == shape and each.is_like(first) for each in weights):
            raise ValueError("the experts differ in shape or format")
        if bias is not None and (1, *bias.shape)[-2:] != (len(weights), shape[0]):
            raise ValueError(f"a bias {list(bias.shape)} does not fit {shape[0]} outputs")
        outputs, per_panel = first.outputs // parts, self._width // parts
        num_panels, step = -(-outputs // per_panel), max(1, _PIECE_ELEMENTS // (first.inputs * self._width))

        def in_panels(rows: Tensor, start: int = 0, count: int = step) -> Tensor:
            """Returns a tensor's rows for `count` panels from panel `start`, padded and in panel order."""
            piece = rows.unflatten(0, (parts, outputs))[:, start * per_panel : (start + count) * per_panel]
            if missing := -piece.shape[1] % per_panel:
                piece = F.pad(piece, (0, 0, 0, missing))
            return torch.unflatten(piece, 1, (-1, per_panel)).transpose(0, 1).flatten(0, 2)

        def panels(weight: Weight, start: int) -> Tensor:
            piece = weight.map_rows(lambda rows: in_panels(rows, start))
            return self._quantized_panels(piece) if weight.is_quantized else self._bf16_panels(piece.codes)

        head = panels(first, 0)
        panel_bytes = head[0].nbytes
        bias_at = len(weights) * num_panels * panel_bytes
        order_at = bias_at + (0 if bias is None else 4 * len(weights) * num_panels * self._width)
        end = order_at + (0 if first.order is None else 4 * first.inputs)
        block = self.arena.take(end + -end % _CACHE_LINE)
        for number, weight in enumerate(weights):
            for start in range(0, num_panels, step):
                piece = panels(weight, start) if number or start else head
                block.write((number * num_panels + start) * panel_bytes, piece)
        if bias is not None:
            by_output = bias.detach().float().reshape(len(weights), -1).T
            block.write(bias_at, in_panels(by_output, 0, num_panels).T.contiguous())
        if first.order is not None:
            block.write(order_at, first.order.int())
        form = first.kind, first.group or self._chunk, first.zeros is not None, panel_bytes
        extras = bias_at * (bias is not None), order_at * (first.order is not None)
        return Matrix(Layout(first.inputs, outputs, activation, *form, *extras, experts=len(weights)), block)

    def _bf16_panels(self, rows: Tensor) -> Tensor:
        return self._by_column(_padded(rows.bfloat16(), self._chunk).view(torch.int32))

    def _quantized_panels(self, weight: Weight) -> Tensor:
        codes = _padded(weight.codes, weight.group)
        if weight.kind == "fp8":
            assert weight.scales is not None
            used = (codes & 127).unflatten(1, (-1, weight.group)).amax(2) > 0  # a pruned group stays zero
            weight = replace(weight, scales=weight.scales * used)
            codes = _without_subnormals(codes).view(torch.int16)
        else:
            quads = codes.view(torch.int32)
            codes = quads[:, 0::2] | quads[:, 1::2] << 4 if weight.bits == 4 else quads
        scales, factors = weight.half_scales()
        count, groups = weight.outputs // self._width, scales.shape[1]
        each = [scales, codes] if weight.zeros is None else [scales, weight.zeros, codes]
        body = torch.cat(
            [self._by_column(part).view(torch.uint8).view(count, groups, -1) for part in each], 2
        )
        return torch.cat([factors.view(torch.uint8).view(count, -1), body.flatten(1)], 1)

    def _by_column(self, rows: Tensor) -> Tensor:
        """Groups the rows into panels and transposes each. Returns [panels, columns * panel width]."""
        panels = rows.unflatten(0, (-1, self._width)).mT
        return torch.empty(panels.shape, dtype=rows.dtype).copy_(panels).flatten(1)


def _without_subnormals(codes: Tensor) -> Tensor:
    """Recodes e4m3 subnormals for gemm_fp8.c, which decodes the lowest exponent like any other.

    The four smallest magnitudes, zero among them, become 2^-7. That is 0.002% of the largest.
    """
    size = codes & 127
    return codes - (8 - size.clamp(max=8)).minimum(size)


def _padded(rows: Tensor, multiple: int) -> Tensor:
    """Returns the rows zero-padded to a multiple of columns, contiguous and aligned for a view as int32."""
    missing = -rows.shape[1] % multiple
    aligned = rows.is_contiguous() and not (missing or rows.storage_offset() % 4)
    return rows if aligned else F.pad(rows, (0, missing)).contiguous()
