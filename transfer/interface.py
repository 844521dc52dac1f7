"""The interface that each transport implements.

Connections, keys, leases, the order of pulls and recovery are common to all transports, and live elsewhere.
"""

from typing import Any, ClassVar

from transfer.address import Address
from transfer.channel import Channel
from transfer.memory import Memory
from transfer.spans import Table


class Link:
    """One end of a transport's one-way data path from a source to a puller.

    A single thread uses it, but any thread may call `abort`.
    """

    def receive(self, spans: Table) -> None:
        """Copies rows of (remote offset, local offset, nbytes) from the source's pool into the local pool.

        It returns or raises only once no more bytes can be written to the local pool.
        """
        raise NotImplementedError

    def send(self, ranges: Table) -> None:
        """Sends rows of (offset, nbytes): the source's half of `receive`, on a two-sided transport."""
        raise NotImplementedError

    def abort(self) -> None:
        """Makes a running `send` or `receive` raise soon, where aborting the channel is not enough."""

    def close(self) -> None:
        pass


class Transport:
    """A way to move bytes between two pools, which makes a `Link` for each peer.

    The constructor must be cheap, because `auto` offers transports that it may never use. It raises
    `TransportUnavailable` where the transport cannot run.
    """

    name: ClassVar[str]
    reach: ClassVar[str] = "any peer"  # the peers that `reaches` accepts, in words, for messages
    two_sided: ClassVar[bool] = False  # the source takes part in each pull, and so can check its lease
    maps_pool: ClassVar[bool] = False  # a puller maps the source's pool, and hangs up only after unmapping it

    def __init__(self, memory: Memory, host: str, timeout: float) -> None:
        self.memory = memory
        self.host = host
        self.timeout = timeout
        self.offer: list[Any] = []  # this transport's entry in `Address.offers`

    def start(self) -> None:
        """Does the costly part of the setup on its first call. It is called before every link."""

    def reaches(self, peer: Address) -> bool:
        """Returns whether this transport can reach a peer that offers it too, without contacting the peer."""
        return True

    def connect(self, peer: Address, channel: Channel) -> Link:
        """Returns the puller's end of a new link to `peer`, which it sets up over `channel`."""
        raise NotImplementedError

    def accept(self, channel: Channel) -> Link:
        """Returns the source's end of the link that the peer opens with `connect`."""
        return Link()

    def close(self) -> None:
        """Frees the transport's resources. It is called after every link has closed."""
