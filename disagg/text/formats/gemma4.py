"""The reasoning and the tool calls of Gemma 4. Keys are bare, and a string has no escapes.

<|channel>thought
REASONING
<channel|><|tool_call>call:NAME{KEY:<|"|>text<|"|>,KEY:[1,true]}<tool_call|>
"""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from disagg.errors import InvalidRequestError
from disagg.text.lark.calls import CallGrammar
from disagg.text.lark.rules import quoted, without
from disagg.text.lark.strings import Spelling, as_itself, lengths
from disagg.text.lark.values import Nodes, Values
from disagg.text.parsers.calls import CallParser
from disagg.text.parsers.loose_json import read_value, strict_json
from disagg.text.parsers.reader import Reading, Sink
from disagg.text.parsers.reasoning import ReasoningFormat

OPEN, CLOSE, QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
THOUGHT = ReasoningFormat("<|channel>thought", "<channel|>", special=True)

_CALL = "call:"
_NOT_IN_KEY = r"""\s"'<:,{}\[\]"""
_BARE_KEY = f"[^{_NOT_IN_KEY}\\\\]+"
_AFTER_KEY, _AFTER_NAME = re.compile(r"[\n<:,{}]"), re.compile(r"[\s<{]")
_NO_QUOTE = without(r'<\|"\|>')

_json = json.JSONEncoder(ensure_ascii=False).encode


class _Values(Values):
    """Writes Gemma's spelling of each string and key. JSON's stays allowed, since it can spell any text."""

    def _quoted(self, body: str) -> str:
        return self.rules.terminal(f"{quoted(QUOTE)} ({body}) {quoted(QUOTE)}")

    def _string(self, nodes: Nodes) -> Iterable[str | None]:
        yield from super()._string(nodes)
        min_len, max_len = lengths(nodes)
        if any(node.keys() & {"pattern", "format"} for node in nodes):
            if inside := self.strings.inside(nodes):  # a text that JSON need not escape is spelled alike
                yield self._quoted(rf"{inside} & /[^\\]*/")
        elif min_len == max_len == 0:
            yield self.rules.literal(2 * QUOTE)
        elif max_len is None or min_len <= max_len:
            yield self._quoted(f"/(?s:.){{{min_len},{max_len or ''}}}/ & {_NO_QUOTE}")

    def _texts(self, texts: list[str]) -> Iterable[str]:
        yield from super()._texts(texts)
        if plain := [text for text in texts if QUOTE not in text]:
            yield self._quoted(self.rules.literal(*plain))

    def _declared_key(self, key: str) -> str:
        return self.rules.literal(key) if re.fullmatch(_BARE_KEY, key) else super()._declared_key(key)

    def _undeclared_key(self, inside: str) -> str:
        return self.rules.terminal(f"{super()._undeclared_key(inside)} | ({inside} & /{_BARE_KEY}/)")


class _Grammar(CallGrammar):
    opening = OPEN
    values = _Values

    def calls(self, arguments: dict[str, str], parallel: bool) -> str:
        rules = self._rules
        if unwritable := [name for name in arguments if _AFTER_NAME.search(name)]:
            raise InvalidRequestError(f"this model cannot write the tool name {unwritable[0]!r}", "tools")
        call = rules.rule(*(f"{rules.literal(_CALL + name)} {rule}" for name, rule in arguments.items()))
        one = rules.rule(f"{call} {quoted(CLOSE)}")
        return rules.rule(one + f" ({quoted(OPEN)} {one})*" * parallel)

    def only_input(self, key: str, text: Callable[[Spelling], str]) -> str:
        head, tail = quoted(f"{{{key}:{QUOTE}"), quoted(QUOTE + "}")
        return self._rules.rule(self._rules.terminal(f"{head} ({text(as_itself)} & {_NO_QUOTE}) {tail}"))


class Gemma4Calls(CallParser):
    grammar = _Grammar
    tags = (OPEN, CLOSE, QUOTE, "<|channel>", THOUGHT.close)
    end_tokens = ("<|tool_response>", "<turn|>")
    openers = in_reasoning = (OPEN,)

    @staticmethod
    def recognizes(template: str) -> bool:
        return OPEN in template

    @staticmethod
    def fit_chat(messages: list[dict[str, Any]], variables: dict[str, Any], template: str) -> None:
        """Moves the content of each message that has calls. The template would end the turn after it.

        The content becomes a message before the calls if the template joins the two into one turn. With the
        first templates, which do not, it joins the reasoning.
        """
        fitted = []
        for message in messages:
            if message["tool_calls"] and message["content"].strip():
                if "continues_into_next" in template:
                    fitted.append(message | {"tool_calls": None})
                    message = {"role": "assistant", "content": "", "tool_calls": message["tool_calls"]}
                else:
                    both = "\n\n".join(filter(None, (message["reasoning"], message["content"])))
                    message.update(reasoning=both, reasoning_content=both, content="")
            fitted.append(message)
        messages[:] = fitted

    def _read_calls(self) -> Reading[None]:
        reader, pieces = self._reader, list[str]()

        def emit(text: str) -> None:
            pieces.append(text)
            self._arguments(text)

        reader.take(len(OPEN))
        yield from self._expect(_CALL)
        name = yield from self._name_before(_AFTER_NAME)
        yield from self._expect("{")
        self._begin(name)
        yield from self._read_members(emit)
        strict_json("".join(pieces) + "}")
        self._end()
        yield from self._close_block(CLOSE)

    def _read_members(self, sink: Sink) -> Reading[None]:
        """Reads an object after its opening brace, and passes it on as JSON without its closing one."""
        reader, closers, separator = self._reader, ["}"], ""
        sink("{")
        while True:
            yield from reader.spaces()
            if not (yield from reader.skip(closers[-1])):
                sink(separator)
                if closers[-1] == "}":
                    yield from self._read_key(sink)
                if bracket := (yield from reader.skip("{", "[")):
                    sink(bracket)
                    closers.append("}" if bracket == "{" else "]")
                    separator = ""
                    continue
                yield from self._read_scalar(sink)
            elif len(closers) == 1:
                return
            else:
                sink(closers.pop())
            if (mark := (yield from self._expect(",", closers[-1]))) != ",":
                reader.unread(mark)
            separator = ", "

    def _read_key(self, sink: Sink) -> Reading[None]:
        reader = self._reader
        if (yield from reader.peek(QUOTE, '"')):
            yield from self._read_scalar(sink)
        else:
            sink(_json((yield from reader.before(_AFTER_KEY)).strip()))
        yield from self._expect(":")
        yield from reader.spaces()
        sink(": ")

    def _read_scalar(self, sink: Sink) -> Reading[None]:
        reader = self._reader
        if not (yield from reader.skip(QUOTE)):
            if reader.end and QUOTE.startswith(reader.text):  # the answer ends within the tag
                reader.take(len(reader.text))
            yield from read_value(reader, sink)
            return
        sink('"')
        yield from reader.until(lambda text: sink(_json(text)[1:-1]), QUOTE)
        yield from self._expect(QUOTE)
        sink('"')
