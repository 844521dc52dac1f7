"""Whether a model fits a worker's share of the memory, and how many pages and state slots fit beside it."""

import contextlib
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from disagg.checkpoint.config import Config
from disagg.checkpoint.size import count_weights
from disagg.checkpoint.tables import find_tables
from disagg.checkpoint.tensors import stored_tensors
from disagg.errors import DisaggError
from disagg.kernels.traits import traits_of
from disagg.kernels.weight_formats import FORMATS, head_kind
from disagg.protocol.speculation import DRAFT_CACHE_BYTES
from disagg.settings.options import WorkerSpec
from disagg.worker.cgroup import memory_limit

if TYPE_CHECKING:
    from disagg.runner import Runner

_CPU_BUDGET = 2 << 30
_ROUTER_BYTES = 128 << 20
_PROCESS_BYTES = 256 << 20  # a rank's Python, torch and activations
_CUDA_OVERHEAD = 1 << 30  # the CUDA context, the graphs and the buffers of transfers
_DRAFT_MODEL_BYTES = 2 << 30  # GPU memory for a draft model's cache, graphs and steps
_SCALE_BYTES = 0.1  # the bytes of scales for each quantized weight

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
        raise DisaggError(
            f"the model is too large: {_gib(weights)} of weights{copies} need {_gib(needed)} before any "
            f"cache, and this machine allows {_gib(limit)}{remedy}"
        )
    return (limit - needed) // (spec.host_sharers * spec.tp)


def check_fits_card(spec: WorkerSpec, config: Config, device: str) -> None:
    share, needed = _card_share(spec, device), weight_bytes(spec, config) // spec.tp + _CUDA_OVERHEAD
    if needed >= share:
        raise DisaggError(
            f"the model is too large: a rank needs {_gib(needed)} before any cache, and "
            f"gpu_memory_utilization gives it {_gib(share)} of {device}; --{spec.role}-tp divides it"
        )


def aligned_chunk(spec: WorkerSpec) -> int:
    """Returns the maximum prefill tokens of a step, raised if need be to hold one aligned chunk."""
    traits = traits_of(spec.options.kernels, spec.options.dtype, gpu=bool(spec.gpus))
    return max(spec.chunk, traits.chunk_alignment)


def pool_size(spec: WorkerSpec, runner: "Runner", config: Config) -> tuple[int, int]:
    """Returns the numbers of pages and state slots: those in the options, or else as many as fit."""
    options, layout = spec.options, runner.layout
    pages, slots = options.num_pages, options.num_state_slots if layout.states else 0
    if pages is None or slots is None:
        budget = options.kv_cache_memory_bytes or _budget(spec, runner, config)
        typical = min(runner.max_model_len, 1024) if layout.page_bytes else runner.max_model_len
        max_slots = slots or 2 * options.max_num_seqs
        try:
            fitting = layout.split(budget, tokens_per_sequence=typical, max_slots=max_slots)
        except ValueError as error:
            raise DisaggError(f"the cache's memory budget is too small: {error}") from None
        pages, slots = pages or fitting[0], slots or fitting[1]
    if not spec.gpus and (nbytes := layout.nbytes(pages, slots)) > (room := host_room(spec, config)):
        excess = (
            f"{pages} pages and {slots} state slots need {_gib(nbytes)}, and {_gib(room)} are left for them"
        )
        if nbytes > memory_limit():
            raise DisaggError(excess)
        log.warning("%s: the worker may be killed once they fill", excess)
    return pages, slots


def _budget(spec: WorkerSpec, runner: "Runner", config: Config) -> int:
    """Returns the bytes that a rank's pool may take by default."""
    if not spec.gpus:
        return min(_CPU_BUDGET, memory_limit() // 8, host_room(spec, config))
    import torch

    device = runner.kernels.device
    free, share = torch.cuda.mem_get_info(device)[0], _card_share(spec, str(device))
    needed = runner.device_bytes() + _CUDA_OVERHEAD
    if runner.speculation and runner.speculation.model:
        needed += _DRAFT_MODEL_BYTES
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

    return int(torch.cuda.mem_get_info(device)[1] * spec.options.gpu_memory_utilization / spec.gpu_sharers)


def weight_bytes(spec: WorkerSpec, config: Config) -> int:
    """Returns an estimate of the loaded weights' bytes, plus a draft model's weights and cache."""
    options, speculation = spec.options, spec.options.speculation()
    configs = [config, Config(Path(speculation.model))] if speculation and speculation.model else [config]
    nbytes = DRAFT_CACHE_BYTES * (len(configs) - 1)
    widened = traits_of(options.kernels, options.dtype, gpu=bool(spec.gpus)).widens_weights
    plain = 4 if options.dtype == "float32" else 2
    kind = None if options.quantization == "published" else options.quantization
    head_format = FORMATS[rounded] if (rounded := head_kind(kind)) else None
    for each in configs:
        bits = each.quantization.bits if each.quantization else FORMATS[kind].bits if kind else None
        narrow = bits / 8 + _SCALE_BYTES if bits and not widened else plain
        head = head_format.bits / 8 + _SCALE_BYTES if narrow < plain and head_format else plain
        table = each.size("vocab_size") * each.size("hidden_size")
        body = count_weights(each) - table * (1 if each.flag("tie_word_embeddings") else 2)
        embedding = 0 if _has_one_table(each, options.load_format) else plain
        nbytes += int(body * narrow + table * (head + embedding))
    return nbytes


def _has_one_table(config: Config, load_format: str) -> bool:
    """Returns whether the embedding is also the head.

    Until the weights are downloaded, the config decides.
    """
    tensors = {}
    if config.flag("tie_word_embeddings") and load_format != "dummy":
        with contextlib.suppress(DisaggError):
            tensors = stored_tensors(config.folder)
    return find_tables(config, tensors).tied


def _gib(nbytes: int) -> str:
    return f"{nbytes / 2**30:.1f} GiB"
