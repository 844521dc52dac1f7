"""Each test here has one body: it runs on a card if there is one, and else under Triton's interpreter."""

import os

import pytest
import torch
from triton.runtime import interpreter

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

_prepared = set()


def _call_quickly(function, *arguments, **options):
    """The interpreter spends most of its time patching the language again, at every call within a kernel."""
    if function.fn not in _prepared:
        _prepared.add(function.fn)
        interpreter._patch_lang(function.fn)
    return function.rewrite()(*arguments, **options)


@pytest.fixture(params=[pytest.param("cpu"), pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cuda" and (INTERPRETED or not torch.cuda.is_available()):
        pytest.skip("needs a GPU")
    if request.param == "cpu" and not INTERPRETED:
        pytest.skip("needs TRITON_INTERPRET=1")
    if request.param == "cpu":
        monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.__call__", _call_quickly)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    return torch.device(request.param)


@pytest.fixture
def dtype(device):
    """Under the interpreter fp32, where a small mistake shows; on a card the one that is served."""
    return torch.bfloat16 if device.type == "cuda" else torch.float32
