"""What an answered request leaves behind: one line in the log, and perhaps a trace. Neither has its text."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from disagg.api.errors import Failure
from disagg.api.generation import Generation

log = logging.getLogger(__name__)


class Phase(NamedTuple):
    name: str
    start: float
    end: float
    workers: list[str]


@dataclass
class Trail:
    """Times are of the monotonic clock. The phases of several prompts are those of the last to begin."""

    name: str
    headers: Mapping[str, str]
    arrived: float = field(default_factory=time.monotonic)
    submitted: float = 0.0
    generations: list[Generation] = field(default_factory=list)
    tokens_out: int = 0
    failure: Failure | None = None

    @property
    def status(self) -> int:
        """The status that the reply had, or would have had if its stream had not begun."""
        return self.failure.status if self.failure else 200

    @property
    def tokens_in(self) -> tuple[int, int]:
        """All, and those that were cached."""
        generations = self.generations
        return sum(len(each.prompt) for each in generations), sum(each.cached_tokens for each in generations)

    def phases(self, end: float) -> list[Phase]:
        """Those that it has reached. They follow each other without a gap."""
        starts: list[tuple[str, float, list[str]]] = [("read", self.arrived, [])]
        if self.generations:
            timelines = (each.timeline for each in self.generations)
            timeline = max(timelines, key=lambda each: each.first_token or end)
            starts.append(("queue", self.submitted, []))
            workers, first_token = timeline.workers, timeline.first_token
            before = [name for name, at in workers.items() if at <= (first_token or end)]
            after = [*workers][len(before) :] or before[-1:]
            if before:
                starts.append(("prefill", workers[before[0]], before))
            if timeline.handoff:
                starts += ("hand-off", timeline.handoff[0], []), ("decode", timeline.handoff[1], after)
            elif first_token:
                starts.append(("decode", first_token, after))
        ends = [start for _, start, _ in starts[1:]] + [end]
        return [Phase(name, start, stop, on) for (name, start, on), stop in zip(starts, ends, strict=True)]

    def log(self, end: float) -> None:
        outcome = {200: "answered", 499: "the client left"}.get(self.status) or (
            f"{'refused' if self.status < 500 else 'failed'} with {self.status}"
        )
        if not self.generations:
            log.info("%s: %s", self.name, outcome)
            return
        phases = ", ".join(
            f"{each.name} {1000 * (each.end - each.start):.0f} ms"
            + f" on {_listed(each.workers)}" * bool(each.workers)
            for each in self.phases(end)
        )
        counts = "%d tokens in (%d cached), %d out, %.2f s"
        figures = *self.tokens_in, self.tokens_out, end - self.arrived
        log.info(f"%s: %s; {counts}; %s", self.name, outcome, *figures, phases)


def _listed(workers: list[str]) -> str:
    return " and ".join(name if name.isprintable() else repr(name) for name in workers)
