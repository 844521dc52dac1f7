"""Carries ranges as contiguous messages, through buffers where a library cannot take them in place."""

from collections.abc import Iterator

import numpy as np

from transfer.memory import Memory
from transfer.spans import Table

MESSAGE_BYTES = 4 << 20
SMALL_BYTES = 128 << 10  # below this, a message of its own costs more than packing a range with others


def messages(ranges: Table) -> Iterator[Table]:
    """Cuts (offset, nbytes) rows into messages. Only lengths decide, so both sides cut alike."""
    ends = ranges[:, 1].cumsum()
    large = np.append(np.flatnonzero(ranges[:, 1] >= SMALL_BYTES), len(ranges))
    row = 0
    while row < len(ranges):
        offset, nbytes = ranges[row].tolist()
        if nbytes >= SMALL_BYTES:
            for at in range(0, nbytes, MESSAGE_BYTES):
                yield np.array([[offset + at, min(MESSAGE_BYTES, nbytes - at)]])
            row += 1
        else:
            fitting = ends.searchsorted(ends[row] - nbytes + MESSAGE_BYTES, side="right")
            stop = int(min(fitting, large[large.searchsorted(row)]))
            yield ranges[row:stop]
            row = stop


class Stage:
    """A buffer that holds one message."""

    def __init__(self, memory: Memory, *, on_host: bool) -> None:
        self._memory = memory
        self.buffer = memory.scratch(MESSAGE_BYTES, on_host=on_host)

    def gather(self, message: Table) -> None:
        self._memory.copy(self._moves(message))

    def scatter(self, message: Table) -> None:
        self._memory.copy(self._moves(message)[:, [1, 0, 2]])

    def _moves(self, message: Table) -> Table:
        offsets, lengths = message.T
        packed = self.buffer.pointer + lengths.cumsum() - lengths
        return np.stack([self._memory.pointer + offsets, packed, lengths], axis=1)
