"""The fixture of the native kernels' tests."""

import pytest
import torch

from tests.disagg.kernels import native_sets


@pytest.fixture(params=native_sets.SETS)
def kernels(request):
    torch.manual_seed(0)
    found = native_sets.load(request.param)
    found.use_cores(native_sets.CORES)
    return found
