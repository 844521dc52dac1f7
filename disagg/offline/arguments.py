"""Reads the arguments of `LLM`'s methods, in each of the forms that a script for vLLM may give them."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from disagg.errors import InvalidRequestError


def plain(value: Any) -> Any:
    """Returns an array or a tensor as a list, and any other value unchanged."""
    return value.tolist() if hasattr(value, "tolist") else value


def for_each_prompt(given: Any, count: int, name: str) -> Sequence[Any]:
    """Returns a list that has an item for each prompt, from such a list or from one item for all."""
    each = given if isinstance(given, Sequence) and not isinstance(given, str) else [given] * count
    if len(each) != count:
        raise InvalidRequestError(f"there are {count} prompts and {len(each)} {name}")
    return each


def prompt_list(prompts: Any) -> list[Any]:
    """Returns a list of prompts, from one prompt or several. A flat list of token ids is one prompt."""
    if isinstance(prompts := plain(prompts), str | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    listed = list(prompts)
    return [listed] if listed and isinstance(plain(listed[0]), Integral) else listed


def read_prompt(prompt: Any) -> tuple[str | list[int], dict[str, Any]]:
    """Returns a prompt's text or token ids, and the sampling parameters that the prompt overrides."""
    changes = {}
    if isinstance(prompt, Mapping):
        given = {name: value for name, value in prompt.items() if value is not None}
        if unknown := given.keys() - {"prompt", "prompt_token_ids", "cache_salt"}:
            raise InvalidRequestError(f"a prompt is text or token ids, with no {min(unknown)}", "prompt")
        prompt = given.get("prompt_token_ids", given.get("prompt"))
        changes = {name: given[name] for name in given.keys() & {"cache_salt"}}
    if not isinstance(prompt := plain(prompt), Iterable):
        raise InvalidRequestError(f"a prompt is text or token ids, not {prompt!r}", "prompt")
    return prompt if isinstance(prompt, str) else [*map(plain, prompt)], changes


def read_tokenization(
    given: Mapping[str, Any] | None, lora_request: object, *, default: bool
) -> tuple[bool, dict[str, Any]]:
    """Returns whether to add special tokens, and the sampling parameters that truncate a prompt."""
    if lora_request is not None:
        raise InvalidRequestError("there are no adapters: merge them into the weights", "lora_request")
    cut = dict(given or {})
    special = bool(cut.pop("add_special_tokens", default))
    if cut.pop("truncation", False):
        cut = {"truncate_prompt_tokens": cut.pop("max_length", -1)} | cut
    if unknown := cut.keys() - {"truncate_prompt_tokens", "truncation_side"}:
        raise InvalidRequestError(f"unsupported field: tokenization_kwargs.{min(unknown)}")
    return special, cut
