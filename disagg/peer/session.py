"""A worker's or a store's session with the router. It drives their decisions, also in the simulator."""

import logging
import random
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Protocol

from cache_manager import CacheEvent
from disagg.peer.actions import Action
from disagg.protocol import messages as m
from disagg.protocol import wire
from disagg.protocol.cache_index import CacheIndex, changes_of
from disagg.protocol.link import HEARTBEAT, WINDOW_BYTES, Link

ROUTER_PATIENCE = 10.0
_CHANGES_AT_ONCE = 2048
_SAVING_SECONDS = 30.0  # how long a drained worker or store has to save its cache

log = logging.getLogger(__name__)


class Peer(Protocol):
    """What a session drives: a worker's `Engine`, or a store's `Keeper`."""

    outbox: list[m.FromPeer]
    actions: list[Action]

    def tick(self, now: float) -> None: ...

    def reset(self) -> None: ...

    def retire(self) -> None:
        """Begins to save the cached prefixes that would otherwise be lost when the process exits."""

    def usage(self) -> m.Usage: ...

    def take_events(self) -> list[CacheEvent]: ...


class Host(Protocol):
    """A session's access to the transport and the socket. No call waits for its work to end."""

    def perform(self, action: Action) -> None:
        """Performs an action. The host reports the end of a pull to the peer's `pull_ended`."""

    def transmit(self, frame: bytes) -> None: ...


class Session(ABC):
    """Connects an engine or a keeper to the router and to its host.

    The host calls `run_once` after every event, and at `next_tick`.
    """

    kind: ClassVar[str]  # "worker" or "store"
    accepts: ClassVar[Any]  # the type of the messages that the router may send

    def __init__(self, peer: Peer, host: Host, rng: random.Random, now: float) -> None:
        self._peer = peer
        self.next_tick = now
        self.refusal: str | None = None
        self.retired = False
        self._host, self._rng = host, rng
        self._leaving = False
        self._retire_by: float | None = None
        self._cached = CacheIndex()
        self._served = ""  # the model of the last router that admitted this peer
        self._join(now)

    @abstractmethod
    def _hello(self) -> wire.Message:
        """Returns the first message of a new session."""

    @abstractmethod
    def _handle(self, message: Any, now: float) -> None:
        """Passes on a message that is not about the session itself."""

    @abstractmethod
    def _advance(self, now: float) -> None:
        """Lets the peer start whatever has become possible, and calls `_flush`."""

    def _join(self, now: float) -> None:
        self.joined = False
        self._link = Link(self._rng.getrandbits(62) + 1, self.accepts, now)
        self._link.send(self._hello())
        self._usage = m.Usage()
        self._unreported, self._reported = CacheIndex(self._cached), False

    def _rejoin(self, why: str, now: float) -> None:
        log.warning("%s: dropping all requests", why)
        self._peer.reset()
        self.retired = self._leaving
        self._join(now)

    def receive(self, data: bytes, now: float) -> None:
        try:
            frame = wire.unpack(data)
        except wire.VersionError as error:
            self.refusal = str(error)
            return
        if not self._link.owns(frame):
            return
        if frame.closed:
            self._rejoin("the router has ended this session", now)
            return
        for message in self._link.receive(frame, now):
            match message:
                case m.Welcome(model):
                    self.joined, self._served = True, model
                case m.Refused(reason):
                    self.refusal = reason
                case m.Retire():
                    self._leaving, self._retire_by = True, now + _SAVING_SECONDS
                    self._peer.retire()
                case _:
                    self._handle(message, now)

    def leave(self) -> None:
        """Asks the router to drain this peer. `retired` becomes true once the process may exit."""
        self._leaving = True
        self._link.send(m.Leaving())
        self.retired = not self.joined

    def run_once(self, now: float) -> None:
        """Advances the peer, and passes its work and its messages to the host."""
        if now >= self.next_tick:
            self._tick(now)
        self._advance(now)
        if self._retire_by is not None and (not self._usage.unsaved or now > self._retire_by):
            self.retired = True

    def _tick(self, now: float) -> None:
        self.next_tick = now + HEARTBEAT
        if self._link.peer and self._link.broken(now, ROUTER_PATIENCE):
            self._rejoin("the router is silent", now)
        self._peer.tick(now)

    def _flush(self, now: float) -> None:
        """Performs the peer's actions, and then sends its messages.

        With that order, a receiver may read exported pages by the time it hears of them.
        """
        self._perform_actions()
        self._report()
        for frame in self._link.frames(now):
            self._host.transmit(wire.pack(frame))

    def _perform_actions(self) -> None:
        for action in self._peer.actions:
            self._host.perform(action)
        self._peer.actions.clear()

    def _report(self) -> None:
        """Sends the router the cache's changes, the usage, and then the peer's outbox.

        With that order, whoever sees a request end sees its effects too.
        """
        peer, link = self._peer, self._link
        if changes := list(changes_of(peer.take_events())):
            self._cached.apply(changes)
            self._unreported.apply(changes)
        # A new router learns of a large cache a piece at a time, so that no token waits behind it.
        while self.joined and (self._unreported or not self._reported) and link.backlog < WINDOW_BYTES // 2:
            link.send(m.CacheChanges(self._unreported.take(_CHANGES_AT_ONCE), bool(self._unreported)))
            self._reported = not self._unreported
        if (usage := peer.usage()) != self._usage:
            self._usage = usage
            link.send(usage)
        for message in peer.outbox:
            link.send(message)
        peer.outbox.clear()
