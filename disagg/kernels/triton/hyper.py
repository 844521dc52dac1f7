# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""`HyperKernels` in Triton. A program computes within one row, so no row affects another's bits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.hyper import Injection
from linear_attn.triton.parts import block, ceil_div, follow, kernel, silu

_COLUMNS = 512


@triton.jit
def normalized(x, weight, eps, HIDDEN: tl.constexpr):
    """Returns the RMSNorm of one stream x, whose entries from HIDDEN on are 0."""
    return x * tl.rsqrt(tl.sum(x * x, 0) / HIDDEN + eps) * weight


def whole_stream(hidden: int) -> dict[str, int]:
    """Returns the launch options of a kernel whose programs each hold one stream of one row."""
    return {"HIDDEN": hidden, "COLUMNS": block(hidden), "num_warps": min(max(block(hidden) // 512, 4), 16)}


@kernel()
def _inject_norm(
    streams, output, logits, weight, out, logits_stride, eps,
    COUNT: tl.constexpr, HIDDEN: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    follow()
    row, stream, column = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, COLUMNS)
    inside, place = column < HIDDEN, (row * COUNT + stream) * HIDDEN + column
    x = tl.load(streams + place, inside, 0.0)
    if output is not None:
        share = 2 * tl.sigmoid(tl.load(logits + row * logits_stride + stream).to(tl.float32) / COUNT)
        x += share * tl.load(output + row * HIDDEN + column, inside, 0.0)
        tl.store(streams + place, x, inside)
    if weight is not None:
        factor = tl.load(weight + stream * HIDDEN + column, inside, 0.0)
        tl.store(out + place, normalized(x, factor, eps, HIDDEN), inside)


@kernel()
def _activate_mixer(x, out, x_stride, COUNT: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    follow()
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    y = tl.load(x + row * x_stride + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, silu(y / COUNT), column < WIDTH)


@kernel()
def _mix_streams(
    normed, gates, mean, zeros, COUNT: tl.constexpr, HIDDEN: tl.constexpr, COLUMNS: tl.constexpr
):
    follow()
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside, total = column < HIDDEN, tl.zeros((COLUMNS,), tl.float32)
    for stream in tl.static_range(COUNT):
        place = (row * COUNT + stream) * HIDDEN + column
        gate = tl.sigmoid(tl.load(gates + place, inside, 0.0).to(tl.float32))
        total = tl.fma(tl.load(normed + place, inside, 0.0).to(tl.float32), gate, total)
    tl.store(mean + row * HIDDEN + column, total / COUNT, inside)
    tl.store(zeros + row * HIDDEN + column, 0.0, inside)


class TritonHyper:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def spread(self, x: Tensor, count: int) -> Tensor:
        return x.repeat(1, count)

    def inject(self, streams: Tensor, injection: Injection) -> None:
        _launch(streams, injection.logits.shape[1], injection, None, None, 0.0)

    def norm(
        self, streams: Tensor, count: int, weight: Tensor, eps: float, first: Injection | None
    ) -> Tensor:
        out = torch.empty_like(streams, dtype=self._dtype)
        _launch(streams, count, first, weight, out, eps)
        return out

    def activate(self, x: Tensor, count: int) -> Tensor:
        rows, width = x.shape
        out = x.new_empty(rows, width)
        _activate_mixer[rows, ceil_div(width, _COLUMNS)](
            x, out, x.stride(0), COUNT=count, WIDTH=width, COLUMNS=_COLUMNS
        )
        return out

    def mix(self, normed: Tensor, gates: Tensor, count: int) -> tuple[Tensor, Tensor]:
        rows, hidden = len(normed), normed.shape[1] // count
        mean, zeros = normed.new_empty(rows, hidden), normed.new_empty(rows, hidden, dtype=torch.float32)
        _mix_streams[rows, ceil_div(hidden, _COLUMNS)](
            normed, gates, mean, zeros, COUNT=count, HIDDEN=hidden, COLUMNS=_COLUMNS
        )
        return mean, zeros


def _launch(
    streams: Tensor,
    count: int,
    first: Injection | None,
    weight: Tensor | None,
    out: Tensor | None,
    eps: float,
) -> None:
    output, logits = first or (None, None)
    _inject_norm[len(streams), count](
        streams, output, logits, weight, out, 0 if logits is None else logits.stride(0), eps,
        COUNT=count, **whole_stream(streams.shape[1] // count),
    )  # fmt: skip
