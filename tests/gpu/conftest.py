"""Each test here has one body: it runs on a card if there is one, and else under Triton's interpreter."""

import os

import pytest
import torch

from disagg.kernels.triton import TritonKernels

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.fixture(params=[pytest.param("cpu"), pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and (INTERPRETED or not torch.cuda.is_available()):
        pytest.skip("needs a GPU")
    if request.param == "cpu" and not INTERPRETED:
        pytest.skip("needs TRITON_INTERPRET=1")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    return torch.device(request.param)


@pytest.fixture
def dtype(device):
    """Under the interpreter fp32, where a small mistake shows; on a card the one that is served."""
    return torch.bfloat16 if device.type == "cuda" else torch.float32


@pytest.fixture
def kernels(device, dtype):
    return TritonKernels(dtype, device)
