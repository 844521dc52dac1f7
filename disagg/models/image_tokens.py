"""How a language model treats an image's tokens. None of it needs a tower, so a decode worker has it too."""

from typing import NamedTuple

from torch import Tensor

from disagg.checkpoint.config import Config
from disagg.errors import DisaggError
from disagg.kernels.images import AXES, Sections
from disagg.kernels.interface import Batch
from disagg.models.loader import Loader

# transformers' `mrope_section` for a config that has none, by the start of the model type.
_SECTIONS = {"qwen3_vl": [24, 20, 20], "qwen3_5": [11, 11, 10], "qwen4": [11, 11, 10]}
_QWEN4_IMAGE_TOKEN = 248056  # transformers' default, in the only family whose layers read the id


class ImageTokens(NamedTuple):
    """What a runner must know to lay out the rows of a prompt with images."""

    placeholder: int  # the id that an image's tokens have for n-grams, penalties, proposers and logprobs
    mrope: bool
    group: int  # the tokens that share one of an indexer's keys, or 1
    bidirectional: bool  # whether some layers let an image's tokens attend to each other both ways

    @classmethod
    def of(cls, config: Config) -> "ImageTokens":
        placeholder = token_option(config, "image_token_id", _QWEN4_IMAGE_TOKEN)
        group = config.size("indexer_compress_ratio") if config.reads("indexer_compress_ratio") else 1
        return cls(placeholder, mrope_sections(config) is not None, group, is_bidirectional(config))


def token_option(config: Config, name: str, default: int = 0) -> int:
    """Returns the token that an option names, or 0 if that lies outside the vocabulary."""
    token = default if (given := config.inert(name)) is None else given
    return token if type(token) is int and 0 <= token < config.size("vocab_size") else 0


def mrope_sections(config: Config) -> Sections | None:
    """Returns how M-RoPE divides the frequencies, or None if the model has ordinary rotary positions."""
    default = next((each for name, each in _SECTIONS.items() if config.model_type.startswith(name)), None)
    if default is None:
        return None
    given = config.inert("mrope_section") or default
    if not (isinstance(given, list) and len(given) == AXES and all(type(n) is int and n >= 0 for n in given)):
        raise DisaggError(f"config.json: mrope_section must be {AXES} counts of frequencies, not {given}")
    return Sections(*given[1:])


def is_bidirectional(config: Config) -> bool:
    """Returns whether the sliding layers let an image's tokens attend to all of that image, as in Gemma 4."""
    options = config.outer | (config.outer.get("text_config") or {})
    return config.family.module == "gemma4" and options.get("use_bidirectional_attention") == "vision"


class DeepStack:
    """A layer that adds one of the tower's intermediate features to the rows of images, as in Qwen3-VL.

    The first decoder layers get one feature each. In a later one, this layer does nothing.
    """

    def __init__(self, load: Loader, index: int) -> None:
        self._columns = slice((index + 1) * load.hidden, (index + 2) * load.hidden)
        self._adds = not load.ranks.rank  # the ranks' parts are summed

    def add(self, residual: Tensor, x: Tensor, batch: Batch, scale: float) -> None:
        if self._adds and batch.images and self._columns.stop <= batch.images.features.shape[1]:
            rows, features = batch.images
            total = residual.index_select(0, rows) + scale * features[:, self._columns]
            residual.index_copy_(0, rows, total.to(residual.dtype))
