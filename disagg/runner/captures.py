"""Decides when a kind of step is captured as a CUDA graph, and keeps a bounded number of graphs."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from torch import Tensor

MAX_GRAPHS = 128
# A capture holds up its step for about as long as a few steps without a graph take.
STEPS_BETWEEN_CAPTURES = 8

Key = TypeVar("Key", bound=Hashable)
Replay = Callable[[], Tensor]


class Captures(Generic[Key]):
    """The graphs of a runner, by key.

    A key's first step runs without a graph, which also loads its kernels, and a later step captures it. The
    decisions depend only on the order of the keys, so all of a worker's ranks capture in the same step.
    """

    def __init__(self, capture: Callable[[Key], Replay]) -> None:
        self._capture = capture
        self._graphs: OrderedDict[Key, Replay] = OrderedDict()  # the least recently used is first
        self._seen: set[Key] = set()
        self._steps_since_capture = 0

    def __contains__(self, key: Key) -> bool:
        return key in self._graphs

    def add(self, key: Key) -> None:
        """Captures a key that has run before."""
        self._graphs[key], self._steps_since_capture = self._capture(key), 0
        if len(self._graphs) > MAX_GRAPHS:
            self._graphs.popitem(last=False)

    def clear(self) -> None:
        self._graphs.clear()

    def for_step(self, key: Key) -> Replay | None:
        """Returns the graph for a step with this key, or None if the step must run without one."""
        self._steps_since_capture += 1
        if key not in self._graphs:
            if key not in self._seen or self._steps_since_capture < STEPS_BETWEEN_CAPTURES:
                self._seen.add(key)
                return None
            self.add(key)
        self._graphs.move_to_end(key)
        return self._graphs[key]
