# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Kernels that find a row's floor, the lowest logit that top-k, min-p and top-p keep, with no full sort.

A row with a top-k needs only its k highest logits. For any other row, each pass over the logits finds four
bits of the floor's key.

A float's key is an int32 that sorts in the same order as the float. The floor is the highest key at and above
which the tokens have `top_p` of the probability mass. A pass sums the mass above 16 candidate keys (pivots),
block of logits by block and with no atomics, so a row's result depends on no other row. The next pass begins
by choosing among those pivots.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from linear_attn.triton.parts import block, ceil_div, follow, kernel

_BITS = tl.constexpr(4)
_PIVOTS = tl.constexpr(1 << _BITS.value)
_PASSES = tl.constexpr(32 // _BITS.value)


@triton.jit
def _flip(bits):
    """Converts a float's bits to its key, or a key back to the float's bits."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _masses(sums, done, blocks, BLOCKS: tl.constexpr):
    """Returns the mass at or above each pivot of pass `done`, summed over the row's blocks of logits."""
    each = tl.arange(0, BLOCKS)[:, None]
    return tl.sum(
        tl.load(sums + (done * blocks + each) * _PIVOTS + tl.arange(0, _PIVOTS), each < blocks, 0.0), 0
    )


@kernel("done")
def _narrow(
    logits, filters, tops, sums, found, floors, done, stride,
    VOCAB: tl.constexpr, COLUMNS: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """Runs the next pass on one block of one row's logits, or stores the floor once all passes are done.

    `done` counts the finished passes. `found` keeps the leading bits of the floor's key after each of them.
    """
    follow()
    item, blocks = tl.program_id(0), (VOCAB + COLUMNS - 1) // COLUMNS
    filters += 5 * item
    sums += item * _PASSES * blocks * _PIVOTS
    found += item * _PASSES
    row, inv_temperature = tl.load(filters).to(tl.int64), tl.load(filters + 1).to(tl.float32)
    top, key = tl.load(tops + row), tl.full((), -(2**31), tl.int32)
    if done > 0:
        wanted = tl.max(_masses(sums, 0, blocks, BLOCKS)) * tl.load(filters + 3).to(tl.float32)
        masses = _masses(sums, done - 1, blocks, BLOCKS)
        digit = tl.max(tl.where((masses >= wanted) & (masses > 0), tl.arange(0, _PIVOTS), 0))
        key = tl.load(found + done - 1) + (digit << (32 - _BITS * done))
    if done == _PASSES:
        by_min_p = top + tl.log(tl.load(filters + 4).to(tl.float32)) / inv_temperature
        by_top_p = tl.where(tl.load(filters + 3) < 1, _flip(key).to(tl.float32, bitcast=True), -float("inf"))
        tl.store(floors + row, tl.maximum(by_top_p, by_min_p))
        return
    tl.store(found + done, key, tl.program_id(1) == 0)
    token = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    x = tl.load(logits + row * stride + token, token < VOCAB, -float("inf"))
    weight, keys = tl.exp((x - top) * inv_temperature), _flip(x.to(tl.int32, bitcast=True))
    weight = tl.where(weight >= tl.load(filters + 4).to(tl.float32), weight, 0.0)
    pivot = tl.arange(0, _PIVOTS)
    above = keys[None, :] >= (key + (pivot << (32 - _BITS * (done + 1))))[:, None]
    place = sums + (done * blocks + tl.program_id(1)) * _PIVOTS + pivot
    tl.store(place, tl.sum(tl.where(above, weight[None, :], 0.0), 1))


def nucleus_floors(floors: Tensor, logits: Tensor, filters: Tensor) -> None:
    """Writes to `floors` the lowest logit that min-p and top-p keep, for the rows in `filters`.

    Tokens with equal logits are all kept or all dropped. `filters` is fp64 [n, 5]: a row, 1 / temperature, a
    top-k that is not read, top-p and min-p.
    """
    count, vocab = len(filters), logits.shape[1]
    columns = min(block(vocab), 2048)
    blocks, tops = ceil_div(vocab, columns), logits.amax(1)
    sums = logits.new_empty(count, _PASSES.value, blocks, _PIVOTS.value)
    found = logits.new_empty(count, _PASSES.value, dtype=torch.int32)
    for done in range(_PASSES.value + 1):
        _narrow[count, blocks if done < _PASSES.value else 1](
            logits, filters, tops, sums, found, floors, done, logits.stride(0),
            VOCAB=vocab, COLUMNS=columns, BLOCKS=block(blocks, 1), num_warps=8,
        )  # fmt: skip


@triton.jit
def _run_of(values, first, top_k, inv_temperature, min_p, COLUMNS: tl.constexpr):
    """Returns COLUMNS sorted logits from index `first` on, and their unnormalized probabilities.

    The probability is 0 beyond the top-k, and below min-p.
    """
    place = first + tl.arange(0, COLUMNS)
    x = tl.load(values + place, place < top_k, -float("inf"))
    weight = tl.exp((x - tl.load(values)) * inv_temperature)
    return x, tl.where(weight >= min_p, weight, 0.0)


@kernel("stride")
def _cut(values, filters, floors, stride, COLUMNS: tl.constexpr):
    """Stores one row's floor, given its highest logits in descending order.

    It reads only the row's own top-k of `values`, however many the batch's other rows need.
    """
    follow()
    values += tl.program_id(0).to(tl.int64) * stride
    filters += 5 * tl.program_id(0)
    inv_temperature, top_k = tl.load(filters + 1).to(tl.float32), tl.load(filters + 2).to(tl.int32)
    top_p, min_p = tl.load(filters + 3).to(tl.float32), tl.load(filters + 4).to(tl.float32)
    total = 0.0
    for first in range(0, top_k, COLUMNS):
        total += tl.sum(_run_of(values, first, top_k, inv_temperature, min_p, COLUMNS)[1])
    floor, earlier, wanted = tl.load(values), 0.0, tl.where(top_p < 1, top_p * total, float("inf"))
    for first in range(0, top_k, COLUMNS):
        x, weight = _run_of(values, first, top_k, inv_temperature, min_p, COLUMNS)
        likelier = earlier + (tl.cumsum(weight) - weight)
        floor = tl.min(tl.where((weight > 0) & (likelier < wanted), x, floor))
        earlier += tl.sum(weight)
    tl.store(floors + tl.load(filters).to(tl.int64), floor)


def top_k_floors(floors: Tensor, logits: Tensor, filters: Tensor, max_top_k: int) -> None:
    """Writes `floors` as `nucleus_floors` does, for rows with a top-k. Top-p applies within those k tokens.

    torch selects and sorts the highest logits. Only their values are used, which unlike their ids do not
    depend on how torch breaks ties.
    """
    values = logits.index_select(0, filters[:, 0].long()).topk(max_top_k).values
    _cut[(len(filters),)](values, filters, floors, values.stride(0), COLUMNS=min(block(logits.shape[1]), 512))
