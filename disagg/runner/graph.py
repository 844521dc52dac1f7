"""The runner for the Triton kernels. It queues a step's work, mostly as a CUDA graph, and waits once."""

import functools
import time

import torch
from torch import Tensor

from cache_manager import KVPool
from disagg.kernels.triton import TritonKernels
from disagg.models.loader import Loader
from disagg.protocol.images import MAX_BEGUN_IMAGES
from disagg.protocol.speculation import Speculation
from disagg.protocol.step import DRAFT_ROWS, SeqOutput, Step
from disagg.runner.captures import MAX_GRAPHS, Captures, Replay
from disagg.runner.cuda import Cuda, DeviceQueue
from disagg.runner.device_step import DeviceStep
from disagg.runner.embeddings import Embeddings
from disagg.runner.image_steps import Overlay
from disagg.runner.packing import Form, Packed, Packer, Words, mask_words
from disagg.runner.proposers.device import DeviceMtp, DeviceNgram, DeviceProposer
from disagg.runner.rows import Shape
from disagg.runner.runner import Collect, Runner
from disagg.runner.sampling.device import DeviceSampler
from disagg.runner.shapes import Shapes
from disagg.runner.warmup import Warmup
from linear_attn.triton.compiling import compiling_only
from linear_attn.triton.parts import INTERPRETED

_SPARE_WORDS = 1 << 18  # of the graphs' upload buffer, for page writes and for a prefill's picks
_GRAPH_BYTES = 2 << 20  # an allowance for one graph's download, and for the driver's copy of the graph


