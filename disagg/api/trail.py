"""The record of one request, for its log line and its trace. Neither includes the request's text."""

import logging
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import NamedTuple

from disagg.api.errors import Failure
from disagg.api.generation import Generation
from disagg.protocol.frontend import Ended, EndedSample, EndReason

CLIENT_LEFT = 499
_MAX_QUOTED = 200  # max characters of a failure's reason or of a path in a log line
_LITERAL = re.compile(r"""(?<!\w)['"`\[{].*""", re.DOTALL)  # matches from the first quote or bracket on

log = logging.getLogger(__name__)


class Phase(NamedTuple):
    name: str
    start: float
    end: float
    workers: list[str]


@dataclass
class Trail:
    """One request's id, times, token counts and outcome.

    Times are from the monotonic clock. A request with several prompts has the phases of the prompt whose
    first token came last.
    """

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
        """The number of prompt tokens, and how many of them were cached."""
        generations = self.generations
        return sum(len(each.prompt) for each in generations), sum(each.cached_tokens for each in generations)

    def phases(self, end: float) -> list[Phase]:
        """Returns the phases that the request has reached by `end`. They follow each other without a gap."""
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

    def ends(self) -> Iterator[Ended]:
        """Yields each prompt's figures for the metrics. All samples of a failed request count as errors."""
        for generation in self.generations:
            timeline = generation.timeline
            if self.status == HTTPStatus.TOO_MANY_REQUESTS and not timeline.workers:
                continue  # the router had no room, so this prompt never began
            first_token = timeline.first_token or 0.0
            samples = []
            for sample in range(generation.params.n):
                reason: EndReason = "error"
                if self.status in (HTTPStatus.OK, CLIENT_LEFT):
                    reason = generation.finished.get(sample) or "abort"
                tokens, last_token = timeline.latest.get(sample, (0, first_token))
                samples.append(EndedSample(reason, tokens, last_token - first_token))
            prefill = first_token - min([*timeline.workers.values(), first_token])
            yield Ended(len(generation.prompt), generation.params.max_tokens or 0, prefill, samples)

    def _outcome(self) -> str:
        if self.failure is None:
            return "answered"
        if self.status == CLIENT_LEFT:
            return "the client left"
        verb = "refused" if self.status < 500 else "failed"
        return f"{verb} with {self.status}: {_one_line(_reason(self.failure))}"

    def log(self, target: str, end: float) -> None:
        """Writes the request's log line. `target` is the request's method and path."""
        outcome = self._outcome()
        level = logging.WARNING if self.status >= HTTPStatus.INTERNAL_SERVER_ERROR else logging.INFO
        if not self.generations:
            log.log(level, "%s: %s; %s", self.name, outcome, _one_line(target))
            return
        phases = ", ".join(
            f"{each.name} {1000 * (each.end - each.start):.0f} ms"
            + f" on {_listed(each.workers)}" * bool(each.workers)
            for each in self.phases(end)
        )
        counts = "%d tokens in (%d cached), %d out, %.2f s"
        figures = *self.tokens_in, self.tokens_out, end - self.arrived
        log.log(level, f"%s: %s; {counts}; %s", self.name, outcome, *figures, phases)


def _reason(failure: Failure) -> str:
    """Returns the part of a failure's message that has no text of the request, and the field at fault.

    A 400's message begins with our own words, perhaps after a field's path. What follows a colon or a
    quotation mark may come from a template, a grammar's compiler or the client, so it is left out.
    """
    reason = failure.message
    if failure.status == HTTPStatus.BAD_REQUEST and failure.code != "context_length_exceeded":
        clauses = reason.split(": ", 2)
        begins_with_path = " " not in clauses[0]
        reason = _LITERAL.sub("...", ": ".join(clauses[: 1 + begins_with_path]))
    return reason if not failure.field or failure.field in reason else f"{reason} ({failure.field})"


def _one_line(text: str) -> str:
    escaped = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text[: _MAX_QUOTED + 1])
    return escaped if len(escaped) <= _MAX_QUOTED else escaped[:_MAX_QUOTED] + "..."


def _listed(workers: list[str]) -> str:
    return " and ".join(name if name.isprintable() else repr(name) for name in workers)
