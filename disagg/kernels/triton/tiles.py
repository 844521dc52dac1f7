"""Which tile a product gets: the one that `disagg tune` found fastest on this card, or else a built-in one.

No tile changes a bit of a result. The built-in ones of a card all use the same tensor-core instruction, and
`disagg tune` keeps another only once it has seen it give the same bits.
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

MAX_PAIRS = 4096  # more pairs for each expert get the same tile as this many

_SHARED_KIB = {80: 163, 90: 227, 100: 227, 103: 227}  # that one program may take. Other cards have 99
_SPARE_BYTES = 8 << 10  # of shared memory, for scales and for changes of layout
_MULTIPROCESSORS = 132  # an H100's, which stands for a card that is not there

log = logging.getLogger(__name__)


class Tile(NamedTuple):
    """What one program computes, and how."""

    pairs: int
    rows: int  # of the matrix
    columns: int  # the inputs of one pass of its loop; a strip if they are quantized
    warps: int
    stages: int  # the passes whose loads are in flight at once


# The built-in tiles, largest first. With 64 rows for every four warps, Hopper runs each of them on `wgmma`.
_LADDER = Tile(256, 128, 64, 8, 4), Tile(128, 128, 64, 8, 4), Tile(128, 64, 64, 4, 4), Tile(64, 64, 128, 4, 5)
_FP32_LADDER = Tile(64, 64, 32, 8, 3), Tile(16, 16, 64, 4, 3)  # without tensor cores
# What `disagg tune` tries beside them. Tiles of fewer rows spread a small matrix over more multiprocessors.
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
        """Where its tuned tiles are kept. Another Triton, or a changed kernel, starts without them."""
        sources = (Path(__file__).with_name(name).read_bytes() for name in ("product.py", "weights.py"))
        kernel = hashlib.sha256(b"".join(sources)).hexdigest()[:8]
        name = re.sub(r"[^\w.]+", "-", f"{self.name} triton {triton.__version__} {kernel}")
        return (
            Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
            / "disagg/tiles"
            / f"{name}.json"
        )


def size_class(matrix: Matrix, pairs: int) -> int:
    """The power of two that holds an expert's share of the pairs. One class has one tile."""
    return min(block(ceil_div(pairs, matrix.experts)), MAX_PAIRS)


class Tiles:
    """The tiles of one card, for activations of one dtype."""

    def __init__(self, card: Card, dtype: torch.dtype) -> None:
        self.card, self._dtype = card, dtype
        self._tuned = _read(card.tiles_file)  # by `Matrix.form` and `size_class`
        self._chosen: dict[tuple[str, int], Tile] = {}

    def choose(self, matrix: Matrix, pairs: int) -> Tile:
        size = size_class(matrix, pairs)
        if (key := (matrix.form, size)) not in self._chosen:
            tuned, candidates = self._tuned.get(matrix.form, {}).get(size), self.candidates(matrix, size)
            self._chosen[key] = tuned if tuned in candidates else candidates[0]
        return self._chosen[key]

    def built_in(self, matrix: Matrix, size: int) -> Tile:
        """The largest tile that still gives nearly every multiprocessor a program, or else the smallest."""
        if INTERPRETED:  # it takes about as long for a large tile as for a small one
            columns = min(block(matrix.inputs), 256) if matrix.kind == "float" else STRIP.value
            return Tile(min(size, 64), min(block(matrix.rows), 256), columns, 4, 1)
        for tile in (ladder := self._fitting(matrix, size, self._ladder(matrix))):
            programs = matrix.experts * ceil_div(size, tile.pairs) * ceil_div(matrix.rows, tile.rows)
            if programs >= 0.9 * self.card.multiprocessors:
                return tile
        return ladder[-1]

    def candidates(self, matrix: Matrix, size: int) -> list[Tile]:
        """The tiles that are worth timing, beginning with the built-in one."""
        tiles = self._ladder(matrix)
        if tiles is not _FP32_LADDER:
            tiles += _OTHER_LARGE if size > 64 else _OTHER_SMALL
        return [*dict.fromkeys([self.built_in(matrix, size), *self._fitting(matrix, size, tiles)])]

    def keep(self, form: str, best: dict[int, Tile]) -> None:
        """Add a matrix's tuned tiles to the card's file. A starting worker never reads half of it."""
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
        """The size of one input, as the product multiplies it."""
        return matrix.weight.itemsize if matrix.kind == "float" or matrix.takes_fp8 else self._dtype.itemsize

    def _ladder(self, matrix: Matrix) -> tuple[Tile, ...]:
        if self._input_bytes(matrix) == 4:
            return _FP32_LADDER
        if self.card.architecture == 90:
            return _LADDER if matrix.kind == "float" else _LADDER[1:]
        # `mma.sync` needs both operands in registers, which leaves too few for the larger tiles.
        return _LADDER[1:] if matrix.kind == "float" else _LADDER[3:]

    def _fitting(self, matrix: Matrix, size: int, tiles: Sequence[Tile]) -> list[Tile]:
        """Cut tiles down to a size class, and to the card's shared memory."""
        fitted = []
        nbytes = sum(part.nbytes for part in (matrix.weight, matrix.terms) if part is not None)
        weight_bytes = nbytes / (len(matrix.weight) * max(matrix.inputs, STRIP.value))  # of one element
        for tile in tiles:
            if tile.pairs > max(size, 64):
                continue
            pairs, columns = min(tile.pairs, size), tile.columns if matrix.kind == "float" else STRIP.value
            stage = columns * (pairs * self._input_bytes(matrix) + tile.rows * weight_bytes)
            # Two programs of a small tile share a multiprocessor, so that one hides the other's start.
            room = self.card.shared_bytes // (2 if pairs < 64 and self.card.architecture == 90 else 1)
            in_registers = self.card.architecture < 90 or self.card.architecture >= 120  # the stage in use
            stages = max(2, min(tile.stages, int((room - _SPARE_BYTES) / stage) + in_registers))
            fitted.append(Tile(pairs, tile.rows, columns, tile.warps, stages))
        return fitted


def _read(path: Path) -> dict[str, dict[int, Tile]]:
    """Read a file of tuned tiles. Tiles only change the speed, so a damaged file stops no server."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, dict[int, Tile]])
    except FileNotFoundError:
        return {}
    except (OSError, msgspec.DecodeError) as error:
        log.warning("using the built-in tiles, since %s cannot be read: %s", path, error)
        return {}
