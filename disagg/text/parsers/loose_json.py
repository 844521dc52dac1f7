"""Reads JSON as models write it, and passes on real JSON as it goes.

It mends only what has one reading: Python's quotes and constants, a comma before a closing bracket, a bare
newline in a string, and a backslash that begins no escape.
"""

import contextlib
import json
import re
from typing import Any

from disagg.text.parsers.reader import Reader, Reading, Sink

_PYTHON = {"True": "true", "False": "false", "None": "null"}
_IN_STRING, _AFTER_WORD = re.compile(r"""["'\\\x00-\x1f]"""), re.compile(r"[^\w.+-]")


def strict_json(text: str) -> Any:
    """Parses JSON. Raises ValueError for what a client may reject, such as NaN or half a surrogate pair."""
    try:
        json.dumps(value := json.loads(text), ensure_ascii=False, allow_nan=False).encode()
    except RecursionError as error:
        raise ValueError(error) from None
    return value


def mended(text: str) -> str:
    """Returns the text as valid JSON. Raises ValueError if it is not one value."""
    with contextlib.suppress(ValueError):  # real JSON needs no slow reading
        strict_json(text)
        return text.strip()
    reader, pieces = Reader(), list[str]()

    def read() -> Reading[None]:
        pieces.append((yield from read_value(reader, pieces.append)))

    reader.feed(text.strip(), "stop")
    next(read(), None)
    strict_json(result := "".join(pieces) + reader.text)
    return result


def read_json(reader: Reader, sink: Sink | None = None) -> Reading[object]:
    """Reads one value, and returns it. `sink` gets its JSON as it comes, except its closing bracket."""
    pieces: list[str] = []

    def take(text: str) -> None:
        pieces.append(text)
        if sink:
            sink(text)

    pieces.append((yield from read_value(reader, take)))
    return strict_json("".join(pieces))


def read_value(reader: Reader, sink: Sink) -> Reading[str]:
    """Reads one value, and passes it to `sink` as JSON, except its closing bracket, which it returns.

    The caller must check that the whole is valid.
    """
    depth, held, previous = 0, "", ""
    while True:
        held += yield from reader.spaces()
        mark = reader.text[:1]
        if not mark or (not depth and mark in ",:]}"):
            raise ValueError("not JSON")
        if mark == "," and previous not in ",[{":
            held, previous = held + reader.take(1), mark
            continue
        sink(held.replace(",", "") if mark in "]}" else held)
        held, previous = "", mark
        depth += (mark in "[{") - (mark in "]}")
        if mark in "]}" and not depth:
            return reader.take(1)
        if mark in "[]{}:":
            sink(reader.take(1))
        elif mark in "\"'":
            yield from _read_string(reader, sink)
        else:
            sink((yield from read_word(reader)))
        if not depth:
            return ""


def read_word(reader: Reader) -> Reading[str]:
    """Reads a number or a constant, and returns it. Python's constants are returned as JSON's."""
    if not (word := (yield from reader.before(_AFTER_WORD))):
        raise ValueError("not JSON")
    return _PYTHON.get(word, word)


def _read_string(reader: Reader, sink: Sink) -> Reading[None]:
    quote = reader.take(1)
    sink('"')
    while True:
        match = _IN_STRING.search(reader.text)
        sink(reader.take(match.start() if match else len(reader.text)))
        if not match or reader.text == "\\":
            if reader.end:
                raise ValueError("cut off")
            yield
        elif reader.take(1) == quote:
            sink('"')
            return
        elif match[0] != "\\":
            sink(json.dumps(match[0])[1:-1])
        elif reader.text[0] in '"\\/bfnrtu':
            sink("\\" + reader.take(1))
        elif quote == "'" and reader.text[0] in "xU":  # Python's escapes; only \x has a direct form in JSON
            sink(r"\u00" if reader.take(1) == "x" else r"\U")
        else:
            sink(reader.take(1) if reader.text[0] == "'" else "\\\\")
