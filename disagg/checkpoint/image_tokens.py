"""How a language model treats an image's tokens. A worker needs these rules even if it runs no tower."""

from typing import NamedTuple

from disagg.checkpoint.config import Config

# transformers' `mrope_section` for a config that has none, by the start of the model type.
_SECTIONS = {"qwen3_vl": (24, 20, 20), "qwen3_5": (11, 11, 10), "qwen4": (11, 11, 10)}
_QWEN4_IMAGE_TOKEN = 248056  # transformers' default, in the only family whose layers read the id


class ImageTokens(NamedTuple):
    """The options of config.json that matter only to prompts with images."""

    placeholder: int  # the id that an image's tokens have for n-grams, penalties, proposers and logprobs
    padding: int  # the id that an image's tokens have in Gemma 4's per-layer embeddings
    # M-RoPE's frequencies for time, height and width. None if the model has ordinary rotary positions, and
    # empty if `mrope_section` is not valid: such a model serves only text.
    sections: tuple[int, ...] | None
    group: int  # the tokens that share one of an indexer's keys, or 1
    bidirectional: bool  # whether the sliding layers let an image's tokens attend to each other both ways

    @classmethod
    def of(cls, config: Config) -> "ImageTokens":
        placeholder = _token(config, "image_token_id", _QWEN4_IMAGE_TOKEN)
        is_gemma4 = config.family.module == "gemma4"
        padding = _token(config, "pad_token_id", 0) if is_gemma4 else 0
        group = config.size("indexer_compress_ratio") if config.reads("indexer_compress_ratio") else 1
        return cls(placeholder, padding, _sections(config), group, is_gemma4 and _is_bidirectional(config))


def _token(config: Config, name: str, default: int) -> int:
    """Returns the token that an option names, or 0 if that lies outside the vocabulary."""
    token = default if (given := config.inert(name)) is None else given
    return token if type(token) is int and 0 <= token < config.size("vocab_size") else 0


def _sections(config: Config) -> tuple[int, ...] | None:
    default = next((each for name, each in _SECTIONS.items() if config.model_type.startswith(name)), None)
    if default is None or not (given := config.inert("mrope_section")):
        return default
    valid = isinstance(given, list) and len(given) >= 3 and all(type(n) is int and n >= 0 for n in given)
    return tuple(given[:3]) if valid else ()  # transformers ignores a fourth count too


def _is_bidirectional(config: Config) -> bool:
    # The raw options, where a null differs from a missing key.
    options = config.outer | (config.outer.get("text_config") or {})
    default = "vision" if config.model_type == "gemma4_unified" else None
    return bool(options.get("use_bidirectional_attention", default) == "vision")
