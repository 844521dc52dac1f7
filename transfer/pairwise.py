"""The Gloo and NCCL transports: a two-rank torch.distributed group for each source and puller.

The group forms at their first pull. This module offers the transports without importing torch; the links are
in groups.py.
"""

import importlib
import ipaddress
import os

from transfer.address import Address
from transfer.channel import Channel
from transfer.errors import TransportUnavailable
from transfer.interface import Link, Transport
from transfer.memory import Memory
from transfer.settings import choose_nccl_interface


class _Pairwise(Transport):
    two_sided = True

    def start(self) -> None:
        import torch.distributed as dist

        if not (dist.is_available() and dist.is_backend_available(self.name)):
            raise TransportUnavailable(f"this build of torch has no {self.name}")
        importlib.import_module("transfer.groups")

    def connect(self, peer: Address, channel: Channel) -> Link:
        return self._join(channel, sending=False)

    def accept(self, channel: Channel) -> Link:
        return self._join(channel, sending=True)

    def _join(self, channel: Channel, sending: bool) -> Link:
        raise NotImplementedError


class Gloo(_Pairwise):
    name = "gloo"

    def __init__(self, memory: Memory, host: str, timeout: float) -> None:
        super().__init__(memory, host, timeout)
        # A Gloo device has a listener and a thread that wakes every 10 ms, so all groups on one address share
        # a device.
        self._devices: dict[str, object] = {}

    def close(self) -> None:
        self._devices.clear()

    def _join(self, channel: Channel, sending: bool) -> Link:
        from torch.distributed import ProcessGroupGloo

        from transfer.groups import GlooLink

        # Gloo tells the peer the address that it binds, so that address cannot be a wildcard.
        host = channel.local_host if ipaddress.ip_address(self.host).is_unspecified else self.host
        if host not in self._devices:
            self._devices[host] = ProcessGroupGloo.create_device(hostname=host, lazy_init=False)
        return GlooLink(self.memory, channel, sending, self.timeout, self._devices[host])


class Nccl(_Pairwise):
    name = "nccl"
    reach = "another card"

    def __init__(self, memory: Memory, host: str, timeout: float) -> None:
        super().__init__(memory, host, timeout)
        if not memory.card:
            raise TransportUnavailable("nccl needs a pool on an NVIDIA GPU, and a CUDA build of torch")
        choose_nccl_interface(host, fix=False)
        self.offer = [memory.card]

    def start(self) -> None:
        super().start()
        choose_nccl_interface(self.host)
        # torch reads this variable only once in a process.
        os.environ.setdefault("TORCH_NCCL_NONBLOCKING_TIMEOUT", str(max(30, round(self.timeout))))

    def reaches(self, peer: Address) -> bool:
        return peer.offers[self.name] != self.offer  # NCCL refuses two ranks on one card

    def _join(self, channel: Channel, sending: bool) -> Link:
        from transfer.groups import NcclLink

        return NcclLink(self.memory, channel, sending, self.timeout)
