# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The inner loop of attention, which folds blocks of cached keys and values into a running softmax.

With a WINDOW, a tile reads nothing before its first row's window. A block of keys that is masked for a row
leaves that row's sums exactly as they were, so the other rows of a tile change none of its bits.

With latents (MLA), ROTARY is positive and a cached entry is DIM values of a latent and ROTARY of a rotary
key. A block of latents is loaded once, and serves as both keys and values.

In sparse attention, TOP is positive and a tile has one token. The keys that it chose count as a sequence of
their own, and a key's index in that sequence is its place. Only the loads need the key's real position.
"""

import triton
import triton.language as tl

from disagg.kernels.triton.fp8 import widen_fp8
from linear_attn.triton.parts import dot

# A row's max score before it has seen a key. With -inf, a first block that is all masked would give NaN.
NO_SCORE = tl.constexpr(-3e38)


@triton.jit
def _cached(place, held, DTYPE: tl.constexpr):
    entries = tl.load(place, held, 0)
    if entries.dtype == tl.uint8:
        entries = widen_fp8(entries).to(DTYPE)
    return entries


@triton.jit
def attend(
    query, rotary_query, top, total, result, own, oldest, first, last,
    cache, pages, table_stride, page_stride, scale,
    DIM: tl.constexpr, ROTARY: tl.constexpr, WINDOW: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr,
    SKIPS_FIRST: tl.constexpr, MASKED: tl.constexpr,
    chosen=None, open_group=0, TOP: tl.constexpr = 0, EVERY: tl.constexpr = 1, newest=None,
):  # fmt: skip
    """Folds the keys from `first` to `last` into a running softmax in base 2, and returns its new state.

    `top` is each row's max score, `total` its sum of weights, and `result` its weighted sum of values. `own`
    is each row's position, for the mask. `oldest` is the first position in any row's window. With TOP, all
    of these positions are places among the `chosen` groups of EVERY tokens and then the `open_group`.
    `newest` is the last position that each row attends to, if that may lie beyond its own.
    """
    d = tl.arange(0, query.shape[1])[None, :]
    for base in range(first, last, KEYS):
        position = base + tl.arange(0, KEYS)
        held = position < last if MASKED else tl.full((KEYS,), 1, tl.int1)
        if MASKED and WINDOW:
            held &= position >= oldest
        if MASKED and SKIPS_FIRST:
            held &= position > 0
        real = position
        if TOP:
            is_chosen = position < TOP * EVERY
            group = tl.load(chosen + position // EVERY, held & is_chosen, 0)
            real = tl.where(is_chosen, group, open_group) * EVERY + position % EVERY
        page = tl.load(pages + real // PAGE * table_stride, held, 0).to(tl.int64)
        entry = cache + (page * page_stride + real % PAGE * (DIM + ROTARY))[:, None]
        keys = _cached(entry + d, held[:, None] & (d < DIM), query.dtype)
        scores = dot(query, tl.trans(keys))
        if ROTARY:
            r = tl.arange(0, rotary_query.shape[1])[None, :]
            rotary_keys = _cached(entry + DIM + r, held[:, None] & (r < ROTARY), query.dtype)
            scores = dot(rotary_query, tl.trans(rotary_keys), scores)
        if MASKED:
            visible = position[None, :] <= (own if newest is None else newest)
            if WINDOW:
                visible &= position[None, :] > own - WINDOW
            if SKIPS_FIRST:
                visible &= position[None, :] > 0
            scores = tl.where(visible, scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1) * scale)
        weights, shrink = tl.exp2(tl.fma(scores, scale, -higher[:, None])), tl.exp2(top - higher)
        values = keys if ROTARY else _cached(entry + d + PAGE * DIM, held[:, None] & (d < DIM), query.dtype)
        result = dot(weights.to(values.dtype), values, result * shrink[:, None])
        top, total = higher, tl.fma(total, shrink, tl.sum(weights, 1))
    return top, total, result
