"""`Endpoint`, which serves a pool's leased byte ranges to peers and pulls ranges from their pools."""

import atexit
import contextlib
import ipaddress
import logging
import secrets
import socket
import threading
import time
from concurrent.futures import Future
from typing import Self

from numpy.typing import ArrayLike

from transfer.address import Address, this_place
from transfer.errors import TransferError, TransportUnavailable
from transfer.interface import Transport
from transfer.loopback import Loopback
from transfer.memory import Memory
from transfer.pairwise import Gloo, Nccl
from transfer.puller import Pull, Puller
from transfer.shm import Shm
from transfer.source import Source
from transfer.spans import checked, merged
from transfer.tcp import Tcp
from transfer.ucx import Ucx
from transfer.ucx_agent import rdma_ports

_KINDS = {kind.name: kind for kind in (Loopback, Shm, Tcp, Ucx, Gloo, Nccl)}
TRANSPORTS = tuple(_KINDS)
_CLOSE_SECONDS = 2.0

log = logging.getLogger("transfer")


class Endpoint:
    """Serves `memory` to peers, and pulls from their pools into `memory`. Every method is thread-safe.

    It listens on `host` and `port`, and tells peers to dial `advertise`, by default that host. Peers must
    hold the same `key`. With `verify`, each pull compares checksums with the source. A pull fails when it has
    made no progress for `timeout` seconds.
    """

    def __init__(
        self,
        memory: Memory,
        transport: str = "auto",
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        advertise: str | None = None,
        key: bytes | None = None,
        verify: bool = False,
        timeout: float = 30.0,
    ) -> None:
        if not 0 < timeout < 1e6:
            raise TransferError(f"the timeout must be a positive number of seconds, not {timeout}")
        self.memory = memory
        self._key, self._verify, self._timeout = key or b"", verify, timeout
        with contextlib.ExitStack() as on_failure:
            listener = on_failure.enter_context(_listen(host, port, keyed=bool(key)))
            host, port = listener.getsockname()[:2]
            self._transports = _make_transports(transport, memory, host, timeout)
            on_failure.pop_all()
        self.transports = tuple(self._transports)
        advertise = advertise or (socket.gethostname() if ipaddress.ip_address(host).is_unspecified else host)
        identity = secrets.token_bytes(16)
        offers = {name: made.offer for name, made in self._transports.items()}
        self.address = Address(identity, advertise, port, memory.nbytes, this_place(), offers).encode()
        self._source = Source(listener, memory, self._transports, identity, self._key, timeout)
        self._pullers: dict[bytes, Puller] = {}
        self._forgotten: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._closed = False
        # Close before exit: a thread that returns from a C++ library while the interpreter shuts down aborts
        # the process.
        atexit.register(self.close)

    def choose(self, peer_address: bytes) -> str:
        """Returns the name of the transport that is used for pulls from this peer."""
        return self._puller(peer_address).choose().name

    def grant(self, lease: int, ranges: ArrayLike) -> None:
        """Lets peers pull these rows of (offset, nbytes) under `lease`, as well as those granted before.

        The bytes must already be fully written.
        """
        self._source.grants.grant(lease, checked(ranges, self.memory.nbytes))

    def revoke(self, lease: int) -> None:
        self._source.grants.revoke(lease)

    def pull(self, peer_address: bytes, lease: int, spans: ArrayLike) -> Future[None]:
        """Starts to copy rows of (remote offset, local offset, nbytes) from a peer. Never blocks or raises.

        The returned future completes, with None or a `TransferError`, only once the pull can write no more
        bytes to the local pool.
        """
        future: Future[None] = Future()
        try:
            puller = self._puller(peer_address)
            table = merged(checked(spans, puller.peer.nbytes, self.memory.nbytes))
            puller.submit(Pull(int(lease), table, future))
        except (TransferError, TypeError, ValueError, RuntimeError) as error:
            future.set_exception(TransferError(str(error)))
        return future

    def forget(self, peer_address: bytes) -> None:
        """Ends the pulls from a peer as early as the transport allows, and drops their connection."""
        with self._lock:
            puller = self._pullers.pop(peer_address, None)
            if puller and (thread := puller.thread):
                self._forgotten = [*filter(threading.Thread.is_alive, self._forgotten), thread]
        if puller:
            puller.stop()

    def close(self, *, after_peers: bool = False) -> None:
        """Ends all pulls, and stops serving the pool.

        With `after_peers`, it first waits until the peers that have mapped the pool have called `forget` or
        `close`, or have ended. CUDA leaves it undefined to free memory that another process has mapped.
        """
        with self._lock:
            if self._closed:
                return
            self._closed = True
            peers = list(self._pullers)
        atexit.unregister(self.close)
        for peer in peers:
            self.forget(peer)
        # Wait only after forgetting our own peers. Otherwise two endpoints that have mapped each other's
        # pools would wait for each other.
        if after_peers and not self._source.wait_until_unmapped():
            log.warning("a peer still has the pool mapped after %g s, and keeps its memory", self._timeout)
        threads = self._source.stop() + self._forgotten
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))
        # A read that cannot be cancelled keeps its thread, and through it the transport and the memory.
        if not any(thread.is_alive() for thread in threads):
            for transport in self._transports.values():
                transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _puller(self, address: bytes) -> Puller:
        with self._lock:
            if self._closed:
                raise TransferError("the endpoint is closed")
            if address not in self._pullers:
                peer = Address.decode(address)
                new = Puller(peer, self._transports, self._key, self._verify, self._timeout)
                # A late pull from a peer that was already forgotten must not leave an entry for ever.
                self._pullers = {a: p for a, p in self._pullers.items() if p.thread or not p.failed}
                self._pullers[address] = new
            return self._pullers[address]


def _listen(host: str, port: int, *, keyed: bool) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, target = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        if not keyed and not ipaddress.ip_address(target[0]).is_loopback:
            raise TransferError(f"listening on {host}, beyond loopback, needs a key")
        return socket.create_server((str(target[0]), port), family=family)
    except (OSError, OverflowError, UnicodeError) as error:
        raise TransferError(f"cannot listen on {host}:{port}: {error}") from error


def _make_transports(name: str, memory: Memory, host: str, timeout: float) -> dict[str, Transport]:
    if name in _KINDS:
        named = _KINDS[name](memory, host, timeout)
        named.start()
        return {name: named}
    if name != "auto":
        raise TransportUnavailable(f"unknown transport {name!r}: use auto, {', '.join(TRANSPORTS)}")
    # Without RDMA, UCX runs over TCP, but is slower than our tcp transport, checks no key, and cannot cancel
    # a read. NCCL comes last because its receive spins on the GPU until the source sends, which stalls
    # anything that must wait for the whole GPU.
    order = ("shm", "ucx", "tcp", "gloo", "nccl") if rdma_ports() else ("shm", "tcp", "ucx", "gloo", "nccl")
    made: dict[str, Transport] = {}
    for name in order:
        try:
            made[name] = _KINDS[name](memory, host, timeout)
        except TransportUnavailable as error:
            log.info("auto leaves out %s: %s", name, error)
    return made
