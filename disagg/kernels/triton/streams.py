# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The kernels on the table of sequences, which lets a step start before the host has read the last one.

The table has a row for each sequence: its length, its last draw, its drafts, and its adapter's slot.
`resolve` and `adapters_of_rows` read it before the forward pass. `accept` writes it after the draws, and
`keep_drafts` after a proposer. The host writes only the adapter's slot, when it sets a sequence up.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from disagg.kernels.interface import Batch
from disagg.protocol.speculation import MAX_DRAFTS
from disagg.protocol.step import DRAFT_ROWS
from linear_attn.triton.parts import block, ceil_div, follow, kernel

ADAPTER_COLUMN = 2 + MAX_DRAFTS
TABLE_WIDTH = ADAPTER_COLUMN + 1

_WIDTH, _ADAPTER = tl.constexpr(TABLE_WIDTH), tl.constexpr(ADAPTER_COLUMN)
_STREAM_ROWS = tl.constexpr(block(1 + MAX_DRAFTS))  # holds the rows of any one stream
_LANES = tl.constexpr(256)
_SEQUENCES = tl.constexpr(32)  # in one pass of `_accept`'s loop


@kernel("rows")
def _resolve(upload, header, table, page_tables, tokens, positions, sequences, lengths, indices, rows):
    follow()
    lane = tl.program_id(0) * _LANES + tl.arange(0, _LANES)
    streams, writes, places = tl.load(header), tl.load(header + 1), upload + tl.load(header + 2)
    for first in range(0, writes, tl.num_programs(0) * _LANES):
        write = first + lane
        page = tl.load(places + writes + write, write < writes, 0)
        tl.store(page_tables + tl.load(places + write, write < writes, 0), page, write < writes)

    offset, sequence = tl.load(positions + lane, lane < rows, -1), tl.load(sequences + lane, lane < rows, 0)
    streaming = (offset >= 0) & (sequence < streams)
    entry = table + tl.load(indices + sequence, streaming, 0) * _WIDTH
    unknown = streaming & (tl.load(tokens + lane, streaming, 0) < 0)
    tl.store(tokens + lane, tl.load(entry + 1 + offset, unknown, 0), unknown)
    tl.store(positions + lane, tl.load(entry, streaming, 0) + offset, streaming)

    is_stream = lane < streams
    cached = tl.load(table + tl.load(indices + lane, is_stream, 0) * _WIDTH, is_stream, 0)
    tl.store(lengths + lane, cached + tl.load(lengths + lane, is_stream, 0), is_stream)


def resolve(upload: Tensor, table: Tensor, page_tables: Tensor, fields: dict[str, Tensor]) -> None:
    """Writes a step's new pages to `page_tables`, and completes its streams' `fields` in place.

    The field "header" has the number of streams, the number of page writes, and where in `upload` those lie:
    first their places in the flat `page_tables`, and then their pages. Streams are the first sequences. Their
    positions and lengths come counted from 0, and a negative token stands for the table's.
    """
    rows, names = len(fields["tokens"]), ("tokens", "positions", "sequences", "lengths", "indices")
    _resolve[(ceil_div(rows, _LANES.value),)](
        upload, fields["header"], table, page_tables, *(fields[name] for name in names), rows
    )


@kernel("rows")
def _adapters_of_rows(slots, table, positions, sequences, indices, rows):
    follow()
    row = tl.program_id(0) * _LANES + tl.arange(0, _LANES)
    live = tl.load(positions + row, row < rows, -1) >= 0
    entry = table + tl.load(indices + tl.load(sequences + row, live, 0), live, 0) * _WIDTH
    tl.store(slots + row, tl.load(entry + _ADAPTER, live, 0), row < rows)


def adapters_of_rows(table: Tensor, batch: Batch, indices: Tensor) -> Tensor:
    """Returns `Batch.adapters`: for each row, the slot of its sequence's adapter, or 0 for padding."""
    slots = torch.empty_like(batch.positions)
    _adapters_of_rows[(ceil_div(len(slots), _LANES.value),)](
        slots, table, batch.positions, batch.sequences, indices, len(slots)
    )
    return slots


