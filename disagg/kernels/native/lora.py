"""`LoraKernels` on csrc/lora.c. csrc/lora.h describes the layout of the factors."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple
from weakref import WeakSet

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from disagg.kernels.interface import GATED
from disagg.kernels.lora import Factors
from disagg.kernels.native.arena import PrivateArena, PrivateBlock
from disagg.kernels.native.weights import Layout, Matrices, Matrix
from linear_attn.runtime import Runtime, address

LORA_FIELDS = "3P 4l 4P 8x"  # the `struct` module's format for lora.h's `struct lora`
NO_LORA = (0,) * 11
_FACTORS = np.dtype("P,P,l,l,l,d")  # lora.h's `struct factors`
_CACHE_LINE, _FLOAT = 64, 4  # bytes
_MAX_TERMS = 1 << 18  # the max floats of lora.h's `terms`, so that they stay in the CPU's cache


class _Share(NamedTuple):
    """The rows that one section has in one packed matrix."""

    section: int
    rows: int  # the number of the section's rows, in all the matrices that are side by side
    vectors: Tensor  # the vectors that hold any of those rows, by their numbers across all panels
    lanes: Tensor  # the section's row in each lane of B's vectors, or `rows` where a lane has none


class _Strips(NamedTuple):
    """`strips` and `first_strips` of lora.h's `struct lora`."""

    fields: Tensor
    firsts: Tensor

    @classmethod
    def of(cls, shares: list[_Share], panels: int, panel_vectors: int) -> "_Strips":
        strips = []
        for number, share in enumerate(shares):
            panel, place = share.vectors // panel_vectors, share.vectors % panel_vectors
            continues = F.pad(share.vectors.diff() == 1, (1, 0)) & (place > 0)
            starts = (~continues).nonzero()[:, 0]
            counts = F.pad(starts, (0, 1), value=len(place)).diff()
            columns = panel[starts], torch.full_like(starts, number), place[starts], counts, starts
            strips.append(torch.stack(columns, 1))
        joined = torch.cat(strips)
        firsts = F.pad(joined[:, 0].bincount(minlength=panels).cumsum(0), (1, 0))
        return cls(joined[joined[:, 0].argsort(stable=True), 1:].int().contiguous(), firsts.int())


