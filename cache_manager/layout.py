"""The byte layout of a cache's buffer, which holds the blocks of one group after another."""

import operator
import sys
from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from math import prod

from cache_manager.groups import PAGES, SLOTS, Groups

_ALIGNMENT = 64
# If every layer has a window, a page takes none of the budget, but its number still costs the manager memory.
_MAX_EMPTY_PAGES = 1 << 20
_ITEM_BYTES = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1}


def _item_bytes(dtype: str) -> int:
    if dtype not in _ITEM_BYTES:
        raise ValueError(f"dtype must be one of the strings {', '.join(_ITEM_BYTES)}, not {dtype!r}")
    return _ITEM_BYTES[dtype]


def aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


@dataclass(frozen=True)
class StateSpec:
    """One tensor of a sequence's recurrent state, such as a layer's convolution window."""

    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * _item_bytes(self.dtype)


@dataclass(frozen=True)
class PartSpec:
    """What some layers of one shape cache for their tokens, such as K and V, a latent or an indexer's keys.

    In a page the part is [head][layer][tensor][entries * head_dim], with `page_size / every` entries.
    """

    num_layers: int
    num_heads: int
    head_dim: int
    tensors: int = 2  # how many tensors a layer caches: K and V are two, and a latent is one
    every: int = 1  # the part has one entry for each `every` tokens
    window: int = 0  # if positive, the part is kept only for that many of the latest tokens
    dtype: str = ""  # by default, the layout's


@dataclass(frozen=True)
class CacheLayout:
    """The shape of one block of each group: a page, a state slot, and a page of each window.

    The first three fields describe attention layers that keep K and V for every token, and `parts` whatever
    else is kept for tokens. Each group's page holds its parts one after another. K and V are
    [kv_head][layer][K, V][page_size * head_dim], where the last axis is [token][dim]. When `packed`, it is
    [dim / 2][token][2] for K and [token / 2][dim][2] for V, the order that paired dot product instructions
    want. A slot is `states` back to back.
    """

    num_layers: int  # attention layers only
    num_kv_heads: int
    head_dim: int
    page_size: int = 16
    dtype: str = "bfloat16"
    packed: bool = False
    states: tuple[StateSpec, ...] = ()
    parts: tuple[PartSpec, ...] = ()

    def __post_init__(self) -> None:
        parts = self.all_parts
        sizes = [size for p in parts for size in (p.num_layers, p.num_heads, p.head_dim, p.tensors, p.window)]
        if self.page_size < 1 or min(sizes) < 0:
            raise ValueError(f"page_size must be positive, and no size negative: {self}")
        if uneven := [part.every for part in parts if part.every < 1 or self.page_size % part.every]:
            raise ValueError(f"page_size must be a multiple of the {uneven[0]} tokens that a part pools")
        if not any(self.block_bytes):
            raise ValueError("a layout needs attention layers or states")
        if self.packed and (self.page_size % 2 or any(part.head_dim % 2 for part in parts)):
            raise ValueError("a packed layout needs an even page_size and head_dim")
        if len({state.name for state in self.states}) < len(self.states):
            raise ValueError("two states have the same name")
        _check_aligned([(f"state {state.name!r}", state.dtype, state.nbytes) for state in self.states])
        for window in (0, *self.groups.windows):
            page = [(str(part), part.dtype, self.part_bytes(part)) for part in parts if part.window == window]
            _check_aligned(page * 2)  # two pages in a row, so that the second page's start is checked too

    @cached_property
    def all_parts(self) -> tuple[PartSpec, ...]:
        """The part that the first three fields describe, and then `parts`, each with its dtype filled in."""
        parts = PartSpec(self.num_layers, self.num_kv_heads, self.head_dim), *self.parts
        return tuple(replace(part, dtype=part.dtype or self.dtype) for part in parts)

    @cached_property
    def groups(self) -> Groups:
        windows = sorted({part.window for part in self.parts} - {0})
        return Groups(self.page_size, bool(self.states), tuple(windows))

    def head_bytes(self, part: PartSpec) -> int:
        """Returns the bytes of a page that one head takes, over all of a part's layers."""
        items = part.num_layers * part.tensors * self.page_size // part.every * part.head_dim
        return items * _item_bytes(part.dtype or self.dtype)

    def part_bytes(self, part: PartSpec) -> int:
        return part.num_heads * self.head_bytes(part)

    @cached_property
    def block_bytes(self) -> tuple[int, ...]:
        """The size of one block of each group."""
        page, *windows = (
            sum(self.part_bytes(part) for part in self.all_parts if part.window == window)
            for window in (0, *self.groups.windows)
        )
        return page, aligned(sum(state.nbytes for state in self.states)), *windows

    @property
    def page_bytes(self) -> int:
        return self.block_bytes[PAGES]

    @property
    def slot_bytes(self) -> int:
        return self.block_bytes[SLOTS]

    def offsets(self, *counts: int) -> list[int]:
        """Returns where each group's blocks start, and then the end, in a buffer with `counts` blocks."""
        return block_offsets(self.block_bytes, counts)

    def slot_offset(self, num_pages: int) -> int:
        """Returns the byte offset of the first slot, in a buffer with `num_pages` pages."""
        return aligned(num_pages * self.page_bytes)

    def nbytes(self, num_pages: int, num_slots: int = 0, *window_pages: int) -> int:
        return self.offsets(num_pages, num_slots, *window_pages)[-1]

    def prefix_bytes(self, tokens: int) -> int:
        """Returns the bytes that a sequence holds after `tokens` tokens, which are also those handed off."""
        return sum(map(operator.mul, self.groups.blocks_for(tokens), self.block_bytes))

    def split(
        self,
        budget_bytes: int,
        *,
        tokens_per_sequence: int = 2048,
        max_slots: int | None = None,
        chunk: int = 512,
    ) -> tuple[int, ...]:
        """Returns how many blocks of each group fit a budget: (pages, slots), and then each window's pages.

        `split_budget` describes the ratio.
        """
        return split_budget(
            self.groups, self.block_bytes, budget_bytes, tokens_per_sequence, max_slots, chunk
        )


