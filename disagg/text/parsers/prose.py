"""Follows an answer's Markdown, to tell a call that the model makes from one that it only shows.

The grammar of free text is built from the same regexes, so they keep to the syntax that Rust shares.
"""

import re
from typing import NamedTuple

from disagg.text.parsers.reader import SPACES, Sink


class Fence(NamedTuple):
    opening: str  # a regex for a whole line
    closing: str


def _fence(mark: str, width: int, longer: bool) -> Fence:
    before = r"[ \t\r>*+.)0-9-]*" if mark == "~" else r"([ \t\r>*+.)0-9-]*|[^`\n]*: ?)"
    after = r"([^~\n][^\n]*)?" if mark == "~" else r"[^`\n]*"
    return Fence(f"{before}{mark}{{{width}{',' * longer}}}{after}", rf"[ \t>]*{mark}{{{width},}}[ \t\r]*")


FENCES = [_fence(mark, width, width == 5) for mark in "`~" for width in (3, 4, 5)]
# Regexes for the part of a line before a tag.
LINE_BEFORE_CALL = r"[^`\n]*(`+[^`\n]+`+[^`\n]+)*"  # all its inline code is closed
QUOTING = r"(    |\t| {0,3}>)[ \t>]*"  # an indented block of code, or a quotation
BLANK = r"[ \t]*"


class Prose:
    """A sink that passes text on, and tracks whether the text so far ends in Markdown code or a quotation."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self.restart()

    def restart(self) -> None:
        """Resets the state to that of an answer's start, where leading whitespace is ignored."""
        self._begun = False
        self._fence: Fence | None = None
        self._start_line()

    def _start_line(self) -> None:
        self._line: list[str] = []
        self._runs = 0  # how many runs of backticks the line has so far
        self._has_words = False

    def __call__(self, text: str) -> None:
        self._sink(text)
        if self._has_words and "\n" not in text and "`" not in text:  # most tokens only lengthen a line
            if text:
                self._line.append(text)
            return
        text = text if self._begun else text.lstrip(SPACES)
        self._begun |= bool(text)
        for index, piece in enumerate(text.split("\n")):
            if index:
                self._end_line()
            if piece:
                continued = piece[0] == "`" and self._after_backtick
                self._runs += len(re.findall("`+", piece)) - continued
                self._has_words |= bool(piece.strip(" \t>"))
                self._line.append(piece)

    def _end_line(self) -> None:
        line = "".join(self._line)
        if self._fence:
            self._fence = None if re.fullmatch(self._fence.closing, line) else self._fence
        elif "```" in line or "~~~" in line:
            self._fence = next((fence for fence in FENCES if re.fullmatch(fence.opening, line)), None)
        self._start_line()

    @property
    def _after_backtick(self) -> bool:
        return bool(self._line) and self._line[-1].endswith("`")

    def _line_is(self, regex: str) -> bool:
        return not self._has_words and bool(re.fullmatch(regex, "".join(self._line)))

    @property
    def code_closers(self) -> tuple[str, ...]:
        """The strings that may close the fence or the inline code that is open here; empty outside code."""
        if self._fence:
            return "```", "~~~"
        return ("`",) if self._runs % 2 or self._after_backtick else ()

    @property
    def quotes(self) -> bool:
        """Whether a tag here begins a line of a quotation or of an indented block."""
        return self._line_is(QUOTING)

    @property
    def at_line_start(self) -> bool:
        return self._line_is(BLANK)
