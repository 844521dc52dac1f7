"""Extracts a custom tool's input from its call, which looks like a function's with one string parameter."""

import json
import re

INPUT = "input"  # the name of that one parameter

_HEAD = re.compile(rf'\s*\{{\s*"{INPUT}"\s*:\s*"')
_LONGEST_HEAD = 64
# Whole characters of a JSON string. The first half of a surrogate pair waits for the second.
_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?i:d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(?!d[89a-f])[0-9a-f]{4}))*+'
)


class CustomInput:
    """Turns the pieces of a call's JSON arguments into pieces of a custom tool's input."""

    def __init__(self) -> None:
        self._unread, self._begun = "", False

    def add(self, piece: str) -> str:
        """Takes the next piece of the arguments, and returns the newly decoded part of the input."""
        self._unread += piece
        if not self._begun:
            if not (head := _HEAD.match(self._unread, 0, _LONGEST_HEAD)):
                return ""
            self._unread, self._begun = self._unread[head.end() :], True
        whole = _CHARACTERS.match(self._unread)
        assert whole
        self._unread = self._unread[whole.end() :]
        return str(json.loads(f'"{whole[0]}"', strict=False))

    def rest(self) -> str:
        """Returns the input of a finished call whose arguments did not begin with the key "input".

        That is their only value if it is a string, and otherwise all their JSON. For any other call it is "".
        """
        if self._begun:
            return ""
        values = list(json.loads(self._unread).values())
        return values[0] if len(values) == 1 and isinstance(values[0], str) else self._unread
