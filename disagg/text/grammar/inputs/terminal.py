"""Writes one terminal for all the inputs that a custom tool's grammar allows."""

import functools

from disagg.errors import InvalidRequestError
from disagg.text.answer import InputGrammar
from disagg.text.grammar.inputs.expressions import (
    Character,
    Either,
    Expression,
    Name,
    Repeat,
    Series,
    without_end_recursion,
)
from disagg.text.grammar.inputs.lark import read_lark
from disagg.text.grammar.inputs.regexes import read_regex
from disagg.text.lark.rules import Rules
from disagg.text.lark.strings import Spelling

# A terminal cannot refer to itself, so a rule that does is written out to this depth.
MAX_NESTING = 16

_EMPTY = '""'


def input_terminal(rules: Rules, tool: str, grammar: InputGrammar, spelling: Spelling) -> str:
    """Returns the name of a terminal for a tool's input. Raises if the grammar cannot be enforced."""
    try:
        if grammar.syntax == "lark":
            start, definitions = read_lark(grammar.definition)
        else:
            start, definitions = "start", {"start": read_regex(grammar.definition)}
        terminal = _Terminals(rules, definitions, spelling).whole(start)
        cause = "no text matches it"
    except ValueError as error:
        terminal, cause = None, str(error)
    except RecursionError:
        terminal, cause = None, "its rules nest too deeply"
    if terminal is None:
        raise InvalidRequestError(f"{tool}: the grammar cannot be enforced: {cause}", "tools")
    return terminal


class _Terminals:
    """Writes a grammar's expressions as terminals. Methods return None for one that matches no text."""

    def __init__(self, rules: Rules, definitions: dict[str, Expression], spelling: Spelling) -> None:
        self._rules = rules
        self._spelling = functools.cache(lambda ranges: spelling(list(ranges)))  # slow for a class like \w
        self._definitions = {name: without_end_recursion(name, body) for name, body in definitions.items()}
        self._written: dict[tuple[str, int], str | None] = {}
        self._open: list[tuple[str, int]] = []  # the stack of rules that are being written, with their depths
        self._recursive = False  # a rule has been found within itself

    def whole(self, start: str) -> str | None:
        """Returns the terminal for the start rule.

        Shallow depths are written first, so that Python's stack stays low.
        """
        for depth in range(MAX_NESTING + 1):
            terminal = self._named(start, depth)
            if not self._recursive:
                break
        return terminal

    def _named(self, name: str, depth: int) -> str | None:
        """Returns the terminal for a rule, in which rules may lie within themselves `depth` more times."""
        if (name, depth) in self._open:
            depth, self._recursive = depth - 1, True
        if depth < 0:
            return None
        if (name, depth) not in self._written:
            self._open.append((name, depth))
            body = self._body(self._definitions[name], depth)
            self._open.pop()
            self._written[name, depth] = body and self._rules.terminal(body)
        return self._written[name, depth]

    def _body(self, expression: Expression, depth: int) -> str | None:
        match expression:
            case Character(ranges):
                return self._rules.terminal(self._spelling(ranges)) if ranges else None
            case Name(name):
                return self._named(name, depth)
            case Series(parts):
                bodies = [self._body(part, depth) for part in parts]
                return None if None in bodies else " ".join(map(str, bodies)) or _EMPTY
            case Either(parts):
                branches = [body for part in parts if (body := self._body(part, depth))]
                return f"({' | '.join(branches)})" if branches else None
            case Repeat(part, min_count, max_count):
                if max_count == 0 or not (body := self._body(part, depth)):
                    return None if min_count else _EMPTY
                return f"({body}){{{min_count},{max_count or ''}}}"
