"""The files that a worker loads its model from, and their identity."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from disagg.checkpoint import hub
from disagg.checkpoint.identity import hash_weights, identify, weights_stamp
from disagg.checkpoint.overrides import read_config
from disagg.checkpoint.tensors import has_weights, stored_tensors
from disagg.checkpoint.zero_points import has_misleading_zero_points
from disagg.errors import DisaggError
from disagg.protocol.identity import DUMMY_WEIGHTS, ModelIdentity
from disagg.settings.specs import WorkerSpec
from disagg.worker import defaults, proposer
from disagg.worker.image_sizing import required_config
from disagg.worker.sizing import check_fits_largest_card, host_room


def fetch_for(
    specs: list[WorkerSpec], checkpoint: hub.Checkpoint, *, download: bool = True
) -> list[WorkerSpec]:
    """Downloads the weights that these workers of one host need. Raises first if they could not run them.

    Returns the specs with folders in place of the models' names. Without `download`, it only checks.
    """
    local, wanted, config = [], [], checkpoint.config()
    for spec in specs:
        spec, others = proposer.locate(spec, checkpoint)
        options, models = spec.options, [checkpoint, *others]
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
        if options.dtype == "float16" and not config.family.float16:
            raise DisaggError(f"{config.model_type} overflows float16: use --dtype bfloat16 or float32")
        if options.load_format != "dummy" and (download or not any(each.commit for each in models)):
            wanted.append((spec, models))
            # This check imports torch, so the launcher makes it only if it could save a download.
            if not all(has_weights(each.folder) for each in models):
                _check_can_load(local[-1])
    for model in {each.folder: each for _, models in wanted for each in models}.values():
        model.fetch_weights()
    for spec, _ in wanted:
        proposer.check_weights(spec, checkpoint)
    return local


def _check_can_load(spec: WorkerSpec) -> None:
    """Raises if the worker's ranks cannot divide the model, or their shares do not fit the memory."""
    from disagg.worker.rehearsal import worker_outline

    worker_outline(spec)
    check_size = check_fits_largest_card if spec.gpus else host_room
    check_size(spec, required_config(spec))


class ModelFiles:
    """A worker's model folder, with its config and identity.

    A thread hashes the weights while the model loads, so that the two share each read from the disk.
    """

    def __init__(self, spec: WorkerSpec) -> None:
        self.checkpoint = checkpoint = hub.resolve(spec.model, spec.revision, spec.files)
        [self.spec] = map(defaults.settle, fetch_for([spec], checkpoint))
        self.folder = folder = checkpoint.folder
        self.config = read_config(folder, self.spec.files)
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
