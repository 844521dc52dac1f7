"""The XML tool calls of Qwen3-Coder, Qwen3.5 and Nemotron 3. Values are bare, so the schema gives types.

<tool_call>
<function=NAME>
<parameter=KEY>
VALUE
</parameter>
</function>
</tool_call>
"""

import functools
import json
from collections.abc import Callable, Iterable

from disagg.text.formats.hermes import CLOSE, OPEN, TaggedGrammar
from disagg.text.lark.calls import undeclared_names
from disagg.text.lark.rules import quoted, without
from disagg.text.lark.strings import Spelling, as_itself
from disagg.text.lark.values import Nodes, Notation, Values, declared_keys, exactly
from disagg.text.parsers.calls import CallParser
from disagg.text.parsers.loose_json import mended
from disagg.text.parsers.reader import Reading, Sink
from disagg.text.parsers.schemas import NARROWING, Parameters, ValueType, json_type
from disagg.text.schema.document import Schema, types_of

FUNCTION, END_FUNCTION = "<function=", "</function>"
PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"

_CLOSERS = [newline + tag for tag in (END_PARAMETER, END_FUNCTION, CLOSE) for newline in ("\n", "")]
_MAX_OPEN = 32  # a value that shows parameter tags as text may have this many open at once

_END_VALUE = "\n" + END_PARAMETER
_END_FUNCTION, _END_PARAMETER = (tag.replace("/", r"\/") for tag in (END_FUNCTION, END_PARAMETER))
# A text may hold the tags of parameters only within a whole call that it shows. The last regex keeps a
# model from closing its own call while the value is open.
_PLAIN = without(_END_PARAMETER, rf"\n{PARAMETER}", rf"[^>]\n{_END_FUNCTION}")
_SHOWN = rf"/{FUNCTION}[^<>\n]*>\n{PARAMETER}/ {without(_END_FUNCTION)} {quoted(END_FUNCTION)}"
_TEXT = f"{_PLAIN} ({_SHOWN} {_PLAIN})* {quoted(_END_VALUE)}"

_json = json.JSONEncoder(ensure_ascii=False).encode  # `json.dumps` would build an encoder for each token


class _Parameters:
    """Writes the rules for one tool's parameters in the XML format."""

    def __init__(self, values: Values) -> None:
        self._values, self._rules, self._document = values, values.rules, values.document
        self._parameters = Parameters(values.document)

    def all(self, nodes: Nodes) -> Iterable[str]:
        """Returns the bodies of a rule for all of a call's parameters. This is a `Notation`."""
        if "object" not in types_of(nodes):
            return []
        if (listed := self._values.listed(nodes)) is not None:
            return [self._values.rule([exactly(each)], self.all) for each in listed if isinstance(each, dict)]
        declared = {}
        for key in declared_keys(nodes):
            if key != key.strip() or not key or {">", "\n"} & set(key):
                self._document.cannot_enforce(f"the parameter {key[:200]!r}, which this model cannot write")
            tag = self._rules.literal(f"{PARAMETER}{key}>\n")
            declared[key] = self._one(tag, self._document.member(nodes, key), self._parameters.type(key))
        bodies = self._values.members(nodes, declared, list(self._undeclared(nodes)), "")
        return [f"{body} {quoted(END_FUNCTION)}" for body in bodies]

    def _undeclared(self, nodes: Nodes) -> Iterable[str]:
        for name, pattern, parts in undeclared_names(self._values, nodes, self._parameters.nodes):
            tag = self._rules.terminal(rf'{quoted(PARAMETER)} {name} ">\n"')
            yield self._one(tag, parts, self._parameters.type(None, pattern))

    def _one(self, tag: str, parts: list[object], kind: ValueType) -> str:
        if kind.bare:
            return rf'{tag} {self._values.rule(parts, self._bare)} "\n"'
        value = self._values.rule(parts, self._values.json)
        if kind.types == {"boolean"}:
            value = self._rules.rule(value, self._values.rule(parts, self._python_boolean))
        return rf'{tag} {value} {quoted(_END_VALUE)} "\n"'

    def _bare(self, nodes: Nodes) -> Iterable[str]:
        """Yields the bodies for an unquoted string or null, and its closing tag. This is a `Notation`."""
        values = self._values.listed(nodes)
        if values is None:
            values = [None] * ("null" in types_of(nodes))
            if "string" in types_of(nodes) and not any(node.keys() & NARROWING for node in nodes):
                yield self._rules.shortest(_TEXT)
        texts = ["null" if value is None else value for value in values if isinstance(value, str | None)]
        if texts := [text for text in texts if _END_VALUE not in text and f"\n{PARAMETER}" not in text]:
            yield self._rules.terminal(f"{self._rules.literal(*texts)} {quoted(_END_VALUE)}")

    def _python_boolean(self, nodes: Nodes) -> Iterable[str]:
        """Returns the bodies for `True` and `False`, as templates write the booleans of earlier turns."""
        return [quoted(str(value)) for value in self._values.validator.admitted(nodes, [True, False])]


