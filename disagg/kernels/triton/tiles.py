"""The choice of a product's tile: the fastest that `disagg tune` found on this card, or a built-in one.

No tile changes a bit of a result. A card's built-in tiles all use the same tensor-core instruction, and
`disagg tune` keeps another tile only once it has seen that tile give the same bits.
"""

import hashlib
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import msgspec
import torch
import triton

from disagg.errors import DisaggError
from disagg.kernels.triton.weights import STRIP, Matrix
from linear_attn.triton.parts import INTERPRETED, architecture, block, ceil_div

MAX_PAIRS = 4096  # the largest size class; a product with more pairs for each expert uses its tile

# The shared memory that one program may take, by architecture. Other cards allow 99 KiB.
_SHARED_KIB = {80: 163, 90: 227, 100: 227, 103: 227}
_SPARE_BYTES = 8 << 10  # shared memory that is left free for scales and for changes of layout
_MULTIPROCESSORS = 132  # an H100's count, which is assumed when there is no card

log = logging.getLogger(__name__)


class Tile(NamedTuple):
    """The part of a matrix product that one Triton program computes, and that program's launch options."""

    pairs: int
    rows: int  # rows of the weight matrix
    columns: int  # the inputs in one pass of the program's loop; a strip for quantized weights
    warps: int
    stages: int  # how many passes of that loop have their loads in flight at once


# The built-in tiles, largest first. With 64 rows for every four warps, Hopper runs each of them on `wgmma`.
_LADDER = Tile(256, 128, 64, 8, 4), Tile(128, 128, 64, 8, 4), Tile(128, 64, 64, 4, 4), Tile(64, 64, 128, 4, 5)
_FP32_LADDER = Tile(64, 64, 32, 8, 3), Tile(16, 16, 64, 4, 3)  # fp32 uses no tensor cores
# The further tiles that `disagg tune` tries. Tiles of fewer rows spread a small matrix over more
# multiprocessors.
_OTHER_SMALL = (
    Tile(64, 16, 256, 1, 6),
    Tile(64, 32, 256, 2, 5),
    Tile(64, 32, 128, 2, 8),
    Tile(64, 64, 256, 4, 4),
    Tile(64, 64, 64, 4, 6),
    Tile(64, 128, 128, 8, 4),
)
_OTHER_LARGE = (
    Tile(128, 256, 64, 8, 4),
    Tile(128, 128, 64, 4, 3),
    Tile(64, 128, 64, 4, 4),
    Tile(64, 64, 64, 4, 3),
)


@dataclass(frozen=True)
class Card:
    """The properties of a GPU that decide which tiles and instructions the kernels use."""

    name: str
    architecture: int  # 90 for sm_90
    multiprocessors: int = _MULTIPROCESSORS

    @classmethod
    def of(cls, device: torch.device) -> Self:
        if INTERPRETED or device.type != "cuda":
            return cls("no card", architecture())
        facts = torch.cuda.get_device_properties(device)
        return cls(facts.name, 10 * facts.major + facts.minor, facts.multi_processor_count)

    @property
    def fp8_cores(self) -> bool:
        return self.architecture >= 89

    @property
    def shared_bytes(self) -> int:
        return _SHARED_KIB.get(self.architecture, 99) * 1024

    @property
    def tiles_file(self) -> Path:
        """The path of this card's tuned tiles. A new Triton version or kernel source gets a new file."""
        sources = (Path(__file__).with_name(name).read_bytes() for name in ("product.py", "weights.py"))
        kernel = hashlib.sha256(b"".join(sources)).hexdigest()[:8]
        name = re.sub(r"[^\w.]+", "-", f"{self.name} triton {triton.__version__} {kernel}")
        return (
            Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
            / "disagg/tiles"
            / f"{name}.json"
        )


def size_class(matrix: Matrix, pairs: int) -> int:
    """Returns a product's size class: the pairs for each expert or head, rounded up to a power of two.

    All products of one matrix in one size class use the same tile.
    """
    return min(block(ceil_div(pairs * matrix.heads, matrix.experts)), MAX_PAIRS)


