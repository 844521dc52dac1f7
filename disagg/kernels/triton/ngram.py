# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""`NgramKernels` in Triton. The table stays in host memory, and a kernel reads its rows over the bus."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from disagg.errors import DisaggError
from disagg.kernels.interface import Batch
from disagg.kernels.ngram import MIN_GATE, GateSpec, Hashing, HostTable
from disagg.kernels.triton.fp8 import widen_fp8
from disagg.kernels.triton.hyper import normalized, whole_stream
from linear_attn.triton.parts import block, ceil_div, follow, kernel, writable

_COLUMNS = 512
_ADVANCED_AT_ONCE = 2048  # the elements of a history that one program moves
_DTYPES = {1: tl.uint8, 2: tl.bfloat16, 4: tl.float32}  # by `HostTable.item_bytes`
_PORTABLE, _MAPPED, _READ_ONLY = 1, 2, 8  # the flags of cudaHostRegister


@kernel()
def _embed_ngrams(
    shards, multipliers, sizes, offsets, history, out, tokens, positions, sequences, starts, slots,
    slot_stride, shard_rows, end_of_text, scale,
    LONGEST: tl.constexpr, HEADS: tl.constexpr, LENGTH: tl.constexpr, ITEM: tl.constexpr,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Looks up one head of one row. A row of padding gets zeros."""
    follow()
    row, head, column = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, COLUMNS)
    position = tl.load(positions + row)
    real = position >= 0
    sequence = tl.load(sequences + row, real, 0)
    start = tl.load(starts + sequence)
    past = history + tl.load(slots + sequence).to(tl.int64) * slot_stride + LENGTH
    mixed, ended = tl.load(tokens + row, real, 0).to(tl.int64) * tl.load(multipliers), position < 0
    for distance in tl.static_range(1, LONGEST):
        ended = ended | (position < distance)
        source = row - distance - start
        recent = tl.load(tokens + row - distance, ~ended & (source >= 0), 0).to(tl.int64)
        older = tl.load(past + source, ~ended & (source < 0), 0.0).to(tl.int64)
        token = tl.where(ended, end_of_text, recent + older)
        ended = ended | (token == end_of_text)
        is_used = distance <= 1 + head * (LONGEST - 1) // HEADS
        mixed = tl.where(is_used, mixed ^ (token * tl.load(multipliers + distance)), mixed)
    # The remainder is unsigned, so that not even a damaged history can lead outside the table.
    index = tl.load(offsets + head) + (mixed.to(tl.uint64) % tl.load(sizes + head).to(tl.uint64)).to(tl.int64)
    shard = tl.load(shards + index // shard_rows).to(tl.pointer_type(ITEM))
    found = tl.load(shard + index % shard_rows * WIDTH + column, real & (column < WIDTH), 0)
    if tl.uint8 == ITEM:
        found = widen_fp8(found)
    tl.store(out + (row * HEADS + head) * WIDTH + column, found.to(tl.float32) * scale, column < WIDTH)


@kernel()
def _gate_streams(
    streams, projected, query_norm, key_norm, output_norm, out, projected_stride, eps, min_gate,
    COUNT: tl.constexpr, HIDDEN: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    follow()
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    inside, own = column < HIDDEN, tl.program_id(1) * HIDDEN + column
    x = tl.load(streams + row * COUNT * HIDDEN + own, inside, 0.0)
    key = tl.load(projected + row * projected_stride + own, inside, 0.0).to(tl.float32)
    query = normalized(x, tl.load(query_norm + own, inside, 0.0), eps, HIDDEN)
    key = normalized(key, tl.load(key_norm + own, inside, 0.0), eps, HIDDEN)
    product = tl.sum(query * key, 0) * HIDDEN**-0.5
    root = tl.sqrt(tl.maximum(tl.abs(product), min_gate))
    gate = tl.sigmoid(tl.where(product > 0, root, tl.where(product < 0, -root, 0.0)))
    value = tl.load(projected + row * projected_stride + COUNT * HIDDEN + column, inside, 0.0)
    gated = gate * value.to(tl.float32)
    tl.store(streams + row * COUNT * HIDDEN + own, x + gated, inside)
    normed = normalized(gated, tl.load(output_norm + own, inside, 0.0), eps, HIDDEN)
    tl.store(out + row * COUNT * HIDDEN + own, normed, inside)


@kernel()
def _convolve_dilated(
    streams, x, taps, history, positions, sequences, starts, slots, slot_stride,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, LENGTH: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    follow()
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside, position = column < CHANNELS, tl.load(positions + row)
    sequence = tl.load(sequences + row, position >= 0, 0)
    start = tl.load(starts + sequence)
    past = history + tl.load(slots + sequence).to(tl.int64) * slot_stride + LENGTH * CHANNELS + column
    total = tl.zeros((COLUMNS,), tl.float32)
    for tap in tl.static_range(WIDTH):
        distance = LENGTH - tap * LENGTH // (WIDTH - 1)
        source, exists = row - distance - start, inside & (position >= distance)
        older = tl.load(past + source * CHANNELS, exists & (source < 0), 0.0)
        recent = tl.load(x + (row - distance) * CHANNELS + column, exists & (source >= 0), 0.0)
        value = tl.where(source < 0, older, recent.to(older.dtype)).to(tl.float32)
        total = tl.fma(value, tl.load(taps + tap * CHANNELS + column, inside, 0.0), total)
    place = streams + row * CHANNELS + column
    tl.store(place, tl.load(place, inside, 0.0) + total * tl.sigmoid(total), inside)


@kernel()
def _advance_history(
    x, history, starts, slots, fresh, trial, slot_stride,
    WIDTH: tl.constexpr, LENGTH: tl.constexpr, ENTRIES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Moves some columns of one sequence's history."""
    follow()
    sequence, entry = tl.program_id(0), tl.arange(0, ENTRIES)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    live = writable((entry < LENGTH) & (column < WIDTH) & (start < end), trial, sequence)
    slot = history + tl.load(slots + sequence).to(tl.int64) * slot_stride + column
    source = end.to(tl.int64) - LENGTH + entry
    is_kept = live & (source < start) & (tl.load(fresh + sequence) == 0)
    older = tl.load(slot + (source - start + LENGTH) * WIDTH, is_kept, 0.0)
    recent = tl.load(x + source * WIDTH + column, live & (source >= start), 0)
    tl.debug_barrier()  # every thread has read the history before any writes it
    tl.store(slot + entry * WIDTH, tl.where(source < start, older, recent.to(older.dtype)), live)


@dataclass
class _Table:
    rows: HostTable
    hashing: Hashing
    arrays: list[Tensor]  # int64: the shards' addresses, the multipliers, and the heads' sizes and offsets


class TritonNgram:
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device

    def table(self, rows: HostTable, hashing: Hashing) -> _Table:
        lists = rows.addresses(), hashing.multipliers, hashing.sizes, hashing.offsets
        arrays = [torch.tensor(each, dtype=torch.int64, device=self._device) for each in lists]
        table = _Table(rows, hashing, arrays)
        if self._device.type == "cuda":
            pin(rows, table, torch.cuda.cudart())
        return table

    def embed(self, table: _Table, history: Tensor, batch: Batch) -> Tensor:
        rows, heads, width = len(batch.tokens), len(table.hashing.sizes), table.rows.width
        out = history.new_empty(rows, heads * width, dtype=self._dtype)
        _embed_ngrams[rows, heads](
            *table.arrays, history, out, batch.tokens, batch.positions, batch.sequences, batch.starts,
            batch.slots, history.stride(0), table.rows.shard_rows, table.hashing.end_of_text,
            table.rows.scale, LONGEST=len(table.hashing.multipliers), HEADS=heads, LENGTH=history.shape[1],
            ITEM=_DTYPES[table.rows.item_bytes], WIDTH=width, COLUMNS=block(width),
        )  # fmt: skip
        return out

    def gate_add(self, streams: Tensor, projected: Tensor, spec: GateSpec) -> Tensor:
        out = torch.empty_like(streams, dtype=self._dtype)
        _gate_streams[len(streams), spec.count](
            streams, projected, spec.query_norm, spec.key_norm, spec.output_norm, out, projected.stride(0),
            spec.eps, MIN_GATE, COUNT=spec.count, **whole_stream(streams.shape[1] // spec.count),
        )  # fmt: skip
        return out

    def convolve_add(self, streams: Tensor, x: Tensor, taps: Tensor, history: Tensor, batch: Batch) -> None:
        width, channels = taps.shape
        _convolve_dilated[len(x), ceil_div(channels, _COLUMNS)](
            streams, x, taps, history, batch.positions, batch.sequences, batch.starts, batch.slots,
            history.stride(0), CHANNELS=channels, WIDTH=width, LENGTH=history.shape[1], COLUMNS=_COLUMNS,
        )  # fmt: skip

    def advance(self, x: Tensor, history: Tensor, batch: Batch) -> None:
        _, length, width = history.shape
        columns = min(block(width, 1), max(1, _ADVANCED_AT_ONCE // block(length, 1)))
        _advance_history[len(batch.slots), ceil_div(width, columns)](
            x, history, batch.starts, batch.slots, batch.fresh, batch.trial, history.stride(0),
            WIDTH=width, LENGTH=length, ENTRIES=block(length, 1), COLUMNS=columns,
        )  # fmt: skip


def pin(rows: HostTable, owner: object, cudart: Any) -> None:
    """Locks the table's memory and lets GPUs read it at its own addresses, for as long as `owner` lives.

    The locked pages of a file are those of the page cache, so all ranks and workers of a host share them.
    """
    for region in rows.regions:
        flags = _PORTABLE | _MAPPED | (0 if region.flags.writeable else _READ_ONLY)
        if error := int(cudart.cudaHostRegister(region.ctypes.data, region.nbytes, flags)):
            raise DisaggError(
                f"the n-gram table cannot be pinned in host memory for the GPU (CUDA error {error}); "
                "--kernels torch reads it without pinning"
            )
        # The callback holds the region, so that its memory is still mapped when it is unlocked.
        weakref.finalize(
            owner, lambda held: cudart.cudaHostUnregister(held.ctypes.data), region
        ).atexit = False
