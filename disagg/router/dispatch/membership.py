"""The router's peers, and who may join. A worker needs the router's model and the others' cache layout.

Weights can be replaced while the server runs. Other weights are let in once the router's own copy holds
them, or once the operator has drained every worker. A worker that was serving keeps its place when the router
is restarted with the same MODEL, whatever weights that name now leads to.

The newest weights are those that the router's copy changed to last, or that took over after a drain of every
worker. Workers with any others are `outdated`, and placement avoids them.

While an update of the weights is in force, none of that applies. A worker may then join with any weights, and
counts as having the checkpoint that the update is laid over. It gets jobs only if it really has that
checkpoint, or if the update has every tensor.
"""

import logging
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from disagg.protocol import messages as m
from disagg.protocol.desired import DesiredState
from disagg.protocol.frontend import Attach, FromFrontEnd
from disagg.protocol.identity import DUMMY_WEIGHTS, ModelIdentity
from disagg.protocol.link import Link
from disagg.protocol.wire import Frame
from disagg.router.dispatch.numerics import warn_of_other_workers, warn_of_store
from disagg.router.dispatch.state import FrontEndState, PeerState, StoreState, WorkerState

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Applicant:
    """A peer that has opened a session, but has not been admitted."""

    link: Link
    inbox: list[Any] = field(default_factory=list)  # its hello, and what followed
    # The peer has replied to the router, so its hello is no stray copy of an old frame.
    answered: bool = False
    # The number of the reading (a hashing of the router's weights) that must end before this worker's unknown
    # weights are judged.
    reading: int | None = None
    warned: bool = False  # whether the log has said that a worker of the same name has joined already
    refused: bool = False


