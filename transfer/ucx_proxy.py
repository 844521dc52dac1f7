"""Serves a pool to UCX readers from a child process.

TCP has no remote read, so UCX has the source send the bytes, and aborts the source's process if that send
meets a reader that has just died. With the proxy, UCX aborts only the child, which is started again for the
next reader.
"""

import importlib.util
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from pathlib import Path
from typing import Any

from transfer.channel import Channel
from transfer.memory import HostMemory, SharedMemory
from transfer.ucx_agent import Agent

log = logging.getLogger("transfer")

_CHILD = (
    "import sys; sys.path.append(sys.argv[1]); from transfer.ucx_proxy import serve; serve(*sys.argv[2:])"
)


class Proxy:
    """The child process that serves the pool, as its parent sees it.

    The child exits when its standard input closes, so it also exits when the parent is killed.
    """

    def __init__(self, package: str, memory: SharedMemory, host: str) -> None:
        ours, theirs = socket.socketpair()
        arguments = [Path(__file__).parents[1], package, host, memory.fd, memory.nbytes]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _CHILD, *map(str, arguments)],
                stdin=theirs.fileno(),
                pass_fds=[memory.fd],
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            )
        self._child = Channel(ours, 0)
        self._description: list[Any] = []
        self._readers: weakref.WeakSet[Channel] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._watcher = threading.Thread(target=self._watch, name="transfer-proxy", daemon=True)
        self._watcher.start()

    @property
    def alive(self) -> bool:
        return self._process.returncode is None

    def introduce(self, reader: Channel) -> list[Any]:
        """Returns the description of the child's agent for `reader`, waiting for the agent to start.

        If the child exits later, the `reader` channel is aborted.
        """
        with self._lock:
            self._description = self._description or self._child.reply()
            self._readers.add(reader)
        return self._description

    def close(self) -> None:
        self._child.abort()
        self._process.kill()
        self._watcher.join()

    def _watch(self) -> None:
        code = self._process.wait()
        if not self._child.aborted:
            log.warning("the process that serves ucx reads ended with status %d", code)
        with self._lock:
            self._child.close()
            for reader in self._readers:
                reader.abort()  # the reader reconnects before its next pull


def serve(package: str, host: str, fd: str, nbytes: str) -> None:
    """Runs in the child: serves the memfd `fd` through a NIXL agent until the parent hangs up."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal's Ctrl-C is for the parent
    # Register the NIXL package without running its __init__, which would import torch.
    if spec := importlib.util.find_spec(package):
        sys.modules[package] = importlib.util.module_from_spec(spec)
    parent = Channel(socket.socket(fileno=0), 0)
    try:
        agent = Agent(package, HostMemory(int(nbytes), int(fd)), host)
        parent.send("ok", *agent.description)
        parent.readable(wait=True)
    except Exception as error:
        parent.send("unavailable", f"ucx cannot start: {error}")
    finally:
        os._exit(0)
