"""`Library`: measures and decodes a front end's pictures in a sandbox, and remembers those it has decoded."""

import asyncio
import hashlib
from collections import OrderedDict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from disagg.errors import InvalidRequestError
from disagg.images import decoding
from disagg.images.decoding import Encoded, Tile
from disagg.images.processor import Plan, Processor
from disagg.sandbox.inside import Budget
from disagg.sandbox.lanes import Sandbox
from disagg.settings.options import FrontEndOptions

MAX_SIDE = 65_535  # as in JPEG and GIF; resizing takes memory in proportion to a side
# The sandbox's lanes. Reading headers has a lane of its own, so that no refusal waits for a photograph to be
# decoded. So does decoding pictures of up to `_SMALL_PIXELS`, such as screenshots. The headers' budget of
# memory is large because opening a WebP file reserves up to 2 GiB, though it touches none.
_HEADERS, _SMALL, _LARGE = range(3)
_BUDGETS = (Budget(0.25, 3 << 30), Budget(2.0, 512 << 20), Budget(20.0, 2 << 30, niceness=5))
_SMALL_PIXELS = 1 << 22


@dataclass(eq=False)
class Picture:
    """A picture whose header has been accepted. `Library.decode` replaces its `encoded` file with `tiles`."""

    key: bytes  # the digest of its file, and of the settings that size it
    plan: Plan
    area: int  # the number of pixels before resizing
    encoded: Encoded | None
    tiles: list[Tile] = field(default_factory=list)


class Library:
    """Turns files into pictures, within the limits on their pixels. Its methods run on one event loop.

    An agent sends all its old screenshots again in every turn. So decoded pictures are kept by the digest of
    their files, and the least recently used is dropped first.
    """

    def __init__(self, options: FrontEndOptions) -> None:
        self.sandbox = Sandbox(partial(decoding.load_service, options.max_image_pixels), _BUDGETS)
        self._turns = {_SMALL: asyncio.Lock(), _LARGE: asyncio.Lock()}
        self._kept: OrderedDict[bytes, Picture] = OrderedDict()
        self._room = int(options.mm_processor_cache_gb * 2**30)  # the bytes that `_kept` may still take

    async def measure(self, encoded: Encoded, processor: Processor, scope: str) -> Picture:
        """Returns a file's picture, which has its tiles if it was decoded before in the same `scope`."""
        key = await asyncio.to_thread(_key, encoded, processor, scope)
        if known := self._recall(key):
            return known
        height, width = await self._call(encoded, None, _HEADERS)
        if not 0 < min(height, width) <= max(height, width) <= MAX_SIDE:
            raise InvalidRequestError(f"it has {width} x {height} pixels; a side may have 1 to {MAX_SIDE:,}")
        return Picture(key, processor.plan(height, width), height * width, encoded)

    async def decode(self, picture: Picture) -> None:
        """Decodes a picture into its `tiles`. Each lane decodes one picture at a time, oldest first."""
        if not (encoded := picture.encoded):
            return
        lane = _SMALL if max(picture.area, picture.plan.nbytes // 3) <= _SMALL_PIXELS else _LARGE
        async with self._turns[lane]:
            known = self._recall(picture.key)  # another request may have brought the same file meanwhile
            picture.tiles = known.tiles if known else await self._call(encoded, picture.plan, lane)
            picture.encoded = None
            if not known:
                self._keep(picture)

    async def _call(self, encoded: Encoded, plan: Plan | None, lane: int) -> Any:
        return await asyncio.wrap_future(self.sandbox.call((encoded, plan), "decoding failed", lane=lane))

    def _recall(self, key: bytes) -> Picture | None:
        if picture := self._kept.get(key):
            self._kept.move_to_end(key)
        return picture

    def _keep(self, picture: Picture) -> None:
        self._kept[picture.key] = picture
        self._room -= picture.plan.nbytes
        while self._room < 0:
            self._room += self._kept.popitem(last=False)[1].plan.nbytes


def _key(encoded: Encoded, processor: Processor, scope: str) -> bytes:
    hashed = hashlib.sha256(repr((scope, vars(processor), encoded.form)).encode())
    hashed.update(encoded.data)
    return hashed.digest()
