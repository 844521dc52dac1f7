"""Every Triton kernel of ours compiles for real cards at real models' sizes, with no card."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.compiling import faults

pytestmark = pytest.mark.triton

ROOT = Path(__file__).parents[2]
MODELS = {80: ["Nemotron-3-Nano-30B-A3B/2"], 90: ["Qwen3.5-35B-A3B:int4"], 120: ["Qwen3.5-35B-A3B:fp8"]}
UNUSED = {80: {"_quantize"}, 90: {"_quantize"}, 120: set()}  # by those models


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


@pytest.mark.parametrize("architecture", MODELS)
def test_kernels_compile_within_shared_memory_and_decode_without_spills(architecture):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.gpu.compiling", str(architecture), "--json"]
    command += MODELS[architecture]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    compiled = json.loads(done.stdout)
    assert {kernel["name"] for kernel in compiled} == our_kernels() - UNUSED[architecture]
    assert faults(compiled, architecture) == []
    assert any(kernel["fp8_cores"] for kernel in compiled) == (architecture == 120)
