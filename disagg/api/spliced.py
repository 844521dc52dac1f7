"""A large JSON object, encoded a part at a time. Encoding it at once would hold up every other client."""

from collections.abc import Iterator
from typing import Any

from pydantic_core import to_json

_TEXTS = ("text", "content")


class Spliced:
    """A JSON object that is built by merging parts, each of which is encoded as it is added.

    A part appends to the lists and to the strings named in `_TEXTS`, merges into nested objects, and replaces
    any other value.
    """

    def __init__(self) -> None:
        # Each value is a nested `Spliced`, encoded bytes, or the encoded pieces of an unclosed list or
        # string.
        self._fields: dict[str, Any] = {}

    def add(self, part: dict[str, Any]) -> int:
        """Merges `part` into the object, and returns the bytes by which its lists and `_TEXTS` have grown."""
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
        """Yields the encoded fields without the braces, after a comma unless they come `first`."""
        for number, (name, value) in enumerate(self._fields.items()):
            yield b'%b"%b":' % (b"," * bool(number or not first), name.encode())
            if isinstance(value, Spliced):
                yield from value.pieces()
            elif isinstance(value, list):
                yield from value
                yield b"]" if value[0] == b"[" else b'"'
            else:
                yield value
