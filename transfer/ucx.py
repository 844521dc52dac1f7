"""One-sided reads through NIXL's UCX back end, from host or device memory."""

import ipaddress
import os
import threading

from transfer.address import Address
from transfer.channel import Channel
from transfer.errors import TransferError, TransportUnavailable
from transfer.interface import Link, Transport
from transfer.memory import Memory, SharedMemory
from transfer.spans import Table
from transfer.staging import windows
from transfer.ucx_agent import Agent, nixl_package, rdma_ports
from transfer.ucx_proxy import Proxy

# A pull is posted in parts of this size, because a posted read cannot be cancelled, and between processes on
# one host it occupies the agent until it ends.
_PART_BYTES = 32 << 20


class _UcxLink(Link):
    def __init__(self, agent: Agent, channel: Channel) -> None:
        self._agent, self._channel = agent, channel
        match channel.reply():
            case [bytes(metadata), int(pointer), bool(on_host), int(index)]:
                self._name, self._remote = agent.add(metadata), (pointer, on_host, index)
            case _:
                raise TransferError("malformed reply")

    def receive(self, spans: Table) -> None:
        parts = windows(spans[:, ::2], _PART_BYTES), windows(spans[:, 1:], _PART_BYTES)
        for remote, local in zip(*parts, strict=True):
            if self._channel.aborted:
                raise TransferError("aborted")
            self._agent.read(self._name, *self._remote, remote, local)

    def close(self) -> None:
        self._agent.remove(self._name)


class Ucx(Transport):
    name = "ucx"

    def __init__(self, memory: Memory, host: str, timeout: float) -> None:
        super().__init__(memory, host, timeout)
        self._package = nixl_package(not memory.card)
        self._agent: Agent | None = None
        self._proxy: Proxy | None = None
        self._lock = threading.Lock()

    def start(self) -> None:
        self._running_proxy()
        self.agent()

    def agent(self) -> Agent:
        with self._lock:
            try:
                self._agent = self._agent or Agent(self._package, self.memory, self.host)
            except Exception as error:  # NIXL's errors share no base class
                raise TransportUnavailable(f"ucx cannot start: {error}") from error
            return self._agent

    def connect(self, peer: Address, channel: Channel) -> Link:
        return _UcxLink(self.agent(), channel)

    def accept(self, channel: Channel) -> Link:
        # Whoever has this description can read the whole pool, so it goes only to a peer with the key.
        proxy = self._running_proxy()
        channel.send("ok", *(proxy.introduce(channel) if proxy else self.agent().description))
        return Link()

    def close(self) -> None:
        if self._proxy:
            self._proxy.close()
        if self._agent:
            self._agent.close()
            self._agent = None

    def _running_proxy(self) -> Proxy | None:
        """Returns the proxy process that serves this pool's reads, starting one if none is alive.

        Returns None if reads need no help from the source (on loopback or RDMA, unless UCX_TLS is set), or if
        another process cannot map the pool.
        """
        native = "UCX_TLS" not in os.environ and (ipaddress.ip_address(self.host).is_loopback or rdma_ports())
        if native or not isinstance(self.memory, SharedMemory):
            return None
        with self._lock:
            if not (self._proxy and self._proxy.alive):
                self._proxy = Proxy(self._package, self.memory, self.host)
            return self._proxy
