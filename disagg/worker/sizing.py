"""How many pages and state slots a worker gets."""

import psutil
import torch

from disagg.errors import DisaggError
from disagg.options import WorkerSpec
from disagg.runner import Runner

_CPU_BUDGET = 2 << 30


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
    _, total = torch.cuda.mem_get_info(device)
    share = total * spec.options.gpu_memory_utilization / spec.gpu_sharers
    return int(share) - torch.cuda.memory_reserved(device)
