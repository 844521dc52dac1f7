"""The base class of both runners: a model, its KV pool, and the page tables of its sequences."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import numpy as np
import torch

from cache_manager import KVPool
from disagg.bundles import find
from disagg.checkpoint.image_tokens import ImageTokens
from disagg.models.adapters import AdapterSlots
from disagg.models.families import family_module
from disagg.models.loader import Loader
from disagg.models.model import Model
from disagg.models.prediction import PredictionLayer
from disagg.models.weights import StoredWeights
from disagg.protocol.images import TowerInfo
from disagg.protocol.peers import PREDICTION_LAYER, runs_digest
from disagg.protocol.speculation import Speculation
from disagg.protocol.step import SeqOutput, Step, Streams
from disagg.runner.embeddings import Embeddings
from disagg.runner.heap import recycling_memory
from disagg.runner.image_steps import ImageSteps
from disagg.runner.reloader import Reloader
from disagg.runner.residents import Changes, Resident, Residents
from disagg.runner.rows import PageTables

Collect = Callable[[], list[SeqOutput]]


class Proposer(Protocol):
    """A source of drafts on the host: guesses of a sequence's next tokens, which cannot change a draw."""

    def propose(self, asked: dict[Resident, int], seconds: float) -> dict[Resident, list[int]]:
        """Returns up to the asked number of drafts after each sequence's last draw.

        The proposer may spend `seconds` on catching up with a sequence's history.
        """

    def forget(self, resident: Resident) -> None:
        """Drops what the proposer keeps for a sequence that has ended."""


class Runner(ABC):
    depth: int  # how many steps may be launched before the first is collected
    pool: KVPool
    reloader: Reloader  # `load_runner` sets it
    warming_up = False  # whether the last step to be launched is slower than later ones of its kind will be

    def __init__(self, load: Loader, max_num_seqs: int, speculation: Speculation | None = None) -> None:
        family = family_module(load.config)
        self.speculation = speculation
        self.proposer: Proposer | None = None
        self.prediction: PredictionLayer | None = None
        with recycling_memory():
            self.model: Model = family.build(load)
            self.base_runs = load.parts.layout()[1]
            if speculation and speculation.method == "mtp":
                load.adapters = AdapterSlots(load.kernels)  # no adapter has factors of the prediction layer
                self.prediction = family.prediction_layer(load, self.model)
        self.kernels, self.max_model_len = load.kernels, load.max_model_len
        self.parts, self.mapped_files = load.parts, load.weights.mapped_files
        limits = self.model.adapters.limits
        self.adapter_slots = limits.slots if limits else 0
        self._config, self._has_weights = load.config, isinstance(load.weights, StoredWeights)
        self.layout, self.runs = self.parts.layout()
        self.fingerprint = {
            "quantization": load.formats.weights or "",
            "kv_dtype": self.layout.dtype,
            "state_dtype": "+".join(sorted({state.dtype for state in self.layout.states})) or "none",
            "page_size": str(self.layout.page_size),
            PREDICTION_LAYER: "that of --speculative-config's mtp" if self.prediction else "",
            "layout": f"{'packed' if self.layout.packed else 'plain'}, {runs_digest(self.base_runs)}",
        }
        rules, tower = ImageTokens.of(load.config), self.model.tower
        self.residents = Residents(
            self.layout.groups, self.model.vocab_size, max_num_seqs, load.max_model_len, rules.placeholder
        )
        self._embeddings: Embeddings | None = None
        self.tower_info: TowerInfo | None = None
        if tower:
            dtype = self.kernels.dtype if self.kernels.traits.on_gpu else torch.float32
            self._embeddings = Embeddings(tower, load.max_image_tokens, dtype)
            self.tower_info = TowerInfo(
                tower.info.passes, self._embeddings.capacity, rules.bidirectional, tower.info.band
            )
        self._images = ImageSteps(rules, self.residents, self._embeddings, self.kernels.device)
        # numpy's zeros take host memory only as they are written.
        tables = np.zeros(self.residents.table_shape, np.int32)
        self._page_tables = PageTables(
            self.layout.groups.windows, torch.from_numpy(tables).to(self.kernels.device), self._images.offsets
        )

    def attach(self, pool: KVPool) -> None:
        if pool.layout != self.layout:
            raise ValueError("the pool was not made with this runner's layout")
        self.pool = pool
        self.parts.attach(pool)

    def detach(self) -> None:
        """Forgets the pool and all recorded passes. No step may run until the next `attach`."""
        del self.pool

    def refill(self, digest: str | None) -> None:
        """Takes the weights that `Reloader.check` has accepted for this digest. No step may run meanwhile."""
        stale = self.reloader.fill(digest)
        self.mapped_files = self.reloader.mapped_files
        if stale and (pool := getattr(self, "pool", None)):
            self.detach()
            self.attach(pool)

    def check_adapter(self, path: Path) -> None:
        """Raises DisaggError unless a step could load the adapter in this bundle. Any thread may call it."""
        has_tower = self.model.tower is not None
        self.model.adapters.check(path, self._config, has_tower=has_tower, has_weights=self._has_weights)

    @abstractmethod
    def launch(self, step: Step) -> Collect:
        """Starts a step, and returns a function that collects its outputs.

        That function waits until the step has written all its pages.
        """

    @abstractmethod
    def device_bytes(self) -> int:
        """Returns the GPU memory that the runner needs beside the pool: the weights, and room for a step."""

    def _begin(self, step: Step) -> Changes:
        """Does a step's copies, loads its adapters, and brings the records of the sequences up to date."""
        for slot, digest in step.adapter_loads:
            self.model.adapters.load(slot, find(digest))
        self.pool.copy(*step.copies)
        changes = self.residents.apply(step)
        if self.proposer:
            for resident in changes.ended:
                self.proposer.forget(resident)
        return changes

    def _propose(self, streams: Streams, outputs: list[SeqOutput]) -> None:
        """Puts the proposer's drafts into the streams' outputs, which their `Resident`s must have taken."""
        if not (self.proposer and streams.asked):
            return
        began, residents = time.perf_counter(), self.residents
        asked = {residents[sequence]: count for sequence, count in streams.asked.items()}
        proposed = self.proposer.propose(asked, streams.catch_up_seconds)
        share = (time.perf_counter() - began) / len(asked)
        for sequence, output in zip(streams.sequences, outputs, strict=False):
            if sequence in streams.asked:
                output.drafts, output.draft_seconds = proposed.get(residents[sequence], []), share
