"""Reads a picture's header, and decodes it into tiles, with Pillow. A front end runs both in a sandbox."""

import binascii
import contextlib
import io
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple
from urllib.parse import unquote_to_bytes

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from disagg.errors import InvalidRequestError
from disagg.images.processor import Plan, Size
from disagg.protocol.images import Pixels

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
# The operation that makes a picture upright, by its EXIF orientation. Orientations from 5 on swap its height
# and width.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Tile = tuple[bytes, Pixels]  # a tile's digest and its pixels


class Encoded(NamedTuple):
    """A picture's file: as it is, as base64, or as a `bitmap` that this program has made."""

    data: bytes
    form: Literal["file", "base64", "bitmap"] = "file"

    @property
    def nbytes(self) -> int:
        """The size of the file."""
        return len(self.data) * 3 // 4 if self.form == "base64" else len(self.data)


def bitmap(picture: Image.Image) -> Encoded:
    """Returns a picture that a script holds in memory as an uncompressed file."""
    with _as_client_errors():
        _upright_rgb(picture).save(file := io.BytesIO(), "PPM")
    return Encoded(file.getvalue(), "bitmap")


def measure(encoded: Encoded) -> Size:
    """Returns the size of the upright picture, from its header alone."""
    with _as_client_errors(), _open(encoded) as picture:
        width, height = picture.size
        return (width, height) if _orientation(picture) >= 5 else (height, width)


def decode(encoded: Encoded, plan: Plan) -> list[Tile]:
    """Returns a picture's tiles, in the order of their tokens. An animation gives its first frame."""
    with _as_client_errors(), _open(encoded) as opened:
        picture = _upright_rgb(opened)
        for height, width in plan.sizes:
            picture = picture.resize((width, height), plan.resample)
    side, (rows, columns) = plan.side, plan.cuts
    corners = [(column * side, row * side) for row in range(rows) for column in range(columns)]
    tiles = [picture.crop((left, top, left + side, top + side)) for left, top in corners]
    tiles.append(picture.resize((side, side), plan.resample) if side else picture)
    pixels = [Pixels(tile.height, tile.width, tile.tobytes()) for tile in tiles]
    return [(each.digest(), each) for each in pixels]


def load_service(max_pixels: int) -> Callable[[tuple[Encoded, Plan | None]], Size | list[Tile]]:
    """Returns a sandbox's service, which decodes a picture that has a plan, and measures one without."""
    Image.init()  # imports the formats' modules before any job is timed
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # an editor may write megabytes of XMP

    def serve(job: tuple[Encoded, Plan | None]) -> Size | list[Tile]:
        encoded, plan = job
        # Pillow refuses a picture with over twice `MAX_IMAGE_PIXELS`. It checks that when it opens a file,
        # before it allocates a GIF's canvas. A picture with a plan has already passed the check.
        Image.MAX_IMAGE_PIXELS = None if plan else (max_pixels + 1) // 2
        try:
            return decode(encoded, plan) if plan else measure(encoded)
        except Image.DecompressionBombError:
            raise InvalidRequestError(f"it has over {max_pixels:,} pixels (--max-image-pixels)") from None

    return serve


def _open(encoded: Encoded) -> Image.Image:
    data = encoded.data
    if encoded.form == "base64":
        # The decoder skips line breaks and surplus padding, so a text that lacks its padding is read too.
        data = binascii.a2b_base64(unquote_to_bytes(data).translate(_URL_SAFE) + b"==")
    return Image.open(io.BytesIO(data), formats=("PPM",) if encoded.form == "bitmap" else _FORMATS)


@contextlib.contextmanager
def _as_client_errors() -> Iterator[None]:
    try:
        yield
    except (MemoryError, Image.DecompressionBombError):
        raise  # a limit is reached, which the sandbox or its service reports
    except binascii.Error:
        raise InvalidRequestError("its data is not valid base64") from None
    except UnidentifiedImageError:
        raise InvalidRequestError("it is not a PNG, JPEG, WebP or GIF file") from None
    except Exception as error:  # Pillow's readers raise many types
        raise InvalidRequestError(f"its file is damaged: {error!s:.200}") from None


def _orientation(picture: Image.Image) -> int:
    """Returns the EXIF orientation in the picture's header, or 1 if it has none that can be read."""
    try:
        # PNG's own method would decode the pixels, to look for EXIF data behind them.
        orientation = Image.Image.getexif(picture).get(ExifTags.Base.Orientation)
    except MemoryError:
        raise
    except Exception:  # damaged EXIF data does not harm the pixels
        return 1
    return int(orientation) if orientation in _TURNS else 1


def _upright_rgb(picture: Image.Image) -> Image.Image:
    """Returns the picture as a viewer shows it on a white page, in 8 bits of red, green and blue."""
    turn = _TURNS.get(_orientation(picture))
    if picture.mode.startswith("I;16"):
        picture = _eight_bits(picture)
    if picture.has_transparency_data:
        page = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(page, picture.convert("RGBA"))
    if picture.mode != "RGB":
        picture = picture.convert("RGB")
    return picture if turn is None else picture.transpose(turn)


def _eight_bits(picture: Image.Image) -> Image.Image:
    """Scales 16 bits of grey to 8. Pillow's own conversion clips them, which leaves nearly all white."""
    levels = np.asarray(picture)
    grey = (levels >> 8).astype(np.uint8)
    if (transparent := picture.info.get("transparency")) is not None:
        grey[levels == transparent] = 255
    return Image.fromarray(grey)
