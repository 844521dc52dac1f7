"""Carries ranges through a contiguous buffer, where a library cannot take them in place."""

from collections.abc import Iterator

import numpy as np

from transfer.memory import Memory
from transfer.spans import Table


def windows(ranges: Table, size: int) -> Iterator[Table]:
    """Splits (offset, nbytes) rows into windows: tables that cover `size` bytes each, or less in the last.

    The cuts depend only on the lengths, so the source and the puller cut at the same places.
    """
    ends = ranges[:, 1].cumsum()
    total = int(ranges[:, 1].sum())
    for start in range(0, total, size):
        stop = min(start + size, total)
        first, last = ends.searchsorted(start, side="right"), ends.searchsorted(stop)
        window = ranges[first : last + 1].copy()
        skipped = start - (ends[first] - ranges[first, 1])
        window[0] += (skipped, -skipped)
        window[-1, 1] -= ends[last] - stop
        yield window


class Stage:
    """A buffer that holds the ranges of one window, back to back."""

    def __init__(self, memory: Memory, size: int, *, on_host: bool) -> None:
        self._memory = memory
        self.buffer = memory.scratch(size, on_host=on_host)

    def gather(self, window: Table) -> None:
        self._memory.copy(self._moves(window))

    def scatter(self, window: Table) -> None:
        self._memory.copy(self._moves(window)[:, [1, 0, 2]])

    def _moves(self, window: Table) -> Table:
        offsets, lengths = window.T
        packed = self.buffer.pointer + lengths.cumsum() - lengths
        return np.stack([self._memory.pointer + offsets, packed, lengths], axis=1)
