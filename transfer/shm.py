"""The transport between processes on one host: the puller maps the peer's pool and copies once.

On GPUs, the mapping is CUDA IPC.
"""

from collections.abc import Callable

import numpy as np

from transfer.address import Address, this_place
from transfer.channel import Channel
from transfer.interface import Link, Transport
from transfer.memory import Memory
from transfer.spans import Table


class MappedLink(Link):
    """A link that copies straight from a peer's pool, which this process sees at the pointer `remote`.

    `mapped` is false if that pool is on another GPU, whose memory is not mapped for the local pool's GPU.
    """

    def __init__(self, memory: Memory, remote: int, unmap: Callable[[], None], mapped: bool = True) -> None:
        self._copy = memory.copy if mapped else memory.copy_from_any_card
        self._bases = np.array([remote, memory.pointer, 0])
        self._unmap = unmap

    def receive(self, spans: Table) -> None:
        self._copy(spans + self._bases)

    def close(self) -> None:
        self._unmap()


class Shm(Transport):
    name = "shm"
    reach = "the same kind of memory, in this user's processes on this host"
    maps_pool = True

    def __init__(self, memory: Memory, host: str, timeout: float) -> None:
        super().__init__(memory, host, timeout)
        self.offer = memory.share()

    def reaches(self, peer: Address) -> bool:
        return peer.place == this_place() and self.memory.can_attach(peer.offers[self.name])

    def connect(self, peer: Address, channel: Channel) -> Link:
        return MappedLink(self.memory, *self.memory.attach(peer.offers[self.name], peer.nbytes))
