"""The options that Gemma 4 and gpt-oss add, on the native kernels."""

from functools import partial

import pytest
import torch

from tests.disagg.kernels import variants
from tests.disagg.kernels.native_sets import close, rounding


@pytest.mark.parametrize("name", variants.LAYERS)
def test_attention(kernels, name):
    variants.attention(kernels, torch.float32, partial(close, tolerance=0.04), name)  # the cache is bf16


@pytest.mark.parametrize("quantized", [False, True])
def test_experts_with_biases(kernels, quantized):
    tolerance = 0.08 if quantized else 8 * rounding(kernels)  # the results have a deviation of about 8
    variants.experts_with_biases(kernels, torch.float32, partial(close, tolerance=tolerance), quantized)


def test_scales_and_caps(kernels):
    variants.scales_and_caps(kernels, torch.float32, close)
