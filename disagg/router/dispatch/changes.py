"""The router's copy of the desired state, and the changes to it, which run one at a time.

A change has two steps. First every worker prepares the next state, which changes nothing, and a worker's
refusal ends the change. Then the router commits: the next state becomes the desired state, and each worker
catches up with it. A worker that joins catches up in the same way, so a worker's death in the second step
needs no special handling.

The router stores nothing. A new router takes the newest state that a peer shows it, until it has committed a
change of its own. From then on its state outranks whatever a late peer shows. The state of an earlier server
is taken only shortly after this server starts, and only if its workers are started by hand.
"""

import logging
import math
import random
from collections import deque
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any

from msgspec.structs import replace

from disagg.errors import InvalidRequestError
from disagg.protocol import frontend as f
from disagg.protocol import messages as m
from disagg.protocol.desired import DesiredState
from disagg.protocol.identity import DUMMY_WEIGHTS
from disagg.protocol.phases import transition
from disagg.router.dispatch.catch_up import CatchUp
from disagg.router.dispatch.gate import Gate
from disagg.router.dispatch.membership import Membership
from disagg.router.dispatch.proposals import Proposal, propose
from disagg.router.dispatch.state import FrontEndState, WorkerState
from disagg.settings.specs import RouterSpec

# An unloading adapter stays at least `LINGER_SECONDS`, for requests that a front end is still tokenizing. A
# new router keeps it for `RECOVERY_SECONDS`, since a front end may reconnect late.
LINGER_SECONDS, RECOVERY_SECONDS = 2.0, 10.0
# For this long after its first worker has joined, a server may take over the state of an earlier one.
INHERIT_SECONDS = 30.0
_REMEMBERED_QUESTIONS = 64
_MAX_ATTEMPTS = 3  # a change is refused once all its voters have exited in this many attempts

log = logging.getLogger(__name__)


class Phase(StrEnum):
    QUEUED = auto()  # behind other changes, or waiting for a worker
    DRAINING = auto()  # the live requests finish, and new ones do not begin
    PREPARING = auto()  # the workers vote: each prepares the next state, or refuses it
    APPLYING = auto()  # committed, and the workers catch up
    ENDED = auto()


class Event(StrEnum):
    BEGIN = auto()
    SKIP = auto()  # the state is already as the question asks
    DRAINED = auto()
    COMMIT = auto()
    RESTART = auto()  # the state has changed under the proposal, or every voter has gone
    REFUSE = auto()
    APPLIED = auto()


TRANSITIONS: dict[Phase, dict[Event, Phase]] = {
    Phase.QUEUED: {Event.BEGIN: Phase.DRAINING, Event.SKIP: Phase.APPLYING, Event.REFUSE: Phase.ENDED},
    Phase.DRAINING: {Event.DRAINED: Phase.PREPARING, Event.RESTART: Phase.QUEUED},
    Phase.PREPARING: {Event.COMMIT: Phase.APPLYING, Event.RESTART: Phase.QUEUED, Event.REFUSE: Phase.ENDED},
    Phase.APPLYING: {Event.APPLIED: Phase.ENDED},
    Phase.ENDED: {},
}


@dataclass(eq=False)
class Change:
    frontend: FrontEndState
    question: f.Change
    phase: Phase = Phase.QUEUED
    proposal: Proposal = field(init=False)  # set at the event BEGIN or SKIP
    voters: list[WorkerState] = field(default_factory=list)
    refusals: dict[WorkerState, str] = field(default_factory=dict)
    attempts: int = 0
    # Since when the change has been first in the queue, waiting for workers.
    waiting_since: float | None = None

    def on(self, event: Event) -> None:
        self.phase = transition(TRANSITIONS, self.phase, event)

    @property
    def key(self) -> str:
        """The key that identifies the question, even when a front end sends it again to a new router."""
        return f"{self.frontend.asker}:{self.question.id}"

    @property
    def source(self) -> str:
        return self.question.source if isinstance(self.question, f.LoadAdapter | f.SetWeights) else ""

    @property
    def subject(self) -> str:
        question = self.question
        if isinstance(question, f.LoadAdapter):
            return f"the adapter {question.adapter.name!r}"
        return "the change"

    @property
    def needs_a_vote(self) -> bool:
        """Whether the change brings a bundle, which some worker must validate."""
        if isinstance(self.question, f.SetWeights):
            return self.question.bundle is not None
        return isinstance(self.question, f.LoadAdapter)


