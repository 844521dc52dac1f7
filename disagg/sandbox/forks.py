"""The owner's handles on a sandbox's processes: the fork server, and its forks."""

import contextlib
import io
import os
import pickle
import signal
import socket
import subprocess
import threading
from collections import deque
from collections.abc import Callable
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import Any

from disagg import process
from disagg.errors import InvalidRequestError, UnavailableError
from disagg.sandbox.inside import Budget, Outcome, Service

_STALLED_SECONDS = 60.0  # a process that is silent for this long has been stopped, or is deadlocked
# Libraries must start no threads, since `fork` copies only the calling thread.
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


def pack(value: object) -> bytes:
    """Pickles a client's data for a job.

    The pickler's fast mode keeps no memo of objects, so it holds the GIL for less time.
    """
    pickler = pickle.Pickler(packed := io.BytesIO())
    pickler.fast = True
    try:
        pickler.dump(value)
    except (pickle.PicklingError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InvalidRequestError(f"a chat or schema must be plain data: {error}") from None
    return packed.getvalue()


class Fork:
    """A child of the fork server that runs jobs, and the connection to it."""

    def __init__(self, pid: int, connection: Connection, server: Connection) -> None:
        self.pid, self.connection, self.server = pid, connection, server
        # Arguments for the service that are sent with the next batch, and get no reply.
        self.notes: deque[object] = deque()

    def run(self, jobs: list[Any]) -> list[Outcome]:
        """Runs a batch, and returns the outcomes of the jobs that fit in a time slice.

        Those are the first jobs of the batch. The list is empty if the fork has died.
        """
        notes = [self.notes.popleft() for _ in range(len(self.notes))]
        with contextlib.suppress(EOFError, OSError):
            self.connection.send((notes, jobs))
            outcomes: list[Outcome] = _answer(self.connection)
            return outcomes
        return []

    def kill(self) -> None:
        """Kills the fork. Call it only before `ForkServer.end`, after which the pid may be reused."""
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)


class ForkServer:
    """The process that loads a service once, and forks on request.

    It starts at the first call of `fork`, and again if it has died. It ends with the thread that started it.
    """

    def __init__(self, load: Callable[[], Service]) -> None:
        self._load, self._lock = load, threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def fork(self, budget: Budget) -> Fork:
        """Returns a new fork under `budget`. If the service cannot load, raises that error."""
        with self._lock:
            try:
                if not self._process or self._process.poll() is not None:
                    self._start()
                ours, theirs = socket.socketpair()
                with ours, theirs:
                    self._connection.send(budget)
                    reduction.send_handle(self._connection, theirs.fileno(), 0)
                    return Fork(_answer(self._connection), Connection(ours.detach()), self._connection)
            except (EOFError, OSError) as error:
                self._stop()
                raise UnavailableError(f"cannot start a sandbox's process: {error!r}") from None

    def _start(self) -> None:
        self._stop()
        start = process.Start(pickle.dumps(self._load))
        self._process, self._connection = process.spawn("disagg.sandbox", start, _ONE_THREAD)
        if refusal := _answer(self._connection):
            self._stop()
            raise refusal

    def end(self, fork: Fork) -> int:
        """Kills the fork if it is alive, and returns its exit code."""
        with self._lock, fork.connection:
            if not fork.server.closed:
                try:
                    fork.server.send(fork.pid)
                    return int(_answer(fork.server))
                except (EOFError, OSError):
                    self._stop()
        return -signal.SIGKILL  # the fork died with its server

    def kill(self) -> None:
        """Kills the server and its forks at once. Any thread may call this."""
        if running := self._process:
            running.kill()

    def close(self) -> None:
        with self._lock:
            self._stop()

    def _stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
            self._connection.close()
            self._process = None


def _answer(connection: Connection) -> Any:
    if not connection.poll(_STALLED_SECONDS):
        raise TimeoutError
    return connection.recv()
