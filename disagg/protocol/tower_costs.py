"""The time of a vision tower's work, as a sum of terms that are learned from real steps."""

import math
from collections.abc import Iterable

from disagg.protocol.costs import Costs
from disagg.protocol.images import Piece, TowerInfo
from disagg.protocol.wire import Message

# The first guess is that the tower takes this many times as long on an image as the language model does. That
# is high for all but the smallest models, so that the first steps keep their streams' gap.
_GUESSED_RATIO = 8.0
_GUESSED_BALANCE = 1024  # in an image of this many tokens, attention is guessed to take half of the time
_LEARNING_RATE = 0.5


class TowerCosts(Message):
    """The four terms of a piece's time, in seconds on the worker's own cores or GPU."""

    piece: float  # once for each piece
    qkv: float  # per token of a pass that makes queries, keys and values
    mlp: float  # per token of a pass that attends
    pair: float  # in a pass that attends, per pair of one of the piece's tokens and one of the image's

    def __post_init__(self) -> None:
        if not all(0 < term < math.inf for term in self._terms):
            raise ValueError("costs must be positive")

    @staticmethod
    def guess(costs: Costs, tower: TowerInfo) -> "TowerCosts":
        """Returns the costs to assume until the tower has run."""
        token = _GUESSED_RATIO * costs.token / tower.passes
        return TowerCosts(costs.step / tower.passes, token, token, 2 * token / _GUESSED_BALANCE)

    @property
    def _terms(self) -> tuple[float, ...]:
        return self.piece, self.qkv, self.mlp, self.pair

    def token(self, piece: Piece) -> float:
        """Returns the seconds that each of its tokens adds to a piece."""
        return self.mlp + self.pair * piece.total if piece.attends else self.qkv

    def seconds(self, pieces: Iterable[Piece]) -> float:
        return sum(self.piece + piece.tokens * self.token(piece) for piece in pieces)

    def updated(self, pieces: list[Piece], other_seconds: float, seconds: float) -> "TowerCosts":
        """Returns costs that are moved towards a step's measured `seconds`, as in `Costs.updated`.

        `other_seconds` is the prediction for the rest of the step.
        """
        amounts = (
            len(pieces),
            sum(piece.tokens for piece in pieces if not piece.attends),
            sum(piece.tokens for piece in pieces if piece.attends),
            sum(piece.tokens * piece.total for piece in pieces if piece.attends),
        )
        predicted = other_seconds + self.seconds(pieces)
        shares = [term * amount / predicted for term, amount in zip(self._terms, amounts, strict=True)]
        # Dividing by the sum of squares makes the prediction move equally fast, however many terms share it.
        squares = sum(share**2 for share in (*shares, other_seconds / predicted))
        error = math.log(min(max(seconds / predicted, 0.25), 4.0)) * _LEARNING_RATE / squares
        pairs = zip(self._terms, shares, strict=True)
        return TowerCosts(*(term * math.exp(error * share) for term, share in pairs))
