"""Terminals for JSON strings, in which a character may be written as itself or by any of its escapes."""

import functools
import json
import re
import warnings
from collections.abc import Callable

from disagg.text.lark import searches
from disagg.text.lark.rules import Rules, quoted
from disagg.text.schema import patterns
from disagg.text.schema.document import Document, Schema
from disagg.text.schema.formats import FORMATS

Ranges = list[tuple[int, int]]  # inclusive ranges of code points
Spelling = Callable[[Ranges], str]  # gives a terminal's body for one character

QUOTE = quoted('"')

_PAIR = r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_SHORT = {'"': '"', "\\": r"\\", "/": r"\/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_UNESCAPED = [(0x20, 0x21), (0x23, 0x5B), (0x5D, 0xD7FF), (0xE000, 0x10FFFF)]
_BASIC = [(0, 0xD7FF), (0xE000, 0xFFFF)]
_ALL = [(0, 0x10FFFF)]
# In a key, only "/" and what is not ASCII have several spellings. So a declared key cannot be disguised.
_ESCAPED_IN_KEYS = [(0, 7), (0xB, 0xB), (0xE, 0x1F), (0x7F, 0xFFFF)]
_STEPS_FOR_A_CLASS = 5_000
_LONGER_THAN_ANSWERS = 1 << 30
_PROPERTY = re.compile(r"\\[pP]\{")
_IN_LARK = {"/": r"\/", "\n": r"\n"}


class Strings:
    """Writes the terminals for a schema's strings and keys."""

    def __init__(self, rules: Rules, document: Document) -> None:
        self._rules, self._document = rules, document
        self._atoms: dict[tuple[str, bool], str | None] = {}

    @functools.cached_property
    def _any(self) -> str:
        return self._rules.terminal(json_character(_ALL, _ALL))

    def string(self, nodes: tuple[Schema, ...]) -> str | None:
        """Returns a grammar symbol for the strings that all the nodes allow, or None if there are none."""
        min_len, max_len = lengths(nodes)
        if max_len is not None and min_len > max_len:
            return None
        if (inside := self.inside(nodes)) is None:
            return self._by_llguidance(nodes)
        return self._rules.terminal(f"{QUOTE} ({inside}) {QUOTE}")

    def inside(self, nodes: tuple[Schema, ...]) -> str | None:
        """Returns a terminal's body for the text between the quotes of the strings that the nodes allow.

        Returns None if a pattern has unusual syntax, or if no length is allowed.
        """
        bodies = [self._for_pattern(node["pattern"]) for node in nodes if "pattern" in node]
        bodies += [self._rules.terminal(f"/{FORMATS[node['format']]}/") for node in nodes if "format" in node]
        min_len, max_len = lengths(nodes)
        if None in bodies or (max_len is not None and min_len > max_len):
            return None
        if min_len or max_len is not None or not bodies:
            bodies.append(
                f"{self._any}{{{min_len},{'' if max_len is None else max_len}}}" if max_len != 0 else '""'
            )
        return " & ".join(map(str, bodies))

    def _for_pattern(self, pattern: str) -> str | None:
        """Returns `containing(pattern)`, without any look-around that no grammar can express.

        The check of the finished answer enforces such a look-around.
        """
        if (exact := self.containing(pattern)) or not patterns.looks_around(pattern):
            return exact
        if self._document.strict and not patterns.backtracking(pattern):
            self._document.cannot_enforce("a look-around or a back-reference in a pattern of unusual syntax")
        return self.containing(patterns.loosened(pattern))

    def _by_llguidance(self, nodes: tuple[Schema, ...]) -> str:
        """Leaves these strings to llguidance, which knows more pattern syntax but allows no \\u escape."""
        keywords = ("minLength", "maxLength", "pattern", "format")
        parts = [{keyword: node[keyword] for keyword in keywords if keyword in node} for node in nodes]
        for part in parts:
            if "pattern" in part:
                part["pattern"] = patterns.loosened(part["pattern"])
        options = {
            "whitespace_flexible": False,
            "lenient": not self._document.strict,
            "json_allowed_escapes": 'nrbtf"\\',
        }
        return self._rules.other(json_schema={"type": "string", "allOf": parts, "x-guidance": options})

    def one_of(self, texts: list[str]) -> str:
        spelled = spellings(texts)
        if len(texts) == 1:
            return self._rules.literal(*(f'"{each}"' for each in spelled))
        return self._rules.terminal(f"{QUOTE} {self._rules.literal(*spelled)} {QUOTE}")

    def key_except(self, keys: list[str]) -> str:
        """Returns a terminal's body for the text between the quotes of any key that is not in `keys`."""
        body = f"{self._rules.terminal(json_character(_ALL, _ESCAPED_IN_KEYS))}*"
        return f"{body} & ~({' | '.join(map(self._key, keys))})" if keys else body

    def _key(self, key: str) -> str:
        pieces = re.findall(r"[ -.0-~]+|.", key, re.DOTALL)
        return (
            " ".join(
                quoted(json.dumps(piece)[1:-1])
                if " " <= piece[0] <= "~" and piece != "/"
                else self._rules.terminal(json_character([(ord(piece), ord(piece))], _ALL))
                for piece in pieces
            )
            or '""'
        )

    def containing(self, pattern: str, surely: bool = True) -> str | None:
        """Returns a terminal for the unquoted strings in which the pattern occurs; None for unusual syntax.

        Validators differ on classes such as \\w. With `surely`, the pattern must occur for every validator,
        and otherwise for at least one.
        """
        self._document.spend(len(pattern))
        return searches.containing(self._rules, self._atom, f"{self._any}*", pattern, surely)

    def _atom(self, token: str, surely: bool) -> str | None:
        if (token, surely) not in self._atoms:
            body = (
                self._by_properties(token, surely)
                if _PROPERTY.search(token)
                else self._by_ranges(token, surely)
            )
            self._atoms[token, surely] = body and self._rules.terminal(body)
        return self._atoms[token, surely]

    def _by_ranges(self, token: str, surely: bool) -> str | None:
        if token != "." and (len(token) == 1 or (token[0] == "\\" and not token[1].isalnum())):
            ranges = [(ord(token[-1]), ord(token[-1]))]
        else:
            self._document.spend(_STEPS_FOR_A_CLASS)
            ranges = _code_points(token, surely)
        # Printable ASCII needs no \u escape. But a character that is to be excluded must match in every
        # spelling.
        plain = surely and all(low >= 0x20 and high < 0x7F for low, high in ranges)
        return json_character(ranges, [] if plain else _ALL) if ranges else None

    def _by_properties(self, token: str, surely: bool) -> str | None:
        """Returns a terminal's body for a class with \\p, which Rust's engine knows and Python's does not.

        The body matches no \\u escape, so it cannot serve to exclude characters: without `surely` it is None.
        """
        self._document.spend(_STEPS_FOR_A_CLASS)
        if not surely or patterns.search(token, "") is None:
            return None
        spelled = re.sub(
            r"\\.|[/\n]", lambda found: _IN_LARK.get(found[0], found[0]), patterns.in_rust(token)
        )
        short = [quoted(json.dumps(each)[1:-1]) for each in _SHORT if patterns.search(token, each)]
        return " | ".join([rf'(/{spelled}/ & /[^"\\\x00-\x1f]/)', *short])


def spellings(texts: list[str]) -> list[str]:
    """Returns each text as it is written between JSON's quotes, with and without \\u escapes."""
    return [json.dumps(text, ensure_ascii=escaped)[1:-1] for text in texts for escaped in (False, True)]


def lengths(nodes: tuple[Schema, ...]) -> tuple[int, int | None]:
    min_len = max((node.get("minLength", 0) for node in nodes), default=0)
    max_len = min(
        (node.get("maxLength", _LONGER_THAN_ANSWERS) for node in nodes), default=_LONGER_THAN_ANSWERS
    )
    return min_len, None if max_len >= _LONGER_THAN_ANSWERS else max_len


@functools.cache
def _first_planes() -> str:
    return "".join(map(chr, range(0x20000)))


@functools.lru_cache(256)
def _code_points(token: str, surely: bool) -> Ranges:
    """Returns the code points that a class matches, or [] if Python would misread the class.

    Planes 2 to 16 are judged as a whole, by their first and last code points.
    """
    if token == ".":
        token = r"[^\n\r\u2028\u2029]" if surely else r"[^\n]"
    if re.search(r"^\[\^?\]$|\[:|&&|\\[AZzU]|[^\x00-\U0001ffff]", token):
        return []
    both = f"(?={token})(?a:{token})" if surely else f"{token}|(?a:{token})"
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of syntax whose meaning may change
            runs = re.compile(f"(?:{both})+")
    except re.error:
        return []
    ranges = [(run.start(), run.end() - 1) for run in runs.finditer(_first_planes())]
    beyond = [runs.match("\U00020000"), runs.match("\U0010ffff")]
    return ranges + [(0x20000, 0x10FFFF)] * (all(beyond) if surely else any(beyond))


def _within(ranges: Ranges, limits: Ranges) -> Ranges:
    cut = [(max(low, first), min(high, last)) for low, high in ranges for first, last in limits]
    return [(low, high) for low, high in cut if low <= high]


def as_itself(ranges: Ranges) -> str:
    """Returns a terminal's body for one character of `ranges`, written with no escape."""
    return "/[" + "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in ranges) + "]/"


