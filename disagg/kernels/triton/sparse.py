# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The indexer of sparse attention: it caches one key for each group of tokens, and chooses each row's groups.

These kernels have one form, for prompts and answers alike. attention.py attends to the chosen groups.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.images import Offset
from disagg.kernels.interface import AttentionSpec, Batch, LatentSpec
from disagg.kernels.sparse import IndexSpec
from disagg.kernels.triton.attention import Attention
from disagg.kernels.triton.fp8 import as_bytes
from disagg.kernels.triton.rope import OFFSETS, axis_offsets
from linear_attn.triton.parts import MAX_REGISTERS, block, ceil_div, dot, follow, kernel, writable

_MAX_SCORES = 1 << 24  # the max scores in memory, unless the smallest slab has more
_MIN_SLAB = 128  # rows; `_choose_groups` has a program for each, and fewer would leave most of a card idle
_TILE_ROWS, _TILE_KEYS = 16, 64
_CHOICE_BLOCK = 2048  # the scores that `_choose_groups` takes at a time
_KEY_PROGRAMS = 128  # the max programs that divide the keys of one tile of rows
_WEIGHTED_PROGRAMS = 4096  # this many programs of `_score_weighted` fill a card
_ANCHOR, _OF_ANCHOR = tl.constexpr(Offset.ANCHOR.value), tl.constexpr(Offset.OF_ANCHOR.value)


@triton.jit
def _rotated(x, other, angles, d, HALF: tl.constexpr):
    """Returns the heads x [heads, dims], rotated. `other` holds the element that each is paired with."""
    turns = d < 2 * HALF
    cos, sin = tl.load(angles + d % HALF, turns, 1.0), tl.load(angles + HALF + d % HALF, turns, 0.0)
    return x * cos + tl.where(d < HALF, -other, other) * sin


@triton.jit
def _normalized_and_rotated(x, other, norm, angles, d, partner, eps, DIM: tl.constexpr, HALF: tl.constexpr):
    """Returns the heads x [heads, dims], ready for scoring. `other` holds their elements `partner`."""
    inverse, turns = tl.rsqrt(tl.sum(x * x, 1)[:, None] / DIM + eps), d < 2 * HALF
    x = x * inverse * tl.load(norm + d, d < DIM, 0.0)
    return _rotated(x, other * inverse * tl.load(norm + partner, turns, 0.0), angles, d, HALF)


@triton.jit
def _raw_key(in_batch, in_slot, is_new, d, inside):
    """Loads the elements `d` of a raw key, from the batch if it `is_new`, rounded as the slot holds it."""
    old = tl.load(in_slot + d, inside & ~is_new, 0.0)
    return tl.where(is_new, tl.load(in_batch + d, inside & is_new, 0.0).to(old.dtype), old).to(tl.float32)


