"""What a batch says about images: their embeddings, and rotary positions that differ from the cache's.

With M-RoPE a token has three rotary positions (time, height and width), and each frequency follows one of
them. The three are equal for text. An image's tokens share positions as a grid, so every later token's rotary
positions are lower than its position in the cache. `Batch.rotary_offsets` has the differences.
"""

from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

AXES = 3


class Offset(IntEnum):
    """The columns of `Batch.rotary_offsets`. A row of zeros stands for text with no image before it.

    An indexer rotates the key of a group of tokens as the group's first token. If that token is the row's
    anchor, it has the anchor's offsets, and otherwise the row's own.
    """

    OWN = 0  # for each axis, the row's rotary position minus its position in the cache; at most 0
    ANCHOR = AXES  # the position in the cache of a token of the row's sequence
    OF_ANCHOR = AXES + 1  # like `OWN`, for that token
    WIDTH = 2 * AXES + 1


class Sections(NamedTuple):
    """How many of M-RoPE's frequencies follow the height and the width. All others follow the time.

    The axes take turns, in the order time, height, width, from the first frequency on.
    """

    height: int
    width: int

    def axis(self, frequency: int) -> int:
        turn, axis = divmod(frequency, AXES)
        return axis if axis and turn < self[axis - 1] else 0


ONE_AXIS = Sections(0, 0)  # ordinary RoPE


class ImageRows(NamedTuple):
    """The rows of a batch that are images' tokens, and what the tower made of them."""

    rows: Tensor  # int64 [N], ascending
    features: Tensor  # fp32 [N, width]: the embedding, and then any DeepStack features, each [hidden]
