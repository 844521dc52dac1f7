# mypy: allow-untyped-defs, allow-incomplete-defs
"""Draws a token from each row of logits: the highest, once each has had Gumbel noise added."""

import torch
import triton.language as tl
from torch import Tensor

from linear_attn.triton.parts import block, ceil_div, kernel

__all__ = ["HUGE", "draw"]

HUGE = 1e30  # logits are clipped to this, which the lowest temperature does not overflow
_HUGE = tl.constexpr(HUGE)


@kernel()
def _draw(logits, settings, floors, scores, tokens, stride, VOCAB: tl.constexpr, COLUMNS: tl.constexpr):
    """The best score, and its token, of one block of one row."""
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS
    token = first + tl.arange(0, COLUMNS)
    x = tl.load(logits + row * stride + token, token < VOCAB, -float("inf"))
    x = tl.where(x == x, tl.minimum(x, _HUGE), -_HUGE)
    if floors is not None:
        x = tl.where(x < tl.load(floors + row), -float("inf"), x)
    coldness = tl.load(settings + 2 * row).to(tl.float32)
    if coldness > 0:
        # The winners are those with the smallest u, where floats are densest and 1 - u would round it away.
        u = tl.maximum(tl.rand(tl.load(settings + 2 * row + 1).to(tl.int64), token), 2.0**-32)
        x = x * coldness - tl.log(tl.where(u < 2.0**-10, u + u * u / 2, -tl.log(1 - u)))
    score, best = tl.max(x, 0, return_indices=True)
    place = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(scores + place, score)
    tl.store(tokens + place, first + best)


def draw(logits: Tensor, settings: Tensor, floors: Tensor | None) -> Tensor:
    """int64 [rows, 1]. Logits below their row's floor are out, and a NaN counts as -HUGE.

    `settings` is fp64 [rows, 2]: 1 / temperature, or 0 for greedy, and the integer that seeds the noise.
    """
    rows, vocab = logits.shape
    columns = min(block(vocab), 2048)
    scores = logits.new_empty(rows, ceil_div(vocab, columns))
    tokens = torch.empty_like(scores, dtype=torch.int64)
    _draw[tuple(scores.shape)](
        logits, settings, floors, scores, tokens, logits.stride(0), VOCAB=vocab, COLUMNS=columns
    )
    return tokens.gather(1, scores.argmax(1, keepdim=True))
