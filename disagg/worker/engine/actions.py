"""The actions that the engine asks its worker to perform, mostly on the transport."""

from disagg.protocol.messages import ExpectGrammars, PeerGone, PoolMap
from disagg.protocol.wire import Message


class Grant(Message):
    """Lets a lease's receiver read these pages and slots, besides those granted earlier."""

    lease: int
    pages: list[int]
    slots: list[int]


class Revoke(Message):
    """Ends all reading under a lease."""

    lease: int


class StartPull(Message):
    """Starts to copy pages and slots from a peer. Each pair is (remote, local).

    The worker calls `Engine.pull_ended` once the transport can write no more bytes.
    """

    id: int
    source: PoolMap
    lease: int
    pages: list[tuple[int, int]]
    slots: list[tuple[int, int]]


Action = Grant | Revoke | StartPull | PeerGone | ExpectGrammars
