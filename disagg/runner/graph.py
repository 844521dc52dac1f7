"""The runner for the Triton kernels. It queues a step's work, mostly as a CUDA graph, and waits once."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cache_manager import KVPool
from disagg.kernels.interface import Batch
from disagg.kernels.triton import TritonKernels
from disagg.models.loader import Loader
from disagg.protocol.sampling_params import MAX_LOGPROBS, SamplingParams
from disagg.protocol.speculation import Speculation
from disagg.protocol.step import Choice, SeqOutput, SeqSetup, Step
from disagg.runner.cuda import Cuda, DeviceQueue
from disagg.runner.rows import Fields, Rows, Shape
from disagg.runner.runner import Collect, Runner
from disagg.runner.sampling.device import DeviceSampler
from disagg.runner.sampling.rules import Pick, Rules
from disagg.runner.shapes import graph_shapes, smallest_holding
from linear_attn.triton.parts import INTERPRETED

_LOGITS_AT_ONCE = 2**26  # bounds the logits in memory to 256 MiB, however many rows are scored


class GraphRunner(Runner):
    """A runner that can launch a step before the host has read the tokens that the previous step draws.

    A step with drafts or a proposer is the exception: `launch` waits for its draws, because the rest of that
    step depends on them.
    """

    depth = 2
    kernels: TritonKernels

    def __init__(
        self,
        load: Loader,
        max_num_seqs: int,
        speculation: Speculation | None = None,
        *,
        graphs: bool,
        max_prefill_tokens: int,
    ) -> None:
        super().__init__(load, max_num_seqs, speculation)
        device = self.kernels.device
        self._device = (Cuda if device.type == "cuda" else DeviceQueue)(device)
        self._device.enter()
        self._sampler = DeviceSampler(self._device, self.model.vocab_size, max_num_seqs)
        self._picks_at_once = max(1, min(_LOGITS_AT_ONCE // self.model.vocab_size, 4 * max_num_seqs))
        rows = max_prefill_tokens + max_num_seqs
        largest = Shape(max_prefill_tokens + 1, rows, max_num_seqs, rows, True)
        self._shapes = graph_shapes(max_num_seqs, largest.rows) if graphs else []
        sizes = [len(shape.pack(None)) for shape in self._shapes]
        self._inputs = self._page_tables.tensor.new_zeros(max(sizes, default=0))
        self._graphs: dict[Shape, Callable[[], Tensor]] = {}
        self._working_bytes = 0
        if device.type != "cpu":  # the interpreter compiles nothing, and the host's memory is not budgeted
            self._working_bytes = self._device.peak_bytes(functools.partial(self._rehearse, largest))

    def device_bytes(self) -> int:
        kept = self.kernels.weight_bytes + self._sampler.counts.nbytes + self._page_tables.tensor.nbytes
        # A further 50% covers the graphs' own activations, and memory that torch has cached but cannot reuse.
        return kept + self._working_bytes * 3 // 2

    @torch.inference_mode()
    def _rehearse(self, largest: Shape) -> None:
        """Runs the largest step with the costliest sampling, on a batch of padding.

        The caller measures the peak memory of this run, which also compiles the kernels.
        """
        self.parts.attach(KVPool(self.layout, *[1] * len(self.runs), device=self.kernels.device))
        hidden = self._forward(largest, self._device.upload(largest.pack(None)))
        count, vocab_size = min(self._picks_at_once, largest.rows), self.model.vocab_size
        for top_k in (0, vocab_size - 1):
            params = SamplingParams(top_k=top_k, top_p=0.5, presence_penalty=1, logprobs=MAX_LOGPROBS)
            pick = Pick(Rules(SeqSetup(params, 0), vocab_size), 0, 0, mask=b"\xff" * -(-vocab_size // 8))
            self._sampler.choose(self.model.logits(hidden[:count]), [pick] * count)
        if not INTERPRETED:
            self._compile_tiles(largest, hidden[:count])
        if self.speculation:  # applying accepted drafts uses kernel variants that no step compiles
            shape = Shape(longest=2, rows=2, sequences=1, stepwise_rows=2, chunked=False)
            accepted = shape.view(self.upload(shape.pack(None)), self._page_tables, drafts=False)
            self.model.stack.apply_accepted(accepted, self.upload(np.arange(shape.rows)))

    def _compile_tiles(self, largest: Shape, hidden: Tensor) -> None:
        """Runs each size of matmul that no graph covers, so that no request waits for a kernel to compile."""
        graphed = max((shape.rows for shape in self._shapes), default=0)
        for rows in (1 << power for power in range(largest.rows.bit_length())):
            self.model.logits(hidden[:rows])
            if rows > graphed:
                shape = Shape(rows, rows, 1, 1, rows > 1)
                self._forward(shape, self._device.upload(shape.pack(None)))

    @torch.inference_mode()
    def attach(self, pool: KVPool) -> None:
        super().attach(pool)
        self._device.enter()
        # The largest shapes are captured first, so that the other graphs fit in the memory that those free.
        for shape in sorted(self._shapes, key=lambda shape: -shape.rows):
            self._load(shape, None)
            self._graphs[shape] = self._device.record(functools.partial(self._forward, shape, self._inputs))

    @torch.inference_mode()
    def launch(self, step: Step) -> Collect:
        self._device.enter()
        rows = self._begin(step)
        if not step.inputs:
            return functools.partial(_after, self._device.fence(), list)
        hidden = self._hidden(rows)
        reads = self._sample(hidden, rows)

        def read_outputs() -> list[SeqOutput]:
            return rows.outputs([choice for read in reads for choice in read()])

        if not (rows.fields.drafts or self._proposes(rows)):
            return functools.partial(_after, self._device.fence(), read_outputs)
        outputs = _after(self._device.fence(), read_outputs)
        if rows.fields.drafts and (rejected := self._apply_accepted(rows, outputs)):
            self._sampler.uncount(rejected)
        if self._proposes(rows):
            self._propose(rows, outputs, hidden)
        return functools.partial(_after, self._device.fence(), lambda: outputs)

    def upload(self, array: NDArray[Any]) -> Tensor:
        return self._device.upload(array)

    def read(self, tensor: Tensor) -> list[Any]:
        copy = self._device.download(tensor)
        self._device.fence()()
        return copy.tolist()

    def batch(self, fields: Fields) -> Batch:
        return fields.shape.view(self.upload(fields.shape.pack(fields)), self._page_tables, drafts=False)

    def _hidden(self, rows: Rows) -> Tensor:
        """Queues the page table updates and the forward pass, and returns every row's hidden state."""
        places, pages = self._device.upload(rows.page_writes)
        self._page_tables.tensor.put_(places.long(), pages)
        fields, exact = rows.fields, rows.fields.shape
        if shape := smallest_holding(self._shapes, exact):
            self._load(shape, fields)
            return self._graphs[shape]()
        return self._forward(exact, self._device.upload(exact.pack(fields)))

    def _load(self, shape: Shape, rows: Fields | None) -> None:
        """Copies a batch, padded to `shape`, into the input buffer that all graphs read."""
        flat = shape.pack(rows)
        self._device.upload(flat, into=self._inputs[: len(flat)])

    def _forward(self, shape: Shape, flat: Tensor) -> Tensor:
        batch = shape.view(flat, self._page_tables, drafts=bool(self.speculation) and shape.longest > 1)
        return self.model.forward(replace(batch, tokens=self._sampler.tokens.index_select(0, batch.tokens)))

    def _sample(self, hidden: Tensor, rows: Rows) -> list[Callable[[], list[Choice]]]:
        """Queues the sampling of all picks. Returns functions that read the choices, after a fence."""
        for index, rules in rows.started:
            self._sampler.start(index, rules)
        if rows.picked_rows != list(range(len(rows.picks))):
            hidden = hidden.index_select(0, self._device.upload(np.array(rows.picked_rows)))
        blocks = rows.blocks(self._picks_at_once)
        return [self._sampler.choose(self.model.logits(hidden[block]), rows.picks[block]) for block in blocks]


def _after(wait: Callable[[], None], read: Collect) -> list[SeqOutput]:
    wait()
    return read()