class _Grammar(TaggedGrammar):
    line_opener = FUNCTION

    def calls(self, arguments: dict[str, str], parallel: bool) -> str:
        tails = (f"{self._rules.literal(name + '>' + chr(10))} {rule}" for name, rule in arguments.items())
        return self._blocks(f"{quoted(FUNCTION)} {self._rules.rule(*tails)}", parallel)

    def notation(self, values: Values) -> Notation:
        return _Parameters(values).all

    def any_arguments(self, by_schema: Callable[[Schema], str]) -> str:
        rules = self._rules
        tag = rules.terminal(rf"{quoted(PARAMETER)} /[^<>\s]([^<>\n]*[^<>\s])?>\n/")
        return rules.rule(rf'({tag} {rules.shortest(_TEXT)} "\n")* {quoted(END_FUNCTION)}')

    def only_input(self, key: str, text: Callable[[Spelling], str]) -> str:
        rules, untagged = self._rules, without(rf"\n{_END_PARAMETER}", rf"\n{PARAMETER}")
        value = rules.terminal(f"({text(as_itself)} & {untagged}) {quoted(_END_VALUE)}")
        tag = rules.literal(f"{PARAMETER}{key}>\n")
        return rules.rule(rf'{tag} {value} "\n" {quoted(END_FUNCTION)}')


