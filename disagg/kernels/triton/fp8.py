# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""e4m3 numbers. Kernels handle them as bytes, since Triton has that type only on cards after the A100."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.weight_formats import FP8_MAX
from linear_attn.triton.parts import ceil_div, follow, kernel

_MAX = tl.constexpr(FP8_MAX)


def as_bytes(cache: Tensor) -> Tensor:
    return cache.view(torch.uint8) if cache.itemsize == 1 else cache


@triton.jit
def widen_fp8(codes):
    """Returns the values of e4m3 codes in fp32."""
    bits = codes.to(tl.uint16)
    half = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.uint16).to(tl.float16, bitcast=True)
    return half.to(tl.float32) * 256


@triton.jit
def narrow_to_fp8(x):
    """Returns the nearest e4m3 codes, saturating as the native kernels' fp8.h does."""
    size = tl.where(tl.abs(x) < _MAX, tl.abs(x), _MAX)
    bits, small = size.to(tl.int32, bitcast=True), (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    return (tl.where(size < 1 / 64, small, normal) | (x.to(tl.int32, bitcast=True) >> 24 & 0x80)).to(tl.uint8)


@kernel("tokens")
def _quantize(x, codes, scales, tokens, x_stride, inputs, groups, GROUP: tl.constexpr, ITEMS: tl.constexpr):
    """Rounds ITEMS items to e4m3, and stores their scales. An item is one group of one token's inputs."""
    follow()
    item, within = tl.program_id(0) * ITEMS + tl.arange(0, ITEMS), tl.arange(0, GROUP)[None, :]
    token, group = (item // groups).to(tl.int64), item % groups
    live, column = token < tokens, group[:, None] * GROUP + within
    y = tl.load(x + token[:, None] * x_stride + column, live[:, None] & (column < inputs), 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(y), 1), 1e-10) / _MAX
    place = codes + item.to(tl.int64)[:, None] * GROUP + within
    tl.store(place, narrow_to_fp8(y / scale[:, None]), live[:, None])
    tl.store(scales + group * tokens + token, scale, live)


def quantize_rows(x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Returns x rounded to e4m3 and padded to whole groups, and its scales [groups, tokens]."""
    tokens, inputs = x.shape
    groups = ceil_div(inputs, group)
    codes = x.new_empty(tokens, groups * group, dtype=torch.uint8)
    scales = x.new_empty(groups, tokens, dtype=torch.float32)
    _quantize[(ceil_div(tokens * groups, 8),)](
        x, codes, scales, tokens, x.stride(0), inputs, groups, GROUP=group, ITEMS=8
    )
    return codes.view(torch.float8_e4m3fn), scales
