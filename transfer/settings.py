"""UCX, NCCL and torch take some settings only from the environment, and hosts only as interface names."""

import contextlib
import ipaddress
import os
import threading
from collections import Counter
from collections.abc import Iterator

from transfer.errors import TransportUnavailable

_lock, _exclusive = threading.Lock(), threading.Lock()
_holders: Counter[str] = Counter()  # for each variable that we have set, the threads that need it
_nccl_interface: list[str | None] = []  # the one that we have chosen, if we have


@contextlib.contextmanager
def environment(**defaults: str) -> Iterator[None]:
    """Sets the variables that the user has not, for as long as a library takes to read them.

    Threads take turns, since each may want other values.
    """
    with _exclusive, shared_environment(**defaults):
        yield


@contextlib.contextmanager
def shared_environment(**defaults: str) -> Iterator[None]:
    """Like `environment`, for values that all threads agree on, so that no thread waits for another."""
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
    """The network interface that has this IP address; None for the wildcard, which means all of them."""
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
    """Call it before any use of NCCL, which listens on one interface for a process's whole life.

    Left alone, it takes an external one. The user's own setting stands. Without `fix` this only checks.
    """
    interface = interface_of(host)
    with _lock:
        if _nccl_interface not in ([], [interface]):
            raise TransportUnavailable(f"NCCL already listens on {_nccl_interface[0]}, which lacks {host}")
        if fix and "NCCL_SOCKET_IFNAME" not in os.environ:
            _nccl_interface[:] = [interface]
            if interface:
                os.environ["NCCL_SOCKET_IFNAME"] = f"={interface}"
