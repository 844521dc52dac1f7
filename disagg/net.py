"""Listening sockets, and the ZeroMQ connections between processes, which the cluster key protects."""

import contextlib
import functools
import hashlib
import ipaddress
import os
import queue
import socket
import threading
from collections.abc import Callable, Iterator
from urllib.parse import urlsplit

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from disagg import cluster_key
from disagg.errors import DisaggError
from disagg.protocol import wire

DEFAULT_CONTROL = "127.0.0.1:7100"
_REFUSED_HANDSHAKES = 5
_BACKLOG = 1 << 16  # connections that may wait to be accepted; the kernel lowers it to net.core.somaxconn
# Plain ints, because arithmetic on ZeroMQ's enums takes longer than a send.
_EVENTS, _NOBLOCK, _MORE = int(zmq.EVENTS), int(zmq.NOBLOCK), int(zmq.SNDMORE)

Socket = zmq.Socket[bytes]


def split_address(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(address if "://" in address else f"tcp://{address}")
        if parts.scheme == "tcp" and parts.hostname and parts.port is not None and not parts.path:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise DisaggError(f"{address!r} is not a control address: give HOST:PORT, as the router prints it")


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def reachable(address: str, own: str | None = None) -> str:
    """Returns the address at which to connect to a socket that is bound to `address`.

    A wildcard host is replaced by `own`, this host's address for remote peers, or else by loopback.
    """
    host, port = split_address(address)
    return join_address({"0.0.0.0": own or "127.0.0.1", "::": own or "::1"}.get(host, host), port)


def address_towards(address: str) -> str:
    """Returns this host's IP address on the route to `address`. The datagram probe sends nothing."""
    host, port = split_address(address)
    try:
        family, kind, _, _, target = min(socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM))
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    except (OSError, UnicodeError) as error:
        raise DisaggError(
            f"cannot find a route to {address} ({error}); to wait for it, give --host"
        ) from None


def bind(host: str, port: int, purpose: str = "") -> socket.socket:
    """Returns a listening socket, which outlives the processes that serve on it. Port 0 takes a free port."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        sock = socket.create_server(
            (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
        )
    except (OSError, OverflowError, ValueError) as error:
        code = getattr(error, "errno", None) or 0
        reason = os.strerror(code).lower() if code > 0 else error
        raise DisaggError(f"cannot listen{purpose} on {host} port {port}: {reason}") from None
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # accepted connections inherit the option
    sock.setblocking(False)
    return sock


def resolve(address: str) -> tuple[str, int]:
    """Returns the IP address and the port on which a router with this control address listens."""
    host, port = split_address(address)
    try:
        return str(min(socket.getaddrinfo(host, None), key=lambda found: found[0])[4][0]), port
    except (OSError, UnicodeError) as error:
        raise DisaggError(f"cannot listen for workers on {address}: {error}") from None


def control_key(address: str, given: bytes) -> bytes:
    """Returns the cluster key of a router that listens at `address`.

    Beyond loopback the key must be given, because no other host has this host's default key.
    """
    host, _ = resolve(address)
    if not given and not ipaddress.ip_address(host).is_loopback:
        raise DisaggError(f"listening for workers on {host} needs a cluster key: set {cluster_key.VARIABLE}")
    return given or cluster_key.default()


def bind_control(address: str) -> tuple[socket.socket, str]:
    """Returns the router's listening socket, and the address to which it is bound."""
    host, port = resolve(address)
    sock = bind(host, port, " for workers")
    return sock, join_address(host, sock.getsockname()[1])


class _End:
    def __init__(self, kind: int) -> None:
        self._context: zmq.Context[Socket] = zmq.Context()
        self.socket = self._context.socket(kind)
        self.socket.maxmsgsize = wire.MAX_BYTES

    @property
    def readable(self) -> bool:
        return bool(self.socket.getsockopt(_EVENTS) & 1)  # type: ignore[operator]

    def close(self) -> None:
        self._context.destroy(linger=0)


class Hub(_End):
    """The listening end of many connections, such as the router's. It takes over a listening descriptor."""

    def __init__(self, listener: int, key: bytes, purpose: bytes = b"router") -> None:
        super().__init__(zmq.ROUTER)
        self.socket.router_mandatory = True  # a send to a peer whose connection has closed fails at once
        if key:
            # The hub's public key is derived from the cluster key and never sent, so only a peer that
            # holds the cluster key can connect.
            self.socket.curve_secretkey = _secret(key, purpose)
            self.socket.curve_server = True
        self.socket.use_fd = listener
        self.socket.bind("tcp://127.0.0.1:0")  # with a descriptor, the address is not used

    def receive(self) -> Iterator[tuple[bytes, bytes]]:
        """Yields the frames that have arrived, each after the route (ZeroMQ's id) of its connection."""
        while self.readable:
            route, data, *_ = self.socket.recv_multipart()
            yield route, data

    def send(self, route: bytes, data: bytes) -> bool:
        """Sends a frame to the peer at `route`. Returns False if that connection has closed."""
        try:
            self.socket.send(route, _NOBLOCK | _MORE)
            self.socket.send(data, _NOBLOCK)
        except zmq.Again:
            pass  # the queue is full; the link will resend the frame
        except zmq.ZMQError:
            return False
        return True


