"""The main thread of a worker or store, which runs its session. Other threads post calls to it."""

import contextlib
import time
from abc import ABC, abstractmethod

import zmq

from disagg import net
from disagg.errors import DisaggError
from disagg.peer.actions import Action
from disagg.peer.session import Session


class PeerLoop(ABC):
    """The event loop of a worker or a store, and its session's `Host`.

    A subclass says how actions are performed.
    """

    def __init__(self) -> None:
        self.inbox = net.Inbox()
        self._stopped = False

    @abstractmethod
    def perform(self, action: Action) -> None: ...

    def transmit(self, frame: bytes) -> None:
        self._dealer.send(frame)

    def leave(self) -> None:
        """Asks the router for a drain. Any thread or a signal handler may call it."""
        self.inbox.post(lambda: self._session.leave())

    def stop(self) -> None:
        """Ends `run` at once. Any thread may call it."""
        self._stopped = True
        self.inbox.post(lambda: None)

    def run(self, session: Session, router: str, key: bytes) -> None:
        """Serves the router until drained or stopped."""
        self._session = session
        self._dealer = dealer = net.Dealer(router, key, "worker")
        with contextlib.closing(dealer):
            poller = zmq.Poller()
            poller.register(dealer.socket, zmq.POLLIN)
            poller.register(self.inbox.fileno(), zmq.POLLIN)
            while not (self._stopped or session.retired):
                ready = dict(poller.poll(max(0, int((session.next_tick - time.monotonic()) * 1000) + 1)))
                now = time.monotonic()
                if self.inbox.fileno() in ready:
                    self.inbox.run_all()
                if dealer.socket in ready:
                    for data in dealer.receive():
                        session.receive(data, now)
                if now >= session.next_tick:
                    dealer.check_handshakes()
                if session.refusal:
                    raise DisaggError(f"the router refused this {session.kind}: {session.refusal}")
                session.run_once(now)
