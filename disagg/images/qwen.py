"""The processor of Qwen3-VL, Qwen3.5 and Qwen4, which keeps a picture near its own size."""

import math

from disagg.checkpoint.vision import Vision
from disagg.errors import DisaggError
from disagg.images.processor import BICUBIC, Encode, Plan, Processor, Settings


class QwenProcessor(Processor):
    """Rounds each side to whole tokens, and scales a picture whose area is outside the limits."""

    def __init__(self, vision: Vision, config: Settings, settings: Settings) -> None:
        self.placeholder = config.token("image_token_id", 248056)
        start = config.token("vision_start_token_id", 248053)
        self.markup = (start, self.placeholder, config.token("vision_end_token_id", 248054))
        size = settings.table("size")
        self._unit = vision["patch_size"] * vision["spatial_merge_size"]
        area = self._unit**2
        # Despite their names, `longest_edge` and `shortest_edge` are areas in pixels.
        self._max_pixels = settings.number("max_pixels", size.number("longest_edge", 16384 * area))
        self._min_pixels = settings.number("min_pixels", size.number("shortest_edge", 64 * area))
        if self._max_pixels < area:
            raise DisaggError(f"max_pixels must be at least one token's {area}, not {self._max_pixels}")
        self._resample = settings.resample(BICUBIC)
        # Scaling up to `min_pixels` rounds up, which may add a row and a column of tokens. `edges` bounds
        # those tokens for a picture 200 times as wide as it is high, the most that transformers takes.
        edges = math.ceil(15 * math.sqrt(max(self._min_pixels, self._max_pixels) / area)) + 1
        self.max_tokens = max(self._max_pixels // area, self._min_pixels // area + edges)

    def plan(self, height: int, width: int) -> Plan:
        unit = self._unit
        rows, columns = round(height / unit), round(width / unit)
        if rows * columns * unit**2 > self._max_pixels:
            shrink = math.sqrt(height * width / self._max_pixels)
            rows, columns = (max(1, math.floor(side / shrink / unit)) for side in (height, width))
        elif rows * columns * unit**2 < self._min_pixels:
            grow = math.sqrt(self._min_pixels / (height * width))
            rows, columns = (math.ceil(side * grow / unit) for side in (height, width))
        # A picture that is too long for transformers is squeezed, if it would exceed `max_tokens`.
        if rows > columns:
            rows = min(rows, self.max_tokens // columns)
        else:
            columns = min(columns, self.max_tokens // rows)
        return Plan(((rows * unit, columns * unit),), self._resample, (rows, columns))

    def borders(self, plan: Plan, encode: Encode) -> list[list[int]]:
        return [[], []]  # the chat template has already written the tokens around the picture
