"""Drafts with the checkpoint's multi-token-prediction layer, one pass for each draft, in the eager runner."""

import numpy as np

from disagg.runner.eager import EagerRunner
from disagg.runner.residents import Resident
from disagg.runner.rows import Fields


class Mtp:
    def __init__(self, runner: EagerRunner, confidence: float) -> None:
        """Uses `runner`'s prediction layer. Drafting stops after a token less likely than `confidence`."""
        assert runner.prediction
        self._runner, self._layer, self._confidence = runner, runner.prediction, confidence

    def forget(self, resident: Resident) -> None:
        """Does nothing, since all that the layer keeps is in the model's own cache."""

    def propose(self, asked: dict[Resident, int], seconds: float) -> dict[Resident, list[int]]:
        runner, going = self._runner, list(asked)
        proposed: dict[Resident, list[int]] = {resident: [] for resident in going}
        hidden = self._layer.latest(runner.upload(np.array([resident.slot for resident in going], np.int32)))
        while going:
            fields = Fields()
            for resident in going:
                drafts = proposed[resident]
                last = (drafts or resident.output)[-1]
                fields.add(resident.index, resident.slot, resident.length + len(drafts), [last])
            hidden = self._layer.predict(runner.batch(fields), hidden)
            probs, tokens = (each.tolist() for each in runner.model.logits(hidden).softmax(1).max(1))
            rows = []
            for row, (resident, prob, token) in enumerate(zip(going, probs, tokens, strict=True)):
                proposed[resident].append(token)
                if len(proposed[resident]) < asked[resident] and prob >= self._confidence:
                    rows.append(row)
            going, hidden = [going[row] for row in rows], hidden[rows]
        return proposed
