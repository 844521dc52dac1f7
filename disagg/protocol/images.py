"""Images in a prompt: the tokens that stand for them, and what a worker must know to compute those tokens.

A front end replaces each image with tokens that are made from its digest. Caches, the router and stores treat
those like any other tokens. Only a worker that must compute them pulls the pixels, from that front end.
"""

import hashlib
import struct
from collections.abc import Iterator
from typing import NamedTuple

from disagg.protocol.wire import Value

# An image's tokens are this or more, and so lie beyond every vocabulary. Their other 62 bits are random.
FIRST_IMAGE_TOKEN = 1 << 62
MAX_BEGUN_IMAGES = 2  # a runner has memory for the activations of this many unfinished images


class Pixels(Value):
    """One input of a vision tower, at the size that the tower takes: rows of RGB bytes, from the top."""

    height: int
    width: int
    data: bytes

    def digest(self) -> bytes:
        """Returns the name of these pixels, by which their embeddings are cached."""
        size = struct.pack("<II", self.height, self.width)
        hashed = hashlib.blake2b(size, digest_size=16, person=b"image")
        hashed.update(self.data)
        return hashed.digest()


class Image(Value):
    """The place in a prompt of one tower input's tokens, which are a grid in reading order.

    A model that cuts a picture into tiles has an `Image` for each tile.
    """

    # In a step, this is only a name for the embeddings: the engine mixes the request's cache salt into it.
    digest: bytes
    start: int  # the position of the first token
    rows: int
    columns: int

    @property
    def count(self) -> int:
        return self.rows * self.columns

    @property
    def end(self) -> int:
        return self.start + self.count

    def tokens(self, salt: bytes = b"") -> list[int]:
        """Returns the image's tokens. Each is made from the whole digest, since a page may hold only one.

        `salt` encodes the model's options for images, so that no cache serves pages that were computed under
        other options.
        """
        words = struct.unpack(f"<{self.count}Q", hashlib.shake_128(self.digest + salt).digest(8 * self.count))
        return [FIRST_IMAGE_TOKEN | word >> 2 for word in words]


class PromptImages(Value):
    """A prompt's images in order, and the address of the front end that has their pixels."""

    images: list[Image]
    source: str


class PicturedPrompt(NamedTuple):
    """A prompt as a front end holds it: its tokens, its images, and their pixels by digest."""

    tokens: list[int]
    images: list[Image]
    pixels: dict[bytes, Pixels]
    placeholder: int  # the model's own id for an image's token

    def shown(self) -> list[int]:
        """Returns the ids that a client sees: the placeholder stands for each of the images' tokens."""
        tokens = list(self.tokens)
        for image in self.images:
            tokens[image.start : image.end] = [self.placeholder] * image.count
        return tokens


class TowerWork(Value):
    """Some of the tower's work on one image, which is cut into stages so that streams can run between them.

    The first stage brings the pixels. The runner then keeps the image until a step drops it.
    """

    digest: bytes
    first: int
    stop: int  # the stage after the last that this step runs
    pixels: Pixels | None = None
    adapter: int = 0  # the slot of the adapter under which the image is computed; 0 for none


class Piece(NamedTuple):
    """Consecutive stages of one pass, which a tower runs together."""

    number: int  # the number of the pass, from 0
    start: int  # the first of the image's tokens that the piece covers
    tokens: int
    total: int  # the number of tokens in the whole image

    @property
    def attends(self) -> bool:
        return self.number % 2 == 1


class TowerInfo(Value):
    """What an engine must know about its worker's tower.

    A tower goes over an image in passes, two for each layer. The first pass makes the queries, keys and
    values. The second runs attention and the MLP. An image's tokens are cut into bands of equal size, and a
    stage is one pass over one band.
    """

    passes: int
    capacity: int  # the max image tokens whose embeddings the runner keeps, finished or begun
    # Whether an image's tokens attend to each other in both directions. If so, no chunk may end within one.
    bidirectional: bool = False
    band: int = 1  # the number of tokens in a band; an image's last band may be shorter

    def bands(self, tokens: int) -> int:
        return -(-tokens // self.band)

    def stages(self, tokens: int) -> int:
        """Returns the number of stages of an image of `tokens` tokens."""
        return self.passes * self.bands(tokens)

    def pieces(self, tokens: int, first: int = 0, stop: int | None = None) -> Iterator[Piece]:
        """Yields the work of an image's stages from `first` to before `stop`, which by default is the end."""
        bands, stop = self.bands(tokens), self.stages(tokens) if stop is None else stop
        while first < stop:
            number, band = divmod(first, bands)
            taken, start = min(bands - band, stop - first), band * self.band
            yield Piece(number, start, min(taken * self.band, tokens - start), tokens)
            first += taken
