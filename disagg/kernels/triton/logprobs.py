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
from disagg.kernels.triton.adjust import Adjusted, load_adjusted
from disagg.kernels.triton.draw import Draws, chosen_token
from disagg.kernels.triton.picks import LogitRows, integer, real, settings_of
from linear_attn.triton.parts import follow, kernel

_LEAST_PEAK = tl.constexpr(-3e38)  # stands for the max of logits that are all -inf, to subtract from them


@triton.jit
def _num_top(settings, residents, given, row):
    """Returns how many top logprobs a row reports, or -1 if it reports no logprob at all."""
    own, live = settings_of(settings, residents, row)
    asked = tl.where(tl.load(given + row) < 0, integer(own, "LOGPROBS"), integer(own, "PROMPT_LOGPROBS"))
    return tl.where(live, asked, -1).to(tl.int32)


@triton.jit
def _processing(own, given, changed, floors, row):
    """Returns how a row's reported logits differ from the model's, which is not at all if they are raw.

    The results say whether they are in the adjusted copy, the floor below which they count as -inf, and the
    factor that applies the temperature.
    """
    processed = (integer(own, "REPORTS_PROCESSED") != 0) & (tl.load(given + row) < 0)
    floor = tl.load(floors + row, processed & (integer(own, "TOP_K") > 0), -float("inf"))
    inv_temperature = real(own, "INV_TEMPERATURE").to(tl.float32)
    scale = tl.where(processed & (inv_temperature > 0), inv_temperature, 1.0)
    return tl.load(changed + row, processed, 0), floor, scale


@triton.jit
def _load_reported(original, copy, is_changed, floor, token, VOCAB: tl.constexpr):
    """Loads the logits that a row reports, before the temperature."""
    x = load_adjusted(original, copy, is_changed, token, VOCAB)
    return tl.where(x < floor, -float("inf"), x)


@kernel(*Picks._fields)
def _survey(
    logits, settings, residents, given, changed, copies, floors, scores, winners, peaks, sums, higher,
    stride, VOCAB: tl.constexpr, COLUMNS: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """Stores three results for each block of a row's logits.

    They are the max logit, the sum of exp((logit - max) * scale), and the number of logits above the chosen
    token's.
    """
    follow()
    row = tl.program_id(0).to(tl.int64)
    if _num_top(settings, residents, given, row) < 0:
        return
    own, _ = settings_of(settings, residents, row)
    original, copy = logits + row * stride, copies + row * (BLOCKS * COLUMNS)
    is_changed, floor, scale = _processing(own, given, changed, floors, row)
    chosen = chosen_token(given, scores, winners, row, BLOCKS)
    chosen_logit = _load_reported(original, copy, is_changed, floor, chosen, VOCAB)
    for block in range(tl.program_id(1), BLOCKS, tl.num_programs(1)):
        token = block * COLUMNS + tl.arange(0, COLUMNS)
        x = _load_reported(original, copy, is_changed, floor, token, VOCAB)
        peak, place = tl.max(x), row * BLOCKS + block
        tl.store(peaks + place, peak)
        tl.store(sums + place, tl.sum(tl.exp((x - tl.maximum(peak, _LEAST_PEAK)) * scale)))
        tl.store(higher + place, tl.sum((x > chosen_logit).to(tl.int32)))


@triton.constexpr_function
def _column(name):
    return Result[name].value


@kernel(*Picks._fields, "results", "results_stride")
def _report(
    logits, settings, residents, given, changed, copies, floors, scores, winners, peaks, sums, higher,
    results, results_stride, stride, VOCAB: tl.constexpr, COLUMNS: tl.constexpr, BLOCKS: tl.constexpr,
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
    own, _ = settings_of(settings, residents, row)
    original, copy = logits + row * stride, copies + row * (BLOCKS * COLUMNS)
    is_changed, floor, scale = _processing(own, given, changed, floors, row)
    each = tl.arange(0, triton.next_power_of_2(BLOCKS))
    place, live = row * BLOCKS + each, each < BLOCKS
    bests = tl.load(peaks + place, live, -float("inf"))
    peak = tl.maximum(tl.max(bests), _LEAST_PEAK)
    total = tl.sum(tl.load(sums + place, live, 0.0) * tl.exp((bests - peak) * scale))
    # The total is at least 1, the peak's own term, unless every token has been removed.
    as_logits, log_total = integer(own, "REPORTS_LOGITS") != 0, tl.log(tl.maximum(total, 1.0))
    peak, log_total = tl.where(as_logits, 0.0, peak), tl.where(as_logits, 0.0, log_total)
    logprob = (_load_reported(original, copy, is_changed, floor, chosen, VOCAB) - peak) * scale - log_total
    tl.store(results + _column("LOGPROB"), logprob.to(tl.int32, bitcast=True))
    tl.store(results + _column("RANK"), 1 + tl.sum(tl.load(higher + place, live, 0)))
    # `bests` holds each block's highest unreported logit, and `taken` the token that was reported last.
    taken, taken_logit = -1, float("inf")
    for number in range(num_top):
        logit, winner = tl.max(bests, 0, return_indices=True)
        token = winner * COLUMNS + tl.arange(0, COLUMNS)
        x = _load_reported(original, copy, is_changed, floor, token, VOCAB)
        last_tied = tl.where(logit == taken_logit, taken, -1)
        taken, taken_logit = tl.min(tl.where((x == logit) & (token > last_tied), token, VOCAB)), logit
        left = (x < logit) | ((x == logit) & (token > taken))
        bests = tl.where(each == winner, tl.max(tl.where(left, x, -float("inf"))), bests)
        logprob = (logit - peak) * scale - log_total
        tl.store(results + _column("TOP") + 2 * number, taken)
        tl.store(results + _column("TOP") + 2 * number + 1, logprob.to(tl.int32, bitcast=True))


def report(batch: LogitRows, adjusted: Adjusted, floors: Tensor, draws: Draws, results: Tensor) -> None:
    """Fills `results`, int32 [rows, columns]. Among the likeliest tokens, a tie goes to the lower id."""
    surveyed = [torch.empty_like(like) for like in (draws.scores, draws.scores, draws.winners)]
    picked = batch.logits, batch.settings, batch.picks.residents, batch.picks.given
    shared = *picked, adjusted.changed, adjusted.copies, floors, *draws, *surveyed
    _survey[batch.grid](*shared, **batch.sizes)
    _report[(len(results),)](*shared, results, results.stride(0), **batch.sizes)
