# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The causal convolutions in Triton. A program computes a tile of one sequence's rows, for some channels."""

import triton
import triton.language as tl
from torch import Tensor

from linear_attn.triton.checks import check_batch, shaped
from linear_attn.triton.parts import (
    MAX_REGISTERS,
    block,
    ceil_div,
    count_tiles,
    follow,
    kernel,
    locate,
    silu,
    writable,
)


@triton.jit
def _inputs(x, in_gate, row, channel, live, x_stride, in_stride):
    """Loads the convolution's inputs: x, times `in_gate` if there is one."""
    value = tl.load(x + row * x_stride + channel, live, 0.0)
    if in_gate is not None:
        value = value.to(tl.float32) * tl.load(in_gate + row * in_stride + channel, live, 0.0).to(tl.float32)
    return value


@kernel("sequences")
def _convolve(
    x, in_gate, out_gate, taps, bias, state, out, starts, slots, fresh, trial, sequences,
    x_stride, in_stride, out_stride, slot_stride,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    follow()
    sequence, start, first, end = locate(starts, sequences, tl.program_id(0), ROWS)
    if first >= end:
        return
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = channel < CHANNELS
    row = first.to(tl.int64) + tl.arange(0, ROWS)[:, None]
    live = inside & (row < end)
    window = state + tl.load(slots + sequence).to(tl.int64) * slot_stride + channel
    oldest = tl.where(tl.load(fresh + sequence) == 0, start - WIDTH, start)  # rows before `oldest` count as 0

    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for tap in tl.static_range(WIDTH):
        source = row + tap - (WIDTH - 1)
        value = _inputs(x, in_gate, source, channel, live & (source >= start), x_stride, in_stride)
        value = value.to(state.dtype.element_ty)
        if first == start:
            place = window + (source - start + WIDTH - 1) * CHANNELS
            past = tl.load(place, live & (source < start) & (source >= oldest), 0.0)
            value = tl.where(source < start, past, value)
        total = tl.fma(value.to(tl.float32), tl.load(taps + tap * CHANNELS + channel, inside, 0.0), total)
    if bias is not None:
        total += tl.load(bias + channel, inside, 0.0)
    if out_gate is not None:
        total *= tl.load(out_gate + row * out_stride + channel, live, 0.0).to(tl.float32)
    else:
        total = silu(total)
    tl.store(out + row * CHANNELS + channel, total, live)

    # Only a sequence's first tile reads the state's window of past inputs, so only that tile can update the
    # window without a race.
    if first == start:
        entry = tl.arange(0, triton.next_power_of_2(WIDTH))[:, None]
        origin, kept = end.to(tl.int64) - (WIDTH - 1) + entry, inside & (entry < WIDTH - 1)
        new = _inputs(x, in_gate, origin, channel, kept & (origin >= start), x_stride, in_stride)
        place = window + (origin - start + WIDTH - 1) * CHANNELS
        old = tl.load(place, kept & (origin < start) & (origin >= oldest), 0.0)
        kept = writable(kept, trial, sequence)
        tl.debug_barrier()
        tl.store(window + entry * CHANNELS, tl.where(origin < start, old, new.to(old.dtype)), kept)


def causal_conv(
    *, x: Tensor, taps: Tensor, bias: Tensor | None, state: Tensor,
    starts: Tensor, slots: Tensor, fresh: Tensor, longest: int | None = None, trial: Tensor | None = None,
) -> Tensor:  # fmt: skip
    return _launch(x, (None, None), taps, bias, state, (starts, slots, fresh, trial), longest)


def gated_conv(
    *, x: Tensor, in_gate: Tensor, out_gate: Tensor, taps: Tensor, bias: Tensor | None, state: Tensor,
    starts: Tensor, slots: Tensor, fresh: Tensor, longest: int | None = None, trial: Tensor | None = None,
) -> Tensor:  # fmt: skip
    gates = shaped("in_gate", in_gate, *x.shape), shaped("out_gate", out_gate, *x.shape)
    return _launch(x, gates, taps, bias, state, (starts, slots, fresh, trial), longest)


def _launch(
    x: Tensor, gates: tuple[Tensor | None, Tensor | None], taps: Tensor, bias: Tensor | None, state: Tensor,
    batch: tuple[Tensor, Tensor, Tensor, Tensor | None], longest: int | None,
) -> Tensor:  # fmt: skip
    """Checks the arguments, launches the convolution, and returns its output."""
    (width, channels), rows, sequences = taps.shape, x.shape[0], batch[1].shape[0]
    check_batch(state, (width - 1, channels), *batch)
    x, bias = shaped("x", x, rows, channels), None if bias is None else shaped("bias", bias, channels)
    out = x.new_empty(rows, channels)
    tile_rows, columns = (1, 256) if longest == 1 else (block(width, 32), 128)
    _convolve[count_tiles(rows, sequences, tile_rows), ceil_div(channels, columns)](
        x, *gates, taps.contiguous(), bias, state, out, *batch, sequences,
        x.stride(0), *(0 if gate is None else gate.stride(0) for gate in gates), state.stride(0),
        CHANNELS=channels, WIDTH=width, ROWS=tile_rows, COLUMNS=columns,
        maxnreg=None if gates[0] is None else MAX_REGISTERS,
    )  # fmt: skip
    return out
