"""Finds a model's files: in a local folder, or at one commit on Hugging Face, through the hub's cache."""

import contextlib
import glob
import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from disagg.checkpoint.config import Config
from disagg.checkpoint.overrides import read_config, read_generation_config
from disagg.checkpoint.tensors import INDEX, SINGLE, other_format, shard_names, weight_files
from disagg.checkpoint.tokenizer_files import TEKKEN, TIKTOKEN, TOKENIZER_JSON, vocabulary_file
from disagg.errors import DisaggError
from disagg.settings.options import FileOptions
from disagg.settings.specs import StoreSpec, WorkerSpec

CONFIG_FILES = [
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "preprocessor_config.json",
    "processor_config.json",
]
TOKENIZER_FILES = [
    TOKENIZER_JSON,
    TIKTOKEN,
    TEKKEN,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
]
ADAPTER_FILES = ["adapter_config.json", "adapter_model.safetensors"]

_Spec = TypeVar("_Spec", WorkerSpec, StoreSpec)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    """A model's local folder, the user's changes to it, and where on Hugging Face to fetch its weights."""

    name: str  # the model's name or path, as the user gave it
    folder: Path
    commit: str | None = None  # None for a local folder
    listing: list[str] | None = None  # the hub's files at that commit; None if the hub did not answer
    files: FileOptions = field(default_factory=FileOptions)  # with local folders in place of names

    @property
    def tokenizer(self) -> Path:
        """Returns the folder that has the tokenizer."""
        return Path(self.files.tokenizer or self.folder)

    def config(self) -> Config:
        return read_config(self.folder, self.files)

    def given_to(self, spec: _Spec) -> _Spec:
        """Returns `spec` with this model's local folder and changes, for a process on this host."""
        return replace(spec, model=str(self.folder), files=self.files)

    def fetch_index(self) -> None:
        """Downloads the list of the tensors and their files, if the model is on Hugging Face and has one."""
        if self.commit:
            _download(self.name, self.commit, [INDEX], self.listing, self.files.download_dir)

    def fetch_weights(self) -> None:
        """Downloads the weights if they are on Hugging Face, and raises if a weight file is missing."""
        if self.commit:
            self.fetch_index()
            shards = map(glob.escape, shard_names(self.folder))
            _download(self.name, self.commit, [SINGLE, *shards], self.listing, self.files.download_dir)
        weight_files(self.folder)


def resolve(model: str, revision: str | None = None, files: FileOptions | None = None) -> Checkpoint:
    """Finds a model, checks that it is supported, and fetches every file but its weights.

    A branch or tag is resolved to a commit here.
    """
    files = files or FileOptions()
    checkpoint = _find(model, revision, [*CONFIG_FILES, *TOKENIZER_FILES], files.download_dir)
    if files.tokenizer or files.tokenizer_revision:
        name = files.tokenizer or model
        own_revision = files.tokenizer_revision or (checkpoint.commit if name == model else None)
        tokenizer = _find(name, own_revision, TOKENIZER_FILES, files.download_dir).folder
        if not vocabulary_file(tokenizer):
            raise DisaggError(f"cannot load the tokenizer of {name}: it has no tokenizer.json")
        files = replace(files, tokenizer=str(tokenizer), tokenizer_revision=None)
    if files.generation_config not in ("auto", "vllm"):
        files = replace(files, generation_config=str(Path(files.generation_config).expanduser().absolute()))
    checkpoint = replace(checkpoint, files=files)
    checkpoint.config().layer_types()  # `Config` and `layer_types` refuse what is not implemented
    read_generation_config(checkpoint.folder, files)  # refuses invalid overrides
    return checkpoint


def _find(name: str, revision: str | None, wanted: list[str], cache: str | None) -> Checkpoint:
    """Finds a model or tokenizer in a folder, or downloads its `wanted` files from Hugging Face.

    The first of the `wanted` files is required, and the others are optional. But `tiktoken.model` or
    `tekken.json` can stand in for `tokenizer.json`.
    """
    folder, is_model = Path(name).expanduser(), wanted[0] == "config.json"
    if name and folder.is_dir():
        if revision:
            log.warning("the revision is ignored, since %s is a folder", name)
        if (
            is_model
            and not (folder / wanted[0]).exists()
            and (cause := other_format(map(str, folder.iterdir())))
        ):
            raise DisaggError(f"cannot load model {name}: {cause}")
        # Symbolic links stay unresolved, so that pointing one at new weights takes effect when a worker
        # restarts.
        return Checkpoint(name, folder.absolute())
    if folder.exists() or name.startswith((".", "/", "~")):
        cause = other_format([name]) if folder.exists() else None
        raise DisaggError(
            f"{'model' if is_model else 'tokenizer'} {name} is not a folder" + (f": {cause}" if cause else "")
        )
    listing = _list_files(name, revision, cache)
    if is_model and listing is not None and (cause := other_format(listing)):
        raise DisaggError(f"cannot fetch model {name}: {cause}")
    others = () if is_model else (TIKTOKEN, TEKKEN)
    required = next((each for each in others if each in (listing or ())), wanted[0])
    if listing is not None and required not in listing:
        raise DisaggError(f"cannot fetch model {name}: it has no {required}")
    if listing is not None:
        revision = _commit(name, revision, required, cache)
    folder = _download(name, revision, wanted, listing, cache)
    return Checkpoint(name, folder, folder.name, listing)


