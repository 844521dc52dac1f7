"""Keeps a layer's inputs from a step with drafts, until the runner knows which rows were accepted."""

from torch import Tensor

from disagg.kernels.interface import Batch
from disagg.protocol.step import DRAFT_ROWS


class SavedRows:
    """The first `DRAFT_ROWS` rows of one tensor, from the last batch with drafts. Streams come first."""

    _rows: Tensor | None = None  # never reallocated, since a CUDA graph writes to it

    def save(self, rows: Tensor, batch: Batch) -> None:
        """Copies `rows` [T, width] if the batch has drafts."""
        if batch.trial is None:
            return
        if self._rows is None:
            self._rows = rows.new_empty(DRAFT_ROWS, rows.shape[1])
        self._rows[: len(rows)].copy_(rows[:DRAFT_ROWS])

    def select(self, indices: Tensor) -> Tensor:
        """Returns the saved rows that have these indices."""
        assert self._rows is not None
        return self._rows.index_select(0, indices)
