"""Finds a model's files, and reads what the router must know about it. Needs no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from disagg.errors import DisaggError
from disagg.models.config import Config, read_json

__all__ = ["ModelFacts", "fetch", "read_facts", "weight_files"]

_INDEX = "model.safetensors.index.json"
_SMALL_FILES = [
    "*config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "*.jinja",
    "vocab.json",
    "merges.txt",
]
_WEIGHT_FILES = ["model*.safetensors", _INDEX]
_SAMPLING_FIELDS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


@dataclass(frozen=True)
class ModelFacts:
    vocab_size: int
    max_positions: int
    eos_token_ids: tuple[int, ...]
    sampling_defaults: dict[str, float | int]  # by the names of `SamplingParams`


def fetch(model: str, *, weights: bool = True) -> Path:
    """The folder of a local or Hugging Face model. One that is wholly cached costs no request."""
    folder = Path(model).expanduser()
    if model and folder.is_dir():
        return folder
    if folder.exists() or model.startswith((".", "/", "~")):
        raise DisaggError(f"model {model} is not a folder")
    if cached := _cached(model, weights):
        return cached
    # A model that we cannot run is refused before its weights are downloaded.
    folder = _download(model, _SMALL_FILES)
    Config(folder)
    return _download(model, _SMALL_FILES + _WEIGHT_FILES) if weights else folder


def read_facts(folder: Path | str) -> ModelFacts:
    config = Config(Path(folder))
    path = Path(folder) / "generation_config.json"
    generation = read_json(path) if path.exists() else {}
    positions = config.size("max_position_embeddings")
    if config.get("rope_type") == "yarn":
        trained = config.size("original_max_position_embeddings", positions)
        positions = max(positions, int(trained * config.number("factor")))
    ends = _token_ids(generation.get("eos_token_id")) + _token_ids(config.get("eos_token_id"))
    return ModelFacts(
        vocab_size=config.size("vocab_size"),
        max_positions=positions,
        eos_token_ids=tuple(dict.fromkeys(ends)),
        sampling_defaults={
            ours: generation[name]
            for name, ours in _SAMPLING_FIELDS.items()
            if generation.get(name) is not None
        },
    )


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that a checkpoint consists of, all of which exist."""
    if (folder / _INDEX).exists() and not (folder / "model.safetensors").exists():
        shards = read_json(folder / _INDEX).get("weight_map")
        if not isinstance(shards, dict):
            raise DisaggError(f"{folder / _INDEX} has no weight_map")
        files = [folder / name for name in sorted({str(name) for name in shards.values()})]
    else:
        files = [folder / "model.safetensors"]
    for path in files:
        if not path.is_file():
            raise DisaggError(f"weight file {path} is missing (only safetensors are read)")
    return files


def _token_ids(value: Any) -> list[int]:
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token) is int for token in ids):
        raise DisaggError(f"the model's eos_token_id must be token ids, not {value!r}")
    return ids


def _cached(model: str, weights: bool) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(model, "config.json")
        if not isinstance(config, str):
            return None
        folder = Path(config).parent
        if weights:
            weight_files(folder)
    except (ValueError, DisaggError):
        return None
    return (
        folder
        if all((folder / name).exists() for name in ("tokenizer.json", "tokenizer_config.json"))
        else None
    )


def _download(model: str, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(model, allow_patterns=patterns))
    except errors.GatedRepoError:
        reason = "it is gated; accept its terms on Hugging Face and run `hf auth login`"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = "it is neither a folder nor a model on Hugging Face"
    except errors.LocalEntryNotFoundError:
        reason = "it is not a folder, it is not cached, and Hugging Face did not supply it"
    except Exception as error:  # the client lets its HTTP library's own errors through
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
    raise DisaggError(f"cannot fetch model {model}: {reason}")
