"""Every Triton kernel of ours compiles for real cards at real models' sizes, with no card."""

import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.compiling import faults

pytestmark = [pytest.mark.triton, pytest.mark.slow]

ROOT = Path(__file__).parents[2]
MODELS = {
    80: ["Nemotron-3-Nano-30B-A3B/2e+ngram"],
    90: ["Qwen3.5-35B-A3B:int4+mtp"],
    120: ["Qwen3.5-35B-A3B:fp8+ngram"],
}
_LOOKUP = {"_store_tokens", "_search", "_continue"}
UNUSED = {
    80: {"_quantize", "_shift_rows"},
    90: {"_quantize", *_LOOKUP},
    120: {"_shift_rows"},
}  # by those models


def our_kernels():
    """Those that are launched, as `name[grid](...)`, and not only called by others."""
    sources = [
        path.read_text()
        for name in ("disagg", "linear_attn", "transfer")
        for path in (ROOT / name).rglob("*.py")
    ]
    return {
        name
        for text in sources
        for name in re.findall(r"^@(?:kernel\(.*|triton\.jit)\ndef (\w+)", text, re.M)
        if re.search(rf"\b{name}\[", text)
    }


def compile_in_a_new_process(architecture, hash_seed=0):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONHASHSEED"] = str(hash_seed)
    command = [sys.executable, "-m", "tests.gpu.compiling", str(architecture), "--json"]
    command += MODELS[architecture]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


first_start = functools.cache(compile_in_a_new_process)


def test_a_second_start_compiles_nothing():
    first, second = first_start(90), compile_in_a_new_process(90, hash_seed=1)
    assert len(second) == len(first)
    assert [kernel["name"] for kernel in second if not kernel["cached"]] == []


@pytest.mark.parametrize("architecture", MODELS)
def test_kernels_compile_within_shared_memory_and_decode_without_spills(architecture):
    compiled = first_start(architecture)
    assert {kernel["name"] for kernel in compiled} == our_kernels() - UNUSED[architecture]
    assert faults(compiled, architecture) == []
    assert any(kernel["fp8_cores"] for kernel in compiled) == (architecture == 120)
