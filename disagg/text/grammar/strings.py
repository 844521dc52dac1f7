"""Terminals for JSON strings, in which a character may be written as itself or by any of its escapes."""

import functools
import json
import re
import warnings

from disagg.text.grammar import searches
from disagg.text.grammar.rules import Rules, quoted
from disagg.text.schema import patterns
from disagg.text.schema.document import Document, Schema
from disagg.text.schema.formats import FORMATS

Ranges = list[tuple[int, int]]  # of code points, with both ends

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
    def __init__(self, rules: Rules, document: Document) -> None:
        self._rules, self._document = rules, document
        self._atoms: dict[tuple[str, bool], str | None] = {}

    @functools.cached_property
    def _any(self) -> str:
        return self._rules.terminal(json_character(_ALL, _ALL))

    def string(self, nodes: tuple[Schema, ...]) -> str | None:
        """What matches the strings that all the nodes allow; None if there are none."""
        least, most = _lengths(nodes)
        if most is not None and least > most:
            return None
        if (inside := self.inside(nodes)) is None:
            return self._by_llguidance(nodes)
        return self._rules.terminal(f"{QUOTE} ({inside}) {QUOTE}")

    def inside(self, nodes: tuple[Schema, ...]) -> str | None:
        """A terminal's body for what lies between the quotes of those strings; None for unusual syntax."""
        bodies = [self._for_pattern(node["pattern"]) for node in nodes if "pattern" in node]
        bodies += [self._rules.terminal(f"/{FORMATS[node['format']]}/") for node in nodes if "format" in node]
        least, most = _lengths(nodes)
        if None in bodies or (most is not None and least > most):
            return None
        if least or most is not None or not bodies:
            bodies.append(f"{self._any}{{{least},{'' if most is None else most}}}" if most != 0 else '""')
        return " & ".join(map(str, bodies))

    def _for_pattern(self, pattern: str) -> str | None:
        """As `containing`. A look-around that no grammar can say is left to the check of the answer."""
        if (exact := self.containing(pattern)) or not patterns.looks_around(pattern):
            return exact
        if self._document.strict and not patterns.backtracking(pattern):
            self._document.cannot_enforce("a look-around or a back-reference in a pattern of unusual syntax")
        return self.containing(patterns.loosened(pattern))

    def _by_llguidance(self, nodes: tuple[Schema, ...]) -> str:
        """llguidance knows more of the syntax of patterns. It allows no \\u there."""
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
        """A terminal's body for what lies between the quotes of any other key."""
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
        """A terminal for the insides of the strings in which the pattern occurs; None for unusual syntax.

        Validators differ on classes such as \\w. The pattern occurs under all of them if `surely`, and
        otherwise under any.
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
        # Plain characters need no \u. But what is to be excluded must be so in every spelling.
        plain = surely and all(low >= 0x20 and high < 0x7F for low, high in ranges)
        return json_character(ranges, [] if plain else _ALL) if ranges else None

    def _by_properties(self, token: str, surely: bool) -> str | None:
        """Write a class with \\p, which only Rust knows. It has no \\u, so it cannot serve to exclude."""
        self._document.spend(_STEPS_FOR_A_CLASS)
        if not surely or patterns.search(token, "") is None:
            return None
        spelled = re.sub(
            r"\\.|[/\n]", lambda found: _IN_LARK.get(found[0], found[0]), patterns.in_rust(token)
        )
        short = [quoted(json.dumps(each)[1:-1]) for each in _SHORT if patterns.search(token, each)]
        return " | ".join([rf'(/{spelled}/ & /[^"\\\x00-\x1f]/)', *short])


def spellings(texts: list[str]) -> list[str]:
    """Return what lies between the quotes of each text, with and without \\u."""
    return [json.dumps(text, ensure_ascii=escaped)[1:-1] for text in texts for escaped in (False, True)]


def _lengths(nodes: tuple[Schema, ...]) -> tuple[int, int | None]:
    least = max((node.get("minLength", 0) for node in nodes), default=0)
    most = min((node.get("maxLength", _LONGER_THAN_ANSWERS) for node in nodes), default=_LONGER_THAN_ANSWERS)
    return least, None if most >= _LONGER_THAN_ANSWERS else most


@functools.cache
def _first_planes() -> str:
    return "".join(map(chr, range(0x20000)))


@functools.lru_cache(256)
def _code_points(token: str, surely: bool) -> Ranges:
    """What a class matches; nothing if Python would misread it. One code point stands for planes 2 to 16."""
    if token == ".":
        token = r"[^\n\r\u2028\u2029]" if surely else r"[^\n]"
    if re.search(r"^\[\^?\]$|\[:|&&|\\[AZzU]|[^\x00-\U0001ffff]", token):
        return []
    both = f"(?={token})(?a:{token})" if surely else f"{token}|(?a:{token})"
    try:
        with warnings.catch_warnings(action="ignore"):  # of syntax that a later Python may read otherwise
            runs = re.compile(f"(?:{both})+")
    except re.error:
        return []
    ranges = [(run.start(), run.end() - 1) for run in runs.finditer(_first_planes())]
    beyond = [runs.match("\U00020000"), runs.match("\U0010ffff")]
    return ranges + [(0x20000, 0x10FFFF)] * (all(beyond) if surely else any(beyond))


def _within(ranges: Ranges, limits: Ranges) -> Ranges:
    cut = [(max(low, least), min(high, most)) for low, high in ranges for least, most in limits]
    return [(low, high) for low, high in cut if low <= high]


def json_character(ranges: Ranges, escaped: Ranges) -> str:
    """A regex for one character of `ranges` in a JSON string. Those in `escaped` may be written with \\u."""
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
    """A regex for the numbers from `low` to `high`, written with `width` digits."""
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
