"""Turns a schema's pattern into a terminal for the strings in which it occurs, look-aheads included.

A pattern is read from its end. Each part is written with all that follows it, so a look-ahead becomes an
intersection with that rest of the string.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from disagg.text.lark.rules import Rules
from disagg.text.schema import patterns

_EMPTY = '""'
_AHEAD, _NOT_AHEAD = "(?=", "(?!"
_MAX_DEPTH = 32  # the max depth of nested groups

# Returns the terminal for one character, given its regex token and `surely`.
Atom = Callable[[str, bool], str | None]


class _UnusualError(Exception):
    """The pattern has syntax that is not translated here."""


class _Part(NamedTuple):
    token: str  # a regex token; for a group, its opening bracket
    branches: list[list["_Part"]]  # empty unless the part is a group
    asserts: bool  # the part is or holds an anchor or a look-ahead
    repeat: str = ""


def containing(rules: Rules, atom: Atom, anything: str, pattern: str, surely: bool) -> str | None:
    """Returns a terminal for the strings in which `pattern` occurs, or None for unusual syntax.

    `anything` matches any characters. `Strings.containing` explains `surely`.
    """
    try:
        branches = _parse(iter(patterns.tokens(pattern)), 0)
        writer = _Writer(rules, atom, anything)
        return rules.terminal(" | ".join(writer.anywhere(branch, surely) for branch in branches))
    except _UnusualError:
        return None


def _parse(tokens: Iterator[str], depth: int) -> list[list[_Part]]:
    """Reads the branches of a group, up to its closing bracket."""
    branches: list[list[_Part]] = [[]]
    for token in tokens:
        parts = branches[-1]
        if token == ")" and depth:
            return branches
        if token == "|":
            branches.append([])
        elif patterns.REPEAT.fullmatch(token):
            never = re.fullmatch(r"\{(0+,)?0+\}\??", token)  # which Lark cannot say
            if never or not parts or parts[-1].repeat:
                raise _UnusualError
            parts[-1] = parts[-1]._replace(repeat=token[0] + token[1:].rstrip("?"))
        elif token == ")" or (patterns.looks_around(token) and token not in (_AHEAD, _NOT_AHEAD)):
            raise _UnusualError
        elif token[0] == "(":
            if depth == _MAX_DEPTH:
                raise _UnusualError
            inner = _parse(tokens, depth + 1)
            asserts = token in (_AHEAD, _NOT_AHEAD) or any(part.asserts for each in inner for part in each)
            parts.append(_Part(token, inner, asserts))
        else:
            parts.append(_Part(token, [], token in ("^", "$")))
    if depth:
        raise _UnusualError
    return branches


def _is_anchored(parts: list[_Part]) -> bool:
    """Returns whether every match of the parts begins with `^`."""
    if not parts or parts[0].repeat or parts[0].token == _NOT_AHEAD:
        return False
    first = parts[0]
    return all(map(_is_anchored, first.branches)) if first.branches else first.token == "^"


class _Writer:
    def __init__(self, rules: Rules, atom: Atom, anything: str) -> None:
        self._rules, self._atom, self._anything = rules, atom, anything

    def anywhere(self, parts: list[_Part], surely: bool) -> str:
        anchored = _is_anchored(parts)
        found = self._sequence(parts, self._anything, anchored, surely)
        return found if anchored else f"{self._anything} {found}"

    def _sequence(self, parts: list[_Part], rest: str, at_start: bool, surely: bool) -> str:
        """Returns what matches the parts and then `rest`. With `at_start`, the parts begin the string."""
        wide = (at for at, part in enumerate(parts) if part.token not in ("^", _AHEAD, _NOT_AHEAD))
        first_wide, pieces = next(wide, len(parts)), [rest]  # the last piece first
        for at, part in reversed(list(enumerate(parts))):
            if part.asserts:
                rest = " ".join(reversed(pieces))
                pieces = [self._assertion(part, rest, at_start and at <= first_wide, surely)]
            else:
                pieces.append(self._plain(part, surely))
        return " ".join(reversed(pieces))

    def _plain(self, part: _Part, surely: bool) -> str:
        if part.branches:
            ways = (" ".join(self._plain(each, surely) for each in parts) for parts in part.branches)
            return f"({' | '.join(way or _EMPTY for way in ways)}){part.repeat}"
        if (atom := self._atom(part.token, surely)) is None:
            raise _UnusualError
        return atom + part.repeat

    def _assertion(self, part: _Part, rest: str, at_start: bool, surely: bool) -> str:
        terminal = self._rules.terminal
        if part.repeat not in ("", "?") or (part.token == "^" and not at_start):
            raise _UnusualError
        if part.token == "^":
            body = rest
        elif part.token == "$":
            body = _EMPTY if rest in (self._anything, _EMPTY) else terminal(f"{_EMPTY} & ({rest})")
        elif part.token in (_AHEAD, _NOT_AHEAD):
            negated = part.token == _NOT_AHEAD
            ahead = self._either(part.branches, self._anything, at_start, surely != negated)
            body = terminal(f"({rest}) & {'~' * negated}{ahead}")
        else:
            rest = rest if rest in (self._anything, _EMPTY) else terminal(rest)  # each branch repeats it
            body = self._either(part.branches, rest, at_start, surely)
        return terminal(f"{body} | {rest}") if part.repeat else body

    def _either(self, branches: list[list[_Part]], rest: str, at_start: bool, surely: bool) -> str:
        return self._rules.terminal(
            " | ".join(self._sequence(each, rest, at_start, surely) for each in branches)
        )
