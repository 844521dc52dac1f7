# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Kernels for a mixture of experts: choosing the experts, and adding their results to the residual stream."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.interface import ELSEWHERE, RoutingSpec
from linear_attn.triton.parts import block, ceil_div, follow, kernel

_OUT = tl.constexpr(float("-inf"))
_ELSEWHERE = tl.constexpr(ELSEWHERE)


@triton.jit
def _best_groups(biased, expert, SIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr):
    """Returns `biased`, with -inf for the experts outside the TOP_GROUPS best groups."""
    group, worth = expert // SIZE, tl.full(biased.shape, _OUT, tl.float32)
    for each in range(GROUPS):
        members = tl.where(group == each, biased, _OUT)
        others = tl.where(expert == tl.argmax(members, 1)[:, None], _OUT, members)
        worth = tl.where(group == each, (tl.max(members, 1) + tl.max(others, 1))[:, None], worth)
    for _ in range(TOP_GROUPS):
        worth = tl.where(group == tl.argmax(worth, 1)[:, None] // SIZE, _OUT, worth)
    return tl.where(worth == _OUT, biased, _OUT)


@kernel("rows")
def _route(
    logits, bias, expert_scales, ids, weights, rows, scale,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SCORE: tl.constexpr, NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    FIRST_HELD: tl.constexpr, HELD: tl.constexpr,
):  # fmt: skip
    follow()
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    expert, choice = tl.arange(0, COLUMNS)[None, :], tl.arange(0, triton.next_power_of_2(TOP_K))[None, :]
    x = tl.load(logits + row * EXPERTS + expert, (row < rows) & (expert < EXPERTS), 0.0)
    if SCORE == "softmax":
        x = tl.where(expert < EXPERTS, x, _OUT)
        scores = tl.exp(x - tl.max(x, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    else:
        scores = tl.sigmoid(x)
    # A padding row's scores may be NaN, and its expert ids are used too, so they must be valid.
    biased = tl.where(scores >= 0, scores, 0.0)
    if bias is not None:
        biased += tl.load(bias + expert, expert < EXPERTS, 0.0)
    biased = tl.where(expert < EXPERTS, biased, _OUT)
    if TOP_GROUPS < GROUPS:
        biased = _best_groups(biased, expert, EXPERTS // GROUPS, GROUPS, TOP_GROUPS)

    chosen = tl.full((ROWS, choice.shape[1]), 0, tl.int32)
    shares = tl.full((ROWS, choice.shape[1]), 0, tl.float32)
    for turn in range(TOP_K):
        best = tl.argmax(biased, 1)[:, None]
        chosen = tl.where(choice == turn, best, chosen)
        shares = tl.where(choice == turn, tl.sum(tl.where(expert == best, scores, 0.0), 1)[:, None], shares)
        biased = tl.where(expert == best, _OUT, biased)
    if NORMALIZE:
        shares /= tl.sum(shares, 1)[:, None] + 1e-20
    if expert_scales is not None:
        shares *= tl.load(expert_scales + chosen)
    if HELD < EXPERTS:
        here = (chosen >= FIRST_HELD) & (chosen < FIRST_HELD + HELD)
        chosen, shares = tl.where(here, chosen - FIRST_HELD, _ELSEWHERE), tl.where(here, shares, 0.0)
    tl.store(ids + row * TOP_K + choice, chosen, (row < rows) & (choice < TOP_K))
    tl.store(weights + row * TOP_K + choice, shares * scale, (row < rows) & (choice < TOP_K))


def route(logits: Tensor, spec: RoutingSpec) -> tuple[Tensor, Tensor]:
    rows, experts = logits.shape
    ids, weights = logits.new_empty(rows, spec.top_k, dtype=torch.int32), logits.new_empty(rows, spec.top_k)
    tile, held = max(1, 256 // block(experts)), spec.held or range(experts)
    _route[(ceil_div(rows, tile),)](
        logits, spec.bias, spec.expert_scales, ids, weights, rows, float(spec.scale),
        EXPERTS=experts, TOP_K=spec.top_k, SCORE=spec.score, NORMALIZE=spec.normalize,
        GROUPS=spec.groups, TOP_GROUPS=spec.top_groups, ROWS=tile, COLUMNS=block(experts),
        FIRST_HELD=held.start, HELD=len(held), num_warps=1,
    )  # fmt: skip
    return ids, weights


@kernel("rows")
def _add_weighted(
    residual, x, weights, rows, scale, x_stride, weight_stride,
    WIDTH: tl.constexpr, TERMS: tl.constexpr, SIGMOID: tl.constexpr, ITEMS: tl.constexpr,
):  # fmt: skip
    follow()
    item = tl.program_id(0).to(tl.int64) * ITEMS + tl.arange(0, ITEMS)
    row, total = item // WIDTH, tl.full((ITEMS,), 0, tl.float32)
    for term in tl.static_range(TERMS):
        y = tl.load(x + (row * TERMS + term) * x_stride + item % WIDTH, row < rows).to(tl.float32)
        weight = tl.load(weights + row * weight_stride + term, row < rows)
        if not SIGMOID:
            y = tl.where(weight == 0, 0.0, y)  # the row of another rank's expert was never written
        total = tl.fma(y, tl.sigmoid(weight) if SIGMOID else weight, total)
    before = tl.load(residual + item, row < rows).to(tl.float32)
    tl.store(residual + item, tl.fma(total, scale, before), row < rows)


def add_weighted(
    residual: Tensor, x: Tensor, weights: Tensor, scale: float, *, sigmoid: bool = False
) -> None:
    """Adds to each row of `residual` scale times the weighted sum of its k rows of x.

    x is [rows * k, width] and `weights` is [rows, k]. With `sigmoid`, the weights first pass through a
    sigmoid.
    """
    rows, width = residual.shape
    _add_weighted[(ceil_div(rows * width, 1024),)](
        residual, x, weights, rows, float(scale), x.stride(0), weights.stride(0),
        WIDTH=width, TERMS=x.shape[0] // rows, SIGMOID=sigmoid, ITEMS=1024,
    )  # fmt: skip
