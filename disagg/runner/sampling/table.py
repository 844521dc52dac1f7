"""The device's copy of each sequence's `Rules`, in the layout of `disagg/kernels/sampling.py`.

A row of the table holds the addresses of a sequence's arrays, so only a sequence that has penalties, a bias
or bans takes memory for them. A freed array may be reused at once, since its next writer is queued on the
same stream, behind every launched step.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from disagg.kernels.sampling import CARRY, RUN, Setting
from disagg.protocol.field_types import MAX_INT
from disagg.runner.cuda import DeviceQueue
from disagg.runner.sampling.rules import Filters, Penalties, Rules

# The device memory for biases and bans. One request's bias can take 4 bytes a token, which is too much to
# reserve for every sequence. What does not fit stays in pinned host memory, which kernels read more slowly.
_VECTOR_BYTES = 16 << 20
_UPLOAD_BYTES = 4 << 20  # new arrays are joined into uploads of about this size
_ROW = struct.Struct(f"={Setting.INV_TEMPERATURE:d}q{len(Setting) - Setting.INV_TEMPERATURE}d")

Words = NDArray[np.int32]


class Entry(Protocol):
    """A sequence as the table needs it, such as a `Resident`."""

    index: int  # the sequence's row in the table
    rules: Rules


@dataclass(slots=True)
class _Vector:
    """A bias or a list of bans, which a request's samples share."""

    source: object  # the array in `Rules` whose id is this vector's key
    words: Tensor
    on_host: bool
    users: int = 0


