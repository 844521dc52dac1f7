"""The kinds of process that a supervisor keeps running. It follows them through its own router session."""

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Callable
from typing import IO

import psutil

from disagg.errors import DisaggError
from disagg.launcher import supervisor
from disagg.launcher.local import Child
from disagg.process import WEIGHTS_FILE, open_files
from disagg.protocol.frontend import GetStatus, frontend_name
from disagg.router.client import RouterClient
from disagg.settings.specs import FrontEndSpec, RouterSpec, StoreSpec, WorkerSpec

_SAVING_SECONDS, _POLL_SECONDS = 5.0, 0.02


class RouterMember:
    """The router. The supervisor keeps its listening socket open, so a restart keeps the same address."""

    name, frozen_seconds, cheap = "the router", 0.0, True

    def __init__(self, client: RouterClient, spec: RouterSpec, listener: socket.socket) -> None:
        self._client, self._spec, self._listener = client, spec, listener
        self._pid = -1

    def start(self) -> Child:
        child = Child("disagg.router", self._spec, self._listener.fileno())
        self._pid = child.pid
        return child

    def joined(self) -> bool:
        silent = self._client.session.silent(time.monotonic(), self._spec.settings.worker_timeout)
        return self._client.state.pid == self._pid and not silent

    def awaited(self) -> bool:
        return True

    def exited(self) -> None:
        self._spec = self._spec.after_restart(self._client.state)

    def needed(self) -> bool:
        return True


class FrontEndMember:
    """A front end. They all accept from one socket, where connections wait while a front end restarts."""

    cheap = True

    def __init__(
        self, client: RouterClient, spec: FrontEndSpec, listener: socket.socket, number: int
    ) -> None:
        self.name = f"front end {number}"
        self.frozen_seconds = supervisor.FROZEN_SECONDS
        self._client, self._spec, self._listener = client, spec, listener
        self.child: Child | None = None

    def start(self) -> Child:
        self.child = Child("disagg.api", self._spec, self._listener.fileno())
        return self.child

    def joined(self) -> bool:
        name = self.child and frontend_name(socket.gethostname(), self.child.pid)
        return name in self._client.state.frontends

    def awaited(self) -> bool:
        return True

    def exited(self) -> None:
        """Does nothing: the router notices the exit at once."""

    def needed(self) -> bool:
        return False


class WorkerMember:
    """A worker. The supervisor keeps its packed weights open, so that a replacement maps them at once."""

    cheap = False

    def __init__(
        self, client: RouterClient, spec: WorkerSpec, start: Callable[[WorkerSpec], supervisor.Running]
    ) -> None:
        self.name, self.frozen_seconds = f"worker {spec.id}", supervisor.FROZEN_SECONDS
        self._client, self._spec, self._start = client, spec, start
        self._starting: supervisor.Running | None = None
        self._weights: list[IO[bytes]] = []

    def start(self) -> supervisor.Running:
        self._starting = self._start(self._spec)
        return self._starting

    def joined(self) -> bool:
        joined = self._spec.id in self._client.state.workers
        if joined and isinstance(self._starting, Child):
            with contextlib.suppress(psutil.Error):
                ranks = [
                    self._starting.pid,
                    *(each.pid for each in psutil.Process(self._starting.pid).children()),
                ]
                if files := open_files(WEIGHTS_FILE, ranks):
                    self.close()
                    self._weights = [os.fdopen(descriptor, "rb") for descriptor in files.values()]
                self._starting = None
        return joined

    def close(self) -> None:
        while self._weights:
            self._weights.pop().close()

    def awaited(self) -> bool:
        return True

    def exited(self) -> None:
        if self._client.session.connected(time.monotonic()):
            self._client.session.worker_exited(self._spec.id)
            self._client.wake()

    def needed(self) -> bool:
        """Returns whether no worker is left. Any one worker can finish the remaining requests."""
        return not self._client.state.workers


class StoreMember:
    cheap = False

    def __init__(self, client: RouterClient, spec: StoreSpec) -> None:
        self.name, self.frozen_seconds = f"store {spec.id}", supervisor.FROZEN_SECONDS
        self._client, self._spec = client, spec

    def start(self) -> Child:
        return Child("disagg.store", self._spec)

    def joined(self) -> bool:
        return self._spec.id in self._client.state.stores

    def awaited(self) -> bool:
        """Returns whether the router is still starting. It stops waiting for a store that takes too long."""
        return self._client.state.starting

    def exited(self) -> None:
        """Does nothing: the router notices the exit at once."""

    def needed(self) -> bool:
        return False


async def wait_until_saved(client: RouterClient) -> None:
    """Waits, for at most `_SAVING_SECONDS`, until pending prefixes are on a store's disk.

    A server calls this before it ends.
    """
    with contextlib.suppress(TimeoutError, DisaggError):
        async with asyncio.timeout(_SAVING_SECONDS):
            while True:
                status = (await client.ask(GetStatus))[0]
                on_disk = any(each["disk_capacity"] for each in status["stores"])
                if not on_disk or not any(each["unsaved"] for each in status["workers"] + status["stores"]):
                    return
                await asyncio.sleep(_POLL_SECONDS)
