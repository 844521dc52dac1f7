"""Whether a model fits a worker's share of the memory, and how many blocks of cache fit beside it.

This module imports torch only once a model is sized, since the launcher imports it too.
"""

import contextlib
import logging
import math
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from cache_manager import CacheLayout
from disagg.checkpoint.config import Config
from disagg.checkpoint.overrides import text_config
from disagg.checkpoint.quantization import Quantization
from disagg.checkpoint.tables import Tables, find_tables
from disagg.checkpoint.tensors import stored_tensors
from disagg.errors import DisaggError
from disagg.kernels.traits import traits_of
from disagg.kernels.weight_formats import FORMATS, head_kind
from disagg.settings.specs import WorkerSpec
from disagg.worker.adapter_sizing import adapter_room
from disagg.worker.cgroup import memory_limit
from disagg.worker.image_sizing import image_bytes

if TYPE_CHECKING:
    from disagg.models.adapters import AdapterLimits
    from disagg.models.matrices import MatrixSpec
    from disagg.runner import Runner

_CPU_BUDGET = 2 << 30
_ROUTER_BYTES = 128 << 20
_PROCESS_BYTES = 256 << 20  # a rank's Python, torch and activations
_CUDA_OVERHEAD = 1 << 30  # the CUDA context, the graphs and the buffers of transfers
_TYPICAL_STEP_BYTES = 2 << 30  # a guess of the GPU memory that a step needs, before one has been rehearsed
_SCALE_BYTES = 0.1  # the bytes of scales for each weight that `--quantization` rounds
# A pool is divided among its groups as if each sequence had this many tokens, or this many times the longest
# window. Of a pool for Gemma 3, short sequences can then use two thirds, and very long ones half.
_TYPICAL_TOKENS, _TYPICAL_WINDOWS = 1024, 8

log = logging.getLogger(__name__)


def host_room(spec: WorkerSpec, config: Config) -> int:
    """Returns the bytes of host memory that each rank of a CPU worker has left beside the weights.

    Raises if there are none.
    """
    limit, weights = memory_limit(), weight_bytes(spec, config)
    needed = spec.host_copies * weights + spec.host_sharers * spec.tp * _PROCESS_BYTES + _ROUTER_BYTES
    if needed >= limit:
        several = spec.host_copies > 1
        copies = f" in each of {spec.host_copies} workers" * several
        remedy = "; --prefill 0 runs one worker" * several
        if not (several or config.quantization or spec.options.quantization):
            remedy = "; --quantization int8 halves them"
        if spec.options.enable_lora:
            remedy += "; --max-loras and --max-lora-rank decide the adapters' part of the weights"
        raise DisaggError(
            f"the model is too large: {_gib(weights)} of weights{copies} need {_gib(needed)} before any "
            f"cache, and this machine allows {_gib(limit)}{remedy}"
        )
    return (limit - needed) // (spec.host_sharers * spec.tp)


def host_budget(spec: WorkerSpec, config: Config) -> int:
    """Returns the bytes that a CPU rank's pool may take by default.

    Images take host memory only while they are in use, and few are of the largest size. So at most an eighth
    of the room is kept for them.
    """
    room = host_room(spec, config)
    return min(_CPU_BUDGET, memory_limit() // 8, room - min(image_bytes(spec, config), room // 8))


def requested_bytes(spec: WorkerSpec, layout: CacheLayout) -> int:
    """Returns the bytes of the smallest pool that has the size and the context that the options ask for."""
    options, pages = spec.options, spec.options.num_pages or 0
    return max(
        options.kv_cache_memory_bytes or 0,
        layout.nbytes(pages, options.num_state_slots or 0, *[pages] * len(layout.groups.windows)),
        layout.prefix_bytes(options.max_model_len or 1),
    )


def check_fits_card(spec: WorkerSpec, config: Config, device: str) -> None:
    """Raises if a rank's weights leave no room in its share of the GPU `device`."""
    _check_fits_share(spec, config, _card_share(spec, device), device)


def check_fits_largest_card(spec: WorkerSpec, config: Config) -> None:
    """Raises if a rank's weights fit no GPU of this host, as nvidia-smi lists them.

    This check precedes a download, and uses no GPU. If nvidia-smi gives no sizes, the check passes.
    """
    if sizes := card_sizes():
        _check_fits_share(spec, config, int(_share_of(spec, max(sizes))), "the largest GPU")


def card_sizes() -> list[int]:
    """Returns the bytes of each GPU of this host, as nvidia-smi lists them, or none if it gives no sizes."""
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True)
        return [int(mebibytes) << 20 for mebibytes in answer.stdout.split()]
    except (OSError, subprocess.SubprocessError, ValueError):
        return []


