"""The native kernels on every instruction set, with AVX-512 BF16 emulated where the processor lacks it."""

import contextlib
import functools
import os
import runpy
import tempfile
from pathlib import Path
from unittest import mock

import torch

from disagg.kernels.native import NativeKernels, instruction_sets, kernel_set
from disagg.kernels.torch_set import TorchKernels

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
# More threads than cores, so that helpers do get descheduled.
CORES = [*sorted(os.sched_getaffinity(0))[:2], 1000]
REFERENCE = TorchKernels(torch.float32, torch.device("cpu"))


def build_emulated(output, *flags):
    """Compiles the kernels with emulated intrinsics, so that any processor runs them."""
    with contextlib.chdir(ROOT):
        build = runpy.run_path("setup.py")
        build["compile_library"](list(build["KERNELS"].glob("*.c")), [*EMULATION, *flags], output)


def load_emulated(folder, isa):
    """Returns kernels named `isa`, on the library that `folder` holds as libportable.so."""
    with mock.patch.object(kernel_set, "_FOLDER", folder):
        kernels = NativeKernels("portable")
    kernels.isa = isa
    return kernels


@functools.cache
def load(isa):
    if isa != "emulated_bf16":
        return NativeKernels(isa)
    with tempfile.TemporaryDirectory() as folder:
        build_emulated(Path(folder, "libportable.so"))
        return load_emulated(Path(folder), isa)


def exact(*shape):
    """Random numbers that bf16 holds, in rows with gaps between them."""
    return torch.randn(*shape[:-1], shape[-1] + 3).bfloat16().float()[..., 3:]


def close(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def rounding(kernels):
    """The tolerance for a product of intermediate results, which the BF16 instructions round."""
    return 2e-2 if "bf16" in kernels.isa else 1e-4
