# mypy: allow-untyped-defs, allow-incomplete-defs
"""RMSNorm over groups of columns, with or without a gate."""

import torch
import triton.language as tl
from torch import Tensor

from linear_attn.triton.parts import block, ceil_div, follow, kernel, silu


@kernel("rows")
def _normalize(
    x, part, gate, weight, out, rows, eps, x_stride, gate_stride,
    WIDTH: tl.constexpr, GROUP: tl.constexpr, GATE_FIRST: tl.constexpr,
    ITEMS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """An item is one group of one row."""
    follow()
    item, within = tl.program_id(0) * ITEMS + tl.arange(0, ITEMS)[:, None], tl.arange(0, COLUMNS)[None, :]
    row, column = (item // (WIDTH // GROUP)).to(tl.int64), item % (WIDTH // GROUP) * GROUP + within
    live = (row < rows) & (within < GROUP)
    y = tl.load(x + row * x_stride + column, live, 0.0).to(tl.float32)
    if part is not None:
        y += tl.load(part + row * WIDTH + column, live, 0.0).to(tl.float32)
        tl.store(x + row * x_stride + column, y, live)
        tl.debug_barrier()
        tl.store(part + row * WIDTH + column, 0.0, live)
    factor = tl.load(weight + column, live, 0.0)
    if gate is not None:
        opening = silu(tl.load(gate + row * gate_stride + column, live, 0.0).to(tl.float32))
        if GATE_FIRST:
            y *= opening
        else:
            factor *= opening
    tl.store(out + row * WIDTH + column, y * tl.rsqrt(tl.sum(y * y, 1)[:, None] / GROUP + eps) * factor, live)


def normalize(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor,
    group: int,
    eps: float,
    gate_first: bool,
    dtype: torch.dtype,
    part: Tensor | None = None,
) -> Tensor:
    """A contiguous `part` is first added to x, and left as zeros."""
    (rows, width), columns = x.shape, block(group)
    out, items = x.new_empty(rows, width, dtype=dtype), max(1, 1024 // columns)
    _normalize[(ceil_div(rows * (width // group), items),)](
        x, part, gate, weight, out, rows, eps, x.stride(0), 0 if gate is None else gate.stride(0),
        WIDTH=width, GROUP=group, GATE_FIRST=gate_first, ITEMS=items, COLUMNS=columns,
        num_warps=min(max(columns // 512, 4), 16),
    )  # fmt: skip
    return out
