"""Makes the pictures that benchmarks send, and the chats that carry them."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image


def photograph(width: int, height: int, seed: int | None = None) -> bytes:
    """Returns a JPEG file of smooth shapes under some grain, which compresses about as a photograph does.

    Without a seed, the picture is new each time, so no cache can have it.
    """
    random = np.random.default_rng(seed)
    shapes = Image.fromarray(random.integers(16, 240, (12, 16, 3), np.uint8))
    pixels = np.asarray(shapes.resize((width, height), Image.Resampling.BICUBIC)) // 8 * 7
    pixels += random.integers(0, 16, (height, width, 1), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def bomb() -> bytes:
    """Returns a PNG file of about 50 KB that has 400 million pixels."""
    Image.new("1", (20_000, 20_000)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def chat_about(file: bytes, question: str) -> list[dict[str, Any]]:
    """Returns the messages of a chat that shows the picture in `file`, and then asks `question`."""
    url = f"data:image/jpeg;base64,{base64.b64encode(file).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]
