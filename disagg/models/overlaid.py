"""A checkpoint's weights with an update laid over them, from which a running model is filled again."""

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from disagg.checkpoint.config import Config
from disagg.checkpoint.overlay import Overlay
from disagg.checkpoint.tables import Tables
from disagg.checkpoint.tensors import Stored
from disagg.errors import DisaggError
from disagg.kernels.ngram import HostTable
from disagg.kernels.weight import Weight
from disagg.models.host_tables import MappedFiles
from disagg.models.weights import DummyWeights, NoWeights, StoredWeights, map_tensor

_NO_FILE = Path(os.devnull)  # the `Stored.path` of a dummy tensor


class OverlaidWeights(StoredWeights):
    """Reads an `Overlay`. `checkpoint` holds the checkpoint's files open, as they were at the start."""

    def __init__(self, config: Config, overlay: Overlay, tables: Tables, checkpoint: MappedFiles) -> None:
        super().__init__(config.folder, config.quantization, overlay.tensors)
        self._overlay, self._tables = overlay, tables
        self.mapped_files = MappedFiles(checkpoint)
        self._files = MappedFiles(checkpoint)
        self._first_read: dict[Path, str] = {}  # the first tensor that was read from each file
        self.names_read: set[str] = set()

    def tables(self, config: Config) -> Tables:
        return self._tables

    def check_files(self) -> None:
        """Raises if a tensor has been read from a file that was written to after the worker opened it."""
        if changed := self._files.changed() + self.mapped_files.changed():
            raise _overwritten(changed[0], self._first_read.get(changed[0], "the n-gram table"))

    def host_table(self, module: str, rows: int, width: int) -> HostTable:
        self.names_read.update(name for name in self.entries if name.startswith(f"{module}."))
        return super().host_table(module, rows, width)

    def _map(self, name: str, dtypes: dict[str, torch.dtype]) -> Tensor:
        self.names_read.add(name)
        if not (pieces := self._overlay.joined.get(name)):
            return self._piece(name, self.entries[name], dtypes)
        mapped = [self._piece(name, piece, dtypes) for piece in pieces]
        return torch.cat(mapped).view(self.entries[name].shape)

    def _piece(self, name: str, stored: Stored, dtypes: dict[str, torch.dtype]) -> Tensor:
        self._first_read.setdefault(stored.path, name)
        descriptor = self._files.open(stored.path)
        # The file may be shorter now, and reading a mapping of it would crash.
        if self._files.has_changed(stored.path):
            raise _overwritten(stored.path, name)
        return map_tensor(name, stored, descriptor, dtypes)


def _overwritten(path: Path, name: str) -> DisaggError:
    return DisaggError(
        f"{path} has been overwritten since the worker started, and no update has brought {name}: "
        "send every tensor, and keep a trainer's files apart from those that the server started on"
    )


class OverlaidDummy(OverlaidWeights):
    """Reads an `Overlay` on the weights of `--load-format dummy`, whose `DummyCatalog` is its checkpoint."""

    def __init__(self, config: Config, overlay: Overlay, tables: Tables, catalog: dict[str, Stored]) -> None:
        super().__init__(config, overlay, tables, MappedFiles())
        self._catalog, self._dummy = catalog, DummyWeights()

    def __contains__(self, name: str) -> bool:
        return True

    def integers(self, name: str, dummy: Sequence[int]) -> list[int]:
        return super().integers(name, dummy) if name in self._overlay.replaced else list(dummy)

    def host_table(self, module: str, rows: int, width: int) -> HostTable:
        is_new = any(name.startswith(f"{module}.") for name in self._overlay.replaced)
        read = super().host_table if is_new else self._dummy.host_table
        return read(module, rows, width)

    def stacked(
        self, name: str, count: int, outputs: int, inputs: int, *, transposed: bool = False
    ) -> list[Callable[[], Weight]]:
        read = super().stacked if name in self._overlay.replaced else self._dummy.stacked
        return read(name, count, outputs, inputs, transposed=transposed)

    def _piece(self, name: str, stored: Stored, dtypes: dict[str, torch.dtype]) -> Tensor:
        if stored.path != _NO_FILE:
            return super()._piece(name, stored, dtypes)
        whole = self._dummy.read(name, self._catalog[name].shape).flatten()
        return whole[stored.start // whole.itemsize : stored.end // whole.itemsize].view(stored.shape)


class DummyCatalog(NoWeights):
    """Lists the tensors that a model reads from dummy weights, as if a checkpoint had them."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: dict[str, Stored] = {}

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        self.tensors[name] = Stored(_NO_FILE, "BF16", shape, 0, 2 * math.prod(shape))
        return super().read(name, shape)

    def integers(self, name: str, dummy: Sequence[int]) -> list[int]:
        self.tensors[name] = Stored(_NO_FILE, "I64", (len(dummy),), 0, 8 * len(dummy))
        return list(dummy)

    def host_table(self, module: str, rows: int, width: int) -> HostTable:
        self.read(f"{module}.weight", (rows, width))
        return super().host_table(module, rows, width)
