"""OpenAI's Responses API, with no state: a translation to a chat, and back."""

import itertools
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Discriminator, Field, Tag

from disagg.api.blocks import Block, BlocksReply
from disagg.api.chat import join_parts
from disagg.api.errors import Failure
from disagg.api.openai.bodies import translated
from disagg.api.reply import Submitted
from disagg.api.tools import Json
from disagg.errors import InvalidRequestError

_KINDS = ("input_text", "output_text", "reasoning_text", "summary_text", "text")
_Text = Annotated[str, BeforeValidator(lambda content: join_parts(content, _KINDS))]


class _Message(BaseModel):
    role: str
    content: _Text


class _Call(BaseModel):
    call_id: str
    name: str
    arguments: str


class _Result(BaseModel):
    call_id: str
    output: _Text


class _Reasoning(BaseModel):
    content: _Text = ""
    summary: _Text = ""


_Item = Annotated[
    Annotated[_Message, Tag("message")]
    | Annotated[_Call, Tag("function_call")]
    | Annotated[_Result, Tag("function_call_output")]
    | Annotated[_Reasoning, Tag("reasoning")],
    Discriminator(lambda item: str(item.get("type") or "message") if isinstance(item, dict) else None),
]


class _Function(BaseModel):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def nested(self) -> Json:
        return {"function": self.model_dump(exclude={"type"})}


class _AllowedTools(BaseModel):
    mode: str
    tools: list[_Function]


class _TextOptions(BaseModel):
    format: Json | None = None


class _Effort(BaseModel):
    effort: str | None = None


class _Body(BaseModel):
    input: Annotated[
        list[_Item],
        Field(fail_fast=True),
        BeforeValidator(lambda x: [{"role": "user", "content": x}] if isinstance(x, str) else x),
    ]
    instructions: str | None = None
    tools: list[_Function] = Field([], fail_fast=True)
    tool_choice: str | _Function | _AllowedTools = "auto"
    text: _TextOptions = _TextOptions()
    reasoning: _Effort = _Effort()
    max_output_tokens: int | None = None
    include: list[Literal["reasoning.encrypted_content"]] = []  # the reasoning is in the clear
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False


def as_chat(fields: Json) -> Json:
    if stateful := fields.keys() & {"previous_response_id", "conversation"}:
        raise InvalidRequestError(
            "the server stores no responses: send the whole history as input", min(stateful)
        )
    body, chat = translated(_Body, fields, "response_format", "reasoning_effort", "max_tokens")
    choice: Any = body.tool_choice
    if isinstance(choice, _AllowedTools):
        choice = {"allowed_tools": {"mode": choice.mode, "tools": [tool.nested() for tool in choice.tools]}}
    wanted = body.text.format
    return chat | {
        "messages": _messages(body),
        "tools": [tool.nested() for tool in body.tools],
        "tool_choice": choice.nested() if isinstance(choice, _Function) else choice,
        "response_format": wanted
        and {"type": wanted.get("type"), "json_schema": wanted if "schema" in wanted else None},
        "reasoning_effort": body.reasoning.effort,
        "max_tokens": body.max_output_tokens,
    }


def _messages(body: _Body) -> list[Json]:
    """The reasoning, text and calls of one turn are separate items, and one message."""
    messages: list[Json] = [{"role": "system", "content": body.instructions}] if body.instructions else []
    for item in body.input:
        if isinstance(item, _Result):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
        elif isinstance(item, _Message) and item.role != "assistant":
            messages.append(item.model_dump())
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": "", "reasoning": "", "tool_calls": []})
            if isinstance(item, _Call):
                function = item.model_dump(exclude={"call_id"})
                messages[-1]["tool_calls"].append(
                    {"id": item.call_id, "type": "function", "function": function}
                )
            elif isinstance(item, _Reasoning):
                messages[-1]["reasoning"] += item.content or item.summary
            else:
                messages[-1]["content"] += item.content
    return messages


_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}
_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_EVENTS = {"reasoning": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}


class ResponsesReply(BlocksReply):
    def __init__(self, submitted: Submitted, fields: Json, stream: bool) -> None:
        super().__init__(submitted, stream)
        self._numbers = itertools.count()
        self._head = {
            "id": self._name,
            "object": "response",
            "created_at": int(time.time()),
            "model": self._model,
        }
        self._head |= {name: fields.get(name, default) for name, default in _ECHOED.items()}
        self._head |= {"store": False, "error": None, "incomplete_details": None, "output": [], "usage": None}

    def _event(self, event: Json) -> bytes:
        return super()._event(event | {"sequence_number": next(self._numbers)})

    def _begun(self) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield {"type": f"response.{name}", "response": self._head | {"status": "in_progress"}}

    def _opened(self, block: Block) -> Iterator[Json]:
        item: Json = _item(block) | {"status": "in_progress"} | ({} if block.call else {"content": []})
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if not block.call:
            yield _about(block, "content_part.added", part=_part(block))

    def _grown(self, block: Block, text: str) -> Json:
        return _about(block, f"{_EVENTS[block.kind]}.delta", delta=text)

    def _closed(self, block: Block) -> Iterator[Json]:
        if not block.call:
            yield _about(block, f"{_EVENTS[block.kind]}.done", text=block.text)
            yield _about(block, "content_part.done", part=_part(block))
        elif block.complete:
            yield _about(block, "function_call_arguments.done", name=block.call.name, arguments=block.text)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": _item(block)}

    def _ended(self) -> Iterator[Json]:
        whole = self._whole()
        yield {"type": f"response.{whole['status']}", "response": whole}

    def _whole(self) -> Json:
        (prompt, cached), cut = self._trail.tokens_in, self._last.finish_reason == "length"
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": self._count,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": prompt + self._count,
        }
        return self._head | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": list(map(_item, self._kept())),
            "usage": usage,
        }

    def _failure_event(self, failure: Failure) -> bytes:
        error = {
            "code": "rate_limit_exceeded" if failure.status == 429 else "server_error",
            "message": failure.message,
        }
        events = [] if self._count else list(self._begun())
        events.append(
            {"type": "response.failed", "response": self._head | {"status": "failed", "error": error}}
        )
        return b"".join(map(self._event, events))


def _about(block: Block, name: str, /, **fields: Any) -> Json:
    where = {"item_id": f"{_PREFIXES[block.kind]}_{block.id}", "output_index": block.index}
    where |= {} if block.call else {"content_index": 0}
    return {"type": f"response.{name}", **where, **fields} | (
        {"logprobs": []} if name.startswith("output_text") else {}
    )


def _part(block: Block) -> Json:
    return {"type": _EVENTS[block.kind], "text": block.text} | (
        {"annotations": []} if block.kind == "content" else {}
    )


def _item(block: Block) -> Json:
    item = {
        "id": f"{_PREFIXES[block.kind]}_{block.id}",
        "status": "completed" if block.complete else "incomplete",
    }
    if block.call:
        return item | {
            "type": "function_call",
            "call_id": block.call.id,
            "name": block.call.name,
            "arguments": block.text,
        }
    kind: Json = (
        {"type": "reasoning", "summary": []}
        if block.kind == "reasoning"
        else {"type": "message", "role": "assistant"}
    )
    return item | kind | {"content": [_part(block)]}
