"""The two sources of a model's tensors: a checkpoint's safetensors files, and a seeded generator."""

import math
import mmap
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from disagg.checkpoint.config import Config
from disagg.checkpoint.quantization import Quantization
from disagg.checkpoint.tables import Tables, find_tables
from disagg.checkpoint.tensors import Stored, stored_tensors
from disagg.errors import DisaggError
from disagg.kernels.ngram import HostTable
from disagg.kernels.weight import Weight
from disagg.models.formats import StoredMatrix, unstack
from disagg.models.host_tables import MappedFiles, map_table

_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_DTYPES = _FLOATS | {
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I8": torch.int8,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}
_NOISE_LENGTH = 1_048_573  # a prime, so that no two rows of a dummy matrix are equal
_FACTORS = ("layer_scalar", "router.scale", "per_expert_scale")  # dummy tensors near 1, as norms are
_DUMMY_SHARD_ROWS = 65_521  # a dummy `HostTable` repeats one shard of at most this many rows


class StoredWeights:
    """A checkpoint's weights, which are memory-mapped one tensor at a time.

    safetensors would map a whole file, and keep all that was read resident. Here a rank touches only the part
    that it copies, and a tensor's memory is unmapped when its last view is dropped.
    """

    def __init__(
        self, folder: Path, quantization: Quantization | None = None, entries: dict[str, Stored] | None = None
    ) -> None:
        """Reads the tensors in `entries`, by default those of the files in `folder`."""
        self._folder, self._quantization = folder, quantization
        self.entries = stored_tensors(folder) if entries is None else entries
        self.mapped_files = MappedFiles()
        self._modules: defaultdict[str, list[str]] = defaultdict(list)
        for name in self.entries:
            module, _, last = name.rpartition(".")
            self._modules[module].append(last)

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def tables(self, config: Config) -> Tables:
        return find_tables(config, self.entries)

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Returns a floating-point tensor that no format quantizes, such as a norm's weights or a bias."""
        return self._read(name, shape, _FLOATS)

    def integers(self, name: str, dummy: Sequence[int]) -> list[int]:
        return self._read(name, (len(dummy),), {"I64": torch.int64}).tolist()

    def host_table(self, module: str, rows: int, width: int) -> HostTable:
        table = map_table(self.entries, module, rows, width, self.mapped_files)
        if table.item_bytes == 1:
            return replace(table, scale=self.read(f"{module}.weight_scale", (1,)).item())
        return table

    def _read(self, name: str, shape: tuple[int, ...], dtypes: dict[str, torch.dtype]) -> Tensor:
        if name not in self.entries:
            raise DisaggError(f"the weights in {self._folder} lack {name}")
        tensor = self._map(name, dtypes)
        if tensor.shape != shape:
            path, found = self.entries[name].path, list(tensor.shape)
            raise DisaggError(f"{name} in {path} has shape {found}, but config.json implies {list(shape)}")
        return tensor

    def matrix(self, module: str, outputs: int, inputs: int) -> Weight:
        tensors = {last: self._map(f"{module}.{last}", _DTYPES) for last in self._modules[module]}
        return StoredMatrix(module, tensors, (outputs, inputs), self._quantization).read()

    def stacked(
        self, name: str, count: int, outputs: int, inputs: int, *, transposed: bool = False
    ) -> list[Callable[[], Weight]]:
        """Returns a reader for each expert, where the tensor `name` and its scales stack their matrices.

        If `transposed`, the tensor is [count, inputs, outputs]. MXFP4's blocks in its place never are.
        """
        if (module := name.removesuffix(".weight")) != name:
            names = {last: f"{module}.{last}" for last in self._modules[module]}
        elif f"{name}_blocks" in self.entries:
            names, transposed = {last: f"{name}_{last}" for last in ("blocks", "scales")}, False
        else:  # transformers' stacks are parameters, not modules
            names = {"weight": name, "weight_scale_inv": f"{name}_scale_inv"}
        tensors = {last: self._map(each, _DTYPES) for last, each in names.items() if each in self.entries}
        # Qwen3-VL's publisher transposes the matrices and their scales. As in transformers, the shape tells.
        stack = self.entries.get(name)
        transposed |= outputs != inputs and stack is not None and stack.shape == (count, inputs, outputs)
        if transposed:
            tensors = {last: each.mT if each.ndim == 3 else each for last, each in tensors.items()}
        return [
            StoredMatrix(module, own, (outputs, inputs), self._quantization).read
            for own in unstack(module, tensors, count)
        ]

    def _map(self, name: str, dtypes: dict[str, torch.dtype]) -> Tensor:
        with self.entries[name].path.open("rb") as file:
            return map_tensor(name, self.entries[name], file.fileno(), dtypes)


def map_tensor(name: str, stored: Stored, descriptor: int, dtypes: dict[str, torch.dtype]) -> Tensor:
    """Maps a tensor from its open file, and raises unless it has one of `dtypes`."""
    path, dtype, shape, start, end = stored
    if dtype not in dtypes or start == end:
        raise DisaggError(f"{name} in {path} is {dtype} {list(shape)}; only {', '.join(dtypes)} can be read")
    first = start - start % mmap.ALLOCATIONGRANULARITY
    mapped = mmap.mmap(descriptor, end - first, access=mmap.ACCESS_COPY, offset=first)
    return torch.frombuffer(mapped, dtype=dtypes[dtype], offset=start - first).view(shape)


class DummyWeights:
    """Random weights for `--load-format dummy`: slices of one fixed cycle of noise, chosen by tensor name."""

    def __init__(self, device: torch.device | str = "cpu") -> None:
        """Makes the weights on `device`: a GPU fills its memory in seconds, where the host takes minutes."""
        uniform = np.random.Generator(np.random.PCG64(0)).random(_NOISE_LENGTH, dtype=np.float32)
        self._noise = torch.from_numpy((uniform - 0.5) * 0.07).bfloat16().to(device)
        self.mapped_files = MappedFiles()

    def __contains__(self, name: str) -> bool:
        return True

    def tables(self, config: Config) -> Tables:
        return find_tables(config, {})

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        start, count = zlib.crc32(name.encode()) % _NOISE_LENGTH, math.prod(shape)
        cycles = -(-(start + count) // _NOISE_LENGTH)
        noise = self._noise.expand(cycles, -1).reshape(-1)[start : start + count].view(shape)
        if name.endswith("A_log"):
            return noise - 4
        if name.endswith("conv1d.weight"):
            return noise * 16
        return noise + 1 if "norm" in name or name.endswith(_FACTORS) else noise

    def integers(self, name: str, dummy: Sequence[int]) -> list[int]:
        return list(dummy)

    def host_table(self, module: str, rows: int, width: int) -> HostTable:
        noise = self.read(f"{module}.weight", (min(rows, _DUMMY_SHARD_ROWS), width))
        shard = noise.bfloat16().cpu().view(torch.uint16).numpy()
        return HostTable([shard[: rows - first] for first in range(0, rows, len(shard))], [shard])

    def matrix(self, module: str, outputs: int, inputs: int) -> Weight:
        return Weight(self.read(f"{module}.weight", (outputs, inputs)))

    def stacked(
        self, name: str, count: int, outputs: int, inputs: int, *, transposed: bool = False
    ) -> list[Callable[[], Weight]]:
        return [partial(Weight, each) for each in self.read(name, (count, outputs, inputs))]


class NoWeights(DummyWeights):
    """Weights of which every tensor is a view of a single zero."""

    def __init__(self, tables: Tables | None = None) -> None:
        self._tables, self.mapped_files = tables, MappedFiles()

    def tables(self, config: Config) -> Tables:
        return self._tables or super().tables(config)

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return torch.zeros(()).expand(shape)

    def host_table(self, module: str, rows: int, width: int) -> HostTable:
        return HostTable([np.broadcast_to(np.uint16(0), (rows, width))], [])


Weights = StoredWeights | DummyWeights
