"""Terminals for JSON strings, in which a character may be written as itself or by any of its escapes."""

import functools
import json
import re
import warnings

from disagg.text.grammar.rules import Rules, quoted
from disagg.text.schema import patterns
from disagg.text.schema.document import Document, Schema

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


class Strings:
    def __init__(self, rules: Rules, document: Document) -> None:
        self._rules, self._document = rules, document
        self._atoms: dict[tuple[str, bool], str | None] = {}

    @functools.cached_property
    def _any(self) -> str:
        return self._rules.terminal(_character(_ALL, _ALL))

    def string(self, nodes: tuple[Schema, ...]) -> str | None:
        """What matches the strings that all the nodes allow; None if there are none."""
        least = max((node.get("minLength", 0) for node in nodes), default=0)
        most = min((node["maxLength"] for node in nodes if "maxLength" in node), default=None)
        most = None if most is not None and most >= 1 << 30 else most  # longer than any answer
        if most is not None and least > most:
            return None
        bodies = [self.containing(node["pattern"]) for node in nodes if "pattern" in node]
        if None in bodies or any("format" in node for node in nodes):
            return self._by_llguidance(nodes)
        if least or most is not None or not bodies:
            bodies.append(f"{self._any}{{{least},{'' if most is None else most}}}" if most != 0 else '""')
        return self._rules.terminal(f"{QUOTE} ({' & '.join(map(str, bodies))}) {QUOTE}")

    def _by_llguidance(self, nodes: tuple[Schema, ...]) -> str:
        """llguidance knows the formats, and more of the syntax of patterns. It allows no \\u there."""
        keywords = ("minLength", "maxLength", "pattern", "format")
        parts = [{keyword: node[keyword] for keyword in keywords if keyword in node} for node in nodes]
        options = {
            "whitespace_flexible": False,
            "lenient": not self._document.strict,
            "json_allowed_escapes": 'nrbtf"\\',
        }
        return self._rules.other(json_schema={"type": "string", "allOf": parts, "x-guidance": options})

    def one_of(self, texts: list[str]) -> str:
        spelled = [
            json.dumps(text, ensure_ascii=escaped)[1:-1] for text in texts for escaped in (False, True)
        ]
        if len(texts) == 1:
            return self._rules.literal(*(f'"{each}"' for each in spelled))
        return self._rules.terminal(f"{QUOTE} {self._rules.literal(*spelled)} {QUOTE}")

    def key_except(self, keys: list[str]) -> str:
        """A terminal's body for what lies between the quotes of any other key."""
        body = f"{self._rules.terminal(_character(_ALL, _ESCAPED_IN_KEYS))}*"
        return f"{body} & ~({' | '.join(map(self._key, keys))})" if keys else body

    def _key(self, key: str) -> str:
        pieces = re.findall(r"[ -.0-~]+|.", key, re.DOTALL)
        return (
            " ".join(
                quoted(json.dumps(piece)[1:-1])
                if " " <= piece[0] <= "~" and piece != "/"
                else self._rules.terminal(_character([(ord(piece), ord(piece))], _ALL))
                for piece in pieces
            )
            or '""'
        )

    def containing(self, pattern: str, surely: bool = True) -> str | None:
        """A terminal for the insides of the strings in which the pattern occurs; None for unusual syntax.

        Validators differ on classes such as \\w. The pattern occurs under all of them if `surely`, and
        otherwise under any.
        """
        tokens = ["|", *patterns.tokens(pattern), "|"]
        self._document.spend(len(tokens))
        rest, pieces, depth = f"{self._any}*", list[str](), 0
        for before, token, after in zip(["", *tokens[:-1]], tokens, [*tokens[1:], ""], strict=True):
            piece: str | None
            if token == "|" and not depth:
                ending, beginning = before not in ("", "$"), after not in ("", "^")
                piece = " ".join([rest] * ending + ["|"] * bool(before and after) + [rest] * beginning)
            elif token in ("^", "$"):
                piece = '""' if not depth and (before if token == "^" else after) == "|" else None
            elif token[0] in "()|":
                depth += (token[0] == "(") - (token == ")")
                empty = token in ")|" and before[0] in "(|"
                piece = '"" ' * empty + token[0] if depth >= 0 else None
            elif patterns.REPEAT.fullmatch(token):
                repeatable = before[0] not in "(|^" and not patterns.REPEAT.fullmatch(before)
                never = re.fullmatch(r"\{(0+,)?0+\}\??", token)  # which Lark cannot say
                piece = (token[0] + token[1:].rstrip("?")) if repeatable and not never else None
            else:
                piece = self._atom(token, surely)
            if piece is None:
                return None
            pieces.append(piece)
        return None if depth else self._rules.terminal(" ".join(pieces))

    def _atom(self, token: str, surely: bool) -> str | None:
        if (token, surely) not in self._atoms:
            if token != "." and (len(token) == 1 or (token[0] == "\\" and not token[1].isalnum())):
                ranges = [(ord(token[-1]), ord(token[-1]))]
            else:
                self._document.spend(_STEPS_FOR_A_CLASS)
                ranges = _code_points(token, surely)
            plain = all(low >= 0x20 and high < 0x7F for low, high in ranges)  # and so in no need of \u
            body = _character(ranges, [] if plain else _ALL) if ranges else None
            self._atoms[token, surely] = body and self._rules.terminal(body)
        return self._atoms[token, surely]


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


def _character(ranges: Ranges, escaped: Ranges) -> str:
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
