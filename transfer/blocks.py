# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""A Triton kernel that copies many byte ranges on a GPU in one launch. The driver needs a call for each."""

import torch
import triton
import triton.language as tl

from transfer.spans import Table

_ALIGNMENT = tl.constexpr(16)
_WORDS = 2048  # how many 8-byte words one program copies
_MAX_COPY_BYTES = 1 << 20  # a longer copy goes to the driver, since it hides the cost of the call
_MIN_COPIES = 8  # fewer copies than this go to the driver too


@triton.jit
def _copy(moves, WORDS: tl.constexpr):
    moves += 3 * tl.program_id(0)
    source = tl.multiple_of(tl.load(moves).to(tl.pointer_type(tl.int64)), _ALIGNMENT)
    target = tl.multiple_of(tl.load(moves + 1).to(tl.pointer_type(tl.int64)), _ALIGNMENT)
    word = tl.program_id(1) * WORDS + tl.arange(0, WORDS)
    inside = word < tl.load(moves + 2) // _ALIGNMENT * 2
    tl.store(target + word, tl.load(source + word, inside), inside)


def suited(moves: Table) -> tuple[Table, Table]:
    """Splits rows of (source, destination, nbytes) into those that suit `copy_blocks`, and the rest."""
    fits = (moves % _ALIGNMENT.value == 0).all(1) & (moves[:, 2] <= _MAX_COPY_BYTES)
    fits &= fits.sum() >= _MIN_COPIES
    return moves[fits], moves[~fits]


def copy_blocks(moves: Table, device: str) -> None:
    """Queues the copies, rows of (source pointer, destination pointer, nbytes), on torch's current stream."""
    pieces = max(1, -(-int(moves[:, 2].max()) // (8 * _WORDS)))
    _copy[len(moves), pieces](torch.from_numpy(moves).to(device, torch.int64).contiguous(), WORDS=_WORDS)
