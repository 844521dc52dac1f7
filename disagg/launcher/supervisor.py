"""Keeps a server's processes running: its router, its front ends and its workers."""

import asyncio
import logging
import math
from dataclasses import dataclass
from typing import Protocol

from disagg.errors import DisaggError

# A frozen worker pins the memory that peers are pulling into, so it gets only this long to come back.
FROZEN_SECONDS = 15.0
# A restarted process counts as hung if it has not joined within this many seconds, or within five times its
# last successful start if that is longer.
JOIN_SECONDS = 60.0
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.25, 30.0
_STABLE_SECONDS = 10.0  # after serving for this long, a process's death no longer lengthens the back-off
_POLL_SECONDS, _STARTING_POLL_SECONDS = 0.25, 0.02

log = logging.getLogger(__name__)


class Running(Protocol):
    """A started process, wherever it runs."""

    ended: "asyncio.Future[str | None]"  # resolves to what went wrong, or None after a clean exit

    def kill(self) -> None: ...


class Member(Protocol):
    """One position in the server, such as a worker. When its process ends, a new process fills it."""

    name: str
    frozen_seconds: float  # how long a process that has joined may be absent before it is killed
    cheap: bool  # the process starts so quickly that it is restarted without back-off, if it served at all

    def start(self) -> Running: ...

    def joined(self) -> bool: ...

    def awaited(self) -> bool:
        """Returns whether the server's start still waits for this member to join."""

    def exited(self) -> None: ...

    def needed(self) -> bool:
        """Returns whether to restart this member even while the server is shutting down."""


@dataclass
class _Life:
    """The seconds that a process has spent starting and serving.

    They are counted in polls, not by the clock, so that a stall of the supervisor itself gets no process
    killed.
    """

    starting: float = 0.0
    serving: float = 0.0


class Supervisor:
    def __init__(self, members: list[Member]) -> None:
        self._members = members
        self.running: dict[str, Running] = {}
        self.closing = False
        self._starting = True
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """Starts the members, and returns when all awaited ones have joined. Raises if one cannot start."""
        self._tasks = [asyncio.create_task(self._keep(member)) for member in self._members]
        while any(not member.joined() and member.awaited() for member in self._members):
            done, _ = await asyncio.wait(self._tasks, timeout=_STARTING_POLL_SECONDS)
            for task in done:
                task.result()
        self._starting = False

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for each in reversed(self.running.values()):
            each.kill()
        await asyncio.gather(*(each.ended for each in self.running.values()))

    async def _keep(self, member: Member) -> None:
        """Starts a member's process, and restarts it with a back-off whenever it ends."""
        backoff, patience = _FIRST_BACKOFF, math.inf
        while True:
            life = _Life()
            try:
                running = self.running[member.name] = member.start()
            except OSError as failure:  # out of memory or descriptors, perhaps not for long
                error: str | None = f"it could not be spawned: {failure.strerror}"
            else:
                error = await self._watch(member, running, life, patience)
                member.exited()
            if self._starting:
                raise DisaggError(f"{member.name} could not start: {error or 'it exited'}")
            if life.serving or life.starting >= patience or patience == math.inf:
                patience = max(JOIN_SECONDS, (5 if life.serving else 2) * life.starting)
            stable = error is None or life.serving > (0 if member.cheap else _STABLE_SECONDS)
            backoff = _FIRST_BACKOFF if stable else min(2 * backoff, _LONGEST_BACKOFF)
            await self._wait_to_restart(member, 0 if stable and member.cheap else backoff, error)

    async def _wait_to_restart(self, member: Member, seconds: float, error: str | None) -> None:
        if error or not self.closing:
            level = logging.WARNING if error else logging.INFO
            log.log(level, "restarting %s in %g s: %s", member.name, seconds, error or "it was drained")
        await asyncio.sleep(seconds)
        while self.closing and not member.needed():
            await asyncio.sleep(_POLL_SECONDS)

    async def _watch(self, member: Member, running: Running, life: _Life, patience: float) -> str | None:
        """Waits for a process to end, and returns its error, if any.

        It kills a process that has not joined within `patience` seconds, or that stays frozen.
        """
        absent = 0.0
        while not running.ended.done():
            poll = _POLL_SECONDS if life.serving else _STARTING_POLL_SECONDS
            if member.joined():
                life.serving, absent = life.serving + poll, 0.0
            elif life.serving:
                absent += poll
            else:
                life.starting += poll
            if absent > member.frozen_seconds or life.starting > patience:
                log.warning("%s has not %s: killing it", member.name, "come back" if absent else "joined")
                running.kill()
            await asyncio.wait([running.ended], timeout=poll)
        return running.ended.result()
