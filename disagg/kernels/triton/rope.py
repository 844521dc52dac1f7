# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls
"""The kernel after the fused QKV projection: it normalizes and rotates Q and K, and stores K and V."""

import triton.language as tl
from torch import Tensor

from disagg.kernels.interface import AttentionSpec, Batch
from disagg.kernels.triton.fp8 import narrow_to_fp8
from linear_attn.triton.parts import MAX_REGISTERS, block, ceil_div, follow, kernel


@kernel("rows", "sequence_stride", "table_stride")
def _rope_store(
    qkv, rotary, q_norm, k_norm, q, cache, table, positions, sequences, rows, eps,
    qkv_stride, page_stride, head_stride, sequence_stride, table_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr, PAGE: tl.constexpr,
    ITEMS: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    """Normalizes, rotates and stores ITEMS items. An item is one token's query, key or value for one head."""
    follow()
    item, d = tl.program_id(0) * ITEMS + tl.arange(0, ITEMS)[:, None], tl.arange(0, DIMS)[None, :]
    row, head = (item // (HEADS + 2 * KV_HEADS)).to(tl.int64), item % (HEADS + 2 * KV_HEADS)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    position = tl.load(positions + row, row < rows, -1)
    live = (position >= 0) & (d < DIM)
    turns = live & ~is_value & (d < 2 * HALF)
    partner = tl.where(d < HALF, d + HALF, d - HALF)
    source = qkv + row * qkv_stride + head * DIM
    x = tl.load(source + d, live, 0.0).to(tl.float32)
    other = tl.load(source + partner, turns, 0.0).to(tl.float32)

    if q_norm is not None:
        weight = tl.where(is_query, q_norm, k_norm)
        inverse = tl.rsqrt(tl.sum(x * x, 1)[:, None] / DIM + eps)
        x = tl.where(is_value, x, x * inverse * tl.load(weight + d, live, 0.0))
        other *= inverse * tl.load(weight + partner, turns, 0.0)
    if rotary is not None:
        angle = rotary + position.to(tl.int64) * (2 * HALF) + d % HALF
        cos, sin = tl.load(angle, turns, 1.0), tl.load(angle + HALF, turns, 0.0)
        x = x * cos + tl.where(d < HALF, -other, other) * sin

    tl.store(q + (row * HEADS + head) * DIM + d, x, live & is_query)
    cached = (position >= 0) & ~is_query
    entry = tl.load(sequences + row, cached, 0) * sequence_stride + position // PAGE * table_stride
    page, kv_head = tl.load(table + entry, cached, 0).to(tl.int64), (head - HEADS) % KV_HEADS
    within = (tl.where(is_value, PAGE, 0) + position % PAGE) * DIM
    if cache.dtype.element_ty == tl.uint8:
        x = narrow_to_fp8(x)
    tl.store(cache + page * page_stride + kv_head * head_stride + within + d, x, live & ~is_query)


def rope_store(qkv: Tensor, spec: AttentionSpec, cache: Tensor, batch: Batch) -> Tensor:
    if (spec.q_norm is None) != (spec.k_norm is None):
        raise ValueError("the triton kernels normalize both queries and keys, or neither")
    rows, dims = qkv.shape[0], block(spec.head_dim)
    q, items = qkv.new_empty(rows, spec.heads * spec.head_dim), max(1, 1024 // dims)
    _rope_store[(ceil_div(rows * (spec.heads + 2 * spec.kv_heads), items),)](
        qkv, spec.rotary, spec.q_norm, spec.k_norm, q, cache, batch.page_table,
        batch.positions, batch.sequences, rows, spec.eps,
        qkv.stride(0), *cache.stride()[:2], *batch.page_table.stride(),
        HEADS=spec.heads, KV_HEADS=spec.kv_heads, DIM=spec.head_dim, PAGE=spec.page_size,
        HALF=0 if spec.rotary is None else spec.rotary.shape[2], ITEMS=items, DIMS=dims,
        maxnreg=MAX_REGISTERS,
    )  # fmt: skip
    return q
