"""The parts of a model's cache. Layers declare them, and the layout of the cache follows from them alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from torch import Tensor

from cache_manager import CacheLayout, KVPool, PartSpec, StateSpec
from disagg.errors import DisaggError
from disagg.kernels.interface import Kernels
from disagg.models.parallel.heads import Heads
from disagg.models.parallel.sharding import Run


class Kept(NamedTuple):
    """The rule for how long a part is kept. The default keeps an entry for every token."""

    every: int = 1  # the part has one entry for each `every` tokens
    window: int = 0  # if positive, only the entries of that many latest tokens are kept
    latest: bool = False  # the part is a state: one entry, which each token overwrites


LATEST = Kept(latest=True)


@dataclass(eq=False)
class Part:
    """One tensor that a layer keeps in the cache. Another layer that is given the part may read it too."""

    name: str
    kept: Kept
    # This rank's shape of one entry. Unless the part is a state, that is (heads, tensors, head_dim), where K
    # and V are two tensors.
    shape: tuple[int, ...]
    # The heads that an entry's elements belong to, in memory order. Workers with different tensor-parallel
    # sizes need them to exchange blocks.
    order: Sequence[Heads]
    dtype: str = ""  # by default, that of `--kv-cache-dtype`
    # The part's view of the pool, once one is attached: `KVPool.state` for a state, or else `KVPool.layer`.
    tensor: Tensor = field(init=False, repr=False)


def _place(part: Part) -> tuple[int, ...]:
    """Returns the key by which parts are sorted in a block.

    A group's parts are adjacent, and its fp32 parts go first, so that they are aligned. Pooled and narrower
    entries follow the others, so that `Parts.layout` can join the like parts of all layers.
    """
    width = 0 if part.kept.latest else part.shape[2]
    return part.kept.window, part.dtype != "float32", part.kept.every, -width


class Parts:
    """All the parts that a model's layers have declared, on one rank."""

    def __init__(self, page_size: int, dtype: str, kernels: Kernels[Any, Any]) -> None:
        self._page_size, self._dtype, self._kernels = page_size, dtype, kernels
        self._paged: list[Part] = []
        self._states: list[Part] = []

    def add(self, part: Part) -> Part:
        part.dtype = part.dtype or self._dtype
        if self._page_size % part.kept.every:
            raise DisaggError(f"this model needs a page size that is a multiple of {part.kept.every}")
        if not part.kept.latest and self._kernels.packed_kv and (self._page_size % 2 or part.shape[2] % 2):
            raise DisaggError(f"the {self._kernels.name} kernels need an even page size and head_dim")
        parts = self._states if part.kept.latest else self._paged
        parts.append(part)
        parts.sort(key=_place)
        return part

    def layout(self) -> tuple[CacheLayout, list[list[Run]]]:
        """Returns this rank's cache layout, and the `Run`s of one block of each group of the whole model."""
        states = tuple(StateSpec(part.name, part.shape, part.dtype) for part in self._states)
        # Layers are joined by the whole model's heads, so every tensor-parallel size has the same runs.
        alike = groupby(
            self._paged, key=lambda part: (part.kept, part.shape, part.dtype, part.order[0].total)
        )
        joined = [
            (PartSpec(len([*layers]), heads, dim, tensors, kept.every, kept.window, dtype), total)
            for (kept, (heads, tensors, dim), dtype, total), layers in alike
        ]
        specs = tuple(spec for spec, _ in joined)
        # Latents and an indexer's keys have one order in every kernel set, so pages of those alone are plain.
        packed = self._kernels.packed_kv and {spec.tensors for spec in specs} != {1}
        layout = CacheLayout(0, 0, 0, self._page_size, self._dtype, packed, states, specs)
        page, *windows = (
            [Run(total, layout.head_bytes(spec)) for spec, total in joined if spec.window == window]
            for window in (0, *layout.groups.windows)
        )
        slot = [
            Run(heads.total, heads.width * state.nbytes // math.prod(state.shape))
            for part, state in zip(self._states, states, strict=True)
            for heads in part.order
        ]
        return layout, [page, slot, *windows]

    def attach(self, pool: KVPool) -> None:
        """Points every part's `tensor` at its place in `pool`, which must have this `layout`."""
        for layer, part in enumerate(self._paged):
            part.tensor = pool.layer(layer)
        for part in self._states:
            part.tensor = pool.state(part.name)
