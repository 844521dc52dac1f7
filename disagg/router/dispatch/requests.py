"""The live requests: their admission, their tokens on the way to a front end, and their end."""

import itertools
import logging

from disagg.errors import DisaggError, InvalidRequestError, overloaded
from disagg.protocol import frontend as f
from disagg.protocol.step import Choice
from disagg.router.dispatch.jobs import Jobs
from disagg.router.dispatch.phases import Event, Phase
from disagg.router.dispatch.placement import Placement
from disagg.router.dispatch.rounds import Rounds
from disagg.router.dispatch.state import FrontEndState, Job, PeerState, Request
from disagg.router.dispatch.statistics import Counters, Timings

log = logging.getLogger(__name__)


class Requests:
    def __init__(
        self, jobs: Jobs, placement: Placement, counters: Counters, timings: Timings, max_requests: int
    ) -> None:
        self.live: dict[Request, None] = {}  # in order of arrival
        self._jobs, self._placement = jobs, placement
        self._counters, self._timings = counters, timings
        self._max_requests = max_requests
        self._arrivals = itertools.count()
        self._rounds = Rounds()

    def submit(self, frontend: FrontEndState, message: f.Submit, now: float) -> Request | None:
        """Queues a request and returns it, or fails it if the server is full."""
        if not message.resumed:
            if len(self.live) >= self._max_requests:
                frontend.fail(message.id, overloaded(self._max_requests))
                return None
            self._counters.prompt_tokens += len(message.prompt)
        priority = message.params.priority
        age = priority, self._rounds.current(priority) + message.place, next(self._arrivals)
        request = Request(frontend, message, age, now)
        for round_number in request.further_rounds(request.outputs):
            self._rounds.add(priority, round_number)
        frontend.requests[request.id] = request
        self.live[request] = None
        self._jobs.enqueue(request, set(request.outputs))
        return request

    def emit(self, peer: PeerState, drawn: list[tuple[int, int, Choice]], now: float) -> bool:
        """Records a step's tokens and queues them for their front ends.

        Returns whether placement should run again.
        """
        changed, computing = False, Phase.COMPUTING
        counters, token_gap = self._counters, self._timings.token_gap
        for ticket, sample, choice in drawn:
            if (job := peer.jobs.get(ticket)) is None or sample not in job.samples:
                counters.stale_messages += 1
                continue
            if job.phase is not computing:  # a report leaves that phase as it is
                job.on(Event.REPORT)
            request = job.request
            output = request.outputs[sample]
            output.append(choice.token)
            reason = request.params.finish_reason(choice.token, len(output))
            worker_knows = reason is not None
            if request.fills_context and not reason and self._is_full(job, len(request.prompt) + len(output)):
                reason = "length"
            if not request.answering:
                request.answering = True
                request.frontend.send(f.Answering(request.id, job.worker.variant, request.cached_tokens or 0))
            request.frontend.drawn.append((request.id, sample, choice, reason))
            counters.generated_tokens += 1
            timing = token_gap if len(output) > 1 else self._timings.first_token
            timing.observe(now - request.token_at.get(sample, request.submitted_at))
            request.token_at[sample] = now
            if reason or job.prefill_tokens_left or request.strikes:
                changed, job.prefill_tokens_left, request.strikes = True, 0, 0
            if reason:
                self._jobs.withdraw(job, {sample}, tell=not worker_knows)
                self.end(request, sample, now)
        return changed

    def _is_full(self, job: Job, length: int) -> bool:
        """Returns whether no worker can hold a sample of this job that has `length` tokens."""
        return length > job.worker.capacity and not self._placement.eligible(job.request, length)

    def end(self, request: Request, sample: int | None = None, now: float | None = None) -> None:
        """Ends one sample of a request, or all.

        It does nothing to a sample that has ended. The request's duration goes into the metrics only if `now`
        is given.
        """
        samples = set(request.outputs) if sample is None else request.outputs.keys() & {sample}
        for job in list(request.jobs):
            self._jobs.withdraw(job, samples)
        for each in samples:
            del request.outputs[each]
        for round_number in request.further_rounds(samples):
            self._rounds.remove(request.params.priority, round_number)
        if not request.outputs:
            self._jobs.forget_orders(request)
            if now is not None and request.answering and request in self.live:
                self._timings.request.observe(now - request.submitted_at)
            self.live.pop(request, None)
            request.frontend.requests.pop(request.id, None)

    def fail(self, request: Request, error: DisaggError) -> None:
        # An invalid request's message may quote the client's text, so it is not logged.
        if not isinstance(error, InvalidRequestError):
            log.warning("request %s failed: %s", request.name, error)
        request.frontend.fail(request.id, error)
        self.end(request)
