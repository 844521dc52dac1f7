# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Sampling kernels: penalties, token masks, and the draw, which is an argmax after adding Gumbel noise."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from linear_attn.triton.parts import block, ceil_div, follow, kernel

HUGE = 1e30  # logits are clipped to this, so that dividing by the min temperature cannot overflow
_HUGE = tl.constexpr(HUGE)


def clip(logits: Tensor) -> Tensor:
    """Returns a contiguous copy within [-HUGE, HUGE], where a NaN has become -HUGE."""
    return logits.nan_to_num(-HUGE).clamp_(-HUGE, HUGE)


@triton.jit
def load_logits(row, token, live, lowest):
    """Loads logits, clipped to [lowest, HUGE]. A NaN becomes -HUGE, and a lane that is not `live` -inf."""
    x = tl.load(row + token, live)
    return tl.where(live, tl.where(x == x, tl.minimum(tl.maximum(x, lowest), _HUGE), -_HUGE), -float("inf"))


@kernel()
def _draw(
    logits, settings, floors, scores, tokens, lowest, stride, VOCAB: tl.constexpr, COLUMNS: tl.constexpr
):
    """Stores the highest score, and its token, among COLUMNS tokens of one row."""
    follow()
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS
    token = first + tl.arange(0, COLUMNS)
    x = load_logits(logits + row * stride, token, token < VOCAB, lowest)
    if floors is not None:
        x = tl.where(x < tl.load(floors + row), -float("inf"), x)
    inv_temperature = tl.load(settings + 2 * row).to(tl.float32)
    if inv_temperature > 0:
        # The noise uses 1 - u, so a small u wins, and floats are densest there. Computing 1 - u would round a
        # tiny u away, so a series gives its -log(1 - u).
        u = tl.maximum(tl.rand(tl.load(settings + 2 * row + 1).to(tl.int64), token), 2.0**-32)
        x = x * inv_temperature - tl.log(tl.where(u < 2.0**-10, u + u * u / 2, -tl.log(1 - u)))
    score, best = tl.max(x, 0, return_indices=True)
    place = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(scores + place, score)
    tl.store(tokens + place, first + best)


def draw(logits: Tensor, settings: Tensor, floors: Tensor | None, clipped: bool) -> Tensor:
    """Returns a token for each row, as int64 [rows, 1]. Tokens below their row's floor are never drawn.

    If the logits are already `clipped`, -inf rules a token out. Otherwise they are read as `clip` would have
    left them. `settings` is fp64 [rows, 2]: 1 / temperature, or 0 for greedy, and the integer that seeds the
    noise.
    """
    rows, vocab = logits.shape
    columns = min(block(vocab), 2048)
    scores = logits.new_empty(rows, ceil_div(vocab, columns))
    tokens = torch.empty_like(scores, dtype=torch.int64)
    lowest = -math.inf if clipped else -HUGE
    _draw[tuple(scores.shape)](
        logits, settings, floors, scores, tokens, lowest, logits.stride(0), VOCAB=vocab, COLUMNS=columns
    )
    return tokens.gather(1, scores.argmax(1, keepdim=True))


@kernel()
def _penalize(logits, counts, settings, stride, VOCAB: tl.constexpr, COLUMNS: tl.constexpr):
    follow()
    settings += 5 * tl.program_id(0)
    token = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    count = tl.load(counts + tl.load(settings + 1).to(tl.int64) * VOCAB + token, token < VOCAB, 0)
    logits += tl.load(settings).to(tl.int64) * stride + token
    x = tl.load(logits, count > 0, 0.0).to(tl.float64)
    x = tl.where(x > 0, x / tl.load(settings + 2), x * tl.load(settings + 2))
    x = tl.minimum(tl.maximum(x, -_HUGE), _HUGE)
    x -= tl.where(count > 1, (count >> 1) * tl.load(settings + 3) + tl.load(settings + 4), 0.0)
    tl.store(logits, x.to(tl.float32), count > 0)


def penalize(logits: Tensor, counts: Tensor, settings: Tensor) -> None:
    """Applies the repetition, frequency and presence penalties to the logits, in place.

    `settings` is fp64 [n, 5]: a row of `logits`, its row of `counts`, and those three penalties in that
    order.

    An entry of `counts` is 0 for a token that has not occurred. Half of the entry, rounded down, is the
    token's count in the output.
    """
    vocab = logits.shape[1]
    columns = min(block(vocab), 1024)
    _penalize[len(settings), ceil_div(vocab, columns)](
        logits, counts, settings, logits.stride(0), VOCAB=vocab, COLUMNS=columns
    )


@kernel("mask_bytes")
def _mask(logits, rows, masks, mask_bytes, stride, VOCAB: tl.constexpr, COLUMNS: tl.constexpr):
    follow()
    item = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    byte = tl.load(masks + item * mask_bytes + token // 8, token < VOCAB, 255).to(tl.int32)
    tl.store(logits + tl.load(rows + item) * stride + token, -float("inf"), (byte >> token % 8 & 1) == 0)


def apply_masks(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    """Sets a logit to -inf where its token's mask bit is 0. `masks` has one equal part for each of `rows`."""
    vocab = logits.shape[1]
    columns = min(block(vocab), 2048)
    _mask[len(rows), ceil_div(vocab, columns)](
        logits, rows, masks, len(masks) // len(rows), logits.stride(0), VOCAB=vocab, COLUMNS=columns
    )
