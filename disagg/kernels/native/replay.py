"""Replay of a forward pass's kernel calls with no Python between them, as a CUDA graph does on a GPU.

Python is a fifth of a small model's decode step, during which every other core waits. `runner/replays.py`
decides which passes are recorded.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

from disagg.kernels.interface import Batch
from disagg.kernels.native.checks import CheckedBatch, check_indices
from disagg.kernels.native.kernel_set import NativeKernels

# The torch functions that a replayable forward pass may call, since none of them computes anything.
_ALLOWED_CALLS = "__get__ __getitem__ __len__ data_ptr is_contiguous numel numpy split_with_sizes stride view"


Forward = Callable[[Batch, Tensor | None], Tensor]  # `Model.forward`


class Watch(TorchFunctionMode):
    """A torch mode that notes whether torch itself computed anything, which a replay would leave out."""

    torch_computed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        gathers = func.__name__ == "__getitem__" and isinstance(args[1], Tensor)
        self.torch_computed |= gathers or func.__name__ not in _ALLOWED_CALLS.split()
        return func(*args, **kwargs or {})


class Recording:
    """The recorded kernel calls of one forward pass.

    The calls read the very tensors that the pass was given, so overwrite those to replay it on new values.
    Its `result` is valid only until the next pass that the same `Recorder` records or replays.
    """

    def __init__(
        self, calls: Callable[[], None], step: CheckedBatch, rows: Tensor | None, result: Tensor, vocab: int
    ) -> None:
        self.result, self._calls, self._step, self._vocab_size = result, calls, step, vocab
        self._tokens = step.batch.tokens.numpy()
        self._rows = None if rows is None else rows.numpy()

    def replay(self) -> Tensor:
        """Checks the values that the batch's tensors and the rows hold now, and runs the pass on them."""
        self._step.recheck()
        check_indices("tokens", self._tokens, self._vocab_size)
        if self._rows is not None:
            check_indices("rows", self._rows, self._step.rows)
        self._calls()
        return self.result


class Recorder:
    """Records the forward passes of one model on one cache pool."""

    def __init__(self, kernels: NativeKernels, forward: Forward, vocab_size: int) -> None:
        self._kernels, self._forward, self._vocab_size = kernels, forward, vocab_size
        # Buffers for the kernels' outputs. All recordings share them, so that they stay in the CPU's cache.
        self._blocks: list[NDArray[np.float32]] = []

    def record(self, batch: Batch, rows: Tensor | None = None) -> Recording:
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

        step = self._kernels.checked(batch)
        results: list[Tensor] = []
        calls = self._kernels.runtime.record(lambda: results.append(self._forward(batch, rows)), empty)
        return Recording(calls, step, rows, results[0], self._vocab_size)
