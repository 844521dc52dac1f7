"""Lists the dummy steps that a GPU runner runs as it starts.

Their batches are all padding. They measure the memory of a step, compile the kernels and capture CUDA graphs.
"""

from dataclasses import dataclass

from disagg.protocol.step import DRAFT_ROWS
from disagg.runner.packing import Form
from disagg.runner.rows import Shape
from disagg.runner.shapes import Shapes

_FEW_STREAMS = 1, 2, 4, 8
_FEW_PASSES = 3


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
        on whether the step has drafts, and on whether each sequence has a single row. The largest step is
        first, so that the others fit in the memory that it frees.
        """
        most = max(self.max_rows, self.max_picks)
        sizes = [min(1 << power, most) for power in range((most - 1).bit_length(), -1, -1)]
        forms = [self._mixed(rows, verifies=False) for rows in sizes]
        return [*forms, self._mixed(2, verifies=True)] if self.max_drafts else forms

    def largest_graphs(self, shapes: Shapes) -> list[Form]:
        """Returns the largest graph of each kind. Those reserve the memory that all graphs share."""
        count = self.max_num_seqs
        forms = [_streams(shapes, count, drafts, self.passes) for drafts in (0, self.max_drafts)]
        return [*dict.fromkeys(forms), _prefill(shapes, count)]

    def first_graphs(self, shapes: Shapes) -> list[Form]:
        """Returns the graphs to capture at the start: the largest, and then the commonest."""
        forms = [*self.largest_graphs(shapes), _prefill(shapes, 1)]
        for count in (min(count, self.max_num_seqs) for count in _FEW_STREAMS):
            forms += [_streams(shapes, count, drafts, self.passes) for drafts in (0, self.max_drafts)]
        # A lone stream's drafts and asks change from step to step, as the engine learns what pays.
        forms.append(_streams(shapes, 1, 0, 0))
        for passes in range(1, min(self.passes, _FEW_PASSES) + 1):
            forms += [_streams(shapes, 1, drafts, passes) for drafts in range(self.max_drafts + 1)]
        return [*dict.fromkeys(forms)]

    def _mixed(self, rows: int, *, verifies: bool) -> Form:
        shape = Shape(rows, rows, min(rows, self.max_num_seqs), rows, True)
        return Form(shape, min(rows, self.max_picks), verifies, min(self.passes, 2))


def _streams(shapes: Shapes, count: int, drafts: int, passes: int) -> Form:
    """Returns the graph for `count` streams with `drafts` each, up to a step's max rows with drafts."""
    rows = min(DRAFT_ROWS, count * (1 + drafts)) if drafts else count
    shape = shapes.padded(Shape(1 + drafts, rows, min(rows, count), rows, False))
    assert shape
    return Form(shape, None, drafts > 0, passes)


def _prefill(shapes: Shapes, count: int) -> Form:
    """Returns the graph for the forward pass of the longest prefill that has one, with `count` sequences."""
    rows = shapes.max_prefill_rows
    shape = shapes.padded(Shape(rows, rows, min(rows, count), 0, True))
    assert shape
    return Form(shape, 0)
