# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Kernels that write each row's results: its token and, if asked, a logprob, a rank and the likeliest tokens.

The vocabulary's size alone fixes the order of every sum, so a row's results depend on no other row. torch's
`log_softmax` chooses its order by the tensor's shape, and `topk` breaks ties as its algorithm happens to.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.sampling import Picks, Result
from disagg.kernels.triton.draw import Draws, chosen_token
from disagg.kernels.triton.picks import LogitRows, integer, load_logits, settings_of
from linear_attn.triton.parts import follow, kernel


@triton.jit
def _num_top(settings, residents, given, row):
    """Returns how many top logprobs a row reports, or -1 if it reports no logprob at all."""
    own, live = settings_of(settings, residents, row)
    asked = tl.where(tl.load(given + row) < 0, integer(own, "LOGPROBS"), integer(own, "PROMPT_LOGPROBS"))
    return tl.where(live, asked, -1).to(tl.int32)


@kernel(*Picks._fields)
def _survey(
    logits, settings, residents, given, scores, winners, peaks, sums, higher,
    stride, VOCAB: tl.constexpr, COLUMNS: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """Stores three results for each block of a row's logits.

    They are the max logit, the sum of exp(logit - max), and the number of logits above the chosen token's.
    """
    follow()
    row = tl.program_id(0).to(tl.int64)
    if _num_top(settings, residents, given, row) < 0:
        return
    logits += row * stride
    chosen_logit = load_logits(logits, chosen_token(given, scores, winners, row, BLOCKS), True)
    for block in range(tl.program_id(1), BLOCKS, tl.num_programs(1)):
        token = block * COLUMNS + tl.arange(0, COLUMNS)
        x = load_logits(logits, token, token < VOCAB)
        peak, place = tl.max(x), row * BLOCKS + block
        tl.store(peaks + place, peak)
        tl.store(sums + place, tl.sum(tl.exp(x - peak)))
        tl.store(higher + place, tl.sum((x > chosen_logit).to(tl.int32)))


@triton.constexpr_function
def _column(name):
    return Result[name].value


@kernel(*Picks._fields, "results", "results_stride")
def _report(
    logits, settings, residents, given, scores, winners, peaks, sums, higher, results, results_stride,
    stride, VOCAB: tl.constexpr, COLUMNS: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """Stores one row's results, from those of `_draw` and `_survey`.

    For each of the likeliest tokens, it reads again only the block of logits that holds the token.
    """
    follow()
    row = tl.program_id(0).to(tl.int64)
    results += row * results_stride
    chosen, num_top = tl.zeros((), tl.int32), _num_top(settings, residents, given, row)
    if tl.load(residents + row) >= 0:
        chosen = chosen_token(given, scores, winners, row, BLOCKS)
    tl.store(results + _column("TOKEN"), chosen)
    tl.store(results + _column("NUM_TOP"), num_top)
    if num_top < 0:
        return
    logits += row * stride
    each = tl.arange(0, triton.next_power_of_2(BLOCKS))
    place, live = row * BLOCKS + each, each < BLOCKS
    bests = tl.load(peaks + place, live, -float("inf"))
    peak = tl.max(bests)
    log_total = tl.log(tl.sum(tl.load(sums + place, live, 0.0) * tl.exp(bests - peak)))
    logprob = load_logits(logits, chosen, True) - peak - log_total
    tl.store(results + _column("LOGPROB"), logprob.to(tl.int32, bitcast=True))
    tl.store(results + _column("RANK"), 1 + tl.sum(tl.load(higher + place, live, 0)))
    # `bests` holds each block's highest unreported logit, and `taken` the token that was reported last.
    taken, taken_logit = -1, float("inf")
    for number in range(num_top):
        logit, winner = tl.max(bests, 0, return_indices=True)
        token = winner * COLUMNS + tl.arange(0, COLUMNS)
        x = load_logits(logits, token, token < VOCAB)
        last_tied = tl.where(logit == taken_logit, taken, -1)
        taken, taken_logit = tl.min(tl.where((x == logit) & (token > last_tied), token, VOCAB)), logit
        left = (x < logit) | ((x == logit) & (token > taken))
        bests = tl.where(each == winner, tl.max(tl.where(left, x, -float("inf"))), bests)
        logprob = logit - peak - log_total
        tl.store(results + _column("TOP_TOKENS") + number, taken)
        tl.store(results + _column("TOP_LOGPROBS") + number, logprob.to(tl.int32, bitcast=True))


def report(batch: LogitRows, draws: Draws, results: Tensor) -> None:
    """Fills `results`, int32 [rows, Result.WIDTH]. Among the likeliest tokens, a tie goes to the lower id."""
    surveyed = [torch.empty_like(like) for like in (draws.scores, draws.scores, draws.winners)]
    shared = batch.logits, batch.settings, batch.picks.residents, batch.picks.given, *draws, *surveyed
    _survey[batch.grid](*shared, **batch.sizes)
    _report[(len(results),)](*shared, results, results.stride(0), **batch.sizes)
