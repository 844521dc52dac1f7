"""The calls into NIXL, the library through which the ucx transport uses UCX."""

import contextlib
import importlib.util
import ipaddress
import os
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from transfer.errors import TransferError, TransportUnavailable
from transfer.memory import Memory
from transfer.settings import environment, interface_of
from transfer.spans import Table


def rdma_ports(root: Path = Path("/")) -> list[str]:
    """Returns the RDMA ports that are up and that this process may open, by UCX's names, such as mlx5_0:1.

    A container sees its host's ports in /sys, whether or not it was given their device files.
    """
    found = []
    for verbs in sorted(root.glob("sys/class/infiniband_verbs/uverbs*")):
        with contextlib.suppress(OSError):
            if os.access(root / "dev/infiniband" / verbs.name, os.R_OK | os.W_OK):
                device = (verbs / "ibdev").read_text().strip()
                ports = sorted((root / "sys/class/infiniband" / device / "ports").iterdir())
                found += [
                    f"{device}:{port.name}" for port in ports if "ACTIVE" in (port / "state").read_text()
                ]
    return found


def nixl_package(on_host: bool) -> str:
    """Returns the name of the installed NIXL package to use, or raises `TransportUnavailable`.

    NIXL has a build for each major version of CUDA. Host memory can use any, and GPU memory needs torch's.
    """
    majors = ["13", "12"]
    if not on_host:
        import torch

        majors = [str(torch.version.cuda).partition(".")[0]]
    for major in majors:
        if importlib.util.find_spec(f"nixl_cu{major}"):
            return f"nixl_cu{major}"
    wanted = "NIXL" if on_host else f"NIXL's build for CUDA {majors[0]}, which torch uses"
    raise TransportUnavailable(f"ucx needs {wanted}: pip install nixl==1.5.1")


class Agent:
    """A NIXL agent with one pool registered.

    It uses NIXL's bindings and not their wrapper, whose agents spin when idle and log to stdout.
    """

    def __init__(self, package: str, memory: Memory, host: str) -> None:
        with environment(UCX_LOG_FILE="stderr"):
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
        pool = memory.pointer, memory.nbytes, memory.index, ""
        self._region = nixl.nixlRegDList(self._segment(memory.on_host), [pool])
        self._agent.registerMem(self._region, self._backends)
        self.description = [self._agent.getLocalMD(), memory.pointer, memory.on_host, memory.index]
        # How many links use each remote agent. A link to a forgotten peer may still be reading when the next
        # link to the same peer opens.
        self._users: Counter[bytes] = Counter()
        self._lock = threading.Lock()

    def add(self, metadata: bytes) -> bytes:
        """Loads a remote agent's metadata, and returns that agent's name. Pair each call with `remove`."""
        with self._lock:
            name: bytes = self._agent.loadRemoteMD(metadata)
            self._users[name] += 1
        return name

    def remove(self, name: bytes) -> None:
        with self._lock:
            self._users[name] -= 1
            if not self._users[name]:
                del self._users[name]
                with contextlib.suppress(self._nixl.nixlNotFoundError):  # NIXL drops a peer that disconnects
                    self._agent.invalidateRemoteMD(name)

    def read(self, name: bytes, pointer: int, on_host: bool, index: int, remote: Table, local: Table) -> None:
        """Reads the `remote` ranges of the agent `name` into the `local` ranges of this pool.

        `pointer`, `on_host` and `index` describe the remote pool. The call returns or raises only when NIXL
        says that the read is over, however long that takes.
        """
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
