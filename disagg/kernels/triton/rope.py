# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The kernels before attention: they normalize and rotate queries and keys, and write to the cache."""

import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.images import AXES, Offset
from disagg.kernels.interface import AttentionSpec, Batch, LatentSpec
from disagg.kernels.triton.fp8 import narrow_to_fp8
from linear_attn.triton.parts import MAX_REGISTERS, block, ceil_div, follow, kernel

OFFSETS = tl.constexpr(Offset.WIDTH.value)  # the columns of `Batch.rotary_offsets`
_AXES = tl.constexpr(AXES)


@triton.jit
def axis_offsets(offsets, frequency, live, BY_HEIGHT: tl.constexpr, BY_WIDTH: tl.constexpr):
    """Returns each frequency's rotary offset. `offsets` points to a token's, with one for each axis."""
    turn, axis = frequency // _AXES, frequency % _AXES
    time, height, width = (
        tl.load(offsets, live, 0),
        tl.load(offsets + 1, live, 0),
        tl.load(offsets + 2, live, 0),
    )
    chosen = tl.where((axis == 1) & (turn < BY_HEIGHT), height, time)
    return tl.where((axis == 2) & (turn < BY_WIDTH), width, chosen)


@triton.jit
def _store(place, x, live):
    """Writes fp32 values to the cache, in its dtype. An e4m3 cache is given as bytes."""
    if place.dtype.element_ty == tl.uint8:
        x = narrow_to_fp8(x)
    tl.store(place, x, live)


