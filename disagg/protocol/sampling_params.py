"""How a request's tokens are chosen, and when it ends."""

import math
import numbers
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import msgspec

from disagg.errors import InvalidRequestError

FinishReason = Literal["stop", "length"]

MAX_LOGPROBS = 20

_INT64 = 2**63 - 1
# Field: (lowest, highest, whether it must be an integer).
_RANGES: dict[str, tuple[float, float, bool]] = {
    "n": (1, _INT64, True),
    "max_tokens": (1, _INT64, True),
    "min_tokens": (0, _INT64, True),
    "temperature": (0, math.inf, False),
    "top_p": (0, 1, False),
    "top_k": (-1, _INT64, True),
    "min_p": (0, 1, False),
    "seed": (-_INT64 - 1, _INT64, True),
    "presence_penalty": (-2, 2, False),
    "frequency_penalty": (-2, 2, False),
    "repetition_penalty": (0, math.inf, False),
    "logprobs": (0, MAX_LOGPROBS, True),
    "prompt_logprobs": (0, MAX_LOGPROBS, True),
    "truncate_prompt_tokens": (-1, _INT64, True),
    "priority": (-(1 << 61), 1 << 61, True),
    "thinking_token_budget": (-1, _INT64, True),
}
_OPTIONAL = (
    "max_tokens",
    "seed",
    "logprobs",
    "prompt_logprobs",
    "truncate_prompt_tokens",
    "thinking_token_budget",
)
_SWITCHES = (
    *("ignore_eos", "include_stop_str_in_output", "skip_special_tokens"),
    *("detokenize", "spaces_between_special_tokens"),
)


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """The format that an answer must have. Exactly one field must be given.

    `json` is a JSON Schema, as a value or as text, and `grammar` is in Lark or GBNF.
    """

    json: dict[str, Any] | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None

    def __post_init__(self) -> None:
        try:
            if isinstance(self.json, str):
                object.__setattr__(self, "json", msgspec.json.decode(self.json, type=dict[str, Any]))
            for name, hint in self.__annotations__.items():
                msgspec.convert(getattr(self, name), hint)
        except (msgspec.DecodeError, RecursionError) as error:
            raise InvalidRequestError(f"structured_outputs: {error}", "structured_outputs") from None
        if sum(value not in (None, False) for value in vars(self).values()) != 1 or self.choice == []:
            problem = "structured_outputs needs one of json, json_object, regex, choice and grammar"
            raise InvalidRequestError(problem, "structured_outputs")


@dataclass(frozen=True)
class ReasoningLimit:
    """A `thinking_token_budget`, with what a worker must know to parse the answer as the front end will."""

    tokens: int  # max tokens that the answer may spend on reasoning
    open: bool  # the prompt has opened the reasoning; otherwise the answer may begin by opening it
    parser: str = ""  # the name of the parser of tool calls, if there is one
    exact: bool = False  # a grammar keeps the tool calls to their format