def fetch(model: str, *, weights: bool = True) -> Path:
    """Returns the folder of a local or Hugging Face model, after downloading it if necessary."""
    checkpoint = resolve(model)
    if weights:
        checkpoint.fetch_weights()
    return checkpoint.folder


def fetch_adapter(name: str) -> Path:
    """Returns the folder of an adapter on Hugging Face, after downloading it if necessary."""
    listing = _list_files(name, None, None)
    if listing is not None and (missing := [file for file in ADAPTER_FILES if file not in listing]):
        raise DisaggError(
            f"cannot fetch adapter {name}: {other_format(listing) or f'it has no {missing[0]}'}"
        )
    commit = None if listing is None else _commit(name, None, ADAPTER_FILES[0], None)
    return _download(name, commit, ADAPTER_FILES, listing, None)


def _list_files(model: str, revision: str | None, cache: str | None) -> list[str] | None:
    """Returns the names of a model's files on the hub, or None if only the cache can be used.

    Unlike a download, this request has a time limit, so an unreachable hub cannot hang the start.
    """
    from huggingface_hub import constants, errors, model_info

    try:
        files = model_info(model, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT).siblings
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError) as error:
        with contextlib.suppress(DisaggError):  # the cache may hold a model that the hub no longer has
            _download(model, revision, [], None, cache)
            return None
        raise _explain(error, model, revision) from None
    except Exception as error:  # the hub's client passes on its HTTP library's errors
        log.info("Hugging Face did not answer, so only its cache is used: %s", _first_line(error))
        return None
    return [file.rfilename for file in files or ()]


def _commit(model: str, revision: str | None, file: str, cache: str | None) -> str:
    """Downloads `file`, and returns the commit that it was served from.

    The API is not asked for the commit, because a mirror's API may name one that the mirror does not hold.
    """
    from huggingface_hub import hf_hub_download

    try:
        path = hf_hub_download(model, file, revision=revision, cache_dir=cache, tqdm_class=_delayed_bar())
    except Exception as error:
        raise _explain(error, model, revision) from None
    return Path(path).parent.name


def _download(
    model: str, revision: str | None, patterns: list[str], listing: list[str] | None, cache: str | None
) -> Path:
    """Downloads the files that match `patterns`, and returns their folder.

    If `listing` is None, only the cache is used.
    """
    from huggingface_hub import snapshot_download

    try:
        # config.json is sure to exist, so asking for it stops the client's warning that nothing matched.
        wanted, offline = ["config.json", *patterns], listing is None
        folder = snapshot_download(
            model,
            revision=revision,
            allow_patterns=wanted,
            cache_dir=cache,
            local_files_only=offline,
            tqdm_class=_delayed_bar(),
        )
        return Path(folder)
    except Exception as error:
        raise _explain(error, model, revision) from None


def _delayed_bar() -> type[Any]:
    """Returns a progress bar class that shows nothing during a download's first second."""
    from huggingface_hub.utils.tqdm import tqdm

    class DelayedBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options, delay=1)  # type: ignore[no-untyped-call]

    return DelayedBar


def _explain(error: Exception, model: str, revision: str | None) -> DisaggError:
    from huggingface_hub import errors

    reasons = {
        errors.GatedRepoError: "it is gated: accept its terms on Hugging Face, and run `hf auth login`",
        errors.RepositoryNotFoundError: "it is no folder, and Hugging Face shows no such model: "
        "check the name, and for a private one run `hf auth login` or set HF_TOKEN",
        errors.HFValidationError: "it is neither a folder nor a name of the form OWNER/MODEL",
        errors.RevisionNotFoundError: f"it has no branch, tag or commit {revision!r}",
        errors.LocalEntryNotFoundError: f"it is no folder, Hugging Face did not supply it, and its revision "
        f"{revision or 'main'} is not wholly cached (`hf cache ls --revisions` lists those that are)",
    }
    reason = next((text for kind, text in reasons.items() if isinstance(error, kind)), _first_line(error))
    return DisaggError(f"cannot fetch model {model}: {reason}")


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
