"""Harmony, in which gpt-oss answers with a series of messages. The prompt ends with `<|start|>assistant`.

<|channel|>analysis<|message|>REASONING<|end|>
<|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}<|call|>

A message's header names its channel: `analysis` is reasoning, and `final` or `commentary` is content. A
message with a recipient (`to=`, before or after the channel) is a call. `<|call|>` and `<|return|>` are end
tokens, so a turn has at most one call.
"""

import contextlib
import json
import re
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from disagg.text.lark.calls import CallGrammar, Messages
from disagg.text.lark.rules import quoted, without
from disagg.text.parsers.calls import CallParser
from disagg.text.parsers.loose_json import read_json
from disagg.text.parsers.parts import Part
from disagg.text.parsers.reader import Reader, Reading, Sink
from disagg.text.parsers.reasoning import ReasoningFormat, Thinking

START, END = "<|start|>", "<|end|>"
CHANNEL, CONSTRAIN, MESSAGE = "<|channel|>", "<|constrain|>", "<|message|>"

_NEXT = f"{START}assistant"
_FUNCTIONS = "functions."
_BODY_ENDS = (END, START, CHANNEL)  # the last two count because a model may leave out what precedes them
_CHANNEL_NAME = re.compile(rf"{re.escape(CHANNEL)}\s*(\w+)")
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # levels that gpt-oss lacks

_BODY = without(*(tag.replace("|", r"\|") for tag in _BODY_ENDS))
_JSON_TYPE = f'(" json" | " "? {quoted(CONSTRAIN + "json")})?'


class _Header(NamedTuple):
    text: str  # as it was written, from the end of the last message's body
    kind: Literal["reasoning", "content"]
    recipient: str


def _read_header(reader: Reader) -> Reading[_Header]:
    """Reads the header of the next message, which names its channel and any recipient.

    If no header follows, or it never reaches `<|message|>`, the message counts as content.
    """
    pieces = [(yield from reader.skip(END)), (yield from reader.spaces())]
    if not (yield from reader.peek(START, CHANNEL, CONSTRAIN, MESSAGE, "to=")):
        reader.unread(pieces.pop())
        return _Header(pieces[0], "content", "")
    ended = yield from reader.until(pieces.append, MESSAGE)
    if not ended and reader.end == "stop":
        reader.unread(re.sub(rf"{re.escape(_NEXT)}|<\|\w+\|>", "", "".join(pieces)))
    text = "".join(pieces) + reader.take(len(ended or ""))
    channel, recipient = _CHANNEL_NAME.search(text), _RECIPIENT.search(text)
    reasons = ended and channel and channel[1] == "analysis"
    return _Header(text, "reasoning" if reasons else "content", recipient[1] if ended and recipient else "")


def _read_messages(
    reader: Reader,
    emit: Callable[[Part], None],
    structured: bool,
    read_call: Callable[[str], Reading[bool]] | None = None,
) -> Reading[None]:
    """Reads an answer from within a message of content, or from a header on.

    `read_call` is given a recipient, and returns whether it has read that message's body as a call.
    """
    kind: Literal["reasoning", "content"] = "content"
    begun, gap = set[str](), ""

    def sink(text: str) -> None:
        nonlocal gap
        if text:
            emit(Part(kind, gap + text))
            begun.add(kind)
            gap = ""

    if structured and not (yield from reader.peek(*_BODY_ENDS)):  # a tag inside the value is plain text
        yield from reader.until(sink)
    while (yield from reader.until(sink, *_BODY_ENDS)):
        _, kind, recipient = yield from _read_header(reader)
        gap = "\n" * (kind in begun)
        if recipient and read_call and (yield from read_call(recipient)):
            kind = "content"


class _Messages(Messages):
    def answer(self, reasons: bool, value: str | None, calls: str | None, free: bool) -> str:
        rules, to_next = self._rules, quoted(END + _NEXT)
        text = value or (rules.terminal(rf"{_BODY} & /(?s:.+)/") + "?" if free else None)
        if not reasons:  # the prompt ends inside a message of content
            ending = rules.rule(*[text] if text else [])
            if calls:
                rules.add(ending, f"{rules.terminal(f'{_BODY * free} {to_next}')} {calls}")
            return ending

        def whole(channel: str) -> str:
            return rules.terminal(f"{quoted(CHANNEL + channel + MESSAGE)} {_BODY} {to_next}")

        last = rules.rule(*[calls] if calls else [])
        if text:
            header = f"{quoted(CHANNEL + 'final')} {_JSON_TYPE * bool(value)} {quoted(MESSAGE)}"
            rules.add(last, f"{rules.terminal(header)} {text}")
        preamble = f"{whole('commentary')}?" if free else ""
        return rules.rule(f"{whole('analysis')}? {preamble} {last}")


