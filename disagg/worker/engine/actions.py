"""What the engine asks of its worker, mostly of the transport."""

from disagg.protocol.messages import ExpectGrammars, PeerGone, PoolMap
from disagg.protocol.wire import Message


class Grant(Message):
    """Let the holder of a lease read these blocks too."""

    lease: int
    pages: list[int]
    slots: list[int]


class Revoke(Message):
    lease: int


class StartPull(Message):
    """Copy (remote, local) blocks, and report to `Engine.pull_ended` once no byte can land any more."""

    id: int
    source: PoolMap
    lease: int
    pages: list[tuple[int, int]]
    slots: list[tuple[int, int]]


Action = Grant | Revoke | StartPull | PeerGone | ExpectGrammars
