"""The runner for the native and the torch kernels. It runs one step at a time, and samples on the host."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cache_manager import KVPool
from disagg.kernels.interface import Batch
from disagg.kernels.native import NativeKernels
from disagg.protocol.step import DRAFT_ROWS, SampleRequest, SeqOutput, Step, Streams
from disagg.runner.image_steps import Overlay
from disagg.runner.replays import Indices, Replays
from disagg.runner.residents import Resident
from disagg.runner.rows import Fields
from disagg.runner.runner import Collect, Runner
from disagg.runner.sampling.host import Distribution, Pick, count_output

_LOGITS_AT_ONCE = 2**23  # bounds the logits in memory to 32 MiB, however many rows are scored
_STEP_BYTES = 2 << 30


@dataclass(slots=True)
class _Span:
    """One sequence's rows in a step."""

    resident: Resident
    start: int
    tokens: list[int]
    requests: list[SampleRequest]
    stream: bool = False  # the tokens are the last draw and then drafts


class EagerRunner(Runner):
    depth = 1
    _replays: Replays | None = None

    def attach(self, pool: KVPool) -> None:
        super().attach(pool)
        if isinstance(self.kernels, NativeKernels) and self.model.ranks.size == 1:
            self._replays = Replays(self.kernels, self.model, self._page_tables)

    def detach(self) -> None:
        super().detach()
        self._replays = None

    def device_bytes(self) -> int:
        return torch.cuda.memory_reserved(self.kernels.device) + _STEP_BYTES

    @torch.inference_mode()
    def launch(self, step: Step) -> Collect:
        if on_card := self.kernels.device.type == "cuda":
            torch.cuda.set_device(self.kernels.device)  # a new thread's current device is GPU 0
        changes = self._begin(step)
        step, overlay = self._images.prepare(step, changes.started, self.upload)
        if changes.page_writes.size:
            places, pages = self.upload(changes.page_writes)
            self._page_tables.tensor.put_(places.long(), pages)
        spans = self._stream_spans(step.streams)
        spans += [_Span(self.residents[i.sequence], i.start, i.tokens, i.requests) for i in step.inputs]
        outputs = self._compute(spans, overlay) if spans else []
        self._propose(step.streams, outputs)
        if on_card:  # a peer may read the pages as soon as this returns
            torch.cuda.current_stream(self.kernels.device).synchronize()
        return lambda: outputs

    def upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self.kernels.device)

    def batch(self, fields: Fields, adapters: Indices | None = None) -> Batch:
        """Returns the batch of `fields` on the device. `adapters` has the slot of each row's adapter."""
        shape, tables = fields.shape, self._page_tables.narrowed(self._table_width(fields))
        slots = None if adapters is None else self.upload(adapters)
        return shape.view(self.upload(shape.pack(fields)), tables, drafts=fields.drafts, adapters=slots)

    def _table_width(self, fields: Fields) -> int:
        """Returns the width of a batch's page tables: a power of two, so that few passes need recording."""
        return 1 << (fields.length // self.layout.page_size).bit_length()

    def _stream_spans(self, streams: Streams) -> list[_Span]:
        spans = []
        for sequence in streams.sequences:
            resident = self.residents[sequence]
            tokens = [resident.output[-1], *streams.drafts.get(sequence, ())]
            if resident.length + len(tokens) + streams.asked.get(sequence, 0) > resident.room:
                raise ValueError(f"a stream's rows do not fit the {resident.room} positions that it has")
            masks = streams.masks.get(sequence) or [b""] * len(tokens)
            requests = [SampleRequest(row, resident.sample, mask=mask) for row, mask in enumerate(masks)]
            spans.append(_Span(resident, resident.length, tokens, requests, stream=True))
        if streams.drafts and sum(len(span.tokens) for span in spans) > DRAFT_ROWS:
            raise ValueError(f"the streams of a step with drafts have more than {DRAFT_ROWS} rows")
        return spans

    def _compute(self, spans: list[_Span], overlay: Overlay | None) -> list[SeqOutput]:
        fields = Fields()
        picked: dict[int, None] = {}  # the rows that need logits; a shared prompt's samples read one row
        for span in spans:
            resident, first = span.resident, len(fields.tokens)
            answer, drafts = span.start >= resident.num_prompt, span.stream and len(span.tokens) > 1
            fields.add(resident.index, resident.slot, span.start, span.tokens, answer=answer, drafts=drafts)
            picked |= {first + request.row: None for request in span.requests}
        wanted = None if len(picked) == len(fields.tokens) else np.array([*picked], np.int32)
        adapters = self._adapters(spans, fields)
        # The multi-token-prediction layer needs every row's hidden state, also of rows without logits.
        hidden = self._forward(fields, adapters, None if self.prediction else wanted, overlay)
        logits = self._logits(
            hidden[self.upload(wanted)] if self.prediction and wanted is not None else hidden,
            None if adapters is None else self.upload(adapters if wanted is None else adapters[wanted]),
        )
        outputs = [_sample(span, logits) for span in spans]
        kept = [output.computed - span.start for span, output in zip(spans, outputs, strict=True)]
        if fields.drafts and self.layout.states:
            self._advance_slots(spans, fields.starts, kept)
        if self.prediction:
            batch = self.batch(fields, adapters)
            batch = overlay.on(batch) if overlay else batch
            self.prediction.remember(batch, hidden, self.upload(np.array(kept, np.int32)))
        return outputs

    def _forward(
        self, fields: Fields, adapters: Indices | None, wanted: Indices | None, overlay: Overlay | None
    ) -> Tensor:
        """Returns the hidden states of the `wanted` rows, from a replay of recorded kernel calls if it can.

        A replay's result lies in a buffer that the next step overwrites.
        """
        if self._replays and not overlay:
            hidden = self._replays.forward(fields, self._table_width(fields), adapters, wanted)
            if hidden is not None:
                return hidden
        batch, rows = self.batch(fields, adapters), None if wanted is None else self.upload(wanted)
        return self.model.forward(overlay.on(batch) if overlay else batch, rows)

    def _adapters(self, spans: list[_Span], fields: Fields) -> Indices | None:
        """Returns the slot of each row's adapter, or None if none of the `spans` has one."""
        slots = [span.resident.adapter for span in spans]
        return np.array(slots, np.int32).repeat(np.diff(fields.starts)) if any(slots) else None

    def _logits(self, hidden: Tensor, slots: Tensor | None) -> Iterator[NDArray[np.float32]]:
        """Yields each row's logits under the adapter in its slot. It computes a block of rows at a time."""
        at_once = max(1, _LOGITS_AT_ONCE // self.model.vocab_size)
        if hidden.shape[0] <= at_once:  # the usual case, which is spared the time of torch's slicing
            yield from self.model.logits(hidden, slots).cpu().numpy()
            return
        for first in range(0, len(hidden), at_once):
            block = slice(first, first + at_once)
            yield from self._logits(hidden[block], None if slots is None else slots[block])

    def _advance_slots(self, spans: list[_Span], firsts: list[int], kept: list[int]) -> None:
        """Applies the rows that a stream with drafts kept to its slot, which the forward pass only read."""
        accepted = Fields()
        rows: list[int] = []
        drafted = []
        for span, first, count in zip(spans, firsts, kept, strict=False):
            if span.stream and len(span.tokens) > 1:
                accepted.add(span.resident.index, span.resident.slot, span.start, span.tokens[:count])
                rows += range(first, first + count)
                drafted.append(span)
        batch = self.batch(accepted, self._adapters(drafted, accepted))
        self.model.stack.apply_accepted(batch, self.upload(np.array(rows)))


def _sample(span: _Span, logits: Iterator[NDArray[np.float32]]) -> SeqOutput:
    """Answers a span's requests, and takes the logits of each row that has any from `logits`.

    This is where the host accepts drafts: a stream keeps a row only if the row before it drew its token.
    """
    resident, output = span.resident, SeqOutput(span.start + len(span.tokens))
    rules, row = resident.rules, -1
    for request in span.requests:
        if request.row != row:
            row, scores = request.row, next(logits)
            if span.stream and output.drawn and output.drawn[-1].token != span.tokens[row]:
                output.computed = min(output.computed, span.start + row)
            if span.start + row >= output.computed:
                continue
            if span.stream and rules.penalties:
                count_output(rules, span.tokens[row])
            distribution = Distribution(scores)
        pick = Pick(rules, span.start + row + 1, request.sample, request.token, request.mask)
        (output.drawn if request.token is None else output.scored).append(distribution.choose(pick))
    resident.take(output)
    return output
