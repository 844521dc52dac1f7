"""A large JSON object, encoded a part at a time. Encoding it at once would hold up every other client."""

from collections.abc import Iterator
from typing import Any

from pydantic_core import to_json

_TEXTS = ("text", "content")


class Spliced:
    """Each part extends the lists and the `_TEXTS` so far, and replaces the other values."""

    def __init__(self) -> None:
        self._fields: dict[str, Any] = {}  # a Spliced, an encoded value, or the pieces of an unclosed one

    def add(self, part: dict[str, Any]) -> int:
        """Returns the bytes by which the lists and the `_TEXTS` have grown."""
        grown = 0
        for name, value in part.items():
            if isinstance(value, dict):
                grown += self._fields.setdefault(name, Spliced()).add(value)
            elif isinstance(value, list):
                pieces = self._fields.setdefault(name, [b"["])
                if value:
                    pieces.append(b"," * (len(pieces) > 1) + to_json(value)[1:-1])
                    grown += len(pieces[-1])
            elif name in _TEXTS and value is not None:
                self._fields.setdefault(name, [b'"']).append(text := to_json(value)[1:-1])
                grown += len(text)
            elif not isinstance(self._fields.get(name), list):
                self._fields[name] = to_json(value)
        return grown

    def pieces(self) -> Iterator[bytes]:
        yield b"{"
        yield from self.members()
        yield b"}"

    def members(self, *, first: bool = True) -> Iterator[bytes]:
        for number, (name, value) in enumerate(self._fields.items()):
            yield b'%b"%b":' % (b"," * bool(number or not first), name.encode())
            if isinstance(value, Spliced):
                yield from value.pieces()
            elif isinstance(value, list):
                yield from value
                yield b"]" if value[0] == b"[" else b'"'
            else:
                yield value
