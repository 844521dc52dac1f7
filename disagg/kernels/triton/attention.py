# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Causal attention that reads the pages in place, once for all the query heads that share a KV head.

A prompt's rows go to `_prefill`, which takes the keys in blocks that start at position 0, so that a row's
bits do not depend on where its chunk begins.

An answer's rows would keep too few multiprocessors busy in `_prefill`. So each such row's context is cut into
splits, which depend only on that row's own position: `_plan` lists the splits, `_decode` computes them, and
`_merge` joins their results. Neighbouring rows of one sequence, such as drafts, have the same splits, and
read their keys and values together.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.interface import AttentionSpec, Batch
from disagg.kernels.triton.fp8 import widen_fp8
from disagg.kernels.triton.tiles import Card
from linear_attn.triton.parts import MAX_REGISTERS, block, ceil_div, count_tiles, dot, follow, kernel, locate

_MAX_SPLITS = tl.constexpr(64)  # the max splits of one row's context
_SPLIT_KEYS = tl.constexpr(128)  # a split has a multiple of this many keys
_SLAB = 256  # the max rows of one `_decode` launch, which bounds the memory of their splits' results
_PROGRAMS_EACH = 8  # `_decode`'s programs for each multiprocessor; each one loops over the splits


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
    """Folds the keys from `first` to `last` into a running softmax in base 2, and returns its new state.

    `top` is each row's max score, `total` its sum of weights, and `result` its weighted sum of values. `own`
    is each row's position, for the causal mask.
    """
    d = tl.arange(0, query.shape[1])[None, :]
    for base in range(first, last, KEYS):
        position = base + tl.arange(0, KEYS)
        held = position < last if MASKED else tl.full((KEYS,), 1, tl.int1)
        page = tl.load(pages + position // PAGE * table_stride, held, 0).to(tl.int64)
        place = cache + (page * page_stride + position % PAGE * DIM)[:, None] + d
        scores = dot(query, tl.trans(_cached(place, held[:, None] & (d < DIM), query.dtype)))
        if MASKED:
            scores = tl.where(position[None, :] <= own, scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1) * scale)
        weights, shrink = tl.exp2(tl.fma(scores, scale, -higher[:, None])), tl.exp2(top - higher)
        values = _cached(place + PAGE * DIM, held[:, None] & (d < DIM), query.dtype)
        result = dot(weights.to(values.dtype), values, result * shrink[:, None])
        top, total = higher, tl.fma(total, shrink, tl.sum(weights, 1))
    return top, total, result


