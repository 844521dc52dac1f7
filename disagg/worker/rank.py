"""One rank's share of a worker: its part of the model, its pool and its transfer endpoint."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator

import torch

import transfer
from cache_manager import KVPool
from disagg.checkpoint.overrides import read_config
from disagg.errors import DisaggError
from disagg.kernels import load_kernels
from disagg.kernels.traits import REFERENCE
from disagg.models.loader import Formats, Loader
from disagg.models.parallel.collectives import Collectives
from disagg.models.weights import DummyWeights
from disagg.peer.exchange import Exchange
from disagg.protocol.peers import PoolMap
from disagg.protocol.step import SeqOutput, Step
from disagg.runner import Runner, load_runner
from disagg.runner.eager import EagerRunner
from disagg.runner.runner import Collect
from disagg.settings.specs import WorkerSpec
from disagg.worker.affinity import rank_device
from disagg.worker.image_sizing import max_image_tokens
from disagg.worker.sizing import adapter_limits, aligned_chunk, check_fits_card
from transfer.settings import choose_nccl_interface


class Rank:
    """One rank's runner, loaded from the folder `spec.model`.

    `store` is the descriptor of the file through which a worker's ranks find each other.
    """

    exchange: Exchange  # once the rank has a pool

    def __init__(self, spec: WorkerSpec, index: int, store: int) -> None:
        self._spec, self._index = spec, index
        options = spec.options
        assert options.quantization != "published"
        config = read_config(spec.model, spec.files)
        self._device = rank_device(spec, index)
        torch.set_num_threads(1)  # until the kernels are given the cores
        if spec.gpus:
            torch.cuda.set_device(self._device)
            check_fits_card(spec, config, self._device)
            if spec.tp > 1:  # the ranks share a host, so only a transfer needs NCCL to listen beyond it
                choose_nccl_interface(spec.host if options.transport == "nccl" else "127.0.0.1")
        self.runner = load_runner(
            config,
            kernels=options.kernels,
            dtype=options.dtype,
            device=self._device,
            load_format=options.load_format,
            page_size=options.page_size,
            max_model_len=options.context_length(config.max_positions),
            enforce_eager=options.enforce_eager,
            max_num_seqs=options.max_num_seqs,
            max_prefill_tokens=aligned_chunk(spec),
            ranks=Collectives.connect(
                index, spec.tp, f"/proc/self/fd/{store}", self._device, options.enable_expert_parallel
            ),
            speculation=options.speculation(),
            formats=Formats(options.quantization, options.kv_cache_dtype == "fp8"),
            share=True,
            max_image_tokens=max_image_tokens(spec, config),
            adapters=adapter_limits(spec, config),
        )

    def open(self, *counts: int) -> None:
        """Allocates a pool with `counts` blocks in its groups, and opens the endpoint that serves it."""
        layout = self.runner.layout
        with _transfer_errors():
            memory = transfer.allocate(layout.nbytes(*counts), self._device)
        self._counts = counts
        self._serve(memory)
        self.runner.attach(KVPool(layout, *counts, device=self._device, buffer=memory.tensor))

    def prepare_pool(self, step: Step) -> None:
        """Backs the blocks that a step may be the first to write with huge pages, in a pool on the host."""
        if (memory := self.exchange.endpoint.memory).on_host and (step.inputs or step.growth or step.copies):
            memory.prepare(self.exchange.ranges(step.new_blocks()))

    def close_pool(self) -> None:
        """Closes the endpoint, and gives the pool's memory back. No step or transfer may be running."""
        endpoint = self.exchange.endpoint
        # Close the endpoint first, since a network card may have the memory pinned. The router has told the
        # peers to unmap the pool.
        endpoint.close(after_peers=not endpoint.memory.on_host)
        if not endpoint.memory.on_host:
            self.runner.detach()
        endpoint.memory.release()

    def reopen_pool(self) -> None:
        """Undoes `close_pool`. The pool is empty, and has a new `address`."""
        if (memory := self.exchange.endpoint.memory).on_host:
            self._serve(memory)
        else:
            self.open(*self._counts)

    @property
    def address(self) -> bytes:
        return self.exchange.endpoint.address

    @property
    def pool_bytes(self) -> int:
        return self.exchange.endpoint.memory.nbytes

    def _serve(self, memory: transfer.Memory) -> None:
        spec, layout = self._spec, self.runner.layout
        with _transfer_errors():
            endpoint = transfer.Endpoint(
                memory,
                spec.options.transport,
                host=spec.host,
                advertise=spec.advertise,
                key=spec.key or None,
                verify=spec.options.verify_transfers,
            )
        pool = PoolMap([endpoint.address], [*layout.block_bytes], layout.offsets(*self._counts))
        self.exchange = Exchange(endpoint, pool, self.runner.runs, self._index, spec.tp)


