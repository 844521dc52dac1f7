"""A sequence's images: their positions, the names of their embeddings, and checks of an order's images."""

import bisect
import hashlib
import operator
from dataclasses import dataclass, field

from msgspec.structs import replace

from disagg.protocol.images import FIRST_IMAGE_TOKEN, Image, Pixels, PromptImages
from disagg.protocol.peers import WorkerInfo

_START, _END = operator.attrgetter("start"), operator.attrgetter("end")


@dataclass
class SeqImages:
    """The images of one sequence's prompt, and the pixels that have been pulled for them.

    An image's `digest` is here the name of its embeddings, which differs between cache salts.
    """

    images: list[Image]
    digests: dict[bytes, bytes]  # for each name, the digest by which the front end knows the pixels
    source: str
    pixels: dict[bytes, Pixels] = field(default_factory=dict)  # by name, until the tower begins the image
    pulling: bool = False
    wanted_since: float | None = None  # since when pixels have been wanted, with none arriving
    reported_at: int | None = None  # how many tokens were computed at the last `AwaitingPixels`
    retry_at: float = 0.0

    @staticmethod
    def named(given: PromptImages, scope: bytes) -> "SeqImages":
        """Returns a prompt's images, under names that only sequences with the same `scope` share."""
        names = {
            image.digest: hashlib.blake2b(image.digest + scope, digest_size=16).digest()
            for image in given.images
        }
        images = [replace(image, digest=names[image.digest]) for image in given.images]
        return SeqImages(images, {name: digest for digest, name in names.items()}, given.source)

    def fork(self) -> "SeqImages":
        return SeqImages(self.images, self.digests, self.source)

    def release(self) -> None:
        """Drops the pixels, and forgets any wait for more."""
        self.pixels, self.wanted_since, self.reported_at = {}, None, None

    @property
    def end(self) -> int:
        """The position after the last image."""
        return self.images[-1].end

    def between(self, start: int, end: int) -> list[Image]:
        """Returns the images that have a token at the positions from `start` up to `end`."""
        return _between(self.images, start, end)

    def after(self, start: int) -> list[Image]:
        """Returns the images that have a token at `start` or later."""
        return self.between(start, self.end)

    def at(self, position: int) -> Image | None:
        """Returns the image that has the token at `position`, if any."""
        return next(iter(self.between(position, position + 1)), None)


def _between(images: list[Image], start: int, end: int) -> list[Image]:
    if end <= start:
        return []
    return images[bisect.bisect_right(images, start, key=_END) : bisect.bisect_left(images, end, key=_START)]


def text_tokens(prompt: list[int], images: list[Image]) -> list[int] | None:
    """Returns a prompt's tokens outside its images, or None if the images do not lie on image tokens."""
    text: list[int] = []
    position = 0
    for image in images:
        if min(image.rows, image.columns) < 1 or image.start < position or image.end > len(prompt):
            return None
        if min(prompt[image.start : image.end]) < FIRST_IMAGE_TOKEN:
            return None
        text += prompt[position : image.start]
        position = image.end
    return text + prompt[position:]


def objection(images: list[Image], info: WorkerInfo) -> str | None:
    """Returns why this worker could never compute these images' tokens, or None if it can.

    The smallest chunk has `chunk_alignment` tokens, and needs the embeddings of all its images at once.
    """
    if not (tower := info.tower):
        return "it has images, and the worker has no vision tower"
    largest, block = max(image.count for image in images), info.chunk_alignment
    if tower.bidirectional and largest > info.chunk:
        return (
            f"an image's {largest} tokens must be computed in one step, which holds {info.chunk} "
            "(raise --max-num-batched-tokens)"
        )
    for start in {image.start - image.start % block for image in images}:
        needed = sum({image.digest: image.count for image in _between(images, start, start + block)}.values())
        if needed > tower.capacity:
            return f"it needs the embeddings of {needed} image tokens at once, and {tower.capacity} fit"
    return None
