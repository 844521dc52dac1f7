"""The prefix cache: a tree of pages for each salt, the snapshots on its nodes, and the eviction policy.

Whoever holds a page also holds a page of each ancestor node, and releases its last page first. So plain
least-recently-used order evicts leaves first.

A node may also have a page of each window's group. Those are evicted on their own, and the node stays.

Snapshots are evicted by GreedyDual. A snapshot's rank is the clock at its last use plus the tokens that it
saves. The snapshot of lowest rank is evicted, and the clock advances to that rank. A valuable snapshot thus
outlives cheap ones, but only until their evictions have lost as much work as it saves.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import NamedTuple

from cache_manager.blocks import Blocks
from cache_manager.groups import Groups
from cache_manager.tokens import TOKEN_BYTES, chain, pack, salt_digest, snapshot_digest, unpack, window_digest


class CacheEvent(NamedTuple):
    """A report that a page or snapshot entered (`stored`) or left the prefix cache.

    For a snapshot, `digest` is that of its last whole page. For a window's page, it is a `window_digest`.
    """

    digest: bytes
    snapshot: bool
    stored: bool
    exact: bytes = b""  # a snapshot's `snapshot_digest`, which also covers the tokens after that page


class Prefix(NamedTuple):
    """The blocks that hold the first `length` tokens of a sequence."""

    length: int = 0
    pages: Sequence[int] = ()
    slot: int | None = None
    windows: Sequence[Sequence[int]] = ()  # each window's pages from its first needed one; empty for no hit


@dataclass(slots=True, eq=False)
class Node:
    """A node of the prefix tree: a salt's root, a whole page, or a tail (the partial page of a snapshot)."""

    parent: "Node | None"
    key: bytes  # the page's packed tokens; for a root, the salt
    end: int  # the number of tokens from the root to this node's end
    digest: bytes  # empty unless events are recorded
    pages: list[int]  # pages with this node's contents; more than one only while all are in use
    children: dict[bytes, "Node"] = field(default_factory=dict)
    tails: int = 0  # how many children are tails
    slot: int | None = None
    junction: bool = False  # prompts were seen to diverge here, or are expected to
    outgrown: bool = False  # the conversation that used this snapshot has moved on to a later snapshot
    windows: dict[int, list[int]] | None = None  # like `pages`, for each window that has any


class _Rank(NamedTuple):
    rank: int
    serial: int
    slot: int
    saves: int


