"""Pictures for tests, and the forms in which clients send them."""

import base64
import io
import struct
import zlib

import numpy as np
from PIL import Image, ImageDraw, ImageFont


def noise(height, width, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def sign(word):
    """A word in black on white."""
    picture = Image.new("RGB", (640, 160), "white")
    ImageDraw.Draw(picture).text((320, 80), word, "black", ImageFont.load_default(96), anchor="mm")
    return picture


def saved(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def b64(picture):
    """A picture, or a file's bytes, as base64."""
    return base64.b64encode(picture if isinstance(picture, bytes) else saved(picture)).decode()


def data_url(picture):
    return f"data:image/png;base64,{b64(picture)}"


def claiming(height, width):
    """A small PNG file whose header claims this size."""
    file = saved(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]
