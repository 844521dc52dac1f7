# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Helpers that the Triton kernels over flat batches share."""

import functools
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from linear_attn.triton.compiling import is_only_compiling

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
# The max number of registers that a thread can have. Unless it is given this limit, the assembler may spill a
# few values to save registers.
MAX_REGISTERS = 255

if INTERPRETED:
    from linear_attn.triton import interpreter

    interpreter.install()


def architecture() -> int:
    """Returns the current GPU's compute capability, such as 90 for sm_90. The interpreter counts as sm_90."""
    return 90 if INTERPRETED else _architecture_of(triton.runtime.driver.active.get_current_device())


@functools.cache
def _architecture_of(device: int) -> int:
    return int(triton.runtime.driver.active.get_current_target().arch)


def kernel(*varying: str) -> Callable[[Callable[..., None]], Any]:
    """Returns a decorator like `triton.jit`, for a kernel that may start before the previous one ends.

    The kernel must call `follow` before it touches what another kernel reads or writes. `varying` names the
    integer arguments that vary from step to step, and must never cause another compilation. The compiler may
    not fuse a product with a sum, since it could fuse other pairs in another variant of the kernel: use
    `tl.fma`.
    """

    def decorate(function: Callable[..., None]) -> Any:
        jitted = triton.jit(function, do_not_specialize=varying)
        if not INTERPRETED:

            def launch(*arguments: Any, **options: Any) -> Any:
                options |= {"enable_fp_fusion": False, "launch_pdl": architecture() >= 90}
                options["warmup"] |= is_only_compiling()
                return triton.JITFunction.run(jitted, *arguments, **options)

            jitted.run = launch
        return jitted

    return decorate


@triton.constexpr_function
def overlapping():
    """Returns whether a kernel starts while the previous one still runs, which hides the time of a launch.

    That is programmatic dependent launch, which Hopper and later cards have.
    """
    return not INTERPRETED and tl.target_info.cuda_capability_geq(9)


@triton.jit
def follow():
    """Lets the next kernel start, and then waits until the previous kernel has ended."""
    if overlapping():
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


# Triton's own `cdiv` and `next_power_of_2` take microseconds on the host.
def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def block(size: int, least: int = 16) -> int:
    """Returns the smallest power of two that holds `size`, or `least` if that is larger.

    The default is 16 because a matrix product needs at least 16 on each side.
    """
    return max(least, 1 << (size - 1).bit_length())


def count_tiles(rows: int, sequences: int, tile_rows: int) -> int:
    """Returns how many programs `locate` needs, however the rows are divided among the sequences."""
    return sequences if tile_rows == 1 else rows // tile_rows + sequences


@triton.jit
def locate(starts, sequences, tile, ROWS: tl.constexpr):
    """Returns a tile's sequence, the sequence's first row, the tile's first row, and the sequence's end.

    Sequence s owns the tiles from `starts[s] // ROWS + s` on, so the host need not know any length. A tile
    that is left over has first >= end. With ROWS = 1, no sequence may have more than one row.
    """
    if ROWS == 1:
        sequence = tile
        start = tl.load(starts + sequence)
        first = start
    else:
        sequence = -1
        for base in range(0, sequences, 256):
            other = base + tl.arange(0, 256)
            begins = tl.load(starts + other, other < sequences, 0) // ROWS + other
            sequence += tl.sum(((other < sequences) & (begins <= tile)).to(tl.int32))
        start = tl.load(starts + sequence)
        first = start + (tile - start // ROWS - sequence) * ROWS
    return sequence, start, first, tl.load(starts + sequence + 1)


@triton.jit
def writable(inside, trial, sequence):
    """Returns the mask for storing a sequence's state: `inside`, or all false while it verifies drafts."""
    if trial is not None:
        inside &= tl.load(trial + sequence) == 0
    return inside


@triton.jit
def dot(a, b, total=None):
    """Returns total + a @ b in fp32, with b rounded to a's dtype."""
    return tl.dot(a, b.to(a.dtype), total, input_precision="ieee")


@triton.jit
def silu(x):
    return x / (1 + tl.exp(-x))
