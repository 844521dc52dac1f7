"""A simulated worker's step costs and sizes: timed locally, read from a server, or estimated for a GPU."""

import dataclasses
import math
import statistics
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import torch

from cache_manager import CacheLayout, KVPool
from disagg.checkpoint.overrides import read_config
from disagg.errors import DisaggError
from disagg.kernels.weight_formats import FORMATS, Kind
from disagg.models.loader import Formats
from disagg.models.matrices import MatrixSpec
from disagg.models.outline import Outline
from disagg.models.parallel.experts import busiest_share
from disagg.planning.workload import Workload
from disagg.protocol.costs import Costs
from disagg.protocol.peers import Role
from disagg.protocol.sampling_params import SamplingParams
from disagg.protocol.step import SampleRequest, SeqInput, SeqSetup, Step
from disagg.runner import load_runner
from disagg.settings.specs import WorkerSpec
from disagg.worker import defaults, proposer
from disagg.worker.image_sizing import image_bytes
from disagg.worker.rehearsal import worker_outline
from disagg.worker.sizing import block_counts, host_room, matrix_bytes, pool_size, weight_bytes


class Card(NamedTuple):
    """A GPU's peak rates, from its maker's data sheet, and its memory."""

    teraflops: float  # dense, in bf16
    gigabytes_per_s: float
    gigabytes: float  # of 10^9 bytes, as the driver counts them: an "80 GB" card has about 80 GiB


CARDS = {
    "a100": Card(312, 2039, 85),
    "h100": Card(989, 3350, 85),
    "h200": Card(989, 4800, 150),
    "b200": Card(2250, 7700, 192),
    "l4": Card(121, 300, 24),
    "l40s": Card(362, 864, 48),
    "rtx4090": Card(165, 1008, 24),
}
# Guesses at the share of a card's peak rates that the kernels reach, and at a step's other overheads.
_COMPUTE_SHARE, _BANDWIDTH_SHARE = 0.5, 0.75
_BLOCK_SECONDS, _ALL_REDUCE_SECONDS, _SEQUENCE_SECONDS = 15e-6, 15e-6, 15e-6
_RESERVED_BYTES = 3 << 30
_TYPICAL_BATCH = 64  # a step is assumed to read the experts that this many tokens choose

_TIMED_POOL_BYTES = 1 << 30


@dataclass(frozen=True)
class Profile:
    """The step costs of each role, and the sizes of a worker's cache and batch."""

    prefill: Costs = field(hash=False)
    decode: Costs = field(hash=False)
    layout: CacheLayout  # the layout of one rank's cache
    num_pages: int
    num_slots: int
    chunk: int
    max_num_seqs: int
    tp: int
    origin: str  # where the costs came from, in words for the user
    cores: int = 0  # the number of cores of each CPU worker
    host_cores: int = 0  # the cores of a host; workers that all fit on one lend each other their cores
    prefix_caching: bool = True
    window_pages: tuple[int, ...] = ()  # the number of pages of each of the layout's windows

    @property
    def cache_tokens(self) -> int:
        """The tokens that the pages hold, of the layers that keep every token."""
        return self.num_pages * self.layout.page_size

    @property
    def windows(self) -> dict[int, int]:
        """The number of pages of each window, by its number of tokens."""
        return dict(zip(self.layout.groups.windows, self.window_pages, strict=True))

    @property
    def longest_sequence(self) -> int:
        """The max tokens of one sequence that the pool can hold."""
        return self.layout.groups.longest_sequence(self.num_pages, self.windows, self.chunk)

    def sequences_held(self, tokens: float, shared: int) -> float:
        """Returns how many sequences fit the cache, each with `tokens` tokens after `shared` common ones."""
        page_size, groups = self.layout.page_size, self.layout.groups
        held = [(self.cache_tokens - shared) / tokens, self.num_slots or math.inf]
        for window, pages in self.windows.items():
            held.append(pages / min(tokens / page_size, groups.pages_for(window) + 1))
        return min(held)


