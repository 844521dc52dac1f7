"""Lays out sequences' tokens as the rows of a flat batch, in one buffer that a device can take."""

import functools
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from disagg.kernels.interface import Batch

FIELDS = (
    "tokens",
    "positions",
    "sequences",
    "starts",
    "lengths",
    "slots",
    "fresh",
    "trial",
    "stepwise",
    "indices",
)


class PageTables(NamedTuple):
    """The page tables of a runner's sequences: first those of the pages, and then those of each window."""

    windows: tuple[int, ...]
    tensor: Tensor  # [1 + windows, sequences, pages]
    rotary_offsets: Tensor | None = None  # with M-RoPE: one row of `Batch.rotary_offsets` for each sequence

    def narrowed(self, pages: int) -> "PageTables":
        return PageTables(self.windows, self.tensor[:, :, :pages], self.rotary_offsets)


class Shape(NamedTuple):
    """The sizes of a batch, which fix where each of the `FIELDS` lies in one flat buffer.

    `Batch` describes `longest`, `stepwise_rows` and `chunked`.
    """

    longest: int
    rows: int
    sequences: int
    stepwise_rows: int
    chunked: bool

    def pack(self, rows: "Fields") -> NDArray[np.int32]:
        """Returns the flat buffer of `rows`, padded to this shape."""
        flat = np.zeros(_places(self)["indices"].stop, np.int32)
        flat[_places(self)["positions"]] = -1
        flat[_places(self)["starts"]] = len(rows.tokens)
        self.fill(flat, rows)
        return flat

    def fill(self, flat: NDArray[np.int32], rows: "Fields") -> None:
        """Writes a batch's fields into `flat`, a buffer that `pack` made. Its padding is left unchanged."""
        for place, values in zip(_places(self).values(), rows.columns, strict=True):
            flat[place.start : place.start + len(values)] = values

    def view(
        self, flat: Tensor, tables: PageTables, *, drafts: bool, adapters: Tensor | None = None
    ) -> Batch:
        """Returns the `Batch` whose fields are views of `flat`, a buffer from `pack` on the device."""
        fields = {name: flat[place] for name, place in _places(self).items()}
        indices, trial, offsets = fields.pop("indices"), fields.pop("trial"), tables.rotary_offsets
        page_table, *of_windows = tables.tensor.index_select(1, indices).unbind()
        if offsets is not None:
            one_row_each = self.longest == 1 and self.rows == self.sequences
            offsets = offsets.index_select(
                0, indices if one_row_each else indices.index_select(0, fields["sequences"])
            )
        return Batch(
            **fields,
            page_table=page_table,
            window_tables=dict(zip(tables.windows, of_windows, strict=True)),
            longest=self.longest,
            stepwise_rows=self.stepwise_rows,
            chunked=self.chunked,
            trial=trial if drafts else None,
            rotary_offsets=offsets,
            images=None,
            adapters=adapters,
        )

    @property
    def sizes(self) -> dict[str, int]:
        """The number of entries of each field, in the order of the buffer."""
        sizes = [self.rows] * 3 + [self.sequences + 1] + [self.sequences] * 6
        return dict(zip(FIELDS, sizes, strict=True))


@functools.lru_cache(1024)
def _places(shape: Shape) -> dict[str, slice]:
    return aligned_places(shape.sizes)


def aligned_places(sizes: dict[str, int]) -> dict[str, slice]:
    """Returns each field's slice of an int32 buffer that holds fields of these sizes, in order.

    Each starts at a multiple of 16 bytes, since Triton compiles a kernel anew for an unaligned pointer.
    """
    firsts = accumulate((-(-size // 4) * 4 for size in sizes.values()), initial=0)
    return {name: slice(at, at + size) for (name, size), at in zip(sizes.items(), firsts, strict=False)}


class Fields:
    """The `FIELDS` of a batch, as lists. `indices` has each sequence's row in the runner's page tables."""

    def __init__(self) -> None:
        self.columns: tuple[list[int], ...] = [], [], [], [0], [], [], [], [], [], []
        self.tokens, _, self.sequences, self.starts, *_, self.indices = self.columns
        self.longest, self.length, self.drafts = 1, 0, False
        self._stepwise_rows, self._chunked = 0, False

    def add(
        self,
        index: int,
        slot: int | None,
        start: int,
        own: list[int],
        *,
        answer: bool = True,
        drafts: bool = False,
    ) -> None:
        """Adds a row for each of a sequence's tokens in `own`. All are an answer's, or all a prompt's."""
        tokens, positions, sequences, starts, lengths, slots, fresh, trial, stepwise, indices = self.columns
        end = start + len(own)
        tokens += own
        positions += range(start, end)
        sequences += [len(lengths)] * len(own)
        starts.append(len(tokens))
        lengths.append(end)
        slots.append(slot or 0)
        fresh.append(not start)
        trial.append(drafts)
        stepwise.append(answer)
        indices.append(index)
        if answer:
            self._stepwise_rows = len(tokens)
        else:
            self._chunked = True
        self.longest, self.length = max(self.longest, len(own)), max(self.length, end)
        self.drafts |= drafts

    @property
    def shape(self) -> Shape:
        return Shape(self.longest, len(self.tokens), len(self.starts) - 1, self._stepwise_rows, self._chunked)
