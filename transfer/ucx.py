"""One-sided reads through NIXL's UCX back end, from host or device memory."""

import importlib
import importlib.util
import ipaddress
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from transfer.address import Address
from transfer.channel import Channel
from transfer.errors import TransferError, TransportUnavailable
from transfer.interface import Link, Transport
from transfer.memory import Memory
from transfer.settings import environment, interface_of
from transfer.spans import Table
from transfer.staging import windows

# A posted read cannot be cancelled, and on one host it holds the agent, so a pull is posted in parts.
_PART_BYTES = 32 << 20


def rdma_ports() -> list[str]:
    """As UCX names them, like mlx5_0:1."""
    return [f"{port.parts[-3]}:{port.name}" for port in Path("/sys/class/infiniband").glob("*/ports/*")]


class Agent:
    """A NIXL agent with one pool registered.

    It uses NIXL's bindings and not their wrapper, whose agents spin when idle and log to stdout.
    """

    def __init__(self, package: str, memory: Memory, host: str) -> None:
        self._nixl = nixl = importlib.import_module(f"{package}._bindings")
        self._memory = memory
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.useListenThread = True, False
        config.pthrDelay = 100_000  # microseconds that the progress thread may sleep; traffic wakes it
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
        settings = {"UCX_TCP_TX_SEG_SIZE": "256k", "UCX_TCP_RX_SEG_SIZE": "256k"}
        if interface := interface_of(host):
            fabric = [] if ipaddress.ip_address(host).is_loopback else rdma_ports()
            settings["UCX_NET_DEVICES"] = ",".join([interface, *fabric])
        memory.enter()
        with environment(**settings):
            self._agent = nixl.nixlAgent(np.random.default_rng().bytes(16).hex(), config)
            self._backends = [self._agent.createBackend("UCX", {})]
        self._region = nixl.nixlRegDList(
            self._segment(memory.on_host), [(memory.pointer, memory.nbytes, memory.index, "")]
        )
        self._agent.registerMem(self._region, self._backends)
        self.description = [self._agent.getLocalMD(), memory.pointer, memory.on_host, memory.index]
        # A forgotten link may still be reading when the next one to the same peer opens.
        self._users: Counter[bytes] = Counter()
        self._lock = threading.Lock()

    def add(self, metadata: bytes) -> bytes:
        with self._lock:
            name: bytes = self._agent.loadRemoteMD(metadata)
            self._users[name] += 1
        return name

    def remove(self, name: bytes) -> None:
        with self._lock:
            self._users[name] -= 1
            if not self._users[name]:
                del self._users[name]
                try:
                    self._agent.invalidateRemoteMD(name)
                except self._nixl.nixlNotFoundError:
                    return  # NIXL drops a peer by itself when it disconnects

    def read(self, name: bytes, pointer: int, on_host: bool, index: int, remote: Table, local: Table) -> None:
        """Returns or raises only when NIXL says that the read is over, however long that takes."""
        self._memory.enter()
        ours = self._descriptors(local, self._memory.pointer, self._memory.on_host, self._memory.index)
        theirs = self._descriptors(remote, pointer, on_host, index)
        request = self._agent.createXferReq(self._nixl.NIXL_READ, ours, theirs, name, "", self._backends)
        try:
            began = time.monotonic()
            status = self._agent.postXferReq(request, "")
            while status == self._nixl.NIXL_IN_PROG:
                time.sleep(min(0.02, max(1e-4, (time.monotonic() - began) / 32)))
                status = self._agent.getXferStatus(request)
        finally:
            self._agent.releaseXferReq(request)
        if status != self._nixl.NIXL_SUCCESS:
            raise TransferError(f"NIXL reports {status}")

    def close(self) -> None:
        self._agent.deregisterMem(self._region, self._backends)

    def _segment(self, on_host: bool) -> Any:
        return self._nixl.DRAM_SEG if on_host else self._nixl.VRAM_SEG

    def _descriptors(self, ranges: Table, pointer: int, on_host: bool, index: int) -> Any:
        rows = np.stack([ranges[:, 0] + pointer, ranges[:, 1], np.full(len(ranges), index)], axis=1)
        return self._nixl.nixlXferDList(self._segment(on_host), rows.astype(np.uint64))


class _UcxLink(Link):
    def __init__(self, agent: Agent, channel: Channel) -> None:
        self._agent, self._channel = agent, channel
        match channel.reply():
            case [bytes(metadata), int(pointer), bool(on_host), int(index)]:
                self._name, self._remote = agent.add(metadata), (pointer, on_host, index)
            case _:
                raise TransferError("malformed reply")

    def receive(self, spans: Table) -> None:
        for remote, local in zip(
            windows(spans[:, ::2], _PART_BYTES), windows(spans[:, 1:], _PART_BYTES), strict=True
        ):
            if self._channel.aborted:
                raise TransferError("aborted")
            self._agent.read(self._name, *self._remote, remote, local)

    def close(self) -> None:
        self._agent.remove(self._name)


class Ucx(Transport):
    name = "ucx"

    def __init__(self, memory: Memory, host: str, timeout: float) -> None:
        super().__init__(memory, host, timeout)
        installed = [name for name in ("nixl_cu12", "nixl_cu13") if importlib.util.find_spec(name)]
        if not installed:
            raise TransportUnavailable("ucx needs NIXL: pip install 'disagg[ucx]'")
        self._package = installed[0]
        self._agent: Agent | None = None
        self._lock = threading.Lock()

    def start(self) -> None:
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
        channel.send("ok", *self.agent().description)
        return Link()

    def close(self) -> None:
        if self._agent:
            self._agent.close()
            self._agent = None
