"""A worker's side of writing to a store: it leases each newly cached prefix, off the request's path."""

from collections import deque
from collections.abc import Iterator

from cache_manager import KVCacheManager
from disagg.protocol.messages import FromPeer, Offered
from disagg.worker.engine.exports import Exports

_MAX_LEASES, _MAX_WAITING = 8, 256
_GRACE_TICKS = 2  # how many ticks an offer may keep memory that a request wants


class Offers:
    """The prefixes that wait to be offered to a store, and the leases of those on offer.

    A waiting prefix holds no memory, so it may be evicted before it is offered.
    """

    def __init__(self, manager: KVCacheManager, exports: Exports, outbox: list[FromPeer]) -> None:
        self._manager, self._exports, self._outbox = manager, exports, outbox
        self._enabled = False
        self._waiting: deque[tuple[list[int], str]] = deque(maxlen=_MAX_WAITING)
        # The cached prefixes that `add_all` has yet to offer.
        self._rest: Iterator[tuple[list[int], str]] | None = None
        self._ticks: dict[int, int] = {}  # how many ticks each lease has been on offer

    @property
    def unsaved(self) -> int:
        return len(self._waiting) + len(self.leases) + (self._rest is not None)

    @property
    def leases(self) -> dict[int, int]:
        """The leases that are still on offer, each with the ticks since it was made."""
        if self._ticks:
            self._ticks = {
                lease: age for lease, age in self._ticks.items() if lease in self._exports.finished
            }
        return self._ticks

    def enable(self, enabled: bool) -> None:
        self._enabled = enabled
        if not enabled:
            self._waiting.clear()
            self._rest = None

    def add(self, tokens: list[int], count: int, salt: str) -> None:
        if self._enabled and count >= self._manager.page_size:
            self._waiting.append((tokens[:count], salt))

    def add_all(self) -> None:
        if self._enabled:
            self._rest = self._manager.prefixes()

    def advance(self, now: float) -> None:
        """Leases and offers what is still cached of the waiting prefixes, up to `_MAX_LEASES` at a time."""
        manager = self._manager
        while (self._waiting or self._rest) and len(self.leases) < _MAX_LEASES:
            if not (
                prefix := self._waiting.popleft() if self._waiting else next(self._rest or iter(()), None)
            ):
                self._rest = None
            elif (hit := manager.match(prefix[0], salt=prefix[1], need_logits=False)) >= manager.page_size:
                handle = self._exports.lease_cached(prefix[0][:hit], prefix[1], now)
                self._ticks[handle.lease] = 0
                self._outbox.append(Offered(handle))

    def tick(self) -> None:
        self._ticks = {lease: age + 1 for lease, age in self.leases.items()}

    def revoke_overdue(self) -> bool:
        """Takes back all pages that are leased to a store, if it is late with any. Returns whether it did."""
        if overdue := any(age >= _GRACE_TICKS for age in self.leases.values()):
            for lease in list(self.leases):
                self._exports.revoke(lease)
        return overdue
