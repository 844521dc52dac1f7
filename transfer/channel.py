"""An authenticated TCP connection that carries small frames, and raw bytes straight to and from pointers."""

import contextlib
import ctypes
import errno
import hmac
import os
import secrets
import select
import socket
import struct
import threading
from typing import Any

import msgspec
import numpy as np

from transfer.address import Address
from transfer.errors import Refused, TransferError, TransportUnavailable
from transfer.spans import Table

MAX_FRAME = 2 << 20
_GREETING = b"transfer/1"
_NONCE, _PROOF = 16, 32
_HANDSHAKE_SECONDS = 5.0  # how long the source waits for a peer to prove its key
_IOV_MAX = 1024

_libc = ctypes.CDLL(None, use_errno=True)
for _call in (_libc.sendmsg, _libc.recvmsg):
    _call.argtypes, _call.restype = [ctypes.c_int, ctypes.c_void_p, ctypes.c_int], ctypes.c_ssize_t


class Channel:
    """One end of the TCP connection between a puller and a source.

    One thread uses and closes it, but any thread may `abort` it. A send or receive fails after `timeout`
    seconds without progress.
    """

    def __init__(self, sock: socket.socket, timeout: float) -> None:
        self._socket = sock
        self._timeout = timeout
        self._closing = threading.Lock()
        self.aborted = False

    def dial(self, target: Any, peer: Address, key: bytes) -> None:
        """Connects to the source at `target`. In the handshake, both sides prove that they hold `key`."""
        self._socket.settimeout(self._timeout)
        self._socket.connect(target)
        self._configure(self._timeout)
        greeting = self._read(len(_GREETING) + _NONCE)
        if not greeting.startswith(_GREETING):
            raise TransferError("what listens there is not an endpoint of this version")
        nonce = secrets.token_bytes(_NONCE)
        subject = bytes(greeting) + nonce + peer.identity
        self._socket.sendall(nonce + hmac.digest(key, b"puller" + subject, "sha256"))
        if not hmac.compare_digest(self._read(_PROOF), hmac.digest(key, b"source" + subject, "sha256")):
            raise TransferError("refused: the keys differ, or the peer has restarted")

    def admit(self, identity: bytes, key: bytes) -> None:
        """Runs the source's half of `dial`. Nothing is parsed until the peer proves that it holds `key`."""
        self._configure(_HANDSHAKE_SECONDS)
        greeting = _GREETING + secrets.token_bytes(_NONCE)
        self._socket.sendall(greeting)
        answer = self._socket.recv(_NONCE + _PROOF, socket.MSG_WAITALL)
        subject = greeting + answer[:_NONCE] + identity
        if not hmac.compare_digest(answer[_NONCE:], hmac.digest(key, b"puller" + subject, "sha256")):
            self._socket.sendall(bytes(_PROOF))
            raise TransferError("wrong key, or an address from before a restart")
        self._socket.sendall(hmac.digest(key, b"source" + subject, "sha256"))
        self._configure(self._timeout)

    @property
    def local_host(self) -> str:
        return str(self._socket.getsockname()[0])

    def send(self, *message: Any) -> None:
        body = msgspec.msgpack.encode(message)
        self._socket.sendall(len(body).to_bytes(4, "little") + body)

    def receive(self) -> list[Any]:
        size = int.from_bytes(self._read(4), "little")
        if size > MAX_FRAME:
            raise TransferError(f"oversized frame of {size} bytes")
        try:
            return msgspec.msgpack.decode(self._read(size), type=list[Any])
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise TransferError("malformed frame") from None

    def reply(self) -> list[Any]:
        """Receives the peer's next reply, and returns the values after its "ok". Any other reply raises."""
        match self.receive():
            case ["ok", *values]:
                return values
            case ["refused", str(reason)]:
                raise Refused(reason)
            case ["unavailable", str(reason)]:
                raise TransportUnavailable(reason)
        raise TransferError("malformed reply")

    def send_from(self, blocks: Table) -> None:
        self._move(_libc.sendmsg, blocks, 0)

    def receive_into(self, blocks: Table) -> None:
        self._move(_libc.recvmsg, blocks, socket.MSG_WAITALL)

    def readable(self, *, wait: bool) -> bool:
        """Returns whether the peer has sent something or has hung up. With `wait`, blocks until it has."""
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(None if wait else 0))

    def hung_up(self) -> bool:
        """Returns whether either side has ended the connection, even if there is still something to read."""
        poll = select.poll()
        poll.register(self._socket, select.POLLRDHUP)
        return bool(poll.poll(0))

    def abort(self, *, hang_up: bool = True) -> None:
        """Makes this side's calls raise. Without `hang_up`, the peer notices nothing until `close`."""
        self.aborted = True
        with self._closing, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR if hang_up else socket.SHUT_RD)

    def close(self) -> None:
        with self._closing:
            self._socket.close()

    def _configure(self, timeout: float) -> None:
        # The kernel enforces the timeout, so that a long copy is one blocking call outside the GIL.
        self._socket.setblocking(True)
        timeval = struct.pack("ll", *divmod(max(1, int(timeout * 1e6)), 10**6))
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _read(self, nbytes: int) -> bytearray:
        data = bytearray(nbytes)
        rest = memoryview(data)
        while rest and not self.aborted and (count := self._socket.recv_into(rest, 0, socket.MSG_WAITALL)):
            rest = rest[count:]
        if rest:
            raise ConnectionError("the connection closed")
        return data

    def _move(self, call: Any, blocks: Table, flags: int) -> None:
        """Sends or receives all the rows of (pointer, nbytes) in `blocks`. `call` is sendmsg or recvmsg.

        The rows have the layout of `struct iovec`, so no Python object is made for a row.
        """
        rest = np.array(blocks, np.int64, order="C")
        while len(rest):
            header = (ctypes.c_size_t * 7)(0, 0, rest.ctypes.data, min(len(rest), _IOV_MAX))  # struct msghdr
            count = 0 if self.aborted else call(self._socket.fileno(), header, flags)
            if count == 0:
                raise ConnectionError("the connection closed")
            if count < 0:
                if (code := ctypes.get_errno()) == errno.EINTR:
                    continue
                raise OSError(code, os.strerror(code))
            ends = rest[:_IOV_MAX, 1].cumsum()
            whole = int(ends.searchsorted(count, side="right"))
            rest = rest[whole:]
            if part := count - (ends[whole - 1] if whole else 0):
                rest[0] += (part, -part)
