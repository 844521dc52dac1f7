# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The gated delta rule and Mamba-2, as one recurrence on a head's memory M [key_dim, value_dim]:

    M = decay * M + outer(k_scale * k, u)        output = (q_scale * q) @ M

For the delta rule, the scales normalize q and k, and u is the writing strength times the error: v less what M
predicts for k. For Mamba-2, where `b` is None, k_scale is the time step and u is v.

There are two forms, which round differently. `_step` takes a row at a time, so its bits do not depend on how
a sequence's rows are divided among calls. The chunked form takes 64 rows at a time: `_prepare` does, for all
chunks at once, what does not depend on M, and `_scan` carries M through them in registers. Its bits are the
same for any division at multiples of 64.

The delta rule may have a decay for each channel of the keys, and so for each row of M. `_prepare_channels`
then takes the place of `_prepare`.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from linear_attn import inputs
from linear_attn.triton.checks import check_batch, shaped
from linear_attn.triton.parts import (
    MAX_REGISTERS,
    block,
    ceil_div,
    count_tiles,
    dot,
    follow,
    kernel,
    locate,
    writable,
)

_LEVELS = tl.constexpr(6)
_CHUNK = tl.constexpr(1 << _LEVELS.value)
_L2_EPS = tl.constexpr(inputs.L2_EPS)
# The max number of sequences that `_scan` runs in parallel. A program for each sequence would be wasted on
# the many that decode.
_SCANS_AT_ONCE = 8


@triton.jit
def _time_step(a, dt_bias, low, high):
    x = a.to(tl.float32) + dt_bias
    return tl.minimum(tl.maximum(tl.maximum(x, 0) + tl.log(1 + tl.exp(-tl.abs(x))), low), high)


@triton.jit
def _inverse_norm(x):
    x = x.to(tl.float32)
    return tl.rsqrt(tl.sum(x * x, -1) + _L2_EPS)


@triton.jit
def _recall(place, inside, is_fresh):
    return tl.where(is_fresh == 0, tl.load(place, inside, 0.0), 0.0)


@kernel()
def _step(
    q, k, v, a, b, rate, dt_bias, skip, low, high, state, out, starts, slots, fresh, trial, stepwise,
    q_stride, k_stride, v_stride, a_stride, b_stride, slot_stride,
    HEADS: tl.constexpr, SERVED: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, BY_CHANNEL: tl.constexpr,
):  # fmt: skip
    follow()
    sequence, head = tl.program_id(0), tl.program_id(1)
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    if (tl.load(stepwise + sequence) == 0) | (start == end):
        return
    i, j = tl.arange(0, KEYS), tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    inside = (i < KEY_DIM)[:, None] & (j < VALUE_DIM)[None, :]
    place = state + tl.load(slots + sequence).to(tl.int64) * slot_stride
    place += (head * KEY_DIM + i[:, None]) * VALUE_DIM + j[None, :]
    memory = _recall(place, inside, tl.load(fresh + sequence))
    for row in range(start.to(tl.int64), end.to(tl.int64)):
        query = tl.load(q + row * q_stride + head // SERVED * KEY_DIM + i, i < KEY_DIM, 0.0).to(tl.float32)
        key = tl.load(k + row * k_stride + head // SERVED * KEY_DIM + i, i < KEY_DIM, 0.0).to(tl.float32)
        value = tl.load(v + row * v_stride + head * VALUE_DIM + j, j < VALUE_DIM, 0.0).to(tl.float32)
        if BY_CHANNEL:
            gate = tl.load(a + row * a_stride + head * KEY_DIM + i, i < KEY_DIM, 0.0)
            step = _time_step(gate, tl.load(dt_bias + head * KEY_DIM + i, i < KEY_DIM, 0.0), low, high)
            memory *= tl.exp(tl.load(rate + head) * step)[:, None]
        else:
            step = _time_step(tl.load(a + row * a_stride + head), tl.load(dt_bias + head), low, high)
            memory *= tl.exp(tl.load(rate + head) * step)
        if b is not None:
            query *= _inverse_norm(query) * KEY_DIM**-0.5
            key *= _inverse_norm(key)
            strength = tl.sigmoid(tl.load(b + row * b_stride + head).to(tl.float32))
            update = strength * (value - tl.sum(memory * key[:, None], 0))
        else:
            update = step * value
        memory = tl.fma(key[:, None], update[None, :], memory)
        result = tl.sum(memory * query[:, None], 0)
        if skip is not None:
            result += tl.load(skip + head) * value
        tl.store(out + (row * HEADS + head) * VALUE_DIM + j, result, j < VALUE_DIM)
    tl.store(place, memory, writable(inside, trial, sequence))


@triton.jit
def _invert(lower, PRECISION: tl.constexpr):
    """Returns the inverse of (I + L), where L is the part of `lower` below its diagonal.

    Each level joins pairs of inverted diagonal blocks. A power series would take as many products, but its
    terms grow huge where keys repeat.
    """
    i, j = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i > j) & (i ^ j == 1), -lower, 0.0))
    for level in range(1, _LEVELS):
        corners = tl.where((i > j) & ((i ^ j) >> level == 1), lower, 0.0)
        half = tl.dot(inverse, corners, input_precision=PRECISION)
        inverse -= tl.dot(half, inverse, input_precision=PRECISION)
    return inverse


