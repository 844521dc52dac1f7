"""The facts that the server needs from a model's config.json and generation_config.json."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from disagg.checkpoint.config import Config, read_json
from disagg.errors import DisaggError

__all__ = ["LONGEST_ANSWER", "SAMPLING_FIELDS", "ModelFacts", "read_facts"]

LONGEST_ANSWER = "disagg_longest_answer"  # a key that overlay.py adds to generation_config.json
SAMPLING_FIELDS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelFacts:
    vocab_size: int
    max_positions: int
    eos_token_ids: tuple[int, ...]
    sampling_defaults: dict[str, float | int]  # keyed by the field names of `SamplingParams`
    longest_answer: int | None = None


def read_facts(folder: Path, tokenizer_eos: int | None = None) -> ModelFacts:
    """Returns the facts of the model in `folder`.

    The end tokens of all files are merged, because Qwen3.5 names its end-of-turn token only in its tokenizer.
    """
    config = Config(folder)
    if config.unknown:
        log.warning("config.json has options that we do not know, and ignore: %s", config.unknown)
    path = folder / "generation_config.json"
    generation = read_json(path) if path.exists() else {}
    vocab_size = config.size("vocab_size")
    named = [generation.get("eos_token_id"), *config.eos_token_ids, tokenizer_eos]
    ends = [token for value in named for token in _token_ids(value) if 0 <= token < vocab_size]
    defaults: dict[str, Any] = {ours: generation.get(name) for name, ours in SAMPLING_FIELDS.items()}
    defaults = {name: value for name, value in defaults.items() if value is not None}
    return ModelFacts(
        vocab_size, config.max_positions, tuple(dict.fromkeys(ends)), defaults, generation.get(LONGEST_ANSWER)
    )


def _token_ids(value: Any) -> list[int]:
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token) is int for token in ids):
        raise DisaggError(f"the model's eos_token_id must be token ids, not {value!r}")
    return ids
