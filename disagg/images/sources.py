"""Gets a picture's file from where a request says that it is, if the operator allows that place."""

import asyncio
import os
import re
import stat
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
from PIL import Image

from disagg.errors import DisaggError, InvalidRequestError
from disagg.images.decoding import Encoded, bitmap
from disagg.images.download import download
from disagg.settings.options import FrontEndOptions

_DATA_URL = re.compile(r"data:[^,]{0,200}; ?base64,", re.IGNORECASE)


def _scheme(source: object) -> str:
    return source[:6].partition(":")[0].lower() if isinstance(source, str) else ""


def is_fetched(source: object) -> bool:
    """Returns whether a picture's file is outside its request: at another host, or on this one's disk."""
    return _scheme(source) in ("http", "https", "file")


class Sources:
    """Reads pictures' files, within the limit on their size.

    A source is a URL. A script may also give a file's bytes, its `Path`, a Pillow image or an array. No JSON
    body can hold one of those, so they need no permission.
    """

    def __init__(self, options: FrontEndOptions) -> None:
        self._hosts = {host.lower().strip("[]") for host in options.allowed_media_domains or ()}
        self._max_bytes, folder = options.max_image_bytes, options.allowed_local_media_path
        self._folder = Path(folder).expanduser().resolve() if folder else None
        if self._folder and not self._folder.is_dir():
            raise DisaggError(f"allowed_local_media_path must be a folder, which {folder} is not")

    async def read(self, source: object) -> Encoded:
        if isinstance(source, str) and _scheme(source) in ("http", "https"):
            return Encoded(await download(source, self._hosts, self._max_bytes))
        encoded = await asyncio.to_thread(self._read_here, source)
        if encoded.form != "bitmap" and encoded.nbytes > self._max_bytes:
            raise InvalidRequestError(f"its file is over the limit of {self._max_bytes:,} bytes")
        return encoded

    def _read_here(self, source: object) -> Encoded:
        match source:
            case str() if head := _DATA_URL.match(source):
                return Encoded(source[head.end() :].encode(errors="replace"), "base64")
            case str() if _scheme(source) == "file":
                return Encoded(self._read_file(self._allowed_path(source)))
            case str():
                raise InvalidRequestError(
                    "its URL must begin with data:image/png;base64, or the like, or be http, https or file"
                )
            case bytes():
                return Encoded(source)
            case Path():
                return Encoded(self._read_file(source))
            case Image.Image():
                return bitmap(source)
            case np.ndarray(dtype=np.uint8, shape=(_, _) | (_, _, 3 | 4)):
                return bitmap(Image.fromarray(source))
            case None:
                raise InvalidRequestError("it has no URL or data, and the server stores no files")
        raise InvalidRequestError(
            "it must be a URL, or in Python a Pillow image, a Path, a file's bytes, or a uint8 array of "
            f"[height, width, 3]; not a {type(source).__name__}"
        )

    def _allowed_path(self, url: str) -> Path:
        """Returns the path of a file: URL with its links followed, if that is in the allowed folder."""
        if not self._folder:
            raise InvalidRequestError(
                "the server may not read local files: send a data: URL, or start the server with "
                "--allowed-local-media-path"
            )
        try:
            parts = urlsplit(url)
            path = Path(os.path.realpath(unquote(parts.path)))
        except (OSError, ValueError):
            raise InvalidRequestError("its URL is not a valid path") from None
        if parts.netloc not in ("", "localhost") or not path.is_relative_to(self._folder):
            raise InvalidRequestError("its file is outside the folder of --allowed-local-media-path")
        return path

    def _read_file(self, path: Path) -> bytes:
        """Returns a file's bytes. It stops one byte beyond the limit, so that the caller can refuse it."""
        try:
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for a writer
                raise InvalidRequestError("its path is not that of a regular file")
            with path.open("rb") as file:
                return file.read(min(status.st_size, self._max_bytes + 1))
        except OSError as error:
            raise InvalidRequestError(f"its file cannot be read: {error.strerror}") from None
