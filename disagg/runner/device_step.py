"""The device's share of a step: all that happens between one upload and one download.

Nothing here waits for the device or branches on a tensor's values, and the kernels that are launched depend
only on the step's `Form`. So a CUDA graph can hold all of it.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from disagg.kernels.interface import Batch
from disagg.kernels.sampling import Picks, Result
from disagg.kernels.triton.streams import TABLE_WIDTH, accept, keep_drafts, resolve
from disagg.models.model import Model
from disagg.protocol.step import DRAFT_ROWS
from disagg.runner.packing import Form, mask_words
from disagg.runner.proposers.device import DeviceProposer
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
        # A multiple of 4 picks is 16 bytes of each of their fields, so every block's fields are aligned.
        self.picks_at_once = 4 * max(1, min(_LOGITS_AT_ONCE // model.vocab_size // 4, max_num_seqs))

    def whole(self, form: Form, upload: Tensor) -> Tensor:
        """Runs a step, and returns its download, which `Packed.outputs` describes."""
        fields = _fields(form, upload)
        resolve(upload, self.table, self._page_tables.tensor, fields)
        batch = self._batch(form, upload)
        return self._finish(form, upload, fields, batch, self._model.forward(batch))

    def forward(self, form: Form, upload: Tensor) -> Tensor:
        """Runs the first part of a step, and returns every row's hidden state. It reads no pick."""
        resolve(upload, self.table, self._page_tables.tensor, _fields(form, upload))
        return self._model.forward(self._batch(form, upload))

    def finish(self, form: Form, upload: Tensor, hidden: Tensor) -> Tensor:
        """Runs the rest of a step after `forward`, and returns its download."""
        return self._finish(form, upload, _fields(form, upload), self._batch(form, upload), hidden)

    def proposal(self, form: Form, upload: Tensor) -> Callable[[], Tensor]:
        """Returns a function that runs only the proposer's passes, so that they can be timed on padding."""
        proposer, batch, zeros = self._proposer, self._batch(form, upload), _fields(form, upload)["asked"]
        assert proposer
        return lambda: proposer.propose(batch, zeros, zeros, zeros, form.passes)[1]

    def _batch(self, form: Form, upload: Tensor) -> Batch:
        return form.shape.view(upload, self._page_tables, drafts=form.verifies)

    def _finish(
        self, form: Form, upload: Tensor, fields: dict[str, Tensor], batch: Batch, hidden: Tensor
    ) -> Tensor:
        picked, positions, tokens = hidden, batch.positions, batch.tokens
        if form.picks is not None:
            picked, positions, tokens = (
                each.index_select(0, fields["picked"]) for each in (hidden, positions, tokens)
            )
        residents, samples, given, masks, counted = (
            fields[name] for name in ("residents", "samples", "given", "masks", "counted")
        )
        picks = Picks(residents, positions + 1, samples, given, masks, tokens, counted)
        results = self._choose(form, picked, picks, upload[form.places()["tail"].start :])

        accepted = accept(
            self.table, batch, fields["indices"], results[:, Result.TOKEN], fields["last_picks"]
        )
        if rows := min(form.num_picks, form.shape.stepwise_rows):  # the streams' picks are among these
            is_kept = accepted.is_kept[:rows] if form.verifies else None
            self._sampler.count(Picks(*(field[:rows] for field in picks)), is_kept)
        if form.verifies:
            self._model.stack.apply_accepted(
                replace(batch, starts=accepted.starts, chunked=False, trial=None), accepted.rows
            )

        download = [results[: form.num_picks].flatten(), accepted.kept, accepted.computed]
        if self._proposer:
            self._proposer.remember(batch, hidden, accepted.kept)
            if form.passes:
                counts, drafts = self._proposer.propose(
                    batch, accepted.computed, accepted.last, fields["asked"], form.passes
                )
                keep_drafts(self.table, fields["indices"], drafts, counts)
                download += counts, drafts.flatten()
        return torch.cat(download)

    def _choose(self, form: Form, hidden: Tensor, picks: Picks, tail: Tensor) -> Tensor:
        """Returns the sampler's results for each row of `hidden`. `tail` starts with the masks."""
        words = mask_words(self._model.vocab_size)
        masks = tail[: len(tail) // words * words].view(-1, words).view(torch.uint8)
        results = tail.new_empty(max(1, len(hidden)), Result.WIDTH)
        # The sampler needs all of a stream's rows in one block.
        at_once = max(self.picks_at_once, DRAFT_ROWS) if form.verifies else self.picks_at_once
        for first in range(0, len(hidden), at_once):
            block = slice(first, first + at_once)
            own = Picks(*(field[block] for field in picks))
            self._sampler.choose(self._model.logits(hidden[block]), own, masks, out=results[block])
        return results


def _fields(form: Form, upload: Tensor) -> dict[str, Tensor]:
    return {name: upload[place] for name, place in form.places().items()}
