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


def exact(*shape):
    """Random numbers that bf16 holds, in rows with gaps between them."""
    return torch.randn(*shape[:-1], shape[-1] + 3).bfloat16().float()[..., 3:]


def close(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def rounding(kernels):
    """The tolerance for a product of intermediate results, which the BF16 instructions round."""
    return 2e-2 if "bf16" in kernels.isa else 1e-4
