"""Reads Python's literals as models write them, and passes them on as JSON. Nothing is evaluated.

Tuples and sets become arrays, and JSON's constants are taken too. A string may hold bare newlines, and a
backslash that begins none of the usual escapes is kept.
"""

import json
import re
from collections.abc import Callable

from disagg.text.parsers.loose_json import read_word
from disagg.text.parsers.reader import Reader, Reading, Sink

_CLOSERS = {"[": "]", "(": ")", "{": "}"}
_IN_STRING = re.compile(r"""["'\\\x00-\x1f]""")
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_HEX = re.compile("[0-9a-fA-F]*")
_JSON_WORD = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")


def read_literal(reader: Reader, sink: Sink) -> Reading[None]:
    """Reads one literal, and passes it to `sink` as JSON. The caller must check that the whole is valid."""
    # For each open bracket: Python's closing one, and JSON's. A tuple has none in JSON before its first
    # comma, since `(1)` is no tuple.
    brackets: list[tuple[str, str]] = []
    previous = ""
    while True:
        yield from reader.spaces()
        mark = reader.text[:1]
        if brackets and mark == brackets[-1][0]:
            if not (closer := brackets.pop()[1]) and previous != "(":
                raise ValueError("no tuple")
            reader.take(1)
            sink(closer or "]")
        elif brackets and mark == "," and previous not in ",[({":
            reader.take(1)
            brackets[-1] = brackets[-1][0], brackets[-1][1] or "]"
        elif brackets and mark == ":" and previous != ",":
            sink(reader.take(1) + " ")
        elif previous not in ",:[({":
            raise ValueError("no comma")
        else:
            sink(", " * (previous == ","))
            mark = yield from _read_item(reader, sink, brackets)
        if not brackets:
            return
        previous = mark


def _read_item(reader: Reader, sink: Sink, brackets: list[tuple[str, str]]) -> Reading[str]:
    """Reads a scalar, or opens a bracket. Returns the bracket if it was read last, or else "'"."""
    if (mark := reader.text[:1]) not in _CLOSERS:
        yield from _read_scalar(reader, sink)
        return "'"
    reader.take(1)
    if mark != "{":
        brackets.append((_CLOSERS[mark], "]" * (mark == "[")))
        sink("[")
        return mark
    # Only the colon after the first key tells a dict from a set.
    first: list[str] = []
    yield from reader.spaces()
    if not reader.text.startswith("}"):
        yield from _read_scalar(reader, first.append)
        yield from reader.spaces()
    opener, closer = "[]" if first and not reader.text.startswith(":") else "{}"
    brackets.append(("}", closer))
    sink(opener + "".join(first))
    return "'" if first else mark


def _read_scalar(reader: Reader, sink: Sink) -> Reading[None]:
    if reader.text.startswith(("'", '"')):
        yield from read_string(reader, sink)
    elif _JSON_WORD.fullmatch(word := (yield from read_word(reader))):
        sink(word)
    else:  # a number such as 07, 1_000 or .5, or else a ValueError
        sink(json.dumps(float(word) if set(word) & set(".eE") else int(word), allow_nan=False))


def read_string(
    reader: Reader, sink: Sink, closes: Callable[[], Reading[bool]] | None = None
) -> Reading[None]:
    """Reads a string, and passes it to `sink` as JSON.

    `closes` is asked after each unescaped quote whether that one ends the string. By default the first does.
    """
    quote = yield from reader.skip(reader.text[0] * 3, reader.text[0])
    sink('"')
    while True:
        match = _IN_STRING.search(reader.text)
        sink(reader.take(match.start() if match else len(reader.text)))
        if not match:
            if reader.end:
                raise ValueError("cut off")
            yield
        elif match[0] == "\\":
            sink((yield from _read_escape(reader)))
        elif not (yield from reader.skip(quote)):
            sink(json.dumps(reader.take(1))[1:-1])
        elif closes and not (yield from closes()):
            sink(json.dumps(quote)[1:-1])
        else:
            sink('"')
            return


def _read_escape(reader: Reader) -> Reading[str]:
    """Reads a backslash and what it escapes, and returns them as they are written in a JSON string."""
    reader.take(1)
    while not (reader.text or reader.end):
        yield
    letter = reader.text[:1]
    if letter == "'":
        return reader.take(1)
    if letter and letter in '"\\bfnrt':
        return "\\" + reader.take(1)
    if count := _HEX_DIGITS.get(letter):
        while len(reader.text) <= count and not reader.end:
            yield
        digits = reader.text[1 : 1 + count]
        if len(digits) == count and _HEX.fullmatch(digits) and int(digits, 16) <= 0x10FFFF:
            reader.take(1 + count)
            return json.dumps(chr(int(digits, 16)))[1:-1]
    return "\\\\"
