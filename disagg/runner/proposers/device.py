"""The proposers that run on the device, within a step's graph. Every rank runs them alike."""

from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from cache_manager import CacheLayout, KVPool
from disagg.kernels.interface import Batch
from disagg.kernels.triton.lookup import look_up, store_tokens
from disagg.models.model import Model
from disagg.models.prediction import PredictionLayer
from disagg.protocol.speculation import MAX_DRAFTS, Speculation
from disagg.protocol.step import Step
from disagg.runner.cuda import DeviceQueue
from disagg.runner.residents import Residents


class DeviceProposer(ABC):
    """A source of drafts. `remember` and `propose` can be captured, and change nothing for padding."""

    max_passes: int  # a step has as many passes as its largest ask, up to this many
    reserved_bytes = 0  # the most that `attach` takes

    def attach(self, pool: KVPool) -> None:  # noqa: B027
        """Allocates what the proposer keeps beside the pool."""

    def begin(self, step: Step) -> None:  # noqa: B027
        """Follows a step's copies and set-ups, before any row runs."""

    @abstractmethod
    def remember(self, batch: Batch, hidden: Tensor, kept: Tensor) -> None:
        """Caches what later drafts need of a step's rows. It is called for every step."""

    @abstractmethod
    def propose(
        self, batch: Batch, lengths: Tensor, last: Tensor, asked: Tensor, passes: int
    ) -> tuple[Tensor, Tensor]:
        """Returns int32 counts [S] and drafts [S, width]: up to `asked` after each sequence's `last` draw.

        `batch` is the step's, and `lengths` are the sequences' after it, without the rejected drafts.
        """


class DeviceMtp(DeviceProposer):
    """Drafts with the checkpoint's multi-token-prediction layer, one pass for each draft.

    A pass runs for the whole batch, so there is nothing to save by stopping after an unlikely draft.
    """

    max_passes = MAX_DRAFTS

    def __init__(self, model: Model, layer: PredictionLayer) -> None:
        self._model, self._layer = model, layer

    def remember(self, batch: Batch, hidden: Tensor, kept: Tensor) -> None:
        self._layer.remember(batch, hidden, kept)

    def propose(
        self, batch: Batch, lengths: Tensor, last: Tensor, asked: Tensor, passes: int
    ) -> tuple[Tensor, Tensor]:
        count = len(asked)
        starts = torch.arange(count + 1, dtype=torch.int32, device=asked.device)
        offsets, adapters = (_of_streams(batch, each) for each in (batch.rotary_offsets, batch.adapters))
        one_row_each = replace(
            batch,
            sequences=starts[:count],
            starts=starts,
            longest=1,
            stepwise_rows=count,
            chunked=False,
            trial=None,
            rotary_offsets=offsets,
            adapters=adapters,
            images=None,
            last_visible=None,
        )
        hidden, tokens, drafts = self._layer.latest(batch.slots), last, []
        for done in range(passes):
            # A sequence that has all its drafts keeps its row, at position -1, where attention skips it.
            positions, lengths = torch.where(asked > done, lengths, -1), lengths + 1
            rows = replace(one_row_each, tokens=tokens, positions=positions, lengths=lengths)
            hidden = self._layer.predict(rows, hidden)
            drafts.append(tokens := self._model.logits(hidden, adapters).argmax(1).int())
        return asked, torch.stack(drafts, 1)


def _of_streams(batch: Batch, by_row: Tensor | None) -> Tensor | None:
    """Returns one entry for each sequence, from a tensor with the same entry for all of a sequence's rows."""
    return None if by_row is None else by_row.index_select(0, batch.starts[:-1].clamp(max=len(by_row) - 1))


class DeviceNgram(DeviceProposer):
    """Drafts by prompt lookup, and gives the same drafts as the host's `Ngram`.

    It keeps the token of each place in the pool's pages, so sequences that share a prefix share its tokens.
    """

    max_passes = 1
    _history: Tensor  # [pages, page size]

    def __init__(
        self, speculation: Speculation, device: DeviceQueue, layout: CacheLayout, residents: Residents
    ) -> None:
        self._speculation, self._device, self._residents = speculation, device, residents
        _, sequences, width = residents.table_shape
        # If pages take no memory, a pool has enough for two of the longest texts for each sequence.
        pages = device.total_bytes() // layout.page_bytes if layout.page_bytes else 2 * sequences * width
        self.reserved_bytes = 4 * pages * layout.page_size

    def attach(self, pool: KVPool) -> None:
        size = pool.num_pages, pool.layout.page_size
        self._history = torch.zeros(size, dtype=torch.int32, device=self._device.device)

    def begin(self, step: Step) -> None:
        history, upload = self._history, self._device.upload
        for source, destination in step.copies[0] if step.copies else ():
            history[destination].copy_(history[source])
        for item in step.inputs:
            if item.setup and item.start:  # the pages before `start` may have been pulled from a peer
                resident, size = self._residents[item.sequence], history.shape[1]
                tokens = np.array((resident.prompt + resident.output)[: item.start], np.int32)
                places = np.array(item.pages)[:, None] * size + np.arange(size)
                history.put_(upload(places.ravel()[: len(tokens)]), upload(tokens))

    def remember(self, batch: Batch, hidden: Tensor, kept: Tensor) -> None:
        store_tokens(self._history, batch)

    def propose(
        self, batch: Batch, lengths: Tensor, last: Tensor, asked: Tensor, passes: int
    ) -> tuple[Tensor, Tensor]:
        texts, speculation = (batch.page_table, lengths, last), self._speculation
        return look_up(self._history, *texts, asked, lookup=speculation.lookup, cautious=speculation.tune)
