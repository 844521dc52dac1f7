"""`PageTable`: one sequence's pages in one paged group.

A call that takes pages cannot fail, because its `require_to_...` twin counts them first. So an allocation can
check all its groups before it changes any.
"""

from collections.abc import Sequence

from cache_manager.blocks import Blocks
from cache_manager.groups import Groups
from cache_manager.index import Node


class PageTable:
    """The pages that a sequence holds in one group: those of its page numbers from `first` on.

    `window` is the group's window, or 0 for the group that keeps every token. There `first` is always 0.
    """

    __slots__ = "_groups", "_shown", "_size", "blocks", "first", "pages", "published", "window"

    def __init__(self, groups: Groups, window: int, blocks: Blocks[Node]) -> None:
        self._groups, self.window, self.blocks = groups, window, blocks
        self._size, self.first = groups.page_size, 0
        self.pages: list[int] = []
        self.published = 0  # the pages that are held and have a lower number are in the prefix cache
        self._shown: list[int] | None = None

    @property
    def end(self) -> int:
        """The number after that of the last page."""
        return self.first + len(self.pages)

    def shown(self) -> list[int]:
        """Returns the pages as a list that never changes. They are copied only if they have changed."""
        if self._shown is None:
            self._shown = self.pages.copy()
        return self._shown

    def between(self, first: int, end: int) -> list[int]:
        """Returns the pages that are held of the numbers from `first` up to `end`."""
        return self.pages[max(0, first - self.first) : max(0, end - self.first)]

    def first_for(self, tokens: int) -> int:
        """Returns the number of the first page that the sequence still needs after `tokens` tokens."""
        return self.window and self._groups.first_page(self.window, tokens)

    def of_prefix(self, tokens: int) -> list[int]:
        """Returns the pages that a sequence needs to go on from its first `tokens` tokens."""
        return self.pages[self.first_for(tokens) - self.first : -(-tokens // self._size) - self.first]

    def require_to_adopt(self, first: int, kept: Sequence[int], end: int, *, unshare: bool) -> None:
        """Raises `OutOfPages` unless the table can `adopt` the pages `kept` and then grow to position `end`.

        With `unshare`, the last kept page will be written. The pages that the table gives up count as free.
        """
        blocks, count = self.blocks, -(-end // self._size) - first
        if count < blocks.available:  # there is room even if every page must be taken, and one copied
            return
        needed = count - len(kept) + sum(not blocks.refs[page] for page in kept)
        if unshare:
            needed += blocks.holders(kept[-1]) > (kept[-1] in self.pages)
        blocks.require(needed - sum(blocks.refs[page] == 1 for page in set(self.pages).difference(kept)))

    def adopt(self, first: int, kept: Sequence[int], published: int) -> None:
        """Replaces the table's pages with `kept`, which have the numbers from `first` on."""
        if kept:
            self.blocks.hold(kept)
        if self.pages:
            self.blocks.drop(self.pages)
        self.first, self.pages, self._shown = first, list(kept), None
        self.published = min(published, first + len(kept))

    def require_to_write(self, start: int, end: int) -> None:
        """Raises `OutOfPages` unless the table can `slide` to `start` and then `make_writable`."""
        blocks, shared = self.blocks, self._shared_page(start)
        needed = max(0, self._missing(end)) + (shared is not None and blocks.holders(shared) > 1)
        if needed > blocks.available:
            left = self.between(0, self.first_for(start))
            blocks.require(needed - sum(blocks.refs[page] == 1 for page in left))

    def make_writable(self, start: int, end: int) -> None:
        """Gives the positions from `start` to `end` private pages.

        A shared partial page is copied on write. If only the prefix cache shares it and there is no room for
        a copy, it is taken out of the cache.
        """
        blocks, missing = self.blocks, self._missing(end)
        if (shared := self._shared_page(start)) is not None:
            if blocks.available == max(0, missing):
                blocks.forget(shared)
            if not blocks.private(shared):
                self.pages[start // self._size - self.first] = blocks.copy(shared)
                self._shown = None
        if missing > 0:
            self.pages += blocks.take_many(missing)
            self._shown = None

    def slide(self, tokens: int, wanted: Sequence[range]) -> None:
        """Gives up the pages that the window has left behind after `tokens` tokens.

        Those in the prefix cache stay there, but are the first to be evicted unless their number is `wanted`.
        Otherwise one long prompt would evict the windows of every other.
        """
        left = self.between(0, self.first_for(tokens))
        self.blocks.drop(left)
        for number, page in enumerate(left, self.first):
            if page in self.blocks.idle and not any(number in numbers for numbers in wanted):
                self.blocks.idle.move_to_end(page, last=False)
        del self.pages[: len(left)]
        self.first, self._shown = self.first + len(left), None

    def truncate(self, tokens: int) -> None:
        """Gives up the pages beyond the first `tokens` tokens."""
        keep = -(-tokens // self._size) - self.first
        if keep < len(self.pages):
            self.blocks.drop(self.pages[keep:])
            del self.pages[keep:]
            self._shown = None
        self.published = min(self.published, tokens // self._size)

    def _missing(self, end: int) -> int:
        """Returns how many pages the table lacks up to position `end`: negative if it has more."""
        return -(-end // self._size) - self.first - len(self.pages)

    def _shared_page(self, start: int) -> int | None:
        """Returns the partial page in which position `start` lies, if that page is not private."""
        number, row = divmod(start, self._size)
        if row and not self.blocks.private(page := self.pages[number - self.first]):
            return page
        return None
