"""The time of a stage of the vision tower, as a sum of terms that are learned from real steps."""

import math

from disagg.protocol.costs import Costs

# The first guess is that the tower takes this many times as long on an image as the language model does. That
# is high for all but the smallest models, so that the first steps keep their streams' gap.
_GUESSED_RATIO = 8.0
_GUESSED_BALANCE = 1024  # in an image of this many tokens, attention is guessed to take half of the time
_LEARNING_RATE = 0.5


class TowerCosts:
    """The seconds of a stage on the worker's own cores: once, for each token, and for each pair of tokens."""

    def __init__(self, costs: Costs, stages: int) -> None:
        token = _GUESSED_RATIO * costs.token / stages
        self._terms = [costs.step / stages, token, token / _GUESSED_BALANCE]

    def stage(self, tokens: int) -> float:
        """Returns the seconds of one stage on an image of `tokens` tokens."""
        return sum(self._parts([(1, tokens)]))

    def learn(self, work: list[tuple[int, int]], rows: float, seconds: float) -> None:
        """Moves the terms towards a step's measured `seconds`, each by its share of the prediction.

        `work` has the stages and the tokens of each image, and `rows` is the predicted seconds of the rest of
        the step. The update is clipped, so one stalled step changes little.
        """
        parts = self._parts(work)
        predicted = rows + sum(parts)
        error = math.log(min(max(seconds / predicted, 0.25), 4.0)) * _LEARNING_RATE / predicted
        self._terms = [term * math.exp(error * part) for term, part in zip(self._terms, parts, strict=True)]

    def _parts(self, work: list[tuple[int, int]]) -> list[float]:
        return [
            term * sum(stages * tokens**power for stages, tokens in work)
            for power, term in enumerate(self._terms)
        ]
