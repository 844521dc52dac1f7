"""Chooses tokens from logits on the device, with kernels that one CUDA graph can replay for any requests.

A row's results have the same bits whatever other rows are sampled with it: every sum is of integers, or in an
order that depends only on the vocabulary's size.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from disagg.kernels.sampling import Picks, result_width
from disagg.kernels.triton.adjust import adjust, count
from disagg.kernels.triton.draw import draw
from disagg.kernels.triton.logprobs import report
from disagg.kernels.triton.nucleus import find_floors
from disagg.kernels.triton.picks import LogitRows
from disagg.runner.cuda import DeviceQueue
from disagg.runner.sampling.table import Entry, SettingsTable


class DeviceSampler:
    """A sampler that keeps each sequence's settings and penalty counts on the device.

    `choose` and `count` read only device tensors, launch the same kernels whatever the settings, and never
    wait. So a graph can hold them. A call whose picks are all padding changes nothing.
    """

    def __init__(self, device: DeviceQueue, vocab_size: int, max_num_seqs: int, max_model_len: int) -> None:
        self._table, self._vocab_size = (
            SettingsTable(device, vocab_size, max_num_seqs, max_model_len),
            vocab_size,
        )
        # The most device memory that sequences can hold at once. The scratch of `choose` is not included.
        self.reserved_bytes = self._table.reserved_bytes

    def update(self, ended: Sequence[Entry], started: Sequence[Entry]) -> None:
        """Drops the settings of the `ended` sequences, and uploads those of the `started` ones."""
        self._table.update(ended, started)

    def choose(self, logits: Tensor, picks: Picks, masks: Tensor, out: Tensor | None = None) -> Tensor:
        """Draws or scores a token for each row, and returns int32 [rows, columns] for `read_choices`.

        `logits` is fp32 [rows, vocabulary], and is not changed. `masks` is uint8 [masks, bytes], each row as
        `SampleRequest.mask`. The results go into `out`, if it is given. All three may have gaps between rows.
        `out` must have the `result_width` that the rows' settings need.
        """
        if out is None:
            out = logits.new_empty(len(logits), result_width(wide=True), dtype=torch.int32)
        batch = LogitRows(logits, picks, self._table.settings)
        adjusted = adjust(batch, masks)
        floors = find_floors(batch, adjusted)
        report(batch, adjusted, floors, draw(batch, adjusted, floors), out)
        return out

    def count(self, picks: Picks, kept: Tensor | None) -> None:
        """Adds the input tokens of the streams' kept rows to the penalty counts, after `choose`.

        `kept` has an entry for each pick, which is nonzero if the row was kept. None means that all were.
        """
        count(self._table.settings, picks, kept, self._vocab_size, self._table.max_carries)