class Changes:
    def __init__(self, spec: RouterSpec, membership: Membership, gate: Gate, rng: random.Random) -> None:
        self.state = DesiredState()
        self.catch_up = CatchUp(membership)
        self.answers: list[tuple[FrontEndState, f.Answer]] = []  # the caller sends and removes these
        self._membership, self._gate, self._rng = membership, gate, rng
        self._model, self._worker_wait = spec.model.name.rstrip("/"), spec.settings.worker_wait
        self._queue: deque[Change] = deque()
        # A router that starts together with its workers begins a new server, and so takes over no state.
        self._born, self._heir_of = spec.born, 0 if spec.workers else spec.heir_of
        self._inherit_until = math.inf
        self._term: int | None = None  # set by this router's first commit
        # By digest: the time until which an unloading adapter is kept.
        self._keep_until: dict[str, float] = {}

    # Events.

    def ask(self, frontend: FrontEndState, question: f.Change) -> None:
        self._queue.append(change := Change(frontend, question))
        frontend.source = change.source or frontend.source

    def meet(self, shown: DesiredState, now: float) -> None:
        """Takes the state that a joining peer shows, if it is newer and belongs to this server and model."""
        ours = self.state
        if shown.rank < ours.rank or shown == ours:
            return
        checkpoint = self._membership.newest_weights
        same_checkpoint = checkpoint not in (None, DUMMY_WEIGHTS) and shown.checkpoint == checkpoint
        if shown.model != self._model and not same_checkpoint:
            log.warning("ignoring a peer's adapters, weights and pause, which are for %s", shown.model)
        elif self._heir_of is not None and shown.born not in (self._born, self._heir_of):
            log.warning("ignoring a peer's adapters, weights and pause, which are from another server")
        elif self._term is not None:
            self._term = max(shown.term, ours.term) + 1
            self._commit(self._successor(replace(ours, serial=max(shown.serial, ours.serial))))
        elif shown.rank > ours.rank:
            log.info("took a peer's state: version %r, %d adapters", shown.version, len(shown.adapters))
            self._keep_until = {each.digest: now + RECOVERY_SECONDS for each in shown.unloading}
            self._install(shown)

    def meet_worker(self, worker: WorkerState, hello: m.Hello, now: float) -> None:
        self.meet(hello.state, now)
        worker.sync.source, worker.sync.holds_extra = hello.source, hello.holds_extra
        if hello.applied:
            worker.sync.applied = self.state if hello.state == self.state else hello.state

    def take_reply(self, worker: WorkerState, message: m.Prepared | m.Applied, now: float) -> None:
        sync = worker.sync
        if sync.asked is None or sync.applying != isinstance(message, m.Applied):
            self.catch_up.expel(worker, "has answered a question that it was not asked")
        elif isinstance(message, m.Applied):
            self.catch_up.applied(worker, message)
        else:
            if message.refusal is not None and (vote := self._vote) and sync.asked is vote.proposal.state:
                vote.refusals[worker] = message.refusal
            self.catch_up.prepared(worker, message, self.state, now)

    def advance(self, now: float, *, starting: bool) -> None:
        """Advances the queued changes, and asks workers to catch up. Call it after any other event."""
        self.catch_up.expire(now)
        if self._heir_of is None and not starting:
            self._inherit_until = min(self._inherit_until, now + INHERIT_SECONDS)
            if now >= self._inherit_until:
                self._heir_of = self.state.born
        if not self._queue or self._queue[0].phase is Phase.QUEUED:
            self._tidy(now)
        while self._queue and self._advance_first(self._queue[0], now, starting):
            if self._queue[0].phase is Phase.ENDED:
                self._queue.popleft()
                self._tidy(now)
        vote = self._vote
        for worker in self.catch_up.workers:
            sync = worker.sync
            if not vote or worker not in vote.voters:
                self.catch_up.follow(worker, self.state, now)
            elif not (sync.asked or sync.prepared is vote.proposal.state or worker in vote.refusals):
                self.catch_up.prepare(worker, vote.proposal.state, vote.source, now)
        self.catch_up.mark_ready(self.state)

    # Facts for the dispatcher.

    @property
    def delays_requests(self) -> bool:
        """Whether queued requests may be waiting for the operator or for a change, and not for a worker."""
        catching_up = any(each.sync.asked and not each.sync.refusal for each in self.catch_up.workers)
        changing = bool(self._queue) and self._queue[0].phase in (Phase.PREPARING, Phase.APPLYING)
        return self.state.halted or changing or catching_up

    def status(self) -> dict[str, Any]:
        state = self.state
        return {
            "version": state.version,
            "adapters": [adapter.name for adapter in state.adapters],
            "unloading_adapters": len(state.unloading),
            "paused": state.paused,
            "sleep_level": state.sleep_level,
            "changes": [{"kind": type(each.question).__name__, "phase": each.phase} for each in self._queue],
        }

    @property
    def _vote(self) -> Change | None:
        return self._queue[0] if self._queue and self._queue[0].phase is Phase.PREPARING else None

    # The phases of the first change.

    def _advance_first(self, change: Change, now: float, starting: bool) -> bool:
        """Moves the first change to another phase if it can, and returns whether it did."""
        before, workers = change.phase, self.catch_up.workers
        match change.phase:
            case Phase.QUEUED if change.frontend not in self._membership.frontends:
                change.on(Event.REFUSE)  # a front end that comes back asks again
            case Phase.QUEUED if starting or (change.needs_a_vote and not workers):
                self._wait_for_workers(change, now)
            case Phase.QUEUED:
                self._begin(change)
            case Phase.DRAINING if self.state.halted or self._gate.drained:
                change.on(Event.DRAINED)
                change.voters, change.refusals = workers, {}
            case Phase.PREPARING:
                self._count_votes(change)
            case Phase.APPLYING if all(w.sync.applied is self.state or w.sync.stuck for w in workers):
                change.on(Event.APPLIED)
                self.answers.append((change.frontend, f.Answer(change.question.id, change.proposal.value)))
        return change.phase is not before

    def _wait_for_workers(self, change: Change, now: float) -> None:
        change.waiting_since = now if change.waiting_since is None else change.waiting_since
        at_start = isinstance(change.question, f.LoadAdapter) and change.question.at_start
        if not at_start and now - change.waiting_since > self._worker_wait:
            reason = f"the server has lacked its workers for {self._worker_wait:g} s"
            self._refuse(change, reason, unavailable=True)

    def _begin(self, change: Change) -> None:
        state, answered = self.state, dict(self.state.answered)
        change.waiting_since = None
        if change.key in answered:
            change.proposal = Proposal(state, answered[change.key])
            change.on(Event.SKIP)
            return
        epoch = f"{self._rng.getrandbits(64):x}"
        try:
            proposal = propose(state, change.question, self.catch_up.workers, epoch)
        except InvalidRequestError as error:
            self._refuse(change, str(error))
            return
        if proposal.state == state and proposal.running != "abort":
            change.proposal = proposal
            change.on(Event.SKIP)
            return
        remembered = (*state.answered, (change.key, proposal.value))[-_REMEMBERED_QUESTIONS:]
        proposed = self._successor(replace(proposal.state, answered=remembered))
        change.proposal = proposal._replace(state=proposed)
        change.on(Event.BEGIN)
        if proposal.running == "wait":
            self._gate.close(change.question)

    def _count_votes(self, change: Change) -> None:
        """Commits or refuses a change, once the votes decide it. A worker that has gone has no vote.

        The refusal of a worker that has never caught up is no veto. The change may be one of several that
        this worker needs, such as the unloading of each adapter that it cannot obtain.
        """
        proposed, workers = change.proposal.state, self.catch_up.workers
        voters = [worker for worker in change.voters if worker in workers]
        agreeing = [worker for worker in voters if worker.sync.prepared is proposed]
        refusing = [worker for worker in voters if worker in change.refusals]
        vetoing = [worker for worker in refusing if worker.sync.has_caught_up]
        if not vetoing and len(agreeing) + len(refusing) < len(voters):
            return
        if not vetoing and (agreeing or not change.needs_a_vote):
            change.on(Event.COMMIT)
            if change.proposal.running == "abort":
                self._gate.abort(None)
            self._commit(proposed)
        elif refusing:
            worker = (vetoing or refusing)[0]
            reason = f"worker {worker.info.id} has refused {change.subject}: {change.refusals[worker]}"
            self._refuse(change, reason)
        elif change.attempts + 1 < _MAX_ATTEMPTS and not any(each.sync.expelled for each in change.voters):
            change.attempts += 1
            change.on(Event.RESTART)
        else:
            self._refuse(change, "every worker ended or hung while it prepared the change", unavailable=True)
        self._gate.open()

    def _refuse(self, change: Change, reason: str, *, unavailable: bool = False) -> None:
        change.on(Event.REFUSE)
        self.answers.append((change.frontend, f.Answer(change.question.id, None, reason, unavailable)))

    # The state.

    def _tidy(self, now: float) -> None:
        """Drops the unloading adapters whose time is up, and that no request uses any more."""
        state = self.state
        self._keep_until = {
            each.digest: self._keep_until.get(each.digest, now + LINGER_SECONDS) for each in state.unloading
        }
        due = {digest for digest, until in self._keep_until.items() if now >= until}
        if due and (unused := due & self._gate.unused_adapters(state)):
            used = tuple(each for each in state.unloading if each.digest not in unused)
            self._commit(self._successor(replace(state, unloading=used)))

    def _successor(self, state: DesiredState) -> DesiredState:
        term = self.state.term + 1 if self._term is None else self._term
        checkpoint = state.checkpoint if state.weights else self._membership.newest_weights
        born, serial = max(self._born, state.born), state.serial + 1  # hosts' clocks may differ
        return replace(state, born=born, term=term, serial=serial, model=self._model, checkpoint=checkpoint)

    def _commit(self, state: DesiredState) -> None:
        self._term, self._heir_of = state.term, state.born
        self._install(state)

    def _install(self, state: DesiredState) -> None:
        earlier, self.state = self.state, state
        self._gate.move_to(state, earlier)
        self._membership.follow(state)
        for worker in self.catch_up.workers:
            worker.sync.refusal, worker.sync.failures, worker.sync.retry_at = None, 0, 0.0
            if state.sleep_level and not earlier.sleep_level:
                self.catch_up.unmap(worker)
        self.catch_up.mark_ready(state)
        if self._queue and self._queue[0].phase in (Phase.DRAINING, Phase.PREPARING):
            self._queue[0].on(Event.RESTART)
            self._gate.open()

    def check(self) -> None:
        """Asserts that each job has the state's salt, and a worker with the right weights and adapter."""
        state = self.state
        assert all(each.phase is Phase.QUEUED for each in list(self._queue)[1:]), "two changes run at once"
        for worker in self._membership.workers:
            for job in worker.jobs.values():
                request, applied = job.request, worker.sync.applied
                assert not state.halted, "a job runs under a pause"
                assert applied, "a worker that is applying a state has a job"
                assert not state.empties_caches(applied), "a worker with other weights has a job"
                assert request.params.adapter in ("", *applied.adapter_bundles), "a worker lacks an adapter"
                assert request.params.cache_salt == state.prefix_name(request.salt, request.params.adapter)