class PrefixIndex:
    """The trees of cached prefixes, with the allocators of each group's blocks, which evict from them."""

    def __init__(
        self, groups: Groups, counts: Sequence[int], max_snapshots: int, record_events: bool
    ) -> None:
        self.groups, self.page_size, self.max_snapshots = groups, groups.page_size, max_snapshots
        num_pages, num_slots, *window_counts = counts
        self.pages: Blocks[Node] = Blocks(
            "pages", num_pages, park=self._park_page, victim=self._oldest_page, forget=self._forget_page
        )
        self.slots: Blocks[Node] = Blocks(
            "state slots", num_slots, park=self._park_slot, victim=self._cheapest, forget=self._forget_slot
        )
        self.windows: dict[int, Blocks[Node]] = {
            window: Blocks(
                f"pages for the window of {window} tokens",
                pages,
                park=partial(self._park_window_page, window),
                victim=partial(self._oldest_window_page, window),
                forget=partial(self._forget_window_page, window),
            )
            for window, pages in zip(groups.windows, window_counts, strict=True)
        }
        self.window_counts = tuple(zip(groups.windows, window_counts, strict=True))
        self.by_group = self.pages, self.slots, *self.windows.values()
        self.roots: dict[bytes, Node] = {}
        self.events: list[CacheEvent] = []
        self._record = record_events
        self._clock = 0
        self._serials = count()
        self._heap: list[_Rank] = []  # idle snapshots by rank, and stale entries, which `_ranked` rejects
        self._ranks: dict[int, _Rank] = {}

    def path(self, tokens: Sequence[int], limit: int, salt: str) -> list[Node]:
        """Returns the salt's root and then the nodes of the cached whole pages of tokens[:limit].

        The list is empty if nothing is cached under the salt.
        """
        node, size = self.roots.get(_salt_key(salt)), self.page_size
        path = []
        while node:
            path.append(node)
            if node.end + size > limit:
                break
            node = node.children.get(pack(tokens[node.end : node.end + size]))
        return path

    def whole_pages(self, path: list[Node], resumes_at: int) -> Prefix:
        """Returns the cached pages of `path`, for a sequence that will go on from position `resumes_at`.

        Of each window, it has the pages from the first that is needed there, up to any that is missing.
        """
        pages, windows = [node.pages[0] for node in path[1:]], []
        for window in self.windows:
            windows.append(found := list[int]())
            for node in path[1 + self.groups.first_page(window, resumes_at) :]:
                if not (held := window_pages(node, window)):
                    break
                found.append(held[0])
        return Prefix(len(pages) * self.page_size, pages, None, windows)

    def usable(self, path: list[Node], tokens: Sequence[int], limit: int) -> Prefix:
        """Returns the longest prefix along `path` from which a sequence can resume."""
        size = self.page_size

        def snapshot_from(pages: int) -> int | None:
            if not (node := path[pages]).tails:
                return None if node.slot is None else node.end
            found = _snapshot_from(node, pack(tokens[node.end : min(limit, node.end + size - 1)]))
            return found.end if found else None

        def has_page(window: int, number: int) -> bool:
            return bool(window_pages(path[number + 1], window))

        if not (length := self.groups.usable_prefix(len(path) - 1, snapshot_from, has_page)):
            return Prefix()
        last = path[length // size]
        whole = self.whole_pages(path[: length // size + 1], length)
        if self.groups.resumes_anywhere:
            return whole
        pages = whole.pages
        if length % size:
            last = last.children[pack(tokens[last.end : length])]
            pages = [*pages, *last.pages]
        return Prefix(length, pages, last.slot, whole.windows)

    def ends(self) -> list[Node]:
        """Returns the nodes that have a snapshot or, without recurrent state, the leaves of the trees.

        A leaf's prefix lacks the windows that end before it, so the junctions that have any are returned too.
        """
        nodes = list(self.roots.values())
        for node in nodes:
            nodes += node.children.values()
        if self.slots.count:
            return [node for node in nodes if node.slot is not None]
        return [node for node in nodes if not node.children or (node.junction and node.windows)]

    def add_pages(self, salt: str, pages: list[int], first: int, tokens: list[int]) -> None:
        """Publishes the whole pages that hold `tokens`, starting with pages[first]."""
        node = self._node_before(salt, pages, first)
        data, step = pack(tokens), self.page_size * TOKEN_BYTES
        for number, start in enumerate(range(0, len(data), step), first):
            page, key = pages[number], data[start : start + step]
            node = node.children.get(key) or self._add_child(node, key)
            if self.pages.entries[page] is None:
                _add_page(self.pages, node, node.pages, page)

    def add_window_page(self, window: int, page: int, beside: int) -> None:
        """Publishes a window's whole page. `beside` is the published ordinary page of the same tokens."""
        node, blocks = _entry(self.pages, beside), self.windows[window]
        if blocks.entries[page] is None:
            node.windows = node.windows or {}
            if window not in node.windows:
                self._report_window(node, window, stored=True)
            _add_page(blocks, node, node.windows.setdefault(window, []), page)

    def add_snapshot(self, salt: str, pages: list[int], tokens: list[int], slot: int, junction: bool) -> None:
        """Caches `slot` as the snapshot at the end of a sequence whose whole pages are published.

        `tokens` are those after the last whole page. If there are any, `pages` ends with their partial page.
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

    def use_junction(self, page: int) -> None:
        """Marks a cached page's node as a junction, and counts its snapshot and windows as just used."""
        if node := self.pages.entries[page]:
            node.junction = True
            if node.slot is not None and node.slot in self.slots.idle:
                self._park_slot(node.slot)
            for window in self.windows:
                self._use_window(node, window)

    def _use_window(self, node: Node, window: int) -> None:
        """Puts off the eviction of the window that ends with `node`, unless it has lost a page already."""
        pages, idle = list[int](), self.windows[window].idle
        for _ in self.groups.window_pages(window, node.end):
            if not (held := window_pages(node, window)):
                return
            pages.append(held[0])
            assert node.parent
            node = node.parent
        for page in filter(idle.__contains__, pages):
            idle.move_to_end(page)

    def outgrow(self, page: int) -> None:
        """Marks as outgrown the snapshots before the one that ends with `page`, back to a junction.

        Outgrown snapshots are evicted first.
        """
        node = _entry(self.pages, page)
        # No slot could be spared for the new snapshot, so the earlier ones keep their rank.
        if node.slot is None:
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
        """Drops the snapshot in `slot`, so that the slot's holder can overwrite it in place.

        The snapshot stays if the holder can move to a free slot, or to that of a snapshot worth no more.
        """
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
        """Removes a node and its descendants. Pages and slots that are in use stay with their holders."""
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
            if node.windows:
                for window, page in [
                    (window, page) for window, held in node.windows.items() for page in held
                ]:
                    self._forget_window_page(window, page)
            if not node.end % self.page_size:
                self._report(node, snapshot=False, stored=False)

    def _report(self, node: Node, *, snapshot: bool, stored: bool) -> None:
        if node.digest:
            tail = unpack(node.key) if node.end % self.page_size else []
            exact = snapshot_digest(node.digest, tail) if snapshot else b""
            self.events.append(CacheEvent(node.digest, snapshot, stored, exact))

    def _report_window(self, node: Node, window: int, *, stored: bool) -> None:
        if node.digest:
            self.events.append(CacheEvent(window_digest(node.digest, window), False, stored))

    def _park_page(self, page: int) -> None:
        """Uncaches a page that has become idle, if its node has a duplicate that is still in use."""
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

    def _park_window_page(self, window: int, page: int) -> None:
        if len(window_pages(_entry(self.windows[window], page), window)) > 1:
            self._forget_window_page(window, page)

    def _oldest_window_page(self, window: int) -> int:
        return next(iter(self.windows[window].idle))

    def _forget_window_page(self, window: int, page: int) -> None:
        node = _entry(self.windows[window], page)
        assert node.windows
        node.windows[window].remove(page)
        self.windows[window].uncache(page)
        if not node.windows[window]:
            del node.windows[window]
            self._report_window(node, window, stored=False)

    def _park_slot(self, slot: int) -> None:
        """Ranks an idle snapshot as just used, and evicts the cheapest if over `max_snapshots` are idle."""
        if len(self._heap) > 2 * len(self.slots.idle):
            self._heap = sorted(filter(self._ranked, self._heap))
        self._push(slot, self._clock, self._saves(slot))
        if len(self.slots.idle) > self.max_snapshots:
            self._forget_slot(self._cheapest())

    def _cheapest(self) -> int:
        """Returns the slot of the snapshot to evict, and advances the clock to its rank."""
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
        """Returns whether a heap entry is current: its slot is idle, and has not been ranked again since."""
        return entry.slot in self.slots.idle and self._ranks[entry.slot] is entry

    def _lowest(self) -> _Rank:
        """Returns the heap entry of the idle snapshot to evict next, dropping or re-ranking stale ones."""
        while True:
            entry = self._heap[0]
            if self._ranked(entry):
                # A snapshot saves more tokens once an earlier snapshot on its path has been evicted.
                saves = self._saves(entry.slot)
                if saves <= entry.saves:
                    return entry
                self._push(entry.slot, entry.rank - entry.saves, saves)
            heapq.heappop(self._heap)

    def _saves(self, slot: int) -> int:
        """Returns a snapshot's worth: the number of tokens since the previous snapshot on its path.

        A snapshot at a junction is worth twice that. Elsewhere, an outgrown snapshot is worth 0.
        """
        node = step = _entry(self.slots, slot)
        if node.outgrown and not node.junction:
            return 0
        while step.parent and not (earlier := _snapshot_from(step.parent, step.key[:-TOKEN_BYTES])):
            step = step.parent
        return (node.end - (earlier.end if earlier else 0)) * (1 + node.junction)


def spelled(node: Node) -> tuple[list[int], str]:
    """Returns the tokens from the root to a node's end, and their salt. It works on an evicted node too."""
    keys = []
    while node.parent:
        keys.append(node.key)
        node = node.parent
    return unpack(b"".join(reversed(keys))), node.key.decode(errors="surrogatepass")


def window_pages(node: Node, window: int) -> Sequence[int]:
    """Returns the cached pages of a window's group that hold a node's tokens."""
    return node.windows.get(window, ()) if node.windows else ()


def _add_page(blocks: Blocks[Node], node: Node, held: list[int], page: int) -> None:
    """Adds `page` to `held`, a node's pages of one group, in place of any that is idle.

    Pages with the same tokens share a node while they are in use, so the node survives whichever is released
    first.
    """
    blocks.entries[page] = node
    held.append(page)
    if not blocks.refs[held[0]]:
        blocks.uncache(held.pop(0))


def _salt_key(salt: str) -> bytes:
    if not isinstance(salt, str):
        raise TypeError(f"salt must be a string, not {type(salt).__name__}")
    return salt.encode(errors="surrogatepass")


def _entry(blocks: Blocks[Node], block: int) -> Node:
    node = blocks.entries[block]
    assert node
    return node


def _snapshot_from(node: Node, after: bytes) -> Node | None:
    """Returns the furthest node with a snapshot, among `node` and those of its tails that match `after`.

    `after` is the packed tokens that follow `node`, and is shorter than a page.
    """
    if node.tails:
        for end in range(len(after), 0, -TOKEN_BYTES):
            if tail := node.children.get(after[:end]):
                return tail
    return None if node.slot is None else node