@kernel("sequences", "rows")
def _prepare(
    q, k, a, b, rate, dt_bias, low, high, scores, solvers, factors, starts, stepwise, sequences, rows,
    q_stride, k_stride, a_stride, b_stride,
    HEADS: tl.constexpr, SERVED: tl.constexpr, KEY_DIM: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Computes the terms of a chunk that do not depend on the state, for `_scan` to read.

    It writes `scores` and `solvers`, [rows, heads, chunk], and `factors`, [heads, 4, rows].
    """
    follow()
    sequence, _, first, end = locate(starts, sequences, tl.program_id(0), _CHUNK)
    if (first >= end) | (tl.load(stepwise + sequence) != 0):
        return
    head, t, i = tl.program_id(1), tl.arange(0, _CHUNK), tl.arange(0, KEYS)[None, :]
    row = first.to(tl.int64) + t
    live = row < end
    column, inside = head // SERVED * KEY_DIM + i, live[:, None] & (i < KEY_DIM)
    key = tl.load(k + row[:, None] * k_stride + column, inside, 0.0)
    query = tl.load(q + row[:, None] * q_stride + column, inside, 0.0).to(key.dtype)
    step = _time_step(tl.load(a + row * a_stride + head, live, 0.0), tl.load(dt_bias + head), low, high)
    log_decay = tl.where(live, tl.load(rate + head) * step, 0.0)
    since_start, whole = tl.cumsum(log_decay, 0), tl.sum(log_decay)
    # The decay from token j (column) to token i (row).
    causal = t[:, None] >= t[None, :]
    between = tl.exp(tl.where(causal, since_start[:, None] - since_start[None, :], -float("inf")))
    square = (row[:, None] * HEADS + head) * _CHUNK + t[None, :]

    if b is not None:
        q_scale, k_scale = _inverse_norm(query) * KEY_DIM**-0.5, _inverse_norm(key)
    else:
        q_scale, k_scale = tl.full((_CHUNK,), 1, tl.float32), step
    between *= k_scale[None, :]
    tl.store(scores + square, dot(query, tl.trans(key)) * between * q_scale[:, None], live[:, None])
    factor = factors + head * 4 * rows + row
    tl.store(factor, q_scale * tl.exp(since_start), live)
    tl.store(factor + rows, k_scale * tl.exp(since_start), live)
    tl.store(factor + 2 * rows, k_scale * tl.exp(whole - since_start), live)
    tl.store(factor + 3 * rows, tl.exp(whole), live)
    if b is not None:
        # Each token writes its error, which depends on all earlier tokens' writes. Together the writes solve
        # a triangular system.
        strength = tl.sigmoid(tl.load(b + row * b_stride + head, live, 0.0).to(tl.float32))
        overlap = dot(key, tl.trans(key)) * between * (strength * k_scale)[:, None]
        inverse = _invert(overlap, "ieee" if key.dtype == tl.float32 else "tf32")
        tl.store(solvers + square, inverse * strength[None, :], live[:, None])


@kernel("sequences", "rows")
def _prepare_channels(
    q, k, a, b, rate, dt_bias, low, high, scores, solvers, factors,
    read_queries, read_keys, written_keys, chunk_decays, starts, stepwise, sequences, rows,
    q_stride, k_stride, a_stride, b_stride,
    HEADS: tl.constexpr, SERVED: tl.constexpr, KEY_DIM: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Does the work of `_prepare` for the delta rule with a decay for each channel, KEYS channels at a time.

    Such decays must multiply queries and keys before their product, and dividing keys by the decay since the
    chunk's start would overflow. So blocks of 1, 2, 4, ... tokens are joined in pairs. The decay from a token
    in the earlier block to one in the later is the decay up to the blocks' border times the decay from there
    on. Only numbers of at most 1 are multiplied, and none is divided or subtracted.

    `factors` gets only the scales of q and k. `read_queries` and `read_keys` get q and k times the decay
    since the chunk's start, and `written_keys` gets k times the decay up to its end: all three are [rows,
    heads, key_dim]. `chunk_decays` [tiles, heads, key_dim] gets the decay over the whole chunk.
    """
    follow()
    tile, head, t = tl.program_id(0), tl.program_id(1), tl.arange(0, _CHUNK)
    sequence, _, first, end = locate(starts, sequences, tile, _CHUNK)
    if (first >= end) | (tl.load(stepwise + sequence) != 0):
        return
    row, i, j = first.to(tl.int64) + t, t[:, None], t[None, :]
    live = row < end
    dtype: tl.constexpr = k.dtype.element_ty
    score, overlap = tl.zeros((_CHUNK, _CHUNK), tl.float32), tl.zeros((_CHUNK, _CHUNK), tl.float32)
    q_squares, k_squares = tl.zeros((_CHUNK,), tl.float32), tl.zeros((_CHUNK,), tl.float32)
    for base in tl.range(0, KEY_DIM, KEYS, num_stages=1):
        channel = base + tl.arange(0, KEYS)[None, :]
        shared, own = head // SERVED * KEY_DIM + channel, head * KEY_DIM + channel
        inside = live[:, None] & (channel < KEY_DIM)
        query = tl.load(q + row[:, None] * q_stride + shared, inside, 0.0).to(tl.float32)
        key = tl.load(k + row[:, None] * k_stride + shared, inside, 0.0).to(tl.float32)
        q_squares += tl.sum(query * query, 1)
        k_squares += tl.sum(key * key, 1)
        score += tl.where(i == j, tl.sum(query * key, 1)[:, None], 0.0)
        gate = tl.load(a + row[:, None] * a_stride + own, inside, 0.0)
        step = _time_step(gate, tl.load(dt_bias + own, channel < KEY_DIM, 0.0), low, high)
        # Each token's decays: over its whole block, since the block's start, and up to the block's end.
        whole = tl.where(inside, tl.exp(tl.load(rate + head) * step), 1.0)
        since, until = whole, tl.full((_CHUNK, KEYS), 1, tl.float32)
        for level in range(_LEVELS):
            across, earlier = (i > j) & ((i ^ j) >> level == 1), tl.trans(key * until)
            score += tl.where(across, dot((query * since).to(dtype), earlier), 0.0)
            overlap += tl.where(across, dot((key * since).to(dtype), earlier), 0.0)
            other = tl.gather(whole, tl.broadcast_to(i ^ (1 << level), (_CHUNK, KEYS)), 0)
            is_later = (i >> level) & 1 == 1
            since *= tl.where(is_later, other, 1.0)
            until *= tl.where(is_later, 1.0, other)
            whole *= other
        place = row[:, None] * HEADS * KEY_DIM + own
        tl.store(read_queries + place, query * since, inside)
        tl.store(read_keys + place, key * since, inside)
        tl.store(written_keys + place, key * until, inside)
        tl.store(chunk_decays + (tile + i) * HEADS * KEY_DIM + own, whole, inside & (i == 0))

    q_scale, k_scale = tl.rsqrt(q_squares + _L2_EPS) * KEY_DIM**-0.5, tl.rsqrt(k_squares + _L2_EPS)
    factor, square = factors + head * 4 * rows + row, (row[:, None] * HEADS + head) * _CHUNK + j
    tl.store(factor, q_scale, live)
    tl.store(factor + rows, k_scale, live)
    tl.store(factor + 2 * rows, k_scale, live)
    tl.store(scores + square, score * k_scale[None, :] * q_scale[:, None], live[:, None])
    strength = tl.sigmoid(tl.load(b + row * b_stride + head, live, 0.0).to(tl.float32))
    overlap *= k_scale[None, :] * (strength * k_scale)[:, None]
    inverse = _invert(overlap, "ieee" if dtype == tl.float32 else "tf32")
    tl.store(solvers + square, inverse * strength[None, :], live[:, None])


@kernel("sequences", "rows")
def _scan(
    q, k, v, skip, scores, solvers, factors, written_keys, chunk_decays,
    state, out, starts, slots, fresh, trial, stepwise,
    sequences, rows, q_stride, k_stride, v_stride, slot_stride,
    HEADS: tl.constexpr, SERVED: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    follow()
    head, t = tl.program_id(1), tl.arange(0, _CHUNK)
    i, j = tl.arange(0, KEYS), tl.program_id(0) * VALUES + tl.arange(0, VALUES)[None, :]
    column, inside = head // SERVED * KEY_DIM + i[None, :], (i < KEY_DIM)[:, None] & (j < VALUE_DIM)
    factors += head * 4 * rows
    for sequence in range(tl.program_id(2), sequences, tl.num_programs(2)):
        start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
        if (end > start) & (tl.load(stepwise + sequence) == 0):
            slot = state + tl.load(slots + sequence).to(tl.int64) * slot_stride
            within = (head * KEY_DIM + i[:, None]) * VALUE_DIM + j
            memory = _recall(slot + within, inside, tl.load(fresh + sequence))
            for first in tl.range(start, end, _CHUNK, num_stages=STAGES):
                row = (first + t).to(tl.int64)[:, None]
                live = row < end
                key = tl.load(k + row * k_stride + column, live & (i < KEY_DIM)[None, :], 0.0)
                query = tl.load(q + row * q_stride + column, live & (i < KEY_DIM)[None, :], 0.0)
                value = tl.load(v + row * v_stride + head * VALUE_DIM + j, live & (j < VALUE_DIM), 0.0)
                square = (row * HEADS + head) * _CHUNK + t[None, :]
                before, update = memory.to(key.dtype), value.to(tl.float32)
                result = dot(query.to(key.dtype), before) * tl.load(factors + row, live, 0.0)
                if skip is not None:
                    result += tl.load(skip + head) * update
                if solvers is not None:
                    error = update - dot(key, before) * tl.load(factors + rows + row, live, 0.0)
                    update = dot(tl.load(solvers + square, live, 0.0), error)
                result = dot(tl.load(scores + square, live, 0.0), update, result)
                tl.store(out + (row * HEADS + head) * VALUE_DIM + j, result, live & (j < VALUE_DIM))
                update *= tl.load(factors + 2 * rows + row, live, 0.0)
                if chunk_decays is not None:
                    key = tl.load(written_keys + row * k_stride + column, live & (i < KEY_DIM)[None, :], 0.0)
                    tile = first // _CHUNK + sequence  # as `locate` numbers them
                    decay = tl.load(chunk_decays + (tile * HEADS + head) * KEY_DIM + i, i < KEY_DIM, 0.0)
                    memory *= decay[:, None]
                else:
                    memory *= tl.load(factors + 3 * rows + first)
                memory = dot(tl.trans(key), update, memory)
            tl.store(slot + within, memory, writable(inside, trial, sequence))


def _recur(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor | None,
    rate: Tensor, dt_bias: Tensor, skip: Tensor | None, limit: tuple[float, float],
    state: Tensor, batch: tuple[Tensor, Tensor, Tensor, Tensor | None], longest: int | None,
    stepwise: Tensor | None, chunked: bool,
) -> Tensor:  # fmt: skip
    """Checks the arguments, launches the step form and if needed the chunked form, and returns the output."""
    (rows, heads, value_dim), (key_heads, key_dim) = v.shape, k.shape[1:]
    if heads % key_heads or state.dtype != torch.float32:
        raise ValueError(f"state must be fp32, and the {key_heads} key heads must divide the {heads} heads")
    check_batch(state, (heads, key_dim, value_dim), *batch, stepwise)
    if stepwise is None:
        stepwise, chunked = (batch[0].diff() == 1).int(), longest != 1
    q, k = shaped("queries", q, rows, key_heads, key_dim), shaped("keys", k, rows, key_heads, key_dim)
    by_channel = b is not None and a.ndim == 3
    decays = (heads, key_dim) if by_channel else (heads,)
    v, a = shaped("values", v, rows, heads, value_dim), shaped("time steps", a, rows, *decays)
    rate, dt_bias = shaped("rate", rate, heads), shaped("dt_bias", dt_bias, *decays).contiguous()
    b = None if b is None else shaped("b", b, rows, heads)
    skip = None if skip is None else shaped("skip", skip, heads)

    out, sequences = v.new_empty(rows, heads, value_dim), batch[1].shape[0]
    q_stride, k_stride, v_stride = q.stride(0), k.stride(0), v.stride(0)
    gate_strides, (low, high) = (a.stride(0), 0 if b is None else b.stride(0)), map(float, limit)
    sizes = {"HEADS": heads, "SERVED": heads // key_heads, "KEY_DIM": key_dim, "KEYS": block(key_dim)}
    values = min(32, block(value_dim))
    _step[sequences, heads, ceil_div(value_dim, values)](
        q, k, v, a, b, rate, dt_bias, skip, low, high, state, out, *batch, stepwise,
        q_stride, k_stride, v_stride, *gate_strides, state.stride(0),
        **sizes, VALUE_DIM=value_dim, VALUES=values, BY_CHANNEL=by_channel,
        maxnreg=MAX_REGISTERS if by_channel else None,
    )  # fmt: skip
    if not chunked:
        return out

    scores = k.new_empty(rows, heads, _CHUNK.value)
    prepared = scores, None if b is None else torch.empty_like(scores), state.new_empty(heads, 4, rows)
    given = q, k, a, b, rate, dt_bias, low, high
    layout = batch[0], stepwise, sequences, rows, q_stride, k_stride, *gate_strides
    tiles, written_keys, chunk_decays = count_tiles(rows, sequences, _CHUNK.value), None, None
    if by_channel:
        q, k, written_keys = (k.new_empty(rows, heads, key_dim) for _ in range(3))
        chunk_decays = state.new_empty(tiles, heads, key_dim)
        _prepare_channels[tiles, heads](
            *given, *prepared, q, k, written_keys, chunk_decays, *layout,
            **sizes | {"KEYS": min(32, block(key_dim))},
        )  # fmt: skip
        q_stride, k_stride, sizes["SERVED"] = q.stride(0), k.stride(0), 1
    else:
        _prepare[tiles, heads](*given, *prepared, *layout, **sizes)
    _scan[ceil_div(value_dim, values), heads, min(sequences, _SCANS_AT_ONCE)](
        q, k, v, skip, *prepared, written_keys, chunk_decays, state, out, *batch, stepwise, sequences, rows,
        q_stride, k_stride, v_stride, state.stride(0),
        **sizes, VALUE_DIM=value_dim, VALUES=values, STAGES=2 if block(key_dim) * k.itemsize <= 256 else 1,
    )  # fmt: skip
    return out


def gated_delta(
    *, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, rate: Tensor, dt_bias: Tensor,
    state: Tensor, starts: Tensor, slots: Tensor, fresh: Tensor, longest: int | None = None,
    trial: Tensor | None = None, stepwise: Tensor | None = None, chunked: bool = True,
) -> Tensor:  # fmt: skip
    batch = starts, slots, fresh, trial
    return _recur(q, k, v, a, b, rate, dt_bias, None, (0, math.inf), state, batch, longest, stepwise, chunked)


def mamba2(
    *, x: Tensor, b: Tensor, c: Tensor, dt: Tensor,
    rate: Tensor, dt_bias: Tensor, skip: Tensor, dt_limit: tuple[float, float],
    state: Tensor, starts: Tensor, slots: Tensor, fresh: Tensor, longest: int | None = None,
    trial: Tensor | None = None, stepwise: Tensor | None = None, chunked: bool = True,
) -> Tensor:  # fmt: skip
    batch = starts, slots, fresh, trial
    return _recur(c, b, x, dt, None, rate, dt_bias, skip, dt_limit, state, batch, longest, stepwise, chunked)
