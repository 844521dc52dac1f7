"""Runs the pulls from one peer in order, on a thread of their own, so a stalled peer delays no other."""

import logging
import socket
import threading
from collections import deque
from concurrent.futures import Future
from typing import NamedTuple

from transfer.address import Address
from transfer.channel import MAX_FRAME, Channel
from transfer.errors import Refused, TransferError, TransportUnavailable
from transfer.interface import Link, Transport
from transfer.spans import Table

log = logging.getLogger("transfer")

_SPANS_PER_REQUEST = MAX_FRAME // 32


class Pull(NamedTuple):
    lease: int
    spans: Table
    future: Future[None]


class Puller:
    """The queue of pulls from one peer, with the thread, channel and link that serve it."""

    def __init__(
        self, peer: Address, transports: dict[str, Transport], key: bytes, verify: bool, timeout: float
    ) -> None:
        self.peer = peer
        self.thread: threading.Thread | None = None  # runs while there is a link or a pull
        self.failed = False  # whether a pull lost the link, and no new link has opened since
        self._transports, self._key, self._verify, self._timeout = transports, key, verify, timeout
        self._chosen: Transport | None = None
        self._unusable: set[str] = set()
        self._channel: Channel | None = None
        self._link: Link | None = None
        self._queue: deque[Pull] = deque()
        self._changed = threading.Condition()
        self._stopped = False

    def choose(self) -> Transport:
        """Returns the first transport that the peer offers, that reaches it, and that is not ruled out."""
        with self._changed:
            if self._chosen:
                return self._chosen
            passed = ""
            for name, transport in self._transports.items():
                if name not in self.peer.offers:
                    passed += f"; it does not offer {name}"
                elif not transport.reaches(self.peer):
                    passed += f"; {name} reaches only {transport.reach}"
                elif name not in self._unusable:
                    log.info("pulling from %s over %s%s", self.peer, name, passed)
                    self._chosen = transport
                    return transport
        ours, theirs = ", ".join(self._transports), ", ".join(self.peer.offers)
        raise TransferError(
            f"no transport reaches {self.peer}: it offers {theirs}, and this side {ours}{passed}"
        )

    def submit(self, pull: Pull) -> None:
        with self._changed:
            if self._stopped:
                raise TransferError(f"{self.peer} was forgotten")
            if not self.thread:
                thread = threading.Thread(target=self._run, name="transfer-pull", daemon=True)
                thread.start()
                self.thread = thread
            self._queue.append(pull)
            self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()
            channel, link = self._channel, self._link
        if channel:
            channel.abort(hang_up=not self._maps_pool)
        if link:
            link.abort()
        self._fail_queued(f"{self.peer} was forgotten")

    @property
    def _maps_pool(self) -> bool:
        """Whether the source takes the end of the channel to mean that its pool is no longer mapped."""
        return bool((chosen := self._chosen) and chosen.maps_pool)

    def _fail_queued(self, reason: str) -> None:
        with self._changed:
            queued, self._queue = self._queue, deque()
        for pull in queued:
            if pull.future.set_running_or_notify_cancel():
                pull.future.set_exception(TransferError(reason))

    def _run(self) -> None:
        while pull := self._next():
            if pull.future.set_running_or_notify_cancel():
                self._run_pull(pull)

    def _next(self) -> Pull | None:
        """Waits for the next pull and returns it.

        Returns None, which ends the thread, if the puller was stopped or has neither a link nor a queued
        pull.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._stopped or not self._link)
            if not self._stopped:
                if self._queue:
                    return self._queue.popleft()
                self.thread = None
                return None
        self._disconnect()
        return None

    def _run_pull(self, pull: Pull) -> None:
        try:
            for first in range(0, len(pull.spans), _SPANS_PER_REQUEST):
                self._fetch(pull.lease, pull.spans[first : first + _SPANS_PER_REQUEST])
        except Exception as error:  # the transports' libraries raise many kinds of exception
            timed_out = isinstance(error, TimeoutError | BlockingIOError)
            cause = f"no progress for {self._timeout:g} s" if timed_out else str(error).partition("\n")[0]
            reason = f"pull from {self.peer} failed: {'it was forgotten' if self._stopped else cause}"
            if not isinstance(error, Refused):
                self.failed = True
                self._disconnect()
            if timed_out:
                self._fail_queued(reason)  # otherwise each queued pull would wait for its own timeout
            pull.future.set_exception(TransferError(reason))
        else:
            pull.future.set_result(None)

    def _fetch(self, lease: int, spans: Table) -> None:
        if self._channel and self._channel.readable(wait=False):  # the source hung up while we were idle
            self._disconnect()
        while not (self._channel and self._link):
            self._connect()
        channel, transport = self._channel, self.choose()
        transport.memory.prepare(spans[:, 1:])
        ranges = spans[:, ::2].astype("<i8").tobytes()
        if transport.two_sided:
            channel.send("read", lease, ranges)
            channel.reply()
        self._link.receive(spans)
        if transport.two_sided:
            channel.reply()
        if self._verify:
            channel.send("sum", lease, ranges)
            ours = transport.memory.checksums(spans[:, 1:])
            if channel.reply() != [ours]:
                raise Refused("the checksums differ")

    def _connect(self) -> None:
        """Opens a link, or rules out an unavailable transport so that the next call tries another."""
        transport = self.choose()
        channel = self._dial()
        try:
            transport.start()
            channel.send("open", transport.name)
            channel.reply()
            link = transport.connect(self.peer, channel)
        except TransportUnavailable as error:
            if len(self._transports.keys() & self.peer.offers.keys() - self._unusable) == 1:
                raise
            log.warning("cannot use %s with %s: %s", transport.name, self.peer, error)
            self._disconnect()
            with self._changed:
                self._unusable.add(transport.name)
                self._chosen = None
        else:
            with self._changed:
                self._link, self.failed = link, False

    def _dial(self) -> Channel:
        targets = socket.getaddrinfo(self.peer.host, self.peer.port, type=socket.SOCK_STREAM)
        while True:
            family, *_, target = targets.pop(0)
            with self._changed:
                if self._stopped:
                    raise TransferError("it was forgotten")
                channel = self._channel = Channel(socket.socket(family), self._timeout)
            try:
                channel.dial(target, self.peer, self._key)
            except OSError:
                if not targets:
                    raise
                channel.close()
            else:
                return channel

    def _disconnect(self) -> None:
        with self._changed:
            channel, link, self._channel, self._link = self._channel, self._link, None, None
        if channel and not self._maps_pool:
            channel.close()
        try:
            if link:
                link.close()
        except Exception as error:
            log.warning("cannot close the link to %s: %s", self.peer, error)
        if channel:
            channel.close()
