"""Pictures as people have them become upright RGB pixels, and other files get a clear error."""

import base64
import io
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageOps

from disagg.errors import InvalidRequestError
from disagg.images.decoding import Encoded, bitmap, decode, measure
from disagg.images.processor import BICUBIC, Plan
from tests.pictures import claiming, noise, saved


def pixels(file):
    """The file's pixels at their own size."""
    encoded = file if isinstance(file, Encoded) else Encoded(file)
    [(_, tile)] = decode(encoded, Plan((measure(encoded),), BICUBIC, (1, 1)))
    return np.frombuffer(tile.data, np.uint8).reshape(tile.height, tile.width, 3)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_each_format(kind):
    file = saved(noise(9, 14), kind)
    assert np.array_equal(pixels(file), Image.open(io.BytesIO(file)).convert("RGB"))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_turns_a_picture_upright(kind, orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    file = saved(noise(9, 14), kind, exif=exif)
    assert measure(Encoded(file)) == ((14, 9) if 5 <= orientation <= 8 else (9, 14))
    assert np.array_equal(pixels(file), ImageOps.exif_transpose(Image.open(io.BytesIO(file))))


def test_damaged_exif_is_ignored():
    assert pixels(saved(noise(9, 14), exif=b"Exif\0\0nonsense")).shape == (9, 14, 3)


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "options", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", {}, [255, 255, 255]),
        ("RGBA", (255, 0, 0, 128), "PNG", {}, [255, 127, 127]),
        ("RGBA", (0, 0, 0, 0), "WEBP", {"lossless": True}, [255, 255, 255]),
        ("LA", (0, 0), "PNG", {}, [255, 255, 255]),
        ("RGB", (1, 2, 3), "PNG", {"transparency": (1, 2, 3)}, [255, 255, 255]),
        ("P", 0, "GIF", {"transparency": 0}, [255, 255, 255]),
        ("L", 77, "PNG", {}, [77, 77, 77]),
        ("L", 77, "JPEG", {}, [77, 77, 77]),
        ("1", 1, "PNG", {}, [255, 255, 255]),
        ("CMYK", (255, 0, 0, 0), "JPEG", {}, [0, 255, 255]),
        ("I;16", 0x4000, "PNG", {}, [64, 64, 64]),
        ("I;16", 0x4000, "PNG", {"transparency": 0x4000}, [255, 255, 255]),
    ],
)
def test_each_mode_looks_as_on_a_white_page(mode, colour, kind, options, expected):
    assert pixels(saved(Image.new(mode, (8, 8), colour), kind, **options))[4, 4].tolist() == expected


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP"])
def test_an_animation_gives_its_first_frame(kind):
    red, blue = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    file = saved(red, kind, save_all=True, append_images=[blue], lossless=True)
    assert pixels(file)[0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize("encode", [base64.b64encode, base64.encodebytes, base64.urlsafe_b64encode])
@pytest.mark.parametrize("seed", range(3))
def test_base64_in_each_style_and_without_padding(encode, seed):
    text = encode(saved(picture := noise(9, 14 + seed, seed)))
    assert np.array_equal(pixels(Encoded(text, "base64")), picture)
    assert np.array_equal(pixels(Encoded(text.rstrip(b"=\n"), "base64")), picture)


def test_base64_may_have_a_urls_escapes():
    text = quote(base64.b64encode(saved(picture := noise(9, 14))), safe="")
    assert "%2B" in text
    assert np.array_equal(pixels(Encoded(text.encode(), "base64")), picture)


def test_a_picture_in_memory_keeps_its_pixels():
    assert np.array_equal(pixels(bitmap(noise(9, 14))), noise(9, 14))


def test_measuring_reads_only_the_header():
    assert measure(Encoded(claiming(5000, 7000))) == (5000, 7000)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (Encoded(b""), "not a PNG"),
        (Encoded(b"<svg/>"), "not a PNG"),
        (Encoded(saved(noise(8, 8), "TIFF")), "not a PNG"),
        (Encoded(saved(noise(8, 8), "PPM")), "not a PNG"),
        (Encoded(saved(noise(64, 64))[:4000]), "damaged"),
        (Encoded(saved(noise(64, 64), "JPEG")[:1500]), "damaged"),
        (Encoded(b"AAAAA", "base64"), "base64"),
    ],
    ids=["empty", "svg", "tiff", "ppm", "half a png", "half a jpeg", "base64"],
)
def test_a_bad_file_is_refused(file, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        pixels(file)