@kernel("sequences", "draw_stride")
def _accept(
    table, draws, tokens, starts, lengths, trial, indices, last_picks,
    kept, computed, last, accepted_starts, accepted_rows, is_kept, sequences, draw_stride,
):  # fmt: skip
    follow()
    total, j = 0, tl.arange(0, _STREAM_ROWS)[None, :]
    for first in range(0, sequences, _SEQUENCES):
        s = first + tl.arange(0, _SEQUENCES)
        inside = s < sequences
        start = tl.load(starts + s, inside, 0)
        rows = tl.load(starts + s + 1, inside, 0) - start
        count = rows
        if trial is not None:
            # Streams come first and each of their rows draws, so a row's draw has the row's own number.
            verifies, row = tl.load(trial + s, inside, 0) != 0, start[:, None] + j
            is_draft = verifies[:, None] & (j > 0) & (j < rows[:, None])
            drawn = tl.load(draws + (row - 1) * draw_stride, is_draft, 0)
            count = tl.min(tl.where(tl.load(tokens + row, is_draft, 0) != drawn, j, rows[:, None]), 1)
            applied = tl.where(verifies, count, 0)
            ends = total + tl.cumsum(applied, 0)
            tl.store(accepted_starts + s + 1, ends, inside)
            tl.store(accepted_rows + (ends - applied)[:, None] + j, row, j < applied[:, None])
            total += tl.sum(applied)
            tl.store(is_kept + row, 1, j < count[:, None])
        live, pick = rows > 0, tl.load(last_picks + s, inside, -1)
        length = tl.load(lengths + s, live, 0) - (rows - count)
        has_drawn = live & (pick >= 0)
        token = tl.load(draws + (pick - (rows - count)) * draw_stride, has_drawn, 0)
        entry = table + tl.load(indices + s, live, 0) * _WIDTH
        tl.store(entry, length, live)
        tl.store(entry + 1, token, has_drawn)
        tl.store(kept + s, count, inside)
        tl.store(computed + s, length, inside)
        tl.store(last + s, token, inside)


class Accepted(NamedTuple):
    """What each sequence of a step kept. All are int32, and 0 for padding."""

    kept: Tensor  # [S] how many of its rows
    computed: Tensor  # [S] its new length
    last: Tensor  # [S] the draw of its last kept row
    # The other fields are written only if the batch has drafts.
    starts: Tensor  # [S + 1] like `Batch.starts`, for `rows`
    rows: Tensor  # the kept rows of the sequences with drafts, and then padding
    is_kept: Tensor  # [T] 1 for each of a stream's rows that was kept


def accept(table: Tensor, batch: Batch, indices: Tensor, draws: Tensor, last_picks: Tensor) -> Accepted:
    """Accepts each stream's drafts while they equal the draws, and writes lengths and last draws to `table`.

    This is the only place on the device that accepts drafts. `draws` has a token for each row of logits, and
    `last_picks` says which of them follows each sequence's last row, or has -1.
    """
    count, rows = len(indices), len(batch.tokens)
    size = 4 * ceil_div(max(count + 1, rows), 4)  # every part starts at a multiple of 16 bytes
    parts = torch.zeros(6, size, dtype=torch.int32, device=table.device)
    kept, computed, last = parts[:3, :count]
    accepted = Accepted(
        kept, computed, last, parts[3, : count + 1], parts[4, : min(rows, DRAFT_ROWS)], parts[5, :rows]
    )
    _accept[(1,)](
        table, draws, batch.tokens, batch.starts, batch.lengths, batch.trial, indices, last_picks,
        *accepted, count, draws.stride(0),
    )  # fmt: skip
    return accepted


@kernel("sequences", "width")
def _keep_drafts(table, indices, drafts, counts, sequences, width):
    follow()
    s = tl.program_id(0) * _SEQUENCES + tl.arange(0, _SEQUENCES)[:, None]
    j = tl.arange(0, _STREAM_ROWS)[None, :]
    live = j < tl.load(counts + s, s < sequences, 0)
    entry = table + tl.load(indices + s, s < sequences, 0) * _WIDTH
    tl.store(entry + 2 + j, tl.load(drafts + s * width + j, live, 0), live)


def keep_drafts(table: Tensor, indices: Tensor, drafts: Tensor, counts: Tensor) -> None:
    """Writes the first `counts` of each sequence's `drafts` [S, width] to `table`.

    The older drafts after them stay, and fill the rows of a step that was planned for more.
    """
    _keep_drafts[(ceil_div(len(drafts), _SEQUENCES.value),)](table, indices, drafts, counts, *drafts.shape)