def of_card(spec: WorkerSpec, name: str, load: Workload) -> Profile:
    """Returns a profile that is estimated from the model's outline and the data sheet of the GPU `name`."""
    if (card := CARDS.get(name.lower().replace(" ", "").replace("-", ""))) is None:
        raise DisaggError(f"no card is named {name!r}; there are {', '.join(CARDS)}")
    spec = defaults.settle(dataclasses.replace(spec, gpus=["0"]), card.gigabytes * 1e9)
    config = read_config(spec.model, spec.files)
    model, weights, options = worker_outline(spec), weight_bytes(spec, config) / spec.tp, spec.options
    layout = model.layout
    reserved = _RESERVED_BYTES + image_bytes(spec, config)
    budget = int(card.gigabytes * 1e9 * options.gpu_memory_utilization - weights - reserved)
    if budget < layout.nbytes(*[1] * len(layout.block_bytes)):
        raise DisaggError(f"a rank's {weights / 1e9:.0f} GB of weights leave no cache on a {name}: raise -tp")
    longest = options.context_length(config.max_positions)
    pages, slots, *windows = block_counts(spec, layout, longest, lambda: budget)
    flops = card.teraflops * 1e12 * _COMPUTE_SHARE * spec.tp
    bandwidth = card.gigabytes_per_s * 1e9 * _BANDWIDTH_SHARE
    sizes = matrix_bytes(spec, config)
    read = sum(nbytes * _share_read(spec, matrix) for matrix, nbytes in sizes.items()) / spec.tp
    context_bytes, pair_products = _attention_rates(model, load)
    costs = Costs(
        step=read / bandwidth + model.blocks * (_BLOCK_SECONDS + _ALL_REDUCE_SECONDS * (spec.tp > 1)),
        token=2 * model.token_products / flops,
        sequence=2 * model.head_products / flops + 2 * layout.slot_bytes / bandwidth + _SEQUENCE_SECONDS,
        context=(context_bytes or 1) / bandwidth,
        pair=(2 * pair_products or 1) / flops,
    )
    batch = spec.chunk, options.max_num_seqs
    origin = f"ESTIMATES, from the data sheet of the {name}, which has never been timed"
    return Profile(costs, costs, layout, pages, slots, *batch, spec.tp, origin, window_pages=(*windows,))


def _share_read(spec: WorkerSpec, matrix: MatrixSpec) -> float:
    """Returns the share of its part of a matrix that the slowest rank reads in a typical step."""
    share = matrix.share_read(_TYPICAL_BATCH)
    if spec.options.enable_expert_parallel and matrix.count > 1:
        return busiest_share(matrix.count, share, spec.tp)
    return share