class GraphRunner(Runner):
    """A runner that can launch a step before the host has read what the previous step drew and proposed.

    If each row of a step draws once, as in every step of streams alone, one graph holds the whole step.
    Otherwise a graph holds the forward pass, unless the step is too large to need one, or has images.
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
        device, vocab_size = self.kernels.device, self.model.vocab_size
        self._device = (Cuda if device.type == "cuda" else DeviceQueue)(device)
        self._device.enter()
        self._sampler = DeviceSampler(self._device, vocab_size, max_num_seqs, self.max_model_len)
        self._device_proposer: DeviceProposer | None = None
        if self.prediction:
            self._device_proposer = DeviceMtp(self.model, self.prediction)
        elif speculation and speculation.method == "ngram":
            self._device_proposer = DeviceNgram(speculation, self._device, self.layout, self.residents)
        self._step = DeviceStep(self.model, self._page_tables, self._sampler, self._device_proposer)
        self._pass_seconds = 0.0

        max_passes = self._device_proposer.max_passes if self._device_proposer else 0
        max_drafts = speculation.max_drafts if speculation else 0
        max_rows = max_prefill_tokens + max(max_num_seqs, min(DRAFT_ROWS, max_num_seqs * (1 + max_drafts)))
        shapes = Shapes(max_num_seqs, max_rows) if graphs else None
        self._packer = Packer(self.residents, vocab_size, shapes, max_passes)
        self._warmup = Warmup(
            max_num_seqs, max_rows, self._step.picks_at_once, max_drafts, min(max_passes, max_drafts)
        )
        self._first_graphs = self._warmup.first_graphs(shapes) if shapes else []
        self._captures = Captures(self._capture)
        # Every graph reads this buffer. It has room for a mask for each row of a step of streams.
        self._mask_words = mask_words(vocab_size)
        words = _SPARE_WORDS + max(max_num_seqs, DRAFT_ROWS) * self._mask_words
        self._static_upload = self._page_tables.tensor.new_zeros(words)
        # Graphs of the forward pass write this one. Their own outputs would fragment their shared memory.
        self._static_hidden = torch.empty(
            shapes.max_rows if shapes else 0, load.hidden, dtype=self.kernels.dtype, device=device
        )
        self._working_bytes = self._image_bytes = 0
        if device.type != "cpu":  # the host's memory is not budgeted
            self._rehearse(self._warmup.largest_graphs(shapes) if shapes else [])
            if self._embeddings:
                self._image_bytes = self._rehearse_tower(self._embeddings, max_rows)

    def device_bytes(self) -> int:
        tables = self._page_tables.tensor, self._step.table, self._static_upload, self._static_hidden
        kept = self.kernels.weight_bytes + self._sampler.reserved_bytes + sum(each.nbytes for each in tables)
        kept += self.kernels.lora.slot_bytes
        if self._device_proposer:
            kept += self._device_proposer.reserved_bytes
        if self._first_graphs:
            kept += MAX_GRAPHS * _GRAPH_BYTES
        # A further 50% covers the rotary tables, and memory that torch has cached but cannot reuse.
        return kept + self._image_bytes + self._working_bytes * 3 // 2

    @torch.inference_mode()
    def _rehearse(self, graphs: list[Form]) -> None:
        """Compiles the kernels, and measures the memory of the largest step and of the largest `graphs`."""
        self._use(KVPool(self.layout, *[1] * len(self.runs), device=self.kernels.device))
        if not INTERPRETED:
            with compiling_only():
                self._run_on_padding([*self._warmup.variants(), *self._first_graphs])
        for forms in ([self._warmup.largest()], graphs):
            self._working_bytes += self._device.peak_bytes(functools.partial(self._run_on_padding, forms))

    @torch.inference_mode()
    def _rehearse_tower(self, embeddings: Embeddings, max_rows: int) -> int:
        """Compiles and loads the tower's kernels, and returns the memory to reserve for images."""
        if not INTERPRETED:
            with compiling_only():
                embeddings.rehearse()
        activations = max(0, self._device.peak_bytes(embeddings.rehearse) - embeddings.largest_bytes)
        return MAX_BEGUN_IMAGES * activations + embeddings.reserved_bytes(max_rows)

    def _use(self, pool: KVPool) -> None:
        self.parts.attach(pool)
        if self._device_proposer:
            self._device_proposer.attach(pool)

    @torch.inference_mode()
    def attach(self, pool: KVPool) -> None:
        if hasattr(self, "pool"):
            raise ValueError("this runner already has a pool, whose addresses its graphs keep")
        super().attach(pool)
        self._device.enter()
        self._use(pool)
        if not INTERPRETED:  # so that no request waits for a kernel to load
            self._run_on_padding(self._warmup.variants())
        if self.kernels.device.type != "cpu":
            self._run_on_padding(self._first_graphs)
        for form in self._first_graphs:
            self._captures.add(form)
        if self._device_proposer:
            self._pass_seconds = self._time_a_pass()

    def detach(self) -> None:
        super().detach()
        self._captures.clear()
        self._device.forget_graphs()

    def _time_a_pass(self) -> float:
        """Returns the seconds of one pass of the device's proposer, which cannot be timed within a graph."""
        form = Form(Shape(1, 1, 1, 1, False), None, passes=1)
        run = self._step.proposal(form, self._upload(form.padding()))
        run()
        if self._first_graphs:
            run = self._device.record(run)
            run()  # untimed, since CUDA copies a graph to the device at its first replay
        self._device.fence()()
        began = time.perf_counter()
        run()
        self._device.fence()()
        return time.perf_counter() - began

    def _run_on_padding(self, forms: list[Form]) -> None:
        for form in forms:
            self._step.whole(form, self._upload(form.padding()))

    def _capture(self, form: Form) -> Replay:
        upload = self._upload(form.padding())
        if form.picks is None:
            return self._device.record(lambda: self._step.whole(form, upload))
        return self._device.record(lambda: self._step.forward(form, upload, self._static_hidden))

    def _upload(self, words: Words) -> Tensor:
        """Queues the copy of a step to the device, into the graphs' buffer if it fits. Returns the buffer."""
        buffer = self._static_upload
        if not self._fits(words):
            buffer = buffer.new_empty(len(words) + self._mask_words)
        self._device.upload(words, into=buffer[: len(words)])
        return buffer

    def _fits(self, words: Words) -> bool:
        """Returns whether the graphs' buffer holds an upload and one more mask, as the sampler needs one."""
        return len(words) + self._mask_words <= len(self._static_upload)

    @torch.inference_mode()
    def launch(self, step: Step) -> Collect:
        self._device.enter()
        changes = self._begin(step)
        step, overlay = self._images.prepare(step, changes.started, self._device.upload)
        self._sampler.update(changes.ended, changes.started)
        self._step.set_adapters(changes.started, self._device.upload)
        if self._device_proposer:
            self._device_proposer.begin(step)
        packed = self._packer.pack(step, changes)
        download = None
        if step.num_sequences:
            download = self._device.download(self._queue(packed, overlay))
        elif step.growth:
            places, pages = self._device.upload(changes.page_writes)
            self._page_tables.tensor.put_(places.long(), pages)
        wait = self._device.fence()

        def collect() -> list[SeqOutput]:
            wait()
            outputs = [] if download is None else packed.outputs(download.numpy(), self._pass_seconds)
            if self.proposer:  # a proposer on the host makes `depth` 1, so no later step has been launched
                sequences = step.streams.sequences + [item.sequence for item in step.inputs]
                for sequence, output in zip(sequences, outputs, strict=True):
                    self.residents[sequence].take(output)
                self._propose(step.streams, outputs)
            return outputs

        return collect

    def _queue(self, packed: Packed, overlay: Overlay | None) -> Tensor:
        """Queues a step's upload and its kernels, and returns the tensor to download."""
        form, replay = packed.form, None
        self.warming_up = False
        if packed.padded and self._fits(packed.upload) and not overlay:
            # A forward pass depends on neither the picks, their results nor the passes.
            key = form if form.picks is None else form._replace(picks=0, passes=0, wide=False)
            self.warming_up = key not in self._captures
            replay = self._captures.for_step(key)
        upload = self._upload(packed.upload)  # only now, since a capture overwrites the graphs' buffer
        if not replay:
            return self._step.whole(form, upload, overlay)
        return replay() if form.picks is None else self._step.finish(form, upload, replay())
