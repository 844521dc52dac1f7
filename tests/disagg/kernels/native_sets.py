"""The native kernels on every instruction set, with AVX-512 BF16 emulated where the processor lacks it."""

import contextlib
import functools
import runpy
import tempfile
from pathlib import Path
from unittest import mock

from disagg.kernels.native import NativeKernels, instruction_sets, kernel_set

ROOT = Path(__file__).parents[3]
EMULATION = [
    "-D__AVX512F__",
    "-D__AVX512BF16__",
    "-D__AVX512VNNI__",
    "-O1",
    "-Wno-psabi",
    f"-I{Path(__file__).parent}/emulated",
]
SETS = instruction_sets() + ["emulated_bf16"] * ("avx512_bf16" not in instruction_sets())


@functools.cache
def load(isa):
    if isa != "emulated_bf16":
        return NativeKernels(isa)
    with contextlib.chdir(ROOT), tempfile.TemporaryDirectory() as folder:
        build = runpy.run_path("setup.py")
        build["compile_library"](
            list(build["KERNELS"].glob("*.c")), EMULATION, Path(folder, "libportable.so")
        )
        with mock.patch.object(kernel_set, "_FOLDER", Path(folder)):
            kernels = NativeKernels("portable")
    kernels.isa = isa
    return kernels
