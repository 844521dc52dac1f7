"""The files that a worker loads its model from, and their identity."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import msgspec

from disagg.checkpoint import hub
from disagg.checkpoint.identity import hash_weights, identify, weights_stamp
from disagg.checkpoint.model_types import FAMILIES
from disagg.checkpoint.tensors import stored_tensors, weight_files
from disagg.checkpoint.zero_points import has_misleading_zero_points
from disagg.errors import DisaggError
from disagg.protocol.identity import DUMMY_WEIGHTS, ModelIdentity
from disagg.settings.options import FileOptions, WorkerSpec
from disagg.worker.sizing import check_fits_largest_card, host_room


def fetch_for(
    specs: list[WorkerSpec], checkpoint: hub.Checkpoint, *, download: bool = True
) -> list[WorkerSpec]:
    """Downloads the weights that these workers of one host need. Raises first if they could not run them.

    Returns the specs with folders in place of the models' names. Without `download`, it only checks.
    """
    local, wanted, config = [], [], checkpoint.config()
    for spec in specs:
        options, speculation, models = spec.options, spec.options.speculation(), [checkpoint]
        if speculation and speculation.model:
            models.append(draft := _draft_model(speculation.model, speculation.revision, checkpoint))
            local_draft = msgspec.structs.replace(speculation, model=str(draft.folder))
            options = replace(options, speculative_config=local_draft)
        if options.quantization == "published" and not config.quantization:
            raise DisaggError(
                f"{checkpoint.name} is not quantized: --quantization int8, int4 or fp8 does that"
            )
        if config.quantization and options.quantization not in (
            None,
            "published",
            config.quantization.method,
        ):
            raise DisaggError(
                f"{checkpoint.name} is quantized already, as {config.quantization}: drop --quantization"
            )
        if options.quantization and config.quantization:
            options = replace(options, quantization=None)
        local.append(replace(checkpoint.given_to(spec), options=options))
        predicts = speculation is not None and speculation.method == "mtp"
        if predicts and not config.family.prediction:
            able = ", ".join(name for name, family in FAMILIES.items() if family.prediction)
            raise DisaggError(f"mtp is implemented for {able}, not for {config.model_type}")
        if options.dtype == "float16" and not config.family.float16:
            raise DisaggError(f"{config.model_type} overflows float16: use --dtype bfloat16 or float32")
        if options.load_format != "dummy" and (download or not any(each.commit for each in models)):
            wanted.append((models, predicts))
            # Sizing imports torch, so the launcher checks the size only if that could save a download.
            if not all(map(_has_weights, models)):
                check_size = check_fits_largest_card if spec.gpus else host_room
                check_size(local[-1], config)
    for model in {each.folder: each for models, _ in wanted for each in models}.values():
        model.fetch_weights()
    predicts = any(predicts for _, predicts in wanted)
    if predicts and config.family.prediction not in stored_tensors(checkpoint.folder):
        raise DisaggError(f"mtp needs a prediction layer, and the weights of {checkpoint.name} have none")
    return local


def _has_weights(checkpoint: hub.Checkpoint) -> bool:
    try:
        return bool(weight_files(checkpoint.folder))
    except DisaggError:
        return False


def _draft_model(name: str, revision: str | None, target: hub.Checkpoint) -> hub.Checkpoint:
    draft = hub.resolve(name, revision, FileOptions(download_dir=target.files.download_dir))
    if identify(draft, None).tokenizer != identify(target, None).tokenizer:
        raise DisaggError(f"the draft model {name} has another tokenizer than {target.name}")
    return draft


class ModelFiles:
    """A worker's model folder, with its config and identity.

    A thread hashes the weights while the model loads, so that the two share each read from the disk.
    """

    def __init__(self, spec: WorkerSpec) -> None:
        self.checkpoint = checkpoint = hub.resolve(spec.model, spec.revision, spec.files)
        [self.spec] = fetch_for([spec], checkpoint)
        self.folder = folder = checkpoint.folder
        self.config = checkpoint.config()
        if not spec.gpus:
            host_room(self.spec, self.config)
        self._stamp = None if spec.options.load_format == "dummy" else weights_stamp(folder)
        self._digest: str | None = None if self._stamp else DUMMY_WEIGHTS
        pool = ThreadPoolExecutor(1)
        self._identity = pool.submit(identify, checkpoint, None)
        self._hashing = pool.submit(lambda: self._digest or hash_weights(folder, lambda: not self._digest))
        pool.shutdown(wait=False)

    def fingerprint(self) -> dict[str, str]:
        """Returns what sets these files' pages apart from those that an earlier release computed wrongly."""
        declared = self.config.quantization
        if self._stamp and declared and has_misleading_zero_points(declared, stored_tensors(self.folder)):
            return {"zero point": "the middle code"}
        return {}

    def identity(self, digest: str | None) -> ModelIdentity:
        """Returns the model's identity. Call it once every rank has loaded.

        `digest` is the weights' hash, if that is known already. Raises if the weights changed during the
        load.
        """
        self._digest = self._digest or digest or self._hashing.result()
        if self._stamp and self._stamp != weights_stamp(self.folder):
            raise DisaggError(f"the weights in {self.folder} were replaced while they were being loaded")
        return replace(self._identity.result(), weights=self._digest)
