"""`Holding`: the blocks that one sequence holds in all groups, and their copy-on-write.

Every method keeps one invariant: positions from `computed` on lie in private pages, and a sequence that has
such positions has a private slot. All other pages and slots may be shared, and are immutable.

The ordinary pages have room for all of a sequence's tokens. A window's pages slide: they reach back to the
window's start, and ahead by only a chunk.
"""

from collections.abc import Sequence

from cache_manager.errors import OutOfPages
from cache_manager.index import Prefix, PrefixIndex
from cache_manager.resume_points import ResumePoints
from cache_manager.table import PageTable


class Holding:
    """One sequence's page tables and slot. It knows no tokens, and its caller holds the manager's lock.

    A call counts the blocks that each group needs before it takes any, so `OutOfPages` changes nothing.
    """

    def __init__(self, index: PrefixIndex, max_chunk: int, points: ResumePoints) -> None:
        self._index, self._max_chunk, self._points = index, max_chunk, points
        self._page_size = index.page_size
        self.table = PageTable(index.groups, 0, index.pages)
        self.tables = [self.table]
        for window, blocks in index.windows.items():
            self.tables.append(PageTable(index.groups, window, blocks))
        self.windows = self.tables[1:]
        self.slot: int | None = None
        self.computed = 0
        self.room = 0  # how many positions are allocated: those of the tokens, and those reserved
        self.private = 0  # positions before this need no new page or copy; sharing a block resets it to 0
        self.resumed_at = 0  # the length of the cached prefix from which the sequence began

    def windows_of(self, tokens: int) -> tuple[tuple[int, ...], ...]:
        """Returns the pages that each window needs to go on from the first `tokens` tokens."""
        return tuple(tuple(table.of_prefix(tokens)) for table in self.windows) if self.windows else ()

    def is_past(self, end: int) -> bool:
        """Returns whether the state or a window has moved too far to be cut back to `end` tokens."""
        return end < self.computed and (
            self.slot is not None or any(table.first > table.first_for(end) for table in self.windows)
        )

    def lend(self, leased: list[Sequence[int]], *, unshare: bool) -> None:
        """Takes references to each group's `leased` blocks.

        With `unshare`, a sequence that has positions left to write moves to copies. The lease keeps the
        originals, so that a peer's read need not wait for a copy.
        """
        groups = self._index.by_group
        for group, blocks in enumerate(leased):
            groups[group].hold(blocks)
        self.private = 0
        try:
            if unshare and self.room > self.computed:
                self.make_writable(self.room, self.computed)
        except OutOfPages:
            for group, blocks in enumerate(leased):
                groups[group].drop(blocks)
            raise

    def resume(self, prefix: Prefix, end: int, *, unshare: bool = False, at: int | None = None) -> None:
        """Replaces the sequence's blocks with those of `prefix`, plus room for `end` positions.

        `unshare` copies a shared partial page and a shared slot even if no position is left to write. `at` is
        where computing will resume after a pull, and so where the windows lie. The blocks needed, less those
        about to be freed, are counted first, so that `OutOfPages` changes nothing.
        """
        slots, whole = self._index.slots, prefix.length // self._page_size
        length, pages, slot, windows = prefix
        unshare = unshare or end > length or at is not None
        at = length if at is None else at
        reach = min(end, at + self._max_chunk)
        copies = unshare and length % self._page_size > 0
        self.table.require_to_adopt(0, pages, end, unshare=copies)
        for index, table in enumerate(self.windows):
            table.require_to_adopt(
                table.first_for(at), windows[index] if windows else (), reach, unshare=copies
            )
        if slots.count and (slot is None or (unshare and slots.holders(slot) > (slot == self.slot))):
            slots.require(self.slot is None or slots.refs[self.slot] > 1)

        # Dropping an ordinary page can uncache other blocks, so those to keep are held first.
        if slot is not None:
            slots.hold([slot])
        for index, table in enumerate(self.windows):
            table.adopt(table.first_for(at), windows[index] if windows else (), whole)
        self.table.adopt(0, pages, whole)
        if self.slot is not None:
            slots.drop([self.slot])
        self.slot = slots.take() if slots.count and slot is None else slot
        self.computed = self.resumed_at = length
        self.room, self.private = end, 0
        if unshare:
            self._unshare(end, reach)

    def fork_from(self, parent: "Holding", end: int) -> None:
        """Shares the blocks of `parent`'s first `end` positions, which `parent` must not be past."""
        length = min(end, parent.computed)
        prefix = Prefix(length, parent.table.of_prefix(length), parent.slot, parent.windows_of(length))
        writing = parent.room > parent.computed
        contested = writing and length // self._page_size == parent.computed // self._page_size
        self.resume(prefix if length else Prefix(), end, unshare=contested)
        for table, original in zip(self.tables, parent.tables, strict=True):
            table.published = min(table.published, original.published)

    def make_writable(self, end: int, reach: int | None = None) -> None:
        """Gives the positions from `computed` to `end` private pages, and makes the slot private.

        The windows slide, and get pages up to position `reach`: by default, for at most a chunk. `OutOfPages`
        is raised before anything changes.
        """
        slots, start = self._index.slots, self.computed
        reach = min(end, start + self._max_chunk) if reach is None else reach
        self.table.require_to_write(start, end)
        for window in self.windows:
            window.require_to_write(start, reach)
        if self.slot is not None and slots.holders(self.slot) > 1:
            slots.require(1)
        self._unshare(end, reach)

    def slide(self) -> None:
        """Gives up the pages that each window has left. Those that a likely hit needs stay cached longer."""
        for table in self.windows:
            if table.first < table.first_for(self.computed):
                ends = self.resumed_at, *self._points.positions
                table.slide(self.computed, [self._index.groups.window_pages(table.window, at) for at in ends])

    def truncate(self, end: int) -> None:
        """Gives up the positions from `end` on. The sequence must not be past them, by `is_past`."""
        for table in self.tables:
            table.truncate(end)
        self.room, self.computed, self.private = end, min(end, self.computed), 0

    def release(self) -> None:
        """Gives up all the pages and the slot."""
        if self.windows:
            self.slide()
        for table in self.tables:
            table.blocks.drop(table.pages)
        if self.slot is not None:
            self._index.slots.drop([self.slot])

    def _unshare(self, end: int, reach: int) -> None:
        """Does the work of `make_writable`, once its blocks are known to be available.

        A shared slot is copied on write, or taken out of the prefix cache if only that shares it and there is
        no room for a copy.
        """
        slots, start, table = self._index.slots, self.computed, self.table
        slot = self.slot if self.slot is not None and not slots.private(self.slot) else None
        if slot is not None and slots.holders(slot) == 1:
            self._index.yield_slot(slot)
        # Dropping a snapshot can make its page private, and uncaching a page can make the slot and the
        # windows' pages private. So each is checked again before it is copied.
        table.make_writable(start, end)
        self.room, self.private = end, len(table.pages) * self._page_size
        if self.windows:
            self.slide()
            for window in self.windows:
                window.make_writable(start, reach)
                self.private = min(self.private, window.end * self._page_size)
        if slot is not None and not slots.private(slot):
            self.slot = slots.copy(slot)
