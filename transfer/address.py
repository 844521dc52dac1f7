"""An endpoint's address: what a peer needs to connect to it and to choose a transport."""

import os
import socket
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from transfer.errors import TransferError

_VERSION = 1
_Port = Annotated[int, msgspec.Meta(gt=0, lt=1 << 16)]
_Size = Annotated[int, msgspec.Meta(gt=0, lt=1 << 62)]
# _VERSION, then the fields of `Address`.
_Encoded = tuple[Literal[1], bytes, str, _Port, _Size, str, dict[str, list[Any]]]


class Address(NamedTuple):
    identity: bytes  # random: new with each endpoint, and known only to those who were given the address
    host: str
    port: int
    nbytes: int
    place: str  # the endpoint's `this_place()`
    offers: dict[str, list[Any]]  # for each transport, what a peer needs to tell whether it can use it

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    def encode(self) -> bytes:
        return msgspec.msgpack.encode([_VERSION, *self])

    @classmethod
    def decode(cls, data: bytes) -> "Address":
        try:
            return cls(*msgspec.msgpack.decode(data, type=_Encoded)[1:])
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise TransferError("malformed peer address, or one of another version") from None


def this_place() -> str:
    """Returns a string that is equal for one user's processes that share a kernel, pids and a network."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        spaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net")]
    except OSError:
        return socket.gethostname()
    return " ".join([boot, *spaces, str(os.geteuid())])
