"""The facts that the server needs from a model's config.json and generation_config.json."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from disagg.checkpoint.config import Config
from disagg.checkpoint.hub import Checkpoint
from disagg.checkpoint.overrides import SAMPLING_FIELDS, read_generation_config
from disagg.checkpoint.vision import NoTower, UnsupportedTower, read_vision
from disagg.errors import DisaggError

__all__ = ["ModelFacts", "read_facts"]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelFacts:
    vocab_size: int
    max_positions: int
    eos_token_ids: tuple[int, ...]
    sampling_defaults: dict[str, float | int]  # keyed by the field names of `SamplingParams`
    longest_answer: int | None = None


def read_facts(checkpoint: Checkpoint, tokenizer_ends: Sequence[int] = ()) -> ModelFacts:
    """Returns a model's facts.

    The end tokens of all files are merged, because Qwen3.5 names its end-of-turn token only in its tokenizer.
    """
    config = checkpoint.config()
    if config.unknown:
        log.warning("config.json has options that we do not know, and ignore: %s", config.unknown)
    _warn_of_tower(config)
    generation, longest_answer = read_generation_config(checkpoint.folder, checkpoint.files)
    vocab_size = config.size("vocab_size")
    named = [generation.get("eos_token_id"), *config.eos_token_ids, *tokenizer_ends]
    ends = [token for value in named for token in _token_ids(value) if 0 <= token < vocab_size]
    defaults: dict[str, Any] = {ours: generation.get(name) for name, ours in SAMPLING_FIELDS.items()}
    defaults = {name: value for name, value in defaults.items() if value is not None}
    return ModelFacts(vocab_size, config.max_positions, tuple(dict.fromkeys(ends)), defaults, longest_answer)


def _warn_of_tower(config: Config) -> None:
    try:
        if unknown := read_vision(config).unknown:
            log.warning(
                "config.json's vision_config has options that we do not know, and ignore: %s", unknown
            )
    except UnsupportedTower as error:
        log.warning("%s. The model serves only text.", error)
    except NoTower:
        pass


def _token_ids(value: Any) -> list[int]:
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token) is int for token in ids):
        raise DisaggError(f"the model's eos_token_id must be token ids, not {value!r}")
    return ids
