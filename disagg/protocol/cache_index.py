"""What one worker has cached, rebuilt from its manager's events."""

from collections import Counter
from collections.abc import Iterable

CacheEvent = tuple[bytes, bool, bool]  # digest, is a snapshot, was stored


class CacheIndex(Counter[tuple[bytes, bool]]):
    """Counts (digest, is a snapshot): several snapshots may end within one page."""

    def apply(self, events: Iterable[CacheEvent]) -> None:
        for digest, snapshot, stored in events:
            self[digest, snapshot] += 1 if stored else -1
            if self[digest, snapshot] <= 0:
                del self[digest, snapshot]

    def replay(self) -> list[CacheEvent]:
        return [(digest, snapshot, True) for digest, snapshot in self.elements()]