class SettingsTable:
    """The table, and the arrays that its rows point to. `settings` never moves, so a graph may read it."""

    def __init__(self, device: DeviceQueue, vocab_size: int, max_num_seqs: int, max_model_len: int) -> None:
        self._device, self._vocab_size = device, vocab_size
        self.settings = torch.zeros(max_num_seqs, len(Setting), dtype=torch.int64, device=device.device)
        self.max_carries = max_model_len // CARRY
        self._count_words = -(-vocab_size // 4) + 1 + self.max_carries
        self._counts: dict[int, Tensor] = {}  # by the sequence's index
        self._used: dict[int, list[_Vector]] = {}  # by the sequence's index
        self._vectors: dict[int, _Vector] = {}  # by the id of the source
        self._vector_bytes = 0  # how much of `_VECTOR_BYTES` is taken
        self._pending: list[tuple[Tensor, Words]] = []  # new arrays, and the contents that they still lack
        self._pending_bytes = 0
        # The factor of 2 covers the gaps between vectors of different sizes, and an upload's excess.
        counts_bytes = _allocated_bytes(max_num_seqs, 4 * self._count_words)
        self.reserved_bytes = self.settings.nbytes + counts_bytes + 2 * (_VECTOR_BYTES + _UPLOAD_BYTES)

    def update(self, ended: Sequence[Entry], started: Sequence[Entry]) -> None:
        """Frees the arrays of the `ended` sequences, and queues the rows and arrays of the `started` ones."""
        for resident in ended:
            self._release(resident.index)
        if not started:
            return
        packed = bytearray()
        for resident in started:
            packed += struct.pack("=q", resident.index) + self._row(resident.index, resident.rules)
        self._flush()
        rows = self._device.upload(np.frombuffer(packed, np.int64).reshape(len(started), -1))
        self.settings.index_copy_(0, rows[:, 0], rows[:, 1:])

    def _release(self, index: int) -> None:
        self._counts.pop(index, None)
        for vector in self._used.pop(index, ()):
            vector.users -= 1
            if vector.users:
                continue
            if vector.on_host:  # the stream does not order the reuse of host memory
                self._device.fence()()
            else:
                self._vector_bytes -= vector.words.nbytes
            del self._vectors[id(vector.source)]

    def _row(self, index: int, rules: Rules) -> bytes:
        """Makes a sequence's arrays, and returns its row of the table, in the order of `Setting`."""
        bias = bans = counts = 0
        if rules.dense_bias is not None:
            bias = self._share(index, rules.dense_bias, None, rules.dense_bias)
        elif len(rules.biased):
            bias = self._share(index, rules.biased, rules.biased, rules.bias)
        if len(rules.banned):
            bans = self._share(index, rules.banned, rules.banned, -np.inf)
        if rules.penalties:
            self._counts[index] = self._on_device(self._packed_counts(rules))
            counts = self._counts[index].data_ptr()
        filters, vocab_size = rules.filters or Filters(0, 1, 0), self._vocab_size
        return _ROW.pack(
            rules.seed,
            -1 if rules.logprobs is None else min(rules.logprobs, vocab_size),
            min(rules.prompt_logprobs, vocab_size),
            filters.top_k,
            min(rules.ban_until, MAX_INT),
            rules.reports_processed,
            rules.reports_logits,
            bias,
            bans,
            counts,
            rules.inv_temperature,
            filters.top_p,
            filters.min_p,
            *(rules.penalties or Penalties(1, 0, 0)),
        )

    def _share(
        self,
        index: int,
        source: object,
        tokens: NDArray[np.int64] | None,
        values: NDArray[np.float32] | float,
    ) -> int:
        """Returns the address of a sparse vector, made now unless another sequence has this `source`."""
        if not (vector := self._vectors.get(id(source))):
            tokens = np.arange(self._vocab_size) if tokens is None else tokens
            words = _sparse_vector(tokens, values, self._vocab_size)
            if self._vector_bytes + words.nbytes <= _VECTOR_BYTES:
                self._vector_bytes += words.nbytes
                vector = _Vector(source, self._on_device(words), on_host=False)
            else:
                host = torch.from_numpy(words)
                vector = _Vector(source, host.pin_memory() if self.settings.is_cuda else host, on_host=True)
            self._vectors[id(source)] = vector
        vector.users += 1
        self._used.setdefault(index, []).append(vector)
        return vector.words.data_ptr()

    def _packed_counts(self, rules: Rules) -> Words:
        words = np.zeros(self._count_words, np.int32)
        carried = np.maximum(rules.counts - 1, 0) // CARRY
        words.view(np.uint8)[rules.seen] = 1 + rules.counts - carried * CARRY
        carries, start = np.repeat(rules.seen, carried), self._count_words - self.max_carries
        words[start - 1], words[start : start + len(carries)] = len(carries), carries
        return words

    def _on_device(self, words: Words) -> Tensor:
        """Returns a new array on the device, which has the contents of `words` after the next `_flush`."""
        array = self.settings.new_empty(len(words), dtype=torch.int32)
        self._pending.append((array, words))
        self._pending_bytes += words.nbytes
        if self._pending_bytes >= _UPLOAD_BYTES:
            self._flush()
        return array

    def _flush(self) -> None:
        """Fills all the pending arrays from one upload."""
        if not self._pending:
            return
        arrays, contents = zip(*self._pending, strict=True)
        self._pending, self._pending_bytes = [], 0
        joined = self._device.upload(np.concatenate(contents))
        for array, part in zip(arrays, joined.split([len(words) for words in contents]), strict=True):
            array.copy_(part)


def _allocated_bytes(count: int, size: int) -> int:
    """Returns the memory that torch takes for `count` arrays of `size` bytes, which it cuts from segments."""
    size = -(-size // 512) * 512
    segment = max(size, 2 << 20 if size <= 1 << 20 else 20 << 20)
    return -(-count // (segment // size)) * segment


def _sparse_vector(tokens: NDArray[np.int64], values: NDArray[np.float32] | float, vocab_size: int) -> Words:
    """Returns the words of a sparse vector that has `values` at `tokens`, and 0 elsewhere."""
    runs = tokens // RUN
    used = np.bincount(runs, minlength=-(-vocab_size // RUN)) > 0
    starts = len(used) + RUN * used.cumsum() * used  # the first values are the zeros that unused runs share
    words = np.zeros(int(starts.max()) + RUN, np.int32)
    words[: len(used)] = starts
    words.view(np.float32)[starts[runs] + tokens % RUN] = values
    return words
