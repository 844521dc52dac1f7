"""Lets the tests' servers share their sandboxes' fork servers, each of which takes half a second to start.

A fork server only loads a service. Jobs run in its forks, and every sandbox still has forks of its own.
"""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

from disagg.sandbox.forks import ForkServer


class SharedServers:
    """Has one real fork server for each distinct service."""

    def __init__(self):
        self._servers = {}

    def borrow(self, load):
        """Returns what a `Sandbox` uses in place of `ForkServer(load)`."""
        # A fork server ends with the thread that started it, so each has a lasting one.
        return _Borrowed(
            *self._servers.setdefault(pickle.dumps(load), (ForkServer(load), ThreadPoolExecutor(1)))
        )

    def close(self):
        for server, thread in self._servers.values():
            server.close()
            thread.shutdown()


class _Borrowed:
    def __init__(self, server, thread):
        self._server, self._thread = server, thread
        self._forks, self._lock = set(), threading.Lock()

    def fork(self, budget):
        fork = self._thread.submit(self._server.fork, budget).result()
        with self._lock:
            self._forks.add(fork)
        return fork

    def end(self, fork):
        with self._lock:
            self._forks.discard(fork)
        return self._server.end(fork)

    def kill(self):
        with self._lock:
            for fork in self._forks:
                fork.kill()

    def close(self):
        pass