class _Slots:
    """The adapters of one packed matrix.

    The kernels find a slot's factors through `table`, which never moves. So a slot has memory only while it
    is filled, and only as much as its ranks need.
    """

    def __init__(self, shares: list[_Share], strips: _Strips, slots: int, rank: int, lanes: int) -> None:
        self.shares, self.slots, self.rank, self._strips = shares, slots, rank, strips
        self.table = np.zeros((slots + 1, len(shares)), _FACTORS)
        self.blocks: dict[int, PrivateBlock | None] = {}  # by slot
        width = rank + -rank % lanes
        self.shrunk_width = len(shares) * width
        self.first_vectors = [0, *accumulate(len(share.lanes) // lanes for share in shares)]
        self.terms_width = self.first_vectors[-1] * lanes
        pointers = self.table.ctypes.data, strips.fields.data_ptr(), strips.firsts.data_ptr()
        self.fields = *pointers, slots + 1, len(shares), width, self.first_vectors[-1]


@dataclass(frozen=True)
class AdaptedMatrix(Matrix):
    """A packed matrix with slots for adapters."""

    slots: _Slots
    sections: int  # how many entries `fill` takes for the matrices of which this is one


class NativeLora:
    def __init__(self, runtime: Runtime, panel: int, lanes: int, chunk: int) -> None:
        """`panel`, `lanes` and `chunk` are the library's PANEL, LANES and CHUNK."""
        self._runtime, self._panel, self._lanes, self._chunk = runtime, panel, lanes, chunk
        # By slot: the arena of its latest adapter, and the matrices that have been filled from that arena.
        self._arenas: dict[int, tuple[PrivateArena, WeakSet[_Slots]]] = {}
        self._selected: Tensor | None = None
        self._highest = 0  # the highest of the selected slots

    def adapt(self, matrix: Matrices, sections: Sequence[int], slots: int, rank: int) -> Matrices:
        if slots < 1 or rank < 1:
            raise ValueError(f"cannot adapt a matrix with {slots} slots of rank {rank}")
        edges = [0, *accumulate(_weight_rows(each.layout) for each in matrix)]
        if min(sections, default=0) < 1 or sum(sections) != edges[-1]:
            raise ValueError(f"sections of {list(sections)} rows do not divide a matrix of {edges[-1]}")
        return tuple(
            AdaptedMatrix(
                each.layout, each.block, self._slots(each.layout, first, sections, slots, rank), len(sections)
            )
            for each, first in zip(matrix, edges, strict=False)
        )

    def adapt_experts(self, experts: Matrices, sections: Sequence[int], slots: int, rank: int) -> Matrices:
        return self.adapt(experts, [*sections, experts[1].layout.outputs], slots, rank)

    def adapt_heads(self, matrices: Matrices, slots: int, rank: int) -> Matrices:
        return self.adapt(matrices, [matrices[0].layout.outputs], slots, rank)

    def _slots(self, layout: Layout, first: int, sections: Sequence[int], slots: int, rank: int) -> _Slots:
        """Returns empty slots for a packed matrix, whose rows start at row `first` of the sections."""
        parts = 2 if layout.activation in GATED else 1
        by_part = torch.arange(parts * layout.outputs).view(parts, -1)
        by_part = F.pad(by_part, (0, -layout.outputs % (self._panel // parts)), value=-1)
        # The weight's row in each lane of each vector of the panels, in the order of `Packer.pack`.
        own = by_part.view(parts, -1, self._panel // parts).transpose(0, 1).reshape(-1, self._lanes)
        real = (own >= 0) & (own < _weight_rows(layout))
        shares = []
        for section, (start, stop) in enumerate(pairwise([0, *accumulate(sections)])):
            rows = own + (first - start)
            inside = real & (rows >= 0) & (rows < stop - start)
            if len(vectors := inside.any(1).nonzero()[:, 0]):
                lanes = rows.where(inside, stop - start)[vectors].flatten()
                lanes = F.pad(lanes, (0, -len(lanes) % self._panel), value=stop - start)
                shares.append(_Share(section, stop - start, vectors, lanes.int()))
        strips = _Strips.of(shares, own.numel() // self._panel, self._panel // self._lanes)
        return _Slots(shares, strips, slots, rank, self._lanes)

    def fill(self, adapted: Matrices, slot: int, factors: Sequence[Factors | None]) -> None:
        matrices = [each for each in adapted if isinstance(each, AdaptedMatrix)]
        if len(matrices) != len(adapted):
            raise ValueError("this matrix has no slots for adapters")
        for each in matrices:
            _check_factors(each, slot, factors)
        for each in matrices:
            self._fill(each, slot, [factors[share.section] for share in each.slots.shares])

    def _fill(self, matrix: AdaptedMatrix, slot: int, factors: list[Factors | None]) -> None:
        """Replaces one packed matrix's factors in a slot. `factors` has an entry for each of its shares."""
        slots, experts = matrix.slots, matrix.layout.experts
        slots.table[slot] = 0
        slots.blocks[slot] = None
        arena = self._arena(slots, slot)
        given = {number: each for number, each in enumerate(factors) if each}
        if not given:
            return
        # The tensors lie in the order in which a product reads them, so each one's prefetches start the next.
        packed: list[Tensor] = []
        for number, each in given.items():
            packed += self._pack_a(each.a, experts), self._pack_b(each.b, experts, slots.shares[number])
        offsets = [0, *accumulate(each.nbytes + -each.nbytes % _CACHE_LINE for each in packed)]
        block = slots.blocks[slot] = arena.take(offsets[-1])
        for offset, tensor in zip(offsets, packed, strict=False):
            block.write(offset, tensor)
        addresses = (block.address + offset for offset in offsets)
        for number, each in given.items():
            a, b, rank = next(addresses), next(addresses), each.a.shape[-2]
            first, stop = slots.first_vectors[number : number + 2]
            slots.table[slot, number] = a, b, stop - first, first, rank + rank % 2, each.scale

    def _arena(self, matrix: _Slots, slot: int) -> PrivateArena:
        """Returns the arena for a matrix's new factors in a slot.

        An arena reuses no memory. So a slot gets a new one when a matrix is filled for the second time, and
        the old one is unmapped once all its blocks have been replaced.
        """
        if slot not in self._arenas or matrix in self._arenas[slot][1]:
            self._arenas[slot] = PrivateArena(), WeakSet()
        arena, filled = self._arenas[slot]
        filled.add(matrix)
        return arena

    def _pack_a(self, a: Tensor, experts: int) -> Tensor:
        rank, inputs = a.shape[-2:]
        width = min(rank + rank % 2, self._lanes)
        pairs = _as_pairs(F.pad(a.bfloat16(), (0, -inputs % self._chunk, 0, -rank % width)))
        return pairs.view(experts, -1, width, pairs.shape[-1]).mT.contiguous()

    def _pack_b(self, b: Tensor, experts: int, share: _Share) -> Tensor:
        pairs = _as_pairs(F.pad(b.bfloat16(), (0, b.shape[-1] % 2, 0, 1))).index_select(-2, share.lanes)
        return pairs.view(experts, -1, self._lanes, pairs.shape[-1]).mT.contiguous()

    def select(self, slots: Tensor | None) -> None:
        if slots is not None:
            address("the rows' slots", slots, slots.numel(), dtype=torch.int32)
            self._highest = int(slots.numpy().view(np.uint32).max(initial=0))
        self._selected = slots

    def fields(self, matrix: Matrix, count: int, heads: int = 1) -> tuple[tuple[int, ...], Tensor | None]:
        """Returns the fields of `struct lora` for a product of `count` rows, and the scratch that they name.

        The caller must hold the scratch until its kernel has returned.
        """
        if self._selected is None or not isinstance(matrix, AdaptedMatrix):
            return NO_LORA, None
        slots = matrix.slots
        if self._selected.numel() < count:
            raise ValueError(f"{self._selected.numel()} rows have a selected slot, but the input has {count}")
        if self._highest > slots.slots:
            raise ValueError(f"the rows' slots must be from 0 to {slots.slots}")
        shrunk_floats = count * heads * slots.shrunk_width
        terms_floats = count * slots.terms_width if count * slots.terms_width <= _MAX_TERMS else 0
        scratch = self._runtime.empty(1, shrunk_floats + terms_floats + 2 * count + 1)
        shrunk = scratch.data_ptr()
        terms = shrunk + _FLOAT * shrunk_floats
        indices = terms + _FLOAT * terms_floats
        return (*slots.fields, self._selected.data_ptr(), shrunk, terms_floats and terms, indices), scratch


def _weight_rows(layout: Layout) -> int:
    """Returns the rows of the weight that was packed. Of an fp32 matrix, the first third takes the term."""
    if layout.fp32:
        return layout.outputs // 3
    return layout.outputs * (2 if layout.activation in GATED else 1)


def _as_pairs(values: Tensor) -> Tensor:
    return values.detach().contiguous().view(torch.int32)


def _check_factors(matrix: AdaptedMatrix, slot: int, factors: Sequence[Factors | None]) -> None:
    """Raises ValueError unless the matrix has this slot, and the factors fit its sections."""
    slots, layout = matrix.slots, matrix.layout
    if not 1 <= slot <= slots.slots:
        raise ValueError(f"the slot must be from 1 to {slots.slots}, not {slot}")
    if len(factors) != matrix.sections:
        raise ValueError(f"the matrix has {matrix.sections} sections, not {len(factors)}")
    for share in slots.shares:
        if not (each := factors[share.section]):
            continue
        a, b = ((1, *tensor.shape) if tensor.ndim == 2 else tuple(tensor.shape) for tensor in each[:2])
        rank = a[1] if len(a) == 3 else 0
        wanted = (layout.experts, rank, layout.inputs), (layout.experts, share.rows, rank)
        if (a, b) != wanted or not 1 <= rank <= slots.rank:
            raise ValueError(
                f"factors {list(each.a.shape)} and {list(each.b.shape)} do not fit {layout.experts} matrices "
                f"[{share.rows}, {layout.inputs}] with a rank of at most {slots.rank}"
            )
