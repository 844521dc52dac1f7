"""How many pages and state slots a worker gets."""

import psutil
import torch

from disagg.errors import DisaggError
from disagg.options import WorkerSpec
from disagg.runner import Runner

_CPU_BUDGET = 2 << 30
_CUDA_OVERHEAD = 1 << 30  # the context, cuBLAS's workspaces, the graphs and the buffers of transfers


def pool_size(spec: WorkerSpec, runner: Runner, max_model_len: int) -> tuple[int, int]:
    options, layout = spec.options, runner.layout
    pages, slots = options.num_pages, options.num_state_slots if layout.states else 0
    if pages is None or slots is None:
        budget = options.kv_cache_memory_bytes or _budget(spec, runner)
        typical = min(max_model_len, 1024) if layout.page_bytes else max_model_len
        try:
            fitting = layout.split(
                budget, tokens_per_sequence=typical, max_slots=slots or 2 * options.max_num_seqs
            )
        except ValueError as error:
            raise DisaggError(f"the cache's memory budget is too small: {error}") from None
        pages, slots = pages or fitting[0], slots or fitting[1]
    if runner.kernels.device.type == "cpu" and layout.nbytes(pages, slots) > psutil.virtual_memory().total:
        raise DisaggError(f"{pages} pages and {slots} state slots need more memory than this host has")
    return pages, slots


def _budget(spec: WorkerSpec, runner: Runner) -> int:
    device = runner.kernels.device
    if device.type == "cpu":
        return min(_CPU_BUDGET, psutil.virtual_memory().total // 8)
    # The share comes from the card's size, so it is the same whichever of its workers starts first.
    free, total = torch.cuda.mem_get_info(device)
    share = int(total * spec.options.gpu_memory_utilization / spec.gpu_sharers)
    needed = runner.device_bytes() + _CUDA_OVERHEAD
    given = f"gpu_memory_utilization gives this worker {share / 2**30:.1f} GiB of {device}"
    if needed >= share:
        raise DisaggError(f"{given}, and the model needs {needed / 2**30:.1f} GiB before any cache")
    if share - needed > free:
        raise DisaggError(f"{given}, but only {free / 2**30:.1f} GiB are free for its cache: lower it")
    return share - needed
