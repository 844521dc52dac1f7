"""Times a matrix's tiles on the card at hand, and finds the fastest that changes no bit."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources
from triton.testing import do_bench

from disagg.kernels.triton.product import arrange, product
from disagg.kernels.triton.tiles import MAX_PAIRS, Tile, Tiles
from disagg.kernels.triton.weights import Matrix

_MIN_GAIN = 1.02  # a tile must be this many times faster than the built-in one, or noise would choose
_MAX_ELEMENTS = 1 << 28  # of the inputs or the result of a product that is timed


class Timing(NamedTuple):
    """The seconds of one matrix's product, for one size class."""

    size: int
    tile: Tile  # the fastest
    seconds: float
    built_in_seconds: float
    cublas_seconds: float | None  # without the activation. cuBLAS has no experts and no quantized weights
    rejected: int  # the tiles that gave other bits than the built-in one


def time_tiles(tiles: Tiles, matrix: Matrix, dtype: torch.dtype) -> Iterator[Timing]:
    """Time each size class of a matrix, on random inputs of `dtype`."""
    size = 16
    while size <= MAX_PAIRS and size * matrix.experts * max(matrix.rows, matrix.inputs) <= _MAX_ELEMENTS:
        yield _time_class(tiles, matrix, dtype, size)
        size *= 2


def _time_class(tiles: Tiles, matrix: Matrix, dtype: torch.dtype, size: int) -> Timing:
    # The smallest class is that of decoding, where few tokens share an expert.
    device, pairs = matrix.weight.device, (2 if size == 16 else size) * matrix.experts
    x = torch.randn(pairs, matrix.inputs, dtype=dtype, device=device)
    ids = torch.randint(matrix.experts, (pairs, 1), dtype=torch.int32, device=device)
    choices = arrange(ids, matrix.experts) if matrix.experts > 1 else None

    def multiply(tile: Tile, out: Tensor) -> Tensor:
        return product(out, x, matrix, tile, choices)

    def results(tile: Tile) -> Tensor:
        """Both of the kernel's endings, in fp32, since rounding to `dtype` would hide most differences."""
        written, added = both = x.new_ones(2, pairs, matrix.outputs, dtype=torch.float32)
        multiply(tile, written)
        product(added, x, matrix, tile, choices, scale=0.5)
        return both

    out = x.new_empty(pairs, matrix.outputs)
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
    plain = matrix.kind == "float" and matrix.experts == 1
    cublas = _seconds(partial(torch.mm, x.to(matrix.weight.dtype), matrix.weight.T)) if plain else None
    return Timing(size, best, seconds[best], seconds[built_in], cublas, rejected)


def _seconds(action: Callable[[], object]) -> float:
    """The median time of an action on the card. The L2 cache is emptied before each run, as a step does."""
    return float(do_bench(action, warmup=2, rep=20, return_mode="median")) / 1000
