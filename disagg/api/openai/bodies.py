"""The request bodies of the OpenAI-compatible routes. Field names, meanings and defaults are vLLM's."""

import contextlib
import dataclasses
import json
import re
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic_core
from pydantic import BaseModel, Field, StrictInt, ValidationError, field_validator, model_validator

from disagg.api.chat import Chat
from disagg.api.problems import explain
from disagg.api.unserved import IGNORED, REFUSED, Refusal, log_ignored
from disagg.errors import InvalidRequestError
from disagg.protocol.sampling_params import MAX_LOGPROBS, SamplingParams

MAX_PROMPTS = 1024
_ESCAPED_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")

# Fields that only `/v1/chat/completions` can honour, with their defaults. The other chat APIs refuse any
# other value.
_CHAT_ONLY_FIELDS = {
    "n": 1,
    "top_logprobs": 0,
    "prompt_logprobs": None,
    "messages": None,
    **dict.fromkeys(("logprobs", "return_token_ids", "return_prompt_text", "echo"), False),
    "return_weight_versions": False,
}
_SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)} - {
    "max_tokens",
    "logprobs",
    "structured_outputs",
}

# Without `fail_fast`, a long list of the wrong type makes an error for each item.
_Ids = Annotated[list[StrictInt], Field(fail_fast=True)]
_Prompts = Field(fail_fast=True, max_length=MAX_PROMPTS)
_Short = Annotated[str, Field(max_length=1024)]
_Top = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class Body(BaseModel):
    model: str | None = None


class Text(Body):
    prompt: str
    add_special_tokens: bool = True


class TokenizeText(Text):
    return_token_strs: bool = False


class TokenizeChat(Body, Chat):
    return_token_strs: bool = False


class Detokenize(Body):
    tokens: _Ids


class Role(Body):
    role: Literal["prefill", "decode"]


class _StreamOptions(BaseModel):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class _Schema(BaseModel):
    json_schema: dict[str, Any] = Field(alias="schema")


class _ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None
    own_schema: dict[str, Any] | None = Field(default=None, alias="schema")  # llama.cpp's form

    def wanted(self) -> dict[str, Any] | None:
        """Returns the equivalent `structured_outputs`, or None for plain text."""
        if self.type != "text" and self.own_schema and not self.json_schema:
            return {"json": self.own_schema}
        if self.type != "json_schema":
            return {"json_object": True} if self.type == "json_object" else None
        if not self.json_schema:
            raise InvalidRequestError("response_format needs json_schema.schema", "response_format")
        return {"json": self.json_schema.json_schema}


class Sampling(Body):
    """The fields that completions and chat completions share.

    `SamplingParams` checks their ranges, and has the defaults that apply if the model gives none.
    """

    n: int = 1
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    stop: list[_Short] = Field([], max_length=64)
    stop_token_ids: list[int] = Field([], max_length=1024)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    allowed_token_ids: _Ids | None = None
    bad_words: list[Annotated[str, Field(max_length=256)]] = Field([], max_length=256)
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    priority: int = 0
    thinking_token_budget: int | None = None
    prompt_logprobs: _Top | None = None
    request_id: _Short = ""
    cache_salt: _Short = ""
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    structured_outputs: dict[str, Any] | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_weight_versions: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: object) -> object:
        return ([stop] if stop else []) if isinstance(stop, str) else stop

    @field_validator("logit_bias")
    @classmethod
    def _clamped(cls, biases: dict[int, float]) -> dict[int, float]:
        return {token: min(max(bias, -100.0), 100.0) for token, bias in biases.items()}

    @property
    def structure(self) -> dict[str, Any] | None:
        """The structured output that either `response_format` or `structured_outputs` asks for, if any."""
        given = {name: value for name, value in (self.structured_outputs or {}).items() if value is not None}
        if (wanted := self.response_format.wanted()) and given:
            raise InvalidRequestError(
                "give response_format or structured_outputs, not both", "response_format"
            )
        return wanted or given or None

    @property
    def alternatives(self) -> int:
        """The most alternatives that any logprob of the reply has."""
        return self.prompt_logprobs or 0

    def _params(self, defaults: dict[str, Any], room: int, limit: int | None, **more: Any) -> SamplingParams:
        """Returns the `SamplingParams` of this body, with `defaults` for the fields that it leaves out.

        `room` is the tokens of context left after the prompt. A default `max_tokens` shrinks to `room`, but
        the client's own `limit` does not.
        """
        if self.stream and self.prompt_logprobs:
            raise InvalidRequestError("prompt_logprobs cannot be streamed", "prompt_logprobs")
        fields = defaults | {name: getattr(self, name) for name in self.model_fields_set & _SAMPLING_FIELDS}
        if limit is None and "max_tokens" in defaults:
            limit = max(1, min(defaults["max_tokens"], room))
        fields |= {"max_tokens": limit, "structured_outputs": self.structure}
        return SamplingParams(**fields | more)


class Completion(Sampling):
    prompt: str | _Ids | Annotated[list[str], _Prompts] | Annotated[list[_Ids], _Prompts]
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: _Top | None = None

    @property
    def prompts(self) -> list[Any]:
        prompt = self.prompt
        return prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]

    @property
    def alternatives(self) -> int:
        return max(super().alternatives, self.logprobs or 0)

    @property
    def only_echo(self) -> bool:
        """Whether the prompt is only to be scored. One token is drawn all the same, and dropped."""
        return self.echo and self.max_tokens == 0

    def params(self, defaults: dict[str, Any], room: int) -> SamplingParams:
        tops = self.prompt_logprobs, self.logprobs if self.echo else None
        return self._params(
            defaults | {"max_tokens": 16},
            room,
            1 if self.only_echo else self.max_tokens,
            logprobs=self.logprobs,
            prompt_logprobs=max((top for top in tops if top is not None), default=None),
        )


