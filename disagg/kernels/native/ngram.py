"""`NgramKernels` on csrc/ngram.c."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from disagg.kernels.interface import Batch
from disagg.kernels.native.checks import CheckedBatch
from disagg.kernels.ngram import MIN_GATE, GateSpec, Hashing, HostTable
from linear_attn.runtime import Runtime, address, rows

_HISTORY = "l4P P4l"  # the `struct` format of ngram.c's `struct history`


class _Table(NamedTuple):
    rows: HostTable
    hashing: Hashing
    arrays: list[Tensor]  # int64: the shards' addresses, the multipliers, and the heads' sizes and offsets


class NativeNgram:
    def __init__(
        self,
        runtime: Runtime,
        bind: Callable[[str, str], Callable[..., None]],
        checked: Callable[[Batch], CheckedBatch],
    ) -> None:
        self._runtime, self._checked = runtime, checked
        self._embed = bind("ngram_embed", f"{_HISTORY} l2P P 4P 6l d P")
        self._gate = bind("ngram_gate", "3l P Pl 3P P 2d")
        self._convolve = bind("ngram_convolve", f"{_HISTORY} l2P 3P l")
        self._advance = bind("ngram_advance", f"{_HISTORY} P l")

    def table(self, rows: HostTable, hashing: Hashing) -> _Table:
        if min(hashing.sizes) < 1 or sum(hashing.sizes) > sum(map(len, rows.shards)):
            raise ValueError(f"the table lacks rows for heads of the sizes {hashing.sizes}")
        lists = rows.addresses(), hashing.multipliers, hashing.sizes, hashing.offsets
        return _Table(rows, hashing, [torch.tensor(each, dtype=torch.int64) for each in lists])

    def embed(self, table: _Table, history: Tensor, batch: Batch) -> Tensor:
        (host, hashing, arrays), count = table, self._checked(batch).rows
        longest, heads = len(hashing.multipliers), len(hashing.sizes)
        if history.shape[1] < longest - 1 or history.dtype is not torch.float32:
            raise ValueError(f"the history must be fp32, and hold at least {longest - 1} tokens")
        out = self._runtime.empty(count, heads * host.width)
        self._embed(
            *self._history(history, 1, batch),
            *(count, batch.positions.data_ptr(), batch.sequences.data_ptr()),
            address("tokens", batch.tokens, count, dtype=torch.int32),
            *(each.data_ptr() for each in arrays),
            *(longest, heads, hashing.end_of_text, host.shard_rows, host.width, host.item_bytes, host.scale),
            out.data_ptr(),
        )
        return out

    def gate_add(self, streams: Tensor, projected: Tensor, spec: GateSpec) -> Tensor:
        count, hidden = streams.shape[0], streams.shape[1] // spec.count
        out = self._runtime.empty(count, width := spec.count * hidden)
        self._gate(
            *(count, spec.count, hidden, address("streams", streams, count, width)),
            *rows("projected", projected, count, width + hidden),
            *(address("norm", each, width) for each in (spec.query_norm, spec.key_norm, spec.output_norm)),
            *(out.data_ptr(), spec.eps, MIN_GATE),
        )
        return out

    def convolve_add(self, streams: Tensor, x: Tensor, taps: Tensor, history: Tensor, batch: Batch) -> None:
        (width, channels), count = taps.shape, self._checked(batch).rows
        if width < 2 or history.shape[1] % (width - 1):
            raise ValueError(f"{width} taps cannot span a history of {history.shape[1]} rows")
        self._convolve(
            *self._history(history, channels, batch),
            *(count, batch.positions.data_ptr(), batch.sequences.data_ptr()),
            address("streams", streams, count, channels),
            address("x", x, count, channels),
            *(address("taps", taps, width, channels), width),
        )

    def advance(self, x: Tensor, history: Tensor, batch: Batch) -> None:
        width, is_tokens = x.shape[1], x.dtype is torch.int32
        dtype = torch.int32 if is_tokens else torch.float32
        source = address("x", x, self._checked(batch).rows, width, dtype=dtype)
        self._advance(*self._history(history, width, batch), source, is_tokens)

    def _history(self, history: Tensor, width: int, batch: Batch) -> tuple[int, ...]:
        """Checks `history` against the batch's slots, and returns the fields of `struct history`."""
        sequences, length = self._checked(batch).sequences, history.shape[1]
        is_bf16 = history.dtype is torch.bfloat16
        slots = sequences.state(history, torch.bfloat16 if is_bf16 else torch.float32, length, width)
        return *sequences.fields, *slots, length, width, is_bf16
