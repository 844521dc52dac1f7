"""A diverged trainer's weights are refused."""

import contextlib
import math

import pytest
import torch

from disagg import DisaggError
from disagg.bundles import Shelf
from tests.updates import write_tensors


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_only_finite_weights_are_staged(dtype, tmp_path):
    values = torch.zeros(600_000, dtype=dtype)  # more than one block of the copy
    values[:2] = torch.tensor([torch.finfo(dtype).max, torch.finfo(dtype).min])
    tensors = {"a.weight": values, "a.input_min": torch.tensor(-math.inf, dtype=dtype)}
    with contextlib.closing(Shelf("127.0.0.1:1", b"")) as shelf:
        assert shelf.stage_weights(str(write_tensors(tensors, tmp_path / "finite")), None)
        for bad in math.nan, math.inf, -math.inf:
            values[-1] = bad
            with pytest.raises(DisaggError, match=r"'a.weight' has a NaN or an infinity"):
                shelf.stage_weights(str(write_tensors(tensors, tmp_path / str(bad))), None)
