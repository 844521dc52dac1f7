"""Images for the simulator: a pixel is a token, and its embedding is a hash of the whole image."""

from dataclasses import dataclass

from disagg.protocol.images import FIRST_IMAGE_TOKEN, MAX_BEGUN_IMAGES, Image, PicturedPrompt, Pixels

PLACEHOLDER = 999


def picture(number, tokens=4):
    return Pixels(1, tokens, number.to_bytes(3) * tokens)


def length(items):
    """The tokens of a prompt whose items are token ids and pictures."""
    return sum(item.width if isinstance(item, Pixels) else 1 for item in items)


def pictured(items):
    prompt = PicturedPrompt([], [], {}, PLACEHOLDER)
    for item in items:
        if isinstance(item, Pixels):
            prompt.images.append(Image(item.digest(), len(prompt.tokens), item.height, item.width))
            prompt.tokens.extend(prompt.images[-1].tokens())
            prompt.pixels[item.digest()] = item
        else:
            prompt.tokens.append(item)
    return prompt


def embed(pixels, function):
    return [
        hash((int.from_bytes(pixels.data), index, function)) for index in range(pixels.height * pixels.width)
    ]


def places(images):
    """What decides the rotary positions of the tokens after these images."""
    return tuple((image.start, image.rows, image.columns) for image in images)


@dataclass
class Encoding:
    pixels: Pixels
    function: int = 0  # of the weights and the adapter that encode it
    stages: int = 0


class Tower:
    """A runner's tower, which holds it to the contract of a `Step`."""

    def __init__(self, info):
        self.info, self.kept = info, {}
        self.begins = 0

    def _stages(self, encoding):
        return self.info.stages(encoding.pixels.width)

    @property
    def unfinished(self):
        return [each for each in self.kept.values() if each.stages < self._stages(each)]

    def run(self, step, function_of):
        """`function_of` returns what the model computes with the adapter in a slot."""
        for name in step.dropped_images:
            del self.kept[name]
        for work in step.tower:
            assert (work.pixels is not None) == (work.first == 0) == (work.digest not in self.kept)
            if work.pixels:
                self.kept[work.digest] = Encoding(work.pixels, function_of(work.adapter))
                self.begins += 1
            encoding = self.kept[work.digest]
            assert encoding.function == function_of(work.adapter), "an image's stages have different weights"
            assert len(self.unfinished) <= MAX_BEGUN_IMAGES, "too many images are begun"
            assert encoding.stages == work.first < work.stop <= self._stages(encoding), (
                "stages are out of order"
            )
            assert length(each.pixels for each in self.kept.values()) <= self.info.capacity, (
                "too much is kept"
            )
            encoding.stages = work.stop

    def tokens(self, step):
        """The tokens that the passes of a step will go over."""
        begun = {work.digest: Encoding(work.pixels) for work in step.tower if work.pixels}
        known = self.kept | begun
        ranges = [(known[work.digest].pixels.width, work.first, work.stop) for work in step.tower]
        return sum(piece.tokens for each in ranges for piece in self.info.pieces(*each))

    def inputs(self, images, item):
        """What the model reads for each of an input's tokens: its id, or an image's embedding."""
        values = list(item.tokens)
        for image in images:
            for position in range(max(image.start, item.start), min(image.end, item.end)):
                encoding = self.kept.get(image.digest)
                assert encoding, "a step reads embeddings that the runner lacks"
                assert encoding.stages == self._stages(encoding), "a step reads unfinished embeddings"
                assert not self.info.bidirectional or image.end <= item.end, "a chunk ends within an image"
                embeddings = embed(encoding.pixels, encoding.function)
                values[position - item.start] = embeddings[(position - image.start) % len(embeddings)]
        assert all(a != b for a, b in zip(values, item.tokens, strict=True) if b >= FIRST_IMAGE_TOKEN)
        return values
