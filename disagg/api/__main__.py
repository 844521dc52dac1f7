"""Runs a front end as a child process. SIGTERM lets its requests finish, and `END_NOW` aborts them."""

import asyncio
import gc
import signal
import socket
import sys

import uvloop

from disagg import process
from disagg.api.server import HttpServer
from disagg.settings.specs import FrontEndSpec


async def _serve(start: process.Start[FrontEndSpec]) -> None:
    server, loop = HttpServer(start.spec), asyncio.get_running_loop()
    # A service manager signals every process, and so does the parent, so a second SIGTERM changes nothing.
    loop.add_signal_handler(signal.SIGTERM, server.leave)
    loop.add_signal_handler(signal.SIGINT, server.finish)
    loop.add_signal_handler(process.END_NOW, server.end)
    gc.freeze()
    # A garbage collection stalls every stream. These thresholds keep young collections small and full ones
    # rare, so that a burst of connections triggers no full collection.
    gc.set_threshold(20_000, 1, 100)
    await server.serve(socket.socket(fileno=start.descriptor))
    process.exit_now(0)  # a thread may still be tokenizing


def main() -> None:
    parent, start = process.meet_parent(process.Start[FrontEndSpec], lambda _: "frontend")
    process.raise_file_limit()
    # After every system call, the event loop waits this long for a busy thread to release the GIL.
    sys.setswitchinterval(0.0005)
    process.run_for(parent, lambda _: uvloop.run(_serve(start)))


main()
