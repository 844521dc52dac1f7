"""The tuner: it times a matrix's tiles on this card, and finds the fastest that changes no bit."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources
from triton.testing import do_bench

from disagg.kernels.triton.pairs import arrange
from disagg.kernels.triton.product import product
from disagg.kernels.triton.tiles import MAX_PAIRS, Tile, Tiles
from disagg.kernels.triton.weights import Matrix

_MIN_GAIN = 1.02  # a tile must be this many times faster than the built-in one, to rule out noise
_MAX_ELEMENTS = 1 << 28  # the max elements in the inputs or the result of a timed product


class Timing(NamedTuple):
    """The timings of one matrix's product, for one size class."""

    size: int
    tile: Tile  # the fastest tile
    seconds: float
    built_in_seconds: float
    # cuBLAS's time, without the activation; None for experts, heads or quantized weights
    cublas_seconds: float | None
    rejected: int  # how many tiles gave different bits from the built-in one


def time_tiles(tiles: Tiles, matrix: Matrix, dtype: torch.dtype) -> Iterator[Timing]:
    """Times each size class of a matrix, on random inputs of `dtype`."""
    size = 16
    while size <= MAX_PAIRS and size * matrix.experts * max(matrix.rows, matrix.inputs) <= _MAX_ELEMENTS:
        yield _time_class(tiles, matrix, dtype, size)
        size *= 2


def _time_class(tiles: Tiles, matrix: Matrix, dtype: torch.dtype, size: int) -> Timing:
    # The smallest size class serves decoding, where few tokens share an expert.
    device, experts = matrix.weight.device, 1 if matrix.by_head else matrix.experts
    pairs, width = (2 if size == 16 else size) * experts, matrix.heads * matrix.outputs
    x = torch.randn(pairs, matrix.heads * matrix.inputs, dtype=dtype, device=device)
    ids = torch.randint(experts, (pairs, 1), dtype=torch.int32, device=device)
    choices = arrange(ids, experts) if experts > 1 else None

    def multiply(tile: Tile, out: Tensor) -> Tensor:
        return product(out, x, matrix, tile, choices)

    def results(tile: Tile) -> Tensor:
        """Returns the tile's results with both of the kernel's epilogues: writing, and adding.

        They are in fp32, since rounding to `dtype` would hide most differences between tiles.
        """
        written, added = both = x.new_ones(2, pairs, width, dtype=torch.float32)
        multiply(tile, written)
        product(added, x, matrix, tile, choices, scale=0.5)
        return both

    out = x.new_empty(pairs, width)
    built_in, *others = tiles.candidates(matrix, size)
    expected = results(built_in)
    seconds, rejected = {built_in: _seconds(partial(multiply, built_in, out))}, 0
    for tile in others:
        try:
            if torch.equal(results(tile), expected):
                seconds[tile] = _seconds(partial(multiply, tile, out))
            else:
                rejected += 1
        except OutOfResources:
            continue
    best = min(seconds, key=lambda tile: seconds[tile] * (1 if tile == built_in else _MIN_GAIN))
    plain = not matrix.is_quantized and matrix.experts == 1
    cublas = _seconds(partial(torch.mm, x.to(matrix.weight.dtype), matrix.weight.T)) if plain else None
    return Timing(size, best, seconds[best], seconds[built_in], cublas, rejected)


def _seconds(action: Callable[[], object]) -> float:
    """Returns an action's median seconds on the card. Each run starts with a cold L2 cache, as in a step."""
    return float(do_bench(action, warmup=2, rep=20, return_mode="median")) / 1000
