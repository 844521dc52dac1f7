"""The options that Gemma 4 and gpt-oss add, on the Triton kernels."""

from functools import partial

import pytest

from tests.disagg.kernels import variants
from tests.gpu.comparing import MARKS, close

pytestmark = MARKS


@pytest.mark.parametrize("name", variants.LAYERS)
def test_attention(kernels, dtype, name):
    variants.attention(kernels, dtype, partial(close, dtype=dtype), name)


@pytest.mark.parametrize("quantized", [False, True])
def test_experts_with_biases(kernels, dtype, quantized):
    variants.experts_with_biases(kernels, dtype, partial(close, dtype=dtype), quantized)


def test_scales_and_caps(kernels, dtype):
    variants.scales_and_caps(kernels, dtype, partial(close, dtype=dtype))
