# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The kernel that draws tokens. A draw is an argmax of the logits after adding Gumbel noise."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.sampling import Picks
from disagg.kernels.triton.adjust import Adjusted, load_adjusted
from disagg.kernels.triton.picks import LogitRows, integer, real, settings_of
from linear_attn.triton.parts import follow, kernel


class Draws(NamedTuple):
    """The winner of each block of logits. Both are [rows, blocks], and written only for a row that draws."""

    scores: Tensor
    winners: Tensor


@triton.jit
def _noise(seed, sample, position, first, COLUMNS: tl.constexpr):
    """Returns Gumbel noise for COLUMNS tokens from `first` on, as a pure function of each token and the rest.

    The seed is Philox's key. The other arguments make its counter, which yields the bits for four tokens.
    """
    group = first // 4 + tl.arange(0, COLUMNS // 4)
    zeros = tl.zeros_like(group)
    a, b, c, d = tl.philox(seed, group, zeros + position, zeros + sample, zeros)
    u = tl.maximum(
        tl.uint_to_uniform_float(tl.interleave(tl.interleave(a, c), tl.interleave(b, d))), 2.0**-32
    )
    # The noise uses 1 - u, so a small u wins, and floats are densest there. Computing 1 - u would round a
    # tiny u away, so a series gives its -log(1 - u).
    return -tl.log(tl.where(u < 2.0**-10, u + u * u / 2, -tl.log(1 - u)))


@kernel(*Picks._fields)
def _draw(
    logits, settings, residents, positions, samples, given, changed, copies, floors, scores, winners,
    stride, VOCAB: tl.constexpr, COLUMNS: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    follow()
    row = tl.program_id(0).to(tl.int64)
    own, live = settings_of(settings, residents, row)
    if ~live | (tl.load(given + row) >= 0):
        return
    original, copy, is_changed = (
        logits + row * stride,
        copies + row * (BLOCKS * COLUMNS),
        tl.load(changed + row),
    )
    floor = tl.load(floors + row, integer(own, "TOP_K") > 0, -float("inf"))
    inv_temperature, seed = real(own, "INV_TEMPERATURE").to(tl.float32), integer(own, "SEED")
    sample, position = tl.load(samples + row), tl.load(positions + row)
    for block in range(tl.program_id(1), BLOCKS, tl.num_programs(1)):
        first = block * COLUMNS
        x = load_adjusted(original, copy, is_changed, first + tl.arange(0, COLUMNS), VOCAB)
        x = tl.where(x < floor, -float("inf"), x)
        if inv_temperature > 0:  # noqa: SIM102 (a kernel's `and` would compute the max for a greedy row too)
            if tl.max(x) > -float("inf"):
                x = x * inv_temperature + _noise(seed, sample, position, first, COLUMNS)
        score, best = tl.max(x, 0, return_indices=True)
        tl.store(scores + row * BLOCKS + block, score)
        tl.store(winners + row * BLOCKS + block, first + best)


def draw(batch: LogitRows, adjusted: Adjusted, floors: Tensor) -> Draws:
    """Draws a token for each row that has none given. A token below its row's floor is never drawn."""
    logits, picks = batch.logits, batch.picks
    scores = logits.new_empty(len(logits), batch.blocks)
    draws = Draws(scores, torch.empty_like(scores, dtype=torch.int32))
    _draw[batch.grid](
        logits, batch.settings, picks.residents, picks.positions, picks.samples, picks.given,
        adjusted.changed, adjusted.copies, floors, *draws, **batch.sizes,
    )  # fmt: skip
    return draws


@triton.jit
def chosen_token(given, scores, winners, row, BLOCKS: tl.constexpr):
    """Returns a row's given token, or else its draw, from the parts of `Draws`. The lower id wins a tie."""
    token = tl.load(given + row)
    if token < 0:
        each = tl.arange(0, triton.next_power_of_2(BLOCKS))
        best = tl.argmax(tl.load(scores + row * BLOCKS + each, each < BLOCKS, -float("inf")), 0)
        token = tl.load(winners + row * BLOCKS + best)
    return token
