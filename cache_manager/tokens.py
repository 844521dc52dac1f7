"""Tokens as bytes: the prefix cache's exact keys, and digests that name its pages to other processes."""

import functools
import struct
from collections.abc import Iterable, Sequence
from hashlib import blake2b

TOKEN_BYTES = 8
_NOT_TOKENS = "tokens must be a sequence of 64-bit integers"


def checked(tokens: Iterable[int]) -> list[int]:
    """Returns the tokens as a new list of Python ints. Raises `TypeError` unless all are 64-bit integers."""
    try:
        listed = tokens if isinstance(tokens, (list, tuple)) else list(tokens)
        codec = _codec(len(listed))
        return [*codec.unpack(codec.pack(*listed))]
    except (TypeError, struct.error) as error:
        raise TypeError(f"{_NOT_TOKENS}: {error}") from None


def pack(tokens: Sequence[int]) -> bytes:
    """Returns the tokens as bytes, for use as a key of the prefix cache.

    Python hashes bytes with a secret key, unlike tuples, so a client cannot cause hash collisions.
    """
    try:
        return _codec(len(tokens)).pack(*tokens)
    except struct.error as error:
        raise TypeError(f"{_NOT_TOKENS}: {error}") from None


@functools.lru_cache(128)
def _codec(count: int) -> struct.Struct:
    return struct.Struct(f"<{count}q")


def unpack(data: bytes) -> list[int]:
    return list(_codec(len(data) // TOKEN_BYTES).unpack(data))


def salt_digest(salt: str) -> bytes:
    return blake2b(salt.encode(errors="surrogatepass"), digest_size=16, person=b"salt").digest()


def chain(previous: bytes, page: bytes) -> bytes:
    """Returns a page's digest, from the previous page's (or the salt's) digest and its own packed tokens."""
    return blake2b(previous + page, digest_size=16).digest()


def snapshot_digest(last_page: bytes, tail: Sequence[int]) -> bytes:
    """Returns a snapshot's exact digest, from the digest of its last whole page and the tokens after it."""
    return blake2b(last_page + pack(tail), digest_size=16, person=b"state").digest()


def window_digest(page: bytes, window: int) -> bytes:
    """Returns the name of a page of a window's group, from the digest of the same tokens' ordinary page."""
    return page + window.to_bytes(4, "little")


def window_of(digest: bytes) -> int:
    """Returns the window of a `window_digest`, or 0 for any other digest."""
    return int.from_bytes(digest[16:], "little")


def page_digests(tokens: Sequence[int], page_size: int, salt: str = "") -> list[bytes]:
    """Returns a digest for each whole page, of the salt and of all tokens up to the page's end.

    These are the digests by which a `CacheEvent` names pages.
    """
    if page_size < 1:
        raise ValueError(f"page_size must be positive, not {page_size}")
    data, step = pack(tokens), page_size * TOKEN_BYTES
    digests = [salt_digest(salt)]
    for start in range(0, len(data) - step + 1, step):
        digests.append(chain(digests[-1], data[start : start + step]))
    return digests[1:]
