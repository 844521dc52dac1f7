"""Arithmetic on tables of byte ranges: int64 rows of one or two offsets, then a length."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from transfer.errors import TransferError

Table = NDArray[np.int64]


def checked(rows: ArrayLike, *sizes: int) -> Table:
    """Validates rows of offsets and a length, and returns them as a new table without the empty rows.

    `sizes` has the pool's size for each column of offsets. A range outside its pool raises `TransferError`.
    """
    table = np.asarray(rows)
    width = len(sizes) + 1
    if not table.size:
        return np.empty((0, width), np.int64)
    if table.dtype.kind not in "iu" or table.shape[1:] != (width,):
        raise TransferError(f"expected rows of {width} integers, got {table.dtype}{list(table.shape)}")
    table = table.astype(np.int64, copy=False)
    # Compare each offset with size - nbytes, which cannot overflow for non-negative values. offset + nbytes
    # could.
    outside = ((table < 0).any(axis=1)) | (table[:, :-1] > np.array(sizes) - table[:, -1:]).any(axis=1)
    if outside.any():
        pools = " and ".join(map(str, sizes))
        raise TransferError(f"{table[outside][0].tolist()} lies outside the pools' sizes, {pools} bytes")
    nonempty: Table = table[table[:, -1] > 0]
    return nonempty


def merged(table: Table) -> Table:
    """Returns the table with each row joined to the previous row, if the two are adjacent in every pool."""
    if len(table) < 2:
        return table
    continues = (table[1:, :-1] == table[:-1, :-1] + table[:-1, -1:]).all(axis=1)
    firsts = np.flatnonzero(np.append(True, ~continues))
    joined = table[firsts]
    joined[:, -1] = np.add.reduceat(table[:, -1], firsts)
    return joined


def covers(granted: Table, wanted: Table) -> bool:
    """Returns whether every wanted byte lies in some granted range."""
    if not len(granted):
        return not len(wanted)
    starts, lengths = granted[np.argsort(granted[:, 0])].T
    ends = np.maximum.accumulate(starts + lengths)
    gaps = starts[1:] > ends[:-1]
    starts, ends = starts[np.append(True, gaps)], ends[np.append(gaps, True)]
    run = np.searchsorted(starts, wanted[:, 0], side="right") - 1
    return bool(((run >= 0) & (wanted[:, 0] + wanted[:, 1] <= ends[run])).all())
