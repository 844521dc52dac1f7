"""Which heads a tensor-parallel rank holds, and where their bytes lie in a page or a slot."""

from collections.abc import Sequence
from typing import NamedTuple


class Run(NamedTuple):
    """Adjacent heads of equal size. A page or slot is a list of runs, of which a rank holds its share."""

    heads: int  # the number of heads in the whole model
    head_bytes: int


class Piece(NamedTuple):
    """A range of bytes of a page or slot, which one rank reads from a rank of another worker."""

    source_rank: int
    source_offset: int
    offset: int
    nbytes: int


def divisible(heads: int, size: int) -> bool:
    """Returns whether `size` ranks can split the heads evenly, or replicate each head evenly."""
    return heads % size == 0 or size % heads == 0


def share(heads: int, rank: int, size: int) -> range:
    """Returns the heads that a rank holds. With fewer heads than ranks, neighbouring ranks hold the same."""
    first = rank * heads // size
    return range(first, first + max(1, heads // size))


def pieces(runs: Sequence[tuple[int, int]], source_size: int, rank: int, size: int) -> list[Piece]:
    """Returns what `rank` of `size` reads to fill a page or slot from a worker of `source_size` ranks."""
    found: list[Piece] = []
    source_base = offset = 0
    for heads, head_bytes in runs:
        replicas = max(1, source_size // heads)
        for head in share(heads, rank, size):
            source = head * source_size // heads + rank * source_size // size % replicas
            at = source_base + share(heads, source, source_size).index(head) * head_bytes
            last = found[-1] if found else None
            if last and last.source_rank == source and last.source_offset + last.nbytes == at:
                found[-1] = last._replace(nbytes=last.nbytes + head_bytes)
            else:
                found.append(Piece(source, at, offset, head_bytes))
            offset += head_bytes
        source_base += len(share(heads, 0, source_size)) * head_bytes
    return found
