"""M-RoPE and attention within images, on the native and the torch kernels."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from disagg.kernels.images import AXES, Offset
from disagg.kernels.native.checks import CheckedBatch
from disagg.runner.rotary_offsets import later_offsets, row_offsets
from tests.disagg.kernels import image_cases as cases
from tests.disagg.kernels.image_cases import DIM, GROUP, IMAGES, LENGTH
from tests.disagg.kernels.native_sets import REFERENCE, close, exact, rounding


def test_offsets_give_each_token_its_place_in_the_grid():
    offsets = row_offsets(IMAGES, 0, LENGTH, GROUP)
    assert (offsets[:, :AXES] + np.arange(LENGTH)[:, None]).tolist() == cases.rotary_positions().tolist()


@pytest.mark.parametrize("count", [1, 2, 3])
def test_one_entry_serves_every_token_after_the_last_image(count):
    images = IMAGES[:count]
    end, entry = images[-1].end, later_offsets(images, GROUP)
    for own in row_offsets(images, end, end + 9, GROUP):
        anchored = own[Offset.ANCHOR] == entry[Offset.ANCHOR]
        assert own[:AXES].tolist() == entry[:AXES].tolist()
        assert (
            own[Offset.OF_ANCHOR :].tolist()
            == (entry[Offset.OF_ANCHOR :] if anchored else entry[:AXES]).tolist()
        )


@pytest.mark.parametrize("check", [cases.check_rope, cases.check_indexer])
def test_native_frequencies_follow_their_axes(kernels, check):
    check(kernels, torch.float32)


@pytest.mark.parametrize("check", [cases.check_rope, cases.check_indexer])
def test_the_references_frequencies_follow_their_axes(check):
    torch.manual_seed(0)
    check(REFERENCE, torch.float32)


def test_an_images_tokens_attend_to_all_of_it_with_the_same_bits_in_any_chunks(kernels):
    qkv = exact(LENGTH, 4 * DIM)
    whole, expected = cases.attend_within_images(kernels, qkv, [0, LENGTH]), cases.expected_within_images(qkv)
    close(whole, expected, rounding(kernels))
    close(cases.attend_within_images(REFERENCE, qkv, [0, 9, LENGTH]), expected)
    assert torch.equal(cases.attend_within_images(kernels, qkv, [0, 2, 9, 59, 229, 285, LENGTH]), whole)


@pytest.mark.parametrize(("column", "value"), [(0, 1), (2, -9), (Offset.OF_ANCHOR, -1), (Offset.ANCHOR, -1)])
def test_offsets_that_leave_the_rotary_table_are_refused(column, value):
    offsets = torch.zeros(2, Offset.WIDTH, dtype=torch.int32)
    offsets[1, column] = value
    with pytest.raises(ValueError, match="a rotary position must be"):
        CheckedBatch(cases.chunk(7, 9, rotary_offsets=offsets))


@pytest.mark.parametrize("last", [[7, 8, 10], [6, 8, 9], [9, 8, 9]])
def test_a_reach_beyond_the_sequence_or_out_of_order_is_refused(last):
    with pytest.raises(ValueError, match="last_visible must lie"):
        CheckedBatch(replace(cases.chunk(7, 10), last_visible=torch.tensor(last, dtype=torch.int32)))
