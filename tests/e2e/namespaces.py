"""Hosts made of network namespaces. Nothing in one can reach beyond the others."""

import contextlib
import ctypes
import shutil
import subprocess

import pytest

_NETWORK = 0x40000000  # CLONE_NEWNET
_LIBC = ctypes.CDLL(None)
# A command prefix. UCX lists interfaces in /sys, which shows those of the namespace that mounted it.
OWN_SYSFS = ("unshare", "--mount", "sh", "-c", 'mount -t sysfs sysfs /sys && exec "$@"', "sh")

needs_namespaces = pytest.mark.skipif(
    not shutil.which("ip")
    or subprocess.run(["unshare", "--net", *OWN_SYSFS, "true"], capture_output=True).returncode,
    reason="needs iproute2, and the right to make network namespaces",
)


def _current():
    return open("/proc/thread-self/ns/net")


class Host(contextlib.AbstractContextManager):
    """It lasts until its `with` block and its last process have ended."""

    def __init__(self, address="127.0.0.1"):
        self.address = address
        with _current() as home:
            assert _LIBC.unshare(_NETWORK) == 0
            self.file = _current()
            assert _LIBC.setns(home.fileno(), _NETWORK) == 0
        self.run("ip link set lo up")

    def __exit__(self, *_):
        self.file.close()

    @contextlib.contextmanager
    def entered(self):
        """The sockets and processes that this thread makes meanwhile belong to the host."""
        with _current() as home:
            assert _LIBC.setns(self.file.fileno(), _NETWORK) == 0
            try:
                yield
            finally:
                assert _LIBC.setns(home.fileno(), _NETWORK) == 0

    def run(self, command, **options):
        with self.entered():
            subprocess.run(command.split(), check=True, **options)


@contextlib.contextmanager
def two_hosts():
    """Joined by an interface that each calls `cable`."""
    with Host("10.0.0.1") as first, Host("10.0.0.2") as second:
        far = second.file.fileno()
        first.run(f"ip link add cable type veth peer name cable netns /proc/self/fd/{far}", pass_fds=[far])
        for host in (first, second):
            host.run(f"ip address add {host.address}/24 dev cable")
            host.run("ip link set cable up")
        yield first, second
