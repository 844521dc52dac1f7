"""Translates the body of a Messages request into the body of a chat completion."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from disagg.api.anthropic.content import Texts
from disagg.api.anthropic.history import Effort, Message, as_messages, tool_changes
from disagg.api.anthropic.toolbox import Tool, ToolChoice, defer, offered
from disagg.api.openai.bodies import ChatCompletion, translated
from disagg.api.tools import Json
from disagg.errors import InvalidRequestError
from disagg.protocol.sampling_params import SamplingParams

# Chat completion fields that are refused here, because the Messages API has its own way to set them.
_REPLACED = (
    "stop",
    "reasoning_effort",
    "parallel_tool_calls",
    "continue_final_message",
    "add_generation_prompt",
)


class _Format(BaseModel):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class _OutputConfig(Effort):
    format: _Format | None = None


class _Body(BaseModel):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    system: Texts = []
    stop_sequences: list[str] = Field([], fail_fast=True)
    tools: list[Tool] = Field([], fail_fast=True)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None


class MessagesChat(ChatCompletion):
    """The chat completion body that `as_chat` produces. Its `max_tokens` may be 0, or exceed the context."""

    max_tokens: int | None = Field(None, ge=0)

    def params(self, defaults: dict[str, Any], room: int) -> SamplingParams:
        # A `max_tokens` of 0 only fills the prefix cache. One token is still drawn, and the reply drops it.
        limit = None if self.limit is None else max(1, min(self.limit, room))
        return self._params(defaults, room, limit)


def as_chat(fields: Json) -> Json:
    """Validates the fields of a Messages request, and returns the fields of an equivalent `MessagesChat`."""
    body, chat = translated(_Body, fields, *_REPLACED)
    if not (messages := as_messages(body.system, body.messages)):
        raise InvalidRequestError("messages must hold some text", "messages")
    if wanted := body.output_config.format or body.output_format:
        chat["structured_outputs"] = {"json": wanted.json_schema}
    configs = [body.output_config, *(message.output_config for message in body.messages)]
    changes = list(tool_changes(body.messages))
    tools = offered(body.tools, changes)
    defer(body.tools, tools, messages, {body.tool_choice.name, *(change.name for change in changes)})
    continued = messages[-1]["role"] == "assistant"
    return chat | {
        "messages": messages,
        "continue_final_message": continued,
        "add_generation_prompt": not continued,
        "stop": body.stop_sequences,
        "tools": tools,
        "tool_choice": body.tool_choice.as_chat(body.tools),
        "parallel_tool_calls": not body.tool_choice.disable_parallel_tool_use,
        "reasoning_effort": next((each.effort for each in reversed(configs) if each and each.effort), None),
    }