def room_on_card(spec: WorkerSpec, config: Config, card_bytes: float) -> float:
    """Returns an estimate of the bytes that a GPU of this size leaves for a rank's cache. Uses no GPU."""
    needed = weight_bytes(spec, config) / spec.tp + _CUDA_OVERHEAD + _TYPICAL_STEP_BYTES
    return _share_of(spec, card_bytes) - needed - image_bytes(spec, config)


def _check_fits_share(spec: WorkerSpec, config: Config, share: int, device: str) -> None:
    needed = weight_bytes(spec, config) // spec.tp + _CUDA_OVERHEAD
    if needed >= share:
        raise DisaggError(
            f"the model is too large: a rank needs {_gib(needed)} before any cache, and "
            f"gpu_memory_utilization gives it {_gib(share)} of {device}; --{spec.role}-tp divides it"
        )
    if (pinned := _pinned_bytes(spec, config)) >= (limit := memory_limit()):
        raise DisaggError(
            f"the model is too large: for a GPU its n-gram tables take {_gib(pinned)} of host memory, and "
            f"this machine allows {_gib(limit)}"
        )


def _pinned_bytes(spec: WorkerSpec, config: Config) -> int:
    """Returns the bytes of `mapped` tables that a GPU worker locks in host memory. All workers share them."""
    options = spec.options
    if options.load_format == "dummy" or not traits_of(options.kernels, options.dtype, gpu=True).graphs:
        return 0
    element_bytes = 1 if config.quantization else 2  # at least: a quantized checkpoint's table may be e4m3
    return sum(element_bytes * matrix.elements for matrix in matrix_bytes(spec, config) if matrix.mapped)


def aligned_chunk(spec: WorkerSpec) -> int:
    """Returns the maximum prefill tokens of a step, raised if need be to hold one aligned chunk."""
    traits = traits_of(spec.options.kernels, spec.options.dtype, gpu=bool(spec.gpus))
    return max(spec.chunk, traits.chunk_alignment)


def pool_size(spec: WorkerSpec, runner: "Runner", config: Config) -> tuple[int, ...]:
    """Returns how many blocks of each group a rank's pool has: (pages, slots), and each window's pages."""
    layout = runner.layout
    counts = block_counts(spec, layout, runner.max_model_len, lambda: _budget(spec, runner, config))
    if spec.gpus:
        return counts
    nbytes, room, images = layout.nbytes(*counts), host_room(spec, config), image_bytes(spec, config)
    if nbytes > room:
        pages, slots, *windows = counts
        excess = (
            f"{pages + sum(windows)} pages and {slots} state slots need {_gib(nbytes)}, "
            f"and {_gib(room)} are left for them"
        )
        if nbytes > memory_limit():
            raise DisaggError(excess)
        log.warning("%s: the worker may be killed once they fill", excess)
    elif nbytes + images > room:
        log.warning(
            "the largest images need %s, and %s are left for them: the worker may be killed by one; "
            "--mm-processor-kwargs can make them smaller, and --language-model-only refuses them",
            _gib(images),
            _gib(room - nbytes),
        )
    return counts


def block_counts(
    spec: WorkerSpec, layout: CacheLayout, max_model_len: int, default_budget: Callable[[], int]
) -> tuple[int, ...]:
    """Returns the blocks of each group: those in the options, or else as many as the budget holds."""
    options, windows = spec.options, layout.groups.windows
    pages, slots = options.num_pages, options.num_state_slots if layout.states else 0
    if pages is None or slots is None:
        budget, chunk = options.kv_cache_memory_bytes or default_budget(), aligned_chunk(spec)
        typical = max(_TYPICAL_TOKENS, _TYPICAL_WINDOWS * max(windows, default=0))
        typical = min(max_model_len, typical) if layout.page_bytes else max_model_len
        max_slots = slots or 2 * options.max_num_seqs
        try:
            fitting = layout.split(budget, tokens_per_sequence=typical, max_slots=max_slots, chunk=chunk)
        except ValueError as error:
            raise DisaggError(f"the cache's memory budget is too small: {error}") from None
        if windows:
            fitting = _with_room_for(max_model_len, chunk, fitting, layout, budget)
        slots = slots or fitting[1]
        if pages is None:
            return fitting[0], slots, *fitting[2:]
    return pages, slots, *[pages] * len(windows)


