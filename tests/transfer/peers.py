"""Endpoints that a test drives, in its own process or in one that it can stop and kill."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import time
from typing import NamedTuple

import numpy as np
import psutil
import torch

import transfer
from transfer.channel import Channel
from transfer.memory import SharedMemory

MIB = 1 << 20
POOL = 24 * MIB
BLANK = 0xEE
WAIT = 30

# Forking from a server that has torch loaded makes a new peer cost milliseconds.
_context = multiprocessing.get_context("forkserver")  # tests/conftest.py names what it imports


class Case(NamedTuple):
    transport: str
    device: str = "cpu"  # "staged" is host memory that the transports must treat as a device's
    peer_device: str | None = None
    ucx_tls: str | None = None

    @property
    def checks_leases(self):
        return self.transport in ("tcp", "gloo", "nccl")

    @property
    def needs_the_source(self):
        """Whether bytes stop flowing when the source's process does."""
        return self.checks_leases or self.ucx_tls == "tcp"


class StagedMemory(SharedMemory):
    on_host = False


def pattern(seed):
    """No two words of a pool are equal, nor the same word of two pools."""
    return (np.arange(POOL // 4, dtype=np.uint32) * np.uint32(2654435761) + np.uint32(seed)).view(np.uint8)


def expected(seed, spans):
    source, pool = pattern(seed), np.full(POOL, BLANK, np.uint8)
    for remote, local, nbytes in np.asarray(spans).tolist():
        pool[local : local + nbytes] = source[remote : remote + nbytes]
    return pool


def until(condition):
    deadline = time.monotonic() + WAIT
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.001)


def cpu_seconds(processes):
    """By Linux's clock for each process, which is exact where /proc counts ticks."""
    return np.array([time.clock_gettime(~process.pid << 3 | 2) for process in processes])


class Node:
    """An endpoint in this process. With a seed, it holds that pattern and grants all of it as lease 1."""

    def __init__(self, transport, device="cpu", seed=None, **options):
        self.memory = StagedMemory(POOL) if device == "staged" else transfer.allocate(POOL, device)
        self.endpoint = transfer.Endpoint(self.memory, transport, **options)
        self.address = self.endpoint.address
        self.fill(seed)
        if seed is not None:
            self.endpoint.grant(1, [[0, POOL]])

    def fill(self, seed=None):
        data = np.full(POOL, BLANK, np.uint8) if seed is None else pattern(seed)
        if self.memory.card:
            self.memory.tensor.copy_(torch.from_numpy(data))
            torch.cuda.synchronize(self.memory.device)
        else:
            self.memory.array[:] = data

    def read(self, start=0, stop=POOL):
        return self.memory.tensor[start:stop].cpu().numpy()

    def grant(self, lease, ranges):
        self.endpoint.grant(lease, ranges)

    def revoke(self, lease):
        self.endpoint.revoke(lease)

    def pull(self, peer, spans, lease=1):
        return self.endpoint.pull(peer.address, lease, spans)

    def signal_after(self, frames, number):
        """This process signals itself once it has sent so many more frames. Only for a `Remote`."""
        send, sent = Channel.send, itertools.count(1)

        def counted(channel, *message):
            send(channel, *message)
            if next(sent) == frames:
                signal.raise_signal(number)

        Channel.send = counted

    def start_pulls(self, address, pulls):
        self.futures = [self.endpoint.pull(address, 1, spans) for spans in pulls]

    def finish_pulls(self):
        for future in self.futures:
            future.result(WAIT)

    def kill(self):
        self.endpoint.close()

    def stop(self):
        """A peer in this process cannot freeze. Like a frozen shm peer, it stays readable."""

    resume = stop


class Remote:
    """A Node in a process of its own."""

    def __init__(self, *arguments, **options):
        self._pipe, theirs = _context.Pipe()
        self.process = _context.Process(
            target=_serve, args=(theirs, os.environ.get("UCX_TLS"), arguments, options), daemon=True
        )
        self.process.start()
        theirs.close()
        self._stopped = []
        self.address = self._answer()

    def __getattr__(self, method):
        def call(*arguments):
            self._pipe.send((method, arguments))
            return self._answer()

        return call

    def _answer(self):
        assert self._pipe.poll(WAIT), "the peer does not answer"
        return self._pipe.recv()

    def family(self):
        process = psutil.Process(self.process.pid)
        return [process, *process.children()]

    def stop(self):
        self._stopped = self.family()
        for process in self._stopped:
            process.suspend()
        until(lambda: all(process.status() == psutil.STATUS_STOPPED for process in self._stopped))

    def resume(self):
        while self._stopped:
            self._stopped.pop().resume()

    def kill(self):
        self.resume()
        self.process.kill()
        self.process.join()
        self._pipe.close()


def _serve(pipe, ucx_tls, arguments, options):
    os.environ.pop("UCX_TLS", None)
    if ucx_tls:
        os.environ["UCX_TLS"] = ucx_tls
    node = Node(*arguments, **options)
    pipe.send(node.address)
    with contextlib.suppress(EOFError):
        while True:
            method, arguments = pipe.recv()
            pipe.send(getattr(node, method)(*arguments))


class Cluster:
    """Makes the nodes of one case, and ends them all."""

    def __init__(self, case):
        self.case = case
        self._nodes = []

    def local(self, seed=None, transport=None, **options):
        return self._keep(Node(transport or self.case.transport, self.case.device, seed, **options))

    def peer(self, seed=1, transport=None, **options):
        kind = Node if self.case.transport == "loopback" else Remote
        device = self.case.peer_device or self.case.device
        return self._keep(kind(transport or self.case.transport, device, seed, **options))

    def close(self):
        for node in sorted(self._nodes, key=lambda node: isinstance(node, Node)):
            node.kill()

    def _keep(self, node):
        self._nodes.append(node)
        return node
