"""The runtime of C kernels, here and in other packages: it loads them, and passes tensors as pointers.

csrc/ has the thread pool (pool.c and pool.h) and the vector helpers (simd.h).
"""

import ctypes
import functools
import itertools
import os
import struct
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from linear_attn.runtime import sources

__all__ = [
    "ISA_VARIABLE",
    "NOT_BUILT",
    "NativeUnavailable",
    "Rows",
    "Runtime",
    "address",
    "instruction_sets",
    "rows",
]

Rows = tuple[int, int]  # the address and row stride of a checked matrix: `struct rows` in C
Allocate = Callable[[int, int], Tensor]  # returns an fp32 matrix with the given rows and columns

_POOL = Path(__file__).with_name("libpool.so")
_FOLDER = Path(__file__).parents[1]  # the folder of linear_attn's own kernel libraries
_SETS = ("portable", "avx2", "avx512", "avx512_vnni", "avx512_bf16", "amx_bf16")
ISA_VARIABLE = "DISAGG_ISA"
_LINE_FLOATS = 16
_REBUILD = "Rebuild it with pip install -e . in a clone, or else install the package again"
NOT_BUILT = "the native kernels were not built: install the wheel, or install a C compiler and reinstall"


class NativeUnavailable(RuntimeError):
    """The C kernels were not built, or not for this instruction set, or from other sources."""


