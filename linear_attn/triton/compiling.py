"""Compiles many kernels side by side. Triton alone would compile each at its first launch, one at a time."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import triton
from torch.overrides import TorchFunctionMode

_ALLOCATORS = torch.empty, torch.empty_like, torch.Tensor.new_empty
_only_compiling = ContextVar("only_compiling", default=False)


def is_only_compiling() -> bool:
    """Returns whether this thread is inside `compiling_only`."""
    return _only_compiling.get()


@contextmanager
def compiling_only() -> Iterator[None]:
    """Makes this thread's launches compile their kernels on all cores, and run nothing.

    The block ends when all are compiled. torch's own operations still run, and may take a kernel's unwritten
    output as indices, so new tensors hold zeros.
    """
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        token = _only_compiling.set(True)
        try:
            with triton.AsyncCompileMode(pool), _Zeroing():
                yield
        finally:
            _only_compiling.reset(token)


class _Zeroing(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        return result.zero_() if func in _ALLOCATORS else result
