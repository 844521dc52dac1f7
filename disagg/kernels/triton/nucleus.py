# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Kernels that find a row's floor, the lowest logit that top-k, min-p and top-p keep, with no sort.

The first kernel lists a row's candidates: the logits that reach a cheap lower bound on the floor. They are
few, unless the row has no top-k and a nearly flat distribution. The second kernel searches that list.

A float's key is an int32 that sorts in the same order as the float. A search finds the highest key at and
above which the list has a wanted count or probability mass, two bits in each pass over the list. Masses are
integers, so their sums depend neither on the order of the list nor on how the work was divided.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.sampling import Picks
from disagg.kernels.triton.adjust import PEAKS, Adjusted, load_adjusted
from disagg.kernels.triton.picks import HUGE, LogitRows, integer, real, settings_of
from linear_attn.triton.parts import block, follow, kernel

_FULL_MASS = tl.constexpr(2.0**40)  # the mass of a row's likeliest token


@triton.jit
def _flip(bits):
    """Converts a float's bits to its key, or a key back to the float's bits."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _mass(x, top, inv_temperature):
    """Returns the logits' unnormalized probabilities, as int64, given the row's highest logit."""
    return (tl.exp((x - top) * inv_temperature) * _FULL_MASS).to(tl.int64)


@triton.jit
def _search(values, length, wanted, top, inv_temperature, BITS: tl.constexpr, TILE: tl.constexpr):
    """Returns the highest float at and above which `values` have the `wanted` mass, or -inf if none does.

    If `top` is None, each value has a mass of 1. With BITS below 32, the result is rounded down.
    """
    key = tl.full((), -(2**31), tl.int32)
    for step in range(BITS // 2):
        unit = tl.full((), 1 << 30, tl.int32) >> 2 * step
        first_pivot = key + unit
        second_pivot = first_pivot + unit
        third_pivot = second_pivot + unit
        first = tl.zeros((TILE,), tl.int32 if top is None else tl.int64)
        second, third = first, first
        for start in range(0, length, TILE):
            place = start + tl.arange(0, TILE)
            x = tl.load(values + place, place < length, -float("inf"))
            keys = _flip(tl.where(x == 0, 0.0, x).to(tl.int32, bitcast=True))  # -0.0 ties with 0.0
            mass = (place < length).to(tl.int32) if top is None else _mass(x, top, inv_temperature)
            first += tl.where(keys >= first_pivot, mass, 0)
            second += tl.where(keys >= second_pivot, mass, 0)
            third += tl.where(keys >= third_pivot, mass, 0)
        key = tl.where(tl.sum(first) >= wanted, first_pivot, key)
        key = tl.where(tl.sum(second) >= wanted, second_pivot, key)
        key = tl.where(tl.sum(third) >= wanted, third_pivot, key)
    found = _flip(key).to(tl.float32, bitcast=True)
    return tl.where(found == found, found, -float("inf"))  # the lowest keys are those of NaNs


@triton.jit
def _limits(own, peaks, LENGTH: tl.constexpr, TILE: tl.constexpr):
    """Returns a row's highest logit, its 1 / temperature, and the lowest logit that min-p keeps."""
    top = -HUGE * tl.full((), 2.0, tl.float32)  # finite, even if every token is masked
    for start in tl.static_range(0, LENGTH, TILE):
        place = start + tl.arange(0, TILE)
        top = tl.maximum(top, tl.max(tl.load(peaks + place, place < LENGTH, -float("inf"))))
    inv_temperature = real(own, "INV_TEMPERATURE").to(tl.float32)
    by_min_p = top + tl.log(real(own, "MIN_P").to(tl.float32)) / inv_temperature
    return top, inv_temperature, tl.minimum(by_min_p, top)


