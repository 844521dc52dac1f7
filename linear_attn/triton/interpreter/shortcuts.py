"""Saves the time that Triton's interpreter spends on its own bookkeeping, which is most of a launch.

None of these patches changes a result. `replay.py` has the largest of them. A kernel's error is raised as it
is, not inside an `InterpreterError`, and the builder no longer checks the item size of its own arrays.
"""

import dataclasses
import functools
import inspect
import itertools
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from linear_attn.triton.interpreter.replay import replaying

_Builder, _Function = interpreter.InterpreterBuilder, interpreter.InterpretedFunction
_numpy_dtype, _init_tensor = interpreter._get_np_dtype, tl.tensor.__init__
_init_block_type, _patch_language = tl.block_type.__init__, interpreter._patch_lang
_launch, _signature = interpreter.GridExecutor.__call__, functools.cache(inspect.signature)
_patched: set[str] = set()  # the modules whose view of the language is patched
_NOTHING_TO_RESTORE = SimpleNamespace(restore=lambda: None)
_numpy_dtypes: dict[str, Any] = {}  # by the name of Triton's type
_tensor_fields: dict[tuple[int, ...], dict[str, Any]] = {}  # by shape
_block_types: dict[tuple[Any, ...], dict[str, Any]] = {}  # a block type's fields, by dtype and shape


def install() -> None:
    _Function.__call__ = _call_quickly
    interpreter._get_np_dtype, tl.tensor.__init__ = _cached_numpy_dtype, _init_tensor_quickly
    tl.block_type.__init__ = _init_block_type_quickly
    _Builder.create_splat, _Builder.create_broadcast = _splat, _broadcast
    _Builder.create_expand_dims, _Builder.create_addptr = _expand_dims, _add_to_pointers
    interpreter.GridExecutor.__call__ = _launch_quickly
    tl.str_to_ty = functools.cache(tl.str_to_ty)
    interpreter.TensorHandle.__init__ = _init_handle_quickly
    interpreter._patch_lang = _patch_language_once
    interpreter._patch_attr = lambda owner, name, builtin, *_: setattr(owner, name, replaying(builtin))
    builder = interpreter.interpreter_builder
    if not builder.options.debug:  # it would compute each int32 operation's overflow, and ignore the result
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _is_on_host(argument: Any) -> bool:
    """Returns whether a kernel's argument is known to need no copy to the host."""
    if isinstance(argument, tuple):
        return all(map(_is_on_host, argument))
    return argument.is_cpu if isinstance(argument, torch.Tensor) else not hasattr(argument, "base")


def _launch_quickly(launch: Any, /, *arguments: Any, **options: Any) -> None:
    """Runs a kernel's programs. The interpreter would inspect the kernel and wrap its tensors every time."""
    if launch.pre_run_hooks or callable(launch.grid) or not _is_on_host((*arguments, *options.values())):
        _launch(launch, *arguments, **options)
        return
    named = {name: options[name] for name in options.keys() & launch.arg_names}
    bound = _signature(launch.fn).bind(*arguments, **named)
    bound.apply_defaults()
    values = [
        each if name in launch.constexprs else interpreter._implicit_cvt(each)
        for name, each in bound.arguments.items()
    ]
    _patch_language_once(launch.fn)
    builder, sizes = interpreter.interpreter_builder, (*launch.grid, *[1] * (3 - len(launch.grid)))
    builder.set_grid_dim(*sizes)
    for program in itertools.product(*map(range, sizes)):
        builder.set_grid_idx(*program)
        launch.fn(*values)


def _patch_language_once(function: Any) -> Any:
    """Patches `triton.language` for good. The interpreter would patch and restore it for every launch."""
    if function.__module__ not in _patched:
        _patch_language(function)
        _patched.add(function.__module__)
    return _NOTHING_TO_RESTORE


def _call_quickly(function: Any, *arguments: Any, **options: Any) -> Any:
    """Calls a jitted function from within a kernel."""
    _patch_language_once(function.fn)
    return function.rewrite()(*arguments, **options)


def _splat(builder: Any, block: Any, scalar: Any) -> Any:
    values = np.empty(block.shape.values, _cached_numpy_dtype(scalar.dtype))
    values[...] = scalar.data
    return interpreter.TensorHandle(values, scalar.dtype.scalar)


def _broadcast(builder: Any, source: Any, shape: Any) -> Any:
    """Returns the view that `np.broadcast_to` would, without its checks: Triton has made them."""
    data = source.data
    if not data.flags.c_contiguous or data.ndim != len(shape):
        return interpreter.TensorHandle(np.broadcast_to(data, shape), source.dtype.scalar)
    strides = [stride if size > 1 else 0 for size, stride in zip(data.shape, data.strides, strict=True)]
    return interpreter.TensorHandle(np.ndarray(shape, data.dtype, data, 0, strides), source.dtype.scalar)


def _expand_dims(builder: Any, source: Any, axis: int) -> Any:
    shape = source.data.shape
    return interpreter.TensorHandle(source.data.reshape(*shape[:axis], 1, *shape[axis:]), source.dtype.scalar)


def _add_to_pointers(builder: Any, pointers: Any, offsets: Any) -> Any:
    """Returns the new addresses in one contiguous array, which a load or a store need not copy again."""
    addresses = offsets.data.astype(np.uint64, order="C")
    addresses *= max(1, pointers.get_element_ty().primitive_bitwidth // 8)
    return interpreter.TensorHandle(np.add(addresses, pointers.data, order="C"), pointers.dtype)


def _init_handle_quickly(handle: Any, data: Any, dtype: Any, attr: Any = None) -> None:
    handle.data, handle.dtype, handle.attr = data, dtype, attr or {}


def _cached_numpy_dtype(kind: Any) -> Any:
    """Returns numpy's dtype for Triton's. The interpreter would build its table of them on every call."""
    if kind.name not in _numpy_dtypes:
        _numpy_dtypes[kind.name] = _numpy_dtype(kind)
    return _numpy_dtypes[kind.name]


def _init_tensor_quickly(tensor: Any, handle: Any, type: Any) -> None:
    """Initializes a tensor, sharing the objects that describe its shape with earlier tensors."""
    shape = tuple(type.shape) if type.is_block() else ()
    if shape not in _tensor_fields:
        _init_tensor(tensor, handle, type)
        _tensor_fields[shape] = vars(tensor) | {"handle": None}
    vars(tensor).update(_tensor_fields[shape], handle=handle, type=type, dtype=type.scalar)


def _init_block_type_quickly(block: Any, element_ty: Any, shape: Any) -> None:
    """Initializes a block's type, checking each shape only once."""
    key = element_ty.name, *(size.value if isinstance(size, tl.constexpr) else size for size in shape)
    if key not in _block_types:
        _init_block_type(block, element_ty, shape)
        _block_types[key] = dict(vars(block))
    vars(block).update(_block_types[key], element_ty=element_ty)
