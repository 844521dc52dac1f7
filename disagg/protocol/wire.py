"""Encodes values as MessagePack, and checks them on receipt.

A new last field with a default breaks no peer.
"""

from typing import TypeVar

import msgspec

VERSION = 4
FRAME_BYTES = 64 << 10  # max size of a frame's data
MAX_BYTES = FRAME_BYTES + 128  # max size of a whole encoded frame

T = TypeVar("T")

encode = msgspec.msgpack.Encoder().encode


class Value(msgspec.Struct, array_like=True, gc=False):
    """A struct that is encoded as a list of its fields."""


class Message(Value, tag=True):
    """A struct that is encoded as its class name and then its fields, so that a union can be decoded."""


class Frame(Value):
    """A piece of a `Link`'s stream of bytes. With no data it is a heartbeat."""

    sender: int  # each end of each session has its own random id
    receiver: int  # 0 until the sender has heard from the other end
    offset: int  # where `data` begins in the sender's stream
    received: int  # how many bytes of the other end's stream the sender has received
    data: bytes = b""
    closed: bool = False

    def rejection(self) -> "Frame":
        """Returns the frame that tells this frame's sender that its session is over."""
        return Frame(self.receiver, self.sender, 0, 0, closed=True)


class MalformedError(ValueError):
    """The bytes are not the value that was expected."""


class VersionError(MalformedError):
    """The peer runs a release with another protocol version."""


def decode(data: bytes | msgspec.Raw, kind: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise MalformedError(str(error)) from None


def pack(frame: Frame | None) -> bytes:
    """Encodes a frame after the protocol's version, which comes first in every release.

    With no frame, the result only tells a peer our version.
    """
    return encode((VERSION, frame))


def unpack(data: bytes) -> Frame:
    version, frame = decode(data, tuple[int, msgspec.Raw])
    if version != VERSION:
        raise VersionError(
            f"the peer speaks protocol version {version}, and we speak {VERSION}: run one release everywhere"
        )
    return decode(frame, Frame)
