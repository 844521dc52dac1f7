"""Who has joined: sessions, fingerprints and silence."""

import logging
import random

from disagg.dispatch.state import Member
from disagg.protocol import messages as m
from disagg.protocol.link import Frame, Link

log = logging.getLogger(__name__)


class Membership:
    def __init__(self, rng: random.Random, expected: dict[str, str]) -> None:
        self.members: list[Member] = []
        self._rng = rng
        self._expected = expected  # the fingerprint fields that the router knows by itself
        self._fingerprint: dict[str, str] = {}
        self._replies: list[Frame] = []

    def by_session(self, session: int) -> Member | None:
        return next((member for member in self.members if member.link.peer == session), None)

    def by_id(self, worker_id: str) -> Member | None:
        return next((member for member in self.members if member.card.id == worker_id), None)

    def reject(self, frame: Frame) -> None:
        self._replies.append(frame.rejection())

    def join(self, frame: Frame, hello: m.Hello, now: float, *, requests_live: bool) -> Member | None:
        """The first worker sets the fingerprint, which holds while any worker or request remains."""
        card = hello.card
        if not self.members and not requests_live:
            self._fingerprint = {}
        link = Link(self._rng.getrandbits(62) + 1, now)
        for name, ours in (self._fingerprint | self._expected).items():
            if (theirs := card.fingerprint.get(name)) != ours:
                reason = f"worker {card.id} differs in {name}: it has {theirs}, and the server has {ours}"
                log.error("refused: %s", reason)
                link.receive(frame, now)
                link.send(m.Refused(reason))
                self._replies += link.frames(now)
                return None
        self._fingerprint = self._fingerprint or card.fingerprint
        member = Member(card, link, hello.costs, card.role, card.transport)
        self.members.append(member)
        log.info("worker %s joined (%s, pid %d on %s)", card.id, card.role, card.pid, card.host)
        return member

    def frames(self, now: float) -> list[Frame]:
        """Each frame goes to the session that its `receiver` names."""
        frames, self._replies = self._replies, []
        return frames + [frame for member in self.members for frame in member.link.frames(now)]
