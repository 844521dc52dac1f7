# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""`JointNormKernels` in Triton. Each program has one row, so no other row can change its bits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from linear_attn.triton.parts import block, ceil_div, follow, kernel

_SCALED_AT_ONCE = 1024


@triton.jit
def _mean_square(x, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    column = tl.arange(0, COLUMNS)
    y = tl.load(x + column, column < WIDTH, 0.0).to(tl.float32)
    return tl.sum(y * y) / WIDTH


@kernel()
def _joint_squares(
    qkv, out, stride,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, Q_COLUMNS: tl.constexpr, K_COLUMNS: tl.constexpr,
):  # fmt: skip
    follow()
    row = tl.program_id(0).to(tl.int64)
    tl.store(out + 2 * row, _mean_square(qkv + row * stride, QUERIES, Q_COLUMNS))
    tl.store(out + 2 * row + 1, _mean_square(qkv + row * stride + QUERIES, KEYS, K_COLUMNS))


@kernel("rows")
def _joint_norm(
    qkv, squares, weight, rows, stride, eps,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, RANKS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    follow()
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    live, total = column < QUERIES + KEYS, tl.zeros((COLUMNS,), tl.float32)
    for rank in tl.static_range(RANKS):
        own = squares + 2 * (rank * rows + row)
        total += tl.where(column < QUERIES, tl.load(own), tl.load(own + 1))
    y = tl.load(qkv + row * stride + column, live).to(tl.float32)
    y = y * tl.rsqrt(total / RANKS + eps) * tl.load(weight + column, live)
    tl.store(qkv + row * stride + column, y, live)


class TritonJointNorm:
    def mean_squares(self, qkv: Tensor, widths: tuple[int, int]) -> Tensor:
        (queries, keys), out = widths, qkv.new_empty(len(qkv), 2, dtype=torch.float32)
        _joint_squares[(len(qkv),)](
            qkv, out, qkv.stride(0),
            QUERIES=queries, KEYS=keys, Q_COLUMNS=block(queries), K_COLUMNS=block(keys),
            num_warps=min(max(block(queries) // 512, 4), 16),
        )  # fmt: skip
        return out

    def normalize(
        self, qkv: Tensor, widths: tuple[int, int], squares: Tensor, weight: Tensor, eps: float
    ) -> None:
        _joint_norm[len(qkv), ceil_div(sum(widths), _SCALED_AT_ONCE)](
            qkv, squares, weight, len(qkv), qkv.stride(0), eps,
            QUERIES=widths[0], KEYS=widths[1], RANKS=len(squares), COLUMNS=_SCALED_AT_ONCE,
        )  # fmt: skip
