"""Keeps the planned workers running beside a router."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Protocol

from disagg.errors import DisaggError
from disagg.options import WorkerSpec
from disagg.router.service import Router

# A frozen worker pins the memory that peers are pulling into, so it gets only this long to come back.
FROZEN_SECONDS = 15.0
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.25, 30.0
_STABLE_SECONDS = 10.0  # of service, after which a death no longer lengthens the back-off

log = logging.getLogger(__name__)


class Running(Protocol):
    """A started worker, wherever it runs."""

    ended: "asyncio.Future[str | None]"  # what went wrong; None if it left in good order

    def kill(self) -> None: ...


class Supervisor:
    def __init__(
        self, router: Router, specs: list[WorkerSpec], start: Callable[[WorkerSpec], Running]
    ) -> None:
        self._router, self._specs, self._start = router, specs, start
        self.running: dict[str, Running] = {}
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """Return when every worker has joined, or raise the error of the first that could not."""
        self._router.starting = True
        self._tasks = [asyncio.create_task(self._keep(spec)) for spec in self._specs]
        while not all(map(self._joined, self._specs)):
            done, _ = await asyncio.wait(self._tasks, timeout=0.02)
            for task in done:
                task.result()
        self._router.starting = False

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for worker in self.running.values():
            worker.kill()
        await asyncio.gather(*(worker.ended for worker in self.running.values()))

    def _joined(self, spec: WorkerSpec) -> bool:
        return self._router.dispatcher.membership.by_id(spec.id) is not None

    async def _keep(self, spec: WorkerSpec) -> None:
        backoff = _FIRST_BACKOFF
        while True:
            worker = self.running[spec.id] = self._start(spec)
            served = await self._watch(spec, worker)
            error = worker.ended.result()
            self._router.worker_exited(spec.id)
            if self._router.starting:
                raise DisaggError(f"worker {spec.id} could not start: {error or 'it exited'}")
            backoff = (
                _FIRST_BACKOFF
                if error is None or served > _STABLE_SECONDS
                else min(2 * backoff, _LONGEST_BACKOFF)
            )
            level = logging.WARNING if error else logging.INFO
            log.log(level, "restarting worker %s in %g s: %s", spec.id, backoff, error or "it was drained")
            await asyncio.sleep(backoff)

    async def _watch(self, spec: WorkerSpec, worker: Running) -> float:
        """Wait for a worker's end, killing it if it stays frozen. Returns how long it served."""
        first = last = None
        while not worker.ended.done():
            now = time.monotonic()
            if self._joined(spec):
                first, last = first or now, now
            elif last is not None and now - last > FROZEN_SECONDS:
                log.warning("worker %s has not come back: killing it", spec.id)
                worker.kill()
            await asyncio.wait([worker.ended], timeout=0.25)
        return last - first if first and last else 0.0