@kernel("table", "rows", "sequence_stride", "table_stride")
def _rope_store(
    qkv, rotary, q_norm, k_norm, q, cache, table, positions, offsets, sequences, rows, eps,
    qkv_stride, page_stride, head_stride, sequence_stride, table_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr, PAGE: tl.constexpr,
    INPUTS: tl.constexpr, V_NORM: tl.constexpr, DISTANCE: tl.constexpr,
    BY_HEIGHT: tl.constexpr, BY_WIDTH: tl.constexpr, ITEMS: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    """Normalizes, rotates and stores ITEMS items. An item is one token's query, key or value for one head."""
    follow()
    item, d = tl.program_id(0) * ITEMS + tl.arange(0, ITEMS)[:, None], tl.arange(0, DIMS)[None, :]
    EACH: tl.constexpr = HEADS if INPUTS == "q" else HEADS + 2 * KV_HEADS  # the items of one token
    row, head = (item // EACH).to(tl.int64), item % EACH
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    position = tl.load(positions + row, row < rows, -1)
    live = (position >= 0) & (d < DIM)
    turns = live & ~is_value & (d < DISTANCE + HALF)
    if DISTANCE > HALF:
        turns &= d % DISTANCE < HALF
    partner = tl.where(d < HALF, d + DISTANCE, d - DISTANCE)
    source = qkv + row * qkv_stride + head * DIM
    if INPUTS == "qk":
        source -= tl.where(is_value, KV_HEADS * DIM, 0)
    x = tl.load(source + d, live, 0.0).to(tl.float32)
    other = tl.load(source + partner, turns, 0.0).to(tl.float32)

    if q_norm is not None:
        weight = tl.where(is_query, q_norm, k_norm)
        inverse = tl.rsqrt(tl.sum(x * x, 1)[:, None] / DIM + eps)
        x = tl.where(is_value, x * inverse if V_NORM else x, x * inverse * tl.load(weight + d, live, 0.0))
        other *= inverse * tl.load(weight + partner, turns, 0.0)
    if rotary is not None:
        angle = rotary + position.to(tl.int64) * (2 * HALF) + d % DISTANCE
        if offsets is not None:
            angle += axis_offsets(
                offsets + row * OFFSETS, d % DISTANCE, position >= 0, BY_HEIGHT, BY_WIDTH
            ) * (2 * HALF)
        cos, sin = tl.load(angle, turns, 1.0), tl.load(angle + HALF, turns, 0.0)
        x = x * cos + tl.where(d < HALF, -other, other) * sin

    tl.store(q + (row * HEADS + head) * DIM + d, x, live & is_query)
    cached = (position >= 0) & ~is_query
    entry = tl.load(sequences + row, cached, 0) * sequence_stride + position // PAGE * table_stride
    page, kv_head = tl.load(table + entry, cached, 0).to(tl.int64), (head - HEADS) % KV_HEADS
    within = (tl.where(is_value, PAGE, 0) + position % PAGE) * DIM
    _store(cache + page * page_stride + kv_head * head_stride + within + d, x, live & ~is_query)


def rope_store(qkv: Tensor, spec: AttentionSpec, cache: Tensor, batch: Batch) -> Tensor:
    k_norm, each = spec.k_norm, spec.heads + 2 * spec.kv_heads
    if spec.inputs == "q":
        k_norm, each = spec.q_norm, spec.heads
    if (spec.q_norm is None) != (k_norm is None):
        raise ValueError("the triton kernels normalize both queries and keys, or neither")
    rows, dims = qkv.shape[0], block(spec.head_dim)
    q, items = qkv.new_empty(rows, spec.heads * spec.head_dim), max(1, 1024 // dims)
    table = batch.table(spec.window)
    _rope_store[(ceil_div(rows * each, items),)](
        qkv, spec.rotary, spec.q_norm, k_norm, q, cache, table,
        batch.positions, batch.rotary_offsets, batch.sequences, rows, spec.eps,
        qkv.stride(0), *cache.stride()[:2], *table.stride(),
        HEADS=spec.heads, KV_HEADS=spec.kv_heads, DIM=spec.head_dim, PAGE=spec.page_size,
        HALF=0 if spec.rotary is None else spec.rotary.shape[2], ITEMS=items, DIMS=dims,
        INPUTS=spec.inputs, V_NORM=spec.v_norm, DISTANCE=spec.pair_distance,
        BY_HEIGHT=spec.sections.height, BY_WIDTH=spec.sections.width, maxnreg=MAX_REGISTERS,
    )  # fmt: skip
    return q


@triton.jit
def _rotated(source, rotary, position, d, live, HALF: tl.constexpr):
    """Loads elements `d` of the vectors at `source`, rotated to `position` if there is a `rotary` table."""
    x = tl.load(source + d, live, 0.0).to(tl.float32)
    if rotary is not None:
        other = tl.load(source + tl.where(d < HALF, d + HALF, d - HALF), live, 0.0).to(tl.float32)
        angle = rotary + position.to(tl.int64) * (2 * HALF) + d % HALF
        x = x * tl.load(angle) + tl.where(d < HALF, -other, other) * tl.load(angle + HALF)
    return x


@kernel("sequence_stride", "table_stride")
def _latent_store(
    q, kv, rotary, norm, out, cache, table, positions, sequences, eps,
    q_stride, kv_stride, page_stride, sequence_stride, table_stride,
    HEADS: tl.constexpr, RANK: tl.constexpr, ROTARY: tl.constexpr, PAGE: tl.constexpr,
    ITEMS: tl.constexpr, RANKS: tl.constexpr, ROTARIES: tl.constexpr,
):  # fmt: skip
    """Rotates one token's queries for ITEMS heads. The program of its first heads also stores its entry."""
    follow()
    row, d = tl.program_id(0).to(tl.int64), tl.arange(0, ROTARIES)[None, :]
    position = tl.load(positions + row)
    if position < 0:
        return
    head = tl.program_id(1) * ITEMS + tl.arange(0, ITEMS)[:, None]
    live = (head < HEADS) & (d < ROTARY)
    queries = _rotated(q + row * q_stride + head * ROTARY, rotary, position, d, live, ROTARY // 2)
    tl.store(out + (row * HEADS + head) * ROTARY + d, queries, live)

    if tl.program_id(1) == 0:
        page = tl.load(table + tl.load(sequences + row) * sequence_stride + position // PAGE * table_stride)
        entry = cache + page.to(tl.int64) * page_stride + position % PAGE * (RANK + ROTARY)
        source, r = kv + row * kv_stride, tl.arange(0, RANKS)
        latent = tl.load(source + r, r < RANK, 0.0).to(tl.float32)
        latent *= tl.rsqrt(tl.sum(latent * latent) / RANK + eps)
        _store(entry + r, latent * tl.load(norm + r, r < RANK, 0.0), r < RANK)
        key = _rotated(source + RANK, rotary, position, d, d < ROTARY, ROTARY // 2)
        _store(entry + RANK + d, key, d < ROTARY)


def latent_store(q: Tensor, kv: Tensor, spec: LatentSpec, cache: Tensor, batch: Batch) -> Tensor:
    out, items = q.new_empty(len(q), spec.heads * spec.rotary_dim), 16
    _latent_store[len(q), ceil_div(spec.heads, items)](
        q, kv, spec.rotary, spec.norm, out, cache, batch.page_table, batch.positions, batch.sequences,
        spec.eps, q.stride(0), kv.stride(0), cache.stride(0), *batch.page_table.stride(),
        HEADS=spec.heads, RANK=spec.rank, ROTARY=spec.rotary_dim, PAGE=spec.page_size,
        ITEMS=items, RANKS=block(spec.rank), ROTARIES=block(spec.rotary_dim), maxnreg=MAX_REGISTERS,
    )  # fmt: skip
    return out