def _attention_rates(model: Outline, load: Workload) -> tuple[float, float]:
    """Returns the bytes that a stream reads for each token of its context, and the products for each pair.

    `Costs` grow with all of a context, but a window's work stops growing at its length. So these are
    means over the load's streams, and over the pairs of tokens in its prompts.
    """
    low, high = load.prompt
    cached = load.prefix + load.own_tokens - load.fresh_tokens
    # Prompts of evenly spread lengths, which differ from the mean as their new tokens do.
    ends = [load.prefix + load.own_tokens + (high - low) * eighth // 8 for eighth in range(-3, 4)]
    answer = sum(load.output) // 4
    nbytes = sum(model.decode_bytes(end + answer, end + answer + 1) for end in ends)
    products = sum(model.attention_products(cached, end) for end in ends)
    pairs = sum((end - cached) * (cached + end + 1) // 2 for end in ends)
    return nbytes / sum(end + answer + 1 for end in ends), products / pairs


class _Worker(msgspec.Struct):
    role: Role
    costs: dict[str, float]
    tp: int
    page_size: int
    page_bytes: int
    num_pages: int
    num_slots: int
    chunk: int
    max_num_seqs: int
    num_window_pages: int = 0
    cores: int = 0
    core_group: str = ""


class _Status(msgspec.Struct):
    workers: list[_Worker]


def of_server(spec: WorkerSpec, status: Any, source: str) -> Profile:
    """Returns a profile from a server's /status. `source` says where `status` came from.

    Each role's costs are the medians of those that its workers have measured.
    """
    try:
        workers = msgspec.convert(status, _Status).workers
        last, costs = workers[-1], {}
        for role in ("prefill", "decode"):
            own = [each.costs for each in workers if each.role == role] or [last.costs]
            costs[role] = Costs(
                *(statistics.median(each[term] for each in own) for term in Costs.__struct_fields__)
            )
    except (ValueError, LookupError) as error:
        raise DisaggError(f"{source} is not the status of a server with workers: {error}") from None
    options = dataclasses.replace(spec.options, page_size=last.page_size)
    specs = proposer.outcomes(dataclasses.replace(spec, tp=last.tp, options=options))
    layouts = [worker_outline(each).layout for each in specs]
    layout = next((each for each in layouts if each.page_bytes == last.page_bytes), layouts[0])
    lengths = layout.groups.windows
    if layout.page_bytes != last.page_bytes or bool(lengths) != bool(last.num_window_pages):
        raise DisaggError(f"{source} is of another model or kv_cache_dtype: its pages differ in size")
    sizes = last.num_pages, last.num_slots, last.chunk, last.max_num_seqs, last.tp
    lent = sum(each.cores for each in workers if last.core_group and each.core_group == last.core_group)
    origin = f"measured by {source}"
    # The status has the sum of the windows' pages, which a pool divides in about the ratio of their lengths.
    windows = tuple(last.num_window_pages * length // sum(lengths) for length in lengths)
    cores = lent and last.cores, lent
    return Profile(costs["prefill"], costs["decode"], layout, *sizes, origin, *cores, window_pages=windows)


def of_this_machine(spec: WorkerSpec, cores: list[int], workers: int, context: int) -> Profile:
    """Returns the profile of one of `workers` workers that share `cores`, by timing steps on random weights.

    `context` is the typical number of tokens in a stream's cache. Steps are timed on all the cores and then
    scaled to one worker's, since busy cores share the memory's bandwidth.
    """
    if spec.tp > 1:
        raise DisaggError("only workers of one rank are timed here: give --costs or --card")
    spec = defaults.settle_images(spec)
    options, config, own = spec.options, read_config(spec.model, spec.files), max(1, len(cores) // workers)
    assert options.quantization != "published"
    kind: Kind | None = options.quantization
    if config.quantization:  # random weights, quantized on loading, stand in for the checkpoint's
        integers = (name for name, each in FORMATS.items() if each.rounding and not each.exponent_bits)
        kind = next(name for name in integers if FORMATS[name].bits == config.quantization.bits)
    host_room(spec, config)
    torch.set_num_threads(len(cores))
    runner = load_runner(
        config,
        max_model_len=context + spec.chunk + 1,
        kernels=options.kernels,
        dtype=options.dtype,
        load_format="dummy",
        page_size=options.page_size,
        formats=Formats(kind, options.kv_cache_dtype == "fp8"),
    )
    layout, streams, chunk = runner.layout, 16, spec.chunk
    groups = layout.groups
    whole, _, *in_windows = groups.peak_blocks(context + chunk, chunk)
    # In a pool that is too small for all the streams, several of them use the same pages.
    fitting = min(streams, _TIMED_POOL_BYTES / max(1, layout.nbytes(whole, 0, *in_windows)))
    num_pages, *window_pages = (math.ceil(fitting * each) for each in (whole, *in_windows))
    runner.attach(KVPool(layout, num_pages, streams + 1 if layout.states else 0, *window_pages))
    runner.pool.buffer.zero_()
    runner.kernels.use_cores(cores)

    def timed(spans: list[tuple[int, int]]) -> tuple[Step, float]:
        inputs, params, times = [], SamplingParams(temperature=0), list[float]()
        for number, (start, count) in enumerate(spans):
            width = groups.pages_for(start + count)
            widths = width, *(width - groups.first_page(window, start) for window in groups.windows)
            pages, *windows = (
                [(number * each + page) % total for page in range(each)]
                for each, total in zip(widths, (num_pages, *window_pages), strict=True)
            )
            tokens = [(number + 31 * at) % runner.model.vocab_size for at in range(count)]
            setup = SeqSetup(params, start + count if count > 1 else start)  # a single token is a decode step
            requests = [SampleRequest(count - 1)]
            inputs.append(SeqInput(number, start, tokens, pages, number, requests, setup, windows=windows))
        while len(times) < 3 or sum(times) < 0.3:
            began = time.perf_counter()
            runner.launch(Step(inputs))()
            times.append(time.perf_counter() - began)
        return Step(inputs), statistics.median(times[1:]) * len(cores) / own

    stream = [(context, 1)]
    shapes = stream, stream * 4, stream * streams, [(16, 1)] * streams, [(0, chunk)], [(context, chunk)]
    samples = [timed(spans) for spans in (*shapes, stream * 4 + [(context // 2, max(2, chunk // 16))])]
    token = samples[4][1] / chunk
    costs = Costs(samples[0][1], token, token / 4, token / 500, token / 2000)
    for _ in range(2000):
        for step, seconds in samples:
            # Move the costs only part of the way, so that the last sample weighs no more than the others.
            costs = costs.updated(step, seconds**0.25 * sum(costs.parts(step)) ** 0.75)
    runner.max_model_len = options.context_length(config.max_positions)
    pages, slots, *windows = pool_size(spec, runner, config)
    sizes = pages, slots, chunk, options.max_num_seqs, 1
    origin = f"timed here, for workers of {own} of this machine's {len(cores)} cores"
    return Profile(costs, costs, layout, *sizes, origin, own, len(cores), window_pages=(*windows,))
