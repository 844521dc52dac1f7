"""Builds the C code as plain shared libraries. Kernels are built once for each instruction set.

A library that cannot be built is left out with a warning, unless DISAGG_REQUIRE_NATIVE is 1.
"""

import hashlib
import os
import platform
import runpy
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

RUNTIME = Path("linear_attn/runtime/csrc")
RECURRENT = Path("linear_attn/csrc")
KERNELS = Path("disagg/kernels/native/csrc")
COPY = Path("transfer/copy.c")
OBJECTS = Path("build/objects")
SOURCES = runpy.run_path("linear_attn/runtime/sources.py")
# -ffp-contract=off: with contraction, the compiler could round the same sum differently in two places.
FLAGS = ["-std=gnu11", "-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-Wall"]
LIBRARY_FLAGS = ["-fPIC", "-fvisibility=hidden", "-pthread", f"-I{RUNTIME}"]
AVX512 = ["-mavx512f", "-mavx512bw", "-mfma"]
AMX = ["-mamx-tile", "-mamx-bf16", "-mamx-int8", "-D__AMX_BF16__"]  # older Clangs spell that macro otherwise
X86_SETS = {
    "avx2": ["-mavx2", "-mfma"],
    "avx512": AVX512,
    "avx512_vnni": [*AVX512, "-mavx512vnni"],
    "avx512_bf16": [*AVX512, "-mavx512bf16", "-mavx512vnni"],
    "amx_bf16": [*AVX512, "-mavx512bf16", "-mavx512vnni", *AMX],
}
INSTRUCTION_SETS = {"portable": [], **(X86_SETS if platform.machine() == "x86_64" else {})}


def run_compiler(*arguments: str | Path, text: str = "") -> str:
    """Runs the C compiler with `text` as its input, and returns what it prints."""
    command = [*shlex.split(os.environ.get("CC", "cc")), *arguments]
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def compile_objects(sources: list[Path], flags: list[str], folder: Path) -> list[Path]:
    """Returns an object file in `folder` for each source, and compiles only those that are not there yet.

    An object is named by a digest of all that it depends on, so none is ever out of date.
    """
    folder.mkdir(parents=True, exist_ok=True)
    command = os.environ.get("CC"), run_compiler("--version"), run_compiler("-dumpmachine"), flags

    def object_of(source: Path) -> Path:
        inputs = command, SOURCES["digest"]([source, *SOURCES["headers"](source.parent)])
        return folder / f"{source.stem}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}.o"

    objects = list(map(object_of, sources))
    for source, compiled in zip(sources, objects, strict=True):
        if not compiled.exists():
            with tempfile.TemporaryDirectory(dir=folder) as unfinished:
                run_compiler(*flags, "-c", source, "-o", Path(unfinished, "object.o"))
                if object_of(source) != compiled:
                    raise CompileError(f"{source} or a header changed during the build")
                Path(unfinished, "object.o").replace(compiled)
    return objects


def compile_library(sources: list[Path], flags: list[str], output: Path, objects: Path | None = None) -> None:
    """Builds a library that holds the digest of its sources. The folder `objects` keeps what is compiled."""
    output.parent.mkdir(parents=True, exist_ok=True)
    output.unlink(missing_ok=True)  # or a failed build would install what an earlier one left
    digest = SOURCES["digest"](sources) if sources == [COPY] else SOURCES["library_digest"](sources[0].parent)
    stamp = f'__attribute__((visibility("default"))) const char source_digest[] = "{digest}";'
    try:
        compiled = compile_objects(sources, [*FLAGS, *LIBRARY_FLAGS, *flags], objects or output.parent)
        run_compiler("-shared", *LIBRARY_FLAGS, *compiled, "-xc", "-", "-lm", "-o", output, text=stamp)
    except (OSError, subprocess.CalledProcessError) as error:
        raise CompileError(f"{output.name} was not built: {error}") from error


def libraries() -> list[Extension]:
    optional = os.environ.get("DISAGG_REQUIRE_NATIVE") != "1"

    def library(name: str, sources: list[Path], flags: list[str]) -> Extension:
        return Extension(name, list(map(str, sources)), extra_compile_args=flags, optional=optional)

    found = [
        library("linear_attn.runtime.libpool", SOURCES["c_files"](RUNTIME), []),
        library("transfer.libcopy", [COPY], []),
    ]
    for package, folder in (("linear_attn", RECURRENT), ("disagg.kernels.native", KERNELS)):
        for isa, flags in INSTRUCTION_SETS.items():
            found.append(library(f"{package}.lib{isa}", SOURCES["c_files"](folder), flags))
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
        output = Path(self.get_ext_fullpath(ext.name))
        compile_library(list(map(Path, ext.sources)), ext.extra_compile_args, output, OBJECTS)


class WheelForEveryPython(bdist_wheel):
    """Tags the wheel with its platform alone, since no library in it is linked to Python."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]

    def run(self) -> None:
        """Builds the wheel from empty folders.

        setuptools would keep files that a clone has since lost. One such C file changes the sources' digest,
        and the new libraries would then be refused.
        """
        for folder in (self.get_finalized_command("build").build_platlib, self.bdist_dir):
            shutil.rmtree(folder, ignore_errors=True)
        super().run()


if __name__ == "__main__":
    setup(ext_modules=libraries(), cmdclass={"build_ext": BuildLibraries, "bdist_wheel": WheelForEveryPython})
