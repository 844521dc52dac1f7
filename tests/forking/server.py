"""The fork server. Its standard input is a socket, which brings a `Request` for each fork."""

import atexit
import fcntl
import importlib
import os
import pickle
import resource
import runpy
import signal
import socket
import sys
import time
from pathlib import Path

from disagg import process
from tests.forking import SERVER_NAME, client

_LIBRARIES = "torch triton.runtime.interpreter jinja2 prometheus_client pydantic tokenizers typer uvicorn zmq"
_OURS = """api.server cli.frontend cli.generate cli.manage cli.router cli.run_batch cli.serve cli.status
    cli.store cli.worker router.loop store.store worker.followers worker.worker"""
_PARENTS = ("disagg", "disagg.worker")  # these start processes themselves, so each gets a server of its own
_status = [1]  # the fork's exit status


def _serve(connection):
    """Forks for each request, until its owner goes. It returns only in a fork: a request and descriptors."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # those for the owner's process group
    while True:
        message, descriptors, _, _ = socket.recv_fds(connection, client.MAX_REQUEST_BYTES, 16)
        if not message:
            os._exit(0)
        if not (middle := os.fork()):
            middle = os.getpid()
            if os.fork():
                os._exit(0)
            while os.getppid() == middle:
                time.sleep(0.001)
            connection.close()
            return pickle.loads(message), descriptors
        for descriptor in descriptors:
            os.close(descriptor)
        os.waitpid(middle, 0)


def _place(descriptors, numbers):
    """Gives the descriptors after the first these numbers. Returns the first, which has moved aside."""
    moved = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(numbers) + 1) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(moved[1:], numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    return moved[0]


def _forget(descriptors):
    """Lets go of a fork's descriptors in its own server, so that their other ends see them close."""
    empty = os.open(os.devnull, os.O_RDWR)
    for descriptor in descriptors:
        os.dup2(empty, descriptor) if descriptor < 3 else os.close(descriptor)
    os.close(empty)


def _open_streams():
    """Makes Python's standard streams again, since the old ones remember what kind of file they had."""
    for number, name in enumerate(["stdin", "stdout", "stderr"]):
        old = getattr(sys, name)
        unbuffered = bool(number and os.environ.get("PYTHONUNBUFFERED"))
        binary = open(number, "wb" if number else "rb", 0 if unbuffered else -1, closefd=False)  # noqa: SIM115
        new = type(old)(binary, old.encoding, old.errors, "\n", number == 2 or binary.isatty(), unbuffered)
        setattr(sys, name, new)


def _inherit(request):
    os.environ.clear()
    os.environ.update(request.environment)
    os.sched_setaffinity(0, request.cores)
    os.umask(request.umask)
    for limit, values in request.limits.items():
        resource.setrlimit(limit, values)
    for number in request.ignored_signals:
        signal.signal(number, signal.SIG_IGN)
    if request.dies_with_parent:
        process.die_with_parent()
    _open_streams()


def _become_a_fork(connection):
    """Serves, and returns only in a fork that is set up, with that fork's request."""
    environment = dict(os.environ)
    while True:
        request, descriptors = _serve(connection)
        reply = _place(descriptors, request.descriptors)
        if request.new_session:
            os.setsid()
        if request.arguments[1] not in _PARENTS:
            break
        ours, connection = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork():
            connection.close()
            forks = client.Forks(environment)
            forks.connections[client.on_fake_cards(request.environment)] = ours
            client.install(forks)
            break
        ours.close()
        _forget([reply, *request.descriptors])
    _inherit(request)
    Path("/proc/self/comm").write_text("python")
    with open(reply, "w") as parent:
        parent.write(str(os.getpid()))
    signal.pthread_sigmask(signal.SIG_SETMASK, request.blocked_signals)
    return request


def _run(request):
    if client.on_fake_cards(request.environment):
        sys.path[:0] = client.python_path(request.environment)
        sys.modules.pop("sitecustomize", None)
        importlib.import_module("sitecustomize")
    kind, target, *rest = request.arguments
    sys.argv = [kind, *rest]
    if kind == "-m":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        exec(target, {"__name__": "__main__"})


def _exit_quickly():
    """Ends a fork after its threads and exit handlers, without the time that unloading torch takes."""
    sys.stdout.flush()
    process.exit_now(_status[0])


def main():
    atexit.register(_exit_quickly)  # the first to be registered runs last
    with process.importing():
        ours = [f"disagg.{name}" for name in _OURS.split()] if sys.argv[1] == "everything" else []
        for name in *_LIBRARIES.split(), *ours:
            importlib.import_module(name)
    assert len(os.listdir("/proc/self/task")) == 1, "an import has started a thread, which a fork would lack"
    Path("/proc/self/comm").write_text(SERVER_NAME)
    connection = socket.socket(fileno=os.dup(0))
    _forget([0])
    connection.send(b"1")
    request = _become_a_fork(connection)
    try:
        _run(request)
    except SystemExit as ended:
        _status[0] = ended.code if isinstance(ended.code, int) else int(ended.code is not None)
        raise
    _status[0] = 0


if __name__ == "__main__":
    main()
