"""Sets the environment variables that configure UCX, NCCL and torch.

Those libraries take some settings only from the environment, and take a host only as an interface's name.
"""

import contextlib
import ipaddress
import os
import threading
from collections import Counter
from collections.abc import Iterator

from transfer.errors import TransportUnavailable

_lock, _exclusive = threading.Lock(), threading.Lock()
_holders: Counter[str] = Counter()  # for each variable that we have set, how many threads need it
_nccl_interface: list[str | None] = []  # the interface that we chose for NCCL; empty until we choose


@contextlib.contextmanager
def environment(**defaults: str) -> Iterator[None]:
    """Sets the environment variables that the user has not set, for the length of the `with` statement.

    Only one thread at a time may be inside, since each may want different values.
    """
    with _exclusive, shared_environment(**defaults):
        yield


@contextlib.contextmanager
def shared_environment(**defaults: str) -> Iterator[None]:
    """Sets variables like `environment`, but lets threads overlap. They must all want the same values."""
    with _lock:
        ours = [name for name in defaults if _holders[name] or name not in os.environ]
        _holders.update(ours)
        for name in ours:
            os.environ.setdefault(name, defaults[name])
    try:
        yield
    finally:
        with _lock:
            _holders.subtract(ours)
            for name in ours:
                if not _holders[name]:
                    del os.environ[name]


def interface_of(host: str) -> str | None:
    """Returns the network interface that has this IP address, or None for the wildcard (all interfaces)."""
    import psutil

    address = ipaddress.ip_address(host)
    if address.is_unspecified:
        return None
    wanted = "127.0.0.1" if address.is_loopback and address.version == 4 else host.partition("%")[0]
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == wanted for entry in entries):
            return name
    raise TransportUnavailable(f"no network interface has the address {host}")


def choose_nccl_interface(host: str, *, fix: bool = True) -> None:
    """Makes NCCL listen on the interface that has `host`, unless the user has set NCCL_SOCKET_IFNAME.

    Call it before any use of NCCL, which keeps one interface for a process's whole life, and by default picks
    an external one. Raises `TransportUnavailable` if another interface was chosen before. With `fix=False`,
    it only checks.
    """
    interface = interface_of(host)
    with _lock:
        if _nccl_interface not in ([], [interface]):
            raise TransportUnavailable(f"NCCL already listens on {_nccl_interface[0]}, which lacks {host}")
        if fix and "NCCL_SOCKET_IFNAME" not in os.environ:
            _nccl_interface[:] = [interface]
            if interface:
                os.environ["NCCL_SOCKET_IFNAME"] = f"={interface}"
