"""Which proposer of drafts a worker runs, and the files that it needs.

Without `--speculative-config`, kernels that run in CUDA graphs use the checkpoint's prediction layer, `mtp`.
Where that cannot be done, and on the native kernels, the default is `ngram`. The torch kernels get none,
since there drafts could change a token.

The prediction layer has its own part of each page, so a server's workers must all have it, or none.
"""

import contextlib
import logging
from dataclasses import replace

import msgspec

from disagg.checkpoint import hub
from disagg.checkpoint.config import Config
from disagg.checkpoint.identity import identify
from disagg.checkpoint.model_types import FAMILIES
from disagg.checkpoint.overrides import read_config
from disagg.checkpoint.tensors import has_weights, stored_tensors, tensor_names
from disagg.errors import DisaggError
from disagg.kernels.traits import TRAITS, traits_of
from disagg.protocol.speculation import Speculation
from disagg.settings.options import FileOptions
from disagg.settings.specs import WorkerSpec
from disagg.worker.image_sizing import required_config
from disagg.worker.sizing import card_sizes, requested_bytes, room_on_card

_NGRAM, _MTP = Speculation("ngram"), Speculation("mtp")
_MAX_SHARE = 0.5  # by default, the prediction layer may take at most this share of the cache's memory

log = logging.getLogger(__name__)


def locate(spec: WorkerSpec, checkpoint: hub.Checkpoint) -> tuple[WorkerSpec, list[hub.Checkpoint]]:
    """Returns `spec` with a folder in place of any draft model's name, and that model. Fetches no weights.

    Raises if the proposer that was asked for does not suit `checkpoint`.
    """
    speculation, config = spec.options.speculation(), checkpoint.config()
    if spec.options.additions.prediction_layer and not config.family.prediction:
        able = ", ".join(name for name, family in FAMILIES.items() if family.prediction)
        raise DisaggError(f"mtp is implemented for {able}, not for {config.model_type}")
    if _may_default_to_mtp(spec) and config.family.prediction:
        # If the index of tensors cannot be fetched, `_has_layer` goes by config.json instead.
        with contextlib.suppress(DisaggError):
            checkpoint.fetch_index()
    if not (speculation and speculation.model):
        return spec, []
    files = FileOptions(download_dir=checkpoint.files.download_dir)
    draft = hub.resolve(speculation.model, speculation.revision, files)
    if identify(draft, None).tokenizer != identify(checkpoint, None).tokenizer:
        raise DisaggError(f"the draft model {speculation.model} has another tokenizer than {checkpoint.name}")
    return _running(spec, msgspec.structs.replace(speculation, model=str(draft.folder))), [draft]


def check_weights(spec: WorkerSpec, checkpoint: hub.Checkpoint) -> None:
    """Raises if the downloaded weights lack the prediction layer that was asked for."""
    marker = checkpoint.config().family.prediction
    if spec.options.additions.prediction_layer and marker not in stored_tensors(checkpoint.folder):
        raise DisaggError(f"mtp needs a prediction layer, and the weights of {checkpoint.name} have none")


def settle(spec: WorkerSpec, card_bytes: float | None = None) -> WorkerSpec:
    """Returns `spec` with its default proposer filled in, and logs any choice. `spec.model` is a folder.

    `card_bytes` is the memory of the worker's GPU, by default that of the host's smallest.
    """
    from disagg.kernels.load import name_here  # imports torch, which the launcher seldom needs

    traits = TRAITS[name_here(spec.options.kernels, spec.options.dtype, gpu=bool(spec.gpus))]
    if spec.options.speculative_config is not None or not traits.invariant:
        return spec
    if not traits.graphs:
        return _running(spec, _NGRAM)
    obstacle = _obstacle(spec, card_bytes)
    log.info("speculative decoding: %s", f"ngram, and not mtp, since {obstacle}" if obstacle else "mtp")
    return _running(spec, _NGRAM if obstacle else _MTP)


def agree(
    specs: list[WorkerSpec], checkpoint: hub.Checkpoint, card_bytes: float | None = None
) -> list[WorkerSpec]:
    """Returns a server's specs, with `ngram` in place of the default unless every worker can run `mtp`.

    Otherwise the default stays open, so that a worker which restarts on other weights settles it anew.
    """
    kinds = {(spec.options, spec.tp, spec.gpu_sharers, bool(spec.gpus)): spec for spec in specs}.values()
    if len(kinds) == 1 or not any(map(_may_default_to_mtp, kinds)):
        return specs
    for spec in kinds:
        if _may_default_to_mtp(spec):
            obstacle = _obstacle(checkpoint.given_to(spec), card_bytes)
        else:
            obstacle = (
                "" if spec.options.additions.prediction_layer else f"the {spec.role} workers run without it"
            )
        if obstacle:
            if checkpoint.config().family.prediction:
                log.info("mtp is not this server's default, since %s", obstacle)
            return [_running(each, _NGRAM) if _may_default_to_mtp(each) else each for each in specs]
    return specs


def outcomes(spec: WorkerSpec) -> list[WorkerSpec]:
    """Returns a spec for each cache layout that a worker with these options may have, on any host."""
    has_layer = read_config(spec.model, spec.files).family.prediction
    return [spec, _running(spec, _MTP)] if has_layer and _may_default_to_mtp(spec) else [spec]


def _obstacle(spec: WorkerSpec, card_bytes: float | None) -> str:
    """Returns why the worker cannot have the prediction layer by default, or nothing if it can."""
    config = read_config(spec.model, spec.files)
    try:
        if not _has_layer(config):
            return "the checkpoint has no prediction layer that disagg implements"
        from disagg.models.probe import check_prediction_layer  # imports torch

        stored = spec.options.load_format != "dummy" and has_weights(config.folder)
        check_prediction_layer(config, spec.tp, spec.options.enable_expert_parallel, stored)
    except DisaggError as error:
        return f"its layer cannot be loaded: {error}"
    if spec.gpus and (card := card_bytes or min(card_sizes(), default=0)) and not _fits(spec, card):
        return f"its layer would take too much of the cache's memory on a {spec.role} worker's GPU"
    return ""


def _fits(spec: WorkerSpec, card_bytes: float) -> bool:
    """Returns whether the layer leaves enough of the cache's memory, and all that the options ask for."""
    from disagg.worker.rehearsal import worker_outline

    config, with_layer = required_config(spec), _running(spec, _MTP)
    requested = requested_bytes(spec, worker_outline(with_layer).layout)
    needed = max((1 - _MAX_SHARE) * room_on_card(spec, config, card_bytes), requested)
    return room_on_card(with_layer, config, card_bytes) >= needed


def _has_layer(config: Config) -> bool:
    """Returns whether the checkpoint has a prediction layer.

    The tensors' names decide if they are known, since many fine-tunes drop the layer and keep its option.
    """
    family = config.family
    if not family.prediction:
        return False
    if names := tensor_names(config.folder):
        return family.prediction in names
    return not family.prediction_count or bool(config.inert(family.prediction_count))


def _may_default_to_mtp(spec: WorkerSpec) -> bool:
    options = spec.options
    return (
        options.speculative_config is None
        and traits_of(options.kernels, options.dtype, gpu=bool(spec.gpus)).graphs
    )


def _running(spec: WorkerSpec, speculation: Speculation) -> WorkerSpec:
    return replace(spec, options=replace(spec.options, speculative_config=speculation))
