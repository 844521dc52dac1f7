"""`LoraKernels` in plain torch: the reference for the other sets."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from disagg.kernels.interface import Activation
from disagg.kernels.lora import Factors


class Slots:
    """The factors in each slot of one matrix, with the rows of the matrix that they change."""

    def __init__(self, sections: Sequence[int], count: int) -> None:
        stops = accumulate(sections)
        self.rows = [slice(stop - size, stop) for size, stop in zip(sections, stops, strict=True)]
        self.filled: list[list[tuple[slice, Factors]]] = [[] for _ in range(1 + count)]


class Matrix(NamedTuple):
    weight: Tensor  # [outputs, inputs], or with a leading axis of heads
    bias: Tensor | None
    activation: Activation | None
    slots: Slots | None = None


Experts = list[tuple[Matrix, Matrix]]  # each expert's up and down projections


class TorchLora:
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._selected: Tensor | None = None

    def adapt(self, matrix: Matrix, sections: Sequence[int], slots: int, rank: int) -> Matrix:
        return matrix._replace(slots=Slots(sections, slots))

    def adapt_experts(self, experts: Experts, sections: Sequence[int], slots: int, rank: int) -> Experts:
        return [
            (self.adapt(up, sections, slots, rank), self.adapt(down, [len(down.weight)], slots, rank))
            for up, down in experts
        ]

    def adapt_heads(self, matrices: Matrix, slots: int, rank: int) -> Matrix:
        return self.adapt(matrices, [matrices.weight.shape[1]], slots, rank)

    def fill(self, adapted: Matrix | Experts, slot: int, factors: Sequence[Factors | None]) -> None:
        if isinstance(adapted, list):
            for index, (up, down) in enumerate(adapted):
                own = [each and Factors(each.a[index], each.b[index], each.scale) for each in factors]
                self.fill(up, slot, own[:-1])
                self.fill(down, slot, own[-1:])
            return
        assert adapted.slots
        adapted.slots.filled[slot] = [
            (rows, Factors(self._copy(each.a), self._copy(each.b), each.scale))
            for rows, each in zip(adapted.slots.rows, factors, strict=True)
            if each
        ]

    def select(self, slots: Tensor | None) -> None:
        self._selected = slots

    def add_products(self, y: Tensor, x: Tensor, matrix: Matrix, chosen: Tensor | None = None) -> None:
        """Adds each row's term to y, the product of x and the plain matrix. Both may have an axis of heads.

        `chosen` says which of the selected rows those are, if they are not all.
        """
        for rows, columns, (a, b, scale) in self._terms(matrix, len(x), chosen):
            narrow = torch.einsum("t...i,...ri->t...r", x[rows].float(), a.float())
            term = torch.einsum("t...r,...or->t...o", narrow, b.float())
            y[rows, ..., columns] = (y[rows, ..., columns] + scale * term).to(y.dtype)

    def add_rows(self, y: Tensor, tokens: Tensor, table: Matrix) -> None:
        """Adds each token's term to y, the tokens' rows of the plain table, which has one section."""
        for rows, _, (a, b, scale) in self._terms(table, len(tokens), None):
            y[rows] += scale * (b[tokens[rows]].float() @ a.float())

    def _terms(
        self, matrix: Matrix, count: int, chosen: Tensor | None
    ) -> list[tuple[Tensor, slice, Factors]]:
        """Returns the batch's rows, the outputs and the factors of each section in each selected slot."""
        if not matrix.slots or self._selected is None:
            return []
        slots = self._selected[:count] if chosen is None else self._selected[chosen]
        return [
            (torch.where(slots == slot)[0], outputs, factors)
            for slot in slots.unique().tolist()
            for outputs, factors in matrix.slots.filled[slot]
        ]

    def _copy(self, factor: Tensor) -> Tensor:
        return factor.to(self._device, self._dtype, copy=True, memory_format=torch.contiguous_format)
