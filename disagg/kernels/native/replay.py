"""Replay of a forward pass's kernel calls with no Python between them, as a CUDA graph does on a GPU.

Python is a fifth of a small model's decode step, during which every other core waits.
"""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

from disagg.kernels.interface import Batch
from disagg.kernels.native.checks import CheckedBatch, check_indices
from disagg.kernels.native.kernel_set import NativeKernels

_MAX_RECORDINGS = 256
# Python is under 2% of a step with more rows than this, and a recording's buffers are never freed.
_MAX_ROWS = 512
# Recording a pass costs more than running it, and the forms of most batches with prompts do not come again.
# So such a batch is recorded only if its form is among this many latest ones.
_RECENT_PROMPTS = 16
# The torch functions that a replayable forward pass may call, since none of them computes anything.
_ALLOWED_CALLS = "__get__ __getitem__ __len__ data_ptr is_contiguous numel numpy split_with_sizes stride view"


Forward = Callable[[Batch, Tensor | None], Tensor]  # `Model.forward`


class _Recording(NamedTuple):
    batch: CheckedBatch
    rows: Tensor | None
    replay: Callable[[], None]
    result: Tensor


class _Watch(TorchFunctionMode):
    """A torch mode that notes whether torch itself computed anything, which a replay would leave out."""

    torch_computed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        gathers = func.__name__ == "__getitem__" and isinstance(args[1], Tensor)
        self.torch_computed |= gathers or func.__name__ not in _ALLOWED_CALLS.split()
        return func(*args, **kwargs or {})


class Replays:
    """The recorded forward passes of one model on one cache pool, with one recording for each batch form.

    A forward pass in which torch computes anything is never replayed.
    """

    def __init__(self, kernels: NativeKernels, forward: Forward, vocab_size: int) -> None:
        self._kernels, self._forward, self._vocab_size = kernels, forward, vocab_size
        self._recordings: dict[tuple[object, ...], _Recording] = {}
        self._recent_prompts: deque[tuple[object, ...]] = deque(maxlen=_RECENT_PROMPTS)
        # Whether each kind of pass can be replayed. A kind is four facts that decide which calls a pass
        # makes: the batch has drafts, it has adapters, any row is wanted, and every row is wanted.
        self._replayable: dict[tuple[bool, bool, bool, bool], bool] = {}
        # Buffers for the kernels' outputs. All recordings share them, so that they stay in the CPU's cache.
        self._blocks: list[NDArray[np.float32]] = []

    def forward(self, batch: Batch, rows: Tensor | None = None) -> Tensor:
        """Returns the forward pass's result for `rows`, from a replay if the same form was recorded."""
        step, wanted = self._kernels.checked(batch), None if rows is None else len(rows)
        kind = batch.trial is not None, batch.adapters is not None, wanted != 0, wanted is None
        form = step.form(), wanted
        if not self._replayable.get(kind, True) or not self._is_worth_recording(step, form):
            return self._forward(batch, rows)
        if kind not in self._replayable:  # `_Watch` is slow, so it runs once for each key
            with _Watch() as watch:
                result = self._record(step, rows).result
            self._replayable[kind] = not watch.torch_computed
            return result.clone()
        if recording := self._recordings.pop(form, None):
            check_indices("tokens", batch.tokens, self._vocab_size)
            recording.batch.become(step)
            if rows is not None and recording.rows is not None:
                check_indices("rows", rows, step.rows)
                recording.rows.copy_(rows)
            recording.replay()
        elif len(self._recordings) == _MAX_RECORDINGS:
            del self._recordings[next(iter(self._recordings))]
        self._recordings[form] = recording = recording or self._record(step, rows)
        return recording.result.clone()

    def _is_worth_recording(self, step: CheckedBatch, form: tuple[object, ...]) -> bool:
        """Returns whether to record or replay this batch. It remembers a new form that has prompts."""
        if step.rows > _MAX_ROWS:
            return False
        if not step.batch.chunked or form in self._recordings or form in self._recent_prompts:
            return True
        self._recent_prompts.append(form)
        return False

    def _record(self, step: CheckedBatch, rows: Tensor | None) -> _Recording:
        """Runs the forward pass and records its kernel calls, with their outputs in the shared buffers."""
        free, allocate = defaultdict(list), self._kernels.runtime.empty
        for block in self._blocks:
            free[len(block)].append(block)

        def empty(count: int, width: int) -> Tensor:
            """Returns an output tensor in a shared buffer, which is reused once its last view has gone."""
            if not free[size := 1 << (count * width).bit_length()]:
                self._blocks.append(allocate(1, size).numpy()[0])
                free[size].append(self._blocks[-1])
            array = (block := free[size].pop())[: count * width].reshape(count, width)
            weakref.finalize(array, free[size].append, block)
            return torch.from_numpy(array)

        results: list[Tensor] = []
        replay = self._kernels.runtime.record(lambda: results.append(self._forward(step.batch, rows)), empty)
        return _Recording(step, rows, replay, results[0])
