"""Finds which of a checkpoint's modules to read as the embedding, and which as the LM head."""

import functools
from typing import NamedTuple

from disagg.checkpoint.config import Config
from disagg.checkpoint.tensors import Stored

HEAD = "lm_head"
_CODES = ("weight", "qweight", "weight_packed")  # a matrix in any format has one of these tensors
_BLOCK_BYTES = 1 << 20


class Tables(NamedTuple):
    """The names of the modules that hold the embedding and the LM head."""

    embedding: str
    head: str

    @property
    def tied(self) -> bool:
        return self.embedding == self.head


def find_tables(config: Config, tensors: dict[str, Stored]) -> Tables:
    """Returns the modules to read as the embedding and the head. With no `tensors`, the config decides.

    As in transformers, `tie_word_embeddings` lets either table stand in for the other where only one is
    stored. Two stored tables are both used, unless they are equal.
    """
    apart = Tables(config.family.embedding, HEAD)
    if not config.flag("tie_word_embeddings"):
        return apart
    has_embedding, has_head = (any(f"{module}.{last}" in tensors for last in _CODES) for module in apart)
    if has_head and not has_embedding:
        return Tables(HEAD, HEAD)
    if has_head and not _equal(*(_parts(module, tensors) for module in apart)):
        return apart
    return Tables(apart.embedding, apart.embedding)


def _parts(module: str, tensors: dict[str, Stored]) -> dict[str, Stored]:
    prefix = f"{module}."
    return {name.removeprefix(prefix): each for name, each in tensors.items() if name.startswith(prefix)}


def _equal(first: dict[str, Stored], second: dict[str, Stored]) -> bool:
    changed = tuple(each.path.stat().st_ctime_ns for each in (*first.values(), *second.values()))
    return first.keys() == second.keys() and all(
        _same_when_cached(first[name], second[name], changed) for name in first
    )


@functools.lru_cache(16)
def _same_when_cached(first: Stored, second: Stored, _changed: tuple[int, ...]) -> bool:
    """Caches `same_tensor`. `_changed` has the files' change times, so a rewritten file is compared again."""
    return same_tensor(first, second)


def same_tensor(first: Stored, second: Stored) -> bool:
    """Returns whether two stored tensors are equal, byte for byte."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    with first.path.open("rb") as one, second.path.open("rb") as other:
        one.seek(first.start)
        other.seek(second.start)
        counts = (min(_BLOCK_BYTES, first.end - at) for at in range(first.start, first.end, _BLOCK_BYTES))
        return all(one.read(count) == other.read(count) for count in counts)
