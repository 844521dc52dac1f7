"""Our child processes: how one is started, reports its last error, and ends with its parent."""

import asyncio
import contextlib
import ctypes
import gc
import logging
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Generic, NoReturn, TypeVar

import psutil

from disagg.errors import DisaggError
from disagg.logs import configure_logging
from disagg.protocol import wire

END_NOW = signal.SIGUSR1  # tells a front end to end its requests at once
WEIGHTS_FILE = "disagg-weights-"  # the prefix of the name of each memfd that holds packed weights
_PR_SET_PDEATHSIG = 1

Spec = TypeVar("Spec")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start(Generic[Spec]):
    """The first message on a child's standard input, which is a socket to its parent."""

    spec: Spec
    # The descriptor that the child inherits: a listening socket, or the file through which a worker's ranks
    # meet.
    descriptor: int = -1
    log_level: int = logging.WARNING
    rank: int = 0


def spawn(
    module: str, start: Start[Spec], variables: dict[str, str]
) -> tuple["subprocess.Popen[bytes]", Connection]:
    """Starts `module` as a child, sends it `start`, and returns the process and the connection to it.

    Rank 0 gets a process group of its own, so that a terminal's Ctrl-C does not reach it.
    """
    package_root = os.path.dirname(os.path.dirname(__file__))
    paths = [os.environ.get("PYTHONPATH", ""), "" if package_root.endswith("-packages") else package_root]
    ours, theirs = socket.socketpair()
    with ours, theirs:
        child = subprocess.Popen(
            # -P keeps a folder of the user's that happens to be called `transfer` from shadowing ours.
            [sys.executable, "-P", "-m", module],
            stdin=theirs.fileno(),
            env=os.environ | variables | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
            pass_fds=[start.descriptor] if start.descriptor >= 0 else [],
            start_new_session=start.rank == 0,
        )
        connection = Connection(ours.detach())
    connection.send_bytes(wire.encode(start))
    return child, connection


def meet_parent(kind: type[Start[Spec]], name: Callable[[Spec], str]) -> tuple[Connection, Start[Spec]]:
    """Sets up a new child process, and returns the connection to its parent and its `Start` message.

    A child calls this first. `name` gives the child's name in the log.
    """
    die_with_parent()
    parent = Connection(0)
    os.dup2(2, 1)  # print to stderr, since stdout is reserved for the parent's results
    start = wire.decode(parent.recv_bytes(), kind)
    configure_logging(name(start.spec), start.log_level if start.rank == 0 else logging.ERROR)
    return parent, start


def run_for(parent: Connection, work: Callable[[Callable[[str], NoReturn]], None]) -> NoReturn:
    """Runs `work` in a child process, and exits when `work` ends or the parent goes away.

    `work` is given a function, for any thread, that reports an error to the parent and exits.
    """

    def fail(why: str) -> NoReturn:
        with contextlib.suppress(OSError):
            parent.send_bytes(why.encode())
        exit_now(1)

    def watch_parent() -> None:
        parent.poll(None)
        exit_now(1)

    threading.Thread(target=watch_parent, daemon=True).start()
    try:
        work(fail)
    except Exception as error:
        fail(describe(error))
    exit_now(0)


async def first_of(*ends: "asyncio.Future[Any]", timeout: float | None = None) -> None:
    await asyncio.wait(ends, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)


def die_with_parent() -> None:
    """Has Linux kill this process when its parent dies.

    Unlike watching the socket to the parent, this also ends a process that is stopped.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def open_files(prefix: str, pids: Iterable[int] | None = None) -> dict[str, int]:
    """Opens the memfds whose names begin with `prefix`, and returns their descriptors by name.

    It searches the processes `pids`, or all if that is None, and takes only this user's memfds.
    """
    found: dict[str, int] = {}

    def name(link: str) -> str:
        return link.removeprefix("/memfd:").removesuffix(" (deleted)")

    def is_new(link: str) -> bool:
        return link.startswith(f"/memfd:{prefix}") and name(link) not in found

    for link, descriptor in reopen_files(is_new, os.O_RDWR, pids):
        found[name(link)] = descriptor
    return found


def reopen_files(
    wanted: Callable[[str], object], flags: int, pids: Iterable[int] | None = None
) -> Iterator[tuple[str, int]]:
    """Opens the files that this user's processes hold, if `wanted` accepts a file's link in /proc.

    Yields each link's text, with a new descriptor of the file.
    """
    for pid in psutil.pids() if pids is None else pids:
        folder = f"/proc/{pid}/fd"
        with contextlib.suppress(OSError):  # the process has ended
            for number in os.listdir(folder) if os.stat(folder).st_uid == os.geteuid() else ():
                with contextlib.suppress(OSError):
                    link = os.readlink(path := f"{folder}/{number}")
                    if wanted(link) and (descriptor := _reopen(path, link, flags)) is not None:
                        yield link, descriptor


def _reopen(path: str, link: str, flags: int) -> int | None:
    """Opens another process's descriptor at `path`, if it still leads to this user's file `link`.

    The descriptor's number may have been reused. O_PATH pins whatever is there without opening it, so that it
    can be checked first.
    """
    own = f"/proc/self/fd/{(held := os.open(path, os.O_PATH))}"
    try:
        is_ours = os.readlink(own) == link and os.fstat(held).st_uid == os.geteuid()
        return os.open(own, flags) if is_ours else None
    finally:
        os.close(held)


def raise_file_limit() -> None:
    """Raises the limit on open files to the hard limit.

    Each connection takes a descriptor, and the usual soft limit is 1,024.
    """
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def describe(error: BaseException) -> str:
    """Returns the error as one line for the parent. Any but a `DisaggError` is also logged in full."""
    if isinstance(error, DisaggError):
        return str(error)
    log.error("this process has crashed", exc_info=error)
    return f"{type(error).__name__}: {error}"


def exit_now(code: int) -> NoReturn:
    """Exits without any clean-up.

    An orderly exit would hang on a collective or a one-sided read, which cannot be interrupted.
    """
    sys.stderr.flush()
    os._exit(code)


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Pauses the garbage collector during an import, and then freezes the objects that exist.

    Otherwise a fifth of torch's import time goes to the collector, which walks objects that never die.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
