"""`disagg bench step`: times whole steps, with Python and sampling, beside the floor and other code."""

import gc
import os
import random
import re
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Annotated, Any, cast

import torch
from msgspec.structs import replace
from rich.console import Console
from rich.table import Table
from typer import Argument, Option

import transfer
from cache_manager import Groups, KVPool
from disagg.bench.accuracy import Pages, Quantize
from disagg.bench.floor import Machine, Tally, measure_machine, timed
from disagg.bench.presets import PRESETS, SMOLLM, write_preset
from disagg.bench.step_host import print_host_steps
from disagg.bench.step_peers import recurrences, transformers_steps
from disagg.bench.step_profile import profile_table
from disagg.checkpoint.config import Config
from disagg.checkpoint.hub import fetch
from disagg.errors import DisaggError
from disagg.kernels import load_kernels
from disagg.kernels.interface import Kernels
from disagg.kernels.traits import REFERENCE, TRAITS
from disagg.models.loader import Formats, Loader
from disagg.models.outline import outline
from disagg.models.parallel.collectives import Collectives
from disagg.models.weights import DummyWeights, StoredWeights
from disagg.protocol.sampling_params import SamplingParams
from disagg.protocol.step import Growth, SampleRequest, SeqInput, SeqSetup, Step, Streams
from disagg.runner import Runner, load_runner
from disagg.runner.captures import STEPS_BETWEEN_CAPTURES
from disagg.runner.eager import EagerRunner

_PAGE_SIZE = 16
_IN_A_ROW = 16  # how many decode steps are timed together, on a runner that has two in flight
_GREEDY = SamplingParams(temperature=0)
_CASES = "1/256,4/256,16/256,16/1536,16/256+64,+256,+1536"
_HOST_CASES = "128/2048,128/16384,128/131072"


@dataclass(frozen=True)
class _Case:
    """A step with `batch` decode tokens, each after `context` others, and a new prompt of `prompt` tokens."""

    batch: int
    context: int
    prompt: int

    @staticmethod
    def parse(text: str) -> "_Case":
        match = re.fullmatch(r"(?:([1-9]\d*)/([1-9]\d*))?(?:\+([1-9]\d*))?", text)
        if not text or not match:
            raise DisaggError(f"--cases: {text!r} is none of BATCH/CONTEXT, +PROMPT and BATCH/CONTEXT+PROMPT")
        return _Case(*map(int, match.groups("0")))

    def __str__(self) -> str:
        parts = [f"decode {self.batch}/{self.context}"] * bool(self.batch)
        return " + ".join(parts + [f"prefill {self.prompt}"] * bool(self.prompt))

    def step(self, vocab_size: int, groups: Groups, repeats: int) -> Step:
        """Returns this case as a `Step`, with an input for each sequence.

        Each sequence gets its own consecutive page ids, with room for `repeats` such steps.
        """
        pages, choose = count(), random.Random(0).choices
        window_pages = {window: count() for window in groups.windows}
        spans = [(self.context, 1)] * self.batch + [(0, self.prompt)] * bool(self.prompt)
        inputs = []
        for s, (start, length) in enumerate(spans):
            own = list(islice(pages, groups.pages_for(start + length * repeats)))
            windows = [
                list(islice(free, len(own) - groups.first_page(window, max(0, start - 1))))
                for window, free in window_pages.items()
            ]
            tokens = choose(range(vocab_size), k=length)
            setup = SeqSetup(_GREEDY, start or length)  # a decode token is the first of its answer
            inputs.append(
                SeqInput(s, start, tokens, own, s, [SampleRequest(length - 1)], setup, windows=windows)
            )
        return Step(inputs)


class _Repeated:
    """A case's step, run again and again. Its decode rows are streams, as in a server.

    A GPU's worker launches a decode step while the last one runs, so there `run` takes `repeats` steps.
    """

    def __init__(self, runner: Runner, case: _Case) -> None:
        self.repeats = _IN_A_ROW if runner.depth > 1 and not case.prompt else 1
        groups = runner.layout.groups
        step = case.step(runner.model.vocab_size, groups, self.repeats)
        self._runner, self.step = runner, step
        self._rewinds: list[SeqInput] = []
        self._growth: list[Growth] = []
        for item in (item for item in step.inputs if item.start):
            unused = len(item.pages) - groups.pages_for(item.start)  # pages that only the stream's rows fill
            pages, *windows = (own[: len(own) - unused] for own in (item.pages, *item.windows))
            setup = SeqSetup(_GREEDY, item.start - 1)
            self._rewinds.append(
                replace(item, start=item.start - 1, pages=pages, windows=windows, setup=setup)
            )
            pages, *windows = (own[-max(1, unused) :] for own in (item.pages, *item.windows))
            self._growth.append(Growth(item.sequence, item.start + self.repeats, pages, item.slot, windows))
        streams = Streams([item.sequence for item in self._rewinds])
        self._timed = Step([item for item in step.inputs if not item.start], streams=streams)

    def rewind(self) -> None:
        """Puts the streams at the case's context, by computing the token before it."""
        for step in (Step(self._rewinds), Step([], growth=self._growth)):
            self._runner.launch(step)()

    def run(self) -> None:
        collect = self._runner.launch(self._timed)
        for _ in range(1, self.repeats):
            earlier, collect = collect, self._runner.launch(self._timed)
            earlier()
        collect()


