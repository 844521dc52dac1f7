"""Makes Triton's interpreter compute as a GPU does, in the ways that these kernels rely on.

Unpatched, the interpreter uses numpy's matrix product, whose order of summation depends on the shapes. It
also computes with the bits of bfloat16 as if they were integers, and truncates to bfloat16 where a GPU
rounds.
"""

import threading
from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime import interpreter

_NARROW = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn}  # numpy holds their bits as integers
_TERMS_AT_ONCE = 1 << 17  # a matrix product's terms in one pass: few enough to stay in the CPU's cache

_Builder, _Function = interpreter.InterpreterBuilder, interpreter.InterpretedFunction
_dot, _cast, _binary, _run = _Builder.create_dot, _Builder.cast_impl, _Builder.binary_op, _Function.run
_running = threading.Lock()


def install() -> None:
    _Builder.create_dot, _Builder.cast_impl, _Builder.binary_op = _ordered_dot, _rounding_cast, _arithmetic
    _Builder.get_bf16 = lambda builder, value: _rounding_cast(builder, builder.get_fp32(value), tl.bfloat16)
    _Function.run = _run_alone


def _floats(handle: Any) -> NDArray[np.float32]:
    if narrow := _NARROW.get(handle.dtype.scalar.name):
        return torch.from_numpy(handle.data.copy()).view(narrow).float().numpy()
    return np.asarray(handle.data, np.float32)


def _ordered_dot(builder: Any, a: Any, b: Any, total: Any, *precision: Any) -> Any:
    """Returns total + a @ b, adding each element's terms one at a time, from the first to the last."""
    if total.data.ndim != 2 or total.data.dtype != np.float32:  # a kernel of another library
        return _dot(builder, a, b, total, *precision)
    left, right = np.ascontiguousarray(_floats(a).T), np.ascontiguousarray(_floats(b))
    sums, step = total.data, max(1, _TERMS_AT_ONCE // total.data.size)
    for first in range(0, len(left), step):
        terms = left[first : first + step, :, None] * right[first : first + step, None, :]
        terms[0] += sums
        sums = terms.sum(0)  # numpy sums pairwise only along the last axis
    return interpreter.TensorHandle(sums, total.dtype.scalar)


def _rounding_cast(builder: Any, source: Any, target: Any) -> Any:
    if target.scalar == tl.bfloat16:
        rounded = torch.from_numpy(_floats(source).copy()).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
    if source.dtype.scalar == tl.bfloat16:
        source = interpreter.TensorHandle(_floats(source), tl.float32)
    return _cast(builder, source, target)


def _arithmetic(builder: Any, left: Any, right: Any, operation: Any) -> Any:
    if left.dtype.scalar.name != "bf16":
        return _binary(builder, left, right, operation)
    result = _binary(
        builder, *(_rounding_cast(builder, each, tl.float32) for each in (left, right)), operation
    )
    return result if result.data.dtype == bool else _rounding_cast(builder, result, tl.bfloat16)


def _run_alone(function: Any, *arguments: Any, **options: Any) -> None:
    """Runs one kernel at a time, since the interpreter keeps the running program in globals."""
    with _running, np.errstate(all="ignore"):  # a GPU does not warn of overflow or NaN in padding
        _run(function, *arguments, **options)
