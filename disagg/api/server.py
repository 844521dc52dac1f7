"""Runs the API on a socket, inside the router's event loop."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Iterator
from typing import TYPE_CHECKING

import uvicorn

from disagg.api.app import Api
from disagg.api.options import ApiOptions
from disagg.errors import DisaggError

if TYPE_CHECKING:
    from disagg.router.service import Router

# Longer than clients keep an idle connection, so that none sends a request into one being closed.
_KEEP_ALIVE_SECONDS = 120


def bind(host: str, port: int) -> socket.socket:
    """Claim the port now, so that a clash is reported before any model loads. Port 0 takes a free one."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        sock = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        code = getattr(error, "errno", None) or 0
        reason = os.strerror(code).lower() if code > 0 else error
        raise DisaggError(f"cannot listen on {host} port {port}: {reason}") from None
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return sock


class _Server(uvicorn.Server):
    """Leaves signals to its caller, and sleeps until stopped where uvicorn polls."""

    stop: asyncio.Event

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def main_loop(self) -> None:
        await self.stop.wait()


async def serve_http(router: "Router", sock: socket.socket, options: ApiOptions, stop: asyncio.Event) -> None:
    """Serve until `stop` is set; then accept nothing more, and return once running responses have ended."""
    config = uvicorn.Config(
        Api(router, options),
        http="httptools",
        ws="none",
        lifespan="off",
        proxy_headers=False,
        log_config=None,
        log_level="warning",
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    server = _Server(config)
    server.stop = stop
    await server.serve([sock])
