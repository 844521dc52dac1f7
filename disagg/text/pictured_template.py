"""Renders a chat that has pictures, and finds which placeholders in its prompt stand for them.

Until the template runs, a message's content is one string, in which a numbered *flag* stands for each
picture. A client's text may spell the model's placeholder too, as when an agent reads a chat template. So the
template is changed to write a *slot* where it would write the placeholder, which tells a picture from such
text. Flags and slots are made of Unicode's noncharacters.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from disagg.errors import InvalidRequestError
from disagg.text.template import ChatTemplate, Message

_OPEN, _CLOSE, _FILL = "\ufdd0", "\ufdd1", "\ufdd2"
_FLAG = re.compile(f"{_OPEN}([0-9]+){_CLOSE}")
_PROBE_CALL = {"id": "call", "type": "function", "function": {"name": "probe_tool", "arguments": {}}}


class Markup(NamedTuple):
    """How a model's pictures are spelled in a prompt's text."""

    placeholder: str
    whole: str  # the placeholder, with whatever the model's own template writes around it


def flag(number: int) -> str:
    """Returns what stands for a chat's nth picture in a message's content."""
    return f"{_OPEN}{number}{_CLOSE}"


def without_flags(content: str) -> str:
    return _FLAG.sub("", content)


def defused(text: str) -> str:
    """Returns a client's text, with the same length, in a form that holds no flag or slot."""
    return text.replace(_OPEN, "\ufffd")


class PicturedTemplate(ChatTemplate):
    """A chat template that takes contents with flags, and writes a slot for each."""

    def __init__(self, source: str, markup: Markup) -> None:
        self._placeholder = markup.placeholder
        # A slot is as long as the placeholder, so marks keep their offsets when one replaces the other.
        self._slot = _OPEN.ljust(len(markup.placeholder), _FILL)
        self._inline = markup.whole.replace(markup.placeholder, self._slot)
        super().__init__(source.replace(markup.placeholder, self._slot), {})

    @cached_property
    def roles_with_pictures(self) -> set[str]:
        """The roles in whose content the template shows a part of the type `image`."""
        question = {"role": "user", "content": self._as_taken("Hi")}
        call = {"role": "assistant", "content": self._as_taken(""), "tool_calls": [_PROBE_CALL]}
        parts = [{"type": "text", "text": "Look"}, {"type": "image"}]
        chats = {
            "user": [{"role": "user", "content": parts}],
            "tool": [question, call, {"role": "tool", "content": parts, "tool_call_id": "call"}],
        }
        return {role for role, chat in chats.items() if self._probe(chat).count(self._slot) == 1}

    def _content(self, role: str, text: str) -> Any:
        """Returns a message's content for the template, with its flags turned into pictures.

        If the template shows pictures in this role, the result is a list of parts. Otherwise it is text, with
        the model's markup for each picture.
        """
        pieces = _FLAG.split(text)  # texts, with a picture's number between each two
        if len(pieces) == 1 or role not in self.roles_with_pictures:
            return self._as_taken(self._inline.join(pieces[::2]))
        return [
            {"type": "image"} if index % 2 else {"type": "text", "text": piece}
            for index, piece in enumerate(pieces)
            if piece
        ]

    def filled(
        self, text: str, messages: Sequence[Message], variables: Mapping[str, Any]
    ) -> tuple[str, dict[int, int]]:
        """Returns the rendered `text` with placeholders in its slots, and the `pictures` of `Rendered`."""
        numbers, pieces = _numbers(messages), text.split(self._slot)
        if len(pieces) - 1 < len(numbers):
            numbers = _numbers(self._without_dropped_results(messages, variables))
        if len(pieces) - 1 != len(numbers):
            problem = f"the chat has {len(numbers)} images, but its template shows {len(pieces) - 1}"
            raise InvalidRequestError(problem, "messages")
        pictures, placeholders = {}, 0
        for number, before in zip(numbers, pieces[:-1], strict=True):
            placeholders += before.count(self._placeholder)
            pictures[placeholders] = number
            placeholders += 1
        return self._placeholder.join(pieces), pictures

    def _without_dropped_results(
        self, messages: Sequence[Message], variables: Mapping[str, Any]
    ) -> list[Message]:
        """Returns the messages without the tools' results that the template leaves out.

        Gemma 4's template leaves out a result that does not directly follow its call.
        """
        labels = [f"{_FILL}{index}{_CLOSE}" for index in range(len(messages))]
        pairs = list(zip(messages, labels, strict=True))
        text = self.render([{**message, "content": label} for message, label in pairs], variables)
        return [message for message, label in pairs if message["role"] != "tool" or label in text]


def _numbers(messages: Sequence[Message]) -> list[int]:
    """Returns the numbers of the messages' pictures, in order."""
    return [int(each) for message in messages for each in _FLAG.findall(message["content"])]
