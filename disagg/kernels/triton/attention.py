# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Causal attention that reads the pages in place, once for all the query heads that share a KV head.

A prompt's rows go to `_prefill`, which takes the keys in blocks that start at position 0, so that a row's
bits do not depend on where its chunk begins.

An answer's rows would keep too few multiprocessors busy in `_prefill`. So each such row's context is cut into
splits, which depend only on that row's own position: `_plan` lists the splits, `_decode` computes them, and
`_merge` joins their results. Neighbouring rows of one sequence, such as drafts, have the same splits, and
read their keys and values together.

In sparse attention (TOP is positive) each row beyond the reach has keys of its own, so it is split in the
same way even in a prompt. Its splits divide the keys that it chose, and it shares them with no neighbour.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.interface import AttentionSpec, Batch, LatentSpec
from disagg.kernels.sparse import IndexSpec
from disagg.kernels.triton.running_softmax import NO_SCORE, attend
from disagg.kernels.triton.tiles import Card
from linear_attn.triton.parts import MAX_REGISTERS, block, ceil_div, count_tiles, follow, kernel, locate

_MAX_SPLITS = tl.constexpr(64)  # the max splits of one row's context
_NEIGHBOURS = tl.constexpr(16)  # each aligned run of this many positions has the same splits
_SPLIT_KEYS = 128  # a split has a multiple of this many keys
_SPLIT_LATENTS = 256  # the same for latents, where a split's result is as large as many keys
# One launch of `_decode` takes at most this many rows, and this many elements of their outputs. Both bound
# the memory of the splits' results.
_SLAB, _SLAB_ELEMENTS = 256, 1 << 21
_PROGRAMS_EACH = 8  # `_decode`'s programs for each multiprocessor; each one loops over the splits
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _rotary_query(q_rotary, pair, used, ROTARY: tl.constexpr):
    """Loads the rotary query of each pair of a token and a head, from `q_rotary` [pairs, ROTARY]."""
    d = tl.arange(0, max(16, triton.next_power_of_2(ROTARY)))[None, :]
    return tl.load(q_rotary + pair * ROTARY + d, used & (d < ROTARY), 0.0)


@kernel("table", "sequences", "sequence_stride", "table_stride")
def _prefill(
    q, q_rotary, gate, sinks, out, cache, table, starts, lengths, stepwise, last_visible, sequences, scale,
    q_stride, gate_stride, page_stride, head_stride, sequence_stride, table_stride,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, DIMS: tl.constexpr, PAGE: tl.constexpr,
    ROTARY: tl.constexpr, WINDOW: tl.constexpr, SKIPS_FIRST: tl.constexpr,
    TOP: tl.constexpr, EVERY: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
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
    shift = tl.load(lengths + sequence) - end  # added to a row's index, this gives its position
    stop = tl.minimum(first + TOKENS, end)
    if TOP:
        stop = tl.minimum(stop, (TOP + 1) * EVERY - 1 - shift)
        if first >= stop:
            return
    pair, d = tl.arange(0, ROWS)[:, None], tl.arange(0, DIMS)[None, :]
    row, head = first + pair // GROUP, kv_head * GROUP + pair % GROUP
    column = head * DIM + d
    live = (row < stop) & (d < DIM)
    query = tl.load(q + row.to(tl.int64) * q_stride + column, live, 0.0)
    rotary_query = query  # unused without ROTARY
    if ROTARY:
        rotary_query = _rotary_query(q_rotary, row.to(tl.int64) * HEADS + head, row < stop, ROTARY)
    cache += kv_head.to(tl.int64) * head_stride
    table += sequence * sequence_stride

    top, total = tl.full((ROWS,), NO_SCORE, tl.float32), tl.full((ROWS,), 0, tl.float32)
    result = tl.full((ROWS, DIMS), 0, tl.float32)
    # Every row sees the keys from `inner` to `diagonal`, so those blocks need no mask.
    oldest, inner, diagonal = 0, 0, (first + shift) // KEYS * KEYS
    if WINDOW:
        oldest = tl.maximum(first + shift - WINDOW + 1, 0)
        inner = tl.minimum(tl.cdiv(tl.maximum(stop + shift - WINDOW, 0), KEYS) * KEYS, diagonal)
    if SKIPS_FIRST:
        inner = tl.maximum(inner, tl.minimum(KEYS, diagonal))
    if WINDOW or SKIPS_FIRST:
        top, total, result = attend(
            query, rotary_query, top, total, result, row + shift, oldest, oldest // KEYS * KEYS, inner,
            cache, table, table_stride, page_stride, scale,
            DIM, ROTARY, WINDOW, PAGE, KEYS, SKIPS_FIRST, True,
        )  # fmt: skip
    top, total, result = attend(
        query, rotary_query, top, total, result, row + shift, oldest, inner, diagonal,
        cache, table, table_stride, page_stride, scale, DIM, ROTARY, WINDOW, PAGE, KEYS, SKIPS_FIRST, False,
    )  # fmt: skip
    newest, last = row + shift, stop + shift
    if last_visible is not None:
        newest, last = tl.load(last_visible + tl.minimum(row, stop - 1)), tl.load(last_visible + stop - 1) + 1
    top, total, result = attend(
        query, rotary_query, top, total, result, row + shift, oldest, diagonal, last,
        cache, table, table_stride, page_stride, scale, DIM, ROTARY, WINDOW, PAGE, KEYS, SKIPS_FIRST, True,
        newest=newest,
    )  # fmt: skip
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + kv_head * GROUP + tl.arange(0, ROWS) % GROUP) * _LOG2_E - top)
    result /= total[:, None]
    if gate is not None:
        result *= tl.sigmoid(
            tl.load(gate + row.to(tl.int64) * gate_stride + column, live, 0.0).to(tl.float32)
        )
    tl.store(out + row.to(tl.int64) * (HEADS * DIM) + column, result, live)


