"""The Triton set's `LoraKernels`: the slots of adapted matrices. low_rank.py has the kernels."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from disagg.kernels.lora import Factors
from disagg.kernels.triton.low_rank import RANK_STEP, Shrunk, add_embedding_terms, shrink
from disagg.kernels.triton.pairs import Choices
from disagg.kernels.triton.tiles import Card
from disagg.kernels.triton.weights import Matrix, SlotFactors


class TritonLora:
    """Gives matrices their slots, fills those, and keeps the slot of each row for the products."""

    def __init__(self, dtype: torch.dtype, device: torch.device, card: Card) -> None:
        self._dtype, self._device, self._card = dtype, device, card
        self._slots: Tensor | None = None
        self.slot_bytes = 0  # of all the slots of all adapted matrices

    def adapt(
        self, matrix: Matrix | list[Matrix], sections: Sequence[int], slots: int, rank: int
    ) -> Matrix | list[Matrix]:
        adapted = self._adapt(matrix if isinstance(matrix, list) else [matrix], sections, slots, rank)
        return adapted if isinstance(matrix, list) else adapted[0]

    def adapt_experts(
        self, experts: tuple[Matrix, Matrix], sections: Sequence[int], slots: int, rank: int
    ) -> tuple[Matrix, Matrix]:
        up, down = self._adapt(experts, [*sections, experts[1].rows], slots, rank)
        return up, down

    def adapt_heads(self, matrices: Matrix, slots: int, rank: int) -> Matrix:
        return self._adapt([matrices], [matrices.rows], slots, rank)[0]

    def _adapt(self, parts: Sequence[Matrix], sections: Sequence[int], slots: int, rank: int) -> list[Matrix]:
        """Adapts matrices whose rows, one matrix after another, `sections` divides."""
        if sum(sections) != (rows := sum(part.rows for part in parts)):
            raise ValueError(f"sections of {list(sections)} rows do not divide a matrix of {rows}")
        rank += -rank % RANK_STEP.value
        adapted, first = [], 0
        for part in parts:
            bounds, sources = [], []
            for index, (size, end) in enumerate(zip(sections, accumulate(sections), strict=True)):
                start = end - size
                low, high = max(start, first), min(end, first + part.rows)
                if low < high:
                    bounds.append(low - first)
                    sources.append((index, slice(low - start, high - start)))
            dtype = self._dtype if part.is_quantized else part.weight.dtype
            a = self._zeros((slots, part.experts, len(bounds), rank, part.inputs), dtype)
            b = self._zeros((slots, part.experts, part.rows, rank), dtype)
            ranks = self._zeros((1 + slots,), torch.int32)
            adapted.append(part._replace(factors=SlotFactors(a, b, ranks, tuple(bounds), tuple(sources))))
            first += part.rows
        return adapted

    def _zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        zeros = torch.zeros(shape, dtype=dtype, device=self._device)
        self.slot_bytes += zeros.nbytes
        return zeros

    def fill(self, adapted: Matrix | Sequence[Matrix], slot: int, factors: Sequence[Factors | None]) -> None:
        """Queues the copies of a slot's factors behind the steps that were launched, and does not wait."""
        for part in [adapted] if isinstance(adapted, Matrix) else adapted:
            assert part.factors
            if not 0 < slot <= len(part.factors.a):
                raise ValueError(f"an adapter's slot must be from 1 to {len(part.factors.a)}, not {slot}")
            self._fill(part.factors, slot, factors)

    def _fill(self, held: SlotFactors, slot: int, factors: Sequence[Factors | None]) -> None:
        rank = max((each.a.shape[-2] for index, _ in held.sources if (each := factors[index])), default=0)
        if rank > held.b.shape[-1]:
            raise ValueError(f"factors of rank {rank} do not fit slots of rank {held.b.shape[-1]}")
        if rank:
            a, b = self._staging(held.a), self._staging(held.b)
            for section, (first, (index, rows)) in enumerate(zip(held.bounds, held.sources, strict=True)):
                if each := factors[index]:
                    own_rank, end = each.a.shape[-2], first + rows.stop - rows.start
                    a[:, section, :own_rank] = each.a
                    b[:, first:end, :own_rank] = each.b[..., rows, :].float() * each.scale
            # Other adapters' rows multiply `b` by zeros, which only a finite number leaves at zero.
            b.nan_to_num_()
            held.a[slot - 1].copy_(a, non_blocking=True)
            held.b[slot - 1].copy_(b, non_blocking=True)
        held.ranks[slot].fill_(rank)

    def _staging(self, slots: Tensor) -> Tensor:
        """Returns zeros for one slot, in host memory that torch reuses only once a copy from it has ended."""
        return torch.zeros(slots.shape[1:], dtype=slots.dtype, pin_memory=self._device.type == "cuda")

    def select(self, slots: Tensor | None) -> None:
        self._slots = slots

    def shrink(
        self, x: Tensor, matrix: Matrix, pairs: int, choices: Choices | None, top_k: int
    ) -> Shrunk | None:
        """Starts the adapters' terms of a product, in which each token has `top_k` pairs, if it has any."""
        if matrix.factors is None or self._slots is None:
            return None
        return shrink(x, matrix, _for_rows(self._slots, pairs // top_k), pairs, choices, self._card)

    def add_to_embeddings(self, rows: Tensor, tokens: Tensor, table: Matrix) -> None:
        """Adds the adapters' terms, if `table` has any, to the tokens' fp32 `rows` of it."""
        if table.factors is None or self._slots is None:
            return
        if len(table.factors.bounds) > 1:
            raise ValueError("a table of embeddings must be adapted as one section")
        add_embedding_terms(rows, tokens, _for_rows(self._slots, len(rows)), table.factors)


def _for_rows(slots: Tensor, rows: int) -> Tensor:
    """Returns the slots of the first `rows` rows. Raises if a kernel would read beyond the end of `slots`."""
    if len(slots) < rows:
        raise ValueError(f"adapters were selected for {len(slots)} rows, and the input has {rows}")
    return slots if len(slots) == rows else slots[:rows]
