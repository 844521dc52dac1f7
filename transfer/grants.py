"""The byte ranges that peers may pull under each lease."""

import threading
from collections import deque

import numpy as np

from transfer.errors import Refused
from transfer.spans import Table, covers

# How long a read waits for its grant, which may reach a tensor-parallel rank after the peer's request does.
GRACE_SECONDS = 1.0


class Grants:
    def __init__(self) -> None:
        self._granted: dict[int, list[Table]] = {}
        # Recently revoked leases, whose reads are refused without waiting GRACE_SECONDS.
        self._revoked: deque[int] = deque(maxlen=1024)
        self._changed = threading.Condition()

    def grant(self, lease: int, ranges: Table) -> None:
        with self._changed:
            self._granted.setdefault(lease, []).append(ranges)
            self._changed.notify_all()

    def revoke(self, lease: int) -> None:
        with self._changed:
            self._granted.pop(lease, None)
            self._revoked.append(lease)
            self._changed.notify_all()

    def live(self, lease: int) -> bool:
        return lease in self._granted

    def require(self, lease: int, ranges: Table) -> None:
        """Raises `Refused` unless the lease covers the ranges, now or within the grace period."""

        def covered() -> bool:
            return self.live(lease) and covers(np.concatenate(self._granted[lease]), ranges)

        def revoked() -> bool:
            return not self.live(lease) and lease in self._revoked

        with self._changed:
            if not self._changed.wait_for(lambda: covered() or revoked(), GRACE_SECONDS) or revoked():
                raise Refused(f"lease {lease} does not cover the bytes asked for")
