"""M-RoPE and attention within images, on the Triton kernels."""

import pytest
import torch

from tests.disagg.kernels import image_cases as cases
from tests.disagg.kernels.image_cases import DIM, LENGTH
from tests.gpu.comparing import MARKS, close, rows

pytestmark = MARKS


@pytest.mark.parametrize("check", [cases.check_rope, cases.check_indexer])
def test_frequencies_follow_their_axes(kernels, dtype, check):
    check(kernels, dtype)


def test_an_images_tokens_attend_to_all_of_it_with_the_same_bits_in_any_chunks(kernels, dtype):
    qkv = rows(LENGTH, 4 * DIM, dtype)
    whole = cases.attend_within_images(kernels, qkv, [0, LENGTH])
    close(whole, cases.expected_within_images(qkv), dtype)
    assert torch.equal(cases.attend_within_images(kernels, qkv, [0, 2, 9, 59, 229, 285, LENGTH]), whole)
