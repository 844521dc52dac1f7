"""The prefix cache: a tree of pages for each salt, the snapshots on it, and what to evict.

Whoever holds a page also holds one for each of its ancestors, and lets go of the last first. So plain
least-recently-used order evicts leaves first.

Snapshots are evicted by GreedyDual: a snapshot's rank is the clock when it was last used plus the tokens
it saves, the lowest goes, and the clock moves up to that rank. A valuable snapshot thus outlives cheap
ones, but only until they have lost as much work as it saves.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from cache_manager.blocks import Blocks
from cache_manager.tokens import TOKEN_BYTES, chain, pack, salt_digest, snapshot_digest, unpack


class CacheEvent(NamedTuple):
    """A page or snapshot entered or left the cache. A snapshot is named by its last whole page."""

    digest: bytes
    snapshot: bool
    stored: bool
    exact: bytes = b""  # of a snapshot: its `snapshot_digest`, which covers the tokens beyond that page too


class Prefix(NamedTuple):
    """The blocks that hold the first `length` tokens of a sequence."""

    length: int = 0
    pages: Sequence[int] = ()
    slot: int | None = None


@dataclass(slots=True, eq=False)
class Node:
    """A salt's root, a whole page, or a tail: the partial page of a snapshot."""

    parent: "Node | None"
    key: bytes  # the page's tokens; for a root, the salt
    end: int  # tokens from the root
    digest: bytes  # empty unless events are recorded
    pages: list[int]  # duplicates of one page; more than one only while all are in use
    children: dict[bytes, "Node"] = field(default_factory=dict)
    tails: int = 0  # how many children are tails
    slot: int | None = None
    junction: bool = False  # prompts were seen to diverge here, or are expected to
    outgrown: bool = False  # the conversation that its snapshot served has gone on to a later one


class _Rank(NamedTuple):
    rank: int
    serial: int
    slot: int
    saves: int


