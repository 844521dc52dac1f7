"""Reads the arguments of `LLM`'s methods, in each of the forms that a script for vLLM may give them."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from disagg.api.chat_parts import UNREAD, Attachment
from disagg.errors import InvalidRequestError

_PROMPT_KEYS = {
    *("prompt", "prompt_token_ids", "cache_salt", "multi_modal_data", "mm_processor_kwargs"),
    "multi_modal_uuids",  # ignored: vLLM caches pictures by these ids, and we cache them by content
}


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


def read_prompt(prompt: Any) -> tuple[str | list[int], list[Attachment], dict[str, Any], dict[str, Any]]:
    """Returns a prompt's text or ids, its pictures, its `mm_processor_kwargs` and its sampling fields."""
    changes, attachments, kwargs = {}, [], {}
    if isinstance(prompt, Mapping):
        given = {name: value for name, value in prompt.items() if value is not None}
        if unknown := given.keys() - _PROMPT_KEYS:
            raise InvalidRequestError(f"a prompt is text or token ids, with no {min(unknown)}", "prompt")
        attachments = _attachments(given.get("multi_modal_data", {}))
        if not isinstance(kwargs := given.get("mm_processor_kwargs", {}), dict):
            raise InvalidRequestError("mm_processor_kwargs must be a dict", "prompt")
        prompt = given.get("prompt_token_ids", given.get("prompt"))
        changes = {name: given[name] for name in given.keys() & {"cache_salt"}}
    if not isinstance(prompt := plain(prompt), Iterable):
        raise InvalidRequestError(f"a prompt is text or token ids, not {prompt!r}", "prompt")
    return prompt if isinstance(prompt, str) else [*map(plain, prompt)], attachments, kwargs, changes


def _attachments(media: Any) -> list[Attachment]:
    """Returns the pictures of a prompt's `multi_modal_data`, whose `image` is one picture or a list."""
    if not isinstance(media, Mapping):
        raise InvalidRequestError('multi_modal_data must be a dict, such as {"image": image}', "prompt")
    if others := sorted(str(kind) for kind, given in media.items() if kind != "image" and given is not None):
        raise InvalidRequestError(f"the {others[0]} of multi_modal_data cannot be read: {UNREAD}", "prompt")
    images = media.get("image")
    listed = [] if images is None else images if isinstance(images, list | tuple) else [images]
    return [Attachment(each, field="prompt") for each in listed]


def read_tokenization(given: Mapping[str, Any] | None, *, default: bool) -> tuple[bool, dict[str, Any]]:
    """Returns whether to add special tokens, and the sampling parameters that truncate a prompt."""
    cut = dict(given or {})
    special = bool(cut.pop("add_special_tokens", default))
    if cut.pop("truncation", False):
        cut = {"truncate_prompt_tokens": cut.pop("max_length", -1)} | cut
    if unknown := cut.keys() - {"truncate_prompt_tokens", "truncation_side"}:
        raise InvalidRequestError(f"unsupported field: tokenization_kwargs.{min(unknown)}")
    return special, cut
