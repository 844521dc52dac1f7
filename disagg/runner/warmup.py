"""The steps that a GPU runner runs on padding at its start: to size memory, to compile, to capture."""

from dataclasses import dataclass

from disagg.protocol.step import DRAFT_ROWS
from disagg.runner.packing import Form
from disagg.runner.rows import Shape
from disagg.runner.shapes import Shapes

_COMMON_STREAMS = 1, 2, 4, 8


@dataclass(frozen=True)
class Warmup:
    max_num_seqs: int
    max_rows: int  # of any step
    max_picks: int  # of one block of logits
    max_drafts: int  # of one stream, or 0
    passes: int  # of the device's proposer, when it is asked for `max_drafts`

    def largest(self) -> Form:
        """Returns the step that takes the most memory."""
        return self._mixed(self.max_rows, verifies=self.max_drafts > 0)

    def variants(self) -> list[Form]:
        """Returns steps that together launch every variant of every kernel that any step does.

        A product's tile depends on its rows, rounded up to a power of two. A recurrent layer's kernels depend
        on whether the step has drafts, and on whether each sequence has a single row.
        """
        most = max(self.max_rows, self.max_picks)
        sizes = [min(1 << power, most) for power in range((most - 1).bit_length() + 1)]
        forms = [self._mixed(rows, verifies=False) for rows in sizes]
        return [*forms, self._mixed(2, verifies=True)] if self.max_drafts else forms

    def largest_graphs(self, shapes: Shapes) -> list[Form]:
        """Returns the largest graph of each kind. Those reserve the memory that all graphs share."""
        return self._graphs(shapes, self.max_num_seqs)

    def first_graphs(self, shapes: Shapes) -> list[Form]:
        """Returns the graphs to capture at the start: the largest, and then the commonest."""
        counts = self.max_num_seqs, *(count for count in _COMMON_STREAMS if count < self.max_num_seqs)
        return [*dict.fromkeys(form for count in counts for form in self._graphs(shapes, count))]

    def _graphs(self, shapes: Shapes, count: int) -> list[Form]:
        """Returns the graphs for `count` sequences: the longest prefill, decode, and all drafts."""
        rows = shapes.max_prefill_rows
        exact = [Shape(rows, rows, min(rows, count), 0, True), Shape(1, count, count, count, False)]
        if self.max_drafts:
            rows = min(DRAFT_ROWS, count * (1 + self.max_drafts))
            exact.append(Shape(rows, rows, min(rows, count), rows, False))
        return [
            Form(shape, 0) if shape.chunked else Form(shape, None, shape.longest > 1, self.passes)
            for shape in filter(None, map(shapes.padded, exact))
        ]

    def _mixed(self, rows: int, *, verifies: bool) -> Form:
        shape = Shape(rows, rows, min(rows, self.max_num_seqs), rows, True)
        return Form(shape, min(rows, self.max_picks), verifies, min(self.passes, 2))
