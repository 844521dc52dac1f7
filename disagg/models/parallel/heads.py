"""The heads of a tensor, and the share of them that a tensor-parallel rank holds."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor


class Heads(NamedTuple):
    """Adjacent heads along one dimension of a tensor. Ranks divide the heads, but never split one."""

    total: int  # the number of heads in the whole model
    width: int
    held: range  # the heads that this rank holds

    @property
    def whole(self) -> int:
        """The number of elements in all heads."""
        return self.total * self.width

    @property
    def local(self) -> int:
        """The number of elements in this rank's heads."""
        return len(self.held) * self.width

    def take(self, tensor: Tensor, dim: int = 0) -> Tensor:
        """Returns this rank's part of `tensor`, whose dimension `dim` holds these heads and nothing else."""
        return tensor.narrow(dim, self.held.start * self.width, self.local)


def held_rows(sections: Sequence[Heads]) -> list[slice]:
    """Returns the slice that this rank holds of each section, in a tensor that concatenates the sections."""
    starts = accumulate((heads.whole for heads in sections), initial=0)
    return [
        slice(start + heads.held.start * heads.width, start + heads.held.stop * heads.width)
        for start, heads in zip(starts, sections, strict=False)
    ]