@kernel("sequences", "sequence_stride", "table_stride")
def _prefill(
    q, gate, out, cache, table, starts, lengths, stepwise, sequences, scale,
    q_stride, gate_stride, page_stride, head_stride, sequence_stride, table_stride,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, DIMS: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Computes attention for one KV head and one tile of a prompt's tokens.

    Each row of the tile is a pair of a token and a query head.
    """
    follow()
    TOKENS: tl.constexpr = ROWS // GROUP
    # A sequence's last tiles have the most keys to read, so they start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, kv_head = program // (HEADS // GROUP), program % (HEADS // GROUP)
    sequence, _, first, end = locate(starts, sequences, tile, TOKENS)
    if (first >= end) | (tl.load(stepwise + sequence) != 0):
        return
    pair, d = tl.arange(0, ROWS)[:, None], tl.arange(0, DIMS)[None, :]
    row, column = first + pair // GROUP, (kv_head * GROUP + pair % GROUP) * DIM + d
    stop = tl.minimum(first + TOKENS, end)
    live = (row < stop) & (d < DIM)
    query = tl.load(q + row.to(tl.int64) * q_stride + column, live, 0.0)
    shift = tl.load(lengths + sequence) - end  # added to a row's index, this gives its position
    cache += kv_head.to(tl.int64) * head_stride
    table += sequence * sequence_stride

    top, total = tl.full((ROWS,), -float("inf"), tl.float32), tl.full((ROWS,), 0, tl.float32)
    result = tl.full((ROWS, DIMS), 0, tl.float32)
    common = (first + shift) // KEYS * KEYS  # every row sees the keys before `common`, with no mask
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
def _split_keys(position):
    """Returns the number of keys in each split, for the row at this position."""
    return (position // (_MAX_SPLITS * _SPLIT_KEYS) + 1) * _SPLIT_KEYS


@triton.jit
def _count_splits(position):
    return position // _split_keys(position) + 1


@kernel("base", "stop")
def _plan(
    items, positions, sequences, starts, stepwise, base, stop, TOKENS: tl.constexpr, ROWS: tl.constexpr
):
    """Lists `_decode`'s work for the rows from `base` to `stop`, with one item for each split.

    `items` gets the number of items, and then each item as row * _MAX_SPLITS + split. An item also serves the
    sequence's next rows, up to a position that is a multiple of TOKENS.
    """
    follow()
    count, split = 0, tl.arange(0, _MAX_SPLITS)[None, :]
    for first in range(base, stop, ROWS):
        row = first + tl.arange(0, ROWS)
        position, sequence = tl.load(positions + row, row < stop, -1), tl.load(sequences + row, row < stop, 0)
        leads = (position % TOKENS == 0) | (row == tl.load(starts + sequence)) | (row == base)
        splits = tl.where(
            leads & (position >= 0) & (tl.load(stepwise + sequence) != 0), _count_splits(position), 0
        )
        place = items + 1 + count + tl.cumsum(splits, 0) - splits
        tl.store(place[:, None] + split, row[:, None] * _MAX_SPLITS + split, split < splits[:, None])
        count += tl.sum(splits)
    tl.store(items, count)


@kernel("base", "stop", "room", "sequence_stride", "table_stride")
def _decode(
    q, parts, log_totals, items, cache, table, positions, sequences, starts, base, stop, room, scale,
    q_stride, page_stride, head_stride, sequence_stride, table_stride,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, DIMS: tl.constexpr, PAGE: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Computes attention within each split that `_plan` listed, for one KV head.

    The results go to `parts` [rows, room, heads, dim], where `room` is the max splits of a row, and the log2
    of each split's softmax total goes to `log_totals`. A tile's rows are pairs of a token and a query head,
    and a token's place in the tile depends only on its position.
    """
    follow()
    kv_head, d = tl.program_id(0), tl.arange(0, DIMS)[None, :]
    token, member = tl.arange(0, ROWS) // (ROWS // TOKENS), tl.arange(0, ROWS) % (ROWS // TOKENS)
    head = kv_head * GROUP + member
    for number in range(tl.program_id(1), tl.load(items), tl.num_programs(1)):
        item = tl.load(items + 1 + number)
        first, split = item // _MAX_SPLITS, item % _MAX_SPLITS
        position, sequence = tl.load(positions + first), tl.load(sequences + first)
        end = tl.minimum(tl.minimum(tl.load(starts + sequence + 1), stop), first + TOKENS - position % TOKENS)
        row = first - position % TOKENS + token
        used = (row >= first) & (row < end) & (member < GROUP)
        live = used[:, None] & (d < DIM)
        query = tl.load(q + (row.to(tl.int64) * q_stride + head * DIM)[:, None] + d, live, 0.0)
        begin = split * _split_keys(position)
        last = tl.minimum(begin + _split_keys(position), position + end - first)
        top, total, result = _attend(
            query, tl.full((ROWS,), -float("inf"), tl.float32), tl.full((ROWS,), 0, tl.float32),
            tl.full((ROWS, DIMS), 0, tl.float32), (position + row - first)[:, None], begin, last,
            cache + kv_head.to(tl.int64) * head_stride, table + sequence * sequence_stride,
            table_stride, page_stride, scale, DIM, PAGE, KEYS, True,
        )  # fmt: skip
        part = ((row - base) * room + split) * HEADS + head
        tl.store(parts + part[:, None] * DIM + d, result / total[:, None], live)
        tl.store(log_totals + part, top + tl.log2(total), used)


@kernel("base", "room")
def _merge(
    parts, log_totals, gate, out, positions, sequences, stepwise, base, room, gate_stride,
    HEADS: tl.constexpr, DIM: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    """Joins the splits of one row and head, each weighted by its softmax total, and applies any gate."""
    follow()
    row, head = base + tl.program_id(0).to(tl.int64), tl.program_id(1)
    position = tl.load(positions + row)
    if (position < 0) | (tl.load(stepwise + tl.load(sequences + row)) == 0):
        return
    first, used = tl.program_id(0) * room, _count_splits(position)
    every, d = tl.arange(0, _MAX_SPLITS), tl.arange(0, DIMS)
    logs = tl.load(log_totals + (first + every) * HEADS + head, every < used, -float("inf"))
    top = tl.max(logs)
    sums = tl.full((16, DIMS), 0, tl.float32)
    for done in range(0, used, 16):
        split = done + tl.arange(0, 16)[:, None]
        part = (first + split) * HEADS + head
        weight = tl.exp2(tl.load(log_totals + part, split < used, -float("inf")) - top)
        sums = tl.fma(weight, tl.load(parts + part * DIM + d, (split < used) & (d < DIM), 0.0), sums)
    result = tl.sum(sums, 0) / tl.sum(tl.exp2(logs - top))
    if gate is not None:
        result *= tl.sigmoid(tl.load(gate + row * gate_stride + head * DIM + d, d < DIM, 0.0).to(tl.float32))
    tl.store(out + (row * HEADS + head) * DIM + d, result, d < DIM)


class Attention:
    """The launcher of the attention kernels. It keeps the latest batch's lists of splits for all layers."""

    def __init__(self, card: Card) -> None:
        self._card = card
        self._batch: Batch | None = None
        # `_plan`'s lists, keyed by a launch's first row and the number of tokens in a tile.
        self._items: dict[tuple[int, int], Tensor] = {}

    def __call__(
        self, q: Tensor, spec: AttentionSpec, cache: Tensor, batch: Batch, gate: Tensor | None
    ) -> Tensor:
        if batch is not self._batch:
            self._batch, self._items = batch, {}
        out = q.new_empty(len(q), spec.heads * spec.head_dim)
        for base in range(0, batch.stepwise_rows, _SLAB):
            self._answers(
                out, q, spec, cache, batch, gate, range(base, min(base + _SLAB, batch.stepwise_rows))
            )
        if batch.chunked:
            self._prompts(out, q, spec, cache, batch, gate)
        return out

    def _answers(
        self,
        out: Tensor,
        q: Tensor,
        spec: AttentionSpec,
        cache: Tensor,
        batch: Batch,
        gate: Tensor | None,
        rows: range,
    ) -> None:
        group, sizes = spec.heads // spec.kv_heads, _sizes(spec)
        tokens = block(group) // block(group, 1)
        room = min(_MAX_SPLITS.value, ceil_div(batch.page_table.shape[1] * spec.page_size, _SPLIT_KEYS.value))
        places = batch.positions, batch.sequences
        if (items := self._items.get((rows.start, tokens))) is None:
            items = self._items[rows.start, tokens] = batch.starts.new_empty(
                1 + len(rows) * _MAX_SPLITS.value
            )
            _plan[(1,)](
                items, *places, batch.starts, batch.stepwise, rows.start, rows.stop, TOKENS=tokens, ROWS=32
            )

        parts = q.new_empty(len(rows), room, spec.heads, spec.head_dim, dtype=torch.float32)
        results = parts, parts.new_empty(len(rows), room, spec.heads)
        programs = min(len(rows) * room, ceil_div(_PROGRAMS_EACH * self._card.multiprocessors, spec.kv_heads))
        _decode[spec.kv_heads, programs](
            q, *results, items, cache, batch.page_table, *places, batch.starts, rows.start, rows.stop, room,
            spec.scale * math.log2(math.e), q.stride(0), *cache.stride()[:2], *batch.page_table.stride(),
            **sizes, GROUP=group, PAGE=spec.page_size, TOKENS=tokens, ROWS=block(group),
            KEYS=64 if sizes["DIMS"] * q.itemsize <= 256 else 32, maxnreg=MAX_REGISTERS,
        )  # fmt: skip
        _merge[len(rows), spec.heads](
            *results, gate, out, *places, batch.stepwise, rows.start, room, _stride(gate), **sizes
        )

    def _prompts(
        self, out: Tensor, q: Tensor, spec: AttentionSpec, cache: Tensor, batch: Batch, gate: Tensor | None
    ) -> None:
        sequences, group, sizes = len(batch.lengths), spec.heads // spec.kv_heads, _sizes(spec)
        tile = self._prefill_tile(sizes["DIMS"] * q.itemsize)
        tile["ROWS"] = block(2 * group, tile["ROWS"])
        _prefill[(count_tiles(len(q), sequences, tile["ROWS"] // group) * spec.kv_heads,)](
            q, gate, out, cache, batch.page_table, batch.starts, batch.lengths, batch.stepwise, sequences,
            spec.scale * math.log2(math.e), q.stride(0), _stride(gate), *cache.stride()[:2],
            *batch.page_table.stride(), **sizes, GROUP=group, PAGE=spec.page_size, **tile,
        )  # fmt: skip

    def _prefill_tile(self, head_bytes: int) -> dict[str, int]:
        """Returns `_prefill`'s tile and launch options. Hopper has the shared memory for larger tiles.

        KEYS affects the rounding, so it is never tuned.
        """
        if self._card.architecture == 90 and head_bytes <= 512:
            return {"ROWS": 128, "KEYS": 64, "num_warps": 8, "num_stages": 3}
        if head_bytes <= 256:
            return {"ROWS": 128, "KEYS": 64, "num_warps": 8, "num_stages": 2}
        return {"ROWS": 64 if head_bytes <= 512 else 32, "KEYS": 32, "num_warps": 4, "num_stages": 2}


def _sizes(spec: AttentionSpec) -> dict[str, Any]:
    return {"HEADS": spec.heads, "DIM": spec.head_dim, "DIMS": block(spec.head_dim)}


def _stride(gate: Tensor | None) -> int:
    return 0 if gate is None else gate.stride(0)