class _HeldValue:
    """The text of a value so far. It follows the quotes as they come, so that no text is scanned twice."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._first = ""  # the value's first character that is not whitespace
        self._in_string = self._escaped = False

    def add(self, piece: str) -> None:
        self._pieces.append(piece)
        self._first = self._first or piece.lstrip()[:1]
        for character in piece:
            self._in_string ^= character == '"' and not self._escaped
            self._escaped = self._in_string and character == "\\" and not self._escaped

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def in_json_string(self) -> bool:
        return self._in_string and self._first in '[{"'


class XmlCalls(CallParser):
    grammar = _Grammar
    tags = (OPEN, CLOSE)
    openers = (OPEN, FUNCTION)
    in_reasoning = (OPEN + FUNCTION, f"{OPEN}\n{FUNCTION}")
    _value_goes_on_to = 0  # the position of a closing tag that `_ends_the_value` has seen ahead

    @staticmethod
    def recognizes(template: str) -> bool:
        return FUNCTION in template and PARAMETER in template

    def _may_open(self, opener: str) -> bool:
        """Returns whether the opener counts here. Without `<tool_call>`, `<function=` must begin a line."""
        return opener == OPEN or self._prose.at_line_start

    def _read_calls(self) -> Reading[None]:
        reader = self._reader
        tagged = yield from reader.skip(OPEN)
        yield from reader.spaces()
        if not (yield from reader.peek(FUNCTION)):
            if reader.end == "length" and FUNCTION.startswith(reader.text):
                reader.take(len(reader.text))
            raise ValueError("no function")
        while (yield from reader.peek(FUNCTION)):
            name = yield from self._read_name(FUNCTION)
            if not (tagged or name in self._tools):
                raise ValueError("no such tool")
            yield from self._read_function(name)
            yield from reader.spaces()
        yield from self._close_block(CLOSE)

    def _read_name(self, tag: str) -> Reading[str]:
        pieces: list[str] = []
        self._reader.take(len(tag))
        end = yield from self._reader.until(pieces.append, ">", "\n")
        if end != ">" or not (name := "".join(pieces).strip()):
            raise ValueError("no name")
        self._reader.take(1)
        return name

    def _next_tag(self) -> Reading[str]:
        reader, tags = self._reader, (PARAMETER, END_FUNCTION, CLOSE)
        yield from reader.spaces()
        if tag := (yield from reader.peek(*tags)):
            return tag
        if any(tag.startswith(reader.text) for tag in tags):  # the answer ends within a tag
            reader.take(len(reader.text))
        raise ValueError("no tag")

    def _read_function(self, name: str) -> Reading[None]:
        tag, separator = (yield from self._next_tag()), ""
        self._begin(name)
        self._arguments("{")
        while tag == PARAMETER:
            key = yield from self._read_name(PARAMETER)
            self._arguments(f"{separator}{_json(key)}: ")
            yield from self._read_value(*self._tools.parameter(name, key))
            tag, separator = (yield from self._next_tag()), ", "
        yield from self._reader.skip(END_FUNCTION)
        self._end()

    def _read_value(self, kind: ValueType, nullable: bool) -> Reading[None]:
        """Reads a parameter's value, and emits it as JSON. A bare string streams once it cannot be "null"."""
        held, streaming = _HeldValue(), False

        def take(piece: str) -> None:
            nonlocal streaming
            if streaming:
                self._arguments(_json(piece)[1:-1])
                return
            held.add(piece)
            if streaming := kind.bare and bool(piece.strip()) and len(held.text.strip()) > len("null"):
                self._arguments(_json(held.text)[:-1])

        def in_json_string() -> bool:
            return not kind.bare and held.in_json_string

        yield from self._reader.skip("\n")
        yield from self._read_exact(take) if self._exact else self._read_loose(take, in_json_string)
        self._arguments('"' if streaming else self._as_json(held.text, kind, nullable))

    def _as_json(self, text: str, kind: ValueType, nullable: bool) -> str:
        """Returns a parameter's text as JSON: a literal if it parses as one that fits, or else a string."""
        if kind.bare:  # templates write a null as None in earlier turns, so a model may too
            is_null = text == "null" if self._exact else text.strip() in ("null", "None")
            return "null" if is_null and nullable else _json(text)
        try:
            literal = mended(text)
        except ValueError:
            return _json(text)
        found = json_type(type(json.loads(literal)))
        if found == "string" and literal != text.strip():  # the apostrophes may belong to the text
            return _json(text)
        fits = self._exact or found in kind.types or "string" not in kind.types
        return literal if fits else _json(text)

    def _read_exact(self, sink: Sink) -> Reading[None]:
        """Reads a value as the grammar writes it: a parameter's tag inside it belongs to a call it shows."""
        reader, close = self._reader, "\n" + END_PARAMETER
        while (yield from reader.until(sink, close, "\n" + PARAMETER)) not in (close, None):
            yield from reader.until(sink, END_FUNCTION)
        yield from reader.skip(close)

    def _read_loose(self, sink: Sink, in_string: Callable[[], bool]) -> Reading[None]:
        """Reads a value with no grammar, without its last newline. The closing tag may be missing.

        `in_string` returns whether the value so far ends inside a JSON string.
        """
        reader = self._reader
        while marker := (yield from reader.until(sink, *_CLOSERS, "\n" + PARAMETER, PARAMETER)):
            if marker[0] != "\n" and in_string():
                sink(reader.take(len(marker)))
            elif marker not in _CLOSERS:
                if shown := (yield from self._read_shown()):
                    sink(shown)
                elif marker[0] == "\n":
                    return
                else:
                    sink(reader.take(len(marker)))
            else:
                reader.take(len(marker))
                if (yield from self._ends_the_value(marker.endswith(CLOSE))):
                    reader.unread("" if marker.endswith(END_PARAMETER) else marker)
                    return
                sink(marker)

    def _read_shown(self) -> Reading[str]:
        """Takes and returns the rest of a value that shows parameter tags, up to an unmatched closing tag.

        With no such tag it takes nothing. It also gives up if many parameters are left open, as by a model in
        a loop, because all the text that was read ahead must then be read again in one step.
        """
        reader, pieces, depth = self._reader, list[str](), 0
        if reader.position + reader.text.startswith("\n") in self._unclosed:
            return ""
        tags = []  # each tag's position, and the depth before it
        while tag := (yield from reader.until(pieces.append, PARAMETER, "\n" + END_PARAMETER, END_PARAMETER)):
            tags.append((reader.position, depth))
            depth += 1 if tag == PARAMETER else -1
            if depth < 0:
                return "".join(pieces)
            pieces.append(reader.take(len(tag)))
            if depth == 2 * _MAX_OPEN:
                depth = _MAX_OPEN  # a parameter that was opened above this depth may yet be closed
                break
        for position, before in reversed(tags):
            if (depth := min(depth, before)) == before:
                self._unclosed.add(position)
        reader.unread("".join(pieces))
        return ""

    @functools.cached_property
    def _unclosed(self) -> set[int]:
        """The positions from which `_read_shown` is known to find nothing, so that it looks only once."""
        return set()

    def _ends_the_value(self, last: bool) -> Reading[bool]:
        """Returns whether the closing tag that was just taken ends the value.

        The tag is part of the value if text follows it, or if the parameter is closed further on. But text
        may follow the `last` tag of a call.
        """
        reader = self._reader
        ahead = [(yield from reader.spaces())]
        tag = yield from reader.peek(PARAMETER, FUNCTION, END_FUNCTION, OPEN, CLOSE)
        if tag in (PARAMETER, FUNCTION):
            ends = True
        elif (tag or last) and reader.position < self._value_goes_on_to:
            ends = False
        elif tag or last:
            openers = PARAMETER, "\n" + FUNCTION, ">" + FUNCTION
            ends = (yield from reader.until(ahead.append, END_PARAMETER, *openers)) != END_PARAMETER
            self._value_goes_on_to = 0 if ends else reader.position
        else:
            ends = not reader.text
        reader.unread("".join(ahead))
        return ends
