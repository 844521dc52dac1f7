"""A `subprocess.Popen` that asks a fork server for our own processes, and starts all others as usual."""

import ctypes
import os
import pickle
import re
import resource
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from typing import NamedTuple

from disagg.process import die_with_parent

ROOT = Path(__file__).parents[2]
MAX_REQUEST_BYTES = 1 << 17
# A sandbox and a receiver are left out: the first measures its memory, and the second configures torch's log.
_MODULES = {"disagg", *(f"disagg.{name}" for name in ("api", "router", "store", "worker", "worker.probe"))}
# The prefixes of the variables that take effect as Python starts, or may do so as a module is imported.
_READ_EARLY = (
    "PYTHON",
    "LD_",
    "LC_",
    "LANG",
    "MALLOC_",
    "TMPDIR",
    "TORCH_CPP_",
    "TRITON_",
    "HF_",
    "DISAGG_ISA",
)
_LIMITS = [getattr(resource, f"RLIMIT_{name}") for name in ("AS", "CORE", "DATA", "FSIZE", "NOFILE")]
_PR_SET_CHILD_SUBREAPER = 36
_RealPopen = subprocess.Popen


class Request(NamedTuple):
    """What a fork runs, and what it would inherit in a real start."""

    arguments: list[str]  # Python's, from -m or -c on
    environment: dict[str, str]
    descriptors: list[int]  # the numbers that the attached descriptors get
    new_session: bool
    dies_with_parent: bool
    cores: set[int]
    limits: dict[int, tuple[int, int]]
    umask: int
    ignored_signals: list[int]
    blocked_signals: set[int]


def on_fake_cards(environment):
    """Returns whether a process gets the fake CUDA, which must be installed before our modules load."""
    return "FAKE_CUDA" in environment


def _read_early(environment):
    return {
        name: value
        for name, value in environment.items()
        if name.startswith(_READ_EARLY) and name != "PYTHONPATH"
    }


def _namespaces():
    """Returns the calling thread's namespaces, which a fork would not inherit."""
    return [os.readlink(f"/proc/thread-self/ns/{kind}") for kind in ("net", "mnt")]


def python_path(environment):
    """Returns the entries of PYTHONPATH other than the checkout."""
    return [
        each for each in environment.get("PYTHONPATH", "").split(os.pathsep) if each not in ("", str(ROOT))
    ]


class Forks:
    """One process's fork servers: one with our modules, and one without them for the fake cards."""

    def __init__(self, environment):
        self.enabled = True
        self.connections = {}  # by `on_fake_cards`
        self._environment, self._owner = dict(environment), os.getpid()
        self._namespaces = _namespaces()
        self._servers, self._lock = [], threading.Lock()

    def can_run(self, arguments, environment):
        """Returns whether a fork can stand for Python with these arguments and this environment."""
        if not self.enabled or os.getpid() != self._owner or Path.cwd() != ROOT or len(arguments) < 2:
            return False
        if _read_early(environment) != _read_early(self._environment) or _namespaces() != self._namespaces:
            return False
        is_ours = arguments[0] == "-m" and arguments[1] in _MODULES
        if on_fake_cards(environment):
            return is_ours or arguments[0] == "-c"
        return is_ours and python_path(environment) == python_path(self._environment)

    def fork(self, request, descriptors):
        """Returns the pid of a new child of this process, once that child is set up."""
        message, fake = pickle.dumps(request), on_fake_cards(request.environment)
        assert len(message) <= MAX_REQUEST_BYTES, "so long a command needs the marker real_start"
        with self._lock:
            if fake not in self.connections:
                self.connections[fake] = self._start_server(fake)
            # The server forks twice and the first fork exits, so Linux gives the second to a subreaper.
            _be_subreaper(True)
            try:
                read, write = os.pipe()
                with open(read, "rb") as reply:
                    with open(write, "wb"):
                        socket.send_fds(self.connections[fake], [message], [write, *descriptors])
                    pid = reply.read()
            finally:
                _be_subreaper(False)
        assert pid, "the fork ended before it was set up"
        return int(pid)

    def _start_server(self, fake):
        paths = os.pathsep.join([*python_path(self._environment), str(ROOT)])
        environment = self._environment | {"PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"}
        command = [sys.executable, "-P", "-m", "tests.forking.server", "libraries" if fake else "everything"]
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._servers.append(
                _RealPopen(command, stdin=theirs, stdout=subprocess.DEVNULL, env=environment)
            )
        assert ours.recv(1), "the fork server could not start"
        return ours

    def close(self):
        for connection in self.connections.values():
            connection.close()
        for server in self._servers:
            server.kill()
            server.wait()


def _be_subreaper(wanted):
    failed = ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(wanted), 0, 0, 0)
    assert not failed, "this process cannot adopt orphans"


def install(forks):
    """Makes `subprocess.Popen` use `forks` where it can."""

    class Popen(_RealPopen):
        def _execute_child(self, *given):
            command, _, before_exec, _, kept, cwd, environment, _, _, shell, *rest = given
            pipes, new_session = rest[:6], rest[-2]
            environment = os.environ if environment is None else environment
            words = [] if isinstance(command, str | bytes | os.PathLike) else [*map(os.fsdecode, command)]
            arguments = words[2:] if words[1:2] == ["-P"] else words[1:]
            is_plain = not shell and cwd in (None, ROOT) and before_exec in (None, die_with_parent)
            if not (is_plain and words[:1] == [sys.executable] and forks.can_run(arguments, environment)):
                super()._execute_child(*given)
                return
            request = Request(
                arguments,
                {name: os.fsdecode(value) for name, value in environment.items()},
                [0, 1, 2, *kept],
                new_session,
                before_exec is die_with_parent,
                os.sched_getaffinity(0),
                {limit: resource.getrlimit(limit) for limit in _LIMITS},
                int(re.search(r"Umask:\s+(\d+)", Path("/proc/self/status").read_text())[1], 8),
                [number for number in signal.Signals if signal.getsignal(number) == signal.SIG_IGN],
                signal.pthread_sigmask(signal.SIG_BLOCK, []),
            )
            stdin, _, _, stdout, _, stderr = pipes
            streams = [own if end < 0 else end for own, end in enumerate([stdin, stdout, stderr])]
            self.pid, self._child_created = forks.fork(request, [*streams, *kept]), True
            self._close_pipe_fds(*pipes)

    subprocess.Popen = Popen
