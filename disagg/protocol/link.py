"""A reliable stream of messages: each arrives once and in order, or the session ends.

ZeroMQ loses frames when it reconnects or a queue is full. So messages are laid end to end in a stream of
bytes, which is cut into frames, confirmed and resent as in TCP. The code above the link then deals with only
one fault: the peer is gone.
"""

from dataclasses import dataclass
from typing import Any

import msgspec

from disagg.protocol.wire import FRAME_BYTES, Frame, Message, encode

HEARTBEAT = 0.2
FIRST_RESEND, LONGEST_RESEND = 3 * HEARTBEAT, 24 * HEARTBEAT
# A peer that sends frames, but confirms none of our bytes for this many seconds, cannot read our messages.
STALLED_AFTER = 30.0
WINDOW_BYTES = 16 * FRAME_BYTES  # max bytes that are sent and not yet confirmed
MAX_MESSAGE_BYTES = 64 << 20

_LENGTH_BYTES = 4  # the size of the length prefix before each message


@dataclass(frozen=True, slots=True)
class Unreadable:
    """A message that arrived, but does not decode as any type that this end accepts."""

    data: bytes
    reason: str


class Link:
    """One end of a session. `incoming` is the union of the message types that this end accepts."""

    def __init__(self, own_id: int, incoming: Any, now: float) -> None:
        self.id = own_id
        self.peer = 0
        self._decode = msgspec.msgpack.Decoder(incoming).decode
        self._unconfirmed = bytearray()
        self._confirmed = 0  # the offset in the stream at which `_unconfirmed` begins
        self._sent = 0  # how many bytes of `_unconfirmed` are in flight
        self._partial = bytearray()  # the start of an incoming message
        self._received = self._reported = 0
        self._heard_at = self._confirmed_at = self._resend_at = self._beat_at = now
        self._resend_after = FIRST_RESEND

    @property
    def backlog(self) -> int:
        """Returns how many bytes the peer has not confirmed."""
        return len(self._unconfirmed)

    def send(self, message: Message) -> None:
        data = encode(message)
        assert len(data) <= MAX_MESSAGE_BYTES, f"a {type(message).__name__} of {len(data)} bytes"
        self._unconfirmed += len(data).to_bytes(_LENGTH_BYTES) + data

    def owns(self, frame: Frame) -> bool:
        """Returns whether a frame belongs to this session. An id of 0 is not known yet, and matches any."""
        return frame.receiver in (0, self.id) and self.peer in (0, frame.sender)

    def receive(self, frame: Frame, now: float) -> list[Any]:
        """Returns the messages that a frame completes. Bytes seen before, or after a gap, are dropped."""
        if not self.peer:  # first contact: resend everything, since earlier frames may have reached nobody
            self._beat_at = self._confirmed_at = now
            self._sent, self._resend_after = 0, FIRST_RESEND
        self.peer, self._heard_at = frame.sender, now
        taken = min(frame.received - self._confirmed, len(self._unconfirmed))
        if taken > 0:
            del self._unconfirmed[:taken]
            self._confirmed += taken
            self._sent = max(0, self._sent - taken)
            self._resend_after = FIRST_RESEND
            self._resend_at, self._confirmed_at = now + FIRST_RESEND, now
        if frame.offset > self._received or len(self._partial) > MAX_MESSAGE_BYTES + _LENGTH_BYTES:
            return []
        fresh = frame.data[self._received - frame.offset :]
        self._received += len(fresh)
        self._partial += fresh
        return self._take_messages()

    def _take_messages(self) -> list[Any]:
        messages, partial = [], self._partial
        while len(partial) >= (end := _LENGTH_BYTES + int.from_bytes(partial[:_LENGTH_BYTES])):
            data = partial[_LENGTH_BYTES:end]
            del partial[:end]
            try:
                messages.append(self._decode(data))
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                messages.append(Unreadable(bytes(data), str(error)))
        return messages

    def frames(self, now: float) -> list[Frame]:
        """Returns the frames to transmit now: new bytes, bytes whose resend is due, or a heartbeat."""
        if not self._unconfirmed:
            self._confirmed_at = now
        if self._sent and now >= self._resend_at:
            self._sent, self._resend_after = 0, min(2 * self._resend_after, LONGEST_RESEND)
        if not self._sent:
            self._resend_at = now + self._resend_after
        end = min(len(self._unconfirmed), WINDOW_BYTES)
        starts = range(self._sent, end, FRAME_BYTES)
        if not starts and now < self._beat_at and self._received - self._reported < WINDOW_BYTES // 4:
            return []
        self._sent, self._reported, self._beat_at = end, self._received, now + HEARTBEAT / 2
        pieces = [(at, bytes(self._unconfirmed[at : min(at + FRAME_BYTES, end)])) for at in starts or [end]]
        return [Frame(self.id, self.peer, self._confirmed + at, self._received, data) for at, data in pieces]

    def broken(self, now: float, patience: float) -> bool:
        """Returns whether the peer has been silent for `patience` seconds, or has stopped confirming."""
        return now - self._heard_at > patience or now - self._confirmed_at > max(patience, STALLED_AFTER)
