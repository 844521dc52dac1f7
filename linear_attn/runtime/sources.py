"""The digest by which a library of C kernels is matched with its sources.

setup.py compiles the digest into each library, and the runtime compares it when it loads one. setup.py runs
this file alone, so it imports only from the standard library.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path

RUNTIME = Path(__file__).with_name("csrc")


def headers(folder: Path) -> list[Path]:
    """Returns the headers that the C files in `folder` can include: the folder's own, and the runtime's."""
    return [*_visible(folder, "*.h"), *_visible(RUNTIME, "*.h")]


def c_files(folder: Path) -> list[Path]:
    return _visible(folder, "*.c")


def digest(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def library_digest(folder: Path) -> str:
    """Returns the digest of all that goes into the library of the C files in `folder`."""
    return digest([*c_files(folder), *headers(folder)])


def _visible(folder: Path, pattern: str) -> list[Path]:
    """Returns the files that match, in order, without the hidden ones that editors leave."""
    return sorted(file for file in folder.glob(pattern) if not file.name.startswith("."))