class ChatCompletion(Sampling, Chat):
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: _Top = 0
    include_reasoning: bool = True
    echo: bool = False
    return_prompt_text: bool = False

    @model_validator(mode="after")
    def _take_other_providers_fields(self) -> Self:
        if self.thinking_token_budget is None and self.reasoning_budget is not None:
            self.thinking_token_budget = self.reasoning_budget
        if self.reasoning.exclude:
            self.include_reasoning = False
        return self

    @property
    def alternatives(self) -> int:
        return max(super().alternatives, self.top_logprobs)

    @property
    def limit(self) -> int | None:
        """The client's max tokens, from either `max_completion_tokens` or `max_tokens`."""
        return self.max_completion_tokens or self.max_tokens

    @property
    def echoed(self) -> str:
        """The text that `echo` puts before each answer: the last message, if the answer has the same role."""
        last = self.messages[-1]
        return (
            last.content or ""
            if self.echo and (last.role == "assistant" or not self.add_generation_prompt)
            else ""
        )

    def params(self, defaults: dict[str, Any], room: int) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs: true", "top_logprobs")
        return self._params(defaults, room, self.limit, logprobs=self.top_logprobs if self.logprobs else None)


def _parsed(data: bytes) -> object:
    """Parses a JSON text, replacing each unpaired surrogate with U+FFFD.

    A JavaScript agent that shortens a tool's output may cut an emoji in two, and its history keeps the half.
    """
    try:
        return pydantic_core.from_json(data, allow_inf_nan=False)
    except ValueError:
        if not _ESCAPED_SURROGATE.search(data):
            raise
    with contextlib.suppress(ValueError, RecursionError):
        text = json.dumps(json.loads(data.decode()), ensure_ascii=False)
        data = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()
    return pydantic_core.from_json(data, allow_inf_nan=False)


def read_fields(data: bytes) -> dict[str, Any]:
    """Parses a JSON body, and returns its fields. A field that is null counts as left out."""
    try:
        fields = _parsed(data.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InvalidRequestError("the body must be a JSON object")
    return {name: value for name, value in fields.items() if value is not None}


_B = TypeVar("_B", bound=BaseModel)


def validate(kind: type[_B], fields: dict[str, Any]) -> _B:
    """Validates `fields`, and returns them as an instance of `kind`.

    A field that `kind` lacks is refused if it may change the answer, and is otherwise ignored.
    """
    screen(kind, {name: value for name, value in fields.items() if name not in kind.model_fields})
    try:
        body = kind.model_validate(fields)
    except ValidationError as error:
        raise _worded(kind, explain(error, fields)) from None
    # A `Chat` that is not a `Body` holds the keyword arguments of `LLM.chat`.
    if isinstance(body, Chat) and body.reasoning_budget is not None and not issubclass(kind, Body):
        raise InvalidRequestError("a budget for reasoning belongs in SamplingParams: thinking_token_budget")
    return body


def screen(kind: type[BaseModel], unserved: dict[str, Any]) -> None:
    """Refuses each of the `unserved` fields that could change the answer, and logs the others.

    They are the fields of a request that the body type `kind` does not have.
    """
    for name, value in unserved.items():
        if (refusal := _refusal(kind, name)) and value not in refusal.harmless:
            raise _unsupported(name, refusal.remedy)
    log_ignored(name for name in unserved if name not in REFUSED)


def _worded(kind: type[BaseModel], problem: InvalidRequestError) -> InvalidRequestError:
    """Returns `problem`, or for a field with many accepted forms, a clearer error that lists those forms."""
    if problem.field == "tool_choice" and issubclass(kind, Chat):
        message = "tool_choice must be none, auto, required, a function or allowed_tools"
        return InvalidRequestError(message, "tool_choice")
    if problem.field == "prompt" and kind is Completion:
        message = f"prompt must be a text, a list of token ids, or a list of up to {MAX_PROMPTS} of either"
        return InvalidRequestError(message, "prompt")
    return problem


def _refusal(kind: type[BaseModel], name: str) -> Refusal | None:
    """Returns why a field that `kind` lacks is refused, or None if it is ignored."""
    if name in IGNORED or name in REFUSED:
        return REFUSED.get(name)
    if not issubclass(kind, Body):  # the keywords of `LLM.chat`, where a typo must raise
        return Refusal("check its spelling; how to sample belongs in SamplingParams")
    if issubclass(kind, Sampling) and name in ChatCompletion.model_fields:
        default = ChatCompletion.model_fields[name].default
        return Refusal("send a chat to /v1/chat/completions", (default,))
    return None


def _unsupported(name: str, remedy: str) -> InvalidRequestError:
    return InvalidRequestError(f"unsupported field: {name}; {remedy}", name)


def translated(kind: type[_B], fields: dict[str, Any], *replaced: str) -> tuple[_B, dict[str, Any]]:
    """Splits the body of an API that is translated into a chat (Responses or Messages).

    Returns the API's own fields validated as a `kind`, and the other fields, which pass on to the chat.
    `replaced` names chat fields that are refused, because the API has its own way to set them.
    """
    others = {name: value for name, value in fields.items() if name not in kind.model_fields}
    unwanted = _CHAT_ONLY_FIELDS | dict.fromkeys(replaced)
    if refused := sorted(name for name in others.keys() & unwanted if others[name] != unwanted[name]):
        raise _unsupported(refused[0], "only /v1/chat/completions takes it")
    return validate(kind, {name: fields[name] for name in fields.keys() - others.keys()}), others
