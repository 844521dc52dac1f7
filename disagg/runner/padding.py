"""Batches of a few fixed shapes in one flat buffer, so a graph finds each input where it was captured."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from disagg.kernels.interface import Batch

__all__ = ["Shape", "graph_shapes"]

_FIELDS = ("tokens", "positions", "sequences", "starts", "lengths", "slots", "fresh")
# Beyond the last, the card is busy for longer than Python takes to launch the kernels one by one.
_PREFILL_ROWS = (16, 32, 64, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)


class Shape(NamedTuple):
    """The buffer holds the `_FIELDS`, then the page table.

    That is stored a column at a time, so a step copies only as much as its longest sequence needs.
    """

    longest: int
    rows: int
    sequences: int

    @staticmethod
    def of(batch: Batch) -> "Shape":
        return Shape(batch.longest, batch.tokens.shape[0], batch.lengths.shape[0])

    def holds(self, other: "Shape") -> bool:
        return self.longest >= other.longest and self.rows >= other.rows and self.sequences >= other.sequences

    def size(self, pages: int) -> int:
        """Of a buffer for sequences of up to so many pages."""
        return self._places()[1] + pages * self.sequences

    def pack(self, batch: Batch | None) -> NDArray[np.int32]:
        """A batch on the host, padded to this shape. None is nothing but padding."""
        places, table = self._places()
        flat = np.zeros(table + self.sequences * (batch.page_table.shape[1] if batch else 1), np.int32)
        flat[places["positions"]] = -1
        if batch:
            flat[places["starts"]] = batch.tokens.shape[0]
            for name, place in places.items():
                values = getattr(batch, name).numpy()
                flat[place][: len(values)] = values
            columns = batch.page_table.numpy().T
            flat[table:].reshape(-1, self.sequences)[:, : columns.shape[1]] = columns
        return flat

    def view(self, flat: Tensor) -> Batch:
        places, table = self._places()
        pages = (flat.shape[0] - table) // self.sequences
        columns = flat[table : table + pages * self.sequences].view(pages, self.sequences)
        fields = {name: flat[place] for name, place in places.items()}
        return Batch(**fields, page_table=columns.T, longest=self.longest)

    def _places(self) -> tuple[dict[str, slice], int]:
        """Each field's, and the table's. All are aligned: Triton compiles anew for an unaligned pointer."""
        sizes = [self.rows] * 3 + [self.sequences + 1] + [self.sequences] * 3
        *firsts, table = accumulate((-(-size // 4) * 4 for size in sizes), initial=0)
        places = (slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))
        return dict(zip(_FIELDS, places, strict=True)), table


def graph_shapes(max_num_seqs: int, max_rows: int) -> list[Shape]:
    """The shapes to capture. The first that holds a batch is the one that wastes least on it."""
    counts = [1]
    while counts[-1] < max_num_seqs:
        last = counts[-1]
        step = last if last < 8 else max(8, 1 << last.bit_length() - 3)  # four for each doubling
        counts.append(min(last + step, max_num_seqs))
    shapes = {Shape(1, count, count) for count in counts}
    for rows in _PREFILL_ROWS:
        shapes |= {Shape(rows, rows, min(count, rows, max_num_seqs)) for count in (8, 64, max_num_seqs)}
        if rows >= max_rows:
            break
    return sorted(shapes)
