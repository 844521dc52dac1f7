"""Reads a regular expression in Rust's syntax. Raises ValueError for what it cannot read."""

import array
import functools
import re
import sys

from pydantic_core import SchemaError, SchemaValidator, core_schema

from disagg.text.grammar.inputs.expressions import Character, Expression, either, repeat, series

REPEAT = r"[*+?]|\{ *(?:\d{1,9} *(?:, *\d{0,9})?|, *\d{1,9}) *\}"
_IN_CLASS = r"\\.|[^\[\]\\]"
_TOKEN = re.compile(
    rf"(?P<repeat>{REPEAT})\??"
    r"|\(\?(?P<flags>[a-zA-Z-]*)[:)]"
    r"|(?P<looks>\(\?<?[=!]|\\[bBk1-9])"
    r"|\((?:\?P?<\w+>)?"
    rf"|\[\^?\]?(?:{_IN_CLASS}|\[(?:{_IN_CLASS})*\])*\]"
    r"|\\(?:[pPuUx]\{[^}]*\}|[pP]\w|x\w{2}|u\w{4}|U\w{8}|.)"
    r"|.",
    re.DOTALL,
)
_STARTS, _ENDS = ("^", r"\A"), ("$", r"\z", r"\Z")
_SCALARS = [(0, 0xD7FF), (0xE000, 0x10FFFF)]
# \d is made ASCII, since a tool that asks for digits does not expect those of other scripts. \< and \> are
# made literal, since Rust reads them as word boundaries.
_RESPELLED = {r"\d": "[0-9]", r"\D": "[^0-9]", r"\<": "<", r"\>": ">"}


def read_regex(pattern: str, flags: str = "") -> Expression:
    """Returns the expression for a regex. It must match a whole text, so anchors at its ends are ignored."""
    tokens = list(_TOKEN.finditer(pattern))[::-1]
    whole = _alternatives(tokens, _changed("", flags), at_start=True)
    if tokens:
        raise ValueError("a regular expression closes a bracket that is not open")
    return whole


def read_literal(text: str, flags: str = "") -> Expression:
    if "i" in flags:
        return series(*(_character(rf"\x{{{ord(each):x}}}", "i") for each in text))
    return series(*(Character(((ord(each), ord(each)),)) for each in text))


def _changed(flags: str, change: str) -> str:
    """Returns the flags `i` and `s` that are on after a change such as "i-s"."""
    on, _, off = change.partition("-")
    if unknown := set(on) - set("ismuU"):
        raise ValueError(f"a regular expression has the flag {min(unknown)}")
    return "".join(flag for flag in "is" if flag in flags + on and flag not in off)


def _alternatives(tokens: list[re.Match[str]], flags: str, *, at_start: bool) -> Expression:
    """Reads alternatives up to a closing bracket. `tokens` is reversed, and is consumed from its end."""
    branches: list[list[Expression]] = [[]]
    while tokens and tokens[-1][0] != ")":
        token, parts = tokens.pop(), branches[-1]
        text = token[0]
        if token["looks"]:
            raise ValueError(f"a regular expression looks ahead or back, with {text}")
        if text == "|":
            branches.append([])
        elif token["repeat"] and parts:
            parts[-1] = repeat(parts[-1], token["repeat"])
        elif token["flags"] is not None and text.endswith(")"):
            flags = _changed(flags, token["flags"])
        elif text[0] == "(":
            inner = _changed(flags, token["flags"] or "")
            parts.append(_alternatives(tokens, inner, at_start=at_start and not parts))
            if not tokens:
                raise ValueError("a regular expression leaves a bracket open")
            tokens.pop()
        elif text in _STARTS + _ENDS:
            if not ((at_start and not parts) if text in _STARTS else _at_end(tokens)):
                raise ValueError(f"a regular expression has {text} in its middle")
        elif len(text) == 1 and text not in ".[\\*+?":
            parts.append(read_literal(text, flags))
        else:
            parts.append(_character(text, flags))
    return either(*(series(*parts) for parts in branches))


def _at_end(tokens: list[re.Match[str]]) -> bool:
    """Returns whether nothing can follow an anchor: only closing brackets and other branches are left."""
    depth, skipping = 0, False
    for token in reversed(tokens):
        text = token[0]
        if text == ")":
            depth, skipping = max(depth - 1, 0), depth > 0
        elif skipping or text == "|":
            depth, skipping = depth + (text[0] == "(" and text[-1] != ")"), True
        else:
            return False
    return True


@functools.lru_cache(1024)
def _character(atom: str, flags: str) -> Character:
    """Returns the characters that a class or an escape matches, as Rust's engine says."""
    if atom == ".":
        return Character(tuple(_SCALARS) if "s" in flags else ((0, 9), (11, 0xD7FF), _SCALARS[1]))
    pattern = re.sub(r"\\.", lambda escape: _RESPELLED.get(escape[0], escape[0]), atom)
    pattern = f"(?{flags}:{pattern})"
    try:
        some, every = (
            SchemaValidator(core_schema.str_schema(pattern=each, regex_engine="rust-regex"))
            for each in (pattern, rf"\A{pattern}*\z")
        )
    except (SchemaError, UnicodeError):
        raise ValueError(f"a regular expression has {atom[:80]}, which is not valid") from None
    ranges: list[tuple[int, int]] = []
    undecided = _SCALARS[::-1]
    while undecided:
        low, high = undecided.pop()
        text = _code_points()[low : high + 1]
        if every.isinstance_python(text):
            ranges.append((ranges.pop()[0] if ranges and ranges[-1][1] == low - 1 else low, high))
        elif some.isinstance_python(text):
            middle = (low + high) // 2
            undecided += [(middle + 1, high), (low, middle)]
    return Character(tuple(ranges))


@functools.cache
def _code_points() -> str:
    encoded = array.array("I", range(0x110000)).tobytes()
    return encoded.decode(f"utf-32-{sys.byteorder[0]}e", "surrogatepass")
