"""A worker or a rank as a child process. It reports its last error to its parent, and ends with it."""

import contextlib
import logging
import os
import threading
from multiprocessing.connection import Connection
from typing import NoReturn

from disagg.logs import configure_logging
from disagg.protocol import wire
from disagg.worker import process


def main() -> None:
    process.die_with_parent()
    parent = Connection(0)
    os.dup2(2, 1)  # standard output belongs to the parent's results
    start = wire.decode(parent.recv_bytes(), process.Start)
    configure_logging(start.spec.id, start.log_level if start.rank == 0 else logging.ERROR)
    process.pin(process.rank_cores(start.spec, start.rank))
    if start.rank:
        from disagg.worker.followers import follow

        follow(start, parent)

    def fail(why: str) -> NoReturn:
        with contextlib.suppress(OSError):
            parent.send_bytes(why.encode())
        process.exit_now(1)

    def watch_parent() -> None:
        parent.poll(None)
        process.exit_now(1)

    threading.Thread(target=watch_parent, daemon=True).start()
    try:
        from disagg.worker.worker import serve

        serve(start.spec, fail)
    except Exception as error:
        fail(process.describe(error))
    process.exit_now(0)


main()
