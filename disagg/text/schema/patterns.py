"""Splits a schema's regular expression into tokens, and searches with it."""

import functools
import re
import warnings

from pydantic_core import SchemaError, SchemaValidator, core_schema

_ESCAPE = r"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|[pPux]\{[\w=]{1,40}\}|k<\w{1,64}>|.)"
REPEAT = re.compile(r"(?:[*+?]|\{(\d{1,9})(?:,(\d{0,9}))?\})\??")
_TOKEN = re.compile(
    rf"\[\^?\]?(?:\\.|[^\]\\])*\]?|{_ESCAPE}|\((?:\?(?::|<?[=!]|P?<\w{{1,64}}>))?|{REPEAT.pattern}|.",
    re.DOTALL,
)
_LOOKS_AROUND = re.compile(r"\(\?<?[=!]|\\[bB1-9]|\\k.*")
# JSON Schema's classes are ASCII, and Rust's are not.
_ASCII = {r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9A-Za-z_]", r"\W": "[^0-9A-Za-z_]"}


def tokens(pattern: str) -> list[str]:
    """Splits a pattern into brackets, bars, anchors, repetitions, and atoms that match one character."""
    return [match[0] for match in _TOKEN.finditer(pattern)]


def looks_around(pattern: str) -> bool:
    """Returns whether the pattern has a look-around, a word boundary or a back-reference.

    These are treated as beyond a search in linear time.
    """
    return any(map(_LOOKS_AROUND.fullmatch, tokens(pattern)))


def loosened(pattern: str) -> str:
    """Returns a pattern that occurs wherever this one does, and does not look around."""
    kept, depth = [], 0  # `depth` counts the open groups of a look-around
    for token in tokens(pattern):
        if depth:
            depth += (token[0] == "(") - (token == ")")
        elif _LOOKS_AROUND.fullmatch(token):
            kept.append("()" if token[0] == "(" or token[1] in "bB" else r"([\s\S]*)")
            depth = int(token[0] == "(")
        else:
            kept.append(token)
    return "".join(kept)


@functools.lru_cache(64)
def backtracking(pattern: str) -> re.Pattern[str] | None:
    """Compiles the pattern for Python's engine, which may take any time. Returns None if it cannot."""
    spelled = (re.sub(r"^\(\?<(?=\w)", "(?P<", token) for token in tokens(pattern))
    spelled = (re.sub(r"^\\k<(\w+)>", r"(?P=\1)", token) for token in spelled)
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of syntax whose meaning may change
            return re.compile("".join(spelled), re.ASCII)
    except (re.error, OverflowError, ValueError):
        return None


def in_rust(pattern: str) -> str:
    """Returns the pattern for Rust's engine, with its classes of digits and word characters made ASCII."""
    return re.sub(r"\\.", lambda escape: _ASCII.get(escape[0], escape[0]), pattern)


def unrolled_size(pattern: str) -> int:
    """Returns how many tokens the pattern has with its counted repetitions written out.

    That bounds the cost of a search, which may try every token at each byte.
    """
    groups, last = [0], 0
    for token in tokens(pattern):
        if token[0] == "(":
            groups.append(0)
        elif repeat := REPEAT.fullmatch(token):
            groups[-1] = min(groups[-1] + last * int(repeat[2] or repeat[1] or 0), 1 << 40)
        else:
            last = groups.pop() if token == ")" and len(groups) > 1 else 20 if r"\p" in token.lower() else 1
            groups[-1] += last
    return sum(groups) + 1


@functools.lru_cache(64)
def _compiled(pattern: str) -> SchemaValidator | None:
    try:
        return SchemaValidator(core_schema.str_schema(pattern=in_rust(pattern), regex_engine="rust-regex"))
    except (SchemaError, UnicodeError):
        return None


def search(pattern: str, text: str) -> bool | None:
    """Returns whether the pattern occurs in the text; None if Rust's linear-time engine cannot read it."""
    compiled = _compiled(pattern)
    return compiled.isinstance_python(text) if compiled else None