def _with_room_for(
    tokens: int, chunk: int, counts: tuple[int, ...], layout: CacheLayout, budget: int
) -> tuple[int, ...]:
    """Returns `counts`, changed so that one sequence of `tokens` tokens fits, if the budget can hold one.

    The groups that have blocks to spare each give up the same share of those.
    """
    needed = layout.groups.peak_blocks(tokens, chunk)
    raised = tuple(map(max, counts, needed))
    if layout.nbytes(*raised) <= budget:
        return raised
    if (room := budget - layout.nbytes(*needed)) < 0:
        return counts
    spare = [count - least for count, least in zip(raised, needed, strict=True)]
    spare_bytes = layout.nbytes(*spare)
    return tuple(least + extra * room // spare_bytes for least, extra in zip(needed, spare, strict=True))


def _budget(spec: WorkerSpec, runner: "Runner", config: Config) -> int:
    """Returns the bytes that a rank's pool may take by default."""
    if not spec.gpus:
        return host_budget(spec, config)
    import torch

    device = runner.kernels.device
    free, share = torch.cuda.mem_get_info(device)[0], _card_share(spec, str(device))
    needed = runner.device_bytes() + _CUDA_OVERHEAD + spec.options.additions.device_bytes
    if runner.tower_info and not runner.kernels.traits.graphs:  # a graph runner has measured its tower
        needed += image_bytes(spec, config)
    given = f"gpu_memory_utilization gives this worker {_gib(share)} of {device}"
    if needed >= share:
        raise DisaggError(f"{given}, and the model needs {_gib(needed)} before any cache")
    if share - needed > free:
        raise DisaggError(f"{given}, but only {_gib(free)} are free for its cache: lower it")
    return share - needed


def _card_share(spec: WorkerSpec, device: str) -> int:
    """Returns the bytes of a GPU's memory that this worker may use.

    They follow from the GPU's total memory, so it does not matter which of its workers starts first.
    """
    import torch

    return int(_share_of(spec, torch.cuda.mem_get_info(device)[1]))


def _share_of(spec: WorkerSpec, card_bytes: float) -> float:
    return card_bytes * spec.options.gpu_memory_utilization / spec.gpu_sharers


def weight_bytes(spec: WorkerSpec, config: Config) -> int:
    """Returns an estimate of the loaded weights' bytes, with the adapters' slots and the `Additions`."""
    additions = spec.options.additions
    models = [matrix_bytes(spec, config, predicts=additions.prediction_layer)]
    models += [matrix_bytes(spec, text_config(Path(folder))) for folder in additions.models]
    adapters = adapter_room(spec, matrix_bytes(spec, config)).nbytes if spec.options.enable_lora else 0
    return int(sum(sum(each.values()) for each in models)) + additions.cache_bytes + adapters


def adapter_limits(spec: WorkerSpec, config: Config) -> "AdapterLimits | None":
    """Returns the number and the rank of a worker's slots for adapters, or None without --enable-lora."""
    from disagg.models.adapters import AdapterLimits

    if not spec.options.enable_lora:
        return None
    return AdapterLimits(adapter_room(spec, matrix_bytes(spec, config)).slots, spec.options.max_lora_rank)


def matrix_bytes(spec: WorkerSpec, config: Config, *, predicts: bool = False) -> dict["MatrixSpec", float]:
    """Returns an estimate of the bytes of each of a model's matrices, over all of this worker's ranks.

    A `mapped` table takes none: its pages are those of its files, which the operating system may drop.
    """
    from disagg.models.outline import outline

    options = spec.options
    widened = traits_of(options.kernels, options.dtype, gpu=bool(spec.gpus)).widens_weights
    kind = None if options.quantization == "published" else options.quantization
    declared = config.quantization
    matrices = outline(config, predicts=predicts, tables=_tables(config, options.load_format)).matrices
    listed = config.unquantized.among([matrix.name for matrix in matrices])

    def element_bytes(matrix: "MatrixSpec") -> float:
        if matrix.mapped:
            return 0
        float_bytes = 4 if options.dtype == "float32" else 2
        if widened or (not matrix.head and (matrix.embeds or matrix.exact)):
            return float_bytes
        stored_as_floats = matrix.head or matrix.name in listed
        if declared and not stored_as_floats and (matrix.count > 1 or not declared.experts_only):
            return _stored_bytes(declared)
        rounded = head_kind(kind) if matrix.head else kind
        return FORMATS[rounded].bits / 8 + _SCALE_BYTES if rounded else float_bytes

    return {matrix: matrix.copies(spec.tp) * matrix.elements * element_bytes(matrix) for matrix in matrices}


def _stored_bytes(declared: Quantization) -> float:
    """Returns the bytes of a weight of a quantized checkpoint once it is loaded, with its share of scales.

    Each group of a row has a 16-bit scale, and perhaps a zero point. A GPU holds at least 4 bytes of those
    for every 128 inputs.
    """
    group = min((inputs for _, inputs in declared.blocks if inputs), default=math.inf)
    has_zeros = declared.symmetric is False
    return declared.bits / 8 + max((4 if has_zeros else 2) / group, 4 / 128)


def _tables(config: Config, load_format: str) -> Tables:
    """Returns the modules of the embedding and the head. Until they are downloaded, the config decides."""
    tensors = {}
    if config.flag("tie_word_embeddings") and load_format != "dummy":
        with contextlib.suppress(DisaggError):
            tensors = stored_tensors(config.folder)
    return find_tables(config, tensors)


def _gib(nbytes: int) -> str:
    return f"{nbytes / 2**30:.1f} GiB"
