"""A worker's step time as a sum of measured terms. Prefill budgets and placement both predict from it."""

import math

from disagg.protocol.step import Step
from disagg.protocol.wire import Message

# Without `--itl-target-ms`, a step that carries prefill may take this many times as long as one without.
DEFAULT_STRETCH = 1.75
# A step that is limited by that target still prefills this share of a full chunk, so that no prompt starves.
SMALLEST_SHARE = 1 / 32

_LEARNING_RATE = 0.3


class Costs(Message):
    """The five terms of a step's time, in seconds on the worker's own cores or GPU."""

    step: float  # once per step: mostly reading the weights
    token: float  # per token that is computed
    sequence: float  # per sequence: its state, logits and sampling
    context: float  # per cached token that a sequence reads
    pair: float  # per pair of a computed token and a cached token that it attends to

    def __post_init__(self) -> None:
        if not all(0 < term < math.inf for term in self._terms):
            raise ValueError("costs must be positive")

    @property
    def _terms(self) -> tuple[float, ...]:
        return self.step, self.token, self.sequence, self.context, self.pair

    def decode(self, streams: int, context: int) -> float:
        """Returns the seconds of a step that decodes `streams` sequences, of `context` tokens in all."""
        return self.step + streams * (self.token + self.sequence) + context * (self.context + self.pair)

    def prefill_token(self, position: float) -> float:
        """Returns the seconds that prefilling one token at `position` adds to a step."""
        return self.token + self.pair * position

    def slack(self, streams: int, context: int, target: float | None, speed: float = 1.0) -> float:
        """Returns the seconds that a step can spend on prefill, and keep its streams' gap within `target`.

        With no streams, prefill may take one whole gap, which is then the longest that an arriving stream
        waits. `speed` is how many times its own cores the worker has now.
        """
        decode = self.decode(streams, context)
        gap = (decode * DEFAULT_STRETCH if target is None else target) * speed
        return gap - decode if streams else gap

    def parts(self, step: Step) -> list[float]:
        """Returns the seconds that each term adds to a step, with one row for each stream."""
        tokens, context = len(step.streams.sequences), step.streams.context
        pairs = float(context)
        for item in step.inputs:
            count, end = len(item.tokens), item.end
            tokens, context, pairs = tokens + count, context + end, pairs + count * (end - (count - 1) / 2)
        amounts = (1, tokens, step.num_sequences, context, pairs)
        return [term * amount for term, amount in zip(self._terms, amounts, strict=True)]

    def updated(self, step: Step, seconds: float) -> "Costs":
        """Returns costs that are moved towards a step's measured `seconds`.

        Each term moves by its share of the prediction. The update multiplies, so terms stay positive. It is
        clipped, so one stalled step changes little.
        """
        parts = self.parts(step)
        predicted = sum(parts)
        error = math.log(min(max(seconds / predicted, 0.5), 2.0)) * _LEARNING_RATE / predicted
        return Costs(*(term * math.exp(error * part) for term, part in zip(self._terms, parts, strict=True)))
