"""Where tensors come from: a checkpoint's safetensors files, or a seeded generator."""

import hashlib
import json
import math
import mmap
import re
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from disagg.errors import DisaggError
from disagg.hub import weight_files

__all__ = ["Checkpoint", "DummyWeights", "Weights"]

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_PUBLISHED_PREFIX = re.compile(r"^(model\.language_model|backbone)\.")
_WINDOWS, _WINDOW_BYTES = 8, 2048  # how much of each tensor its identity covers
_NOISE_LENGTH = 1_048_573  # a prime, so that no two rows of a dummy matrix are equal


class _Entry(NamedTuple):
    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


class Checkpoint:
    """Maps one tensor at a time, whereas safetensors maps a whole file and keeps all that was read resident.

    A rank touches only the part that it copies, and the pages leave the process with the last view of them.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._entries = {
            name: entry for path in weight_files(folder) for name, entry in _header(path).items()
        }
        self._digests: dict[str, bytes] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._entries:
            raise DisaggError(f"the weights in {self._folder} lack {name}")
        path, dtype, found, start, end = self._entries[name]
        if dtype not in _DTYPES:
            raise DisaggError(f"{name} in {path} is {dtype}; only {', '.join(_DTYPES)} are implemented")
        if found != shape:
            raise DisaggError(
                f"{name} in {path} has shape {list(found)}, but config.json implies {list(shape)}"
            )
        skip = start % mmap.ALLOCATIONGRANULARITY
        with path.open("rb") as file:
            mapped = mmap.mmap(
                file.fileno(), skip + end - start, access=mmap.ACCESS_COPY, offset=start - skip
            )
        stride = max(_WINDOW_BYTES, (end - start) // _WINDOWS)
        windows = (mapped[at : at + _WINDOW_BYTES] for at in range(skip, len(mapped), stride))
        self._digests[name] = hashlib.sha256(b"".join(windows)).digest()
        return torch.frombuffer(mapped, dtype=_DTYPES[dtype], offset=skip).view(shape)

    def identity(self) -> str:
        """A hash of samples from every tensor read, however the tensors are spread over files."""
        return hashlib.sha256(b"".join(digest for _, digest in sorted(self._digests.items()))).hexdigest()[
            :16
        ]


class DummyWeights:
    """Each tensor is a stretch of one fixed cycle of noise, chosen by its name."""

    def __init__(self) -> None:
        uniform = np.random.Generator(np.random.PCG64(0)).random(_NOISE_LENGTH, dtype=np.float32)
        self._noise = torch.from_numpy((uniform - 0.5) * 0.07).bfloat16()

    def __contains__(self, name: str) -> bool:
        return True

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        start, count = zlib.crc32(name.encode()) % _NOISE_LENGTH, math.prod(shape)
        cycles = -(-(start + count) // _NOISE_LENGTH)
        noise = self._noise.expand(cycles, -1).reshape(-1)[start : start + count].view(shape)
        if name.endswith("A_log"):
            return noise - 4
        if name.endswith("conv1d.weight"):
            return noise * 16
        return noise + 1 if "norm" in name else noise

    def identity(self) -> str:
        return "dummy"


Weights = Checkpoint | DummyWeights


def _header(path: Path) -> dict[str, _Entry]:
    try:
        # Opening checks the header against the file's length; the library does not tell the offsets.
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            tensors = json.loads(file.read(length))
    except (SafetensorError, OSError) as error:
        raise DisaggError(f"weight file {path} is truncated or damaged: {error}") from None
    tensors.pop("__metadata__", None)
    return {
        _PUBLISHED_PREFIX.sub("model.", name): _Entry(
            path, entry["dtype"], tuple(entry["shape"]), *(8 + length + at for at in entry["data_offsets"])
        )
        for name, entry in tensors.items()
    }