@kernel(*Picks._fields)
def _list_candidates(
    logits, settings, residents, given, changed, copies, peaks, candidates, totals,
    stride, VOCAB: tl.constexpr, COLUMNS: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """Appends logits to a row's `candidates`, in any order.

    A row of `totals` has the length of the list and, without a top-k, the mass of all that min-p keeps.
    """
    follow()
    row = tl.program_id(0).to(tl.int64)
    own, live = settings_of(settings, residents, row)
    top_k, top_p = integer(own, "TOP_K"), real(own, "TOP_P")
    if ~live | (tl.load(given + row) >= 0) | (top_k == 0) | ((top_k == VOCAB) & (top_p == 1)):
        return
    peaks += row * (BLOCKS * PEAKS)
    top, inv_temperature, by_min_p = _limits(own, peaks, BLOCKS * PEAKS, COLUMNS)
    if top_k < VOCAB:  # at least k logits reach the k-th highest peak
        bound = _search(peaks, BLOCKS * PEAKS, top_k, None, None, 16, COLUMNS)
    else:  # the logits below this bound together have less than half of the mass that top-p drops
        bound = tl.minimum(top + tl.log(((1 - top_p) / (2 * VOCAB)).to(tl.float32)) / inv_temperature, top)
    bound = tl.maximum(bound, by_min_p)
    original, copy, is_changed = (
        logits + row * stride,
        copies + row * (BLOCKS * COLUMNS),
        tl.load(changed + row),
    )
    for part in range(tl.program_id(1), BLOCKS, tl.num_programs(1)):
        x = load_adjusted(original, copy, is_changed, part * COLUMNS + tl.arange(0, COLUMNS), VOCAB)
        if top_k == VOCAB:
            mass = tl.sum(tl.where(x >= by_min_p, _mass(x, top, inv_temperature), 0))
            tl.atomic_add(totals + 2 * row + 1, mass, sem="relaxed")
        listed = ((x >= bound) & (x > -float("inf"))).to(tl.int32)
        number = tl.sum(listed)
        if number > 0:
            start = tl.atomic_add(totals + 2 * row, number.to(tl.int64), sem="relaxed")
            tl.store(candidates + row * VOCAB + start + (tl.cumsum(listed) - 1), x, listed != 0)


@kernel(*Picks._fields)
def _cut(
    settings, residents, given, peaks, candidates, totals, floors,
    VOCAB: tl.constexpr, BLOCKS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Stores one row's floor."""
    follow()
    row = tl.program_id(0).to(tl.int64)
    own, live = settings_of(settings, residents, row)
    top_k, top_p = integer(own, "TOP_K"), real(own, "TOP_P")
    if ~live | (tl.load(given + row) >= 0) | (top_k == 0):
        return
    top, inv_temperature, floor = _limits(own, peaks + row * (BLOCKS * PEAKS), BLOCKS * PEAKS, TILE)
    candidates += row * VOCAB
    length, total = tl.load(totals + 2 * row).to(tl.int32), tl.load(totals + 2 * row + 1)
    if top_k < VOCAB:
        floor = tl.maximum(floor, _search(candidates, length, top_k, None, None, 32, TILE))
        for start in range(0, length, TILE):
            place = start + tl.arange(0, TILE)
            x = tl.load(candidates + place, place < length, -float("inf"))
            total += tl.sum(tl.where(x >= floor, _mass(x, top, inv_temperature), 0))
    if top_p < 1:
        wanted = tl.maximum((total.to(tl.float64) * top_p).to(tl.int64), 1)
        floor = tl.maximum(floor, _search(candidates, length, wanted, top, inv_temperature, 32, TILE))
    tl.store(floors + row, floor)


def find_floors(batch: LogitRows, adjusted: Adjusted) -> Tensor:
    """Returns the lowest logit that a row may draw, as fp32 [rows], written only for a row with a filter.

    Top-p applies within what top-k and min-p keep. Tokens with equal logits are all kept or all dropped.
    """
    logits, (rows, vocab) = batch.logits, batch.logits.shape
    picked = batch.settings, batch.picks.residents, batch.picks.given
    candidates, floors = logits.new_empty(rows, vocab), logits.new_empty(rows)
    totals = logits.new_zeros(rows, 2, dtype=torch.int64)
    _list_candidates[batch.grid](logits, *picked, *adjusted, candidates, totals, **batch.sizes, num_warps=8)
    _cut[(rows,)](
        *picked, adjusted.peaks, candidates, totals, floors,
        VOCAB=vocab, BLOCKS=batch.blocks, TILE=min(block(vocab), 4096), num_warps=16,
        maxnreg=128,  # all that 16 warps can have; without a limit the assembler spills to save registers
    )  # fmt: skip
    return floors
