"""The wheel and a git URL, each installed into a fresh virtual environment outside the checkout."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from disagg.kernels.native import instruction_sets
from linear_attn.runtime import _SETS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parents[1]
ENVIRONMENT = {
    name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "DISAGG_", "MAKE"))
}
LOGPROBS = """
import json, os, sys
from disagg import LLM, SamplingParams
from disagg.kernels.native import instruction_sets

found = {}
for isa in instruction_sets():
    os.environ["DISAGG_ISA"] = isa
    with LLM(sys.argv[1], prefill=0, kernels="native") as llm:
        params = SamplingParams(max_tokens=8, temperature=0, logprobs=5, ignore_eos=True)
        found[isa] = repr(llm.generate([list(range(3, 90))], params)[0].logprobs)
print(json.dumps(found))
"""


def run(*command, cwd, check=True, **variables):
    done = subprocess.run(command, cwd=cwd, env=ENVIRONMENT | variables, capture_output=True, text=True)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


class Installation:
    """A new environment with `source` installed. It is conda's if `conda` lists packages, or else a venv."""

    def __init__(self, folder, source, conda=()):
        self._folder = folder
        pip = [folder / "bin/pip", "install", "--no-compile", source]
        if conda:
            folder.rmdir()
            run("micromamba", "create", "-y", "-p", folder, "-c", "conda-forge", *conda, cwd=folder.parent)
        else:
            run(sys.executable, "-m", "venv", folder, cwd=folder)
            pip += ["--constraint", ROOT / "constraints.txt"]
        if isinstance(source, Path):  # a wheel, which needs no compiler to install either
            self.run(*pip)
        else:
            run(*pip, cwd=folder)

    def run(self, *command):
        """Runs a command with only this environment's programs on the PATH, so with no compiler."""
        return run(*command, cwd=self._folder, PATH=str(self._folder / "bin"))


def commit_a_copy(folder):
    """Makes `folder` a git repository of the working tree as it is now."""
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=A", "-c", "user.email=a@example.com", "commit", "-m", "Copy", cwd=folder)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    commit_a_copy(folder := tmp_path_factory.mktemp("clone"))
    return folder


@pytest.fixture(scope="module")
def wheel(clone):
    if platform.machine() != "x86_64" or not shutil.which("micromamba"):
        pytest.skip("make wheel needs x86-64 and micromamba")
    run("make", "wheel", f"PYTHON={sys.executable}", cwd=clone)
    [found] = clone.glob("dist/*.whl")
    return found


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    yield Installation(folder := tmp_path_factory.mktemp("venv"), wheel)
    shutil.rmtree(folder)  # it holds a torch


@pytest.fixture(scope="module")
def from_git(clone, tmp_path_factory):
    yield Installation(folder := tmp_path_factory.mktemp("venv"), f"git+{clone.as_uri()}")
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def under_conda(wheel, tmp_path_factory):
    """The same wheel under another Python, whose module `os` lacks the newer system calls."""
    folder = tmp_path_factory.mktemp("conda")
    yield Installation(folder, wheel, conda=["python=3.13", "pip", "pytorch-cpu"])
    shutil.rmtree(folder)


def libraries_in(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist() if ".so" in Path(name).suffixes}


def test_one_wheel_serves_every_python_and_instruction_set(wheel, clone):
    assert wheel.name.endswith("-py3-none-manylinux_2_28_x86_64.whl")
    libraries = libraries_in(wheel)
    kernels = {
        f"{folder}/lib{isa}.so" for folder in ("linear_attn", "disagg/kernels/native") for isa in _SETS
    }
    assert libraries.keys() == kernels | {"linear_attn/runtime/libpool.so", "transfer/libcopy.so"}
    assert [name for name, content in libraries.items() if bytes(clone) in content] == []
    assert len(list(wheel.parent.glob("*.tar.gz"))) == 1


@pytest.mark.parametrize("source", ["from_wheel", "from_git", "under_conda"])
def test_the_main_job_runs_on_the_native_kernels(source, request, smollm):
    options = ["--chat", "--temperature", "0", "--max-tokens", "16", "--json", "--kernels", "native"]
    installed = request.getfixturevalue(source)
    done = installed.run("disagg", "generate", smollm, *options, "What is the capital of France?")
    answer = json.loads(done.stdout)
    assert "Paris" in answer["text"]
    assert answer["handoff"]["prefill_pid"] != answer["handoff"]["decode_pid"]


def test_the_wheel_gives_the_bits_of_a_source_build(from_wheel, from_git, hybrid_model):
    ours, built_here = (
        json.loads(each.run("python", "-c", LOGPROBS, hybrid_model).stdout) for each in (from_wheel, from_git)
    )
    assert list(ours) == instruction_sets()
    assert re.search(r"-\d\.\d{6}", ours["portable"])
    assert ours == built_here


def build_with(compiler, folder, **variables):
    """Builds a wheel in `folder`, as `pip install .` does."""
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "."]
    return run(*command, cwd=folder, check=False, CC=str(compiler), **variables)


def test_a_source_install_without_a_compiler_falls_back(tmp_path, dense_model):
    commit_a_copy(tmp_path)
    assert build_with("no-such-compiler", tmp_path).returncode == 0
    [built] = tmp_path.glob("*.whl")
    assert libraries_in(built) == {}
    shutil.unpack_archive(built, tmp_path / "site", "zip")
    command = [sys.executable, "-m", "disagg", "generate", dense_model, "--max-tokens", "2", "Hello"]
    done = run(*command, cwd=tmp_path / "site", PYTHONPATH=str(tmp_path / "site"))
    assert "the slower torch kernels run" in done.stderr


def test_nothing_of_an_earlier_build_is_installed(tmp_path):
    """A C file that has since been deleted would make the new libraries look out of date."""
    commit_a_copy(tmp_path)
    earlier = tmp_path / f"build/lib.linux-{platform.machine()}-{sys.implementation.cache_tag}"
    left = {"transfer/libcopy.so", "linear_attn/csrc/deleted.c"}
    for name in left:
        (earlier / name).parent.mkdir(parents=True)
        (earlier / name).write_text("from an earlier build")
    assert build_with("no-such-compiler", tmp_path).returncode == 0
    assert (earlier / "linear_attn/csrc/mamba2.c").exists()
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as built:
        assert left.intersection(built.namelist()) == set()


def test_a_release_fails_if_one_library_is_missing(tmp_path):
    commit_a_copy(tmp_path)
    # This compiler writes an empty output for everything but the copy library.
    (compiler := tmp_path / "compiler").write_text(
        '#!/bin/sh\ncase "$*" in *copy.c*) exit 1;; *" -o "*) for last; do :; done; : > "$last";; esac\n'
    )
    compiler.chmod(0o755)
    done = build_with(compiler, tmp_path, DISAGG_REQUIRE_NATIVE="1")
    assert done.returncode != 0
    assert "libcopy.so was not built" in done.stdout + done.stderr
    assert list(tmp_path.glob("*.whl")) == []
