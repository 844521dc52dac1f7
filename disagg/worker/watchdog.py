"""Ends a worker whose step never returns.

Such a worker still sends heartbeats, so the router would wait for it for ever.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from disagg.protocol.costs import Costs
from disagg.protocol.step import Step

# A step is stuck once it has taken this many times its expected seconds, and at least the minimum.
SLOWDOWN = 100
MIN_SECONDS = 120.0
MIN_GPU_SECONDS = 600.0  # any step may be the first to need a kernel, which is then compiled
UNMEASURED_SECONDS = 1800.0  # for the first steps, from which the costs are estimated
PERIOD_SECONDS = 1.0


def patience(step: Step, costs: Costs | None, *, on_gpu: bool, tower_seconds: float = 0.0) -> float:
    """Returns the seconds after which a step counts as stuck. Its tower work should take `tower_seconds`."""
    if costs is None:
        return UNMEASURED_SECONDS
    return max(
        MIN_GPU_SECONDS if on_gpu else MIN_SECONDS, SLOWDOWN * (sum(costs.parts(step)) + tower_seconds)
    )


class Watchdog:
    """Times the oldest unfinished step, and calls `fail` once it has taken longer than its `limit`.

    Only the seconds in which the worker could have run the step count. That leaves out a freeze of this
    process, the time while `excused` returns true, and waiting for a core.
    """

    def __init__(
        self, limit: Callable[[Step], float], excused: Callable[[], bool], fail: Callable[[str], None]
    ) -> None:
        self._limit, self._excused, self._fail = limit, excused, fail
        self._steps: deque[Step] = deque()
        self._timed: Step | None = None
        self._seconds = 0.0  # the seconds that `_timed` has taken so far
        self._closed = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._watch, name="disagg watchdog", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def step_began(self, step: Step) -> None:
        self._steps.append(step)

    def step_ended(self) -> None:
        """Notes the end of the oldest step. Steps end in the order in which they began."""
        self._steps.popleft()

    def count(self, elapsed: float, starved: float) -> None:
        """Adds a period of `elapsed` seconds to the oldest step's time, and fails the worker at the limit.

        `starved` is how many of those seconds a thread waited for a core.
        """
        try:
            step: Step | None = self._steps[0]
        except IndexError:
            step = None
        if step is not self._timed:
            self._timed, self._seconds = step, 0.0
        elif step is not None and not self._excused():
            self._seconds += max(0.0, min(elapsed, PERIOD_SECONDS) - starved)  # a longer period was a freeze
            if self._seconds > self._limit(step):
                self._fail(f"a step has not returned in {self._seconds:.0f} s, so it is taken to be stuck")

    def _watch(self) -> None:
        then, waits = time.monotonic(), dict[str, float]()
        while not self._closed.wait(PERIOD_SECONDS):
            now, before = time.monotonic(), waits
            waits = _waits_for_a_core() if self._seconds else {}  # only a long step is worth the reads
            starved = max((waits[thread] - before[thread] for thread in waits.keys() & before), default=0.0)
            self.count(now - then, starved)
            then = now


def _waits_for_a_core() -> dict[str, float]:
    """Returns the seconds that each thread has so far waited for a core, if the OS reports them."""
    try:
        files = Path("/proc/self/task").glob("*/schedstat")
        return {file.parent.name: int(file.read_text().split()[1]) / 1e9 for file in files}
    except (OSError, ValueError, IndexError):  # a thread has just ended
        return {}
