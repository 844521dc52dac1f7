"""Both ends of a hand-off: the source's leases, and the receiver's record of what to pull."""

from dataclasses import dataclass, field
from itertools import count

from cache_manager.errors import InvalidHandle
from cache_manager.index import PrefixIndex


def slot_list(slot: int | None) -> list[int]:
    return [] if slot is None else [slot]


@dataclass(frozen=True)
class RemoteHandle:
    """A description of a lease: the pages and slot that hold `tokens` in the source's manager.

    Its fields are plain values, so any serializer can send it.
    """

    incarnation: int
    lease: int
    tokens: tuple[int, ...]
    salt: str
    pages: tuple[int, ...]
    slot: int | None
    page_size: int
    num_pages: int  # the size of the source's pool
    num_slots: int

    def __post_init__(self) -> None:
        # JSON and MessagePack decode tuples as lists.
        object.__setattr__(self, "tokens", tuple(self.tokens))
        object.__setattr__(self, "pages", tuple(self.pages))

    @property
    def can_grow(self) -> bool:
        """Whether the lease can still be extended. A handle with a partial page or a slot is final."""
        return self.slot is None and not len(self.tokens) % self.page_size

    def covers(self, other: "RemoteHandle") -> bool:
        """Returns whether `other` is this handle, or an earlier handle of the same lease."""
        return self == other or (
            self._source == other._source
            and other.can_grow
            and len(other.pages) * self.page_size == len(other.tokens)
            and self.pages[: len(other.pages)] == other.pages
            and self.tokens[: len(other.tokens)] == other.tokens
        )

    @property
    def _source(self) -> tuple[object, ...]:
        return self.incarnation, self.lease, self.salt, self.page_size, self.num_pages, self.num_slots

    def validate(self, page_size: int, stateful: bool) -> None:
        """Raises `InvalidHandle` unless a manager of this `page_size` could have made the handle.

        `stateful` says whether that manager must have state slots or must have none.
        """
        if self.page_size != page_size:
            raise InvalidHandle(f"the handle's page_size is {self.page_size}, and ours is {page_size}")
        if bool(self.num_slots) != stateful:
            raise InvalidHandle("only one of the two managers has state slots")
        if not len(set(self.pages)) == len(self.pages) == -(-len(self.tokens) // page_size):
            raise InvalidHandle(f"the handle's pages do not fit its {len(self.tokens)} tokens")
        for blocks, size in ((self.pages, self.num_pages), (slot_list(self.slot), self.num_slots)):
            if not all(isinstance(block, int) and 0 <= block < size for block in blocks):
                raise InvalidHandle("the handle names a page or slot outside its pool")


class LeaseTable:
    """A source's live leases. Each holds the pages and slot of its latest handle. No number is reused."""

    def __init__(self, index: PrefixIndex, incarnation: int) -> None:
        self._index, self.incarnation = index, incarnation
        self.numbers = count(1)
        self.handles: dict[int, RemoteHandle] = {}
        self.deadlines: dict[int, float] = {}

    def find(self, lease: RemoteHandle | int) -> RemoteHandle | None:
        """Returns a live lease's latest handle, or None. A handle that it never issued gives None too."""
        if isinstance(lease, RemoteHandle):
            latest = self.handles.get(lease.lease)
            return latest if latest and latest.covers(lease) else None
        return self.handles.get(lease)

    def end(self, lease: int) -> None:
        handle = self.handles.pop(lease)
        del self.deadlines[lease]
        self._index.pages.drop(handle.pages)
        self._index.slots.drop(slot_list(handle.slot))


@dataclass
class PullPlan:
    """The pages and slot that a receiver must pull. The first `skipped` pages were in its cache already."""

    handle: RemoteHandle
    skipped: int
    page_map: dict[int, int] = field(default_factory=dict)
    slot_map: dict[int, int] = field(default_factory=dict)

    def advance(self, handle: RemoteHandle, pages: list[int], slot: int | None) -> None:
        """Maps the pages and slot that are new in `handle` to the receiver's own `pages` and `slot`."""
        self.handle = handle
        first = self.skipped + len(self.page_map)
        self.page_map.update(zip(handle.pages[first:], pages[first:], strict=False))
        self.slot_map.update(zip(slot_list(handle.slot), slot_list(slot), strict=False))
