# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The kernel that shifts each sequence's rows by one, and carries the last from step to step in its slot."""

import torch
import triton.language as tl
from torch import Tensor

from disagg.kernels.interface import Batch
from linear_attn.triton.parts import block, ceil_div, follow, kernel


@kernel("kept")
def _shift_rows(
    x, out, state, kept, positions, sequences, starts, slots, fresh, x_stride, slot_stride,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Computes some columns of one row. Only the program of a sequence's first row touches its slot."""
    follow()
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside, real = column < WIDTH, tl.load(positions + row) >= 0
    sequence = tl.load(sequences + row, real, 0)
    first = real & (row == tl.load(starts + sequence))
    slot = state + tl.load(slots + sequence).to(tl.int64) * slot_stride + column
    saved = tl.load(slot, inside & first & (tl.load(fresh + sequence) == 0), 0.0)
    before = tl.load(x + (row - 1) * x_stride + column, inside & real & ~first, 0.0).to(saved.dtype)
    tl.store(out + row * WIDTH + column, tl.where(first, saved, before).to(tl.float32), inside)
    last = tl.load(x + (row + tl.load(kept + sequence) - 1) * x_stride + column, inside & first, 0.0)
    tl.debug_barrier()  # every thread has read the slot before any writes it
    tl.store(slot, last.to(saved.dtype), inside & first)


def shift_rows(x: Tensor, kept: Tensor, state: Tensor, batch: Batch) -> Tensor:
    rows, width = x.shape
    out, columns = x.new_empty(rows, width, dtype=torch.float32), min(1024, block(width))
    _shift_rows[rows, ceil_div(width, columns)](
        x, out, state, kept, batch.positions, batch.sequences, batch.starts, batch.slots, batch.fresh,
        x.stride(0), state.stride(0), WIDTH=width, COLUMNS=columns,
    )  # fmt: skip
    return out