def in_json_string(ranges: Ranges) -> str:
    """Returns a terminal's body for one character of `ranges`, as written inside a JSON string."""
    plain = all(low >= 0x20 and high < 0x7F for low, high in ranges)  # printable ASCII needs no \u
    return json_character(ranges, [] if plain else ranges)


def json_character(ranges: Ranges, escaped: Ranges) -> str:
    """Returns a regex for one character of `ranges` in a JSON string. Those in `escaped` may use \\u."""
    ways = []
    if unescaped := _within(ranges, _UNESCAPED):
        ways.append("[" + "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in unescaped) + "]")
    if short := [letter for each, letter in _SHORT.items() if _within(ranges, [(ord(each), ord(each))])]:
        ways.append(rf"\\[{''.join(short)}]")
    if basic := _within(_within(ranges, escaped), _BASIC):
        ways.append(rf"\\u(?i:{'|'.join(_hexadecimal(low, high, 4) for low, high in basic)})")
    astral = _within(ranges, [(0x10000, 0x10FFFF)])
    if sum(high - low + 1 for low, high in astral) == 0x100000:
        ways.append(_PAIR)
    elif len(astral) == 1 and astral[0][0] == astral[0][1]:
        ways.append(r"\\u(?i:{})\\u(?i:{})".format(*json.dumps(chr(astral[0][0]))[3:-1].split(r"\u")))
    return f"/{'|'.join(ways)}/"


def _hexadecimal(low: int, high: int, width: int) -> str:
    """Returns a regex for the numbers from `low` to `high`, written with `width` hexadecimal digits."""
    if low == high:
        return f"{low:0{width}x}"
    unit = 16 ** (width - 1)
    whole, ways = "", []
    for digit in range(low // unit, high // unit + 1):
        first, last = max(low - digit * unit, 0), min(high - digit * unit, unit - 1)
        if last - first == unit - 1:
            whole += f"{digit:x}"
        else:
            ways.append(f"{digit:x}({_hexadecimal(first, last, width - 1)})")
    return "|".join(ways + [f"[{whole}][0-9a-f]{{{width - 1}}}"] * bool(whole))
