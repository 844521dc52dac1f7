"""The reply of OpenAI's Responses API: a list of output items, either whole or streamed as events."""

import itertools
import json
import time
from collections.abc import Iterator
from typing import Any

from disagg.api.blocks import BlocksReply, ReplyBlock
from disagg.api.errors import Failure
from disagg.api.event_templates import BLANK, encode
from disagg.api.openai.responses.items import packed_reasoning
from disagg.api.openai.responses.toolbox import SEARCH
from disagg.api.reply import Submitted
from disagg.api.tools import Json
from disagg.text.parsers.parts import Part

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
_STATUSES = {"stop": "completed", "length": "incomplete", "abort": "cancelled"}  # by finish reason
_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc", "custom": "ctc"}
_EVENTS = {
    "reasoning": "reasoning_text",
    "content": "output_text",
    "call": "function_call_arguments",
    "custom": "custom_tool_call_input",
}


class ResponsesReply(BlocksReply):
    def __init__(self, submitted: Submitted, fields: Json, stream: bool) -> None:
        super().__init__(submitted, stream)
        self._numbers = itertools.count()
        self._packs_reasoning = "reasoning.encrypted_content" in fields.get("include", ())
        self._shows_reasoning = fields.get("include_reasoning", True)
        kinds = [(tool["type"], tool.get("execution")) for tool in fields.get("tools", ())]
        self._client_searches = (SEARCH, "client") in kinds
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

    def _delta_event(self, text: str) -> bytes:
        return self._template % (encode(text), encode(next(self._numbers)))

    def _add(self, part: Part) -> None:
        if part.kind == "arguments" and self._open and self._is_search(self._open):
            self._open.pieces.append(part.text)  # no event carries a search's arguments
        elif self._shows_reasoning or part.kind != "reasoning":
            super()._add(part)

    def _is_search(self, block: ReplyBlock) -> bool:
        """Returns whether a content block is a call of the `tool_search` that the client runs."""
        return self._client_searches and block.call is not None and block.call.name == SEARCH

    def _output(self, block: ReplyBlock) -> Json:
        item = _item(block)
        if self._is_search(block):
            arguments = json.loads(block.text) if block.complete else {}
            item = {name: item[name] for name in ("id", "status", "call_id")}
            return item | {"type": "tool_search_call", "execution": "client", "arguments": arguments}
        if self._packs_reasoning and block.kind == "reasoning" and block.text:
            item["encrypted_content"] = packed_reasoning(block.text)
        return item

    def _begun(self) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield {"type": f"response.{name}", "response": self._head | {"status": "in_progress"}}

    def _opened(self, block: ReplyBlock) -> Iterator[Json]:
        item: Json = self._output(block) | {"status": "in_progress"} | ({} if block.call else {"content": []})
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if not block.call:
            yield _about(block, "content_part.added", part=_part(block))

    def _grown(self, block: ReplyBlock) -> Json:
        return _about(block, f"{_EVENTS[_kind(block)]}.delta", delta=BLANK) | {"sequence_number": BLANK}

    def _closed(self, block: ReplyBlock) -> Iterator[Json]:
        if not block.call:
            yield _about(block, f"{_EVENTS[block.kind]}.done", text=block.text)
            yield _about(block, "content_part.done", part=_part(block))
        elif block.complete and block.call.custom:
            yield _about(block, "custom_tool_call_input.done", input=block.text)
        elif block.complete and not self._is_search(block):
            yield _about(
                block, "function_call_arguments.done", name=_item(block)["name"], arguments=block.text
            )
        # Codex runs every call whose item is done, whatever its status, and a cut-off input may look whole.
        if block.complete or not (_kind(block) == "custom" or self._is_search(block)):
            item = self._output(block)
            yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _ended(self) -> Iterator[Json]:
        whole = self._whole()
        # The API has no event for a cancelled response.
        name = "completed" if whole["status"] == "completed" else "incomplete"
        yield {"type": f"response.{name}", "response": whole}

    def _whole(self) -> Json:
        (prompt, cached), reason = self._trail.tokens_in, str(self._last.finish_reason)
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": self._count,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": prompt + self._count,
        }
        return self._head | {
            "status": _STATUSES[reason],
            "incomplete_details": {"reason": "max_output_tokens"} if reason == "length" else None,
            "output": list(map(self._output, self._kept())),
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


def _kind(block: ReplyBlock) -> str:
    return "custom" if block.call and block.call.custom else block.kind


def _about(block: ReplyBlock, name: str, /, **fields: Any) -> Json:
    """Returns the stream event `response.<name>`, with the fields that identify the content block."""
    where = {"item_id": f"{_PREFIXES[_kind(block)]}_{block.id}", "output_index": block.index}
    where |= {} if block.call else {"content_index": 0}
    return {"type": f"response.{name}", **where, **fields} | (
        {"logprobs": []} if name.startswith("output_text") else {}
    )


def _part(block: ReplyBlock) -> Json:
    return {"type": _EVENTS[block.kind], "text": block.text} | (
        {"annotations": []} if block.kind == "content" else {}
    )


def _item(block: ReplyBlock) -> Json:
    item = {
        "id": f"{_PREFIXES[_kind(block)]}_{block.id}",
        "status": "completed" if block.complete else "incomplete",
    }
    if call := block.call:
        item |= {"call_id": call.id, "name": (call.callee or call).name}
        if call.callee and call.callee.namespace:
            item["namespace"] = call.callee.namespace
        if call.custom:
            return item | {"type": "custom_tool_call", "input": block.text}
        return item | {"type": "function_call", "arguments": block.text}
    kind: Json = (
        {"type": "reasoning", "summary": []}
        if block.kind == "reasoning"
        else {"type": "message", "role": "assistant"}
    )
    return item | kind | {"content": [_part(block)]}
