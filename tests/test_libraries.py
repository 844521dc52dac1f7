"""A library is refused unless it was built from the sources beside it. A rebuild skips what it can."""

import runpy
import shutil
from pathlib import Path

import pytest

import transfer
from disagg.errors import DisaggError
from disagg.kernels import load
from linear_attn import runtime
from linear_attn.runtime import NativeUnavailable, Runtime, instruction_sets, sources

pytestmark = pytest.mark.skipif(not instruction_sets(), reason="the native kernels were not built")

ROOT = Path(__file__).parents[1]


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A copy of linear_attn, whose libraries and sources a test may change."""
    copy = shutil.copytree(ROOT / "linear_attn", tmp_path / "linear_attn")
    monkeypatch.setattr(sources, "RUNTIME", copy / "runtime/csrc")
    return copy


def append(file, text="// changed\n"):
    with file.open("a") as opened:
        opened.write(text)


@pytest.mark.parametrize("changed", ["csrc/mamba2.c", "csrc/scan.h", "csrc/new.c", "runtime/csrc/simd.h"])
def test_kernels_of_other_sources_are_refused(package, changed):
    kernels = Runtime()
    append(package / changed)
    with pytest.raises(NativeUnavailable, match=r"built from other sources\. Rebuild it"):
        kernels.library(package)


def test_an_editors_hidden_file_is_no_source(package):
    append(package / "csrc/.#mamba2.c")
    assert Runtime().library(package).mamba2


def test_a_library_loads_without_its_sources(package):
    shutil.rmtree(package / "csrc")
    assert Runtime().library(package).mamba2


def test_a_damaged_library_is_named(package):
    (package / "libportable.so").write_text("cut short")
    with pytest.raises(NativeUnavailable, match=r"libportable\.so: .* Rebuild it"):
        Runtime("portable").library(package)


def test_a_pool_of_other_sources_is_a_users_error(package, monkeypatch):
    append(package / "runtime/csrc/pool.c")
    monkeypatch.setattr(runtime, "_POOL", package / "runtime/libpool.so")
    monkeypatch.setattr(runtime, "_pool_library", runtime._pool_library.__wrapped__)
    with pytest.raises(DisaggError, match=r"libpool\.so is out of date"):
        load.name_here("auto", "bfloat16", gpu=False)


def test_a_copy_library_of_another_source_is_refused(tmp_path, monkeypatch):
    append(tmp_path / "copy.c")
    monkeypatch.setattr("transfer.memory._SOURCE", tmp_path / "copy.c")
    with pytest.raises(transfer.TransferError, match=r"libcopy\.so is out of date"):
        transfer.allocate(4096)


def test_a_rebuild_compiles_only_what_changed(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    compile_library = runpy.run_path("setup.py")["compile_library"]
    files = [tmp_path / "one.c", tmp_path / "two.c"]
    for file in files:
        file.write_text(f"int {file.stem};\n")

    def compiled(*flags):
        """Builds the library, and returns the names of the files that were compiled for it."""
        before = {(each, each.stat().st_ino) for each in tmp_path.glob("objects/*")}
        compile_library(files, list(flags), tmp_path / "lib.so", tmp_path / "objects")
        after = {(each, each.stat().st_ino) for each in tmp_path.glob("objects/*")}
        return sorted(each.name.partition("-")[0] for each, _ in after - before)

    assert compiled() == ["one", "two"]
    assert compiled() == []
    append(files[1])
    assert compiled() == ["two"]
    append(tmp_path / "header.h")
    assert compiled() == ["one", "two"]
    assert compiled("-O1") == ["one", "two"]