@dataclass(frozen=True)
class _Bench:
    """The model, device and cases that one run of the command measures."""

    folder: Path
    dummy: bool
    device: torch.device
    cores: list[int]
    cases: list[_Case]
    seconds: float
    formats: Formats

    @property
    def longest(self) -> int:
        """The max length of a sequence to load the model for.

        On a GPU it is at least the model's whole context, as in a server, since kernels' grids depend on it.
        """
        needed = max(max(case.context + _IN_A_ROW, case.prompt) for case in self.cases)
        return needed if self.device.type == "cpu" else max(needed, Config(self.folder).max_positions)

    @property
    def max_num_seqs(self) -> int:
        return max(256, *(case.batch + 1 for case in self.cases))

    def median(self, action: Callable[[], object], prepare: Callable[[], object] = lambda: None) -> float:
        """Returns the median seconds of `action`, which is warmed up once and then repeated for `seconds`.

        There are at least three timed runs, unless the first takes longer than `seconds`. `prepare`
        is called before each run, and is not timed.
        """

        def once() -> float:
            prepare()
            return timed(action, self.device)

        once()
        times = [once()]
        while sum(times) < self.seconds or (len(times) < 3 and times[0] < self.seconds):
            times.append(once())
        return statistics.median(times)

    def load(self, kernels: str) -> Runner:
        load_format = "dummy" if self.dummy else "auto"
        return load_runner(
            self.folder,
            kernels=kernels,
            device=self.device,
            load_format=load_format,
            max_model_len=self.longest,
            max_num_seqs=self.max_num_seqs,
            formats=self.formats,
            share=True,
        )

    def steps(self, runner: Runner) -> list[_Repeated]:
        """Returns each case's step.

        First it gives the runner a pool, in the kind of memory that a worker uses.
        """
        layout = runner.layout
        repeated = [_Repeated(runner, case) for case in self.cases]
        steps = [each.step for each in repeated]
        tables = [(step.inputs[-1].pages, *step.inputs[-1].windows) for step in steps]
        pages, *windows = (max(own[-1] for own in group) + 1 for group in zip(*tables, strict=True))
        counts = pages, max(len(step.inputs) for step in steps) if layout.states else 0, *windows
        memory = transfer.allocate(layout.nbytes(*counts), device=str(self.device))
        memory.prepare([[0, memory.nbytes]])
        runner.attach(KVPool(layout, *counts, buffer=memory.tensor.zero_()))
        runner.kernels.use_cores(self.cores)
        return repeated

    def times(self, runner: Runner, *, profile: bool = False) -> list[float]:
        """Returns the seconds of each case's step. With `profile`, it also prints each kernel's share."""
        times = []
        for case, each in zip(self.cases, self.steps(runner), strict=True):
            for _ in range(STEPS_BETWEEN_CAPTURES if runner.kernels.traits.graphs else 0):
                each.rewind()
                each.run()
            times.append(self.median(each.run, each.rewind) / each.repeats)
            if profile:
                each.rewind()
                Console().print(profile_table(str(case), each.run, each.repeats))
        return times

    def floors(self, kernels: str, machine: Machine) -> list[float]:
        """Returns each case's floor in seconds, by running it on kernels that count their work."""
        tally = Tally(load_kernels(kernels, torch.bfloat16, self.device))
        config = Config(self.folder)
        weights = DummyWeights(self.device) if self.dummy else StoredWeights(self.folder, config.quantization)
        counting = cast(Kernels[Any, Any], tally)
        load = Loader(config, weights, counting, Collectives(), _PAGE_SIZE, self.longest, self.formats)
        runner = EagerRunner(load, self.max_num_seqs)
        model = outline(config, page_size=_PAGE_SIZE, fp8_pages=self.formats.fp8_pages)
        floors = []
        for each in self.steps(runner):
            each.rewind()
            floors.append(tally.floor(each.run, each.step, model, machine))
        return floors


