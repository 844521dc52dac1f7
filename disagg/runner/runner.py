"""What both runners are: a model, its pool, and the page tables of the sequences that are set up."""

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
from disagg.runner.rows import Fields, RowBuilder, Rows

Collect = Callable[[], list[SeqOutput]]


class Proposer(Protocol):
    """Guesses a sequence's next tokens. Nothing that it does can change one."""

    reads_hidden: bool  # then it is called after every step, and otherwise only if an input has a proposal

    def propose(self, rows: Rows, outputs: list[SeqOutput], hidden: Tensor) -> None:
        """Set the `drafts` of the outputs whose inputs ask for some."""

    def forget(self, sequence: int) -> None: ...


class Runner(ABC):
    depth: int  # steps that may be launched before the first is collected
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
        self.layout, self.page_runs, self.slot_runs = load.cache()
        runs = hashlib.sha256(json.dumps([self.page_runs, self.slot_runs]).encode()).hexdigest()[:12]
        self.fingerprint = {
            "quantization": load.formats.weights or "",
            "kv_dtype": self.layout.dtype,
            "state_dtype": "+".join(sorted({state.dtype for state in self.layout.states})) or "none",
            "page_size": str(self.layout.page_size),
            "prediction layer": "the one of mtp in its pages" if self.prediction else "",
            "layout": f"{'packed' if self.layout.packed else 'plain'}, {runs}",
        }
        self.rows = RowBuilder(load.page_size, self.model.vocab_size, max_num_seqs, load.max_model_len)
        # numpy's zeros take host memory only as they are written.
        tables = np.zeros(self.rows.table_shape, np.int32)
        self._page_tables = torch.from_numpy(tables).to(self.kernels.device)

    def attach(self, pool: KVPool) -> None:
        if pool.layout != self.layout:
            raise ValueError("the pool was not made with this runner's layout")
        self.pool = pool
        self.model.attach(pool)
        if self.prediction:
            self.prediction.stack.attach(pool)

    @abstractmethod
    def launch(self, step: Step) -> Collect:
        """Start a step. The result waits until it has written all its pages, and gives its outputs."""

    @abstractmethod
    def device_bytes(self) -> int:
        """What it needs on its GPU beside the pool: the weights, and room for a step."""

    @abstractmethod
    def upload(self, array: NDArray[Any]) -> Tensor: ...

    @abstractmethod
    def read(self, tensor: Tensor) -> list[Any]:
        """Its values, once the device has computed them."""

    @abstractmethod
    def batch(self, fields: Fields) -> Batch: ...

    def _begin(self, step: Step) -> Rows:
        self.pool.copy(step.page_copies, step.slot_copies)
        if self.proposer:
            for sequence in (*step.released, *(item.sequence for item in step.inputs if item.setup)):
                self.proposer.forget(sequence)
        return self.rows.build(step)

    def _apply_accepted(self, rows: Rows, outputs: list[SeqOutput]) -> list[tuple[int, int]]:
        """Advance the slots by the accepted drafts. Returns the rejected ones, as `reject` does."""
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
    """Have glibc reuse the temporaries of loading, not map each afresh, and give them back at the end."""
    libc, trim_threshold, mmap_threshold, mmap_max = ctypes.CDLL(None), -1, -3, -4
    if not hasattr(libc, "malloc_trim"):
        yield
        return
    libc.mallopt(mmap_max, 0)
    libc.mallopt(trim_threshold, 1 << 30)
    try:
        yield
    finally:  # these are the values that it would reach by itself
        for option, value in ((mmap_max, 1 << 16), (mmap_threshold, 32 << 20), (trim_threshold, 64 << 20)):
            libc.mallopt(option, value)
        libc.malloc_trim(0)
