"""The prompts of `disagg generate --input`."""

import dataclasses
import logging
from typing import Any, NamedTuple

from disagg.errors import DisaggError
from disagg.protocol.sampling_params import SamplingParams
from disagg.text_files import name_of, parse_line, read_lines

_UNSHOWN = {"n": 1, "logprobs": None, "prompt_logprobs": None}
_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)} - _UNSHOWN.keys()

log = logging.getLogger(__name__)


class Line(NamedTuple):
    prompt: str | list[int]
    params: SamplingParams
    custom_id: Any = None


def read_prompts(source: str, params: SamplingParams) -> dict[str, Line]:
    """Returns the prompts of a JSON Lines file, keyed by "FILE, line N". A line may override `params`."""
    prompts = {}
    for number, text in read_lines(source).items():
        where = f"{name_of(source)}, line {number}"
        try:
            prompts[where] = _line(parse_line(text), params)
        except DisaggError as error:
            raise DisaggError(f"{where}: {error}") from None
    if not prompts:
        raise DisaggError(f"{name_of(source)} holds no prompt")
    return prompts


def _line(record: Any, params: SamplingParams) -> Line:
    prompt = record.get("prompt") if isinstance(record, dict) else None
    if not isinstance(prompt, str) and not (isinstance(prompt, list) and set(map(type, prompt)) <= {int}):
        raise DisaggError('expected {"prompt": text or a list of token ids}')
    if unshown := [name for name, default in _UNSHOWN.items() if record.get(name) not in (None, default)]:
        log.warning("%s is ignored, since only one sample's tokens are printed: see run-batch", unshown[0])
    record = record | {"max_tokens": record.get("max_completion_tokens") or record.get("max_tokens")}
    changes = {name: record[name] for name in record.keys() & _FIELDS if record[name] is not None}
    return Line(prompt, dataclasses.replace(params, **changes), record.get("custom_id"))
