"""Child processes on this host, and workers as threads for the loopback transport."""

import asyncio
import contextlib
import logging
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING

from disagg import process
from disagg.errors import DisaggError
from disagg.settings.specs import WorkerSpec
from disagg.worker import affinity

if TYPE_CHECKING:
    from disagg.worker.worker import Worker


def _on_a_thread(work: Callable[[], str | None]) -> "asyncio.Future[str | None]":
    future: Future[str | None] = Future()
    future.set_running_or_notify_cancel()
    threading.Thread(target=lambda: future.set_result(work()), daemon=True).start()
    return asyncio.wrap_future(future)


class Child:
    """A child process on this host. Linux kills it when the thread that started it ends."""

    def __init__(self, module: str, spec: object, descriptor: int = -1, **variables: str) -> None:
        start = process.Start(spec, descriptor, logging.getLogger("disagg").getEffectiveLevel())
        self._process, self._connection = process.spawn(module, start, variables)
        self.pid, self.signal = self._process.pid, self._process.send_signal
        self.ended = _on_a_thread(self._wait)

    def kill(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _wait(self) -> str | None:
        """Waits for the process to end, and returns what went wrong, or None after a clean exit."""
        code = self._process.wait()
        with self._connection, contextlib.suppress(EOFError, OSError):
            if self._connection.poll():
                return self._connection.recv_bytes().decode()
        if code < 0:
            return f"it was killed by {signal.Signals(-code).name}"
        return f"it exited with status {code}" if code else None


class ThreadWorker:
    def __init__(self, spec: WorkerSpec) -> None:
        if spec.tp > 1:
            raise DisaggError("the loopback transport runs in one process, so it has no tensor parallelism")
        self.worker: Worker | None = None
        self._killed = False
        self.ended = _on_a_thread(lambda: self._run(spec))

    def kill(self) -> None:
        self._killed = True
        if self.worker:
            self.worker.stop()

    def _run(self, spec: WorkerSpec) -> str | None:
        try:
            from disagg.worker.worker import Worker

            with contextlib.closing(Worker(spec, lambda why: None)) as self.worker:
                if not self._killed:
                    self.worker.serve()
        except Exception as error:
            return process.describe(error)
        return None


def start_child(spec: WorkerSpec) -> Child:
    return Child("disagg.worker", spec, -1, **affinity.environment(spec, 0))


def start_local(spec: WorkerSpec) -> Child | ThreadWorker:
    return ThreadWorker(spec) if spec.options.transport == "loopback" else start_child(spec)
