"""Builds the C code as optional, plain shared libraries. Kernels are built once for each instruction set."""

import os
import platform
import shlex
import subprocess
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

RUNTIME = Path("linear_attn/runtime/csrc")
RECURRENT = Path("linear_attn/csrc")
KERNELS = Path("disagg/kernels/native/csrc")
# -ffp-contract=off: with contraction, the compiler could round the same sum differently in two places.
FLAGS = ["-std=gnu11", "-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-Wall"]
LIBRARY_FLAGS = ["-shared", "-fPIC", "-fvisibility=hidden", "-pthread", f"-I{RUNTIME}"]
AVX512 = ["-mavx512f", "-mavx512bw", "-mfma"]
X86_SETS = {
    "avx2": ["-mavx2", "-mfma"],
    "avx512": AVX512,
    "avx512_vnni": [*AVX512, "-mavx512vnni"],
    "avx512_bf16": [*AVX512, "-mavx512bf16", "-mavx512vnni"],
}
INSTRUCTION_SETS = {"portable": [], **(X86_SETS if platform.machine() == "x86_64" else {})}


def compile_library(sources: list[str], flags: list[str], output: Path) -> None:
    output.parent.mkdir(parents=True, exist_ok=True)
    compiler = shlex.split(os.environ.get("CC", "cc"))
    try:
        subprocess.run([*compiler, *FLAGS, *LIBRARY_FLAGS, *flags, *sources, "-lm", "-o", output], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise CompileError(f"{output.name} was not built: {error}") from error


def libraries() -> list[Extension]:
    found = [
        Extension("linear_attn.runtime.libpool", [str(RUNTIME / "pool.c")], optional=True),
        Extension("transfer.libcopy", ["transfer/copy.c"], optional=True),
    ]
    for package, folder in (("linear_attn", RECURRENT), ("disagg.kernels.native", KERNELS)):
        sources = sorted(str(path) for path in folder.glob("*.c"))
        for isa, flags in INSTRUCTION_SETS.items():
            found.append(Extension(f"{package}.lib{isa}", sources, extra_compile_args=flags, optional=True))
    return found


class BuildLibraries(build_ext):
    """Builds each extension as a plain shared library.

    ctypes loads the libraries, so they need neither Python's headers nor its file suffix.
    """

    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or True

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        compile_library(ext.sources, ext.extra_compile_args, Path(self.get_ext_fullpath(ext.name)))


if __name__ == "__main__":
    setup(ext_modules=libraries(), cmdclass={"build_ext": BuildLibraries})
