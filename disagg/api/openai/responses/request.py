"""Translates the body of a Responses request into the body of a chat completion."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field

from disagg.api.openai.bodies import translated
from disagg.api.openai.responses.items import Configuration, Effort, Item, MoreTools, as_messages
from disagg.api.openai.responses.toolbox import OfferedTools, Toolbox, ToolChoice
from disagg.api.tools import Json
from disagg.errors import InvalidRequestError

_STATELESS = "the server stores no responses: send the whole history as input"
_NO_LOGPROBS = "responses have no logprobs: ask /v1/chat/completions for them"
# The fields that are refused unless they are empty, false or 0, and the remedy that the client is told.
_REFUSED = {
    "previous_response_id": _STATELESS,
    "conversation": _STATELESS,
    "prompt": "the server stores no prompts: send the text as instructions and input",
    "background": "the server runs nothing in the background: leave background out, and stream the response",
    "top_logprobs": _NO_LOGPROBS,
}


class _TextOptions(BaseModel):
    format: Json | None = None


class _Reasoning(Effort):
    # Which turns' reasoning the prompt keeps.
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: str | None = None


class _CacheOptions(BaseModel):
    prewarm: bool | None = None  # only fills the prefix cache; one token, the minimum, is still drawn


class _Body(BaseModel):
    input: Annotated[
        list[Item],
        Field(fail_fast=True),
        BeforeValidator(lambda x: [{"role": "user", "content": x}] if isinstance(x, str) else x),
    ]
    instructions: str | None = None
    tools: OfferedTools = Field([])
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    text: _TextOptions = _TextOptions()
    reasoning: _Reasoning = _Reasoning()
    max_output_tokens: int | None = None
    prompt_cache_options: _CacheOptions = _CacheOptions()
    truncation: Literal["auto", "disabled"] = "disabled"  # with either, too long an input is refused
    include: list[str] = Field([], fail_fast=True)


def as_chat(fields: Json) -> Json:
    """Validates the fields of a Responses request, and returns those of an equivalent chat completion."""
    for name, remedy in _REFUSED.items():
        if fields.get(name):
            raise InvalidRequestError(remedy, name)
    fields = {name: value for name, value in fields.items() if name not in _REFUSED}
    body, chat = translated(_Body, fields, "response_format", "reasoning_effort", "max_tokens")
    if "message.output_text.logprobs" in body.include:
        raise InvalidRequestError(_NO_LOGPROBS, "include")
    if body.reasoning.mode not in (None, "standard"):
        raise InvalidRequestError("the model reasons in one way: leave mode out, and set effort", "reasoning")
    if body.reasoning.context not in (None, "auto"):
        chat["preserve_thinking"] = body.reasoning.context == "all_turns"
    added = [(item.tools, item.answers_search) for item in body.input if isinstance(item, MoreTools)]
    toolbox = Toolbox(body.tools, added)
    effort = body.reasoning.effort
    for item in body.input:
        if isinstance(item, Configuration) and item.reasoning:
            effort = item.reasoning.effort or effort
    instructions = [{"role": "system", "content": body.instructions}] if body.instructions else []
    wanted = body.text.format
    return chat | {
        "messages": instructions + as_messages(body.input, toolbox),
        "tools": toolbox.for_chat(),
        "tool_choice": toolbox.choice(body.tool_choice),
        "response_format": wanted
        and {"type": wanted.get("type"), "json_schema": wanted if "schema" in wanted else None},
        "reasoning_effort": effort,
        "max_tokens": 1 if body.prompt_cache_options.prewarm else body.max_output_tokens,
    }
