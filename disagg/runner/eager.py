"""The runner for the native and the torch kernels. It runs one step at a time, and samples on the host."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cache_manager import KVPool
from disagg.kernels.interface import Batch
from disagg.kernels.native import NativeKernels
from disagg.kernels.native.replay import Replays
from disagg.protocol.step import DRAFT_ROWS, Choice, SeqOutput, Step
from disagg.runner.rows import Fields, Rows
from disagg.runner.runner import Collect, Runner
from disagg.runner.sampling.host import Distribution
from disagg.runner.sampling.rules import Pick

_LOGITS_AT_ONCE = 2**23  # bounds the logits in memory to 32 MiB, however many rows are scored
_STEP_BYTES = 2 << 30


class EagerRunner(Runner):
    depth = 1
    _replays: Replays | None = None

    def attach(self, pool: KVPool) -> None:
        super().attach(pool)
        if isinstance(self.kernels, NativeKernels) and self.model.ranks.size == 1:
            self._replays = Replays(self.kernels, self.model.forward, self.model.vocab_size)

    def device_bytes(self) -> int:
        return torch.cuda.memory_reserved(self.kernels.device) + _STEP_BYTES

    @torch.inference_mode()
    def launch(self, step: Step) -> Collect:
        if on_card := self.kernels.device.type == "cuda":
            torch.cuda.set_device(self.kernels.device)  # a new thread's current device is GPU 0
        rows = self._begin(step)
        outputs = self._compute(rows) if step.inputs else []
        if on_card:  # a peer may read the pages as soon as this returns
            torch.cuda.current_stream(self.kernels.device).synchronize()
        return lambda: outputs

    def upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self.kernels.device)

    def read(self, tensor: Tensor) -> list[Any]:
        return tensor.tolist()

    def batch(self, fields: Fields) -> Batch:
        # Rounding the table's width to a power of two keeps the number of recorded passes (`Replays`) small.
        pages = 1 << (fields.length // self.layout.page_size).bit_length()
        shape, tables = fields.shape, self._page_tables.narrowed(pages)
        return shape.view(self.upload(shape.pack(fields)), tables, drafts=fields.drafts)

    def _compute(self, rows: Rows) -> list[SeqOutput]:
        places, pages = self.upload(rows.page_writes)
        self._page_tables.tensor.put_(places.long(), pages)
        # Keyed by row, since the samples of a shared prompt read one row.
        picks_of: dict[int, list[Pick]] = {}
        for row, pick in zip(rows.picked_rows, rows.picks, strict=True):
            picks_of.setdefault(row, []).append(pick)
        every_row = len(picks_of) == len(rows.fields.tokens)
        wanted = None if every_row else self.upload(np.array([*picks_of], np.int32))
        if self._replays and every_row and len(picks_of) <= DRAFT_ROWS:
            picked = hidden = self._replays.forward(self.batch(rows.fields))
        elif self.proposer and self.proposer.reads_hidden:
            hidden = self.model.forward(self.batch(rows.fields))
            picked = hidden if wanted is None else hidden.index_select(0, wanted)
        else:
            picked = hidden = self.model.forward(self.batch(rows.fields), wanted)
        outputs = rows.outputs(self._choose(picked, [*picks_of.values()]))
        if rows.fields.drafts:
            self._apply_accepted(rows, outputs)
        if self._proposes(rows):
            self._propose(rows, outputs, hidden)
        return outputs

    def _choose(self, hidden: Tensor, picks: list[list[Pick]]) -> list[Choice]:
        """Returns a choice for each pick. `picks` has a list for each row of `hidden`.

        A sequence's picks after a rejected draft get a placeholder, so its penalties never count that draft.
        """
        choices: list[Choice] = []
        at_once, rejected = max(1, _LOGITS_AT_ONCE // self.model.vocab_size), -1
        for first in range(0, len(picks), at_once):
            block = self.model.logits(hidden[first : first + at_once]).cpu().numpy()
            for logits, own in zip(block, picks[first : first + at_once], strict=True):
                if own[0].index == rejected:
                    choices.append(choices[-1])
                    continue
                distribution = Distribution(logits)
                for pick in own:
                    choices.append(choice := distribution.choose(pick))
                    self.rows.latest[pick.index] = choice.token
                    if pick.draft not in (None, choice.token):
                        rejected = pick.index
        return choices
