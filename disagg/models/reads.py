"""Which entries of the cache a layer's queries read. An outline counts arithmetic and bytes from that.

A pattern has two counts for a sequence's queries from position `start` to `end`. `pairs` counts every pair of
a query and an entry that it reads. `entries` counts each entry once, however many of the queries read it.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

from disagg.models.parts import Part


@dataclass(frozen=True)
class Causal:
    """A query reads every token so far, or with a `window` that many latest ones."""

    window: int = 0

    def pairs(self, start: int, end: int) -> int:
        def up_to(tokens: int) -> int:
            growing = min(tokens, self.window or tokens)  # these first queries read every token so far
            return growing * (growing + 1) // 2 + (tokens - growing) * self.window

        return up_to(end) - up_to(start)

    def entries(self, start: int, end: int) -> int:
        return min(end, end - start + self.window - 1) if self.window else end


@dataclass(frozen=True)
class Scored:
    """A query reads an indexer's key for each complete group of `every` tokens, if there are over `top`."""

    every: int
    top: int

    @property
    def reach(self) -> int:
        """The first position whose query scores any group."""
        return (self.top + 1) * self.every - 1

    def pairs(self, start: int, end: int) -> int:
        def up_to(tokens: int) -> int:
            groups, rest = divmod(max(tokens, self.reach), self.every)
            return self.every * groups * (groups - 1) // 2 + groups * (rest + 1)

        return up_to(end) - up_to(start)

    def entries(self, start: int, end: int) -> int:
        return self.pairs(end - 1, end)


@dataclass(frozen=True)
class Chosen:
    """A query reads every token so far, less the groups that it has `scored` and left out.

    Only the chosen tokens count, although a kernel may read more of their pages.
    """

    scored: Scored

    def pairs(self, start: int, end: int) -> int:
        choosing = max(0, end - max(start, self.scored.reach))
        left_out = self.scored.pairs(start, end) - self.scored.top * choosing
        return Causal().pairs(start, end) - self.scored.every * left_out

    def entries(self, start: int, end: int) -> int:
        return min(end, self.pairs(start, end))


Pattern = Causal | Scored | Chosen


class Read(NamedTuple):
    """One layer's use of one paged part, on one rank."""

    part: Part
    pattern: Pattern
    products: int  # the multiplications for one query and one entry


@runtime_checkable
class Attends(Protocol):
    """A layer that reads entries of the cache's pages."""

    @property
    def reads(self) -> tuple[Read, ...]: ...
