# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Prompt lookup on the device: finds each sequence's last tokens earlier in it, and returns what followed.

`history` [pages, page size] holds tokens as a layer's cache holds keys, so it is read through the page table.
A sequence's text is its `length` cached tokens and then its last draw, which no page holds yet.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.interface import Batch
from disagg.protocol.speculation import MAX_DRAFTS
from linear_attn.triton.parts import MAX_REGISTERS, block, ceil_div, follow, kernel

_LANES = tl.constexpr(1024)
_DRAFTS = tl.constexpr(block(MAX_DRAFTS))
_MAX_SPLITS = tl.constexpr(32)  # the max programs that search one text


@kernel("table", "rows", "sequence_stride")
def _store_tokens(history, table, tokens, positions, sequences, rows, sequence_stride, PAGE: tl.constexpr):
    follow()
    row = tl.program_id(0) * _LANES + tl.arange(0, _LANES)
    position = tl.load(positions + row, row < rows, -1)
    live = position >= 0
    page = tl.load(table + tl.load(sequences + row, live, 0) * sequence_stride + position // PAGE, live, 0)
    tl.store(history + page.to(tl.int64) * PAGE + position % PAGE, tl.load(tokens + row, live, 0), live)


def store_tokens(history: Tensor, batch: Batch) -> None:
    """Writes each row's token to its place in `history`."""
    rows, table = len(batch.tokens), batch.page_table
    _store_tokens[(ceil_div(rows, _LANES.value),)](
        history, table, batch.tokens, batch.positions, batch.sequences, rows, table.stride(0),
        PAGE=history.shape[1],
    )  # fmt: skip


@triton.jit
def _text(history, table, length, last, position, live, PAGE: tl.constexpr):
    """Returns a text's tokens at these positions, or -1 where a position is negative or not `live`."""
    cached = live & (position >= 0) & (position < length)
    page = tl.load(table + position // PAGE, cached, 0).to(tl.int64)
    token = tl.load(history + page * PAGE + position % PAGE, cached, -1)
    return tl.where(live & (position == length), last, token)


@kernel("table", "sequence_stride", "longest")
def _search(history, table, lengths, lasts, asked, bests, sequence_stride, longest, PAGE: tl.constexpr):
    """Stores the best match among one program's share of a text, as its length << 32 | its end.

    A match is a run of tokens before `end` that equals the text's last tokens. It counts up to `longest`.
    """
    follow()
    sequence, split = tl.program_id(0), tl.program_id(1)
    if tl.load(asked + sequence) == 0:
        return
    table += sequence * sequence_stride
    length, last = tl.load(lengths + sequence), tl.load(lasts + sequence)
    best = tl.zeros((_LANES,), tl.int64)
    for first in range(split * _LANES, length, tl.num_programs(1) * _LANES):
        end = first + 1 + tl.arange(0, _LANES)
        matched = (_text(history, table, length, last, end - 1, end <= length, PAGE) == last).to(tl.int32)
        back = 1
        while (back < longest) & (tl.max(matched) == back):
            wanted = _text(history, table, length, last, length - back, True, PAGE)
            earlier = _text(history, table, length, last, end - 1 - back, matched == back, PAGE)
            matched += (earlier == wanted).to(tl.int32)
            back += 1
        best = tl.maximum(best, matched.to(tl.int64) << 32 | end)
    tl.store(bests + sequence * _MAX_SPLITS + split, tl.max(best))


@kernel("table", "sequence_stride", "splits", "shortest")
def _continue(
    history, table, lengths, lasts, asked, bests, drafts, counts, sequence_stride, splits, shortest,
    PAGE: tl.constexpr, CAUTIOUS: tl.constexpr,
):  # fmt: skip
    """Stores the tokens that follow one text's best match, and how many they are."""
    follow()
    sequence, split, j = tl.program_id(0), tl.arange(0, _MAX_SPLITS), tl.arange(0, _DRAFTS)
    table += sequence * sequence_stride
    length, last, count = tl.load(lengths + sequence), tl.load(lasts + sequence), tl.load(asked + sequence)
    best = tl.max(tl.load(bests + sequence * _MAX_SPLITS + split, (split < splits) & (count > 0), 0))
    count, end = tl.where(best >> 32 >= shortest, count, 0), best.to(tl.int32)
    if CAUTIOUS:
        earlier = _text(history, table, length, last, end - 1 - j, j < count, PAGE)
        wanted = _text(history, table, length, last, length - j, j < count, PAGE)
        count = tl.min(tl.where(earlier == wanted, count, j))
    # A match near the end means that the text is looping, so the drafts repeat the loop.
    following = _text(history, table, length, last, end + j % (length + 1 - end), j < count, PAGE)
    tl.store(drafts + sequence * _DRAFTS + j, following)
    tl.store(counts + sequence, count)


def look_up(
    history: Tensor, table: Tensor, lengths: Tensor, lasts: Tensor, asked: Tensor,
    *, lookup: tuple[int, int], cautious: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Returns counts [S] and drafts [S, width]: up to `asked` tokens after each text's best match.

    The best is the latest of the longest matches, whose min and max lengths are `lookup`. If `cautious`,
    there are no more drafts than matched tokens. A sequence that is asked for none is not searched.
    """
    sequences, page = len(asked), history.shape[1]
    splits = min(_MAX_SPLITS.value, ceil_div(table.shape[1] * page, _LANES.value))
    bests = asked.new_empty(sequences, _MAX_SPLITS.value, dtype=torch.int64)
    drafts, counts = asked.new_empty(sequences, _DRAFTS.value), asked.new_empty(sequences)
    texts = history, table, lengths, lasts, asked, bests
    _search[sequences, splits](*texts, table.stride(0), lookup[1], PAGE=page, maxnreg=MAX_REGISTERS)
    _continue[(sequences,)](
        *texts, drafts, counts, table.stride(0), splits, lookup[0], PAGE=page, CAUTIOUS=cautious
    )
    return counts, drafts
