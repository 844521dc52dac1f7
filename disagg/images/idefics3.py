"""The processor of Idefics3 and SmolVLM, which cuts a picture into squares of the tower's one size."""

import math

from disagg.checkpoint.vision import Vision
from disagg.images.processor import LANCZOS, Encode, Plan, Processor, Settings, Size

_MAX_EDGE = 4096  # transformers' limit on the resized picture, whatever the settings say
_AROUND = "<fake_token_around_image>"


class Idefics3Processor(Processor):
    """Scales a picture's longer side to `size`, stretches both sides to whole squares, and cuts those out."""

    def __init__(self, vision: Vision, config: Settings, settings: Settings) -> None:
        self.placeholder = config.token("image_token_id", 128257)
        self.markup = (self.placeholder,)
        self._side = vision["image_size"]
        tokens = self._side // vision["patch_size"] // vision["scale_factor"]
        self._grid, self.max_tokens = (tokens, tokens), tokens**2
        self._edge = settings.table("size").number("longest_edge", 4 * self._side)
        self._resizes = settings.flag("do_resize", True)
        self._splits = settings.flag("do_image_splitting", True)
        self._resample = settings.resample(LANCZOS)

    def plan(self, height: int, width: int) -> Plan:
        side = self._side
        scaled = self._scaled(height, width) if self._resizes else (height, width)
        stretched = self._stretched(*scaled) if self._splits else (side, side)
        return Plan((scaled, stretched), self._resample, self._grid, side if max(stretched) > side else 0)

    def _scaled(self, height: int, width: int) -> Size:
        """Returns the size whose longer side is the configured edge, and whose shorter side is even."""
        short = _shorter_side(self._edge, height, width)
        size = _oriented(self._edge, max(1, short + short % 2), height, width)
        if max(size) <= _MAX_EDGE:
            return size
        return _oriented(_MAX_EDGE, max(1, _shorter_side(_MAX_EDGE, *size)), *size)

    def _stretched(self, height: int, width: int) -> Size:
        """Returns the size with each side rounded up to whole squares, the longer side first."""
        long = math.ceil(max(height, width) / self._side) * self._side
        squares = max(1, math.ceil(_shorter_side(long, height, width) / self._side))
        return _oriented(long, squares * self._side, height, width)

    def borders(self, plan: Plan, encode: Encode) -> list[list[int]]:
        rows, columns = plan.cuts
        texts = [
            ("\n" if row and not column else "") + f"{_AROUND}<row_{row + 1}_col_{column + 1}>"
            for row in range(rows)
            for column in range(columns)
        ]
        texts += [("\n\n" if rows else "") + f"{_AROUND}<global-img>", _AROUND]
        return [encode(text) for text in texts]


def _shorter_side(long: int, height: int, width: int) -> int:
    """Returns the shorter side of a picture whose longer side is scaled to `long`, rounded down."""
    ratio = width / height  # transformers rounds this quotient, and the result's last pixel depends on it
    return int(long / ratio if width >= height else long * ratio)


def _oriented(long: int, short: int, height: int, width: int) -> Size:
    """Returns the two sides as (height, width), wide or tall as the picture of `height` by `width` is."""
    return (short, long) if width >= height else (long, short)
