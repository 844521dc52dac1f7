"""Runs a server as a child process for the length of a benchmark."""

import contextlib
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import psutil

from disagg.client import call
from disagg.errors import DisaggError
from disagg.process import die_with_parent


@dataclass(frozen=True)
class Spawned:
    """A server that `spawn` started. `control` is the address at which workers join, if it printed one."""

    pid: int
    url: str
    control: str | None

    def status(self) -> Any:
        return call(self.url, "/status", None)

    def children(self) -> list[psutil.Process]:
        """Returns the server's child processes, such as the router, the front ends and the workers."""
        return psutil.Process(self.pid).children()


def private_bytes(process: psutil.Process) -> int:
    """Returns a process's resident bytes, without its shared memory.

    The KV pool is shared memory, and becomes resident as it is first used, which would look like growth.
    """
    memory = process.memory_info()
    return int(memory.rss - memory.shared)


@contextlib.contextmanager
def spawn(*arguments: object) -> Iterator[Spawned]:
    """Runs `disagg ARGUMENTS` on a free port, yields the server once it is ready, and kills it on exit.

    The server's log is hidden. If it cannot start, the error quotes the log's last line.
    """
    command = [sys.executable, "-P", "-m", "disagg", *map(str, arguments), "--port", "0"]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, text=True, preexec_fn=die_with_parent
        ) as process,
    ):
        try:
            printed = ""
            while not (ready := re.search(r"Serving .* at (\S+)\n", printed)):
                assert process.stdout
                if not (line := process.stdout.readline()):
                    log.seek(0)
                    raise DisaggError(f"the server did not start: {''.join(log.readlines()[-1:])}")
                printed += line
            control = re.search(r"can join at (\S+)", printed)
            yield Spawned(process.pid, ready[1], control[1] if control else None)
        finally:
            process.kill()  # the server's children die with their parent
