"""Reads the part of Lark that OpenAI's custom tools take. Raises ValueError for anything else."""

import ast
import re
import warnings

from disagg.text.grammar.inputs.expressions import (
    Character,
    Expression,
    Name,
    Repeat,
    either,
    repeat,
    series,
)
from disagg.text.grammar.inputs.regexes import REPEAT, read_literal, read_regex

_STRING, _NAME = r'"(?:\\.|[^"\\\n])*"', r"[A-Za-z_][\w-]*(?<!-)"
_SPACE = re.compile(r"(?:\s|//[^\n]*|\#[^\n]*)*")
_HEAD = re.compile(rf"[?!]{{0,2}}({_NAME})(?:\.-?\d+)?[ \t]*:")
_IMPORT = re.compile(rf"%import\s+common(?:\.(\w+)(?:\s*->\s*({_NAME}))?|\s*\(([\w\s,]+)\))")
_IGNORE, _ALIAS = re.compile(r"%ignore\b"), re.compile(rf"->\s*{_NAME}")
_RANGE = re.compile(rf"({_STRING})\s*\.\.\s*({_STRING})")
_LITERAL, _REGEX = re.compile(rf"({_STRING})(i?)"), re.compile(r"/((?:\\.|[^/\\])+)/([imslux]*)")
_REFERENCE = re.compile(_NAME)
_OPERATOR = re.compile(rf"{REPEAT}|~\s*(\d{{1,9}})(?:\s*\.\.\s*(\d{{1,9}}))?")
_BAR, _OPENING, _CLOSING = re.compile(r"\|"), re.compile(r"[(\[]"), re.compile(r"[)\]]")

_DECIMAL = r"(\d+\.\d*|\.\d+)"
_FLOAT = rf"(\d+[eE][+-]?\d+|{_DECIMAL}([eE][+-]?\d+)?)"
# The terminals that `%import common.NAME` gives.
_COMMON = {
    "DIGIT": r"\d",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": r"\d+",
    "SIGNED_INT": r"[+-]?\d+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": rf"{_FLOAT}|\d+",
    "SIGNED_NUMBER": rf"[+-]?({_FLOAT}|\d+)",
    "ESCAPED_STRING": r'"([^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z_0-9]*",
    "WS_INLINE": "[ \t]+",
    "WS": "[ \t\f\r\n]+",
    "CR": "\r",
    "LF": "\n",
    "NEWLINE": "(\r?\n)+",
    "SH_COMMENT": "#.*",
    "CPP_COMMENT": "//.*",
    "SQL_COMMENT": "--.*",
    "C_COMMENT": r"/\*([^*]|\*+[^*/])*\*+/",
}
_WHOLE, _IGNORED = "%whole", "%ignored"  # no client's grammar can have these names


def read_lark(text: str) -> tuple[str, dict[str, Expression]]:
    """Returns the name of the rule for a whole text, and the rules and terminals by name."""
    return _WHOLE, _Lark(text).read()


def _is_terminal(name: str) -> bool:
    return name.lstrip("_")[:1].isupper()


def _unquoted(literal: str) -> str:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of a backslash that begins no escape
            return str(ast.literal_eval(literal))
    except SyntaxError:
        raise ValueError(f"{literal[:80]} has a bad escape") from None


class _Lark:
    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0
        self._definitions: dict[str, Expression] = {}
        self._used = {"start"}

    def read(self) -> dict[str, Expression]:
        ignored = []
        while self._skip_spaces() < len(self._text):
            if imported := self._take(_IMPORT):
                for name in [imported[1]] if imported[1] else re.findall(r"\w+", imported[3]):
                    if name not in _COMMON:
                        raise ValueError(f"common has no {name[:80]}")
                    self._definitions[imported[2] or name] = read_regex(_COMMON[name])
            elif self._take(_IGNORE):
                ignored.append(self._alternatives(in_rule=False))
            elif (head := self._take(_HEAD)) and head[1] not in self._definitions:
                self._definitions[head[1]] = self._alternatives(in_rule=not _is_terminal(head[1]))
            else:
                raise ValueError(f"it defines {head[1][:80]} twice") if head else self._error()
        if missing := self._used - self._definitions.keys():
            raise ValueError(f"it does not define {min(missing)[:80]}")
        whole = series(Name("start"), Name(_IGNORED))
        return self._definitions | {_WHOLE: whole, _IGNORED: Repeat(either(*ignored))}

    def _error(self) -> ValueError:
        line, found = self._text.count("\n", 0, self._at) + 1, self._text[self._at : self._at + 40]
        return ValueError(f"line {line} cannot be read, at {found!r}")

    def _skip_spaces(self) -> int:
        spaces = _SPACE.match(self._text, self._at)
        assert spaces
        self._at = spaces.end()
        return self._at

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._text, self._skip_spaces()):
            self._at = match.end()
        return match

    def _at_definition(self) -> bool:
        return bool(_HEAD.match(self._text, self._skip_spaces()))

    def _alternatives(self, *, in_rule: bool) -> Expression:
        branches = [self._series(in_rule=in_rule)]
        while self._take(_BAR):
            branches.append(self._series(in_rule=in_rule))
        return either(*branches)

    def _series(self, *, in_rule: bool) -> Expression:
        parts = []
        while not self._at_definition() and (part := self._atom(in_rule=in_rule)):
            if not self._at_definition() and (operator := self._take(_OPERATOR)):
                counts = operator[1] and f"{{{operator[1]},{operator[2] or operator[1]}}}"
                part = repeat(part, counts or operator[0])
            parts.append(part)
        self._take(_ALIAS)
        return series(*parts)

    def _atom(self, *, in_rule: bool) -> Expression | None:
        """Reads a group, a literal, a regex or a name, or returns None if none comes next.

        In a rule, text that `%ignore` matches may come before each terminal.
        """
        atom: Expression
        if opening := self._take(_OPENING):
            atom = self._alternatives(in_rule=in_rule)
            if not self._take(_CLOSING):
                raise self._error()
            return Repeat(atom, 0, 1) if opening[0] == "[" else atom
        if match := self._take(_RANGE):
            low, high = _unquoted(match[1]), _unquoted(match[2])
            if len(low) != 1 or len(high) != 1 or low > high:
                raise ValueError(f"{match[0][:80]} is no range of characters")
            atom = Character(((ord(low), ord(high)),))
        elif match := self._take(_LITERAL):
            atom = read_literal(_unquoted(match[1]), match[2])
        elif match := self._take(_REGEX):
            atom = read_regex(match[1], match[2])
        elif match := self._take(_REFERENCE):
            self._used.add(match[0])
            atom, in_rule = Name(match[0]), in_rule and _is_terminal(match[0])
        else:
            return None
        return series(Name(_IGNORED), atom) if in_rule else atom
