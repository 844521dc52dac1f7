"""The router's logic. It holds each live request's tokens, so a request outlives any worker."""

import dataclasses
import logging
import random
from collections import Counter
from typing import Any

from disagg.errors import DisaggError, InvalidRequestError
from disagg.protocol import frontend as f
from disagg.protocol import messages as m
from disagg.protocol.costs import Costs
from disagg.protocol.link import Unreadable
from disagg.protocol.tower_costs import TowerCosts
from disagg.protocol.wire import Frame
from disagg.router.dispatch import statistics
from disagg.router.dispatch.balance import Balancer
from disagg.router.dispatch.changes import Changes
from disagg.router.dispatch.gate import Gate
from disagg.router.dispatch.jobs import Jobs
from disagg.router.dispatch.membership import Applicant, Membership
from disagg.router.dispatch.phases import Event, Phase
from disagg.router.dispatch.placement import Placement
from disagg.router.dispatch.queue import Queue
from disagg.router.dispatch.relay import Relay
from disagg.router.dispatch.requests import Requests
from disagg.router.dispatch.startup import Startup
from disagg.router.dispatch.state import (
    FrontEndState,
    Job,
    PeerState,
    Save,
    StoreState,
    WorkerState,
)
from disagg.router.dispatch.stores import Stores
from disagg.settings.specs import RouterSpec

# A front end that is silent for this long loses its requests, and submits them again if it wakes.
FRONTEND_PATIENCE = 10.0
# A request fails once this many workers have died while computing it, with no new token in between.
MAX_STRIKES = 4

log = logging.getLogger(__name__)


