"""Packs weights into the panels that csrc/gemm.h describes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from disagg.kernels.interface import Activation
from disagg.kernels.native.arena import Arena, PrivateArena, Region
from disagg.kernels.weight import Kind, Weight

_PIECE_ELEMENTS = 1 << 18  # packed at a time, so that the temporaries stay in the cache
_ACTIVATIONS = {None: 0, "swiglu": 1, "relu2": 2}
_CACHE_LINE = 64


class Layout(NamedTuple):
    """All about a packed matrix but where it lies. Its block has the panels, the bias, and then the order."""

    inputs: int
    outputs: int  # after the activation
    activation: Activation | None
    kind: Kind
    group: int
    has_zeros: bool
    panel_bytes: int
    bias_at: int  # 0 for none
    order_at: int
    fp32: bool = False  # see `Packer.pack_fp32`
    experts: int = 1  # whose panels follow each other


@dataclass(frozen=True)
class Matrix:
    layout: Layout
    block: Region

    @cached_property
    def fields(self) -> tuple[int, ...]:
        """`struct matrix`."""
        own, start = self.layout, self.block.address
        pointers = start, own.bias_at and start + own.bias_at, own.order_at and start + own.order_at
        codes = _ACTIVATIONS[own.activation], get_args(Kind).index(own.kind)
        return *pointers, own.inputs, own.outputs, *codes, own.group, own.has_zeros, own.panel_bytes


Matrices = tuple[Matrix, ...]  # one, several side by side, or the experts' up and down


class Packer:
    def __init__(self, panel_width: int, chunk_length: int) -> None:
        self._width = panel_width
        self._chunk = chunk_length
        self.arena: Arena = PrivateArena()

    def pack_fp32(self, weight: Tensor) -> Matrix:
        """An fp32 number is exactly the sum of three bf16 ones, so this stacks three such matrices."""
        high = weight.bfloat16().float()
        middle = (weight.float() - high).bfloat16().float()
        stacked = self.pack([Weight(torch.cat([high, middle, weight.float() - high - middle]))])
        return Matrix(stacked.layout._replace(fp32=True), stacked.block)

    def pack(
        self, weights: Sequence[Weight], activation: Activation | None = None, bias: Tensor | None = None
    ) -> Matrix:
        """Pack like weights back to back."""
        first, parts = weights[0], 2 if activation == "swiglu" else 1
        shape = first.codes.shape
        if len(shape) != 2 or not shape.numel() or shape[0] % parts:
            raise ValueError(f"{list(shape)} is no shape for a matrix with activation {activation}")
        if not all(each.codes.shape == shape and each.is_like(first) for each in weights):
            raise ValueError("the experts differ in shape or format")
        if bias is not None and bias.shape != shape[:1]:
            raise ValueError(f"a bias {list(bias.shape)} does not fit {shape[0]} outputs")
        outputs, per_panel = first.outputs // parts, self._width // parts
        num_panels, step = -(-outputs // per_panel), max(1, _PIECE_ELEMENTS // (first.inputs * self._width))

        def in_panels(rows: Tensor, start: int = 0, count: int = step) -> Tensor:
            """Some panels' rows of any tensor, in their order."""
            piece = rows.unflatten(0, (parts, outputs))[:, start * per_panel : (start + count) * per_panel]
            if missing := -piece.shape[1] % per_panel:
                piece = F.pad(piece, (0, 0, 0, missing))
            return torch.unflatten(piece, 1, (-1, per_panel)).transpose(0, 1).flatten(0, 2)

        def panels(weight: Weight, start: int) -> Tensor:
            piece = weight.map_rows(lambda rows: in_panels(rows, start))
            return self._bf16_panels(piece.codes) if weight.kind == "float" else self._quantized_panels(piece)

        head = panels(first, 0)
        panel_bytes = head[0].nbytes
        bias_at = len(weights) * num_panels * panel_bytes
        order_at = bias_at + (0 if bias is None else 4 * num_panels * self._width)
        end = order_at + (0 if first.order is None else 4 * first.inputs)
        block = self.arena.take(end + -end % _CACHE_LINE)
        for number, weight in enumerate(weights):
            for start in range(0, num_panels, step):
                piece = panels(weight, start) if number or start else head
                block.write((number * num_panels + start) * panel_bytes, piece)
        if bias is not None:
            block.write(bias_at, in_panels(bias.detach().float()[:, None], 0, num_panels).contiguous())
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
            codes, weight = _without_subnormals(codes), replace(weight, scales=weight.scales * used)
        elif weight.bits == 4:
            quads = codes.view(torch.int32)
            codes = quads[:, 0::2] | quads[:, 1::2] << 4
        scales, factors = weight.half_scales()
        codes = codes.view(torch.int16 if weight.kind == "fp8" else torch.int32)
        count, groups = weight.outputs // self._width, scales.shape[1]
        each = [scales, codes] if weight.zeros is None else [scales, weight.zeros, codes]
        body = torch.cat(
            [self._by_column(part).view(torch.uint8).view(count, groups, -1) for part in each], 2
        )
        return torch.cat([factors.view(torch.uint8).view(count, -1), body.flatten(1)], 1)

    def _by_column(self, rows: Tensor) -> Tensor:
        """[panels, columns * the panel's width]."""
        panels = rows.unflatten(0, (-1, self._width)).mT
        return torch.empty(panels.shape, dtype=rows.dtype).copy_(panels).flatten(1)


def _without_subnormals(codes: Tensor) -> Tensor:
    """For gemm_fp8.c. It moves the four smallest sizes to 2^-7, which is 0.002% of the largest."""
    size = codes & 127
    return codes - (8 - size.clamp(max=8)).minimum(size)


def _padded(rows: Tensor, multiple: int) -> Tensor:
    """Contiguous, and aligned for a view as wider numbers."""
    missing = -rows.shape[1] % multiple
    aligned = rows.is_contiguous() and not (missing or rows.storage_offset() % 4)
    return rows if aligned else F.pad(rows, (0, missing)).contiguous()
