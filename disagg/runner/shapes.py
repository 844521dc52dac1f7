"""The few batch shapes that are replayed as CUDA graphs. A batch is padded to the least that holds it."""

from disagg.protocol.step import DRAFT_ROWS
from disagg.runner.rows import Shape

# A larger batch needs no graph: the GPU is busy for longer than Python takes to launch the kernels.
_PREFILL_ROWS = (16, 32, 64, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)


class Shapes:
    def __init__(self, max_num_seqs: int, max_rows: int) -> None:
        """`max_rows` is the most that any step has."""
        self._max_num_seqs = max_num_seqs
        self.max_prefill_rows = _least(_PREFILL_ROWS, max_rows) or _PREFILL_ROWS[-1]
        self.max_rows = max(self.max_prefill_rows, max_num_seqs, DRAFT_ROWS)  # of any padded shape

    def padded(self, exact: Shape) -> Shape | None:
        """Returns the shape to which a batch is padded, or None if the batch is too large for a graph."""
        if not exact.chunked and exact.longest == 1:
            count = min(_rounded(exact.sequences), self._max_num_seqs)
            return Shape(1, count, count, count, False)
        if not exact.chunked and exact.rows <= DRAFT_ROWS:
            rows = _rounded(exact.rows)
            sequences = min(1 << (exact.sequences - 1).bit_length(), rows, self._max_num_seqs)
            return Shape(rows, rows, sequences, rows, False)
        if exact.rows > self.max_prefill_rows:
            return None
        rows = _least(_PREFILL_ROWS, exact.rows)
        sequences = min(_least((8, 64), exact.sequences) or rows, rows, self._max_num_seqs)
        stepwise_rows = min(rows, max(sequences, DRAFT_ROWS))
        return (
            Shape(rows, rows, sequences, stepwise_rows, True)
            if exact.stepwise_rows <= stepwise_rows
            else None
        )


def _least(sizes: tuple[int, ...], size: int) -> int:
    """Returns the first of `sizes` that holds `size`, or 0."""
    return next((each for each in sizes if each >= size), 0)


def _rounded(count: int) -> int:
    """Rounds up to a power of two as far as 8, and then to one of at most four sizes for each doubling."""
    if count <= 8:
        return 1 << (count - 1).bit_length()
    step = max(8, 1 << (count - 1).bit_length() - 3)
    return -(-count // step) * step
