"""The transport between endpoints in one process, which copies straight from pool to pool."""

import secrets
import weakref

from transfer.address import Address
from transfer.channel import Channel
from transfer.interface import Link, Transport
from transfer.memory import Memory
from transfer.shm import MappedLink

_pools: weakref.WeakValueDictionary[str, Memory] = weakref.WeakValueDictionary()


class Loopback(Transport):
    name = "loopback"
    reach = "this process"

    def __init__(self, memory: Memory, host: str, timeout: float) -> None:
        super().__init__(memory, host, timeout)
        self.offer = [secrets.token_hex(8)]
        _pools[str(self.offer)] = memory

    def reaches(self, peer: Address) -> bool:
        pool = _pools.get(str(peer.offers[self.name]))
        return pool is not None and (pool.nbytes, pool.on_host) == (peer.nbytes, self.memory.on_host)

    def connect(self, peer: Address, channel: Channel) -> Link:
        held = [_pools[str(peer.offers[self.name])]]  # the link keeps the peer's pool alive
        return MappedLink(self.memory, held[0].pointer, held.clear, held[0].card == self.memory.card)
