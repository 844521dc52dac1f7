"""The part of a worker's start that needs no weights and no GPU, for `--dry-run` and `disagg plan`."""

import torch

import transfer
from disagg.checkpoint.overrides import read_config
from disagg.errors import DisaggError
from disagg.kernels import load_kernels
from disagg.kernels.traits import REFERENCE
from disagg.models.loader import Formats, Loader
from disagg.models.outline import Outline, outline
from disagg.models.parallel.collectives import Collectives
from disagg.models.weights import DummyWeights
from disagg.runner import Runner
from disagg.runner.eager import EagerRunner
from disagg.settings.options import WorkerSpec
from disagg.worker.sizing import pool_size


def worker_outline(spec: WorkerSpec) -> Outline:
    """Returns the outline of this worker's model. `spec.model` is a folder."""
    options, speculation = spec.options, spec.options.speculation()
    return outline(
        read_config(spec.model, spec.files),
        dtype=_dtype(spec),
        page_size=options.page_size,
        tp=spec.tp,
        fp8_pages=options.kv_cache_dtype == "fp8",
        predicts=speculation is not None and speculation.method == "mtp",
    )


def empty_runner(spec: WorkerSpec) -> Runner:
    """Returns rank 0's runner on the CPU, with every layer but no weight matrix. `spec.model` is a folder."""
    options, config = spec.options, read_config(spec.model, spec.files)
    kernels = load_kernels(REFERENCE if spec.gpus else options.kernels, _dtype(spec), "cpu")
    sizes = options.page_size, options.context_length(config.max_positions)
    formats = Formats(fp8_pages=options.kv_cache_dtype == "fp8")
    load = Loader(config, DummyWeights(), kernels, Collectives(0, spec.tp), *sizes, formats)
    load.keep = lambda name, pack: None
    return EagerRunner(load, options.max_num_seqs, options.speculation())


def rehearse(spec: WorkerSpec) -> None:
    """Raises the errors that starting this worker would, as far as they show without weights or a GPU."""
    runner = empty_runner(spec)
    if spec.gpus:
        return
    pool_size(spec, runner, read_config(spec.model, spec.files))
    try:
        memory, name = transfer.allocate(1 << 12, "cpu"), spec.options.transport
        transfer.Endpoint(
            memory, name, host=spec.host, advertise=spec.advertise, key=spec.key or None
        ).close()
    except transfer.TransferError as error:
        raise DisaggError(str(error)) from None


def _dtype(spec: WorkerSpec) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, "bfloat16" if spec.options.dtype == "auto" else spec.options.dtype)
    return dtype
