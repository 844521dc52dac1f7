"""The native kernels on every instruction set, with AVX-512 BF16 emulated where only AVX-512F exists."""

import contextlib
import functools
import runpy
import tempfile
from pathlib import Path
from unittest import mock

from disagg.kernels.native import NativeKernels, instruction_sets, kernel_set

ROOT = Path(__file__).parents[3]
SETS = instruction_sets() + ["emulated_bf16"] * (instruction_sets()[:1] == ["avx512"])


@functools.cache
def load(isa):
    if isa != "emulated_bf16":
        return NativeKernels(isa)
    with contextlib.chdir(ROOT), tempfile.TemporaryDirectory() as folder:
        build = runpy.run_path("setup.py")
        flags = [*build["AVX512"], "-O1", "-include", Path(__file__).with_name("emulate_bf16.h")]
        build["compile_library"](list(build["KERNELS"].glob("*.c")), flags, Path(folder, "libavx512.so"))
        with mock.patch.object(kernel_set, "_FOLDER", Path(folder)):
            kernels = NativeKernels("avx512")
    kernels.isa = isa
    return kernels
