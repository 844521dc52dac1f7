"""How a request's tokens are chosen, and when it ends."""

import numbers
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from disagg.errors import InvalidRequestError
from disagg.protocol.field_types import MAX_INT, NonNegative, Positive, convert_fields

FinishReason = Literal["stop", "length"]
# What a reported "logprob" is: a log-probability or a logit, before or after the request's sampling rules.
LogprobsMode = Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]

USUAL_LOGPROBS = 20  # the default of --max-logprobs
MAX_LOGPROBS = 128  # the most that --max-logprobs may allow

_Limit = Annotated[int, Meta(ge=-1, le=MAX_INT)]  # a count, or -1 for no limit of its own
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Logprobs = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
_Biases = Annotated[
    dict[int, Annotated[float, Meta(ge=-100, le=100)]],
    Meta(description="a dict of token ids to numbers from -100 to 100"),
]
_Text = Annotated[str, Meta(min_length=1)]
_Stop = Annotated[_Text | list[_Text], Meta(description="a non-empty string, or a list of such strings")]
_Ids = Annotated[list[int], Meta(description="a list of token ids")]
_SomeIds = Annotated[list[int], Meta(min_length=1, description="a list of at least one token id")]
_Words = Annotated[
    list[str | _SomeIds], Meta(description="a list of words, each a text or a list of at least one token id")
]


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
    reasoning: str = "qwen3"  # the name of the format of reasoning


@dataclass(kw_only=True)
class SamplingParams:
    """A request's sampling parameters, with vLLM's names and meanings.

    `max_tokens=None` runs to the end of the context. A request takes a `clone`, so a field that was assigned
    after construction is checked at that point.
    """

    n: Positive = 1
    max_tokens: Positive | None = 16
    min_tokens: NonNegative = 0
    temperature: Annotated[float, Meta(ge=0, le=sys.float_info.max)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: _Limit = 0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    seed: Annotated[int, Meta(ge=-MAX_INT - 1, le=MAX_INT)] | None = None
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0, le=sys.float_info.max)] = 1.0
    logit_bias: _Biases = field(default_factory=dict)
    stop: _Stop = field(default_factory=list)
    stop_token_ids: _Ids = field(default_factory=list)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: _Logprobs | None = None
    prompt_logprobs: _Logprobs | None = None
    cache_salt: str = ""
    structured_outputs: StructuredOutputsParams | None = None
    allowed_token_ids: _SomeIds | None = None
    bad_words: _Words = field(default_factory=list)
    truncate_prompt_tokens: _Limit | None = None  # -1 keeps as many tokens as leave room for `max_tokens`
    truncation_side: Literal["left", "right"] | None = None  # the side that is cut off; left by default
    priority: Annotated[int, Meta(ge=-(1 << 61), le=1 << 61)] = 0  # the lowest is served first
    thinking_token_budget: _Limit | None = None  # max tokens of reasoning; -1 for no limit
    detokenize: bool = True
    spaces_between_special_tokens: bool = True  # has no effect: no supported tokenizer adds such spaces
    reasoning_limit: ReasoningLimit | None = field(default=None, repr=False)  # set only by a front end
    logprobs_mode: LogprobsMode = field(default="raw_logprobs", repr=False)  # set only by a front end
    # The digest of the adapter's bundle; set only by a front end.
    adapter: str = field(default="", repr=False)

    def __post_init__(self) -> None:
        """Checks the fields, and converts them (numpy's numbers too) so that they can be sent to a worker."""
        if isinstance(wanted := self.structured_outputs, Mapping):
            if unknown := wanted.keys() - StructuredOutputsParams.__annotations__:
                raise InvalidRequestError(
                    f"unsupported field: structured_outputs.{min(unknown)}", "structured_outputs"
                )
            self.structured_outputs = StructuredOutputsParams(**wanted)
        elif not isinstance(wanted, StructuredOutputsParams | None):
            raise InvalidRequestError(
                f"structured_outputs must be a dict, not {wanted!r}", "structured_outputs"
            )
        vars(self).update(convert_fields(self, InvalidRequestError, _adapt))
        if self.seed == -1:
            self.seed = None
        if self.truncate_prompt_tokens == 0:
            raise InvalidRequestError("truncate_prompt_tokens must be above 0", "truncate_prompt_tokens")
        self.cache_salt = salt = str(self.cache_salt)  # msgspec passes numpy's strings, but cannot send them
        if salt != salt.encode(errors="replace").decode():
            raise InvalidRequestError("cache_salt is not valid Unicode", "cache_salt")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidRequestError(
                f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens})", "min_tokens"
            )
        # Not a `Meta(pattern=...)`: in this union, msgspec 0.19 corrupts memory with one.
        if "" in [word.strip() for word in self.bad_words if isinstance(word, str)]:
            raise InvalidRequestError("bad_words must hold words, not blanks", "bad_words")
        if self.stop and not self.detokenize:
            raise InvalidRequestError("stop strings need detokenize", "stop")

    def clone(self, **changes: Any) -> "SamplingParams":
        return replace(self, **changes)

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


def _adapt(name: str, value: Any) -> Any:
    """Returns a field's value in Python's own types, if it is in another form that vLLM's users write."""
    default = getattr(_DEFAULTS, name)
    if value is None and isinstance(default, bool | str | list | dict):
        return default
    if isinstance(default, bool):
        return bool(value) if value in (True, False) else value
    if value is True and name.endswith("logprobs"):
        return 1
    if name == "logit_bias" and isinstance(value, Mapping):
        return {_token_id(_unquoted(key)): _number(bias) for key, bias in value.items()}
    if name == "bad_words":
        return [_items(word) for word in value] if isinstance(value, list | tuple | set) else value
    return _items(value) if name == "stop" or name.endswith("token_ids") else _number(value)


def _items(values: Any) -> Any:
    """Returns any iterable but a string as a list, in which numpy's integers have become ints."""
    listed = isinstance(values, Iterable) and not isinstance(values, str)
    return [_token_id(value) for value in values] if listed else values


def _token_id(value: Any) -> Any:
    return int(value) if isinstance(value, (int, numbers.Integral)) else value


def _unquoted(key: Any) -> Any:
    """Returns a key of decimal digits as an int, since JSON's keys are always strings."""
    return int(key) if isinstance(key, str) and key.isdecimal() else key


def _number(value: Any) -> Any:
    """Returns one of numpy's numbers as an int or a float. A bool stays a bool, and so is refused."""
    if isinstance(value, bool) or not isinstance(value, (float, numbers.Real)):
        return value
    return int(value) if isinstance(value, numbers.Integral) else float(value)


_DEFAULTS = SamplingParams()
