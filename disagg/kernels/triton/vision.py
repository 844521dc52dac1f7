# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""`VisionKernels` in Triton. No kernel is compiled again for another size of image."""

import math

import torch
import triton.language as tl
from torch import Tensor

from disagg.kernels.triton.product import gelu
from disagg.kernels.triton.running_softmax import NO_SCORE
from disagg.kernels.vision import Attend, PatchAttentionSpec, Products
from linear_attn.triton.parts import MAX_REGISTERS, block, ceil_div, dot, follow, kernel

_COLUMNS = 1024


@kernel()
def _layer_norm(x, weight, bias, out, stride, eps, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    follow()
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    live = column < WIDTH
    y = tl.load(x + row * stride + column, live, 0.0)
    y = tl.where(live, y - tl.sum(y) / WIDTH, 0.0)
    y *= tl.rsqrt(tl.sum(y * y) / WIDTH + eps)
    y = tl.fma(y, tl.load(weight + column, live, 0.0), tl.load(bias + column, live, 0.0))
    tl.store(out + row * WIDTH + column, y, live)


@kernel()
def _gelu(x, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, EXACT: tl.constexpr):
    follow()
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    place = x + tl.program_id(0).to(tl.int64) * WIDTH + column
    y = tl.load(place, column < WIDTH, 0.0).to(tl.float32)
    y = y * (1 + tl.erf(y * 0.7071067811865476)) / 2 if EXACT else gelu(y)
    tl.store(place, y, column < WIDTH)


@kernel()
def _rotate_patches(
    qkv, rotary, norms, stride, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, DISTANCE: tl.constexpr,
    ROWS: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    """Normalizes and rotates the heads of one patch. A row of the tile is a head, and a column a pair."""
    follow()
    patch, head, pair = (
        tl.program_id(0).to(tl.int64),
        tl.arange(0, ROWS)[:, None],
        tl.arange(0, PAIRS)[None, :],
    )
    is_rotated = head < HEADS + KV_HEADS
    live = (is_rotated if norms is None else head < HEADS + 2 * KV_HEADS) & (pair < DIM // 2)
    column = pair // DISTANCE * (2 * DISTANCE) + pair % DISTANCE
    place = qkv + patch * stride + head * DIM + column
    first = tl.load(place, live, 0.0).to(tl.float32)
    second = tl.load(place + DISTANCE, live, 0.0).to(tl.float32)
    if norms is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / DIM + eps)[:, None]
        weight = norms + tl.where(is_rotated, (head >= HEADS).to(tl.int32), 2) * DIM + column
        first *= scale * tl.load(weight, live, 0.0)
        second *= scale * tl.load(weight + DISTANCE, live, 0.0)
    cos = tl.where(is_rotated, tl.load(rotary + patch * DIM + pair, pair < DIM // 2, 0.0), 1.0)
    sin = tl.where(is_rotated, tl.load(rotary + patch * DIM + DIM // 2 + pair, pair < DIM // 2, 0.0), 0.0)
    tl.debug_barrier()  # an element may be loaded by other threads than the one that overwrites it
    tl.store(place, first * cos - second * sin, live)
    tl.store(place + DISTANCE, second * cos + first * sin, live)


@kernel("patches", "first", "count")
def _attend_patches(
    qkv, out, patches, first, count, stride, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, DIMS: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Computes one head's attention for ROWS of the `count` patches from `first`. The softmax is base 2."""
    follow()
    row, head = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None], tl.program_id(1)
    d = tl.arange(0, DIMS)[None, :]
    live = (row < count) & (d < DIM)
    query = tl.load(qkv + (first + row) * stride + head * DIM + d, live, 0.0)
    keys = qkv + (HEADS + head // (HEADS // KV_HEADS)) * DIM + d
    top, total = tl.full((ROWS,), NO_SCORE, tl.float32), tl.full((ROWS,), 0, tl.float32)
    result = tl.full((ROWS, DIMS), 0, tl.float32)
    for base in range(0, patches, KEYS):
        patch = base + tl.arange(0, KEYS)
        place, held = keys + patch.to(tl.int64)[:, None] * stride, (patch < patches)[:, None] & (d < DIM)
        scores = dot(query, tl.trans(tl.load(place, held, 0.0)))
        scores = tl.where((patch < patches)[None, :], scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1) * scale)
        weights, shrink = tl.exp2(tl.fma(scores, scale, -higher[:, None])), tl.exp2(top - higher)
        values = tl.load(place + KV_HEADS * DIM, held, 0.0)
        result = dot(weights.to(values.dtype), values, result * shrink[:, None])
        top, total = higher, tl.fma(total, shrink, tl.sum(weights, 1))
    tl.store(out + row * (HEADS * DIM) + head * DIM + d, result / total[:, None], live)


class TritonVision:
    def __init__(self, dtype: torch.dtype, products: Products) -> None:
        self._dtype, self.products = dtype, products

    def layer_norm(
        self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, *, fp32: bool = False
    ) -> Tensor:
        rows, width = x.shape
        out = x.new_empty(rows, width, dtype=torch.float32 if fp32 else self._dtype)
        _layer_norm[(rows,)](
            x, weight, bias, out, x.stride(0), float(eps),
            WIDTH=width, COLUMNS=block(width), num_warps=min(max(block(width) // 512, 4), 16),
        )  # fmt: skip
        return out

    def empty_rows(self, x: Tensor, count: int) -> Tensor:
        return x.new_empty(count, x.shape[1])

    def gelu(self, x: Tensor, *, exact: bool = False) -> None:
        rows, width = x.shape
        _gelu[rows, ceil_div(width, _COLUMNS)](x, WIDTH=width, COLUMNS=_COLUMNS, EXACT=exact)

    def rotate(self, qkv: Tensor, spec: PatchAttentionSpec, rotary: Tensor) -> None:
        heads = spec.heads + (1 if spec.norms is None else 2) * spec.kv_heads
        _rotate_patches[(len(qkv),)](
            qkv, rotary, spec.norms, qkv.stride(0), float(spec.eps),
            HEADS=spec.heads, KV_HEADS=spec.kv_heads, DIM=spec.head_dim, DISTANCE=spec.pair_distance,
            ROWS=block(heads, 1), PAIRS=block(spec.head_dim // 2), num_warps=8,
        )  # fmt: skip

    def attention(self, qkv: Tensor, spec: PatchAttentionSpec) -> Attend:
        dims = block(spec.head_dim)
        # Wider heads take smaller tiles, to fit in a multiprocessor's registers and shared memory.
        head_bytes = dims * qkv.element_size()
        rows, keys = 128 if head_bytes <= 256 else 32, 64 if head_bytes <= 128 else 32

        def attend(patches: slice) -> Tensor:
            first, stop, _ = patches.indices(len(qkv))
            out = qkv.new_empty(stop - first, spec.heads * spec.head_dim)
            _attend_patches[ceil_div(len(out), rows), spec.heads](
                qkv, out, len(qkv), first, len(out), qkv.stride(0), spec.scale * math.log2(math.e),
                HEADS=spec.heads, KV_HEADS=spec.kv_heads, DIM=spec.head_dim, DIMS=dims, ROWS=rows, KEYS=keys,
                num_warps=8, num_stages=2, maxnreg=MAX_REGISTERS,
            )  # fmt: skip
            return out

        return attend
