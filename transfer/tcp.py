"""The transport between any two hosts, which sends the bytes on the channel itself, after the request.

The operating system gathers and scatters the ranges.
"""

import numpy as np

from transfer.address import Address
from transfer.channel import Channel
from transfer.interface import Link, Transport
from transfer.memory import Memory
from transfer.spans import Table, merged
from transfer.staging import Stage, windows

_STAGE_BYTES = 4 << 20


class _DirectLink(Link):
    def __init__(self, memory: Memory, channel: Channel) -> None:
        self._base = np.array([memory.pointer, 0])
        self._channel = channel

    def receive(self, spans: Table) -> None:
        self._channel.receive_into(merged(spans[:, 1:]) + self._base)

    def send(self, ranges: Table) -> None:
        self._channel.send_from(merged(ranges) + self._base)


class _StagedLink(Link):
    """A link for device memory, which passes each window through a staging buffer on the host.

    The socket's own buffers keep the wire busy while the staging buffer is copied.
    """

    def __init__(self, memory: Memory, channel: Channel) -> None:
        self._stage = Stage(memory, _STAGE_BYTES, on_host=True)
        self._channel = channel

    def receive(self, spans: Table) -> None:
        for window in windows(merged(spans[:, 1:]), _STAGE_BYTES):
            self._channel.receive_into(np.array([[self._stage.buffer.pointer, window[:, 1].sum()]]))
            self._stage.scatter(window)

    def send(self, ranges: Table) -> None:
        for window in windows(merged(ranges), _STAGE_BYTES):
            self._stage.gather(window)
            self._channel.send_from(np.array([[self._stage.buffer.pointer, window[:, 1].sum()]]))


class Tcp(Transport):
    name = "tcp"
    two_sided = True

    def connect(self, peer: Address, channel: Channel) -> Link:
        return self.accept(channel)

    def accept(self, channel: Channel) -> Link:
        return (_DirectLink if self.memory.on_host else _StagedLink)(self.memory, channel)
