"""What runs inside a sandbox: a fork server, which loads a service once, and its forks, which run jobs.

A fork is under two limits of the kernel's, which hold whatever its job is doing. A timer of processor time
ends it with SIGPROF. An allocation beyond its address space fails, which ends it with SIGABRT.
"""

import contextlib
import gc
import os
import pickle
import resource
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

from disagg import process
from disagg.errors import DisaggError

SLICE_SECONDS = 0.01  # a fork starts no further job of a batch after this much processor time
_STACK_BYTES = 8 << 20

Service = Callable[[Any], Any]


class Budget(NamedTuple):
    """The limits that a fork runs under."""

    seconds: float  # the processor time that each job may take
    nbytes: int  # how far the fork's address space may grow, over all of its jobs
    niceness: int = 0


class Outcome(NamedTuple):
    """The result of one job, and what the job cost."""

    value: Any
    error: Exception | None
    seconds: float
    grown: int  # the bytes by which the job raised its fork's peak size


def serve_forks(parent: Connection, load: bytes) -> NoReturn:
    """Runs the fork server: loads the service from the pickled `load`, then answers the parent.

    For a `Budget` it starts a fork and replies with the pid. For a pid it kills that fork and replies with
    the exit code.
    """
    try:
        with process.importing():
            service = pickle.loads(load)()
    except DisaggError as error:
        parent.send(error)
        process.exit_now(0)
    with contextlib.suppress(EOFError, OSError):
        parent.send(None)
        while True:
            if isinstance(asked := parent.recv(), Budget):
                with Connection(reduction.recv_handle(parent)) as connection:
                    if not (pid := os.fork()):
                        _be_fork(service, connection, asked)
                parent.send(pid)
            else:
                os.kill(asked, signal.SIGKILL)
                parent.send(os.waitstatus_to_exitcode(os.waitpid(asked, 0)[1]))
    process.exit_now(0)


@contextlib.contextmanager
def unmetered() -> Iterator[None]:
    """Pauses the job's timer, for work that the operator chose and that later jobs reuse."""
    left, _ = signal.setitimer(signal.ITIMER_PROF, 0)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, left)


def _be_fork(service: Service, connection: Connection, budget: Budget) -> NoReturn:
    """Runs a new fork: applies the budget's limits, then runs batches until the process ends."""
    try:
        process.die_with_parent()
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1, 2):  # a library's crash message may quote a client's text
            os.dup2(nothing, descriptor)
        os.nice(budget.niceness)
        gc.set_threshold(100_000)
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
        size = _Size()
        _limit(resource.RLIMIT_CORE, 0)
        _limit(resource.RLIMIT_STACK, _STACK_BYTES)
        _limit(resource.RLIMIT_AS, size.greatest + budget.nbytes)
        while True:
            connection.send(_run_batch(service, budget, size, *connection.recv()))
    except MemoryError:
        os.abort()
    finally:
        os._exit(1)


def _limit(kind: int, limit: int) -> None:
    _, hard = resource.getrlimit(kind)
    limit = limit if hard == resource.RLIM_INFINITY else min(limit, hard)
    resource.setrlimit(kind, (limit, limit))


class _Size:
    """The size of this process's address space."""

    def __init__(self) -> None:
        self._file, self.greatest = os.open("/proc/self/statm", os.O_RDONLY), 0
        self.growth()

    def growth(self) -> int:
        """Measures the size, and returns how much its peak, `greatest`, has risen since the last call."""
        now = int(os.pread(self._file, 32, 0).split()[0]) * resource.getpagesize()
        before, self.greatest = self.greatest, max(self.greatest, now)
        return self.greatest - before


def _run_batch(
    service: Service, budget: Budget, size: _Size, notes: list[Any], jobs: list[Any]
) -> list[Outcome]:
    """Passes the notes to the service, then runs the jobs that start within `SLICE_SECONDS`."""
    for note in notes:
        service(note)
    outcomes: list[Outcome] = []
    began = last = time.thread_time()
    for job in jobs:
        value = None
        error: Exception | None = None
        signal.setitimer(signal.ITIMER_PROF, budget.seconds)
        try:
            value = service(job)
        except MemoryError:
            raise
        except DisaggError as refusal:
            error = refusal.with_traceback(None)
        except RecursionError:
            signal.raise_signal(signal.SIGSEGV)  # as when a library's own stack overflows
        except Exception:
            error = RuntimeError(f"a job failed in its sandbox:\n{traceback.format_exc()}")
        signal.setitimer(signal.ITIMER_PROF, 0)
        now = time.thread_time()
        outcomes.append(Outcome(value, error, now - last, size.growth()))
        if (last := now) - began > SLICE_SECONDS:
            break
    return outcomes