class Membership:
    def __init__(self, rng: random.Random, model: ModelIdentity, served: str | None) -> None:
        """Starts with no members. `served` is the digest of the weights of the previous router's workers."""
        self.workers: list[WorkerState] = []
        self.stores: list[StoreState] = []
        self.frontends: list[FrontEndState] = []
        self.applicants: dict[int, Applicant] = {}  # by session
        self.model = model
        self._rng = rng
        self._own_weights = model.weights  # the digest of the router's own copy
        self._weights = served or model.weights  # the digest that workers should have
        self._updated: str | None = None  # the checkpoint that an update is laid over, if one is in force
        self._readings_begun = self._readings_ended = 0
        self._readings_wanted = 1
        self._dismissed = False  # whether the worker that left most recently had been drained by the operator
        self._has_served = served is not None
        self._admitted: set[str | None] = set()  # the weights of every worker that has joined this router
        self._rejections: list[Frame] = []

    @property
    def weights(self) -> tuple[str | None, str | None]:
        """The digests of the router's own weights and of those that are being served.

        With them, the next router can admit these workers without hashing the weights first.
        """
        return self._own_weights, self._weights if self._has_served else None

    @property
    def newest_weights(self) -> str | None:
        return self._updated or self._weights

    def follow(self, state: DesiredState) -> None:
        """Takes a new desired state, whose update decides which checkpoint the workers count as having."""
        self._updated = state.checkpoint if state.weights else None
        self._mark_checkpoints()

    def by_session(self, session: int) -> PeerState | FrontEndState | None:
        peers: list[PeerState | FrontEndState] = [*self.workers, *self.stores, *self.frontends]
        return next((peer for peer in peers if peer.link.peer == session), None)

    def by_id(self, name: str) -> PeerState | None:
        return next((peer for peer in (*self.workers, *self.stores) if peer.info.id == name), None)

    @property
    def links(self) -> Iterator[Link]:
        for peers in (self.workers, self.stores, self.frontends, self.applicants.values()):
            yield from (peer.link for peer in peers)

    def frames(self, now: float) -> list[Frame]:
        """Returns the frames to transmit. Each goes to the session that its `receiver` names."""
        for frontend in self.frontends:
            frontend.flush()
        frames, self._rejections = self._rejections, []
        return frames + [frame for link in self.links for frame in link.frames(now)]

    def greet(self, frame: Frame, now: float) -> None:
        """Takes a frame from a peer that is not a member.

        A new session becomes an applicant, and a frame of an unknown older session is rejected.
        """
        if not frame.receiver and frame.sender not in self.applicants:
            link = Link(self._rng.getrandbits(62) + 1, m.FromPeer | FromFrontEnd, now)
            self.applicants[frame.sender] = Applicant(link)
        applicant = self.applicants.get(frame.sender)
        if applicant and applicant.link.owns(frame):
            applicant.inbox += applicant.link.receive(frame, now)
            applicant.answered |= bool(frame.receiver)
        else:
            self._rejections.append(frame.rejection())

    def expire(self, now: float, patience: float) -> None:
        """Drops the applicants that have not answered for `patience` seconds."""
        self.applicants = {
            key: each for key, each in self.applicants.items() if not each.link.broken(now, patience)
        }

    def begin_reading(self) -> bool:
        """Returns whether the router should now hash its copy of the weights, and then call `end_reading`."""
        begins = self._readings_ended == self._readings_begun < self._readings_wanted
        self._readings_begun += begins
        return begins

    def end_reading(self, weights: str | None) -> None:
        """Takes the digest of the router's copy of the weights, or None if it has no copy.

        If the digest has changed, these become the newest weights.
        """
        self._readings_ended += 1
        if weights not in (None, self._own_weights):
            replaced = self._own_weights or any(each.checkpoint != weights for each in self.workers)
            if replaced and not self._updated:
                log.warning("the weights of %s have been replaced: new workers take over", self.model)
            self._weights = self._own_weights = weights
            self._mark_checkpoints()

    def _want_reading(self) -> int:
        """Asks for a hashing of the router's weights that begins after now, and returns its number."""
        self._readings_wanted = self._readings_begun + 1
        return self._readings_wanted

    def _mark_checkpoints(self) -> None:
        for worker in self.workers:
            worker.count_as(self._updated or worker.info.model.weights)
            worker.outdated = worker.checkpoint != self.newest_weights
        self._note_forms()

    def admit(self, applicant: Applicant, hello: m.Hello) -> WorkerState | None:
        """Admits a worker, and returns its state.

        Returns None if it is refused, or must wait until the router has hashed its own weights again.
        """
        info = hello.info
        difference = self._difference(info.model, info.fingerprint)
        by_files = difference is None and not self._updated
        if by_files and self._was_serving(hello):
            self._weights = self._weights or info.model.weights
            if info.model.weights != self._weights and not hello.state.weights:
                log.warning("worker %s goes on with weights that %s no longer holds", info.id, self.model)
        elif by_files and not self._knows(info.model.weights):
            applicant.reading = applicant.reading or self._want_reading()
            if applicant.reading > self._readings_ended:
                return None
            difference = self._weights_difference(info.model)
            if difference is None:
                if self._weights and info.model.weights not in (self._own_weights, DUMMY_WEIGHTS):
                    log.warning("worker %s takes over with other weights, from %s", info.id, info.model)
                self._weights = info.model.weights
        if difference:
            self._refuse_model(applicant, f"worker {info.id}", difference, info.model)
            return None
        log.info("worker %s joined (%s, pid %d on %s)", info.id, info.role, info.pid, info.host)
        self._has_served = True
        self._admitted.add(info.model.weights)
        del self.applicants[applicant.link.peer]
        applicant.link.send(m.Welcome(self.model.name))
        self.workers.append(WorkerState(info, applicant.link, hello.costs, info.role, info.transport))
        self._mark_checkpoints()
        if self.workers[-1].outdated:  # perhaps the operator has gone back to the earlier weights
            self._want_reading()
        warn_of_other_workers(self.workers[-1], self.workers[:-1])
        for store in self.stores:
            warn_of_store(store, self.workers[-1:])
        return self.workers[-1]

    def admit_store(self, applicant: Applicant, hello: m.StoreHello) -> StoreState | None:
        """Admits or refuses a store.

        Its weights are not checked, since it serves only workers of its own variant.
        """
        info = hello.info
        if difference := self._difference(info.model, None):
            self._refuse_model(applicant, f"store {info.id}", difference, info.model)
            return None
        log.info("store %s joined (pid %d on %s)", info.id, info.pid, info.host)
        del self.applicants[applicant.link.peer]
        applicant.link.send(m.Welcome())
        self.stores.append(StoreState(info, applicant.link))
        warn_of_store(self.stores[-1], self.workers)
        self._note_forms()
        return self.stores[-1]

    def _note_forms(self) -> None:
        """Keeps each store's `two_forms` true while any worker that can read from it has two forms."""
        for store in self.stores:
            forms = [worker.info.two_forms for worker in self.workers if worker.variant == store.variant]
            store.two_forms = any(forms)

    def attach(self, applicant: Applicant, hello: Attach) -> FrontEndState | None:
        """Admits a front end and returns its state, or refuses it and returns None."""
        if hello.model and (difference := self._difference(hello.model, None)):
            self._refuse_model(
                applicant, f"front end {hello.name}" if hello.name else "it", difference, hello.model
            )
            return None
        del self.applicants[applicant.link.peer]
        self.frontends.append(
            FrontEndState(hello.name, hello.pid, applicant.link, asker=hello.asker, source=hello.source)
        )
        return self.frontends[-1]

    def _refuse_model(self, applicant: Applicant, who: str, difference: str, model: ModelIdentity) -> None:
        self.refuse(applicant, f"{who} {difference}. It runs {model}, and the server {self.model}")

    @staticmethod
    def refuse(applicant: Applicant, reason: str) -> None:
        log.error("refused: %s", reason)
        applicant.refused = True
        applicant.link.send(m.Refused(reason))

    def remove(self, worker: WorkerState) -> None:
        self.workers.remove(worker)
        self._dismissed = worker.dismissed
        self._note_forms()

    def _difference(self, model: ModelIdentity, fingerprint: dict[str, str] | None) -> str | None:
        """Describes the first way in which a peer's model differs from the server's, apart from its weights.

        Returns None if they agree.
        """
        ours, theirs = self.model.config | self.model.images, model.config | model.images
        if self.model.tokenizer and model.tokenizer:
            ours["tokenizer"], theirs["tokenizer"] = self.model.tokenizer, model.tokenizer
        if self.workers and fingerprint is not None:
            ours, theirs = ours | self.workers[0].info.fingerprint, theirs | fingerprint
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                return _differs(name, theirs.get(name), ours.get(name))
        return None

    def _was_serving(self, hello: m.Hello) -> bool:
        """Returns whether a worker has served this router's MODEL, and has not been replaced here since."""
        weights = hello.info.model.weights
        if not hello.served or weights == DUMMY_WEIGHTS:
            return False
        has_successors = any(each.info.model.weights == self._weights for each in self.workers)
        same_model = hello.served.rstrip("/") == self.model.name.rstrip("/")
        return same_model and not (weights in self._admitted and has_successors)

    def _knows(self, weights: str | None) -> bool:
        return weights == self._weights or any(weights == each.info.model.weights for each in self.workers)

    def _weights_difference(self, model: ModelIdentity) -> str | None:
        """Returns why a worker with unknown weights may not join, or None if it may.

        Once it has joined, its weights are the server's.
        """
        if model.weights == self._own_weights and not (self.workers and self._weights == DUMMY_WEIGHTS):
            return None
        if not self.workers:
            if self._dismissed or (model.weights == DUMMY_WEIGHTS and not self._has_served):
                return None
            if self._own_weights is None and model.weights != DUMMY_WEIGHTS:
                # With no copy of the weights, all that the router can compare is the commit.
                ours, theirs = self.model.commit, model.commit
                return _differs("revision", theirs, ours) if ours and theirs and ours != theirs else None
        return _differs("weights", model.weights, self._weights)


def _differs(name: str, theirs: str | None, ours: str | None) -> str:
    return f"differs in {name}: it has {theirs or 'none'}, and the server has {ours or 'none'}"
