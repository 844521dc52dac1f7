"""`disagg bench step --host`: times the Python of a GPU worker's decode step, with no model or device.

That covers the engine and its messages to the router, encoding and decoding the step for another rank, and
the graph runner's packing of its upload and reading of its download. The calls that queue those copies and
the graph are left out: their number does not depend on the batch.
"""

import random
import statistics
import time
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table

from cache_manager import Groups
from disagg.kernels.sampling import Result, result_width
from disagg.peer.actions import StartPull
from disagg.protocol import wire
from disagg.protocol.identity import ModelIdentity
from disagg.protocol.messages import Order
from disagg.protocol.sampling_params import SamplingParams
from disagg.protocol.step import SeqOutput, Step
from disagg.runner.packing import Packed, Packer, Words
from disagg.runner.residents import Residents
from disagg.runner.shapes import Shapes
from disagg.simulation.engines import fake_engine
from disagg.simulation.host import SimulatedHost

__all__ = ["HostOnly", "print_host_steps"]

_VOCAB_SIZE, _PAGE_SIZE = 248_320, 16  # Qwen3.5's
_PARAMS = SamplingParams(max_tokens=None, temperature=0.7, top_p=0.8, top_k=20, presence_penalty=1.5, seed=0)
_REPEATS, _STEPS = 15, _PAGE_SIZE  # each timing covers `_STEPS` steps, in which every stream fills a page


class HostOnly(SimulatedHost):
    """A host that runs no model. Its engine has `streams` decoding streams, each of `context` tokens."""

    depth = 2
    now = 0.0

    def __init__(self, streams: int, context: int) -> None:
        self.runner_seconds = 0.0  # the total time of the runner's part, with the decoding of the steps
        self.step_bytes = 0  # the total size of the encoded steps, as another rank would receive them
        longest = context + (_REPEATS + 2) * _STEPS + 2 * streams
        pages = streams * -(-longest // _PAGE_SIZE)
        model = ModelIdentity("", None, {}, None, None)
        sizes: dict[str, Any] = {
            "num_pages": pages,
            "max_model_len": longest,
            "max_num_seqs": streams,
            "chunk": context,
        }
        super().__init__(fake_engine("decode", model, _VOCAB_SIZE, 0.01, **sizes), random.Random(0))
        self._residents = Residents(Groups(_PAGE_SIZE), _VOCAB_SIZE, streams, longest)
        self._packer = Packer(self._residents, _VOCAB_SIZE, Shapes(streams, 0), max_passes=0)
        self._lengths = np.zeros(streams, np.int32)  # by the residents' indices, like the device's table
        prompt = random.Random(0).choices(range(_VOCAB_SIZE), k=context)
        for stream in range(streams):
            order = Order(stream, (0, 0, stream), [stream, *prompt[1:]], {0: []}, _PARAMS, "never", None)
            self.engine.handle(order, 0)
        self.run_session()
        for _ in range(streams + 2):
            self.step()

    def step(self) -> None:
        """Finishes the oldest step in flight, and lets the engine launch the next."""
        self.finish_step(self._outputs, 0.01)
        self.run_session()

    def start_step(self, step: Step) -> None:
        data = wire.encode(step)
        self.step_bytes += len(data)
        began = time.perf_counter()
        step = wire.decode(data, Step)
        packed = self._packer.pack(step, self._residents.apply(step))
        self.runner_seconds += time.perf_counter() - began
        download = self._download(packed)
        began = time.perf_counter()
        self._outputs: list[SeqOutput] = packed.outputs(download, pass_seconds=0.0)
        self.runner_seconds += time.perf_counter() - began

    def _download(self, packed: Packed) -> Words:
        """Returns what a device would for this step, with one random token for all its draws."""
        form, indices = packed.form, packed.streams["indices"]
        self._lengths[indices] += 1
        for item in packed.inputs:
            self._lengths[self._residents[item.sequence].index] = item.end
        results = np.full((form.num_picks, result_width(form.wide)), -1, np.int32)
        results[:, Result.TOKEN] = random.randrange(_VOCAB_SIZE)
        kept, computed = np.ones((2, form.shape.sequences), np.int32)
        computed[: len(indices)] = self._lengths[indices]
        return np.concatenate([results.ravel(), kept, computed])

    def start_pull(self, pull: StartPull) -> None:
        raise AssertionError("nothing is handed off")

    def transmit(self, frame: bytes) -> None:
        """Drops the frame, since there is no router."""


def print_host_steps(cases: list[tuple[int, int]]) -> None:
    """Prints the host's time for a decode step of each case, which is (streams, context).

    The cases are interleaved, so that noise affects all alike.
    """
    hosts = [HostOnly(*case) for case in cases]
    times: list[list[float]] = [[] for _ in hosts]
    runner_times: list[list[float]] = [[] for _ in hosts]
    for host in hosts:
        host.step_bytes = 0
    for _ in range(_REPEATS):
        for host, samples, runner_samples in zip(hosts, times, runner_times, strict=True):
            host.runner_seconds, start = 0.0, time.perf_counter()
            for _ in range(_STEPS):
                host.step()
            samples.append((time.perf_counter() - start) / _STEPS)
            runner_samples.append(host.runner_seconds / _STEPS)
    table = Table("Decode step, with penalties", "host (ms)", "to another rank (bytes)", "runner's part (ms)")
    for (streams, context), host, *both in zip(cases, hosts, times, runner_times, strict=True):
        sent = host.step_bytes // (_REPEATS * _STEPS)
        whole, runner = (f"{statistics.median(each) * 1e3:.2f}" for each in both)
        table.add_row(f"{streams}/{context}", whole, f"{sent:,}", runner)
    Console().print(table)
