"""The serving side of an endpoint: a listener, and a thread for each peer that has connected.

After the handshake, the puller asks and the source answers "ok", "refused" or "unavailable":

    open, transport       ok; then whatever the transport needs to form its link
    read, lease, ranges   ok; the bytes, over the link; ok again if the lease is still live
    sum, lease, ranges    ok, checksums
"""

import contextlib
import logging
import select
import socket
import threading
import time

import numpy as np

from transfer.channel import Channel
from transfer.errors import Refused, TransferError, TransportUnavailable
from transfer.grants import Grants
from transfer.interface import Link, Transport
from transfer.memory import Memory
from transfer.spans import checked

log = logging.getLogger("transfer")

MAX_UNAUTHENTICATED = 64  # connections still in their handshake; one more closes the oldest


class Source:
    def __init__(
        self,
        listener: socket.socket,
        memory: Memory,
        transports: dict[str, Transport],
        identity: bytes,
        key: bytes,
        timeout: float,
    ) -> None:
        self.grants = Grants()
        self._memory, self._transports = memory, transports
        self._identity, self._key, self._timeout = identity, key, timeout
        self._lock = threading.Lock()
        self._threads: dict[Channel, threading.Thread] = {}
        self._unauthenticated: dict[Channel, None] = {}
        self._links: dict[Channel, Link] = {}
        self._mappers: set[Channel] = set()  # the channels of the peers that may have the pool mapped
        self._unmapped = threading.Condition(self._lock)
        # Closing a listener does not wake its thread on every platform, so the thread also polls one end of a
        # socket pair, and `stop` closes the other end.
        self._stop, stopped = socket.socketpair()
        self._listening = threading.Thread(
            target=self._listen, args=(listener, stopped), name="transfer-listen", daemon=True
        )
        self._listening.start()

    def wait_until_unmapped(self) -> bool:
        """Waits until every peer that mapped the pool has hung up. Returns False after the timeout."""
        with self._unmapped:
            return self._unmapped.wait_for(lambda: not self._mappers, self._timeout)

    def stop(self) -> list[threading.Thread]:
        """Stops listening and aborts every connection. Returns the threads that have yet to end."""
        self._stop.close()
        self._listening.join()
        with self._lock:
            threads, links = dict(self._threads), list(self._links.values())
        for channel in threads:
            channel.abort()
        for link in links:
            link.abort()
        return list(threads.values())

    def _listen(self, listener: socket.socket, stopped: socket.socket) -> None:
        with listener, stopped:
            listener.setblocking(False)
            poll = select.poll()
            poll.register(listener, select.POLLIN)
            poll.register(stopped, select.POLLIN)
            while stopped.fileno() not in dict(poll.poll()):
                try:
                    self._start_serving(*listener.accept())
                except (OSError, RuntimeError) as error:
                    log.warning("cannot accept a connection: %s", error)
                    # We are out of descriptors or threads, and the listener stays readable, so the loop would
                    # spin.
                    time.sleep(0.1)

    def _start_serving(self, sock: socket.socket, origin: tuple[str, int]) -> None:
        channel = Channel(sock, self._timeout)
        thread = threading.Thread(
            target=self._run, args=(channel, origin), name="transfer-serve", daemon=True
        )
        with self._lock:
            thread.start()
            self._threads[channel] = thread
            self._unauthenticated[channel] = None
            if len(self._unauthenticated) > MAX_UNAUTHENTICATED:
                oldest = next(iter(self._unauthenticated))
                del self._unauthenticated[oldest]
                oldest.abort()

    def _run(self, channel: Channel, origin: tuple[str, int]) -> None:
        try:
            channel.admit(self._identity, self._key)
            with self._lock:
                self._unauthenticated.pop(channel, None)
            self._serve(channel)
        except Exception as error:  # any error that a peer causes ends only its own connection
            expected = isinstance(error, ConnectionError) or channel.aborted
            (log.debug if expected else log.warning)("dropped the peer at %s: %s", origin[0], error)
        finally:
            channel.close()
            with self._lock:
                self._unauthenticated.pop(channel, None)
                self._links.pop(channel, None)
                del self._threads[channel]
                self._mappers.discard(channel)
                self._unmapped.notify_all()

    def _serve(self, channel: Channel) -> None:
        match channel.receive():
            case ["open", str(name)] if name in self._transports:
                transport = self._transports[name]
            case _:
                raise TransferError("malformed request")
        try:
            transport.start()
        except TransportUnavailable as error:
            channel.send("unavailable", str(error))
            return
        if transport.maps_pool:
            with self._lock:
                self._mappers.add(channel)
        channel.send("ok")
        with contextlib.closing(transport.accept(channel)) as link:
            with self._lock:
                self._links[channel] = link
            while channel.readable(wait=True):
                try:
                    self._answer(channel, link if transport.two_sided else None)
                except Refused as error:
                    channel.send("refused", str(error))

    def _answer(self, channel: Channel, link: Link | None) -> None:
        match channel.receive():
            case ["read" | "sum" as verb, int(lease), bytes(table)] if len(table) % 16 == 0:
                ranges = checked(np.frombuffer(table, "<i8").reshape(-1, 2), self._memory.nbytes)
            case _:
                raise TransferError("malformed request")
        self.grants.require(lease, ranges)
        if verb == "sum":
            channel.send("ok", self._memory.checksums(ranges))
            return
        if link is None:
            raise TransferError("a read request on a one-sided transport")
        channel.send("ok")
        link.send(ranges)
        if not self.grants.live(lease):
            raise Refused(f"lease {lease} was revoked during the transfer")
        channel.send("ok")
