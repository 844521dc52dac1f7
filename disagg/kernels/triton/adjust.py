# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Kernels that apply a row's bias, penalties, bans and mask to its logits, and that keep the penalty counts.

`disagg/kernels/sampling.py` describes the sparse vectors and the counts.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.sampling import CARRY, RUN, Picks
from disagg.kernels.triton.picks import HUGE, LogitRows, integer, load_logits, real, settings_of
from linear_attn.triton.parts import follow, kernel

_RUN, _CARRY = tl.constexpr(RUN), tl.constexpr(CARRY)
PEAKS = tl.constexpr(16)  # a block is divided into this many groups of tokens, which each have a max


class Adjusted(NamedTuple):
    """The logits that tokens are drawn from."""

    changed: Tensor  # int32 [rows]: 1 if the row's logits are in `copies`, and 0 if they are the model's
    copies: Tensor  # fp32 [rows, blocks * columns], padded with -inf
    peaks: Tensor  # fp32 [rows, blocks * PEAKS]: each group's max; written only for a row with a filter


@triton.jit
def load_adjusted(original, copy, changed, token, VOCAB: tl.constexpr):
    """Loads adjusted logits, given one row of the model's logits and the row's parts of an `Adjusted`."""
    if changed != 0:  # noqa: SIM108 (in a kernel, only a statement skips the other branch's load)
        x = tl.load(copy + token)
    else:
        x = load_logits(original, token, token < VOCAB)
    return x


