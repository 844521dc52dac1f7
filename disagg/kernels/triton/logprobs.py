# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Each row's logprob and rank of one token, and its likeliest tokens, in one pass over the logits.

The vocabulary's size alone fixes the order of every sum, so a row's results depend on no other row. torch's
`log_softmax` chooses its order by the tensor's shape, and `topk` breaks ties as its algorithm happens to. A
block here is COLUMNS consecutive logits of one row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.triton.draw import HUGE, load_logits
from linear_attn.triton.parts import block, ceil_div, follow, kernel

_HUGE = tl.constexpr(HUGE)


@triton.jit
def _logit(row, token):
    """Returns the logit of one token, clipped as `load_logits` clips it."""
    return load_logits(row, token, True, -_HUGE)


@kernel()
def _survey(logits, tokens, peaks, sums, higher, stride, VOCAB: tl.constexpr, COLUMNS: tl.constexpr):
    """Stores three results for one block of one row's logits.

    They are the max logit, the sum of exp(logit - max), and the number of logits above the chosen token's.
    """
    follow()
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    logits += row * stride
    x = load_logits(logits, token, token < VOCAB, -_HUGE)
    peak, place = tl.max(x), row * tl.num_programs(1) + tl.program_id(1)
    tl.store(peaks + place, peak)
    tl.store(sums + place, tl.sum(tl.exp(x - peak)))
    tl.store(higher + place, tl.sum((x > _logit(logits, tl.load(tokens + row))).to(tl.int32)))


@kernel("top")
def _report(
    logits, tokens, peaks, sums, higher, ids, scores, top, stride,
    VOCAB: tl.constexpr, COLUMNS: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """Joins `_survey`'s results into one row's logprobs, rank and `top` likeliest tokens.

    For each of those tokens, it reads again only the block of logits that holds the token.
    """
    follow()
    row, blocks, each = tl.program_id(0).to(tl.int64), (VOCAB + COLUMNS - 1) // COLUMNS, tl.arange(0, BLOCKS)
    logits += row * stride
    ids += row * (top + 2)
    scores += row * (top + 1)
    place, live = row * blocks + each, each < blocks
    bests = tl.load(peaks + place, live, -float("inf"))
    peak, chosen = tl.max(bests), tl.load(tokens + row)
    log_total = tl.log(tl.sum(tl.load(sums + place, live, 0.0) * tl.exp(bests - peak)))
    tl.store(ids, chosen)
    tl.store(scores, _logit(logits, chosen) - peak - log_total)
    tl.store(ids + top + 1, 1 + tl.sum(tl.load(higher + place, live, 0)))
    # `bests` holds each block's highest unreported logit, and `taken` the token that was reported last.
    taken, taken_logit = -1, float("inf")
    for number in range(1, top + 1):
        logit, winner = tl.max(bests, 0, return_indices=True)
        token = winner * COLUMNS + tl.arange(0, COLUMNS)
        x = load_logits(logits, token, token < VOCAB, -_HUGE)
        last_tied = tl.where(logit == taken_logit, taken, -1)
        taken, taken_logit = tl.min(tl.where((x == logit) & (token > last_tied), token, VOCAB)), logit
        left = (x < logit) | ((x == logit) & (token > taken))
        bests = tl.where(each == winner, tl.max(tl.where(left, x, -float("inf"))), bests)
        tl.store(ids + number, taken)
        tl.store(scores + number, logit - peak - log_total)


def logprobs(logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Returns ids [rows, top + 2] and logprobs [rows, top + 1], for the chosen `tokens` [rows, 1].

    Each row of both starts with the chosen token, followed by the `top` likeliest, where a tie goes to the
    lower id. The last entry of a row of ids is the chosen token's rank.
    """
    rows, vocab = logits.shape
    columns, top = min(block(vocab), 2048), min(top, vocab)
    blocks = ceil_div(vocab, columns)
    peaks, sums = logits.new_empty(rows, blocks), logits.new_empty(rows, blocks)
    higher = torch.empty_like(peaks, dtype=torch.int32)
    ids, scores = higher.new_empty(rows, top + 2), logits.new_empty(rows, top + 1)
    given = logits, tokens, peaks, sums, higher
    _survey[rows, blocks](*given, logits.stride(0), VOCAB=vocab, COLUMNS=columns)
    _report[(rows,)](
        *given, ids, scores, top, logits.stride(0), VOCAB=vocab, COLUMNS=columns, BLOCKS=block(blocks, 1)
    )
    return ids, scores
