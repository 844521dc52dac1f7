"""The groups of a cache, and the rule for which prefix of a sequence they can resume.

The parts of a cache that are kept by one rule form a group, and share blocks. Every list with an entry for
each group has the same order: the pages, the state slots, and then each window, shortest first. The first two
are always listed, even for a model that keeps nothing in one of them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

PAGES, SLOTS, FIRST_WINDOW = 0, 1, 2


@dataclass(frozen=True)
class Groups:
    """The rules by which a model's cache is kept. Every worker of the model has the same."""

    page_size: int
    stateful: bool = False  # the model has recurrent state, so each sequence has a slot
    windows: tuple[int, ...] = ()  # for each windowed group, the number of latest tokens that it keeps

    @property
    def resumes_anywhere(self) -> bool:
        """Whether the pages alone resume a sequence, so that every prefix of a usable prefix is usable."""
        return not (self.stateful or self.windows)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def first_page(self, window: int, tokens: int) -> int:
        """Returns the number of the first page that a window still needs after `tokens` tokens.

        The window is counted back from the last page boundary, so the prefix of whole pages is usable too.
        """
        return max(0, tokens // self.page_size - self.pages_for(window))

    def window_pages(self, window: int, tokens: int) -> range:
        """Returns the numbers of the pages that a windowed group holds for a prefix of `tokens` tokens."""
        return range(self.first_page(window, tokens), self.pages_for(tokens))

    def blocks_for(self, tokens: int) -> tuple[int, ...]:
        """Returns how many blocks of each group hold a prefix of `tokens` tokens."""
        windows = (len(self.window_pages(window, tokens)) for window in self.windows)
        return self.pages_for(tokens), int(self.stateful), *windows

    def peak_pages(self, window: int, chunk: int) -> int:
        """Returns the max pages that one sequence holds in a windowed group, in chunks of `chunk` tokens."""
        return self.pages_for(window) + self.pages_for(chunk) + 1

    def peak_blocks(self, tokens: int, chunk: int) -> tuple[int, ...]:
        """Returns the max blocks of each group that a sequence holds while it grows to `tokens` tokens."""
        pages = self.pages_for(tokens)
        windows = (min(pages, self.peak_pages(window, chunk)) for window in self.windows)
        return pages, int(self.stateful), *windows

    def longest_sequence(self, num_pages: int, window_pages: Mapping[int, int], chunk: int) -> int:
        """Returns the max tokens of one sequence in a pool of `num_pages` pages and each window's pages.

        A window sets no limit once it has its `peak_pages`.
        """
        short = [pages for window, pages in window_pages.items() if pages < self.peak_pages(window, chunk)]
        return min([num_pages, *short]) * self.page_size

    def usable_prefix(
        self, pages: int, snapshot_from: Callable[[int], int | None], has_page: Callable[[int, int], bool]
    ) -> int:
        """Returns the length of the longest prefix from which a sequence can resume, given what is cached.

        The sequence's first `pages` whole pages are cached. `snapshot_from(n)` returns the length of the
        furthest matching snapshot that has exactly n whole pages, or None. `has_page(window, number)` says
        whether that window's group has the sequence's page of that number.
        """
        while pages >= 0:
            length = snapshot_from(pages) if self.stateful else pages * self.page_size
            if length is None:
                pages -= 1
                continue
            if not self.windows:
                return length
            gaps = (
                number
                for window in self.windows
                for number in self.window_pages(window, length)
                if not has_page(window, number)
            )
            if (gap := next(gaps, None)) is None:
                return length
            # Every prefix that ends after the missing page needs it too, so the first gap rules out most.
            pages = min(gap, pages - 1)
        return 0
