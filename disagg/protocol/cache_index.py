"""The router's index of what one worker has cached. The worker sends changes, never the whole index."""

import functools
from collections.abc import Iterable, Iterator, Sequence

from cache_manager import CacheEvent, snapshot_digest

CacheChange = tuple[bytes, bool, int]  # (digest, whether it is a snapshot's, the change in its count)


def changes_of(events: Iterable[CacheEvent]) -> Iterator[CacheChange]:
    """Yields the changes to a `CacheIndex` that a cache's events make.

    A snapshot has two entries: the digest of its last whole page, and its exact name.
    """
    for digest, snapshot, stored, exact in events:
        yield digest, snapshot, 1 if stored else -1
        if snapshot:
            yield exact, True, 1 if stored else -1


# Cached, because placement asks again for each worker, and for as long as a job is queued.
@functools.lru_cache(1024)
def _snapshot_names(last_page: bytes, tail: tuple[int, ...]) -> list[tuple[int, bytes]]:
    """Returns the length and the name of a snapshot after each prefix of `tail`, the longest first."""
    return [(length, snapshot_digest(last_page, tail[:length])) for length in range(len(tail), -1, -1)]


class CacheIndex(dict[tuple[bytes, bool], int]):
    """A count for each (digest, is a snapshot). It is no set, since several snapshots may end in one page."""

    def apply(self, changes: Iterable[CacheChange]) -> None:
        for digest, snapshot, change in changes:
            if count := self.pop((digest, snapshot), 0) + change:
                self[digest, snapshot] = count

    def take(self, max_changes: int) -> list[CacheChange]:
        """Removes up to `max_changes` entries, the latest first, and returns them as changes."""
        entries = (self.popitem() for _ in range(min(max_changes, len(self))))
        return [(*key, count) for key, count in entries]

    def last_snapshot(
        self, digests: Sequence[bytes], tokens: Sequence[int], limit: int, page_size: int
    ) -> int:
        """Returns how many of the first `limit` tokens the furthest snapshot covers.

        `digests` are those of the tokens' cached pages. A snapshot may also cover a part of the next page,
        such as the end of another answer, so it counts only if its exact name matches too.
        """
        for pages in range(len(digests), 0, -1):
            if (digest := digests[pages - 1], True) in self:
                start = pages * page_size
                tail = tuple(tokens[start : min(limit, start + page_size - 1)])
                for length, name in _snapshot_names(digest, tail):
                    if (name, True) in self:
                        return start + length
        return 0
