"""Whether a server is still starting. Until it has started, `/health` keeps clients away."""

import logging
from collections.abc import Iterable

from disagg.protocol.link import HEARTBEAT
from disagg.router.dispatch.state import StoreState, WorkerState

STORE_PATIENCE = 30.0  # how many seconds to wait for a missing store, once the workers have joined

log = logging.getLogger(__name__)


class Startup:
    """Tracks a server's start, which ends when the named workers (at least one) and stores have joined.

    Without the stores, the first requests would compute what a store holds. But a server works without a
    store, so the wait for one that hangs or has died ends after `STORE_PATIENCE`.
    """

    def __init__(self, workers: Iterable[str], stores: Iterable[str]) -> None:
        self._workers, self._stores = set(workers), set(stores)
        self._has_workers = self._ended = False
        self._waited = 0.0

    def expect_store(self, name: str) -> None:
        """Adds a store that was started by hand to those to wait for. It has no effect after the start."""
        self._stores.add(name)

    def tick(self) -> None:
        """Counts the time spent waiting for stores. Call it every `HEARTBEAT` seconds."""
        if self._has_workers:
            self._waited += HEARTBEAT

    def goes_on(self, workers: list[WorkerState], stores: list[StoreState]) -> bool:
        """Returns whether the server is still starting, now that it has these members."""
        if self._ended:
            return False
        self._has_workers |= bool(workers) and self._workers <= {each.info.id for each in workers}
        missing = self._stores - {each.info.id for each in stores if each.cache_known}
        self._ended = self._has_workers and (not missing or self._waited >= STORE_PATIENCE)
        if self._ended and missing:
            log.warning("store %s has not joined in %g s: serving without it", min(missing), STORE_PATIENCE)
        return not self._ended