@dataclass(kw_only=True)
class SamplingParams:
    """A request's sampling parameters, with vLLM's names and meanings.

    `max_tokens=None` runs to the end of the context. A request takes a `clone`, so a field that was assigned
    after construction is checked at that point.
    """

    n: int = 1
    max_tokens: int | None = 16
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    stop: str | list[str] = field(default_factory=list)
    stop_token_ids: list[int] = field(default_factory=list)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    cache_salt: str = ""
    structured_outputs: StructuredOutputsParams | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str | list[int]] = field(default_factory=list)  # each is a text, or its token ids
    truncate_prompt_tokens: int | None = None  # -1 keeps as many tokens as leave room for `max_tokens`
    truncation_side: Literal["left", "right"] | None = None  # the side that is cut off; left by default
    priority: int = 0  # the lowest is served first
    thinking_token_budget: int | None = None  # max tokens of reasoning; -1 for no limit
    detokenize: bool = True
    spaces_between_special_tokens: bool = True  # has no effect: no supported tokenizer adds such spaces
    reasoning_limit: ReasoningLimit | None = field(default=None, repr=False)  # set only by a front end

    def __post_init__(self) -> None:
        """Checks the fields, and converts them (numpy's numbers too) so that they can be sent to a worker."""
        put = partial(setattr, self)
        for name, bounds in _RANGES.items():
            value = getattr(self, name)
            if value is True and name.endswith("logprobs"):
                put(name, 1)
            elif value is not None or name not in _OPTIONAL:
                put(name, _number(name, value, *bounds))
        if self.seed == -1:
            put("seed", None)
        for name in ("top_p", "repetition_penalty", "truncate_prompt_tokens"):
            if getattr(self, name) == 0:
                raise InvalidRequestError(f"{name} must be above 0", name)
        for name in _SWITCHES:
            if (value := getattr(self, name)) not in (True, False, None):
                raise InvalidRequestError(f"{name} must be true or false, not {value!r}", name)
            put(name, getattr(SamplingParams, name) if value is None else bool(value))
        biases, ids = self._given("logit_bias", Mapping, {}), self._given("stop_token_ids", Iterable, [])
        put("logit_bias", _biases(biases))
        put("stop_token_ids", _id_list("stop_token_ids", ids))
        if self.allowed_token_ids is not None:
            put("allowed_token_ids", _ids("allowed_token_ids", self.allowed_token_ids))
        put("bad_words", [_word(each) for each in self._given("bad_words", list | tuple | set, [])])
        if self.truncation_side not in (None, "left", "right"):
            raise InvalidRequestError("truncation_side must be left or right", "truncation_side")
        put("stop", self.stop if isinstance(self.stop, str) else list(self._given("stop", Iterable, [])))
        put("cache_salt", salt := str(self._given("cache_salt", str, "")))
        if salt != salt.encode(errors="replace").decode():
            raise InvalidRequestError("cache_salt is not valid Unicode", "cache_salt")
        if isinstance(wanted := self.structured_outputs, Mapping):
            if unknown := wanted.keys() - StructuredOutputsParams.__annotations__:
                raise InvalidRequestError(
                    f"unsupported field: structured_outputs.{min(unknown)}", "structured_outputs"
                )
            put("structured_outputs", StructuredOutputsParams(**wanted))
        elif not isinstance(wanted, StructuredOutputsParams | None):
            raise InvalidRequestError(
                f"structured_outputs must be a dict, not {wanted!r}", "structured_outputs"
            )
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidRequestError(
                f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens})", "min_tokens"
            )
        if not all(isinstance(text, str) and text for text in self.stop_strings):
            raise InvalidRequestError("stop must hold non-empty strings", "stop")
        if self.stop and not self.detokenize:
            raise InvalidRequestError("stop strings need detokenize", "stop")

    def clone(self, **changes: Any) -> "SamplingParams":
        return replace(self, **changes)

    def _given(self, name: str, kind: Any, default: object) -> Any:
        value = getattr(self, name)
        if value is not None and not isinstance(value, kind):
            raise InvalidRequestError(f"{name} must be a {type(default).__name__}, not {value!r}", name)
        return default if value is None else value

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop)

    @property
    def penalized(self) -> bool:
        """Returns whether a draw depends on the tokens before it, other than through the logits."""
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @property
    def masked(self) -> bool:
        """Returns whether a draw may need a mask of the tokens that may come next."""
        return bool(
            self.structured_outputs or self.allowed_token_ids or self.bad_words or self.reasoning_limit
        )

    def finish_reason(self, token: int, count: int) -> FinishReason | None:
        """Returns why `token`, the answer's `count`th (from 1), ends the answer, or None if it does not.

        A front end adds the model's end-of-sequence ids to `stop_token_ids` before a worker sees them.
        """
        if token in self.stop_token_ids:
            return "stop"
        return "length" if self.max_tokens is not None and count >= self.max_tokens else None


def _id(name: str, value: Any) -> int:
    if not isinstance(value, int | numbers.Integral):
        raise InvalidRequestError(f"{name} must hold token ids, not {value!r}", name)
    return int(value)


def _unquoted(key: Any) -> Any:
    """Returns a key of decimal digits as an int, since JSON's keys are always strings."""
    return int(key) if isinstance(key, str) and key.isdecimal() else key


def _all_are(kind: type, values: Iterable[Any]) -> bool:
    """Returns whether every value has exactly the type `kind`.

    The loop runs in C, because the router and the workers check parameters on their main threads.
    """
    return set(map(type, values)) <= {kind}


def _biases(given: Mapping[Any, Any]) -> dict[int, float]:
    values = given.values()
    plain = _all_are(int, given) and _all_are(float, values) and not math.isnan(sum(values))
    if plain and max(map(abs, values), default=0) <= 100:
        return dict(given)
    return {_id("logit_bias", _unquoted(k)): _number("logit_bias", v, -100, 100) for k, v in given.items()}


def _id_list(name: str, values: Iterable[Any]) -> list[int]:
    ids = list(values)
    return ids if _all_are(int, ids) else [_id(name, value) for value in ids]


def _ids(name: str, values: Any) -> list[int]:
    if not isinstance(values, Iterable) or not (ids := _id_list(name, values)):
        raise InvalidRequestError(f"{name} must hold at least one token id, not {values!r}", name)
    return ids


def _word(word: Any) -> str | list[int]:
    if isinstance(word, str) and not word.strip():
        raise InvalidRequestError("bad_words must hold words, not blanks", "bad_words")
    return word if isinstance(word, str) else _ids("bad_words", word)


def _number(name: str, value: Any, low: float, high: float, integer: bool = False) -> float:
    kinds: Any = (int, numbers.Integral) if integer else (float, numbers.Real)
    if isinstance(value, bool) or not isinstance(value, kinds):
        kind = "an integer" if integer else "a number"
        raise InvalidRequestError(f"{name} must be {kind}, not {value!r}", name)
    value = int(value) if isinstance(value, numbers.Integral) else float(value)
    if not low <= value <= min(high, sys.float_info.max):
        bounds = f"at least {low}" if high >= _INT64 and value < low else f"between {low} and {high}"
        raise InvalidRequestError(f"{name} must be {bounds}, not {value}", name)
    return int(value) if integer else float(value)