class Dealer(_End):
    """A worker's or a front end's connection to the router. It reconnects whenever it breaks."""

    def __init__(self, address: str, key: bytes, who: str) -> None:
        host, port = split_address(address)
        super().__init__(zmq.DEALER)
        dealer, self._failures = self.socket, 0
        self._refusal = (
            f"{address} refuses this {who}: the cluster key differs, or it is no router. "
            f"Across users, hosts or containers, give every command the same {cluster_key.VARIABLE}"
        )
        dealer.ipv6 = ":" in host
        dealer.immediate = True  # nothing queues up for a router that is not there
        # ZeroMQ's heartbeats detect a router whose host has vanished without closing the connection.
        dealer.heartbeat_ivl, dealer.heartbeat_timeout = 5_000, 15_000
        _prove_key(dealer, key, b"router")
        failures = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
        self._monitor = dealer.get_monitor_socket(failures | zmq.EVENT_HANDSHAKE_SUCCEEDED)
        dealer.connect(f"tcp://{join_address(host, port)}")

    def receive(self) -> Iterator[bytes]:
        while self.readable:
            yield self.socket.recv()

    def send(self, data: bytes) -> None:
        with contextlib.suppress(zmq.Again):  # the link will resend a frame that is dropped here
            self.socket.send(data, _NOBLOCK)

    def check_handshakes(self) -> None:
        """Raises if the last `_REFUSED_HANDSHAKES` handshakes with the router have all failed."""
        while self._monitor.poll(0):
            succeeded = recv_monitor_message(self._monitor)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED
            self._failures = 0 if succeeded else self._failures + 1
        if self._failures >= _REFUSED_HANDSHAKES:
            raise DisaggError(self._refusal)


class Responder:
    """A `Hub` on a free port, and a thread that replies to a `Caller`'s questions with `answer`'s frames."""

    def __init__(
        self,
        host: str,
        key: bytes,
        purpose: bytes,
        answer: Callable[[bytes], list[bytes]],
        advertise: str | None,
    ) -> None:
        self._answer = answer
        listener = bind(host, 0, f" for pulls of {purpose.decode()}")
        self.address = join_address(advertise or host, listener.getsockname()[1])
        self._hub = Hub(listener.detach(), key, purpose)
        self._inbox, self._closed = Inbox(), False
        self._thread = threading.Thread(target=self._serve, name=f"disagg {purpose.decode()}", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        self._inbox.post(lambda: None)
        self._thread.join()
        self._inbox.close()

    def _serve(self) -> None:
        with contextlib.closing(self._hub) as hub:
            poller = zmq.Poller()
            poller.register(hub.socket, zmq.POLLIN)
            poller.register(self._inbox.fileno(), zmq.POLLIN)
            while not self._closed:
                poller.poll()
                for route, question in hub.receive():
                    if self._closed:
                        return
                    with contextlib.suppress(zmq.ZMQError):  # the caller has gone, or will time out
                        hub.socket.send_multipart([route, *self._answer(question)], zmq.NOBLOCK, copy=False)


class Caller(_End):
    """A short connection to a `Hub` with the same `purpose`, whose replies may have any size."""

    def __init__(self, address: str, key: bytes, purpose: bytes) -> None:
        host, port = split_address(address)
        super().__init__(zmq.DEALER)
        self.socket.maxmsgsize, self.socket.ipv6 = -1, ":" in host
        _prove_key(self.socket, key, purpose)
        self.socket.connect(f"tcp://{join_address(host, port)}")


def _prove_key(client: Socket, key: bytes, purpose: bytes) -> None:
    """Sets a client socket's keys, before it connects to a `Hub` with this key and purpose."""
    if key:
        client.curve_serverkey = zmq.curve_public(_secret(key, purpose))
        client.curve_publickey, client.curve_secretkey = zmq.curve_keypair()


@functools.lru_cache(8)  # a worker connects anew for each pull of pixels
def _secret(key: bytes, purpose: bytes) -> bytes:
    secret: bytes = z85.encode(hashlib.pbkdf2_hmac("sha256", key, b"disagg " + purpose, 10_000))
    return secret


class Inbox:
    """A queue of calls, which other threads and signal handlers post to a thread that polls `fileno()`."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._woken, self._wake = socket.socketpair()
        self._wake.setblocking(False)
        self.fileno = self._woken.fileno

    def post(self, call: Callable[[], object]) -> None:
        self._calls.put(call)
        # The socket is closed, or is full and so will wake the thread anyway.
        with contextlib.suppress(OSError):
            self._wake.send(b"\0")

    def run_next(self) -> None:
        """Runs the next call, and waits for one if there is none."""
        self._calls.get()()

    def run_all(self) -> None:
        """Runs every posted call. It blocks unless `fileno()` is readable."""
        self._woken.recv(4096)
        while not self._calls.empty():
            self.run_next()

    def close(self) -> None:
        self._woken.close()
        self._wake.close()
