"""The order in which clients' samples are served.

Each sample has a round. On every worker, an earlier round has priority for the batch and for memory. A
client's first sample gets the current round. Its further samples, of the same prompt or of later ones, get
the rounds that follow.

The current round is that of the earliest further sample that has not ended. So a new request has only a few
samples of any other request ahead of it, in whatever order those end. And once that earliest sample has ended
the round moves on, so new requests cannot overtake a large one for ever.

A request's priority comes before all of that, so each priority has rounds of its own.
"""

from collections import Counter


class Rounds:
    def __init__(self) -> None:
        # The current round of each priority that has unfinished further samples.
        self._current: dict[int, int] = {}
        self._further: dict[int, Counter[int]] = {}  # by priority: how many such samples each round has
        self._idle = 0  # the current round of every other priority: the highest that has left `_current`

    def current(self, priority: int) -> int:
        """Returns the round of a new request's first sample."""
        if (further := self._further.get(priority)) is None:
            return self._idle
        if self._current[priority] not in further:
            self._current[priority] = min(further)
        return self._current[priority]

    def add(self, priority: int, round_number: int) -> None:
        """Counts a further sample (any but a client's first) in its round."""
        self._current.setdefault(priority, self._idle)
        self._further.setdefault(priority, Counter())[round_number] += 1

    def remove(self, priority: int, round_number: int) -> None:
        """Notes the end of a further sample."""
        further = self._further[priority]
        further[round_number] -= 1
        if not further[round_number]:
            del further[round_number]
        if not further:
            del self._further[priority]
            self._idle = max(self._idle, self._current.pop(priority))
