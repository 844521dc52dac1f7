"""Digests by which two processes tell whether they have the same model, wherever each has its files."""

import json
from collections.abc import Callable
from pathlib import Path

import msgspec
import xxhash

from disagg.checkpoint.hub import Checkpoint
from disagg.checkpoint.tensors import Stored, stored_tensors, weight_files
from disagg.checkpoint.tokenizer_files import TEKKEN, TIKTOKEN, read_tekken, read_tiktoken, vocabulary_file
from disagg.checkpoint.vision import image_computation
from disagg.errors import DisaggError
from disagg.protocol.identity import ModelIdentity

__all__ = ["hash_weights", "identify", "weights_stamp"]

_BLOCK_BYTES = 1 << 20  # small enough to stay in the CPU's cache between the read and the hash
_LONGEST_SHOWN = 40


def identify(checkpoint: Checkpoint, weights: str | None) -> ModelIdentity:
    """Returns a checkpoint's identity. `weights` is the digest from `hash_weights`, if it is known."""
    config = checkpoint.config()
    options, images = (
        {name: _shown(value) for name, value in each.items()}
        for each in (config.computation(), image_computation(config))
    )
    tokenizer = _hash_tokenizer(checkpoint.tokenizer)
    return ModelIdentity(checkpoint.name, checkpoint.commit, options, tokenizer, weights, images)


def hash_weights(folder: Path, wanted: Callable[[], bool] = lambda: True) -> str:
    """Returns a digest of every byte of every tensor, which does not depend on how they are sharded.

    Hashing releases the GIL. Once `wanted` returns False, the other tensors are skipped, and the result is
    meaningless.
    """
    buffer, total = memoryview(bytearray(_BLOCK_BYTES)), xxhash.xxh3_128()
    tensors = stored_tensors(folder)
    digests = {
        stored: _hash_tensor(stored, buffer) for stored in sorted(tensors.values(), key=_place) if wanted()
    }
    for name, stored in sorted(tensors.items()):
        total.update(json.dumps([name, stored.dtype, stored.shape, digests.get(stored)]).encode())
    return total.hexdigest()


def weights_stamp(folder: Path) -> list[tuple[int, ...]]:
    """Returns a value that changes when a weight file is written or replaced. No weights are read."""
    return [(s.st_dev, s.st_ino, s.st_size, s.st_ctime_ns) for s in map(Path.stat, weight_files(folder))]


def _place(stored: Stored) -> tuple[Path, int]:
    return stored.path, stored.start


def _hash_tensor(stored: Stored, buffer: memoryview) -> str:
    digest = xxhash.xxh3_128()
    with stored.path.open("rb", buffering=0) as file:
        file.seek(stored.start)
        left = stored.end - stored.start
        while count := file.readinto(buffer[:left]):
            digest.update(buffer[:count])
            left -= count
    return digest.hexdigest()


def _hash_tokenizer(folder: Path) -> str | None:
    """Returns a digest of the vocabulary, the merges and the added tokens, or None without a tokenizer.

    Those give each id its meaning, which is all that the weights depend on.
    """
    if not (path := vocabulary_file(folder)):
        return None
    if path.name in (TIKTOKEN, TEKKEN):
        ranks, names = read_tiktoken(path) if path.name == TIKTOKEN else read_tekken(path)[:2]
        return xxhash.xxh3_64_hexdigest(msgspec.json.encode([sorted(ranks, key=ranks.__getitem__), names]))
    try:
        content = msgspec.json.decode(path.read_bytes(), type=_Tokenizer)
    except (OSError, msgspec.DecodeError) as error:
        raise DisaggError(f"cannot read the tokenizer in {folder}: {error}") from None
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in content.model.merges]
    added = {token.content: token.id for token in content.added_tokens}
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode([content.model.vocab, merges, added], order="sorted"))


class _Added(msgspec.Struct):
    id: int
    content: str


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]
    merges: list[str | list[str]] = []  # `tokenizers` has written a merge both as a string and as a pair


class _Tokenizer(msgspec.Struct):
    model: _Model
    added_tokens: list[_Added] = []


def _shown(value: object) -> str:
    """Returns an option's value as text. 10000.0 is written as 10000, and a long list as its digest."""
    text = json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value)
    return (
        text if len(text) <= _LONGEST_SHOWN else f"a list with digest {xxhash.xxh32_hexdigest(text.encode())}"
    )
