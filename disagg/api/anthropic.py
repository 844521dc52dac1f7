"""Anthropic's Messages API: a translation to a chat, and back."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from disagg.api.blocks import Block, BlocksReply
from disagg.api.chat import join_parts
from disagg.api.errors import Failure
from disagg.api.openai.bodies import translated
from disagg.api.tools import Json
from disagg.errors import InvalidRequestError

_Joined = Annotated[str, BeforeValidator(lambda content: join_parts(content))]


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class _Thinking(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _ToolResult(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: _Joined = ""


class _Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[Annotated[_Text | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]],
        Field(fail_fast=True),
        BeforeValidator(
            lambda content: [{"type": "text", "text": content}] if isinstance(content, str) else content
        ),
    ]

    def as_chat(self) -> list[Json]:
        """Tools' results are messages of their own."""
        blocks = self.content
        results = [
            {"role": "tool", "tool_call_id": b.tool_use_id, "content": b.content}
            for b in blocks
            if isinstance(b, _ToolResult)
        ]
        message = {
            "role": self.role,
            "content": [b.text for b in blocks if isinstance(b, _Text)],
            "reasoning": "".join(b.thinking for b in blocks if isinstance(b, _Thinking)),
            "tool_calls": [
                {"id": b.id, "type": "function", "function": {"name": b.name, "arguments": b.input}}
                for b in blocks
                if isinstance(b, _ToolUse)
            ],
        }
        return results if results and len(results) == len(blocks) else [*results, message]


class _Tool(BaseModel):
    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    parameters: Json = Field(alias="input_schema")
    strict: bool | None = None


class _ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _ThinkingOptions(BaseModel):
    type: Literal["enabled", "adaptive", "disabled"]


class _Format(BaseModel):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class _OutputConfig(BaseModel):
    format: _Format | None = None
    effort: str | None = None


class _Body(BaseModel):
    messages: list[_Message] = Field(min_length=1, fail_fast=True)
    system: _Joined = ""
    stop_sequences: list[str] = []
    tools: list[_Tool] = Field([], fail_fast=True)
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _ThinkingOptions | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None
    chat_template_kwargs: Json = {}
    # Prefixes are cached unasked, and nothing is ever cleared from the context.
    cache_control: Any = None
    context_management: Any = None


def as_chat(fields: Json) -> Json:
    replaced = (
        "stop",
        "reasoning_effort",
        "parallel_tool_calls",
        "continue_final_message",
        "add_generation_prompt",
    )
    body, chat = translated(_Body, fields, *replaced)
    if body.tool_choice.type == "tool" and not body.tool_choice.name:
        raise InvalidRequestError("a tool_choice of type tool needs a name", "tool_choice")
    messages: list[Json] = [{"role": "system", "content": body.system}] if body.system else []
    messages += [each for message in body.messages for each in message.as_chat()]
    choice, wanted = body.tool_choice, body.output_config.format or body.output_format
    thinking = {"enable_thinking": body.thinking.type != "disabled"} if body.thinking else {}
    continued = messages[-1]["role"] == "assistant"
    return chat | {
        "messages": messages,
        "continue_final_message": continued,
        "add_generation_prompt": not continued,
        "stop": body.stop_sequences,
        "tools": [{"function": tool.model_dump(exclude={"type"})} for tool in body.tools],
        "tool_choice": {"any": "required", "tool": {"function": {"name": choice.name}}}.get(
            choice.type, choice.type
        ),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "structured_outputs": {"json": wanted.json_schema} if wanted else chat.get("structured_outputs"),
        "reasoning_effort": body.output_config.effort,
        "chat_template_kwargs": thinking | body.chat_template_kwargs,
    }


_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(BlocksReply):
    def _begun(self) -> Iterator[Json]:
        yield {
            "type": "message_start",
            "message": self._message([], {"stop_reason": None, "stop_sequence": None}),
        }

    def _opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _block(block)}

    def _grown(self, block: Block, text: str) -> Json:
        kind, name = _DELTAS[block.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, name: text}}

    def _closed(self, block: Block) -> Iterator[Json]:
        if block.complete or not block.call:
            yield {"type": "content_block_stop", "index": block.index}

    def _ended(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _whole(self) -> Json:
        return self._message(list(map(_block, self._kept())), self._stop())

    def _failure_event(self, failure: Failure) -> bytes:
        return self._event(failure.for_anthropic())

    def _message(self, content: list[Json], stop: Json) -> Json:
        head = {"id": self._name, "type": "message", "role": "assistant", "model": self._model}
        return {**head, "content": content, **stop, "usage": self._usage()}

    def _stop(self) -> Json:
        reason, stop = self._answer.finish_reason(self._last.finish_reason), self._last.stop_reason
        if reason == "stop" and isinstance(stop, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        names = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
        return {"stop_reason": names[str(reason)], "stop_sequence": None}

    def _usage(self) -> Json:
        prompt, cached = self._trail.tokens_in
        caching = {"cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}
        return {"input_tokens": prompt - cached, **caching, "output_tokens": self._count}


def _block(block: Block) -> Json:
    if block.call:
        return {
            "type": "tool_use",
            "id": block.call.id,
            "name": block.call.name,
            "input": json.loads(block.text or "{}"),
        }
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}
