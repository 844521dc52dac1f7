"""The parts that a parser emits, and the answer that they add up to."""

import re
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec

_LABELLED_ID = re.compile("call_[0-9a-f]{24}_([0-9a-zA-Z]{1,9})")


def _call_id(label: str | None = None) -> str:
    """Returns a unique id for a call. It ends with the model's own label for the call, if there is one."""
    return f"call_{uuid.uuid4().hex[:24]}" + ("" if label is None else f"_{label}")


def label_in(call_id: str) -> str | None:
    """Returns the model's own label for a call, if this server put one in the call's id."""
    return found[1] if (found := _LABELLED_ID.fullmatch(call_id)) else None


class Callee(NamedTuple):
    """A tool as its client knows it. The model knows every tool as a function with one flat name."""

    name: str
    namespace: str | None = None
    custom: bool = False  # the tool takes one string, its input, and no JSON arguments


class Part(msgspec.Struct, frozen=True, gc=False):
    """One piece of a parsed answer.

    A tool call is a "call" with the tool's name, then pieces of its "arguments", then an "end". A call with
    no "end" was cut off.
    """

    kind: Literal["reasoning", "content", "call", "arguments", "end"]
    text: str = ""
    callee: Callee | None = None  # set on a "call" whose tool is custom or in a namespace
    label: str | None = None  # set on a "call" to which the model has given a number or an id


@dataclass
class ToolCall:
    name: str
    arguments: str = ""  # a JSON object, or a custom tool's input
    id: str = field(default_factory=_call_id)
    callee: Callee | None = field(default=None, repr=False)

    @property
    def custom(self) -> bool:
        return bool(self.callee and self.callee.custom)


class Answer:
    """Collects parts into an answer's reasoning, content and tool calls."""

    def __init__(self) -> None:
        self._texts: dict[str, list[str]] = {"reasoning": [], "content": [], "arguments": []}
        self.begun: list[ToolCall] = []
        self.calls: list[ToolCall] = []  # the calls in `begun` that are complete

    def add(self, parts: Iterable[Part]) -> None:
        for part in parts:
            if part.kind == "call":
                self.begun.append(ToolCall(part.text, id=_call_id(part.label), callee=part.callee))
                self._texts["arguments"].clear()
            elif part.kind == "end":
                self.begun[-1].arguments = "".join(self._texts["arguments"])
                self.calls.append(self.begun[-1])
            else:
                self._texts[part.kind].append(part.text)

    @property
    def reasoning(self) -> str:
        return "".join(self._texts["reasoning"])

    @property
    def content(self) -> str:
        return "".join(self._texts["content"])

    def finish_reason(self, reason: str | None) -> str | None:
        """Returns "tool_calls" in place of "stop" if the answer has calls and all are complete.

        A client runs the calls on "tool_calls", so that is never returned if one was cut off.
        """
        return "tool_calls" if reason == "stop" and 0 < len(self.calls) == len(self.begun) else reason
