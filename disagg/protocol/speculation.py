"""The parsed form of `--speculative-config`, which has vLLM's keys."""

from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from disagg.errors import DisaggError

MAX_DRAFTS = 31  # max drafts of one sequence in one step
DRAFT_CACHE_BYTES = 512 << 20  # the memory for a draft model's pages and slots
_DRAFT_DEVICE_BYTES = 2 << 30  # GPU memory for a draft model's cache, graphs and steps

_SPELLINGS = {
    "qwen3_next_mtp": "mtp",
    "qwen3_5_mtp": "mtp",
    "nemotron_h_mtp": "mtp",
    "ngram_gpu": "ngram",
    "[ngram]": "ngram",
}
_DEFAULT_DRAFTS = {"ngram": 15, "draft_model": 5, "mtp": 3}
# These keys of vLLM's are ignored: they only choose how and when vLLM runs its proposer.
_IGNORED = """
    draft_tensor_parallel_size max_model_len enforce_eager disable_by_batch_size
    disable_padded_drafter_batch moe_backend attention_backend
"""

_Length = Annotated[int, msgspec.Meta(ge=1, le=64)]


class Additions(NamedTuple):
    """What a worker loads beside its model's own layers, and the memory that this needs beside weights."""

    prediction_layer: bool = False
    models: tuple[str, ...] = ()
    cache_bytes: int = 0
    device_bytes: int = 0  # what the `models` need of a GPU beside their weights


class Speculation(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    method: Literal["ngram", "draft_model", "mtp"]
    model: str | None = None
    revision: str | None = None
    num_speculative_tokens: Annotated[int, msgspec.Meta(ge=1, le=MAX_DRAFTS)] | None = None
    prompt_lookup_min: _Length | None = None
    prompt_lookup_max: _Length | None = None
    tune: bool = True  # if false, every draft is verified, whatever it costs

    def __post_init__(self) -> None:
        if (self.method == "draft_model") != bool(self.model):
            raise ValueError("the method draft_model needs a model, and no other takes one")
        if self.lookup[0] > self.lookup[1]:
            raise ValueError("prompt_lookup_min is above prompt_lookup_max")

    @property
    def max_drafts(self) -> int:
        """Returns the max drafts of one sequence in one step."""
        return self.num_speculative_tokens or _DEFAULT_DRAFTS[self.method]

    @property
    def additions(self) -> Additions:
        if self.model:
            return Additions(False, (self.model,), DRAFT_CACHE_BYTES, _DRAFT_DEVICE_BYTES)
        return Additions(prediction_layer=self.method == "mtp")

    @property
    def lookup(self) -> tuple[int, int]:
        """Returns the min and max length of the n-grams to look up."""
        longest = self.prompt_lookup_max or max(8, self.prompt_lookup_min or 0)
        return self.prompt_lookup_min or min(2, longest), longest

    @staticmethod
    def parse(text: str) -> "Speculation":
        """Parses the option's JSON.

        As in vLLM, `model` implies the method draft_model, unless it is "ngram", which names that method.
        """
        given: dict[str, Any] = msgspec.json.decode(text)
        keys = {
            key: value for key, value in given.items() if value is not None and key not in _IGNORED.split()
        }
        if keys.get("model") in ("ngram", "[ngram]"):
            keys.setdefault("method", keys.pop("model"))
        if "model" in keys:
            keys.setdefault("method", "draft_model")
        method = str(keys.get("method"))
        keys["method"] = _SPELLINGS.get(method, method)
        if keys["method"] not in _DEFAULT_DRAFTS:
            raise DisaggError(f"speculative_config: method must be ngram, draft_model or mtp, not {method}")
        try:
            return msgspec.convert(keys, Speculation)
        except msgspec.ValidationError as error:
            raise DisaggError(f"speculative_config: {error}") from None
