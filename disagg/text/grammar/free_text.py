"""Grammar rules for text that a model writes freely, line by line. They find a call wherever `Prose` does."""

from collections.abc import Callable
from typing import NamedTuple

from disagg.text.lark.rules import Rules, quoted
from disagg.text.parsers import prose
from disagg.text.parsers.calls import CallParser

_LINE, _SPACES = r"/[^\n]*/", r"/[ \t\r]*/"


class _Place(NamedTuple):
    """The patterns for one kind of line outside code fences: the answer's first line, or a later one."""

    harmless: str  # a terminal's body for a line in which no call begins
    before_call: str  # a terminal's body for the part of a line after which a tag opens a call
    lines_before: str  # the rule for all the lines before this line


class FreeText:
    """Writes the rules for free text, up to its end, the end of the reasoning, or a tool call.

    The text must not begin with any of the `reserved` strings.
    """

    def __init__(self, rules: Rules, parser: type[CallParser], reserved: list[str]) -> None:
        self._rules, self._parser = rules, parser
        # Leading whitespace is ignored, so the first line that is not blank has a `_Place` of its own.
        blank = rules.rule(r"/[ \t\r]*\n/*")
        first = self._place(blank, r"[ \t\r]*>[ \t>]*", r"[ \t\r]*")
        if reserved:
            starts = " | ".join(map(quoted, reserved))
            first = first._replace(harmless=f"{first.harmless} & ~({_SPACES} ({starts}) {_LINE})")
        later = self._place(rules.rule(), prose.QUOTING, prose.BLANK)
        self._places, self._in_fences = (first, later), rules.rule()
        openings = " | ".join(f"/{fence.opening}/" for fence in prose.FENCES)
        for place in self._places:
            plain = f"{place.harmless} & ~({openings})" + f" & ~{_SPACES}" * (place is first)
            rules.add(later.lines_before, f"{place.lines_before} {self._whole(plain)}")
            for fence in prose.FENCES:
                opening = self._whole(f"/{fence.opening}/ & {place.harmless}")
                inside = rules.rule(
                    f"{place.lines_before} {opening} {self._whole(f'{_LINE} & ~/{fence.closing}/')}*"
                )
                rules.add(self._in_fences, inside)
                rules.add(later.lines_before, f"{inside} {self._whole(f'/{fence.closing}/')}")

    def _whole(self, line: str) -> str:
        return self._rules.terminal(rf'({line}) "\n"')

    def _place(self, lines_before: str, quoting: str, blank: str) -> _Place:
        before_call = f"(/{prose.LINE_BEFORE_CALL}/ & ~/{quoting}/)"
        grammar, openers = self._parser.grammar, " | ".join(map(quoted, self._parser.openers))
        calling = f"{before_call} {grammar.calling or f'({openers}) {_LINE}'}"
        if grammar.line_opener:
            calling += f" | (/{blank}/ & ~/{quoting}/) {quoted(grammar.line_opener)} {_LINE}"
        return _Place(f"{_LINE} & ~({calling})", before_call, lines_before)

    def _ending(self, last_line: Callable[[str], str]) -> str:
        bodies = [f"{place.lines_before} {last_line(place.harmless)}" for place in self._places]
        return self._rules.rule(*bodies, f"{self._in_fences} {last_line(_LINE)}")

    def to_the_end(self) -> str:
        """Returns the rule for text that runs to the end of the answer, with no call in it."""
        return self._ending(lambda line: self._rules.terminal(rf"{line} & /[^\n]+/") + "?")

    def through_reasoning(self, close: str) -> str:
        """Returns the rule for the text up to and including the first tag that closes the reasoning."""
        return self._ending(lambda line: self._rules.shortest(f"({_LINE} {quoted(close)}) & {line}"))

    def through(self, opening: str) -> str:
        """Returns the rule for the text up to and including the `opening` of a call."""
        name = self._rules.rule()
        for place in self._places:
            line = self._rules.shortest(f"({place.harmless} & {place.before_call}) {quoted(opening)}")
            self._rules.add(name, f"{place.lines_before} {line}")
        return name
