"""The base of the parsers for formats that write each parameter between tags, with strings as bare text."""

import json
from collections.abc import Callable
from typing import ClassVar

from disagg.text.lark.tagged_values import Layout
from disagg.text.parsers.calls import CallParser
from disagg.text.parsers.loose_json import mended
from disagg.text.parsers.reader import Reading, Sink
from disagg.text.schema.parameters import ValueType, json_type

_json = json.JSONEncoder(ensure_ascii=False).encode  # `json.dumps` would build an encoder for each token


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


class TaggedValuesCalls(CallParser):
    layout: ClassVar[Layout]
    _tool = ""  # the name in the call whose parameters are being read

    def _read_parameters(self, name: str) -> Reading[None]:
        """Reads a call from its first parameter to its end."""
        layout, self._tool = self.layout, name
        tag, separator = (yield from self._expect(layout.before_key, layout.end_call)), ""
        self._begin(name)
        self._arguments("{")
        while tag == layout.before_key:
            key = yield from self._read_word(*layout.not_in_key)
            self._arguments(f"{separator}{_json(key)}: ")
            yield from self._read_value(*(yield from self._read_type(name, key)))
            tag, separator = (yield from self._expect(layout.before_key, layout.end_call)), ", "
        self._end()

    def _read_word(self, *ends: str) -> Reading[str]:
        """Takes and returns a name or a key, which one of `ends` must follow."""
        pieces: list[str] = []
        if not ((yield from self._reader.until(pieces.append, *ends)) and (word := "".join(pieces).strip())):
            raise ValueError("no name")
        return word

    def _read_type(self, name: str, key: str) -> Reading[tuple[ValueType, bool]]:
        """Takes the text between a key and its value. Returns the value's type, and if it may be null."""
        yield from self._expect(*self.layout.after_key)
        return self._tools.parameter(name, key)

    def _read_value(self, kind: ValueType, nullable: bool) -> Reading[None]:
        """Reads a parameter's value, and emits it as JSON. A bare string streams once it cannot be "null"."""
        if kind.is_text and not self._exact:  # only a grammar makes a model put a text in quotes
            kind = kind._replace(bare=True)
        held, streaming = _HeldValue(), False

        def take(piece: str) -> None:
            nonlocal streaming
            if streaming:
                self._arguments(_json(piece)[1:-1])
                return
            held.add(piece)
            if streaming := kind.bare and bool(piece.strip()) and len(held.text.strip()) > len("null"):
                self._arguments(_json(held.text)[:-1])

        yield from self._read_text(take, lambda: not kind.bare and held.in_json_string)
        self._arguments('"' if streaming else self._as_json(held.text, kind, nullable))

    def _read_text(self, sink: Sink, in_string: Callable[[], bool]) -> Reading[None]:
        """Passes a value's text to `sink`, and takes its closing tag.

        `in_string` returns whether the value so far ends inside a JSON string. With no grammar, the tag is
        part of the value unless another parameter or the end of the call follows it. Once the value has shown
        a parameter's opening tag, as a file of XML may, that other parameter must be one of the tool's.
        """
        reader, layout, shows_parameters = self._reader, self.layout, False
        while marker := (yield from reader.until(sink, layout.end_value, layout.before_key)):
            tag = reader.take(len(marker))
            if marker == layout.before_key:
                shows_parameters = True
            elif self._exact:
                if not in_string():
                    return
            else:
                tag += yield from reader.spaces()
                follows = yield from reader.peek(layout.before_key, layout.end_call)
                if follows == layout.before_key and shows_parameters:
                    if self._tools.declares(self._tool, (yield from self._peek_key())):
                        return
                elif follows or (reader.end and len(reader.text) < len(layout.end_call)):
                    return
            sink(tag)

    def _peek_key(self) -> Reading[str]:
        """Returns the key of the parameter that comes next. It takes nothing."""
        reader, layout = self._reader, self.layout
        pieces = [reader.take(len(layout.before_key))]
        yield from reader.until(pieces.append, *layout.not_in_key)
        reader.unread("".join(pieces))
        return "".join(pieces[1:]).strip()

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
