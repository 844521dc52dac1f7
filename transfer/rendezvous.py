"""How the two ranks of a torch.distributed group find each other, over their authenticated channel."""

import socket
import struct
from datetime import timedelta
from typing import Any

from torch._C._distributed_c10d import Store

from transfer.channel import Channel
from transfer.errors import TransferError


class ChannelStore(Store):
    """A torch.distributed store that exchanges its keys with one peer over a `Channel`.

    A TCPStore would listen on every interface. A group holds only the C++ half of its store, so the caller
    must keep the Python object alive.
    """

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel
        self._values: dict[str, bytes] = {}
        self._peer_finished = False

    def set(self, key: str, value: Any) -> None:
        self._values[key] = bytes(value)
        self._channel.send("ok", key, bytes(value))

    def get(self, key: str) -> bytes:
        while key not in self._values:
            if self._peer_finished:
                raise TransferError("the peer left the rendezvous early")
            self._take()
        return self._values[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def finish(self) -> None:
        """Tells the peer that this side's group has formed, and waits until the peer says the same."""
        self._channel.send("ok")
        self._wait_for_peer()

    def _wait_for_peer(self) -> None:
        """Waits for the peer's `finish`, reading past any keys that this side never asked for."""
        while not self._peer_finished:
            self._take()

    def _take(self) -> None:
        match self._channel.reply():
            case []:
                self._peer_finished = True
            case [str(key), bytes(value)] if len(self._values) < 64:
                self._values[key] = value
            case _:
                raise TransferError("malformed rendezvous")


class GlooStore(ChannelStore):
    """A store that withholds the peer's address from Gloo's listening side until the peer has connected.

    Gloo's own wait for that connection cannot be interrupted, and lasts five timeouts. A connection that
    comes later still, from a peer that was frozen, reaches a freed object and crashes the process.
    """

    def set(self, key: str, value: Any) -> None:
        self._ours = bytes(value)
        super().set(key, value)

    def get(self, key: str) -> bytes:
        value = super().get(key)
        if _gloo_address(self._ours) < _gloo_address(value):
            self._wait_for_peer()
        return value


def _gloo_address(value: bytes) -> tuple[bytes, int]:
    """Returns the host and port in a Gloo store value, to be compared as `Device::isInitiator` does.

    The side with the greater address connects to the other. The value begins with a host name and a
    `sockaddr`, each after its length. The port stays in network byte order, as it does in Gloo's comparison.
    """
    (name_bytes,) = struct.unpack_from("=Q", value)
    family, port, rest = struct.unpack_from("=HH20s", value, 8 + name_bytes + 8)
    return rest[:4] if family == socket.AF_INET else rest[4:], port