class _Channels(ReasoningFormat):
    messages = _Messages

    def appears_in(self, template: str) -> bool:
        return CHANNEL in template and MESSAGE in template

    def thinking_after(self, generation_prompt: str) -> Thinking:
        return "none" if generation_prompt.rfind(MESSAGE) > generation_prompt.rfind(START) else "optional"

    def read(self, reader: Reader, thinking: Thinking, sink: Sink, calls: CallParser | None) -> Reading[None]:
        gaps = iter([""])
        yield from self._read_analysis(reader, sink, lambda _: sink(next(gaps, "\n")))

    def pass_on(
        self, reader: Reader, thinking: Thinking, sink: Sink, calls: CallParser | None
    ) -> Reading[None]:
        yield from self._read_analysis(reader, sink, sink)

    def read_rest(self, reader: Reader, emit: Callable[[Part], None], structured: bool) -> Reading[None]:
        yield from _read_messages(reader, emit, structured)

    @staticmethod
    def _read_analysis(reader: Reader, sink: Sink, on_header: Sink) -> Reading[None]:
        """Reads the messages of reasoning, and the next header unless that has a recipient.

        Stop strings count only in what is left, so they cannot match the header of the content.
        """
        while (header := (yield from _read_header(reader))).kind == "reasoning" and not header.recipient:
            on_header(header.text)
            if not (yield from reader.until(sink, *_BODY_ENDS)):
                return
        if header.recipient:
            reader.unread(header.text if header.text.startswith(_BODY_ENDS) else _NEXT + header.text)


CHANNELS = _Channels(f"{CHANNEL}analysis{MESSAGE}", END, before_close="")


class _Grammar(CallGrammar):
    opening = ""  # `_Messages` writes all that precedes a call

    def calls(self, arguments: dict[str, str], parallel: bool) -> str:
        rules, channel, tails = self._rules, f"{CHANNEL}commentary", []
        end = rules.terminal(f"{_JSON_TYPE} {quoted(MESSAGE)}")
        for name, rule in arguments.items():
            recipient = f" to={_FUNCTIONS}{name}"
            header = rules.terminal(f"{rules.literal(channel + recipient, recipient + channel)} {end}")
            tails.append(f"{header} {rule}")
        return rules.rule(*tails)


def _one_call_each(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the chat with each call in a message of its own, just before its result.

    The template shows only a message's first call, and gives every result the name of the latest call.
    """
    groups: list[list[dict[str, Any]]] = []  # each is a message, and then the results of its call
    unanswered = OrderedDict[int, list[dict[str, Any]]]()  # the groups of the last turn's calls, by position
    positions: dict[str, int] = {}  # by the calls' ids
    for message in messages:
        if message["role"] == "tool" and unanswered:
            position = positions.get(str(message.get("tool_call_id")), -1)
            unanswered.pop(position if position in unanswered else next(iter(unanswered))).append(message)
            continue
        calls = message["tool_calls"] or []
        first = message | {"tool_calls": calls[:1] or None}
        later: list[dict[str, Any]] = [
            {"role": "assistant", "content": "", "tool_calls": [each]} for each in calls[1:]
        ]
        own = [[each] for each in (first, *later)]
        groups += own
        unanswered = OrderedDict(enumerate(own[: len(calls)]))
        positions = {str(call.get("id")): position for position, call in enumerate(calls)}
    return [message for group in groups for message in group]


def _fit_tool(function: dict[str, Any]) -> None:
    """Gives a tool the strings that the template joins without checking: a description, and some defaults."""
    function.setdefault("description", "")
    properties = function.get("parameters", {}).get("properties")
    for schema in properties.values() if isinstance(properties, dict) else ():
        listed = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
        if listed and not isinstance(schema.get("default", ""), str):
            schema["default"] = json.dumps(schema["default"], ensure_ascii=False)


class HarmonyCalls(CallParser):
    grammar = _Grammar
    tags = (CHANNEL, CONSTRAIN, MESSAGE, START, END)
    end_tokens = ("<|call|>", "<|return|>")
    openers = in_reasoning = ()  # only a header begins a call
    parallel = False
    _name = ""  # the tool that the latest header names

    @staticmethod
    def recognizes(template: str) -> bool:
        return CHANNELS.appears_in(template)

    @staticmethod
    def fit_chat(messages: list[dict[str, Any]], variables: dict[str, Any], template: str) -> None:
        """Puts reasoning where the template reads it, and keeps to the efforts that the model knows."""
        for message in messages:
            message["thinking"] = message.get("thinking") or message["reasoning"]
            if message["tool_calls"] and message["thinking"] and message["content"]:
                # The template refuses a call that has both reasoning and content.
                message.update(thinking=f"{message['thinking']}\n\n{message['content']}", content="")
        messages[:] = _one_call_each(messages)
        with contextlib.suppress(TypeError, KeyError, AttributeError):  # a client's variable may be anything
            for tool in variables.get("tools") or ():
                _fit_tool(tool["function"])
        effort = "none" if variables.get("enable_thinking") is False else variables.get("reasoning_effort")
        if isinstance(effort, str):
            variables["reasoning_effort"] = _EFFORTS.get(effort, effort)

    def read_answer(self, structured: bool = False) -> Reading[None]:
        yield from _read_messages(self._reader, self._emit, structured, self._read_body)

    def _read_body(self, recipient: str) -> Reading[bool]:
        """Reads a call's arguments, unless its recipient is a built-in tool, such as `python`."""
        self._name = recipient.removeprefix(_FUNCTIONS)
        if not (self._name in self._tools or (self._name and recipient.startswith(_FUNCTIONS))):
            return False
        yield from self.read_calls()
        self._emit(Part("content", self._content.held))
        self._content.held = ""
        return True

    def _read_calls(self) -> Reading[None]:
        reader = self._reader
        reader.unread((yield from self._expect("{")))
        self._begin(self._name)
        yield from read_json(reader, self._arguments)
        self._end()
        yield from reader.spaces()
