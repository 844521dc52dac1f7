"""The thread that owns the router's socket and its dispatcher."""

import contextlib
import logging
import os
import random
import threading
import time
from pathlib import Path

import zmq

from disagg import net
from disagg.checkpoint.identity import hash_weights, weights_stamp
from disagg.errors import DisaggError
from disagg.protocol import wire
from disagg.protocol.link import HEARTBEAT
from disagg.router.dispatch.dispatcher import Dispatcher
from disagg.settings.specs import RouterSpec

_COMPLAINT_SECONDS = 5.0

log = logging.getLogger(__name__)


class RouterLoop:
    def __init__(self, spec: RouterSpec) -> None:
        self.dispatcher = Dispatcher(spec, random.Random(), os.getpid())
        self._spec = spec
        self._inbox = net.Inbox()
        self._routes: dict[int, bytes] = {}  # session: ZeroMQ's id for its current connection
        self._hashed: tuple[object, str | None] = None, None  # the weights' stamp, and their digest
        self._complain_at = 0.0
        self._stopped = False

    def stop(self) -> None:
        """Ends `run`. Any thread may call it."""
        self._stopped = True
        self._inbox.post(lambda: None)

    def run(self, listener: int) -> None:
        """Serves on a listening descriptor, and closes it at the end. A broken invariant raises."""
        with contextlib.closing(self._inbox), contextlib.closing(net.Hub(listener, self._spec.key)) as hub:
            poller, next_tick = zmq.Poller(), time.monotonic()
            poller.register(hub.socket, zmq.POLLIN)
            poller.register(self._inbox.fileno(), zmq.POLLIN)
            while not self._stopped:
                ready = dict(poller.poll(max(0, int((next_tick - time.monotonic()) * 1000) + 1)))
                now = time.monotonic()
                if self._inbox.fileno() in ready:
                    self._inbox.run_all()
                for route, data in hub.receive():
                    self._receive(hub, route, data, now)
                if now >= next_tick:
                    # No tick after this process has stalled: the peers' heartbeats may not be here yet.
                    if now - next_tick < 4 * HEARTBEAT:
                        self.dispatcher.tick(now)
                    next_tick = now + HEARTBEAT
                self._transmit(hub, now)
                if self.dispatcher.membership.begin_reading():
                    threading.Thread(target=self._read_weights, name="disagg weights").start()

    def _receive(self, hub: net.Hub, route: bytes, data: bytes, now: float) -> None:
        try:
            frame = wire.unpack(data)
        except wire.MalformedError as error:
            if isinstance(error, wire.VersionError):
                hub.send(route, wire.pack(None))
            if now >= self._complain_at:
                self._complain_at = now + _COMPLAINT_SECONDS
                log.warning("dropped a malformed control message: %s", error)
        else:
            self._routes[frame.sender] = route
            self.dispatcher.receive(frame, now)

    def _transmit(self, hub: net.Hub, now: float) -> None:
        membership = self.dispatcher.membership
        frames = self.dispatcher.frames(now)
        closed = {
            each.receiver for each in frames if not hub.send(self._routes[each.receiver], wire.pack(each))
        }
        for peer in filter(None, map(membership.by_session, closed)):
            self.dispatcher.lose(peer, "its connection closed")
            self._inbox.post(lambda: None)  # wakes the loop for another pass, to send what `lose` has queued
        if len(self._routes) > len(membership.workers) + len(membership.stores) + len(membership.frontends):
            self._routes = {link.peer: self._routes[link.peer] for link in membership.links}

    def _read_weights(self) -> None:
        """Hashes the router's copy of the weights, which it needs only to know what its workers must have."""
        folder, digest = Path(self._spec.folder), None
        with contextlib.suppress(DisaggError, OSError):  # the router has no complete copy
            if (stamp := weights_stamp(folder)) != self._hashed[0]:
                self._hashed = stamp, hash_weights(folder)
            digest = self._hashed[1]
        self._inbox.post(lambda: self.dispatcher.membership.end_reading(digest))
