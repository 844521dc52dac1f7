"""Maps a table that is too large to copy from a checkpoint's files, where it may lie in many shards."""

import mmap
import os
import weakref
from collections import defaultdict
from collections.abc import Mapping
from itertools import count, takewhile
from pathlib import Path

import numpy as np

from disagg.checkpoint.tensors import Stored
from disagg.errors import DisaggError
from disagg.kernels.ngram import HostTable

_DTYPES = {"F8_E4M3": np.uint8, "BF16": np.uint16, "F32": np.float32}


class MappedFiles:
    """The files whose pages a model reads as it runs, so that a write to one would change its answers.

    Each is held open. Removing a file, or giving its name to another, leaves its pages as they are.
    """

    def __init__(self, earlier: "MappedFiles | None" = None) -> None:
        """Makes an empty set of files, which reuses the open files of `earlier`.

        For a path that `earlier` holds, `open` gives that same file, and changes count from when `earlier`
        opened it.
        """
        self._earlier = earlier._held if earlier else {}
        self._held: dict[Path, tuple[int, tuple[int, int]]] = {}  # each file's descriptor and first stamp

    def open(self, path: Path) -> int:
        """Returns a descriptor of the file, which `check` watches from now on."""
        if path not in self._held:
            earlier = self._earlier.get(path)
            descriptor = os.dup(earlier[0]) if earlier else os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            self._held[path] = descriptor, earlier[1] if earlier else _stamp(descriptor)
        return self._held[path][0]

    def has_changed(self, path: Path) -> bool:
        """Returns whether the size of an open file, or the time of its last write, has changed."""
        descriptor, stamp = self._held[path]
        return _stamp(descriptor) != stamp

    def changed(self) -> list[Path]:
        return [*filter(self.has_changed, self._held)]

    def check(self) -> None:
        """Raises if a file has changed."""
        if changed := self.changed():
            raise DisaggError(
                f"{changed[0]} was changed while the model read its n-gram table from it: "
                "put new weights in new files"
            )


def _stamp(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


def map_table(
    tensors: Mapping[str, Stored], module: str, rows: int, width: int, files: MappedFiles
) -> HostTable:
    """Returns the table `module`, which is one tensor, or those of its modules shard_0, shard_1 and so on.

    The mappings are read-only, so the pages are the operating system's, and all processes share them. Each
    file is mapped once, because a mapping keeps a file descriptor.
    """
    shards = _find_shards(tensors, module, rows, width)
    by_file: defaultdict[Path, list[Stored]] = defaultdict(list)
    for shard in shards:
        by_file[shard.path].append(shard)
    regions, views = [], {}
    for path, held in by_file.items():
        start, end = min(shard.start for shard in held), max(shard.end for shard in held)
        start -= start % mmap.ALLOCATIONGRANULARITY
        mapped = mmap.mmap(files.open(path), end - start, access=mmap.ACCESS_READ, offset=start)
        mapped.madvise(mmap.MADV_RANDOM)  # a lookup needs one row, so reading ahead would be wasted
        regions.append(region := np.frombuffer(mapped, np.uint8))
        for shard in held:
            own = region[shard.start - start : shard.end - start]
            views[shard] = own.view(_DTYPES[shard.dtype]).reshape(shard.shape)
    return HostTable([views[shard] for shard in shards], regions)


def _find_shards(tensors: Mapping[str, Stored], module: str, rows: int, width: int) -> list[Stored]:
    """Returns the table's shards in order, and raises unless they make a table of this shape."""
    numbered = (f"{module}.shard_{number}.weight" for number in count())
    names = [*takewhile(tensors.__contains__, numbered)] or [f"{module}.weight"]
    if names[0] not in tensors:
        raise DisaggError(f"the weights lack {module}.shard_0.weight")
    shards = [tensors[name] for name in names]
    first, left = shards[0], rows
    for name, shard in zip(names, shards, strict=True):
        if shard.dtype not in _DTYPES or shard.dtype != first.dtype:
            raise DisaggError(f"{name} is {shard.dtype}; an n-gram table must be all BF16, F32 or F8_E4M3")
        if shard.start % np.dtype(_DTYPES[shard.dtype]).itemsize:
            raise DisaggError(f"{name} is not aligned in {shard.path}; save it again with safetensors")
        expected = min([left, *first.shape[:1]]), width
        if shard.shape != expected or not expected[0]:
            raise DisaggError(
                f"{name} has shape {list(shard.shape)}, but config.json implies {list(expected)}"
            )
        left -= expected[0]
    if left:
        raise DisaggError(f"{module} ends with {names[-1]}, {left} rows short of what config.json implies")
    return shards