def block_offsets(block_bytes: Sequence[int], counts: Sequence[int]) -> list[int]:
    """Returns where each group's blocks start in one buffer, and then the buffer's size."""
    if len(counts) != len(block_bytes):
        raise ValueError(f"the cache has {len(block_bytes)} groups, and {len(counts)} counts were given")
    return [
        *accumulate(map(operator.mul, block_bytes, counts), lambda at, size: aligned(at + size), initial=0)
    ]


def split_budget(
    groups: Groups,
    block_bytes: Sequence[int],
    budget_bytes: int,
    tokens_per_sequence: int,
    max_slots: int | None = None,
    chunk: int = 0,
) -> tuple[int, ...]:
    """Returns how many blocks of each group fit a budget, in a ratio at which all run out together.

    Each sequence is counted as `tokens_per_sequence` tokens, with two slots and two of each window: its own,
    and a cached one. If the budget allows, a window gets at least the pages with which a sequence of any
    length is computed in chunks of `chunk` tokens. Pages that take no memory are as many as could be used.
    """
    if tokens_per_sequence < 1 or (groups.stateful and max_slots is not None and max_slots < 1):
        raise ValueError("tokens_per_sequence and max_slots must be positive")
    page_bytes, slot_bytes = block_bytes[PAGES], block_bytes[SLOTS]
    if budget_bytes < (least := block_offsets(block_bytes, [1] * len(block_bytes))[-1]):
        raise ValueError(f"{budget_bytes} bytes hold no sequence: the least is {least}")
    pages = groups.pages_for(tokens_per_sequence)
    windows = [min(pages, 2 * groups.pages_for(window)) for window in groups.windows]
    sequence_bytes = block_offsets(block_bytes, [pages, 2, *windows])[-1]
    slots = 0
    if slot_bytes:
        slots = max(1, 2 * budget_bytes // sequence_bytes)
        slots = min(slots, max_slots or slots)
    if not page_bytes and not windows:
        return slots * pages, slots

    def largest(counts_for: Callable[[int], list[int]]) -> list[int]:
        """Returns `counts_for(n)` for the largest n at which those blocks fit the budget, or else for 1."""
        fitting = bisect(
            range(1, min(budget_bytes * pages, sys.maxsize)),
            budget_bytes,
            key=lambda n: block_offsets(block_bytes, counts_for(n))[-1],
        )
        return counts_for(max(1, fitting))

    even = largest(lambda n: [n, slots, *[n] * len(windows)])[PAGES]
    fewest = [min(even, groups.peak_pages(window, chunk)) for window in groups.windows]
    counts = largest(lambda n: [n, slots, *map(max, fewest, [n * count // pages for count in windows])])
    if not page_bytes:
        counts[PAGES] = max(pages, min(counts[PAGES], _MAX_EMPTY_PAGES))
    return tuple(counts)


def _check_aligned(tensors: list[tuple[str, str, int]]) -> None:
    """Raises unless each (name, dtype, bytes) starts at a multiple of its item size, laid back to back."""
    offset = 0
    for name, dtype, nbytes in tensors:
        if nbytes and offset % _item_bytes(dtype):
            raise ValueError(f"{name} would be misaligned: list the widest dtypes first")
        offset += nbytes
