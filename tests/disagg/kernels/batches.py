"""The kernels' batches, made without a runner."""

from itertools import accumulate

import torch

from disagg.kernels.interface import Batch
from tests.linear_attn.cases import ints


def make_batch(spans, tables=None, slots=None, tokens=None, answers=None, windows=()):
    """Sequence s has the positions spans[s][0] to spans[s][1]. By default a single row is an answer's.

    `windows` maps each window to its page tables.
    """
    answers = answers or [end - start == 1 for start, end in spans]
    positions = [position for span in spans for position in range(*span)]
    return Batch(
        tokens=ints(tokens or [0] * len(positions)),
        positions=ints(positions),
        sequences=ints(s for s, span in enumerate(spans) for _ in range(*span)),
        starts=ints(accumulate((end - start for start, end in spans), initial=0)),
        lengths=ints(end for _, end in spans),
        page_table=ints(tables or [[0]] * len(spans)),
        slots=ints(slots or [0] * len(spans)),
        fresh=ints(start == 0 for start, _ in spans),
        stepwise=ints(answers),
        longest=max(end - start for start, end in spans),
        stepwise_rows=len(positions),
        chunked=not all(answers),
        window_tables={window: ints(rows) for window, rows in dict(windows).items()},
    )


def overwrite(batch, other):
    """Copies the values of `other` into the tensors of `batch`, as a replay's caller does."""
    for name, own in vars(batch).items():
        if isinstance(own, torch.Tensor):
            own.copy_(getattr(other, name))
    for window, own in batch.window_tables.items():
        own.copy_(other.window_tables[window])