@triton.jit
def _sparse(address, token, live):
    """Loads the tokens' values from a sparse vector."""
    first = tl.load(address.to(tl.pointer_type(tl.int32)) + token // _RUN, live, 0)
    return tl.load(address.to(tl.pointer_type(tl.float32)) + first + token % _RUN, live, 0.0)


@triton.jit
def _counts_at(address, VOCAB: tl.constexpr):
    """Returns pointers to the bytes of a sequence's penalty counts, and to their list of carries."""
    return address.to(tl.pointer_type(tl.uint8)), address.to(tl.pointer_type(tl.int32)) + (VOCAB + 3) // 4


@triton.jit
def _penalized(x, token, own, last, counted, VOCAB: tl.constexpr):
    """Returns the logits `x` after penalties, for the counts and for `counted` tokens that end at `last`."""
    counts, carries = _counts_at(integer(own, "COUNTS"), VOCAB)
    byte = tl.load(counts + token, token < VOCAB, 0).to(tl.int32)
    count = tl.maximum(byte - 1, 0)
    for back in range(counted):
        count += (token == tl.load(last - back)).to(tl.int32)
    repetition, frequency = real(own, "REPETITION"), real(own, "FREQUENCY")
    if frequency != 0:
        for carry in range(tl.load(carries)):
            count += tl.where(token == tl.load(carries + 1 + carry), _CARRY, 0)
    wide = x.to(tl.float64)
    if repetition != 1:
        wide = tl.where(wide > 0, wide / repetition, wide * repetition)
        wide = tl.minimum(tl.maximum(wide, -HUGE), HUGE)
    wide -= tl.where(count > 0, count * frequency + real(own, "PRESENCE"), 0.0)
    return tl.where((byte > 0) | (count > 0), wide.to(tl.float32), x)


@kernel(*Picks._fields, "bits", "bits_stride")
def _adjust(
    logits, settings, residents, positions, given, masks, tokens, counted, bits, changed, copies, peaks,
    bits_stride, stride, VOCAB: tl.constexpr, COLUMNS: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    follow()
    row = tl.program_id(0).to(tl.int64)
    own, live = settings_of(settings, residents, row)
    if ~live | (tl.load(given + row) >= 0):
        return
    bias, mask, penalized = integer(own, "BIAS"), tl.load(masks + row), integer(own, "COUNTS") != 0
    bans = tl.where(tl.load(positions + row) < integer(own, "BAN_UNTIL"), integer(own, "BANS"), 0)
    changes, filtered = (bias != 0) | penalized | (bans != 0) | (mask >= 0), integer(own, "TOP_K") > 0
    tl.store(changed + row, changes.to(tl.int32), tl.program_id(1) == 0)
    if ~(changes | filtered):
        return
    for block in range(tl.program_id(1), BLOCKS, tl.num_programs(1)):
        token = block * COLUMNS + tl.arange(0, COLUMNS)
        x = load_logits(logits + row * stride, token, token < VOCAB)
        if bias != 0:
            x += _sparse(bias, token, token < VOCAB)
        if penalized:
            x = _penalized(x, token, own, tokens + row, tl.load(counted + row), VOCAB)
        if bans != 0:
            x += _sparse(bans, token, token < VOCAB)
        if mask >= 0:
            byte = tl.load(bits + mask.to(tl.int64) * bits_stride + token // 8, token < VOCAB, 0).to(tl.int32)
            x = tl.where((byte >> token % 8 & 1) == 0, -float("inf"), x)
        if changes:
            tl.store(copies + row * (BLOCKS * COLUMNS) + token, x)
        if filtered:
            groups = tl.reshape(x, (PEAKS, COLUMNS // PEAKS))
            tl.store(peaks + (row * BLOCKS + block) * PEAKS + tl.arange(0, PEAKS), tl.max(groups, 1))


def adjust(batch: LogitRows, masks: Tensor) -> Adjusted:
    """Applies the bias, penalties, bans and mask of each row that draws. Only a row that has any is copied.

    `masks` is uint8 [masks, bytes], with a bit for each token that is set if the token may be drawn.
    """
    logits, picks, rows = batch.logits, batch.picks, len(batch.logits)
    adjusted = Adjusted(
        logits.new_empty(rows, dtype=torch.int32),
        logits.new_empty(rows, batch.blocks * batch.columns),
        logits.new_empty(rows, batch.blocks * PEAKS.value),
    )
    _adjust[batch.grid](
        logits, batch.settings, picks.residents, picks.positions, picks.given, picks.masks, picks.tokens,
        picks.counted, masks, *adjusted, masks.stride(0), **batch.sizes, num_warps=8,
    )  # fmt: skip
    return adjusted


@kernel(*Picks._fields, "kept", "rows")
def _count(settings, residents, tokens, counted, kept, rows, VOCAB: tl.constexpr, MAX_CARRIES: tl.constexpr):
    """Counts all of a stream's kept rows in the program of its first row, since two may have one token."""
    follow()
    first = tl.program_id(0)
    own, live = settings_of(settings, residents, first)
    if ~live | (tl.load(counted + first) != 1) | (integer(own, "COUNTS") == 0):
        return
    counts, carries = _counts_at(integer(own, "COUNTS"), VOCAB)
    resident, row, more = tl.load(residents + first), first, live
    while more:
        token = tl.load(tokens + row)
        if (kept is None or tl.load(kept + row) != 0) & (token >= 0) & (token < VOCAB):
            byte, length = tl.maximum(tl.load(counts + token).to(tl.int32), 1) + 1, tl.load(carries)
            tl.debug_barrier()  # every thread loads these values, and one stores them
            tl.store(counts + token, tl.where(byte > 255, byte - _CARRY, byte).to(tl.uint8))
            if (byte > 255) & (length < MAX_CARRIES):
                tl.store(carries + 1 + length, token)
                tl.store(carries, length + 1)
            tl.debug_barrier()
        row += 1
        same = tl.load(residents + row, row < rows, -1) == resident
        more = same & (tl.load(counted + row, same, 0) == row - first + 1)


def count(settings: Tensor, picks: Picks, kept: Tensor | None, vocab_size: int, max_carries: int) -> None:
    """Adds the input token of each kept row of a stream to the penalty counts of its sequence."""
    rows = len(picks.residents)
    _count[(rows,)](
        settings, picks.residents, picks.tokens, picks.counted, kept, rows,
        VOCAB=vocab_size, MAX_CARRIES=max_carries, num_warps=1,
    )  # fmt: skip
