"""The base class of both runners: a model, its KV pool, and the page tables of its sequences."""

import contextlib
import ctypes
import hashlib
import importlib
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cache_manager import KVPool
from disagg.kernels.interface import Batch
from disagg.kernels.native.shared import SharedWeights
from disagg.models.loader import Loader
from disagg.models.model import Model
from disagg.models.prediction import PredictionLayer
from disagg.protocol.speculation import Speculation
from disagg.protocol.step import SeqOutput, Step
from disagg.runner.rows import Fields, PageTables, RowBuilder, Rows

Collect = Callable[[], list[SeqOutput]]


class Proposer(Protocol):
    """A source of drafts: guesses of a sequence's next tokens. It cannot change which tokens are drawn."""

    # If `reads_hidden`, `propose` is called after every step; otherwise only if an input has a `proposal`.
    reads_hidden: bool

    def propose(self, rows: Rows, outputs: list[SeqOutput], hidden: Tensor) -> None:
        """Sets the `drafts` of each output whose input has a `proposal`."""

    def forget(self, sequence: int) -> None:
        """Drops what the proposer keeps for a sequence that is released or set up again."""


class Runner(ABC):
    depth: int  # how many steps may be launched before the first is collected
    pool: KVPool
    shared: SharedWeights | None = None

    def __init__(self, load: Loader, max_num_seqs: int, speculation: Speculation | None = None) -> None:
        family = importlib.import_module(f"disagg.models.families.{load.config.family.module}")
        self.speculation = speculation
        self.proposer: Proposer | None = None
        self.prediction: PredictionLayer | None = None
        with _recycling_memory():
            self.model: Model = family.build(load)
            if speculation and speculation.method == "mtp":
                self.prediction = family.prediction_layer(load, self.model)
        self.kernels, self.max_model_len = load.kernels, load.max_model_len
        self.parts = load.parts
        self.layout, self.runs = self.parts.layout()
        runs = hashlib.sha256(json.dumps(self.runs).encode()).hexdigest()[:12]
        self.fingerprint = {
            "quantization": load.formats.weights or "",
            "kv_dtype": self.layout.dtype,
            "state_dtype": "+".join(sorted({state.dtype for state in self.layout.states})) or "none",
            "page_size": str(self.layout.page_size),
            "prediction layer": "the one of mtp in its pages" if self.prediction else "",
            "layout": f"{'packed' if self.layout.packed else 'plain'}, {runs}",
        }
        self.rows = RowBuilder(self.layout.groups, self.model.vocab_size, max_num_seqs, load.max_model_len)
        # numpy's zeros take host memory only as they are written.
        tables = np.zeros(self.rows.table_shape, np.int32)
        self._page_tables = PageTables(
            self.layout.groups.windows, torch.from_numpy(tables).to(self.kernels.device)
        )

    def attach(self, pool: KVPool) -> None:
        if pool.layout != self.layout:
            raise ValueError("the pool was not made with this runner's layout")
        self.pool = pool
        self.parts.attach(pool)

    @abstractmethod
    def launch(self, step: Step) -> Collect:
        """Starts a step, and returns a function that collects its outputs.

        That function waits until the step has written all its pages.
        """

    @abstractmethod
    def device_bytes(self) -> int:
        """Returns the GPU memory that the runner needs beside the pool: the weights, and room for a step."""

    @abstractmethod
    def upload(self, array: NDArray[Any]) -> Tensor: ...

    @abstractmethod
    def read(self, tensor: Tensor) -> list[Any]:
        """Returns a tensor's values, after waiting for the device to compute them."""

    @abstractmethod
    def batch(self, fields: Fields) -> Batch: ...

    def _begin(self, step: Step) -> Rows:
        """Does a step's copies, tells the proposer which sequences to forget, and builds the rows."""
        self.pool.copy(*step.copies)
        if self.proposer:
            for sequence in (*step.released, *(item.sequence for item in step.inputs if item.setup)):
                self.proposer.forget(sequence)
        return self.rows.build(step)

    def _apply_accepted(self, rows: Rows, outputs: list[SeqOutput]) -> list[tuple[int, int]]:
        """Advances the slots by the accepted drafts. Returns the rejected ones, from `RowBuilder.reject`."""
        accepted, rejected = Fields(), []
        kept: list[int] = []
        for item, output, first in zip(rows.inputs, outputs, rows.fields.starts, strict=False):
            if item.drafts:
                count = output.computed - item.start
                accepted.add(self.rows.index(item), item.slot, item.start, item.tokens[:count])
                kept += range(first, first + count)
                rejected += self.rows.reject(item, output.computed)
        if self.layout.states:
            self.model.stack.apply_accepted(self.batch(accepted), self.upload(np.array(kept)))
        return rejected

    def _proposes(self, rows: Rows) -> bool:
        proposer = self.proposer
        return proposer is not None and (proposer.reads_hidden or any(item.proposal for item in rows.inputs))

    def _propose(self, rows: Rows, outputs: list[SeqOutput], hidden: Tensor) -> None:
        assert self.proposer
        began = time.perf_counter()
        self.proposer.propose(rows, outputs, hidden)
        share = (time.perf_counter() - began) / len(outputs)
        for output in outputs:
            output.draft_seconds = share


@contextlib.contextmanager
def _recycling_memory() -> Iterator[None]:
    """Makes glibc reuse the memory of loading's temporaries, not map each afresh, and frees it at the end."""
    libc, trim_threshold, mmap_threshold, mmap_max = ctypes.CDLL(None), -1, -3, -4
    if not hasattr(libc, "malloc_trim"):
        yield
        return
    libc.mallopt(mmap_max, 0)
    libc.mallopt(trim_threshold, 1 << 30)
    try:
        yield
    finally:  # restore the values that glibc's own tuning would reach
        for option, value in ((mmap_max, 1 << 16), (mmap_threshold, 32 << 20), (trim_threshold, 64 << 20)):
            libc.mallopt(option, value)
        libc.malloc_trim(0)