@triton.jit
def _is_split(position, is_answer, TOP: tl.constexpr, EVERY: tl.constexpr):
    """Returns whether the row at this position is computed in splits."""
    if TOP:
        is_answer |= position >= (TOP + 1) * EVERY - 1
    return (position >= 0) & is_answer


@triton.jit
def _last_place(position, TOP: tl.constexpr, EVERY: tl.constexpr):
    """Returns the index of a row's last key among those that it attends to, or without TOP its position."""
    if TOP:
        position = tl.minimum(position, TOP * EVERY + (position + 1) % EVERY - 1)
    return position


@triton.jit
def _splits(position, WINDOW: tl.constexpr, SPLIT: tl.constexpr):
    """Returns where the splits of the row at this position begin, the keys in each, and their number.

    A split has a multiple of SPLIT keys. With a window, the first begins a little before the row's window.
    """
    origin = 0
    if WINDOW:
        RUNS: tl.constexpr = (WINDOW + _NEIGHBOURS - 1) // _NEIGHBOURS  # how many runs cover the window
        origin = tl.maximum(position // _NEIGHBOURS - RUNS, 0) * _NEIGHBOURS
    keys = ((position - origin) // (_MAX_SPLITS * SPLIT) + 1) * SPLIT
    return origin, keys, (position - origin) // keys + 1


@kernel("base", "stop")
def _plan(
    items, positions, sequences, starts, stepwise, base, stop,
    WINDOW: tl.constexpr, SPLIT: tl.constexpr, TOP: tl.constexpr, EVERY: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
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
        _, _, splits = _splits(_last_place(position, TOP, EVERY), WINDOW, SPLIT)
        is_split = _is_split(position, tl.load(stepwise + sequence) != 0, TOP, EVERY)
        splits = tl.where(leads & is_split, splits, 0)
        place = items + 1 + count + tl.cumsum(splits, 0) - splits
        tl.store(place[:, None] + split, row[:, None] * _MAX_SPLITS + split, split < splits[:, None])
        count += tl.sum(splits)
    tl.store(items, count)


@kernel("table", "base", "stop", "room", "sequence_stride", "table_stride")
def _decode(
    q, q_rotary, chosen, parts, log_totals, items, cache, table, positions, sequences, starts, base, stop,
    room, scale, q_stride, page_stride, head_stride, sequence_stride, table_stride,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, DIMS: tl.constexpr, PAGE: tl.constexpr,
    ROTARY: tl.constexpr, WINDOW: tl.constexpr, SKIPS_FIRST: tl.constexpr, SPLIT: tl.constexpr,
    TOP: tl.constexpr, EVERY: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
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
        rotary_query = query  # unused without ROTARY
        if ROTARY:
            pair = row.to(tl.int64) * HEADS + head
            rotary_query = _rotary_query(q_rotary, pair[:, None], used[:, None], ROTARY)
        own_groups, open_group = chosen, (position + 1) // EVERY
        if TOP:
            own_groups += first.to(tl.int64) * TOP
            position = _last_place(position, TOP, EVERY)
        origin, keys, _ = _splits(position, WINDOW, SPLIT)
        begin = origin + split * keys
        last = tl.minimum(begin + keys, position + end - first)
        top, total, result = attend(
            query, rotary_query, tl.full((ROWS,), NO_SCORE, tl.float32), tl.full((ROWS,), 0, tl.float32),
            tl.full((ROWS, DIMS), 0, tl.float32), (position + row - first)[:, None], position - WINDOW + 1,
            begin, last, cache + kv_head.to(tl.int64) * head_stride, table + sequence * sequence_stride,
            table_stride, page_stride, scale, DIM, ROTARY, WINDOW, PAGE, KEYS, SKIPS_FIRST, True,
            own_groups, open_group, TOP, EVERY,
        )  # fmt: skip
        part = ((row - base) * room + split) * HEADS + head
        tl.store(parts + part[:, None] * DIM + d, result / total[:, None], live)
        tl.store(log_totals + part, top + tl.log2(total), used)


@kernel("base", "room")
def _merge(
    parts, log_totals, gate, sinks, out, positions, sequences, stepwise, base, room, gate_stride,
    HEADS: tl.constexpr, DIM: tl.constexpr, DIMS: tl.constexpr, WINDOW: tl.constexpr, SPLIT: tl.constexpr,
    TOP: tl.constexpr, EVERY: tl.constexpr,
):  # fmt: skip
    """Joins the splits of one row and head, each weighted by its softmax total, and applies any gate."""
    follow()
    row, head = base + tl.program_id(0).to(tl.int64), tl.program_id(1)
    position = tl.load(positions + row)
    if not _is_split(position, tl.load(stepwise + tl.load(sequences + row)) != 0, TOP, EVERY):
        return
    first = tl.program_id(0) * room
    _, _, used = _splits(_last_place(position, TOP, EVERY), WINDOW, SPLIT)
    every, d = tl.arange(0, _MAX_SPLITS), tl.arange(0, DIMS)
    logs = tl.load(log_totals + (first + every) * HEADS + head, every < used, -float("inf"))
    top = tl.max(logs)
    sums = tl.full((16, DIMS), 0, tl.float32)
    for done in range(0, used, 16):
        split = done + tl.arange(0, 16)[:, None]
        part = (first + split) * HEADS + head
        weight = tl.exp2(tl.load(log_totals + part, split < used, -float("inf")) - top)
        sums = tl.fma(weight, tl.load(parts + part * DIM + d, (split < used) & (d < DIM), 0.0), sums)
    total = tl.sum(tl.exp2(logs - top))
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head) * _LOG2_E - top)
    result = tl.sum(sums, 0) / total
    if gate is not None:
        result *= tl.sigmoid(tl.load(gate + row * gate_stride + head * DIM + d, d < DIM, 0.0).to(tl.float32))
    tl.store(out + (row * HEADS + head) * DIM + d, result, d < DIM)


class _Layer(NamedTuple):
    """The inputs of one layer's attention, over K and V or over latents."""

    spec: AttentionSpec
    cache: Tensor
    q: Tensor
    gate: Tensor | None = None
    q_rotary: Tensor | None = None  # contiguous [T, heads * rotary_dim], if the cache holds latents
    indexer: IndexSpec | None = None  # for sparse attention
    chosen: Tensor | None = None  # the groups that the indexer chose

    @property
    def group(self) -> int:
        return self.spec.heads // self.spec.kv_heads

    @property
    def rotary_dim(self) -> int:
        return 0 if self.q_rotary is None else self.q_rotary.shape[1] // self.spec.heads

    @property
    def head_bytes(self) -> int:
        return block(self.spec.head_dim) * self.q.itemsize

    @property
    def gate_stride(self) -> int:
        return 0 if self.gate is None else self.gate.stride(0)

    @property
    def scale(self) -> float:
        """The scores' scale, for a softmax in base 2."""
        return self.spec.scale * math.log2(math.e)

    @property
    def choice(self) -> dict[str, int]:
        """How many groups a row chooses, where 0 stands for dense attention, and the tokens in each."""
        top, every = (self.indexer.top, self.indexer.every) if self.indexer else (0, 1)
        return {"TOP": top, "EVERY": every}

    @property
    def sizes(self) -> dict[str, int]:
        return {"HEADS": self.spec.heads, "DIM": self.spec.head_dim, "DIMS": block(self.spec.head_dim)}


class Attention:
    """The launcher of the attention kernels. It keeps the latest batch's lists of splits for all layers."""

    def __init__(self, card: Card) -> None:
        self._card = card
        self._batch: Batch | None = None
        # `_plan`'s lists, keyed by a launch's rows, the tokens in a tile, and what decides the splits.
        self._items: dict[tuple[object, ...], Tensor] = {}

    def over_heads(
        self, q: Tensor, spec: AttentionSpec, cache: Tensor, batch: Batch, gate: Tensor | None
    ) -> Tensor:
        """Returns attention over each KV head's keys and values."""
        return self._attend(_Layer(spec, cache, q, gate), batch)

    def over_chosen(
        self, q: Tensor, spec: AttentionSpec, cache: Tensor, batch: Batch, gate: Tensor | None,
        index: IndexSpec, chosen: Tensor,
    ) -> Tensor:  # fmt: skip
        """Returns attention over each row's `chosen` groups of tokens, and its open group."""
        return self._attend(_Layer(spec, cache, q, gate, indexer=index, chosen=chosen), batch)

    def over_latents(
        self, q_latent: Tensor, q_rotary: Tensor, spec: LatentSpec, cache: Tensor, batch: Batch,
        index: IndexSpec | None = None, chosen: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """Returns attention over all latents so far, or with an `index` over the `chosen` ones.

        Each group of heads counts as a KV head with the same memory.
        """
        # A prefill tile has a row for each token and head of a group, and must fit at least two tokens.
        max_group = _latent_block(spec.rank, q_latent.itemsize) // 2
        groups = spec.heads // max(size for size in range(1, max_group + 1) if spec.heads % size == 0)
        grouped = AttentionSpec(spec.heads, groups, spec.rank, spec.page_size, spec.scale, rotary=None)
        shared = cache.as_strided((len(cache), groups, 1, cache.shape[3]), (cache.stride(0), 0, 0, 1))
        layer = _Layer(
            grouped, shared, q_latent, q_rotary=q_rotary.contiguous(), indexer=index, chosen=chosen
        )
        return self._attend(layer, batch)

    def _attend(self, layer: _Layer, batch: Batch) -> Tensor:
        if batch is not self._batch:
            self._batch, self._items = batch, {}
        width = layer.spec.heads * layer.spec.head_dim
        out, slab = layer.q.new_empty(len(layer.q), width), min(_SLAB, ceil_div(_SLAB_ELEMENTS, width))
        split_rows = len(layer.q) if layer.indexer else batch.stepwise_rows
        for base in range(0, split_rows, slab):
            self._in_splits(out, layer, batch, range(base, min(base + slab, split_rows)))
        if batch.chunked:
            self._prompts(out, layer, batch)
        return out

    def _in_splits(self, out: Tensor, layer: _Layer, batch: Batch, rows: range) -> None:
        spec, cache, q, gate, q_rotary, indexer, chosen = layer
        table, places = batch.table(spec.window), (batch.positions, batch.sequences)
        tokens = 1 if indexer else block(layer.group) // block(layer.group, 1)
        split = _SPLIT_LATENTS if layer.rotary_dim else _SPLIT_KEYS
        cuts = {"WINDOW": spec.window, "SPLIT": split} | layer.choice
        if (items := self._items.get(key := (rows, tokens, *cuts.values()))) is None:
            items = self._items[key] = batch.starts.new_empty(1 + len(rows) * _MAX_SPLITS.value)
            _plan[(1,)](
                items, *places, batch.starts, batch.stepwise, rows.start, rows.stop,
                **cuts, TOKENS=tokens, ROWS=32,
            )  # fmt: skip

        reach = table.shape[1] * spec.page_size  # the max keys in all of a row's splits
        if spec.window:
            reach = min(reach, spec.window + 2 * _NEIGHBOURS.value)
        if indexer:
            reach = min(reach, indexer.reach)
        room = min(_MAX_SPLITS.value, ceil_div(reach, split))
        parts = q.new_empty(len(rows), room, spec.heads, spec.head_dim, dtype=torch.float32)
        results = parts, parts.new_empty(len(rows), room, spec.heads)
        programs = min(len(rows) * room, ceil_div(_PROGRAMS_EACH * self._card.multiprocessors, spec.kv_heads))
        _decode[spec.kv_heads, programs](
            q, q_rotary, chosen, *results, items, cache, table, *places, batch.starts, rows.start, rows.stop,
            room, layer.scale, q.stride(0), *cache.stride()[:2], *table.stride(),
            **layer.sizes, **cuts, GROUP=layer.group, PAGE=spec.page_size, ROTARY=layer.rotary_dim,
            SKIPS_FIRST=spec.skips_first, TOKENS=tokens, ROWS=block(layer.group), **self._decode_tile(layer),
            maxnreg=MAX_REGISTERS,
        )  # fmt: skip
        _merge[len(rows), spec.heads](
            *results, gate, spec.sinks, out, *places, batch.stepwise, rows.start, room, layer.gate_stride,
            **layer.sizes, **cuts,
        )  # fmt: skip

    def _prompts(self, out: Tensor, layer: _Layer, batch: Batch) -> None:
        spec, cache, q, gate, q_rotary, *_ = layer
        table, sequences, tile = batch.table(spec.window), len(batch.lengths), self._prefill_tile(layer)
        tile["ROWS"] = block(2 * layer.group, tile["ROWS"])
        last_visible = None
        if spec.bidirectional:  # one kernel serves batches with and without images, so text has the same bits
            last_visible = batch.positions if batch.last_visible is None else batch.last_visible
        _prefill[(count_tiles(len(q), sequences, tile["ROWS"] // layer.group) * spec.kv_heads,)](
            q, q_rotary, gate, spec.sinks, out, cache, table, batch.starts, batch.lengths, batch.stepwise,
            last_visible, sequences, layer.scale, q.stride(0), layer.gate_stride, *cache.stride()[:2],
            *table.stride(), **layer.sizes, GROUP=layer.group, PAGE=spec.page_size, ROTARY=layer.rotary_dim,
            WINDOW=spec.window, SKIPS_FIRST=spec.skips_first, **layer.choice, **tile,
        )  # fmt: skip

    def _decode_tile(self, layer: _Layer) -> dict[str, int]:
        """Returns `_decode`'s block of keys and launch options."""
        if layer.rotary_dim:
            # The loads of page numbers take stages too, so five stages keep two blocks in flight.
            keys = _latent_block(layer.spec.head_dim, layer.q.itemsize)
            return {"KEYS": keys, "num_warps": 8, "num_stages": 5 if layer.q.itemsize == 2 else 2}
        if layer.spec.head_dim > 256:  # four warps would have too few registers
            return {"KEYS": 32, "num_warps": 8}
        return {"KEYS": 64 if layer.head_bytes <= 256 else 32}

    def _prefill_tile(self, layer: _Layer) -> dict[str, int]:
        """Returns `_prefill`'s tile and launch options. Hopper has the shared memory for larger tiles.

        KEYS affects the rounding, so it is never tuned.
        """
        if layer.rotary_dim:
            size = _latent_block(layer.spec.head_dim, layer.q.itemsize)
            return {"ROWS": size, "KEYS": size, "num_warps": 8, "num_stages": 2}
        if self._card.architecture == 90 and layer.head_bytes <= 512:
            return {"ROWS": 128, "KEYS": 64, "num_warps": 8, "num_stages": 3}
        if layer.head_bytes <= 256:
            return {"ROWS": 128, "KEYS": 64, "num_warps": 8, "num_stages": 2}
        if layer.head_bytes <= 512:
            return {"ROWS": 64, "KEYS": 32, "num_warps": 4, "num_stages": 2}
        rows = 32 if self._card.shared_bytes > 100 << 10 else 16  # 32 rows of 256 in fp32 take 100 KiB
        return {"ROWS": rows, "KEYS": 32, "num_warps": 8 if layer.spec.head_dim > 256 else 4, "num_stages": 2}


def _latent_block(rank: int, itemsize: int) -> int:
    """Returns how many latents or queries a tile takes, so that it fits every card's shared memory."""
    return 32 if block(rank) * itemsize <= 1024 else 16
