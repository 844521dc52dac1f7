"""The part of a worker's start that needs no weights and no GPU, for `--dry-run` and `disagg plan`."""

import transfer
from disagg.checkpoint.overrides import read_config
from disagg.errors import DisaggError
from disagg.models.outline import Outline, outline
from disagg.settings.specs import WorkerSpec
from disagg.worker.rank import compute_dtype, empty_runner
from disagg.worker.sizing import pool_size


def worker_outline(spec: WorkerSpec) -> Outline:
    """Returns the outline of this worker's model. `spec.model` is a folder."""
    options = spec.options
    return outline(
        read_config(spec.model, spec.files),
        dtype=compute_dtype(spec),
        page_size=options.page_size,
        tp=spec.tp,
        whole_experts=options.enable_expert_parallel,
        fp8_pages=options.kv_cache_dtype == "fp8",
        predicts=options.additions.prediction_layer,
    )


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
