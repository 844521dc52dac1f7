"""The actions that an engine or a keeper asks its process to perform, mostly on the transport."""

from disagg.protocol.messages import ExpectGrammars, PeerGone
from disagg.protocol.peers import PoolMap
from disagg.protocol.wire import Message


class Grant(Message):
    """Lets a lease's receiver read these blocks of each group, besides those granted earlier."""

    lease: int
    blocks: list[list[int]]


class Revoke(Message):
    """Ends all reading under a lease."""

    lease: int


class StartPull(Message):
    """Starts to copy blocks of each group from a peer. Each pair is (remote, local).

    The process calls `pull_ended` once the transport can write no more bytes.
    """

    id: int
    source: PoolMap
    lease: int
    blocks: list[list[tuple[int, int]]]


class PullPixels(Message):
    """Starts to pull pixels from the front end at `source`. The process then calls `pixels_pulled`."""

    id: int
    source: str
    digests: list[bytes]


Action = Grant | Revoke | StartPull | PullPixels | PeerGone | ExpectGrammars
