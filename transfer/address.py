"""What an endpoint tells its peers about itself."""

import os
import socket
from pathlib import Path
from typing import Any, NamedTuple

import msgpack

from transfer.errors import TransferError

_VERSION = 1


class Address(NamedTuple):
    identity: bytes  # random: new with each endpoint, and known only to those who were given the address
    host: str
    port: int
    nbytes: int
    place: str  # see this_place
    offers: dict[str, list[Any]]  # for each transport, what a peer needs to tell whether it can use it

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    def encode(self) -> bytes:
        return bytes(msgpack.packb([_VERSION, *self]))

    @classmethod
    def decode(cls, data: bytes) -> "Address":
        match unpack(data):
            case [version, bytes(identity), str(host), int(port), int(nbytes), str(place), dict(offers)] if (
                version == _VERSION
                and 0 < port < 1 << 16
                and 0 < nbytes < 1 << 62
                and all(isinstance(name, str) and isinstance(offer, list) for name, offer in offers.items())
            ):
                return cls(identity, host, port, nbytes, place, offers)
        raise TransferError("malformed peer address, or one of another version")


def unpack(data: bytes | bytearray) -> Any:
    """The value in untrusted msgpack, or None."""
    try:
        return msgpack.unpackb(data, max_array_len=64, max_map_len=64)
    except (ValueError, TypeError, msgpack.UnpackException):
        return None


def this_place() -> str:
    """Equal for processes of one user that share a kernel, process ids and a network."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        spaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net")]
    except OSError:
        return socket.gethostname()
    return " ".join([boot, *spaces, str(os.geteuid())])