def command(
    model: Annotated[
        str, Argument(help=f"A Hugging Face name, a folder, or a preset: {', '.join(PRESETS)}.")
    ] = SMOLLM,
    cases: Annotated[
        str | None,
        Option(
            help="The steps to time, separated by commas: decode steps (BATCH/CONTEXT), prefills (+PROMPT) "
            "and mixed steps (BATCH/CONTEXT+PROMPT).",
            show_default=_CASES,
        ),
    ] = None,
    kernels: Annotated[str, Option(help="The kernel set: auto, native, triton or torch.")] = "auto",
    device: Annotated[str, Option(help="The device to run on: cpu, cuda or cuda:N.")] = "cpu",
    cores: Annotated[int, Option(min=1, help="The number of CPU cores to use.")] = 1,
    load_format: Annotated[
        str, Option(help="The weights: auto loads the model's, and dummy makes random ones.")
    ] = "auto",
    quantization: Quantize = None,
    kv_cache_dtype: Pages = "auto",
    with_torch: Annotated[bool, Option("--torch/--no-torch", help="Also time the torch kernels.")] = True,
    transformers: Annotated[bool, Option(help="Also time transformers, in bf16 and fp32.")] = False,
    recurrence: Annotated[
        bool, Option(help="Also time one layer's gated delta rule, beside that of transformers.")
    ] = False,
    profile: Annotated[
        bool, Option("--profile", help="Also print the time of each kernel in a step, on a GPU.")
    ] = False,
    seconds: Annotated[float, Option(min=0, help="How many seconds to repeat each measurement for.")] = 1.0,
    host: Annotated[
        bool, Option("--host", help="Time only the host's share of decode steps, with no model.")
    ] = False,
) -> None:
    """Time steps beside the floor: their min time at the bandwidth and peak rate that this run measures."""
    allowed = sorted(os.sched_getaffinity(0))
    if cores > len(allowed):
        raise DisaggError(f"--cores {cores} is more than the {len(allowed)} that this process may use")
    if not re.fullmatch(r"cpu|cuda(:\d+)?", device):
        raise DisaggError(f"--device must be cpu or cuda, not {device!r}")
    if profile and device == "cpu":
        raise DisaggError("--profile times a GPU's kernels: give --device cuda")
    if load_format not in ("auto", "dummy"):
        raise DisaggError(f"--load-format must be auto or dummy, not {load_format!r}")
    if cases is None:
        cases = _HOST_CASES if host else _CASES
    parsed = [_Case.parse(text.strip()) for text in cases.split(",")]
    if host:
        if any(case.prompt for case in parsed):
            raise DisaggError("--host times decode steps: give --cases as BATCH/CONTEXT")
        print_host_steps([(case.batch, case.context) for case in parsed])
        return
    if device == "cpu":
        os.sched_setaffinity(0, allowed[-cores:])
    torch.set_num_threads(cores)
    dummy = load_format == "dummy" or model in PRESETS
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_preset(model, Path(scratch)) if model in PRESETS else fetch(model, weights=not dummy)
        bench = _Bench(
            folder,
            dummy,
            torch.device(device),
            allowed[-cores:],
            parsed,
            seconds,
            Formats(quantization, kv_cache_dtype == "fp8"),
        )
        _print_steps(bench, model, kernels, with_torch, transformers, profile)
    if recurrence:
        table = Table("Delta rule, 16 x 128 x 128 (ms)", "ours", "transformers")
        for name, ours, theirs in recurrences(bench.device):
            base = bench.median(ours)
            table.add_row(name, f"{base * 1e3:.3f}", _beside(bench.median(theirs), base))
        Console().print(table)


def _print_steps(
    bench: _Bench, model: str, kernels: str, with_torch: bool, transformers: bool, profile: bool
) -> None:
    console = Console()
    runner = bench.load(kernels)
    name, traits = f"{runner.kernels.name} {runner.kernels.isa}", runner.kernels.traits
    machine = measure_machine(bench.device, bench.cores)
    on_cpu = bench.device.type == "cpu"
    place = f"{len(bench.cores)} core(s)" if on_cpu else torch.cuda.get_device_name(bench.device)
    rates = f"{machine.bandwidth / 1e9:.1f} GB/s and {machine.peak / 1e9:.0f} GFLOP/s"
    console.print(f"{model} on {place}: {rates}, from {machine.method}", highlight=False)

    ours = bench.times(runner, profile=profile)
    del runner
    gc.collect()  # the weights may not fit twice
    floors = bench.floors(kernels, machine)
    peers: dict[str, list[float | None]] = {}
    if with_torch and traits is not TRAITS[REFERENCE]:
        peers[REFERENCE] = [*bench.times(bench.load(REFERENCE))]
    for label, dtype in {"bf16": torch.bfloat16, "fp32": torch.float32}.items() if transformers else ():
        prepare = transformers_steps(bench.folder, dtype, bench.device)
        runs = (prepare(case.batch, case.context, case.prompt) for case in bench.cases)
        peers[f"transformers {label}"] = [bench.median(run) if run else None for run in runs]

    caption = "Ratios: ours to the floor, and each peer to ours."
    table = Table("Step (ms)", "floor", name, *peers, caption=caption)
    for case, floor, time, *others in zip(bench.cases, floors, ours, *peers.values(), strict=True):
        beside = [_beside(other, time) for other in others]
        table.add_row(str(case), f"{floor * 1e3:.2f}", _beside(time, floor), *beside)
    console.print(table)


def _beside(seconds: float | None, base: float) -> str:
    return "-" if seconds is None else f"{seconds * 1e3:.2f} ({seconds / base:.2f}x)"
