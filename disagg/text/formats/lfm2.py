"""The tool calls of LFM2 and LFM2.5, which look like a list of calls in Python.

<|tool_call_start|>[NAME(KEY='text', KEY=True, KEY={"key": [1]}), NAME()]<|tool_call_end|>
"""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from disagg.errors import InvalidRequestError
from disagg.text.lark.calls import CallGrammar, undeclared_names
from disagg.text.lark.rules import quoted
from disagg.text.lark.strings import Spelling, in_json_string, spellings
from disagg.text.lark.values import COMMA, Nodes, Notation, Values, declared_keys, exactly
from disagg.text.parsers.calls import CallParser
from disagg.text.parsers.loose_json import read_json, strict_json
from disagg.text.parsers.python_literals import read_literal, read_string
from disagg.text.parsers.reader import Reading, Sink
from disagg.text.schema.document import types_of
from disagg.text.schema.parameters import NARROWING

OPEN, CLOSE = "<|tool_call_start|>", "<|tool_call_end|>"

_NOT_IN_NAME = re.compile(r"""[\s()\[\],='"<>]""")  # of a tool or a parameter
_SINGLE_QUOTED = r"""/'([^'\\\x00-\x08\x0b-\x1f]|\\['"\\nrt])*'/"""
_APOSTROPHE, _QUOTE = quoted("'"), re.compile("['\"]")
_ESCAPES = str.maketrans({"\\": r"\\", "'": r"\'", "\n": r"\n", "\r": r"\r"})

_json = json.JSONEncoder(ensure_ascii=False).encode


def _is_bare(name: str) -> bool:
    return bool(name) and not _NOT_IN_NAME.search(name)


def _key(key: str) -> str:
    """Returns a parameter's name with its equals sign. A name that could be misread is put in quotes."""
    return f"{key if _is_bare(key) else _json(key)}="


def _literal(value: object) -> str:
    """Returns an argument as the publisher's templates write it: Python's scalars, and JSON's containers."""
    if isinstance(value, str):
        return f"'{value.translate(_ESCAPES)}'"
    return _json(value) if isinstance(value, list | dict) else str(value)


class _Keywords:
    """Writes the rules for one tool's keyword arguments. A value is JSON, or a scalar as Python writes it."""

    def __init__(self, values: Values) -> None:
        self._values, self._rules = values, values.rules

    def all(self, nodes: Nodes) -> Iterable[str]:
        """Returns the bodies of a rule for a call's arguments and closing bracket. This is a `Notation`."""
        values, rules = self._values, self._rules
        if "object" not in types_of(nodes):
            return []
        if (listed := values.listed(nodes)) is not None:
            return [values.rule([exactly(each)], self.all) for each in listed if isinstance(each, dict)]
        declared = {
            key: f"{rules.literal(_key(key))} {values.rule(values.document.member(nodes, key), self._value)}"
            for key in declared_keys(nodes)
        }
        others = [
            f"{rules.terminal(name + ' ' + quoted('='))} {values.rule(parts, self._value)}"
            for name, _, parts in undeclared_names(values, nodes, ())
        ]
        return [f'{body} ")"' for body in values.members(nodes, declared, others, COMMA)]

    def _value(self, nodes: Nodes) -> Iterable[str | None]:
        yield from self._values.json(nodes)
        if (listed := self._values.listed(nodes)) is None:
            types = types_of(nodes)
            listed = [None] * ("null" in types) + [True, False] * ("boolean" in types)
            if "string" in types and not any(node.keys() & NARROWING for node in nodes):
                yield self._rules.terminal(_SINGLE_QUOTED)
        plain = [each for each in listed if isinstance(each, str) and "'" not in each]
        if plain:  # JSON's escapes serve here too, so a long enum is written once for both kinds of quote
            yield self._rules.terminal(
                f"{_APOSTROPHE} {self._rules.literal(*spellings(plain))} {_APOSTROPHE}"
            )
        rest = [
            each
            for each in listed
            if isinstance(each, bool | None) or (isinstance(each, str) and "'" in each)
        ]
        if rest:
            yield self._rules.literal(*map(_literal, rest))


class _Grammar(CallGrammar):
    opening = OPEN

    def calls(self, arguments: dict[str, str], parallel: bool) -> str:
        rules = self._rules
        if unwritable := [name for name in arguments if not _is_bare(name)]:
            raise InvalidRequestError(f"this model cannot write the tool name {unwritable[0]!r}", "tools")
        one = rules.rule(*(f"{rules.literal(name + '(')} {rule}" for name, rule in arguments.items()))
        return rules.rule(f'"[" {one} {f"({COMMA} {one})*" * parallel} "]" {quoted(CLOSE)}')

    def notation(self, values: Values) -> Notation:
        return _Keywords(values).all

    def only_input(self, key: str, text: Callable[[Spelling], str]) -> str:
        return self._rules.rule(self._rules.terminal(rf'/{key}="/ {text(in_json_string)} /"\)/'))


