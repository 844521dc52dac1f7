"""M-RoPE's rotary positions, which follow from the places and grids of a prompt's images alone.

A rotary position has three axes: time, height and width. All of an image's tokens have the same time, which
is the rotary position at which the image begins. A token's height and width are that time plus its row and
its column. The text after the image continues from the highest of those positions. kernels/images.py
describes the offsets.
"""

import numpy as np
from numpy.typing import NDArray

from disagg.kernels.images import AXES, Offset
from disagg.protocol.images import Image


def row_offsets(images: list[Image], start: int, end: int, group: int) -> NDArray[np.int32]:
    """Returns `Batch.rotary_offsets` for a sequence's positions from `start` to `end`.

    Each row's anchor is the first token of its indexer's group, which has `group` tokens.
    """
    positions = np.arange(start, end)
    return _entries(images, positions, positions // group * group)


def later_offsets(images: list[Image], group: int) -> NDArray[np.int32]:
    """Returns the one row of `Batch.rotary_offsets` that serves every token after the last image.

    The row's anchor is the first token of the indexer's group that has the image's last token. No later group
    starts within an image.
    """
    end = images[-1].end if images else 0
    entry: NDArray[np.int32] = _entries(
        images, np.array([end]), np.array([max(end - 1, 0) // group * group])
    )[0]
    return entry


def _entries(
    images: list[Image], positions: NDArray[np.int64], anchors: NDArray[np.int64]
) -> NDArray[np.int32]:
    entries = np.empty((len(positions), Offset.WIDTH), np.int32)
    entries[:, :AXES] = _by_axis(images, positions)
    entries[:, Offset.ANCHOR] = anchors
    entries[:, Offset.OF_ANCHOR :] = _by_axis(images, anchors)
    return entries


def _by_axis(images: list[Image], positions: NDArray[np.int64]) -> NDArray[np.int32]:
    """Returns [positions, AXES]: the rotary positions minus `positions`, which must be in order."""
    offsets = np.zeros((len(positions), AXES), np.int32)
    of_text, done = 0, 0  # the offset of the text before the next image, and how many rows are filled
    for image in images:
        first, stop = positions.searchsorted([image.start, image.end])
        offsets[done:first] = of_text
        index = positions[first:stop] - image.start
        grid = np.stack([np.zeros_like(index), *np.divmod(index, image.columns)], axis=1)
        offsets[first:stop] = of_text + grid - index[:, None]
        of_text, done = of_text + max(image.rows, image.columns) - image.count, stop
    offsets[done:] = of_text
    return offsets
