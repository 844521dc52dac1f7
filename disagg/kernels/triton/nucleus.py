# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Top-p without a sort: finds the lowest logit that it keeps, four bits in each pass over the logits.

A float's key is an int32 that orders as it does. The floor is the highest key at and above which the tokens
have `top_p` of the mass. A pass sums the mass above 16 pivots, block by block and with no atomics, so a row's
result depends on nothing else. The next pass begins by choosing among those pivots.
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
    """From a float's bits to its key, and back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _masses(sums, done, blocks, BLOCKS: tl.constexpr):
    each = tl.arange(0, BLOCKS)[:, None]
    return tl.sum(
        tl.load(sums + (done * blocks + each) * _PIVOTS + tl.arange(0, _PIVOTS), each < blocks, 0.0), 0
    )


@kernel("done")
def _narrow(
    logits, filters, tops, sums, found, floors, done, stride,
    VOCAB: tl.constexpr, COLUMNS: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """One block of one row, after `done` passes. `found` keeps the key's leading bits after each."""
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
    """Set the lowest logit that min-p and top-p keep, for the rows in `filters`. Ties stay in together.

    `filters` is fp64 [n, 5]: a row, 1 / temperature, a top-k that is not read, top-p and min-p.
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
