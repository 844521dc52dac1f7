"""Replaces each picture's placeholder in a prompt with the tokens of its tiles."""

import bisect
from collections.abc import Sequence

from disagg.images.library import Picture
from disagg.images.processor import Encode, Processor
from disagg.protocol.images import Image, PicturedPrompt


class Expansion:
    """A prompt with its pictures' tokens, made from one that has a placeholder at each of `places`.

    `ids` is the prompt as transformers writes it, with the placeholder for each of a tile's tokens. That is
    what clients see, and it needs no decoded pixels.
    """

    def __init__(
        self,
        tokens: list[int],
        places: Sequence[int],
        pictures: Sequence[Picture],
        processor: Processor,
        encode: Encode,
    ) -> None:
        self.ids: list[int] = []
        self._places, self._pictures = places, pictures
        self._placeholder, self._salt = processor.placeholder, processor.salt
        self._starts: list[list[int]] = []  # for each picture, the position in `ids` of each tile
        self._added = [0]  # item n is how many tokens the first n pictures add to the prompt
        copied = 0
        for place, picture in zip(places, pictures, strict=True):
            *before_tiles, after = processor.borders(picture.plan, encode)
            rows, columns = picture.plan.grid
            self.ids += tokens[copied:place]
            self._starts.append([])
            for border in before_tiles:
                self.ids += border
                self._starts[-1].append(len(self.ids))
                self.ids += [processor.placeholder] * (rows * columns)
            self.ids += after
            copied = place + 1
            self._added.append(len(self.ids) - copied)
        self.ids += tokens[copied:]
        self.unexpanded_length = len(tokens)

    def moved(self, count: int) -> int:
        """Returns the length in `ids` of the unexpanded prompt's first `count` tokens."""
        return count + self._added[bisect.bisect_left(self._places, count)]

    def pictured(self) -> PicturedPrompt:
        """Returns the prompt for the workers, whose tiles' tokens are made from their digests."""
        prompt = PicturedPrompt(list(self.ids), [], {}, self._placeholder)
        for picture, starts in zip(self._pictures, self._starts, strict=True):
            for (digest, pixels), start in zip(picture.tiles, starts, strict=True):
                image = Image(digest, start, *picture.plan.grid)
                prompt.tokens[start : image.end] = image.tokens(self._salt)
                prompt.images.append(image)
                prompt.pixels[digest] = pixels
        return prompt