def _empty(count: int, width: int) -> Tensor:
    """Returns an uninitialized fp32 matrix [count, width] that starts on a cache line.

    `torch.empty` asks glibc for aligned memory, and glibc then cannot reuse a freed hole of the same size.
    """
    unaligned = np.empty(count * width + _LINE_FLOATS, np.float32)
    first = -(unaligned.ctypes.data // 4) % _LINE_FLOATS
    return torch.from_numpy(unaligned[first : first + count * width].reshape(count, width))


@functools.cache
def _load(path: Path) -> ctypes.CDLL:
    """Loads a library, and refuses one that was not built from the sources in the folder csrc beside it."""
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise NativeUnavailable(f"{error}. {_REBUILD}") from None
    if (folder := path.with_name("csrc")).is_dir() and not (
        hasattr(library, "source_digest")
        and ctypes.string_at(library.source_digest).decode() == sources.library_digest(folder)
    ):
        raise NativeUnavailable(f"{path} is out of date: it was built from other sources. {_REBUILD}")
    return library


@functools.cache
def _pool_library() -> ctypes.CDLL:
    library = _load(_POOL)
    library.pool_create.restype = ctypes.c_void_p
    return library


def instruction_sets(folder: Path = _FOLDER) -> list[str]:
    """Returns the instruction sets that can be used, fastest first.

    The processor must support a set, and its library must be built both for linear_attn and in `folder`.
    """
    if not _POOL.exists():
        return []
    runnable = [*reversed(_SETS[: _pool_library().instruction_sets()])]
    if "avx512_bf16" in runnable and _pool_library().bf16_is_slow():
        runnable.remove("avx512_bf16")
        runnable.insert(runnable.index("avx2"), "avx512_bf16")
    return [isa for isa in runnable if all((each / f"lib{isa}.so").exists() for each in (_FOLDER, folder))]


class Runtime:
    """An instruction set and a thread pool on which to run C kernels, for one calling thread at a time.

    The pool starts with no helper threads. `folder` holds further kernel libraries that share the pool.
    """

    def __init__(self, isa: str | None = None, folder: Path = _FOLDER) -> None:
        available = instruction_sets(folder)
        if not available:
            raise NativeUnavailable(NOT_BUILT)
        self.isa = isa or os.environ.get(ISA_VARIABLE) or available[0]
        if self.isa not in available:
            raise NativeUnavailable(f"instruction set {self.isa!r} is not one of {', '.join(available)}")
        self._pool = ctypes.c_void_p(_pool_library().pool_create())
        if not self._pool:
            raise MemoryError
        # The pool is not destroyed at exit, because a daemon thread may still be inside a kernel.
        weakref.finalize(self, _pool_library().pool_destroy, self._pool).atexit = False
        self._cores: tuple[int, ...] = ()
        self._recorded: list[tuple[int, bytes]] | None = None
        self.empty: Allocate = _empty  # allocates the kernels' outputs

    def use_cores(self, cores: Sequence[int]) -> None:
        """Runs kernels on one thread a core: the caller, whose affinity is left alone, and pinned helpers."""
        wanted = tuple(dict.fromkeys(cores))
        if not wanted or min(wanted) < 0:
            raise ValueError(f"{list(cores)} is not a list of cores")
        if wanted != self._cores:
            _pool_library().pool_use_cores(self._pool, (ctypes.c_int * len(wanted))(*wanted), len(wanted))
            self._cores = wanted

    def library(self, folder: Path = _FOLDER) -> ctypes.CDLL:
        return _load(folder / f"lib{self.isa}.so")

    def bind(self, library: ctypes.CDLL, name: str, layout: str) -> Callable[..., None]:
        """Returns the kernel `name` as a function of its struct's fields, whose `struct` format is `layout`.

        The fields are packed because ctypes converts one argument several times faster than a dozen.
        """
        symbol = f"sizeof_{name}"  # see EXPORT_SIZE in pool.h
        size = ctypes.c_size_t.in_dll(library, symbol).value if hasattr(library, symbol) else "unknown"
        if size != struct.calcsize(layout):
            raise NativeUnavailable(
                f"{library._name} is out of date: the size of struct {name} is {size}, and Python packs "
                f"{struct.calcsize(layout)} bytes. {_REBUILD}"
            )
        function, pack = library[name], struct.Struct(layout).pack
        pointer = ctypes.cast(function, ctypes.c_void_p).value or 0

        def call(*fields: float) -> None:
            function(self._pool, packed := pack(*fields))
            if self._recorded is not None:
                self._recorded.append((pointer, packed))

        return call

    def record(self, work: Callable[[], None], empty: Allocate) -> Callable[[], None]:
        """Runs `work`, and returns a function that replays its kernel calls with the same arguments.

        While `work` runs, the kernels' outputs are allocated by `empty`.
        """
        recorded: list[tuple[int, bytes]] = []
        self._recorded, self.empty = recorded, empty
        try:
            work()
        finally:
            self._recorded, self.empty = None, _empty
        sizes = [-(-len(each) // 8) * 8 for _, each in recorded]  # so that each struct is aligned
        fields = np.frombuffer(b"".join(map(bytes.ljust, (each for _, each in recorded), sizes)), np.uint8)
        starts = itertools.accumulate(sizes, initial=fields.ctypes.data)
        calls = np.array([(kernel, next(starts)) for kernel, _ in recorded], np.uintp)
        arguments = self._pool, ctypes.c_void_p(calls.ctypes.data), ctypes.c_long(len(calls))
        return functools.partial(_replay, arguments, (calls, fields))


def _replay(arguments: tuple[object, ...], memory: object) -> None:
    """Runs recorded kernel calls, by pool.c's `pool_replay`.

    `memory` is passed only to keep alive the `struct call`s and the fields that they point to.
    """
    _pool_library().pool_replay(*arguments)


def _refuse(name: str, x: Tensor, wanted: str) -> ValueError:
    found = f"{x.dtype} {list(x.shape)} with strides {list(x.stride())} on {x.device}"
    return ValueError(f"{name} must be {wanted} on the CPU, not {found}")


def rows(name: str, x: Tensor, count: int, width: int) -> Rows:
    """Checks that x is an fp32 CPU matrix [count, width], and returns its address and row stride."""
    if x.shape == (count, width) and x.dtype is torch.float32 and x.is_cpu:
        stride, step = x.stride()
        if step == 1 or width == 1:
            return x.data_ptr(), stride
    raise _refuse(name, x, f"torch.float32 [{count}, {width}] with adjacent columns")


def address(name: str, x: Tensor | None, *shape: int, dtype: torch.dtype = torch.float32) -> int:
    """Checks that x is a contiguous CPU tensor of `shape` and `dtype`. Returns its address, or 0 for None."""
    if x is None:
        return 0
    if x.shape == shape and x.dtype is dtype and x.is_cpu and x.is_contiguous():
        return x.data_ptr()
    raise _refuse(name, x, f"contiguous {dtype} {list(shape)}")