class Dispatcher:
    """The router's state machine.

    It takes frames through `receive` and the time through `tick`, and `frames` returns what to send.
    """

    def __init__(self, spec: RouterSpec, rng: random.Random, pid: int) -> None:
        self.settings = settings = spec.settings
        self.counters, self.timings = statistics.Counters(), statistics.Timings()
        self._answers, self._responses = statistics.Answers(), statistics.Responses()
        self.membership = Membership(rng, spec.model, spec.served_weights)
        self.workers, self.frontends = self.membership.workers, self.membership.frontends
        self.stores = self.membership.stores
        self.jobs = Jobs()
        self._stores = Stores(self.workers, self.stores, self.jobs, self.counters)
        self._placement = Placement(self.workers, self.stores, settings)
        self._requests = Requests(
            self.jobs, self._placement, self.counters, self.timings, settings.max_requests
        )
        self.requests = self._requests.live
        self._relay = Relay(self.jobs, self._placement, self.counters, self.timings)
        self._balancer = Balancer(self.workers, self.jobs, self._placement, self._relay, settings)
        self._queue = Queue(self.workers, self.jobs, self._placement, self._requests, settings.worker_wait)
        self._gate = Gate(self.membership, self._requests, self.jobs)
        self.changes = Changes(spec, self.membership, self._gate, rng)
        self._spec, self._pid = spec, pid
        self._startup = Startup(spec.workers, spec.stores)
        self._changed = False  # whether placement must run again; a plain decode token does not set this

    def receive(self, frame: Frame, now: float) -> None:
        if (peer := self.membership.by_session(frame.sender)) is None:
            self.membership.greet(frame, now)
        elif peer.link.owns(frame):
            self._handle_all(peer, peer.link.receive(frame, now), now)

    def lose(self, peer: PeerState | FrontEndState, why: str) -> None:
        """Removes a peer.

        A lost worker's jobs go on elsewhere, and a lost front end's requests are cancelled.
        """
        self._changed = True
        if isinstance(peer, WorkerState):
            self._lose_worker(peer, why)
        elif isinstance(peer, StoreState):
            self._stores.lose(peer, why)
        if isinstance(peer, PeerState):
            for other in (*self.workers, *self.stores):
                other.link.send(m.PeerGone(peer.info.pool.addresses))
            return
        log.log(logging.WARNING if peer.requests else logging.DEBUG, "front end %s left: %s", peer.name, why)
        self.frontends.remove(peer)
        self._responses.forget(peer)
        for request in list(peer.requests.values()):
            self._requests.end(request)

    def _lose_worker(self, worker: WorkerState, why: str) -> None:
        level = logging.INFO if worker.retired else logging.WARNING
        log.log(level, "worker %s left: %s", worker.info.id, why)
        self.membership.remove(worker)
        computing = {job.request: None for job in worker.jobs.values() if job.inbound is None}
        for job in list(worker.jobs.values()):
            if job.phase in (Phase.PREFETCHING, Phase.PULLING):
                self._relay.redirect(job)
            else:
                self.jobs.requeue(job)
        for handoff in list(worker.leases.values()):
            self.counters.handoff_failures += isinstance(handoff.receiver, Job)
            self.jobs.close(handoff)
        for request in computing:
            self.counters.failovers += 1
            request.strikes += 1
            request.fetched = False
            if request.strikes >= MAX_STRIKES:
                reason = f"{MAX_STRIKES} workers in a row died while serving this request"
                self._requests.fail(request, DisaggError(reason))

    def tick(self, now: float) -> None:
        """Handles timeouts, renews leases and rebalances the workers.

        Call it every `HEARTBEAT` seconds, after taking the frames that have arrived.
        """
        self.membership.expire(now, self.settings.worker_timeout)
        self._startup.tick()
        self._stores.abandon_slow_reads(now)
        for worker in (*self.workers, *self.stores):
            if worker.link.broken(now, self.settings.worker_timeout):
                self.lose(worker, f"no answer for {self.settings.worker_timeout:g} s")
            elif worker.leases:
                worker.link.send(m.Renew([*worker.leases]))
        for frontend in [each for each in self.frontends if each.link.broken(now, FRONTEND_PATIENCE)]:
            self.lose(frontend, f"no answer for {FRONTEND_PATIENCE:g} s")
        self._queue.fail_stranded(now, delayed=self.changes.delays_requests)
        self._balancer.rebalance()
        self._changed = True

    def frames(self, now: float) -> list[Frame]:
        """Admits waiting peers, places queued jobs, and returns the frames to transmit."""
        self._admit(now)
        if self._changed:
            self._changed = False
            self.changes.advance(now, starting=self._startup.goes_on(self.workers, self.stores))
            if not self.changes.state.halted:
                self._queue.place(now)
            self._stores.update()
            self._balancer.update()
            self._publish()
            # Sent after the new state, so that an asker already has that state.
            for frontend, answer in self.changes.answers:
                frontend.send(answer)
            self.changes.answers.clear()
        return self.membership.frames(now)

    def _admit(self, now: float) -> None:
        for applicant in list(self.membership.applicants.values()):
            if applicant.refused or not (applicant.answered and applicant.inbox):
                continue
            hello, *rest = applicant.inbox
            peer: PeerState | FrontEndState | None = None
            if isinstance(hello, m.Hello | m.StoreHello):
                peer = self._admit_peer(applicant, hello, now)
            elif isinstance(hello, f.Attach):
                if peer := self.membership.attach(applicant, hello):
                    self.changes.meet(hello.desired, now)
                    if hello.store:
                        self._startup.expect_store(hello.store)
            else:
                self.membership.refuse(applicant, f"a peer began with {getattr(hello, 'reason', 'no hello')}")
            if peer:
                self._changed = True
                self._handle_all(peer, rest, now)

    def _admit_peer(
        self, applicant: Applicant, hello: m.Hello | m.StoreHello, now: float
    ) -> PeerState | None:
        if namesake := self.membership.by_id(hello.info.id):
            if namesake.info.pool != hello.info.pool:
                if not applicant.warned:
                    log.warning("a second worker named %s waits for the first to go", hello.info.id)
                applicant.warned = True
                return None
            self.lose(namesake, "it has started a new session")
        if isinstance(hello, m.StoreHello):
            return self.membership.admit_store(applicant, hello)
        if worker := self.membership.admit(applicant, hello):
            self._queue.had_tower |= bool(hello.info.tower)
            self.changes.meet_worker(worker, hello, now)
        return worker

    def _handle_all(self, peer: PeerState | FrontEndState, messages: list[Any], now: float) -> None:
        for message in messages:
            if isinstance(message, Unreadable):
                self.lose(peer, f"it sent a malformed message: {message.reason}")
                return
            if isinstance(peer, PeerState):
                self._handle(peer, message, now)
            else:
                self._serve(peer, message, now)

    # Messages from workers and stores.

    def _handle(self, peer: PeerState, message: m.FromPeer, now: float) -> None:
        match message:
            case m.Tokens(drawn):
                self._changed |= self._requests.emit(peer, drawn, now)
                return
            case m.Usage():
                self.counters.add_usage(peer.usage, message)
                peer.usage = message
                return
            case m.CacheChanges(changes, more):
                peer.cached.apply(changes)
                if peer.cache_known or more:
                    return
                peer.cache_known = True
            case Costs() if isinstance(peer, WorkerState):
                peer.costs = message
            case TowerCosts() if isinstance(peer, WorkerState):
                self._placement.towers.observe(peer, message)
            case m.Prepared() | m.Applied() if isinstance(peer, WorkerState):
                self.changes.take_reply(peer, message, now)
            case m.AdaptersInSlots(adapters) if isinstance(peer, WorkerState):
                peer.in_slots = adapters
            case m.Leaving():
                peer.draining = True
                if isinstance(peer, WorkerState):
                    peer.signalled_at = now
            case m.Exported():
                self._relay.exported(peer, message, now)
            case m.Offered() if isinstance(peer, WorkerState):
                self._relay.offered(peer, message)
            case m.LeaseStatus():
                self._relay.lease_status(peer, message, now)
            case m.Revoked(lease) if lease in peer.leases:
                self._relay.revoked(peer.leases[lease])
            case _ if isinstance(peer, StoreState):
                self._handle_store(peer, message)
            case _ if isinstance(message, m.ToJob) and (job := peer.jobs.get(message.ticket)):
                self._update(job, message, now)
            case _:
                self.counters.stale_messages += 1
        self._changed = True

    def _handle_store(self, store: StoreState, message: m.FromPeer) -> None:
        match message:
            case m.DiskUsage():
                store.disk = message
            case m.Pulled(ticket) if ticket in store.saves:
                self._relay.pulled(store.saves[ticket], message)
            case m.PullFailed(ticket, reason) if ticket in store.saves:
                self._relay.not_saved(store.saves[ticket], reason)
            case _:
                self.counters.stale_messages += 1

    def _update(self, job: Job, message: m.ToJob, now: float) -> None:
        request = job.request
        match message:
            case m.Started(_, sample, cached, remaining):
                job.on(Event.REPORT)
                job.prefill_tokens_left = remaining if remaining > 1 else 0
                output = request.outputs.get(sample)
                covered = len(request.prompt) + len(output) - 1 if output else request.prefilled
                self.counters.recomputed_tokens += max(0, covered - cached)
                if request.reached is not job.worker:
                    request.reached = job.worker
                    request.frontend.send(f.Reached(request.id, job.worker.info.id))
                if request.cached_tokens is None:
                    request.cached_tokens = cached
                    self.counters.cached_tokens += cached
                    self.timings.queue.observe(now - request.submitted_at)
            case m.Progress(_, computed, remaining):
                job.on(Event.REPORT)
                job.prefill_tokens_left = remaining
                request.prefilled = max(request.prefilled, computed)
            case m.AwaitingPixels():
                job.on(Event.REPORT)
                # The job is still a prompt, but counts as no backlog until its next `Progress`.
                job.prefill_tokens_left = 1
            case m.Scored(_, start, choices):
                job.on(Event.REPORT)
                request.frontend.send(m.Scored(request.id, start, choices))
            case m.Pulled():
                self._relay.pulled(job, message)
            case m.PullFailed(_, reason):
                self._relay.failed(job, reason)
            case m.OrderFailed(_, reason, invalid):
                reason = f"worker {job.worker.info.id} cannot serve this request, because {reason}"
                self._requests.fail(request, (InvalidRequestError if invalid else DisaggError)(reason))

    # Messages from front ends.

    def _announce_grammars(self) -> None:
        for worker in self.workers:
            if not worker.expects_grammars:
                worker.expects_grammars = True
                worker.link.send(m.ExpectGrammars())

    def _serve(self, frontend: FrontEndState, message: f.FromFrontEnd, now: float) -> None:
        match message:
            case f.Responded():
                self._responses.update(frontend, message)
                return
            case f.Ended():
                self._answers.observe(message)
                return
            case f.Submit():
                self._gate.submit(frontend, message, self.changes.state, now)
                if message.params.structured_outputs:
                    self._announce_grammars()
            case f.Abort(request_id, sample) if request_id in frontend.requests:
                self._requests.end(frontend.requests[request_id], sample, now)
            case f.WorkerExited(name) if worker := self.membership.by_id(name):
                self.lose(worker, "its process ended")
            case f.GetStatus() | f.Drain() | f.SetRole():
                answer = self._answer(message)
                self._publish()  # so that a client that has the answer finds /health to agree
                frontend.send(answer)
            case f.OffersBundles(source):
                frontend.source = source
            case f.UsesAdapters():
                frontend.uses = message
            case f.AbortRequests(number, names):
                frontend.send(f.Answer(number, self._gate.abort(names)))
            case _ if isinstance(message, f.Change):
                self.changes.ask(frontend, message)
        self._changed = True

    def _answer(self, question: f.GetStatus | f.Drain | f.SetRole) -> f.Answer:
        if isinstance(question, f.GetStatus):
            figures = statistics.Figures(self.timings, self._answers, self._responses.rows())
            return f.Answer(question.id, (self.status(), figures))
        worker = self.membership.by_id(question.worker)
        if not isinstance(worker, WorkerState):
            known = ", ".join(each.info.id for each in self.workers) or "none"
            return f.Answer(
                question.id, refusal=f"no worker is named {question.worker!r}; the workers are: {known}"
            )
        if isinstance(question, f.SetRole):
            worker.role = question.role
        else:
            worker.draining = worker.dismissed = True
        worker.link.send(m.Remember(worker.role, worker.dismissed))
        return f.Answer(question.id)

    def status(self) -> dict[str, Any]:
        return dataclasses.asdict(self.counters) | {
            "policy": self.settings.policy,
            "requests": len(self.requests),
            "waiting": len(self.jobs.queue),
            "waiting_tokens": sum(job.length for job in self.jobs.queue),
            "weights": self.membership.newest_weights,
            **self.changes.status(),
            **statistics.adapters_in_use(self.requests),
            "router": {"pid": self._pid},
            "frontends": [
                {"id": each.name, "pid": each.pid, "requests": len(each.requests)}
                for each in self.frontends
                if each.name
            ],
            "workers": [statistics.worker_status(worker) for worker in self._listed()],
            "stores": [statistics.store_status(store) for store in self.stores if store.cache_known],
        }

    def _listed(self) -> list[WorkerState]:
        return sorted(self.workers, key=lambda each: (each.role != "prefill", each.info.id))

    def _publish(self) -> None:
        """Sends the server's state to each front end that has not yet been told it."""
        workers = {
            w.info.id: f.WorkerSummary(w.role, w.draining, w.info.cache_size, w.sync.stuck)
            for w in self._listed()
        }
        largest = max((worker.info for worker in self.workers), key=lambda info: info.capacity, default=None)
        state = f.ServerState(
            self._pid,
            self._startup.goes_on(self.workers, self.stores),
            workers,
            [frontend.name for frontend in self.frontends],
            self._spec.max_model_len,
            (largest.max_model_len, largest.pool_tokens) if largest else None,
            self.membership.weights,
            [store.info.id for store in self.stores if store.cache_known],
            self.workers[-1].cache_form if self.workers else None,
            self.settings.control or "",
            self._queue.all_lack_towers(),
            self.changes.state,
            self.changes.catch_up.sources,
            max((worker.info.adapter_slots for worker in self.workers), default=0),
        )
        for frontend in self.frontends:
            if frontend.told != state:
                frontend.told = state
                frontend.send(state)

    def check(self) -> None:
        """Asserts the invariants. They hold between any two calls of the other methods."""
        self.changes.check()
        jobs = [job for request in self.requests for job in request.jobs]
        holders = (*self.workers, *self.stores)
        placed = [job for worker in holders for job in worker.jobs.values()]
        assert Counter(jobs) == Counter(self.jobs.queue + placed), "a job is in no place, or in two"
        assert all(job.phase is Phase.QUEUED for job in self.jobs.queue)
        assert set(self.requests) == {each for peer in self.frontends for each in peer.requests.values()}
        for request in self.requests:
            owned = [s for job in request.jobs if job.phase is not Phase.PREFETCHING for s in job.samples]
            assert sorted(owned) == sorted(request.outputs), "a sample has no owner, or two"
        for job in placed:
            assert job.peer.variant == job.request.variant, "an answer mixes two models"
            assert (job.inbound is None) == (job.phase in (Phase.COMPUTING, Phase.MOVING))
            if handoff := job.inbound:
                assert handoff.receiver is job
                assert handoff.holder.leases[handoff.handle.lease] is handoff
                assert (handoff.sender is not None) == (job.phase is Phase.PREFETCHING)
        for handoff in (handoff for worker in holders for handoff in worker.leases.values()):
            assert handoff.sender or handoff.receiver, "nobody will acknowledge a lease"
            assert handoff.sender is None or handoff.sender.outbound is handoff
            assert not isinstance(handoff.receiver, Save) or handoff.receiver.peer in self.stores
        for save in (save for store in self.stores for save in store.saves.values()):
            assert save.inbound.holder in self.workers
            assert save.inbound.holder.leases[save.inbound.handle.lease].receiver is save
