"""The processor of Gemma 4, which scales every picture to about the same number of tokens."""

import math

from disagg.checkpoint.vision import Vision
from disagg.images.processor import BICUBIC, Encode, Plan, Processor, Settings


class Gemma4Processor(Processor):
    """Scales a picture, in proportion, to the largest grid of at most `max_soft_tokens` tokens."""

    def __init__(self, vision: Vision, config: Settings, settings: Settings) -> None:
        self.placeholder = config.token("image_token_id", 258880)
        self.markup = (self.placeholder,)
        self._begin, self._end = config.token("boi_token_id", 255999), config.token("eoi_token_id", 258882)
        self._unit = vision["patch_size"] * vision["pooling_kernel_size"]
        self.max_tokens = settings.number("max_soft_tokens", 280)
        self._resample = settings.resample(BICUBIC)

    def plan(self, height: int, width: int) -> Plan:
        unit = self._unit
        scale = math.sqrt(self.max_tokens * unit**2 / (height * width))
        rows, columns = (math.floor(scale * side / unit) for side in (height, width))
        if not (rows and columns):  # the picture is too thin for a whole row or column
            length = min(max(height, width) // min(height, width), self.max_tokens)
            rows, columns = (1, length) if width > height else (length, 1)
        return Plan(((rows * unit, columns * unit),), self._resample, (rows, columns))

    def borders(self, plan: Plan, encode: Encode) -> list[list[int]]:
        return [[self._begin], [self._end]]
