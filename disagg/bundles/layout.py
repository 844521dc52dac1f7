"""Writes and reads a bundle's file, whose bytes and digest depend only on its tensors and metadata."""

import contextlib
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path

import xxhash

from disagg.bundles import files
from disagg.bundles.files import OpenFile
from disagg.bundles.finite import check_finite
from disagg.checkpoint.tensors import Stored
from disagg.errors import DisaggError
from disagg.protocol.desired import Bundle

NO_DIGEST = "-" * 32  # stands in the header until the bundle is finished
_BLOCK_BYTES = 1 << 20  # small enough to stay in the CPU's cache from the read to the write
_ALIGNMENT = 4096  # the header is padded, so that the first tensor starts at a multiple of this


def write(
    tensors: Mapping[str, Stored], metadata: Mapping[str, str], *, finite: bool = False
) -> tuple[Bundle, OpenFile]:
    """Copies tensors into a new bundle. One pass copies and hashes, so the digest is that of the copy.

    With `finite`, that pass also refuses NaNs and infinities.
    """
    # With the widest elements first, every tensor is aligned.
    ordered = dict(sorted(tensors.items(), key=lambda item: (-_element_bytes(item[1]), item[0])))
    header = _header(ordered, metadata)
    nbytes = len(header) + sum(stored.end - stored.start for stored in ordered.values())
    file, digest = files.create(nbytes), xxhash.xxh3_128(header)
    files.write(file, header, 0)
    buffer = memoryview(bytearray(_BLOCK_BYTES))
    with contextlib.ExitStack() as closing, files.filling(file, len(header)) as append:
        sources = {path: _open(path, closing) for path in {stored.path for stored in ordered.values()}}
        for name, stored in ordered.items():
            for start in range(stored.start, stored.end, _BLOCK_BYTES):
                block = buffer[: stored.end - start]
                _read(stored.path, sources[stored.path], block, start)
                if finite:
                    check_finite(name, stored.dtype, block)
                digest.update(block)
                append(block)
    return Bundle(digest.hexdigest(), nbytes), files.publish(file, digest.hexdigest())


def read(path: Path) -> dict[str, Stored]:
    """Returns where each tensor of a bundle lies."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(length))
    del entries["__metadata__"]
    return {
        name: Stored(
            path, entry["dtype"], tuple(entry["shape"]), *(8 + length + at for at in entry["data_offsets"])
        )
        for name, entry in entries.items()
    }


def without_digest(start: bytes) -> bytes:
    """Returns a bundle's first bytes as they are hashed: with `NO_DIGEST` in place of its digest."""
    label = files.label(NO_DIGEST)
    return start[:8] + label + start[8 + len(label) :]


def _element_bytes(stored: Stored) -> int:
    count = math.prod(stored.shape)
    # An empty tensor's element size is unknown, so assume the largest.
    return (stored.end - stored.start) // count if count else 8


def _header(tensors: Mapping[str, Stored], metadata: Mapping[str, str]) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"digest": NO_DIGEST, **dict(sorted(metadata.items()))}}
    end = 0
    for name, stored in tensors.items():
        start, end = end, end + stored.end - stored.start
        entries[name] = {"dtype": stored.dtype, "shape": stored.shape, "data_offsets": (start, end)}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    return len(text).to_bytes(8, "little") + text


def _open(path: Path, closing: contextlib.ExitStack) -> int:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        raise DisaggError(f"cannot read {path}: {error.strerror}") from None
    closing.callback(os.close, descriptor)
    return descriptor


def _read(path: Path, descriptor: int, block: memoryview, start: int) -> None:
    try:
        while block and (count := os.preadv(descriptor, [block], start)):
            block, start = block[count:], start + count
    except OSError as error:
        raise DisaggError(f"cannot read {path}: {error.strerror}") from None
    if block:
        raise DisaggError(f"{path} was truncated while it was read; try again once it is completely written")
