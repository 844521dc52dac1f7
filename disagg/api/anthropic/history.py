"""Translates the messages of a Messages request into chat messages."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Literal

from pydantic import BaseModel, Field, field_validator

from disagg.api.anthropic.content import (
    LISTED,
    TYPED,
    Call,
    Document,
    HostedResult,
    Image,
    Marked,
    SearchResult,
    Text,
    Thinking,
    ToolResult,
    with_notes,
)
from disagg.api.anthropic.toolbox import ToolChange
from disagg.api.chat_parts import is_picture, without_billing_line
from disagg.api.tools import Json


class _Compaction(Marked):
    """A summary that replaces all of the history before it. A compaction that failed has no content."""

    type: Literal["compaction"]
    content: str | None = None
    tool_changes: list[ToolChange] | None = Field(None, fail_fast=True)

    def as_chat(self) -> Json:
        return {
            "role": "user",
            "content": [self._part(f"A summary of the conversation so far:\n{self.content}")],
        }


class _Note(BaseModel):
    """A record that Anthropic's servers keep in a history. The model is not shown it."""

    type: Literal["fallback", "mcp_tool_listing"]


_Shown = Text | Image | Document | SearchResult
_Result = ToolResult | HostedResult
_Block = _Shown | _Result | Thinking | Call | ToolChange | _Compaction | _Note


class Effort(BaseModel):
    effort: str | None = None


class Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Annotated[_Block, TYPED]], Field(fail_fast=True), LISTED] = []
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: Effort | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _note_attachments(cls, content: object) -> object:
        """Treats media as `with_notes` does, if the message has a tool's result.

        Such media count as part of the result: Claude Code puts a PDF that it has read beside the result.
        """
        blocks = content if isinstance(content, list) else []
        from_tool = any(isinstance(each, dict) and each.get("type") == "tool_result" for each in blocks)
        return with_notes(content) if from_tool else content


def tool_changes(messages: list[Message]) -> Iterator[ToolChange]:
    for message in messages:
        for block in message.content:
            if isinstance(block, ToolChange):
                yield block
            elif isinstance(block, _Compaction):
                yield from block.tool_changes or ()


def as_messages(system: list[Text], messages: list[Message]) -> list[Json]:
    """Returns the system prompt and the history as chat messages.

    Consecutive messages of one role are merged, as on Anthropic's servers.
    """
    last_question = max((at for at, each in enumerate(messages) if each.role == "user"), default=0)
    chat: list[Json] = []
    for role, turn in groupby(enumerate(messages), lambda numbered: numbered[1].role):
        current = [each for at, each in turn if each.clear_at != "next_user_message" or at >= last_question]
        if not current:
            continue
        blocks = [block for message in current for block in message.content]
        summaries = [
            (i, each) for i, each in enumerate(blocks) if isinstance(each, _Compaction) and each.content
        ]
        if summaries:
            place, summary = summaries[-1]
            chat, blocks = [summary.as_chat()], blocks[place + 1 :]
        if blocks or not summaries:
            chat += _system(blocks) if role == "system" else _turn(role, blocks)
    return _system(system) + chat


def _system(blocks: Sequence[_Block]) -> list[Json]:
    """Returns a list of one system message, or an empty list if the content blocks have no text."""
    parts = without_billing_line([block.part() for block in blocks if isinstance(block, _Shown)])
    return (
        [{"role": "system", "content": parts}]
        if any(part["text"] or is_picture(part) for part in parts)
        else []
    )


def _turn(role: str, blocks: Sequence[_Block]) -> list[Json]:
    """Converts a message's content blocks to chat messages. Each tool result becomes a message of its own.

    In a user's message, the results are moved before the text. In an assistant's message, a hosted tool's
    result splits the message in two.
    """
    chat: list[Json] = []
    pending: list[_Block] = []
    for block in blocks:
        if not isinstance(block, _Result):
            pending.append(block)
            continue
        if pending and role == "assistant":
            chat.append(_message(role, pending))
            pending = []
        chat.append(block.as_chat())
    return [*chat, _message(role, pending)] if pending or not chat else chat


def _message(role: str, blocks: Sequence[_Block]) -> Json:
    calls = [block for block in blocks if isinstance(block, Call)]
    return {
        "role": role,
        "content": [block.part() for block in blocks if isinstance(block, _Shown)],
        "reasoning": "".join(block.thinking for block in blocks if isinstance(block, Thinking)),
        "tool_calls": [call.as_chat() for call in calls],
        "cache_control": next((call.cache_control for call in calls if call.cache_control), None),
    }