class Lfm2Calls(CallParser):
    grammar = _Grammar
    tags = (OPEN, CLOSE)
    openers = in_reasoning = (OPEN,)

    @staticmethod
    def recognizes(template: str) -> bool:
        """Recognizes LFM2's first templates by their list of tools, since they write no calls."""
        return OPEN in template or ("List of tools: " in template and "<|im_start|>" in template)

    @staticmethod
    def fit_chat(messages: list[dict[str, Any]], variables: dict[str, Any], template: str) -> None:
        """Puts reasoning where LFM2.5 reads it, and calls into the content if the template drops them."""
        for message in messages:
            message["thinking"] = message.get("thinking") or message["reasoning"]
            if message["tool_calls"] and "tool_calls" not in template:
                calls = []
                for function in (call["function"] for call in message["tool_calls"]):
                    arguments = (_key(key) + _literal(value) for key, value in function["arguments"].items())
                    calls.append(f"{function['name']}({', '.join(arguments)})")
                message["content"] += f"{OPEN}[{', '.join(calls)}]{CLOSE}"

    def _read_calls(self) -> Reading[None]:
        """Reads one list of calls. Its brackets and its closing tag may be missing."""
        reader = self._reader
        reader.take(len(OPEN))
        yield from reader.spaces()
        yield from reader.skip("[")
        yield from reader.spaces()
        while not (yield from reader.peek("]", CLOSE)):
            yield from self._read_call()
            yield from reader.spaces()
            if not (yield from reader.skip(",")):
                break
            yield from reader.spaces()
        yield from reader.skip("]")
        yield from self._close_block(CLOSE)

    def _read_call(self) -> Reading[None]:
        reader, pieces = self._reader, list[str]()

        def emit(text: str) -> None:
            pieces.append(text)
            self._arguments(text)

        name = yield from reader.before(_NOT_IN_NAME)
        if not (name and (yield from reader.skip("("))):
            raise ValueError("no call")
        self._begin(name)
        emit("{")
        separator, mark = "", ","
        while mark == ",":
            yield from reader.spaces()
            if (yield from reader.skip(")")):
                break
            emit(f"{separator}{_json((yield from self._read_key()))}: ")
            yield from self._read_value(emit)
            separator, mark = ", ", (yield from self._expect(",", ")"))
        strict_json("".join(pieces) + "}")
        self._end()

    def _read_key(self) -> Reading[object]:
        reader = self._reader
        if reader.text.startswith('"'):
            key = yield from read_json(reader)
        elif not (key := (yield from reader.before(_NOT_IN_NAME))):
            raise ValueError("no keyword")
        yield from self._expect("=")
        return key

    def _read_value(self, sink: Sink) -> Reading[None]:
        reader = self._reader
        yield from reader.spaces()
        if self._exact and reader.text.startswith(('"', "[", "{")):  # a grammar writes these as JSON
            closer = {"[": "]", "{": "}"}.get(reader.text[0], "")
            yield from read_json(reader, sink)
            sink(closer)
        elif not self._exact and reader.text.startswith(("'", '"')):
            yield from read_string(reader, sink, self._argument_ends)
        else:
            yield from read_literal(reader, sink)

    def _argument_ends(self) -> Reading[bool]:
        """Returns whether another keyword, or the end of the call, comes next. It takes nothing.

        Some templates do not escape the quotes in a string, and so their models do not either. The search
        passes at most one name, so its cost is linear in the text.
        """
        reader, seen = self._reader, list[str]()

        def skip(*marks: str) -> Reading[bool]:
            seen.append((yield from reader.spaces()))
            seen.append((yield from reader.skip(*marks)))
            return bool(seen[-1])

        def name_and(mark: str) -> Reading[bool]:
            if (yield from skip('"')):
                seen.append((yield from reader.before(_QUOTE)))
                return (yield from skip('"' + mark))
            seen.append((yield from reader.before(_NOT_IN_NAME)))
            return bool(seen[-1]) and (yield from skip(mark))

        comma = yield from skip(",")
        if not (yield from skip(")")):
            ends = comma and (yield from name_and("="))
        else:
            comma, last = (yield from skip(",")), (yield from skip("]"))
            if comma and not last:
                ends = yield from name_and("(")
            else:
                ends = (yield from skip(CLOSE)) or CLOSE.startswith(reader.text)
        reader.unread("".join(seen))
        return ends
