# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Causal attention that reads the pages in place, once for all the query heads that share a KV head.

A sequence with several rows goes to `_prefill`. One with a single row would keep too few multiprocessors
busy there, so `_decode` splits its context among programs and `_merge` joins their results.
"""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.interface import AttentionSpec, Batch
from disagg.kernels.triton.weights import widen_fp8
from linear_attn.triton.parts import INTERPRETED, block, ceil_div, count_tiles, dot, follow, kernel, locate

_MOST_SPLITS = tl.constexpr(128)  # of one context
_LEAST_KEYS = tl.constexpr(64)  # of a split, which has a multiple of this
_PROGRAMS = 1024  # that the batch's keys are divided among, beside one for each sequence and KV head


@triton.jit
def _cached(place, held, DTYPE: tl.constexpr):
    entries = tl.load(place, held, 0)
    if entries.dtype == tl.uint8:
        entries = widen_fp8(entries).to(DTYPE)
    return entries


@triton.jit
def _attend(
    query, top, total, result, own, first, last, cache, pages, table_stride, page_stride, scale,
    DIM: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Fold the keys from `first` to `last` into a running softmax in base 2. `own` is each row's position."""
    d = tl.arange(0, query.shape[1])[None, :]
    for base in range(first, last, KEYS):
        position = base + tl.arange(0, KEYS)
        held = position < last if MASKED else tl.full((KEYS,), 1, tl.int1)
        page = tl.load(pages + position // PAGE * table_stride, held, 0).to(tl.int64)
        place = cache + (page * page_stride + position % PAGE * DIM)[:, None] + d
        scores = dot(query, tl.trans(_cached(place, held[:, None] & (d < DIM), query.dtype))) * scale
        if MASKED:
            scores = tl.where(position[None, :] <= own, scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
        values = _cached(place + PAGE * DIM, held[:, None] & (d < DIM), query.dtype)
        result = dot(weights.to(values.dtype), values, result * shrink[:, None])
        top, total = higher, total * shrink + tl.sum(weights, 1)
    return top, total, result


@kernel("sequences", "sequence_stride", "table_stride")
def _prefill(
    q, gate, out, cache, table, starts, lengths, sequences, scale,
    q_stride, gate_stride, page_stride, head_stride, sequence_stride, table_stride,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, DIMS: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """A tile's rows are pairs of a token and a query head."""
    follow()
    TOKENS: tl.constexpr = ROWS // GROUP
    # A sequence's last tiles have the most keys to read, so they start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, kv_head = program // (HEADS // GROUP), program % (HEADS // GROUP)
    sequence, start, first, end = locate(starts, sequences, tile, TOKENS)
    if (first >= end) | (end - start == 1):
        return
    pair, d = tl.arange(0, ROWS)[:, None], tl.arange(0, DIMS)[None, :]
    row, column = first + pair // GROUP, (kv_head * GROUP + pair % GROUP) * DIM + d
    stop = tl.minimum(first + TOKENS, end)
    live = (row < stop) & (d < DIM)
    query = tl.load(q + row.to(tl.int64) * q_stride + column, live, 0.0)
    shift = tl.load(lengths + sequence) - end  # from a row to its position
    cache += kv_head.to(tl.int64) * head_stride
    table += sequence * sequence_stride

    top, total = tl.full((ROWS,), -float("inf"), tl.float32), tl.full((ROWS,), 0, tl.float32)
    result = tl.full((ROWS, DIMS), 0, tl.float32)
    common = (first + shift) // KEYS * KEYS  # every row sees the keys before this one
    top, total, result = _attend(
        query, top, total, result, row + shift, 0, common,
        cache, table, table_stride, page_stride, scale, DIM, PAGE, KEYS, False,
    )  # fmt: skip
    top, total, result = _attend(
        query, top, total, result, row + shift, common, stop + shift,
        cache, table, table_stride, page_stride, scale, DIM, PAGE, KEYS, True,
    )  # fmt: skip
    result /= total[:, None]
    if gate is not None:
        result *= tl.sigmoid(
            tl.load(gate + row.to(tl.int64) * gate_stride + column, live, 0.0).to(tl.float32)
        )
    tl.store(out + row.to(tl.int64) * (HEADS * DIM) + column, result, live)


@triton.jit
def _decoding(starts, lengths, sequences, base):
    """Some sequences' numbers and contexts. That of one that does not have a single row counts as 0."""
    number = base + tl.arange(0, 256)
    inside = number < sequences
    single = tl.load(starts + number + 1, inside, 0) == tl.load(starts + number, inside, 0) + 1
    return number, tl.load(lengths + number, inside & single, 0)


@triton.jit
def _span(length, even):
    """The keys in each split of a context."""
    return tl.cdiv(tl.maximum(even, tl.cdiv(length, _MOST_SPLITS)), _LEAST_KEYS) * _LEAST_KEYS


@triton.jit
def _find_split(starts, lengths, sequences, shares, split):
    """A split's sequence or -1, that sequence's first split, and an even share of the batch's keys.

    Each context gets splits in proportion to its length, so the host need not know any length.
    """
    keys = 0
    for base in range(0, sequences, 256):
        keys += tl.sum(_decoding(starts, lengths, sequences, base)[1])
    even, sequence, first, before = keys // shares + 1, -1, 0, 0
    for base in range(0, sequences, 256):
        number, length = _decoding(starts, lengths, sequences, base)
        count = tl.cdiv(length, _span(length, even))
        begins = before + tl.cumsum(count, 0) - count
        own = (begins <= split) & (split < begins + count)
        sequence += tl.sum(tl.where(own, number + 1, 0))
        first += tl.sum(tl.where(own, begins, 0))
        before += tl.sum(count)
    return sequence, first, even


@kernel("sequences", "shares", "sequence_stride", "table_stride")
def _decode(
    q, parts, log_totals, splits, cache, table, starts, lengths, sequences, shares, scale,
    q_stride, page_stride, head_stride, sequence_stride, table_stride,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, DIMS: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Writes parts [splits, heads, dim], their log weights, and each sequence's range of splits."""
    follow()
    split, kv_head = tl.program_id(0), tl.program_id(1)
    sequence, first, even = _find_split(starts, lengths, sequences, shares, split)
    if sequence < 0:
        return
    row, length = tl.load(starts + sequence), tl.load(lengths + sequence)
    span = _span(length, even)
    if (split == first) & (kv_head == 0):
        tl.store(splits + 2 * sequence, first)
        tl.store(splits + 2 * sequence + 1, tl.cdiv(length, span))
    member, d = tl.arange(0, ROWS), tl.arange(0, DIMS)[None, :]
    head, live = kv_head * GROUP + member, (member < GROUP)[:, None] & (d < DIM)
    query = tl.load(q + row.to(tl.int64) * q_stride + head[:, None] * DIM + d, live, 0.0)
    begin = (split - first) * span
    last = tl.minimum(begin + span, length)
    top, total, result = _attend(
        query, tl.full((ROWS,), -float("inf"), tl.float32), tl.full((ROWS,), 0, tl.float32),
        tl.full((ROWS, DIMS), 0, tl.float32), last - 1, begin, last,
        cache + kv_head.to(tl.int64) * head_stride, table + sequence * sequence_stride,
        table_stride, page_stride, scale, DIM, PAGE, KEYS, True,
    )  # fmt: skip
    part = split * HEADS + head
    tl.store(parts + part[:, None] * DIM + d, result / total[:, None], live)
    tl.store(log_totals + part, top + tl.log2(total), member < GROUP)


@kernel()
def _merge(
    parts, log_totals, splits, gate, out, starts, gate_stride,
    HEADS: tl.constexpr, DIM: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    follow()
    sequence, head = tl.program_id(0), tl.program_id(1)
    row = tl.load(starts + sequence).to(tl.int64)
    if tl.load(starts + sequence + 1) != row + 1:
        return
    first, used = tl.load(splits + 2 * sequence), tl.load(splits + 2 * sequence + 1)
    every, d = tl.arange(0, _MOST_SPLITS), tl.arange(0, DIMS)
    logs = tl.load(log_totals + (first + every) * HEADS + head, every < used, -float("inf"))
    top = tl.max(logs)
    sums = tl.full((16, DIMS), 0, tl.float32)
    for base in range(0, used, 16):
        split = base + tl.arange(0, 16)[:, None]
        part = (first + split) * HEADS + head
        weight = tl.exp2(tl.load(log_totals + part, split < used, -float("inf")) - top)
        sums += weight * tl.load(parts + part * DIM + d, (split < used) & (d < DIM), 0.0)
    result = tl.sum(sums, 0) / tl.sum(tl.exp2(logs - top))
    if gate is not None:
        result *= tl.sigmoid(tl.load(gate + row * gate_stride + head * DIM + d, d < DIM, 0.0).to(tl.float32))
    tl.store(out + (row * HEADS + head) * DIM + d, result, d < DIM)


@functools.cache
def _prefill_tile(head_bytes: int) -> dict[str, int]:
    """Hopper has the shared memory for larger tiles than the cards before and beside it."""
    hopper = not INTERPRETED and triton.runtime.driver.active.get_current_target().arch == 90
    if hopper and head_bytes <= 512:
        return {"ROWS": 128, "KEYS": 64, "num_warps": 8, "num_stages": 3}
    if head_bytes <= 256:
        return {"ROWS": 128, "KEYS": 64, "num_warps": 8, "num_stages": 2}
    return {"ROWS": 64 if head_bytes <= 512 else 32, "KEYS": 32, "num_warps": 4, "num_stages": 2}


def _decode_tile(head_bytes: int) -> dict[str, int]:
    return {"KEYS": 64 if head_bytes <= 256 else 32}


def attention(q: Tensor, spec: AttentionSpec, cache: Tensor, batch: Batch, gate: Tensor | None) -> Tensor:
    rows, sequences, group = q.shape[0], batch.lengths.shape[0], spec.heads // spec.kv_heads
    out, dims = q.new_empty(rows, spec.heads * spec.head_dim), block(spec.head_dim)
    scale, gate_stride = spec.scale * math.log2(math.e), 0 if gate is None else gate.stride(0)
    sizes = {"HEADS": spec.heads, "DIM": spec.head_dim, "DIMS": dims}
    pages = cache, batch.page_table, batch.starts, batch.lengths
    strides = cache.stride()[:2] + batch.page_table.stride()

    shares, longest = ceil_div(_PROGRAMS, spec.kv_heads), batch.page_table.shape[1] * spec.page_size
    most = min(sequences + shares, sequences * min(_MOST_SPLITS.value, ceil_div(longest, _LEAST_KEYS.value)))
    parts = q.new_empty(most, spec.heads, spec.head_dim, dtype=torch.float32)
    results = parts, parts.new_empty(most, spec.heads), batch.starts.new_empty(sequences, 2)
    _decode[most, spec.kv_heads](
        q, *results, *pages, sequences, shares, scale, q.stride(0), *strides,
        **sizes, GROUP=group, PAGE=spec.page_size, ROWS=block(group), **_decode_tile(dims * q.itemsize),
    )  # fmt: skip
    _merge[sequences, spec.heads](*results, gate, out, batch.starts, gate_stride, **sizes)
    if batch.longest > 1:
        tile = _prefill_tile(dims * q.itemsize)
        tile = tile | {"ROWS": block(2 * group, tile["ROWS"])}
        _prefill[(count_tiles(rows, sequences, tile["ROWS"] // group) * spec.kv_heads,)](
            q, gate, out, *pages, sequences, scale, q.stride(0), gate_stride, *strides,
            **sizes, GROUP=group, PAGE=spec.page_size, **tile,
        )  # fmt: skip
    return out
