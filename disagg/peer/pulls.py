"""The receiver's side of a hand-off: it pulls what the source has leased, and commits it once confirmed."""

import itertools
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from cache_manager import PageAllocation
from cache_manager.groups import SLOTS
from disagg.peer.actions import Action, StartPull
from disagg.peer.phases import TRANSITIONS, Event, Phase
from disagg.protocol.messages import FromPeer, PeerGone, Pulled, Source
from disagg.protocol.peers import PeerInfo
from disagg.protocol.phases import transition

PULL_SECONDS = 60.0


@dataclass(slots=True)
class Inbound:
    """The progress of pulling a prefix from a peer."""

    source: Source
    asked: list[int] = field(default_factory=list)  # how many blocks of each group have been asked for
    since: float | None = None  # when the current pull was first wanted
    seconds: float = 0.0
    transport: str = ""


class Receiver:
    """What can receive a hand-off: a worker's sequence, or a prefix that a store saves."""

    allocation: PageAllocation  # from ADMIT until PREEMPT or RELEASE

    def __init__(self, number: int, ticket: int, source: Source | None) -> None:
        self.id, self.ticket = number, ticket
        self.phase = Phase.WAITING_TO_PULL if source else Phase.WAITING
        self.inbound = Inbound(source) if source else None  # None again after CONFIRM

    def on(self, event: Event) -> None:
        self.phase = transition(TRANSITIONS, self.phase, event)

    def confirm(self) -> None:
        """Counts the pulled tokens as computed, now that the source has said that its lease was live."""
        self.on(Event.CONFIRM)
        self.inbound = None
        self.allocation.commit()

    def overdue(self, now: float) -> bool:
        """Returns whether the current pull has taken so long that it is to be given up."""
        since = self.inbound.since if self.inbound else None
        return since is not None and now - since > PULL_SECONDS


R = TypeVar("R", bound=Receiver)


class Pulls(Generic[R]):
    """The pulls of one worker or store."""

    def __init__(self, info: PeerInfo, outbox: list[FromPeer], actions: list[Action]) -> None:
        self._info = info
        self._outbox = outbox
        self._actions = actions
        # The pulls in flight, abandoned ones too, by their receiver's id.
        self.open: dict[int, tuple[R, Inbound]] = {}
        self._sources: set[bytes] = set()  # the addresses that the transport may have mapped

    def advance(self, receiver: R, now: float) -> None:
        """Starts a RECEIVING receiver's next pull, or tells the router that its whole prefix has arrived."""
        inbound, maps = receiver.inbound, receiver.allocation.block_maps
        assert inbound
        source, asked = inbound.source, inbound.asked or [0] * len(maps)
        blocks = [list(itertools.islice(each.items(), n, None)) for each, n in zip(maps, asked, strict=True)]
        if any(blocks):
            if inbound.since is None:
                inbound.since = now
            if self._may_pin(receiver, inbound):
                receiver.on(Event.START_PULL)
                inbound.asked = list(map(len, maps))
                self.open[receiver.id] = receiver, inbound
                self._sources.update(source.pool.addresses)
                self._actions.append(StartPull(receiver.id, source.pool, source.handle.lease, blocks))
        elif source.final:
            receiver.on(Event.ALL_PULLED)
            pages, nbytes = sum(asked) - asked[SLOTS], self._info.pool.nbytes(asked)
            self._outbox.append(Pulled(receiver.ticket, pages, nbytes, inbound.seconds, inbound.transport))

    def ended(self, pull: int, transport: str, now: float) -> R:
        """Records the end of a pull, and returns its receiver."""
        receiver, inbound = self.open.pop(pull)
        receiver.on(Event.PULL_ENDED)
        assert inbound.since is not None
        inbound.seconds += now - inbound.since
        inbound.since, inbound.transport = None, transport
        return receiver

    def forget(self, addresses: list[bytes] | None = None) -> None:
        """Has the transport forget the peers with these addresses, or by default all that it has read."""
        addresses = sorted(self._sources) if addresses is None else addresses
        self._sources.difference_update(addresses)
        self._actions.append(PeerGone(addresses))

    def _may_pin(self, receiver: R, inbound: Inbound) -> bool:
        """Returns whether a receiver may start a pull, which pins its memory until the pull ends.

        A pull from a frozen peer does not end. So several pulls from one peer may pin at most half of each
        group, though a single pull may pin more.
        """
        peer = inbound.source.pool
        pinned = [other for other, theirs in self.open.values() if theirs.source.pool == peer]
        held = (each.allocation.blocks_held for each in (receiver, *pinned))
        by_group = zip(self._info.counts, *held, strict=True)
        return not pinned or all(2 * sum(blocks) <= count for count, *blocks in by_group)
