"""The interpreter's shortcuts change no result, and refuse the same types and shapes."""

import pytest
import torch
import triton
import triton.language as tl

from tests.gpu.conftest import INTERPRETED

pytestmark = [pytest.mark.triton, pytest.mark.skipif(not INTERPRETED, reason="needs TRITON_INTERPRET=1")]


@triton.jit
def _load_or_default(x, out, default):
    tl.store(out, tl.load(x, default < 0, default))


@triton.jit
def _add_constant(x, out, CONSTANT: tl.constexpr):
    tl.store(out, tl.load(x) + CONSTANT)


@triton.jit
def _add_ranges(out, LENGTH: tl.constexpr):
    tl.store(out + tl.arange(0, 4), tl.arange(0, 4) + tl.arange(0, LENGTH))


def test_a_replayed_call_takes_the_new_values():
    out = torch.ones(2, dtype=torch.int32)
    for place, default in enumerate([0, 7]):
        _load_or_default[(1,)](out, out[place:], default)
    assert out.tolist() == [0, 7]


def test_equal_constants_of_unlike_types_are_told_apart():
    x, out = torch.tensor([2**24 + 1], dtype=torch.int32), torch.zeros(2, dtype=torch.float64)
    for place, constant in enumerate([0, 0.0]):
        _add_constant[(1,)](x, out[place:], constant)
    assert out.tolist() == [2**24 + 1, 2**24]


def test_unlike_shapes_are_refused_every_time():
    out = torch.zeros(4, dtype=torch.int32)
    _add_ranges[(1,)](out, 4)
    for _ in range(2):
        with pytest.raises(ValueError, match="incompatible dimensions"):
            _add_ranges[(1,)](out, 8)
