"""The order in which clients' samples are served.

Each sample has a turn, and an earlier turn wins a seat and memory on every worker. A client's first sample
gets the current turn. Its further samples, of the same prompt or of later ones, get the turns that follow.

The current turn is that of the earliest further sample that has not ended. So a new request has only a few
samples of any other request ahead of it, in whatever order those end. And once that earliest sample has
ended the turn moves on, so new requests cannot overtake a large one for ever.
"""

from collections import Counter


class Turns:
    def __init__(self) -> None:
        self._current = 0
        self._further: Counter[int] = Counter()  # how many unfinished further samples have each turn

    def current(self) -> int:
        """Returns the turn of a new request's first sample."""
        if self._further and self._current not in self._further:
            self._current = min(self._further)
        return self._current

    def add(self, turn: int) -> None:
        """Notes a further sample."""
        self._further[turn] += 1

    def remove(self, turn: int) -> None:
        """Notes the end of a further sample."""
        self._further[turn] -= 1
        if not self._further[turn]:
            del self._further[turn]
