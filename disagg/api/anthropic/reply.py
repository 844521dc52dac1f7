"""Writes an answer as a message of the Messages API, or as its stream of events."""

import json
from collections.abc import Iterator

import msgspec

from disagg.api.blocks import BlocksReply, ReplyBlock
from disagg.api.errors import Failure
from disagg.api.event_templates import BLANK
from disagg.api.generation import Update
from disagg.api.reply import Submitted
from disagg.api.tools import Json

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(BlocksReply):
    """A reply of the Messages API, either whole or streamed."""

    def __init__(self, submitted: Submitted, stream: bool, max_tokens: int | None) -> None:
        """`max_tokens` is the client's own limit, before it was fitted to the context."""
        super().__init__(submitted, stream)
        self._max_tokens = max_tokens

    def _take(self, update: Update) -> None:
        if self._max_tokens == 0 and update.choice:
            update = msgspec.structs.replace(update, parts=[], finish_reason="length")
        super()._take(update)

    def _begun(self) -> Iterator[Json]:
        yield {
            "type": "message_start",
            "message": self._message([], {"stop_reason": None, "stop_sequence": None}),
        }

    def _opened(self, block: ReplyBlock) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _block(block)}

    def _grown(self, block: ReplyBlock) -> Json:
        kind, name = _DELTAS[block.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, name: BLANK}}

    def _closed(self, block: ReplyBlock) -> Iterator[Json]:
        if block.complete or not block.call:
            yield {"type": "content_block_stop", "index": block.index}

    def _ended(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _whole(self) -> Json:
        return self._message(list(map(_block, self._kept())), self._stop())

    def _failure_event(self, failure: Failure) -> bytes:
        return self._event(failure.for_anthropic(self._name))

    def _message(self, content: list[Json], stop: Json) -> Json:
        head = {"id": self._name, "type": "message", "role": "assistant", "model": self._model}
        return {**head, "content": content, **stop, "usage": self._usage()}

    def _stop(self) -> Json:
        """Returns the message's `stop_reason` and `stop_sequence` fields."""
        reason, stop = self._answer.finish_reason(self._last.finish_reason), self._last.stop_reason
        if reason == "stop" and isinstance(stop, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        if reason == "length" and self._generations[0].fills_context and self._written != self._max_tokens:
            return {"stop_reason": "model_context_window_exceeded", "stop_sequence": None}
        names = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", "abort": "pause_turn"}
        return {"stop_reason": names[str(reason)], "stop_sequence": None}

    def _usage(self) -> Json:
        prompt, cached = self._trail.tokens_in
        caching = {"cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}
        return {"input_tokens": prompt - cached, **caching, "output_tokens": self._written}

    @property
    def _written(self) -> int:
        """The number of output tokens to report. With `max_tokens` 0, the one drawn token is dropped."""
        return 0 if self._max_tokens == 0 else self._count


def _block(block: ReplyBlock) -> Json:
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