@kernel("table", "sequence_stride", "table_stride")
def _pool_store(
    qk, rotary, q_norm, k_norm, q, keys, recent, table, positions, offsets, sequences, starts, slots, eps,
    qk_stride, page_stride, slot_stride, sequence_stride, table_stride,
    HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr, PAGE: tl.constexpr, EVERY: tl.constexpr,
    COUNT: tl.constexpr, BY_HEIGHT: tl.constexpr, BY_WIDTH: tl.constexpr,
    ITEMS: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    """Prepares one row's queries, and stores the key of the group that the row completes, if any."""
    follow()
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row).to(tl.int64)
    if position < 0:
        return
    head, d = tl.arange(0, ITEMS)[:, None], tl.arange(0, DIMS)[None, :]
    partner, turns = tl.where(d < HALF, d + HALF, d - HALF), d < 2 * HALF
    source, live = qk + row * qk_stride + head * DIM, (head < HEADS) & (d < DIM)
    x = tl.load(source + d, live, 0.0).to(tl.float32)
    other = tl.load(source + partner, live & turns, 0.0).to(tl.float32)
    own_angles = rotary + position * 2 * HALF
    if offsets is not None:
        own_angles += (
            axis_offsets(offsets + row * OFFSETS, d % HALF, position >= 0, BY_HEIGHT, BY_WIDTH) * 2 * HALF
        )
    x = _normalized_and_rotated(x, other, q_norm, own_angles, d, partner, eps, DIM, HALF)
    tl.store(q + (row * HEADS + head) * DIM + d, x, live)

    if (position + 1) % EVERY == 0:
        sequence = tl.load(sequences + row)
        start, slot = tl.load(starts + sequence), tl.load(slots + sequence).to(tl.int64)
        total, partners = tl.full((1, DIMS), 0, tl.float32), tl.full((1, DIMS), 0, tl.float32)
        for number in range(EVERY):
            member = row + 1 - EVERY + number
            in_batch = qk + member * qk_stride + HEADS * DIM
            in_slot = recent + slot * slot_stride + (COUNT - (start - member)) * DIM
            total += _raw_key(in_batch, in_slot, member >= start, d, d < DIM)
            partners += _raw_key(in_batch, in_slot, member >= start, partner, turns)
        angles = rotary + (position + 1 - EVERY) * 2 * HALF
        if offsets is not None:
            anchored = tl.load(offsets + row * OFFSETS + _ANCHOR) == position + 1 - EVERY
            of_group = offsets + row * OFFSETS + tl.where(anchored, _OF_ANCHOR, 0)
            angles += axis_offsets(of_group, d % HALF, position >= 0, BY_HEIGHT, BY_WIDTH) * 2 * HALF
        key = _normalized_and_rotated(
            total / EVERY, partners / EVERY, k_norm, angles, d, partner, eps, DIM, HALF
        )
        page = tl.load(table + sequence * sequence_stride + position // PAGE * table_stride).to(tl.int64)
        tl.store(keys + page * page_stride + position % PAGE // EVERY * DIM + d, key, d < DIM)


@kernel("table", "sequence_stride", "table_stride")
def _token_store(
    q, k, rotary, k_norm, k_bias, out, keys, table, positions, sequences, eps,
    q_stride, k_stride, page_stride, sequence_stride, table_stride,
    HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr, PAGE: tl.constexpr,
    ITEMS: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    """Rotates one row's queries for ITEMS heads. The program of its first heads also stores its key."""
    follow()
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row).to(tl.int64)
    if position < 0:
        return
    head, d = tl.program_id(1) * ITEMS + tl.arange(0, ITEMS)[:, None], tl.arange(0, DIMS)[None, :]
    partner, turns = tl.where(d < HALF, d + HALF, d - HALF), d < 2 * HALF
    source, live = q + row * q_stride + head * DIM, (head < HEADS) & (d < DIM)
    x = tl.load(source + d, live, 0.0).to(tl.float32)
    other = tl.load(source + partner, live & turns, 0.0).to(tl.float32)
    angles = rotary + position * 2 * HALF
    tl.store(out + (row * HEADS + head) * DIM + d, _rotated(x, other, angles, d, HALF), live)

    if tl.program_id(1) == 0:
        key = tl.load(k + row * k_stride + d, d < DIM, 0.0).to(tl.float32)
        mean = tl.sum(key) / DIM
        key = tl.where(d < DIM, key - mean, 0.0)
        partners = tl.load(k + row * k_stride + partner, turns, 0.0).to(tl.float32) - mean
        inverse = tl.rsqrt(tl.sum(key * key) / DIM + eps)
        key = key * inverse * tl.load(k_norm + d, d < DIM, 0.0) + tl.load(k_bias + d, d < DIM, 0.0)
        partners *= inverse * tl.load(k_norm + partner, turns, 0.0)
        key = _rotated(key, partners + tl.load(k_bias + partner, turns, 0.0), angles, d, HALF)
        entry = table + tl.load(sequences + row) * sequence_stride + position // PAGE * table_stride
        tl.store(keys + tl.load(entry).to(tl.int64) * page_stride + position % PAGE * DIM + d, key, d < DIM)


@kernel()
def _keep_recent(
    k, recent, starts, slots, fresh, trial, k_stride, slot_stride,
    COUNT: tl.constexpr, DIM: tl.constexpr, PLACES: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    """Shifts one sequence's raw keys into its slot."""
    follow()
    sequence, place, d = tl.program_id(0), tl.arange(0, PLACES)[:, None], tl.arange(0, DIMS)[None, :]
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    inside = writable((place < COUNT) & (d < DIM) & (start < end), trial, sequence)
    slot, row = recent + tl.load(slots + sequence).to(tl.int64) * slot_stride + d, end - COUNT + place
    is_old = (row < start) & (tl.load(fresh + sequence) == 0)
    old = tl.load(slot + (place + end - start) * DIM, inside & is_old, 0.0)
    new = tl.load(k + row.to(tl.int64) * k_stride + d, inside & (row >= start), 0.0).to(old.dtype)
    tl.debug_barrier()  # every thread has read the slot before any writes it
    tl.store(slot + place * DIM, tl.where(is_old, old, new), inside)


@triton.jit
def _keys_of(
    keys, pages, table_stride, page_stride, group, count, d, DIM: tl.constexpr, IN_PAGE: tl.constexpr
):
    """Loads the keys [groups, dims] of one sequence's groups, with zeros from the group `count` on."""
    page = tl.load(pages + group // IN_PAGE * table_stride, group < count, 0).to(tl.int64)
    place = page * page_stride + group % IN_PAGE * DIM
    return tl.load(keys + place[:, None] + d, (group < count)[:, None] & (d < DIM), 0.0)


@kernel("table", "base", "stop", "room", "sequence_stride", "table_stride")
def _score_groups(
    q, scores, keys, table, positions, sequences, base, stop, room,
    q_stride, page_stride, sequence_stride, table_stride,
    HEADS: tl.constexpr, DIM: tl.constexpr, DIMS: tl.constexpr, PAGE: tl.constexpr,
    TOP: tl.constexpr, EVERY: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Writes some blocks of `scores` [rows, room] for a tile of the rows from `base` to `stop`.

    The tile's rows of one sequence read its keys together. A row with at most TOP groups gets no scores.
    """
    follow()
    row, d = base + tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, DIMS)[None, :]
    groups = (tl.load(positions + row, row < stop, -1) + 1) // EVERY
    owner = tl.load(sequences + row, groups > TOP, -1)
    last = tl.max(owner)
    queries = q + row.to(tl.int64)[:, None] * q_stride + d
    for sequence in range(tl.min(tl.where(owner < 0, last + 1, owner)), last + 1):
        wanted = tl.where(owner == sequence, groups, 0)
        count = tl.max(wanted)
        for first in range(tl.program_id(1) * KEYS, count, tl.num_programs(1) * KEYS):
            group = first + tl.arange(0, KEYS)
            pages = table + sequence * sequence_stride
            held = _keys_of(keys, pages, table_stride, page_stride, group, count, d, DIM, PAGE // EVERY)
            total = tl.full((ROWS, KEYS), 0, tl.float32)
            for head in range(HEADS):
                query = tl.load(queries + head * DIM, (wanted > 0)[:, None] & (d < DIM), 0.0)
                total += tl.maximum(dot(query, tl.trans(held)), 0.0)
            target = scores + (row - base).to(tl.int64)[:, None] * room + group[None, :]
            tl.store(target, total, group[None, :] < wanted[:, None])


@kernel("table", "base", "room", "sequence_stride", "table_stride")
def _score_weighted(
    q, weights, scores, keys, table, positions, sequences, base, room,
    q_stride, weights_stride, page_stride, sequence_stride, table_stride,
    HEADS: tl.constexpr, DIM: tl.constexpr, DIMS: tl.constexpr, PAGE: tl.constexpr,
    TOP: tl.constexpr, EVERY: tl.constexpr, COLUMNS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Writes some blocks of one row of `scores` [rows, room], with a weight for each head.

    Such an indexer has dozens of heads, so one row's heads fill the COLUMNS of a product by themselves.
    """
    follow()
    row, head, d = base + tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS), tl.arange(0, DIMS)[None, :]
    count = (tl.load(positions + row) + 1) // EVERY
    if (count <= TOP) | (tl.program_id(1) * KEYS >= count):
        return
    query = tl.load(q + row * q_stride + head[:, None] * DIM + d, (head < HEADS)[:, None] & (d < DIM), 0.0)
    weight = tl.load(weights + row * weights_stride + head, head < HEADS, 0.0).to(tl.float32)
    pages = table + tl.load(sequences + row) * sequence_stride
    scores += tl.program_id(0).to(tl.int64) * room
    for first in range(tl.program_id(1) * KEYS, count, tl.num_programs(1) * KEYS):
        group = first + tl.arange(0, KEYS)
        held = _keys_of(keys, pages, table_stride, page_stride, group, count, d, DIM, PAGE // EVERY)
        total = tl.sum(tl.maximum(dot(held, tl.trans(query)), 0.0) * weight[None, :], 1)
        # Negative weights can give -0, which `_ordered` would put below an equal score of 0.
        tl.store(scores + group, tl.where(total == 0, 0.0, total), group < count)


@triton.jit
def _ordered(scores, first, count, BLOCK: tl.constexpr):
    """Loads a block of scores as int32 in the order of the floats, and the least int32 from `count` on."""
    lane = tl.arange(0, BLOCK)
    bits = tl.load(scores.to(tl.pointer_type(tl.int32)) + first + lane, lane < count - first, -1)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@kernel("base", "room")
def _choose_groups(
    scores, chosen, positions, base, room, TOP: tl.constexpr, EVERY: tl.constexpr, BLOCK: tl.constexpr
):
    """Writes the TOP groups with one row's highest scores, in ascending order. Ties go to the earlier group.

    A lower bound on the chosen scores is found first, two bits at a time from the highest bits. The search
    ends early once exactly TOP scores reach the bound.
    """
    follow()
    row, lane, digit = base + tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, 4)
    count = (tl.load(positions + row) + 1) // EVERY
    scores += tl.program_id(0).to(tl.int64) * room
    chosen += row * TOP
    if count <= TOP:
        for first in range(0, TOP, BLOCK):
            tl.store(chosen + first + lane, first + lane, first + lane < TOP)
        return
    # `at_least` counts the scores from `lowest` on, and `above` those that are known to be higher.
    lowest, at_least, above, shift = tl.full((), -0x80000000, tl.int32), count, 0, 30
    while (shift >= 0) & (at_least > TOP):
        candidates = lowest + (digit << shift)
        reached = tl.full((4, BLOCK), 0, tl.int32)
        for first in range(0, count, BLOCK):
            reached += (_ordered(scores, first, count, BLOCK)[None, :] >= candidates[:, None]).to(tl.int32)
        counts = tl.sum(reached, 1)
        lowest = tl.max(tl.where(counts >= TOP, candidates, lowest))
        at_least = tl.min(tl.where(counts >= TOP, counts, at_least))
        above = tl.max(tl.where(counts >= TOP, above, counts))
        shift -= 2
    ties, written = TOP - above, 0
    for first in range(0, count, BLOCK):
        values = _ordered(scores, first, count, BLOCK)
        # One scan counts both: the higher scores in the upper half of each word, and the tied in the lower.
        marks = tl.where(values > lowest, 1 << 16, (values == lowest).to(tl.int32))
        so_far, total = tl.cumsum(marks, 0), tl.sum(marks)
        place = written + (so_far >> 16) + tl.minimum(so_far & 0xFFFF, ties) - 1
        taken = (values > lowest) | ((values == lowest) & (so_far & 0xFFFF <= ties))
        tl.store(chosen + place, first + lane, taken)
        tied = tl.minimum(total & 0xFFFF, ties)
        ties, written = ties - tied, written + (total >> 16) + tied


class TritonSparse:
    """`SparseKernels` for `TritonKernels`."""

    def __init__(self, attention: Attention) -> None:
        self._attention = attention

    def pool_store(self, qk: Tensor, spec: IndexSpec, keys: Tensor, recent: Tensor, batch: Batch) -> Tensor:
        q = qk.new_empty(len(qk), spec.heads * spec.head_dim)
        _pool_store[(len(qk),)](
            qk, spec.rotary, spec.q_norm, spec.k_norm, q, keys, recent, batch.page_table,
            batch.positions, batch.rotary_offsets, batch.sequences, batch.starts, batch.slots, spec.eps,
            qk.stride(0), keys.stride(0), recent.stride(0), *batch.page_table.stride(),
            HEADS=spec.heads, DIM=spec.head_dim, HALF=spec.rotary.shape[2], PAGE=spec.page_size,
            EVERY=spec.every, COUNT=recent.shape[1], ITEMS=block(spec.heads, 1), DIMS=block(spec.head_dim),
            BY_HEIGHT=spec.sections.height, BY_WIDTH=spec.sections.width, maxnreg=MAX_REGISTERS,
        )  # fmt: skip
        return q

    def token_store(self, q: Tensor, k: Tensor, spec: IndexSpec, keys: Tensor, batch: Batch) -> Tensor:
        out, items, table = q.new_empty(len(q), spec.heads * spec.head_dim), 8, batch.page_table
        _token_store[len(q), ceil_div(spec.heads, items)](
            q, k, spec.rotary, spec.k_norm, spec.k_bias, out, keys, table, batch.positions, batch.sequences,
            spec.eps, q.stride(0), k.stride(0), keys.stride(0), *table.stride(),
            HEADS=spec.heads, DIM=spec.head_dim, HALF=spec.rotary.shape[2], PAGE=spec.page_size,
            ITEMS=items, DIMS=block(spec.head_dim), maxnreg=MAX_REGISTERS,
        )  # fmt: skip
        return out

    def keep_recent(self, k: Tensor, recent: Tensor, batch: Batch) -> None:
        _, count, dim = recent.shape
        _keep_recent[(len(batch.slots),)](
            k, recent, batch.starts, batch.slots, batch.fresh, batch.trial, k.stride(0), recent.stride(0),
            COUNT=count, DIM=dim, PLACES=block(count, 1), DIMS=block(dim),
        )  # fmt: skip

    def select(
        self, q: Tensor, spec: IndexSpec, keys: Tensor, batch: Batch, weights: Tensor | None = None
    ) -> Tensor:
        table, choice = batch.page_table, {"TOP": spec.top, "EVERY": spec.every}
        room = table.shape[1] * spec.page_size // spec.every  # the max groups of a row
        slab = max(_MIN_SLAB, _MAX_SCORES // (room * _TILE_ROWS) * _TILE_ROWS)
        scores = q.new_empty(min(slab, len(q)), room, dtype=torch.float32)
        chosen = q.new_empty(len(q), spec.top, dtype=torch.int32)
        sizes = {
            "HEADS": spec.heads,
            "DIM": spec.head_dim,
            "DIMS": block(spec.head_dim),
            "PAGE": spec.page_size,
        }
        key_programs = min(_KEY_PROGRAMS, ceil_div(room, _TILE_KEYS))
        for base in range(0, len(q), slab):
            rows = min(slab, len(q) - base)
            if weights is None:
                _score_groups[ceil_div(rows, _TILE_ROWS), key_programs](
                    q, scores, keys, table, batch.positions, batch.sequences, base, base + rows, room,
                    q.stride(0), keys.stride(0), *table.stride(),
                    **sizes, **choice, ROWS=_TILE_ROWS, KEYS=_TILE_KEYS, maxnreg=MAX_REGISTERS,
                )  # fmt: skip
            else:
                _score_weighted[rows, min(key_programs, ceil_div(_WEIGHTED_PROGRAMS, rows))](
                    q, weights, scores, keys, table, batch.positions, batch.sequences, base, room,
                    q.stride(0), weights.stride(0), keys.stride(0), *table.stride(),
                    **sizes, **choice, COLUMNS=block(spec.heads), KEYS=_TILE_KEYS, maxnreg=MAX_REGISTERS,
                )  # fmt: skip
            _choose_groups[(rows,)](
                scores, chosen, batch.positions, base, room,
                **choice, BLOCK=_CHOICE_BLOCK, num_warps=8, maxnreg=MAX_REGISTERS,
            )  # fmt: skip
        return chosen

    def attention(
        self,
        q: Tensor,
        spec: AttentionSpec,
        cache: Tensor,
        batch: Batch,
        gate: Tensor | None,
        index: IndexSpec,
        chosen: Tensor,
    ) -> Tensor:
        return self._attention.over_chosen(q, spec, as_bytes(cache), batch, gate, index, chosen)

    def latent_attention(
        self,
        q_latent: Tensor,
        q_rotary: Tensor,
        spec: LatentSpec,
        cache: Tensor,
        batch: Batch,
        index: IndexSpec,
        chosen: Tensor,
    ) -> Tensor:
        return self._attention.over_latents(q_latent, q_rotary, spec, as_bytes(cache), batch, index, chosen)
