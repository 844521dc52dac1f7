# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""RMSNorm over groups of columns, with or without a gate, and the sum of tensor-parallel ranks' parts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from linear_attn.triton.parts import block, ceil_div, follow, kernel, silu

_SUMS_AT_ONCE = 1024


@triton.jit
def _add_up(addends, count, stride, live):
    """Returns the addends' sum, added from the first to the last in fp32 and rounded to their dtype."""
    total = tl.zeros(addends.shape, tl.float32)
    for number in range(count):
        total += tl.load(addends + number * stride, live, 0.0).to(tl.float32)
    return total.to(addends.dtype.element_ty)


@kernel("count")
def _sum(addends, out, count, size, COLUMNS: tl.constexpr):
    follow()
    place = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    tl.store(
        out + place, _add_up(addends + place, count, tl.cast(size, tl.int64), place < size), place < size
    )


def ordered_sum(addends: Tensor) -> Tensor:
    """Returns the sum of contiguous addends [count, ...], with the bits that `normalize` would add."""
    if len(addends) == 1:
        return addends[0]
    out = addends.new_empty(addends.shape[1:])
    _sum[(ceil_div(out.numel(), _SUMS_AT_ONCE),)](
        addends, out, len(addends), out.numel(), COLUMNS=_SUMS_AT_ONCE
    )
    return out


# One compiled kernel serves every count of addends, so the count cannot change how the squares are summed.
@kernel("rows", "count")
def _normalize(
    x, addends, part, gate, weight, scalar, out, rows, count, eps, x_stride, gate_stride,
    WIDTH: tl.constexpr, GROUP: tl.constexpr, GATE_FIRST: tl.constexpr, SIGMOID: tl.constexpr,
    ADD: tl.constexpr, ITEMS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Writes the RMSNorm of ITEMS items to `out`, or ADDs it. An item is one group of columns of one row."""
    follow()
    item, within = tl.program_id(0) * ITEMS + tl.arange(0, ITEMS)[:, None], tl.arange(0, COLUMNS)[None, :]
    row, column = (item // (WIDTH // GROUP)).to(tl.int64), item % (WIDTH // GROUP) * GROUP + within
    live = (row < rows) & (within < GROUP)
    y = tl.load(x + row * x_stride + column, live, 0.0).to(tl.float32)
    if addends is not None:
        y += _add_up(addends + row * WIDTH + column, count, rows.to(tl.int64) * WIDTH, live).to(tl.float32)
        tl.store(x + row * x_stride + column, y, live)
        tl.debug_barrier()  # `part` may be the only addend, so all loads must end before it is zeroed
        tl.store(part + row * WIDTH + column, 0.0, live)
    factor = tl.load(weight + column, live, 0.0)
    if gate is not None:
        opening = tl.load(gate + row * gate_stride + column, live, 0.0).to(tl.float32)
        opening = tl.sigmoid(opening) if SIGMOID else silu(opening)
        if GATE_FIRST:
            y *= opening
        else:
            factor *= opening
    y = y * tl.rsqrt(tl.sum(y * y, 1)[:, None] / GROUP + eps) * factor
    if ADD:
        y += tl.load(out + row * WIDTH + column, live, 0.0)
    if scalar is not None:
        y *= tl.load(scalar)
    tl.store(out + row * WIDTH + column, y, live)


def normalize(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor,
    group: int,
    eps: float,
    gate_first: bool,
    dtype: torch.dtype,
    addends: Tensor | None = None,
    part: Tensor | None = None,
    *,
    add_to: Tensor | None = None,
    scalar: Tensor | None = None,
    sigmoid: bool = False,
) -> Tensor:
    """Returns the RMSNorm of each `group` columns of x, times the SiLU or the `sigmoid` of any gate.

    With `addends`, which must be contiguous, it first adds their sum to x in place, and zeroes `part`.
    With `add_to`, which must be contiguous too, it adds the norm to that tensor in place, and returns it.
    `scalar` [1] multiplies the result.
    """
    (rows, width), columns = x.shape, block(group)
    out = x.new_empty(rows, width, dtype=dtype) if add_to is None else add_to
    items = max(1, 1024 // columns)
    _normalize[(ceil_div(rows * (width // group), items),)](
        x, addends, part, gate, weight, scalar, out, rows, 0 if addends is None else len(addends), eps,
        x.stride(0), 0 if gate is None else gate.stride(0),
        WIDTH=width, GROUP=group, GATE_FIRST=gate_first, SIGMOID=sigmoid, ADD=add_to is not None,
        ITEMS=items, COLUMNS=columns, num_warps=min(max(columns // 512, 4), 16),
    )  # fmt: skip
    return out
