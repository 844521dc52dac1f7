"""The device's share of a step: all that happens between one upload and one download.

Nothing here waits for the device or branches on a tensor's values, and the kernels that are launched depend
only on the step's `Form`. So a CUDA graph can hold all of it.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from disagg.kernels.interface import Batch
from disagg.kernels.sampling import Picks, Result, result_width
from disagg.kernels.triton.streams import (
    ADAPTER_COLUMN,
    TABLE_WIDTH,
    accept,
    adapters_of_rows,
    keep_drafts,
    resolve,
)
from disagg.models.model import Model
from disagg.protocol.step import DRAFT_ROWS
from disagg.runner.image_steps import Overlay, Upload
from disagg.runner.packing import Form, mask_words
from disagg.runner.proposers.device import DeviceProposer
from disagg.runner.residents import Resident
from disagg.runner.rows import PageTables
from disagg.runner.sampling.device import DeviceSampler

_LOGITS_AT_ONCE = 2**26  # bounds the logits in memory to 256 MiB, however many rows are scored


class DeviceStep:
    """Queues the kernels of a step. In every method, `upload` is the `Packer`'s buffer, on the device."""

    def __init__(
        self, model: Model, page_tables: PageTables, sampler: DeviceSampler, proposer: DeviceProposer | None
    ) -> None:
        self._model, self._page_tables, self._sampler, self._proposer = model, page_tables, sampler, proposer
        max_num_seqs = page_tables.tensor.shape[1]
        self.table = page_tables.tensor.new_zeros(max_num_seqs, TABLE_WIDTH)
        # A multiple of 4 picks starts every block at a multiple of 16 bytes, for Triton.
        self.picks_at_once = 4 * max(1, min(_LOGITS_AT_ONCE // model.vocab_size // 4, max_num_seqs))

    def set_adapters(self, started: list[Resident], upload: Upload) -> None:
        """Queues the write of new sequences' adapters to the table, behind the steps that are in flight."""
        if started and self._model.adapters.limits:
            entries = [(each.index * TABLE_WIDTH + ADAPTER_COLUMN, each.adapter) for each in started]
            places, slots = upload(np.array([*zip(*entries, strict=True)], np.int32))
            self.table.put_(places.long(), slots)

    def whole(self, form: Form, upload: Tensor, overlay: Overlay | None = None) -> Tensor:
        """Runs a step, and returns its download, which `Packed.outputs` describes."""
        resolve(upload, self.table, self._page_tables.tensor, _fields(form, upload))
        batch = self._batch(form, upload)
        if overlay:
            batch = overlay.on(batch)
        return self._finish(form, upload, batch, self._model.forward(batch))

    def forward(self, form: Form, upload: Tensor, out: Tensor) -> Tensor:
        """Runs the first part of a step, and returns every row's hidden state in the first rows of `out`."""
        resolve(upload, self.table, self._page_tables.tensor, _fields(form, upload))
        return out[: form.shape.rows].copy_(self._model.forward(self._batch(form, upload)))

    def finish(self, form: Form, upload: Tensor, hidden: Tensor) -> Tensor:
        """Runs the rest of a step after `forward`, and returns its download."""
        return self._finish(form, upload, self._batch(form, upload), hidden)

    def proposal(self, form: Form, upload: Tensor) -> Callable[[], Tensor]:
        """Returns a function that runs only the proposer's passes, so that they can be timed on padding."""
        proposer, batch, zeros = self._proposer, self._batch(form, upload), _fields(form, upload)["asked"]
        assert proposer
        return lambda: proposer.propose(batch, zeros, zeros, zeros, form.passes)[1]

    def _batch(self, form: Form, upload: Tensor) -> Batch:
        batch = form.shape.view(upload, self._page_tables, drafts=form.verifies)
        if not self._model.adapters.limits:
            return batch
        # A step without adapters takes the same kernels, so that one graph serves any mix of them.
        indices = upload[form.places()["indices"]]
        return replace(batch, adapters=adapters_of_rows(self.table, batch, indices))

    def _finish(self, form: Form, upload: Tensor, batch: Batch, hidden: Tensor) -> Tensor:
        fields = _fields(form, upload)
        picks, indices = _picks(form, fields), fields["indices"]
        adapters = None if batch.adapters is None else _picked(form, fields, batch.adapters)
        results = self._choose(
            form, _picked(form, fields, hidden), adapters, picks, upload[form.places()["tail"].start :]
        )

        accepted = accept(self.table, batch, indices, results[:, Result.TOKEN], fields["last_picks"])
        if rows := min(form.num_picks, form.shape.stepwise_rows):  # the streams' picks are among these
            is_kept = accepted.is_kept[:rows] if form.verifies else None
            self._sampler.count(Picks(*(field[:rows] for field in picks)), is_kept)
        if form.verifies:
            adapters = None if batch.adapters is None else batch.adapters.index_select(0, accepted.rows)
            kept_rows = replace(batch, starts=accepted.starts, chunked=False, trial=None, adapters=adapters)
            self._model.stack.apply_accepted(kept_rows, accepted.rows)

        download = [results[: form.num_picks].flatten(), accepted.kept, accepted.computed]
        if self._proposer:
            self._proposer.remember(batch, hidden, accepted.kept)
        if self._proposer and form.passes:
            lengths, last = accepted.computed, accepted.last
            counts, drafts = self._proposer.propose(batch, lengths, last, fields["asked"], form.passes)
            keep_drafts(self.table, indices, drafts, counts)
            download += counts, drafts.flatten()
        return torch.cat(download)

    def _choose(
        self, form: Form, hidden: Tensor, adapters: Tensor | None, picks: Picks, tail: Tensor
    ) -> Tensor:
        """Returns the sampler's results for each row of `hidden`. `tail` starts with the masks."""
        words = mask_words(self._model.vocab_size)
        masks = tail[: len(tail) // words * words].view(-1, words).view(torch.uint8)
        results = tail.new_empty(max(1, len(hidden)), result_width(form.wide))
        # The sampler needs all of a stream's rows in one block.
        at_once = max(self.picks_at_once, DRAFT_ROWS) if form.verifies else self.picks_at_once
        for first in range(0, len(hidden), at_once):
            block = slice(first, first + at_once)
            own = Picks(*(field[block] for field in picks))
            logits = self._model.logits(hidden[block], None if adapters is None else adapters[block])
            self._sampler.choose(logits, own, masks, out=results[block])
            del logits  # or the next block's would lie beside them
        return results


def _fields(form: Form, upload: Tensor) -> dict[str, Tensor]:
    return {name: upload[place] for name, place in form.places().items()}


def _picked(form: Form, fields: dict[str, Tensor], by_row: Tensor) -> Tensor:
    """Returns each pick's entry of a tensor that has one for each row of the batch."""
    return by_row if form.picks is None else by_row.index_select(0, fields["picked"])


def _picks(form: Form, fields: dict[str, Tensor]) -> Picks:
    return Picks(
        positions=_picked(form, fields, fields["positions"]) + 1,
        tokens=_picked(form, fields, fields["tokens"]),
        **{name: fields[name] for name in ("residents", "samples", "given", "masks", "counted")},
    )
