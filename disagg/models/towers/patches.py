"""Cuts an image into patches, and says where each lies.

A token is made from a square of patches. Attention does not depend on the patches' order, so each token's
patches are stored together, and merging them needs no copy.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from disagg.checkpoint.vision import Vision
from disagg.models.loader import Loader
from disagg.protocol.images import Pixels


@dataclass(frozen=True)
class Grid:
    """An image's grid of `rows` by `columns` patches, in which a token is `merge` by `merge` patches."""

    rows: int
    columns: int
    merge: int
    device: torch.device
    # The methods below return values only for the patches from `first` to before `stop`.
    first: int = 0
    stop: int | None = None

    @property
    def tokens(self) -> int:
        return self.rows * self.columns // self.merge**2

    def part(self, patches: slice) -> "Grid":
        return replace(self, first=patches.start, stop=patches.stop)

    def spread(self, by_row: NDArray[Any], by_column: NDArray[Any]) -> tuple[Tensor, Tensor]:
        """Returns `by_row` at each patch's row, and `by_column` at each patch's column, on the device."""
        merge = self.merge
        places = np.indices((self.rows, self.columns)).reshape(2, self.rows // merge, merge, -1, merge)
        rows, columns = places.swapaxes(2, 3).reshape(2, -1)[:, self.first : self.stop]
        return _upload(by_row[rows], self.device), _upload(by_column[columns], self.device)

    def places(self) -> tuple[Tensor, Tensor]:
        """Returns each patch's row and column, as int32."""
        return self.spread(np.arange(self.rows, dtype=np.int32), np.arange(self.columns, dtype=np.int32))

    def rotary(self, head_dim: int, base: float, *, columns_first: bool = False) -> Tensor:
        """Returns RoPE's table [patches, 2, head_dim / 2]. Each axis rotates half of a head's pairs."""
        frequencies = base ** -np.linspace(0, 1, head_dim // 4, endpoint=False)
        angles = np.outer(np.arange(max(self.rows, self.columns)), frequencies)
        table = np.stack([np.cos(angles), np.sin(angles)], 1).astype(np.float32)
        halves = self.spread(table, table)
        return torch.cat(halves[::-1] if columns_first else halves, dim=2)


class Cutter:
    """Turns pixels into a tower's input, in which a patch is [side, side, channels]."""

    def __init__(
        self, load: Loader, vision: Vision, side: int, merge: int, max_patches: float = math.inf
    ) -> None:
        """`side` is a patch's side in pixels, and `merge` is a token's side in patches.

        An image may have at most `max_patches` patches on each side.
        """
        self._max_patches = max_patches
        self.side, self.merge, self._device = side, merge, load.kernels.device
        self._scale, self._shift = (
            load.fp32_param(torch.tensor(each).repeat(side * side)) for each in (vision.scale, vision.shift)
        )

    def cut(self, pixels: Pixels) -> tuple[Grid, Tensor]:
        """Returns an image's grid, and its patches' bytes. Pixels beyond the last patch are left out."""
        side, merge = self.side, self.merge
        rows, columns = pixels.height // side, pixels.width // side
        size = f"an image of {pixels.width} x {pixels.height} pixels"
        if min(rows, columns) < 1 or rows % merge or columns % merge:
            raise ValueError(f"{size} gives no whole tokens of {merge} x {merge} patches of {side} pixels")
        if max(rows, columns) > self._max_patches:
            raise ValueError(f"{size} is longer than the tower's {self._max_patches} positions")
        if len(pixels.data) != pixels.height * pixels.width * 3:
            raise ValueError(f"{size} cannot have {len(pixels.data)} bytes")
        image = np.frombuffer(pixels.data, np.uint8).reshape(pixels.height, -1)
        squares = image[: rows * side, : columns * side * 3].reshape(
            rows // merge, merge, side, -1, merge, side * 3
        )
        patches = squares.transpose(0, 3, 1, 4, 2, 5).copy().reshape(rows * columns, -1)
        return Grid(rows, columns, merge, self._device), _upload(patches, self._device)

    def normalize(self, patches: Tensor) -> Tensor:
        """Returns the patches' bytes in fp32, scaled and shifted as the image processor would."""
        return patches.float().mul_(self._scale).add_(self._shift)


def _upload(array: NDArray[Any], device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)
