# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""`PointwiseKernels` in Triton."""

import torch
import triton.language as tl
from torch import Tensor

from disagg.kernels.triton.product import gelu
from linear_attn.triton.parts import ceil_div, follow, kernel

_COLUMNS = 1024


@kernel()
def _geglu(gate, up, out, gate_stride, up_stride, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    follow()
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    opening = gelu(tl.load(gate + row * gate_stride + column, column < WIDTH, 0.0).to(tl.float32))
    y = opening * tl.load(up + row * up_stride + column, column < WIDTH, 0.0)
    tl.store(out + row * WIDTH + column, y, column < WIDTH)


@kernel()
def _soft_cap(logits, cap, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    """Caps the logits in place, by way of tanh(u) = 2 sigmoid(2 u) - 1."""
    follow()
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    place = logits + tl.program_id(0).to(tl.int64) * WIDTH + column
    x = tl.load(place, column < WIDTH, 0.0)
    tl.store(place, (2 * tl.sigmoid(x * (2 / cap)) - 1) * cap, column < WIDTH)


class TritonPointwise:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def as_activation(self, x: Tensor) -> Tensor:
        return x.to(self._dtype)

    def geglu(self, gate: Tensor, up: Tensor) -> Tensor:
        rows, width = gate.shape
        out = gate.new_empty(rows, width)
        _geglu[rows, ceil_div(width, _COLUMNS)](
            gate, up, out, gate.stride(0), up.stride(0), WIDTH=width, COLUMNS=_COLUMNS
        )
        return out

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        rows, width = logits.shape
        _soft_cap[rows, ceil_div(width, _COLUMNS)](logits, float(cap), WIDTH=width, COLUMNS=_COLUMNS)