class PrefixIndex:
    def __init__(
        self, num_pages: int, page_size: int, num_slots: int, max_snapshots: int, record_events: bool
    ) -> None:
        self.page_size, self.max_snapshots = page_size, max_snapshots
        self.pages: Blocks[Node] = Blocks(
            "pages", num_pages, park=self._park_page, victim=self._oldest_page, forget=self._forget_page
        )
        self.slots: Blocks[Node] = Blocks(
            "state slots", num_slots, park=self._park_slot, victim=self._cheapest, forget=self._forget_slot
        )
        self.roots: dict[bytes, Node] = {}
        self.events: list[CacheEvent] = []
        self._record = record_events
        self._clock = 0
        self._serials = count()
        self._heap: list[_Rank] = []  # entries that `_ranked` rejects are skipped
        self._ranks: dict[int, _Rank] = {}

    def path(self, tokens: Sequence[int], limit: int, salt: str) -> list[Node]:
        """The root and then the cached whole pages of tokens[:limit], or nothing."""
        node, size = self.roots.get(_salt_key(salt)), self.page_size
        path = []
        while node:
            path.append(node)
            if node.end + size > limit:
                break
            node = node.children.get(pack(tokens[node.end : node.end + size]))
        return path

    def whole_pages(self, path: list[Node]) -> Prefix:
        pages = [node.pages[0] for node in path[1:]]
        return Prefix(len(pages) * self.page_size, pages)

    def usable(self, path: list[Node], tokens: Sequence[int], limit: int) -> Prefix:
        """How far along a `path` a sequence can resume: with recurrent state, only from a snapshot."""
        if not self.slots.count:
            return self.whole_pages(path)
        for node in reversed(path):
            after = pack(tokens[node.end : min(limit, node.end + self.page_size - 1)]) if node.tails else b""
            if found := _snapshot_from(node, after):
                whole = self.whole_pages(path[: node.end // self.page_size + 1]).pages
                return Prefix(found.end, whole if found is node else [*whole, *found.pages], found.slot)
        return Prefix()

    def ends(self) -> list[Node]:
        """The nodes at which a sequence could resume, and which no other such node covers."""
        nodes = list(self.roots.values())
        for node in nodes:
            nodes += node.children.values()
        return [node for node in nodes if (node.slot is not None if self.slots.count else not node.children)]

    def add_pages(self, salt: str, pages: list[int], first: int, tokens: list[int]) -> None:
        """Publish the whole pages that hold `tokens`, starting with pages[first]."""
        node = self._node_before(salt, pages, first)
        data, step = pack(tokens), self.page_size * TOKEN_BYTES
        for number, start in enumerate(range(0, len(data), step), first):
            page, key = pages[number], data[start : start + step]
            node = node.children.get(key) or self._add_child(node, key)
            if self.pages.entries[page] is None:
                # A page computed twice joins the same node, which outlasts whichever is released first.
                self.pages.entries[page] = node
                node.pages.append(page)
                if not self.pages.refs[node.pages[0]]:
                    self.pages.uncache(node.pages.pop(0))

    def add_snapshot(self, salt: str, pages: list[int], tokens: list[int], slot: int, junction: bool) -> None:
        """Share `slot` as the state after `tokens`, the rest of a sequence whose whole pages are published.

        `pages` ends with the page that holds `tokens`, if there are any.
        """
        node = self._node_before(salt, pages, len(pages) - bool(tokens))
        if key := pack(tokens):
            node = node.children.get(key) or self._add_child(node, key)
            if not node.pages:
                self.pages.entries[pages[-1]] = node
                node.pages.append(pages[-1])
        node.junction, node.outgrown = node.junction or junction, False
        if node.slot is None:
            self.slots.entries[slot], node.slot = node, slot
            self._report(node, snapshot=True, stored=True)
        elif node.slot in self.slots.idle:
            self._park_slot(node.slot)

    def use_snapshot(self, page: int) -> None:
        """Note that prompts diverge after a cached page, and count its snapshot, if any, as just used."""
        if node := self.pages.entries[page]:
            node.junction = True
            if node.slot is not None and node.slot in self.slots.idle:
                self._park_slot(node.slot)

    def outgrow(self, page: int) -> None:
        """Have the snapshots before the one after a page evicted first, back to a junction."""
        node = _entry(self.pages, page)
        if node.slot is None:  # there was no slot for the later one
            return
        while node.parent:
            earlier, node = _snapshot_from(node.parent, node.key[:-TOKEN_BYTES]), node.parent
            if earlier and (earlier.junction or earlier.outgrown):
                return
            if earlier:
                earlier.outgrown = True
                if earlier.slot is not None and earlier.slot in self.slots.idle:
                    self._park_slot(earlier.slot)

    def yield_slot(self, slot: int) -> None:
        """Drop the snapshot in `slot`, which is to be overwritten, unless a free or cheaper slot exists."""
        if self.slots.free:
            return
        if self.slots.idle:
            rank = self._clock + self._saves(slot)
            if rank >= self._lowest().rank:
                return
            self._clock = rank
        self._forget_slot(slot)

    def _node_before(self, salt: str, pages: list[int], number: int) -> Node:
        if number:
            return _entry(self.pages, pages[number - 1])
        key = _salt_key(salt)
        return self.roots.setdefault(key, Node(None, key, 0, salt_digest(salt) if self._record else b"", []))

    def _add_child(self, parent: Node, key: bytes) -> Node:
        node = parent.children[key] = Node(parent, key, parent.end + len(key) // TOKEN_BYTES, b"", [])
        if node.end % self.page_size:
            parent.tails += 1
            node.digest = parent.digest if parent.end else b""
        elif self._record:
            node.digest = chain(parent.digest, key)
            self._report(node, snapshot=False, stored=True)
        return node

    def _remove(self, top: Node) -> None:
        """Forget a node and all below it. Blocks that are in use stay with their holders."""
        parent = top.parent
        assert parent
        del parent.children[top.key]
        parent.tails -= top.end % self.page_size > 0
        if not parent.end and not parent.children:
            del self.roots[parent.key]
        doomed = [top]
        for node in doomed:
            doomed += node.children.values()
            node.children.clear()
            self._clear_snapshot(node)
            for page in node.pages:
                self.pages.uncache(page)
            if not node.end % self.page_size:
                self._report(node, snapshot=False, stored=False)

    def _report(self, node: Node, *, snapshot: bool, stored: bool) -> None:
        if node.digest:
            tail = unpack(node.key) if node.end % self.page_size else []
            exact = snapshot_digest(node.digest, tail) if snapshot else b""
            self.events.append(CacheEvent(node.digest, snapshot, stored, exact))

    def _park_page(self, page: int) -> None:
        if len(_entry(self.pages, page).pages) > 1:
            self._forget_page(page)

    def _oldest_page(self) -> int:
        return next(iter(self.pages.idle))

    def _forget_page(self, page: int) -> None:
        node = _entry(self.pages, page)
        if len(node.pages) > 1:
            node.pages.remove(page)
            self.pages.uncache(page)
        else:
            self._remove(node)

    def _park_slot(self, slot: int) -> None:
        if len(self._heap) > 2 * len(self.slots.idle):
            self._heap = sorted(filter(self._ranked, self._heap))
        self._push(slot, self._clock, self._saves(slot))
        if len(self.slots.idle) > self.max_snapshots:
            self._forget_slot(self._cheapest())

    def _cheapest(self) -> int:
        lowest = self._lowest()
        self._clock = max(self._clock, lowest.rank)
        return lowest.slot

    def _forget_slot(self, slot: int) -> None:
        node = _entry(self.slots, slot)
        if node.end % self.page_size:
            self._remove(node)
        else:
            self._clear_snapshot(node)

    def _clear_snapshot(self, node: Node) -> None:
        if node.slot is not None:
            self.slots.uncache(node.slot)
            self._report(node, snapshot=True, stored=False)
            node.slot = None

    def _push(self, slot: int, used: int, saves: int) -> None:
        self._ranks[slot] = _Rank(used + saves, next(self._serials), slot, saves)
        heapq.heappush(self._heap, self._ranks[slot])

    def _ranked(self, entry: _Rank) -> bool:
        return entry.slot in self.slots.idle and self._ranks[entry.slot] is entry

    def _lowest(self) -> _Rank:
        """The idle snapshot to evict next. Stale heap entries are dropped or ranked again on the way."""
        while True:
            entry = self._heap[0]
            if self._ranked(entry):
                # A snapshot saves more once an earlier one on its path has gone.
                saves = self._saves(entry.slot)
                if saves <= entry.saves:
                    return entry
                self._push(entry.slot, entry.rank - entry.saves, saves)
            heapq.heappop(self._heap)

    def _saves(self, slot: int) -> int:
        """Returns the tokens since the snapshot before: twice those at a junction, and none if outgrown."""
        node = step = _entry(self.slots, slot)
        if node.outgrown and not node.junction:
            return 0
        while step.parent and not (earlier := _snapshot_from(step.parent, step.key[:-TOKEN_BYTES])):
            step = step.parent
        return (node.end - (earlier.end if earlier else 0)) * (1 + node.junction)


def spelled(node: Node) -> tuple[list[int], str]:
    """The tokens up to a node, and their salt. It may have been evicted since."""
    keys = []
    while node.parent:
        keys.append(node.key)
        node = node.parent
    return unpack(b"".join(reversed(keys))), node.key.decode(errors="surrogatepass")


def _salt_key(salt: str) -> bytes:
    if not isinstance(salt, str):
        raise TypeError(f"salt must be a string, not {type(salt).__name__}")
    return salt.encode(errors="surrogatepass")


def _entry(blocks: Blocks[Node], block: int) -> Node:
    node = blocks.entries[block]
    assert node
    return node


def _snapshot_from(node: Node, after: bytes) -> Node | None:
    """The furthest snapshot at `node` or within the tokens `after` it, which are less than a page."""
    if node.tails:
        for end in range(len(after), 0, -TOKEN_BYTES):
            if tail := node.children.get(after[:end]):
                return tail
    return None if node.slot is None else node
