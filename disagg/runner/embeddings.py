"""The images that a runner keeps: the state of those that the tower has begun, and finished embeddings."""

import math

import torch
from torch import Tensor

from disagg.models.towers import Encoding, Tower
from disagg.protocol.images import Image, Pixels, TowerWork

# A runner keeps embeddings for reuse, up to this many bytes and tokens, or more if one step may need more.
_CACHE_BYTES, _CACHE_TOKENS = 128 << 20, 1 << 16
_ALIGNED_CHUNK = 64  # the largest `chunk_alignment`: a block of tokens that an engine never cuts


def capacity(max_image_tokens: int, token_bytes: int) -> int:
    """Returns how many tokens' embeddings a runner keeps. One aligned chunk may touch two large images."""
    return max(2 * max_image_tokens + _ALIGNED_CHUNK, min(_CACHE_TOKENS, _CACHE_BYTES // token_bytes))


class Embeddings:
    """A runner's begun and finished images, by the names that the engine gives them. Every rank has all."""

    def __init__(self, tower: Tower, max_image_tokens: int, dtype: torch.dtype) -> None:
        """Embeddings are kept in `dtype`."""
        self._tower, self._max_image_tokens, self._dtype = tower, max_image_tokens, dtype
        self._token_bytes = tower.width * dtype.itemsize
        self.capacity = capacity(max_image_tokens, self._token_bytes)
        self._begun: dict[bytes, Encoding] = {}
        self._finished: dict[bytes, Tensor] = {}
        self._tokens: dict[bytes, int] = {}  # the number of tokens of each image, begun or finished

    def update(self, dropped: list[bytes], work: list[TowerWork]) -> None:
        """Forgets the `dropped` images, and then runs the stages in `work`."""
        for name in dropped:
            if self._tokens.pop(name, None) is None:
                raise ValueError("a step drops an image that the runner does not have")
            self._begun.pop(name, None)
            self._finished.pop(name, None)
        for each in work:
            if each.pixels:
                self._begin(each.digest, each.pixels)
            if not (image := self._begun.get(each.digest)):
                raise ValueError("a step has stages of an image that is not begun, or is finished")
            image.adapter = each.adapter
            if (embeddings := self._tower.run(image, each.first, each.stop)) is not None:
                self._finished[each.digest] = embeddings
                del self._begun[each.digest]

    def _begin(self, name: bytes, pixels: Pixels) -> None:
        if name in self._tokens:
            raise ValueError("a step begins an image that the runner already has")
        image = self._tower.begin(pixels, self._dtype)
        if sum(self._tokens.values()) + image.grid.tokens > self.capacity:
            raise ValueError(f"the images have more than the {self.capacity} tokens that the runner keeps")
        self._begun[name], self._tokens[name] = image, image.grid.tokens

    def of(self, image: Image) -> Tensor:
        """Returns a finished image's embeddings [tokens, width], with any DeepStack features."""
        if (embeddings := self._finished.get(image.digest)) is None:
            raise ValueError("an input holds the tokens of an image whose embeddings the runner lacks")
        if len(embeddings) != image.count:
            raise ValueError(f"an image has {image.count} tokens, and the tower made {len(embeddings)}")
        return embeddings

    def reserved_bytes(self, max_rows: int) -> int:
        """Returns the most memory that the embeddings take, with their copies for a step of `max_rows`."""
        return self.capacity * self._token_bytes + max_rows * (self._token_bytes + 4 * self._tower.width)

    @property
    def largest_bytes(self) -> int:
        """The memory of the largest image's embeddings."""
        return self._max_image_tokens * self._token_bytes

    def rehearse(self) -> None:
        """Runs the tower on black images of many sizes, the largest first, to launch each kernel's variants.

        A product's variant depends on its number of rows, rounded up to a power of two.
        """
        most, side = self._max_image_tokens, self._tower.token_side
        rows = math.isqrt(most)
        powers = reversed(range((most - 1).bit_length()))
        grids = [(rows, -(-most // rows)), *((1 << power // 2, 1 << (power + 1) // 2) for power in powers)]
        for rows, columns in grids:
            black = Pixels(rows * side, columns * side, bytes(3 * rows * columns * side * side))
            self._tower.encode(black, self._dtype)
