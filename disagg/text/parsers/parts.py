"""What a parser yields, and the same joined up."""

import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple


class Callee(NamedTuple):
    """A tool as its client knows it. The model knows every tool as a function with one flat name."""

    name: str
    namespace: str | None = None
    custom: bool = False  # it takes one text, its input, and no JSON arguments


class Part(NamedTuple):
    """A call is "call" with its name, then pieces of its "arguments". With no "end" it was cut off."""

    kind: Literal["reasoning", "content", "call", "arguments", "end"]
    text: str = ""
    callee: Callee | None = None  # of a "call", if its tool is custom or in a namespace


@dataclass
class ToolCall:
    name: str
    arguments: str = ""  # a JSON object, or a custom tool's input
    id: str = field(default_factory=lambda: f"call_{uuid.uuid4().hex[:24]}")
    callee: Callee | None = field(default=None, repr=False)

    @property
    def custom(self) -> bool:
        return bool(self.callee and self.callee.custom)


class Answer:
    def __init__(self) -> None:
        self._texts: dict[str, list[str]] = {"reasoning": [], "content": [], "arguments": []}
        self.begun: list[ToolCall] = []
        self.calls: list[ToolCall] = []  # those that are complete

    def add(self, parts: Iterable[Part]) -> None:
        for kind, text, callee in parts:
            if kind == "call":
                self.begun.append(ToolCall(text, callee=callee))
                self._texts["arguments"].clear()
            elif kind == "end":
                self.begun[-1].arguments = "".join(self._texts["arguments"])
                self.calls.append(self.begun[-1])
            else:
                self._texts[kind].append(text)

    @property
    def reasoning(self) -> str:
        return "".join(self._texts["reasoning"])

    @property
    def content(self) -> str:
        return "".join(self._texts["content"])

    def finish_reason(self, reason: str | None) -> str | None:
        """A client runs the calls on "tool_calls", so that is never said while one was cut off."""
        return "tool_calls" if reason == "stop" and 0 < len(self.calls) == len(self.begun) else reason
