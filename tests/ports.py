"""Ports for servers whose address a test must know before they start, or that restart on one address."""

import contextlib
import socket
from pathlib import Path

_FIRST = 20_000
_claims = []  # kept open until this process ends


def free_port():
    """Returns a free port that nothing else will take before the caller's server does.

    It lies outside the range from which Linux gives ports to other servers and to outgoing connections. An
    abstract Unix socket claims it against the other test processes.
    """
    lowest, highest = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    claim = socket.socket(socket.AF_UNIX)
    _claims.append(claim)
    ports = [*range(_FIRST, 65536), *range(1024, _FIRST)]
    # If Linux may give out every port, any free one must do.
    for port in [port for port in ports if not lowest <= port <= highest] or ports:
        with contextlib.suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            claim.bind(f"\0disagg test port {port}")
            return port
    raise AssertionError("no port is free")