@contextlib.contextmanager
def _transfer_errors() -> Iterator[None]:
    try:
        yield
    except transfer.TransferError as error:
        raise DisaggError(str(error)) from None


def empty_runner(spec: WorkerSpec) -> Runner:
    """Returns rank 0's runner on the CPU, with every layer but no weight matrix. `spec.model` is a folder."""
    options, config = spec.options, read_config(spec.model, spec.files)
    kernels = load_kernels(REFERENCE if spec.gpus else options.kernels, compute_dtype(spec), "cpu")
    sizes = options.page_size, options.context_length(config.max_positions)
    formats = Formats(fp8_pages=options.kv_cache_dtype == "fp8")
    ranks = Collectives(0, spec.tp, whole_experts=options.enable_expert_parallel)
    load = Loader(config, DummyWeights(), kernels, ranks, *sizes, formats)
    load.keep = lambda name, pack: None
    return EagerRunner(load, options.max_num_seqs, options.speculation())


def compute_dtype(spec: WorkerSpec) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, "bfloat16" if spec.options.dtype == "auto" else spec.options.dtype)
    return dtype


class Stepper:
    """Runs steps on threads of their own, so that messages and transfers go on meanwhile.

    `done` gets each step's outputs, its seconds and whether the runner was warming up, in order. `crashed`
    gets what a step raised.
    """

    def __init__(
        self,
        rank: Rank,
        done: Callable[[list[SeqOutput], float, bool], None],
        crashed: Callable[[BaseException], None],
    ) -> None:
        self._rank, self._runner, self._done, self._crashed = rank, rank.runner, done, crashed
        self._steps: queue.SimpleQueue[tuple[Step, list[int]] | None] = queue.SimpleQueue()
        self._launched: queue.SimpleQueue[tuple[Collect, float, bool] | None] = queue.SimpleQueue()
        self._ended_at = 0.0
        loops = [self._launch_steps, self._collect_steps][: rank.runner.depth]
        self._threads = [threading.Thread(target=self._guard, args=(loop,), daemon=True) for loop in loops]
        for thread in self._threads:
            thread.start()

    def submit(self, step: Step, cores: list[int]) -> None:
        self._steps.put((step, cores))

    def close(self) -> None:
        self._steps.put(None)
        for thread in self._threads:
            thread.join()

    def _guard(self, loop: Callable[[], None]) -> None:
        try:
            loop()
        except BaseException as error:
            self._crashed(error)
        finally:
            self._launched.put(None)

    def _launch_steps(self) -> None:
        in_use: list[int] = []
        while item := self._steps.get():
            step, cores = item
            if cores != in_use:
                self._runner.kernels.use_cores(in_use := cores)
            started = time.perf_counter()
            self._rank.prepare_pool(step)
            launched = self._runner.launch(step), started, self._runner.warming_up
            if self._runner.depth > 1:
                self._launched.put(launched)
            else:
                self._collect(*launched)

    def _collect_steps(self) -> None:
        while launched := self._launched.get():
            self._collect(*launched)

    def _collect(self, collect: Collect, started: float, warming_up: bool) -> None:
        outputs = collect()
        self._runner.mapped_files.check()  # after the step, so that no token comes from a changed file
        started, self._ended_at = max(started, self._ended_at), time.perf_counter()
        self._done(outputs, self._ended_at - started, warming_up)
