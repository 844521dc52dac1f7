"""Drafts with the checkpoint's multi-token-prediction layer, whose K and V lie in the model's own pages.

Those K and V cannot be rebuilt without the model's hidden states, so the layer runs after every step, on
every rank. Its entry at position i depends on token i + 1. After a prefix hit, the last entry may therefore
belong to another continuation, which can cost a draft but cannot change a token.
"""

import numpy as np
from torch import Tensor

from disagg.protocol.step import SeqInput, SeqOutput
from disagg.runner.rows import Fields, Rows
from disagg.runner.runner import Runner


class Mtp:
    reads_hidden = True

    def __init__(self, runner: Runner, confidence: float) -> None:
        """Uses `runner`'s prediction layer. Drafting stops after a token less likely than `confidence`."""
        assert runner.prediction
        self._runner, self._layer, self._confidence = runner, runner.prediction, confidence

    def forget(self, sequence: int) -> None:
        pass

    def propose(self, rows: Rows, outputs: list[SeqOutput], hidden: Tensor) -> None:
        runner, fields = self._runner, Fields()
        sources: list[int] = []  # for each row of the layer's batch, the row of `hidden` that it reads
        lasts: list[int] = []
        going: list[tuple[SeqInput, SeqOutput]] = []
        for item, output, first in zip(rows.inputs, outputs, rows.fields.starts, strict=False):
            count = output.computed - item.start
            following = output.drawn[-1].token if output.drawn else item.following or 0
            shifted, answer = [*item.tokens[1:count], following], runner.rows.in_answer(item)
            fields.add(runner.rows.index(item), item.slot, item.start, shifted, answer=answer)
            sources += range(first, first + count)
            if item.proposal:
                lasts.append(len(sources) - 1)
                going.append((item, output))
        while sources:
            hidden = hidden.index_select(0, self._indices(sources))
            hidden = self._layer.forward(runner.batch(fields), hidden, self._indices(lasts))
            if not going:
                return
            probs, tokens = map(runner.read, runner.model.logits(hidden).softmax(1).max(1))
            fields, sources = Fields(), []
            for row, ((item, output), prob, token) in enumerate(zip(going, probs, tokens, strict=True)):
                position = output.computed + len(output.drafts)
                output.drafts.append(token)
                if item.proposal and len(output.drafts) < item.proposal.count and prob >= self._confidence:
                    fields.add(runner.rows.index(item), item.slot, position, [token])
                    sources.append(row)
            going, lasts = [going[row] for row in sources], list(range(len(sources)))

    def _indices(self, rows: list[int]) -> Tensor:
        return self._runner.upload(np.array(rows, np.int64))