class Tiles:
    """The tuned and built-in tiles of one card, for activations of one dtype."""

    def __init__(self, card: Card, dtype: torch.dtype) -> None:
        self.card, self._dtype = card, dtype
        self._tuned = _read(card.tiles_file)  # keyed by `Matrix.form`, and then by `size_class`
        self._chosen: dict[tuple[str, int], Tile] = {}

    def choose(self, matrix: Matrix, pairs: int) -> Tile:
        """Returns the tuned tile for this product if it is still a candidate, and else the built-in one."""
        size = size_class(matrix, pairs)
        if (key := (matrix.form, size)) not in self._chosen:
            tuned, candidates = self._tuned.get(matrix.form, {}).get(size), self.candidates(matrix, size)
            self._chosen[key] = tuned if tuned in candidates else candidates[0]
        return self._chosen[key]

    def built_in(self, matrix: Matrix, size: int) -> Tile:
        """Returns the largest tile that gives nearly every multiprocessor a program, or else the smallest."""
        if INTERPRETED:  # the interpreter takes about as long for a large tile as for a small one
            columns = STRIP.value if matrix.is_quantized else min(block(matrix.inputs), 256)
            return Tile(min(size, 64), min(block(matrix.rows), 256), columns, 4, 1)
        for tile in (ladder := self._fitting(matrix, size, self._ladder(matrix))):
            programs = matrix.experts * ceil_div(size, tile.pairs) * ceil_div(matrix.rows, tile.rows)
            if programs >= 0.9 * self.card.multiprocessors:
                return tile
        return ladder[-1]

    def candidates(self, matrix: Matrix, size: int) -> list[Tile]:
        """Returns the tiles that are worth timing, beginning with the built-in one."""
        tiles = self._ladder(matrix)
        if tiles is not _FP32_LADDER:
            tiles += _OTHER_LARGE if size > 64 else _OTHER_SMALL
        return [*dict.fromkeys([self.built_in(matrix, size), *self._fitting(matrix, size, tiles)])]

    def keep(self, form: str, best: dict[int, Tile]) -> None:
        """Adds a matrix's tuned tiles to the card's file, atomically, since a starting worker may read it."""
        path = self.card.tiles_file
        self._tuned, partial = _read(path) | {form: best}, path.with_suffix(f".{os.getpid()}")
        self._chosen.clear()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(msgspec.json.encode(self._tuned))
            partial.replace(path)
        except OSError as error:
            raise DisaggError(
                f"cannot keep the tiles in {path}: {error}; XDG_CACHE_HOME moves them"
            ) from None

    def _input_bytes(self, matrix: Matrix) -> int:
        """Returns the bytes of one input element, in the dtype in which the product multiplies it."""
        return (
            self._dtype.itemsize if matrix.is_quantized and not matrix.takes_fp8 else matrix.weight.itemsize
        )

    def _ladder(self, matrix: Matrix) -> tuple[Tile, ...]:
        """Returns the built-in tiles that suit this matrix and this card, largest first."""
        if self._input_bytes(matrix) == 4:
            return _FP32_LADDER
        if self.card.architecture == 90:
            return _LADDER[1:] if matrix.is_quantized else _LADDER
        # `mma.sync` needs both operands in registers, which leaves too few for the larger tiles.
        return _LADDER[3:] if matrix.is_quantized else _LADDER[1:]

    def _fitting(self, matrix: Matrix, size: int, tiles: Sequence[Tile]) -> list[Tile]:
        """Returns the tiles, cut down to a size class and to the card's shared memory."""
        fitted = []
        nbytes = sum(part.nbytes for part in (matrix.weight, matrix.terms) if part is not None)
        # The bytes of one weight, with its share of the scales and zero points.
        weight_bytes = nbytes / (len(matrix.weight) * max(matrix.inputs, STRIP.value))
        for tile in tiles:
            if tile.pairs > max(size, 64):
                continue
            pairs, columns = min(tile.pairs, size), STRIP.value if matrix.is_quantized else tile.columns
            stage = columns * (pairs * self._input_bytes(matrix) + tile.rows * weight_bytes)
            # Two programs of a small tile share a multiprocessor, so that one computes while the other
            # starts.
            room = self.card.shared_bytes // (2 if pairs < 64 and self.card.architecture == 90 else 1)
            # On these cards the stage in use is held in registers, so one more stage fits.
            in_registers = self.card.architecture < 90 or self.card.architecture >= 120
            stages = max(2, min(tile.stages, int((room - _SPARE_BYTES) / stage) + in_registers))
            fitted.append(Tile(pairs, tile.rows, columns, tile.warps, stages))
        return fitted


def _read(path: Path) -> dict[str, dict[int, Tile]]:
    """Reads a file of tuned tiles. Tiles only change the speed, so a damaged file counts as empty."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, dict[int, Tile]])
    except FileNotFoundError:
        return {}
    except (OSError, msgspec.DecodeError) as error:
        log.warning("using the built-in tiles, since %s cannot be read: %s", path, error)
        return {}
