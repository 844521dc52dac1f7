"""One end of a session: each message arrives once and in order, or the session ends.

ZeroMQ loses messages when it reconnects or a queue is full. Numbering and resending them here lets
everything above deal with one fault only: the peer is gone.
"""

from dataclasses import dataclass

from disagg.protocol.messages import Message

HEARTBEAT = 0.2
RESEND_AFTER = 3 * HEARTBEAT
# A peer that answers but takes no message for this long cannot read ours.
STALLED_AFTER = 30.0

_MESSAGES_PER_FRAME = 16


@dataclass(frozen=True, slots=True)
class Frame:
    sender: int  # each end of each session has its own random id
    receiver: int  # 0 until the sender has heard from the other end
    first: int  # the number of messages[0]
    received: int  # how many messages the sender has taken
    messages: list[Message]
    closed: bool = False

    def rejection(self) -> "Frame":
        """Tells this frame's sender that its session is over."""
        return Frame(self.receiver, self.sender, 0, 0, [], closed=True)


class Link:
    def __init__(self, own_id: int, now: float) -> None:
        self.id = own_id
        self.peer = 0
        self.heard_at = now
        self._unconfirmed: list[Message] = []
        self._confirmed = 0
        self._sent = 0  # how many of the unconfirmed are on their way
        self._received = 0
        self._sent_at = now - HEARTBEAT
        self._resend_at = now
        self._confirmed_at = now

    def send(self, message: Message) -> None:
        self._unconfirmed.append(message)

    def owns(self, frame: Frame) -> bool:
        return frame.receiver in (0, self.id) and self.peer in (0, frame.sender)

    def receive(self, frame: Frame, now: float) -> list[Message]:
        """The new messages of a frame that this link owns. Those after a gap wait to be sent again."""
        self.peer, self.heard_at = frame.sender, now
        taken = min(frame.received - self._confirmed, len(self._unconfirmed))
        if taken > 0:
            del self._unconfirmed[:taken]
            self._confirmed += taken
            self._sent = max(0, self._sent - taken)
            self._resend_at, self._confirmed_at = now + RESEND_AFTER, now
        if frame.first > self._received:
            return []
        fresh = frame.messages[self._received - frame.first :]
        self._received += len(fresh)
        return fresh

    def frames(self, now: float) -> list[Frame]:
        """What to transmit now: new messages, overdue ones, or a heartbeat."""
        if not self._unconfirmed:
            self._confirmed_at = now
        if self._sent == 0 or now >= self._resend_at:
            self._sent, self._resend_at = 0, now + RESEND_AFTER
        starts = list(range(self._sent, len(self._unconfirmed), _MESSAGES_PER_FRAME))
        if not starts:
            if now - self._sent_at < HEARTBEAT / 2:
                return []
            starts = [self._sent]
        self._sent, self._sent_at = len(self._unconfirmed), now
        return [
            Frame(
                self.id,
                self.peer,
                self._confirmed + start,
                self._received,
                self._unconfirmed[start : start + _MESSAGES_PER_FRAME],
            )
            for start in starts
        ]

    def broken(self, now: float, patience: float) -> bool:
        return now - self.heard_at > patience or now - self._confirmed_at > max(patience, STALLED_AFTER)
