"""The router's index of what one peer has cached. The peer sends changes, never the whole index."""

import bisect
import functools
from collections.abc import Iterable, Iterator, Sequence

from cache_manager import CacheEvent, Groups, snapshot_digest, window_digest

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

    def usable(self, groups: Groups, digests: Sequence[bytes], tokens: Sequence[int], limit: int) -> int:
        """Returns the length of the longest usable prefix of `tokens[:limit]`, whose pages have `digests`."""
        size = groups.page_size

        def snapshot_from(pages: int) -> int | None:
            if not pages or (digest := digests[pages - 1], True) not in self:
                return None
            tail = self.snapshot_tail(digest, tokens[pages * size : min(limit, (pages + 1) * size - 1)])
            return None if tail is None else pages * size + tail

        def has_page(window: int, number: int) -> bool:
            return (window_digest(digests[number], window), False) in self

        pages = bisect.bisect(digests, False, key=lambda digest: (digest, False) not in self)
        return groups.usable_prefix(min(pages, limit // size), snapshot_from, has_page)

    def snapshot_tail(self, last_page: bytes, following: Sequence[int]) -> int | None:
        """Returns how many of the tokens `following` a page the furthest snapshot after that page covers.

        A snapshot may cover a part of the next page, such as the end of another answer. So it counts only if
        its exact name matches too, and the result is None if none does.
        """
        names = _snapshot_names(last_page, tuple(following))
        return next((length for length, name in names if (name, True) in self), None)
