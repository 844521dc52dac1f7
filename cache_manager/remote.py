"""Both ends of a hand-off: the source's leases, and the receiver's record of what to pull."""

from dataclasses import dataclass, field
from itertools import count

from cache_manager.errors import InvalidHandle
from cache_manager.index import PrefixIndex


def slot_list(slot: int | None) -> list[int]:
    return [] if slot is None else [slot]


@dataclass(frozen=True)
class RemoteHandle:
    """The leased blocks that hold `tokens` in another manager. Plain values, to send however you like."""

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
        # JSON and MessagePack give lists back.
        object.__setattr__(self, "tokens", tuple(self.tokens))
        object.__setattr__(self, "pages", tuple(self.pages))

    @property
    def can_grow(self) -> bool:
        """A partial page or a state marks the end of what a lease will ever cover."""
        return self.slot is None and not len(self.tokens) % self.page_size

    def covers(self, other: "RemoteHandle") -> bool:
        """Whether `other` is this handle, or an earlier one of the same lease."""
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
        """Raise `InvalidHandle` unless a manager of this kind could have made the handle."""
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
    """The live leases. Each holds the blocks of its latest handle. Numbers are never used twice."""

    def __init__(self, index: PrefixIndex, incarnation: int) -> None:
        self._index, self.incarnation = index, incarnation
        self.numbers = count(1)
        self.handles: dict[int, RemoteHandle] = {}
        self.deadlines: dict[int, float] = {}

    def find(self, lease: RemoteHandle | int) -> RemoteHandle | None:
        """The latest handle of a live lease. A handle that it never issued finds nothing."""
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
    """What a receiver must fetch. Its first `skipped` pages were cached already."""

    handle: RemoteHandle
    skipped: int
    page_map: dict[int, int] = field(default_factory=dict)
    slot_map: dict[int, int] = field(default_factory=dict)

    def advance(self, handle: RemoteHandle, pages: list[int], slot: int | None) -> None:
        self.handle = handle
        first = self.skipped + len(self.page_map)
        self.page_map.update(zip(handle.pages[first:], pages[first:], strict=False))
        self.slot_map.update(zip(slot_list(handle.slot), slot_list(slot), strict=False))
