"""Decides which forward passes of the native kernels are recorded, and gives a recording each step's values.

A step streams the weights through the CPU's caches, so the Python between two steps runs with cold caches. A
call into torch then takes tens of microseconds. So a replayed pass is filled and checked with numpy alone.
"""

from collections import deque
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from disagg.kernels.interface import Batch
from disagg.kernels.native import NativeKernels
from disagg.kernels.native.checks import span_starts
from disagg.kernels.native.replay import Recorder, Recording, Watch
from disagg.models.model import Model
from disagg.runner.rows import Fields, PageTables

_MAX_RECORDINGS = 256
# Python is under 2% of a step with more rows than this, and a recording's buffers are never freed.
_MAX_ROWS = 512
# Recording a pass costs more than running it, and the sizes (`_Form`) of a batch with prompts seldom repeat.
# So such a batch is recorded only if one of this many recent unrecorded ones had the same sizes.
_RECENT_PROMPTS = 16

Indices = NDArray[np.int32]


class _Form(NamedTuple):
    """The sizes of a forward pass. Passes of one form share a recording, as they would a CUDA graph."""

    rows: int
    sequences: int
    spans: int  # how many runs of one sequence's rows the attention kernel divides the batch into
    pages: int  # the number of entries in each sequence's row of a page table
    drafts: bool
    adapters: bool
    wanted: int | None  # how many rows' hidden states the pass returns, or None if it returns every row's

    @property
    def kind(self) -> tuple[bool, bool, bool, bool]:
        """The facts that decide which calls the pass makes, and so whether it can be replayed."""
        return self.drafts, self.adapters, self.wanted != 0, self.wanted is None


class _Inputs:
    """A batch and its wanted rows, which can be overwritten with those of another pass of the same form."""

    def __init__(
        self, fields: Fields, tables: PageTables, adapters: Indices | None, wanted: Indices | None
    ) -> None:
        self._shape, self._flat = fields.shape, fields.shape.pack(fields)
        self._adapters, self._wanted = adapters, wanted
        self.rows = None if wanted is None else torch.from_numpy(wanted)
        self.batch: Batch = self._shape.view(
            torch.from_numpy(self._flat),
            tables,
            drafts=fields.drafts,
            adapters=None if adapters is None else torch.from_numpy(adapters),
        )
        # Each pair has a table of the batch, and the runner's table from which its rows are taken.
        tensors = zip((self.batch.page_table, *self.batch.window_tables.values()), tables.tensor, strict=True)
        self._page_tables = [(of_batch.numpy(), of_runner.numpy()) for of_batch, of_runner in tensors]
        self._rotary_offsets = None
        if self.batch.rotary_offsets is not None and tables.rotary_offsets is not None:
            self._rotary_offsets = self.batch.rotary_offsets.numpy(), tables.rotary_offsets.numpy()

    def overwrite(self, fields: Fields, adapters: Indices | None, wanted: Indices | None) -> None:
        self._shape.fill(self._flat, fields)
        for of_batch, of_runner in self._page_tables:
            of_batch[:] = of_runner[fields.indices]
        if self._rotary_offsets:
            of_batch, of_runner = self._rotary_offsets
            of_batch[:] = of_runner[[fields.indices[sequence] for sequence in fields.sequences]]
        for kept, new in (self._adapters, adapters), (self._wanted, wanted):
            if kept is not None and new is not None:
                kept[:] = new


class Replays:
    """The recorded forward passes of one model on one cache pool, with one recording for each `_Form`.

    A forward pass in which torch computes anything is never replayed.
    """

    def __init__(self, kernels: NativeKernels, model: Model, tables: PageTables) -> None:
        self._recorder, self._tables = Recorder(kernels, model.forward, model.vocab_size), tables
        self._recordings: dict[_Form, tuple[_Inputs, Recording]] = {}  # the least recently used first
        self._recent_prompts: deque[_Form] = deque(maxlen=_RECENT_PROMPTS)
        self._replayable: dict[tuple[bool, ...], bool] = {}  # by `_Form.kind`

    def forward(
        self, fields: Fields, pages: int, adapters: Indices | None, wanted: Indices | None
    ) -> Tensor | None:
        """Runs a pass and returns the result for its `wanted` rows, which is valid until the next pass.

        `pages` is the width to give the page tables, and `adapters` has each row's slot. If the pass is
        neither replayed nor worth recording, nothing runs and the result is None.
        """
        form = _Form(
            len(fields.tokens),
            len(fields.indices),
            len(span_starts(fields.starts)),
            pages,
            fields.drafts,
            adapters is not None,
            None if wanted is None else len(wanted),
        )
        if found := self._recordings.pop(form, None):
            inputs, recording = self._recordings[form] = found
            inputs.overwrite(fields, adapters, wanted)
            return recording.replay()
        if not self._is_worth_recording(form, has_prompts=fields.shape.chunked):
            return None
        inputs = _Inputs(fields, self._tables.narrowed(pages), adapters, wanted)
        if form.kind in self._replayable:
            recording = self._recorder.record(inputs.batch, inputs.rows)
        else:
            with Watch() as watch:  # `Watch` is slow, so it is used once for each kind
                recording = self._recorder.record(inputs.batch, inputs.rows)
            self._replayable[form.kind] = not watch.torch_computed
        if self._replayable[form.kind]:
            if len(self._recordings) == _MAX_RECORDINGS:
                del self._recordings[next(iter(self._recordings))]
            self._recordings[form] = inputs, recording
        return recording.result

    def _is_worth_recording(self, form: _Form, *, has_prompts: bool) -> bool:
        """Returns whether to record a pass that has no recording. It remembers a new form with prompts."""
        if form.rows > _MAX_ROWS or not self._replayable.get(form.kind, True):
            return False
        if not has_prompts or form in self._recent_prompts:
            return True
        self._recent_prompts.append(form)
        return False
