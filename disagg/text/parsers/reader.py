"""A text buffer for parsers that are generators: they read from it, and yield to wait for more text."""

import contextlib
import functools
import re
from collections.abc import Callable, Generator, Iterator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

SPACES = " \t\r\n"


class Reader:
    """The text that a parser has yet to read. A method that returns a `Reading` may wait for more."""

    def __init__(self) -> None:
        self.text = ""  # the text that has arrived and is not yet taken
        self.end: str | None = None  # the finish reason, once no more text will arrive
        self._fed = 0
        self._recordings: list[list[str]] = []

    @property
    def position(self) -> int:
        """How many characters have been taken."""
        return self._fed - len(self.text)

    @contextlib.contextmanager
    def recording(self) -> Iterator[Callable[[int], str]]:
        """Records the text, and gives a function that returns what has been taken since a position.

        That position must not lie before the start of the recording.
        """
        start, pieces = self.position, [self.text]
        self._recordings.append(pieces)
        try:
            yield lambda position: "".join(pieces)[position - start : self.position - start]
        finally:
            self._recordings.pop()

    def feed(self, text: str, end: str | None) -> None:
        self.text, self.end = self.text + text, end
        self._fed += len(text)
        for pieces in self._recordings:
            pieces.append(text)

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def unread(self, text: str) -> None:
        self.text = text + self.text

    def peek(self, *choices: str) -> Reading[str | None]:
        """Returns the first of the choices that comes next in the text, or None. It takes nothing."""
        for choice in choices:
            while not self.end and len(self.text) < len(choice) and choice.startswith(self.text):
                yield
            if self.text.startswith(choice):
                return choice
        return None

    def skip(self, *choices: str) -> Reading[str]:
        """Takes and returns the first of the choices that comes next in the text, or "" if none does."""
        return self.take(len((yield from self.peek(*choices)) or ""))

    def spaces(self) -> Reading[str]:
        """Takes and returns whitespace. If `text` is empty afterwards, the answer has ended."""
        taken = ""
        while True:
            taken += self.take(len(self.text) - len(self.text.lstrip(SPACES)))
            if self.text or self.end:
                return taken
            yield

    def before(self, character: re.Pattern[str]) -> Reading[str]:
        """Takes and returns the text up to the first character that matches, or to the end of the answer."""
        pieces = []
        while not (found := character.search(self.text)) and not self.end:
            pieces.append(self.take(len(self.text)))
            yield
        return "".join(pieces) + self.take(found.start() if found else len(self.text))

    def until(self, sink: Sink, *markers: str) -> Reading[str | None]:
        """Passes text to `sink` up to the first marker, and returns that marker untaken; None at the end."""
        search = _possible_marker(markers).search
        while True:
            found = search(self.text)
            sink(self.take(found.start() if found else len(self.text)))
            if self.text and (marker := (yield from self.peek(*markers))):
                return marker
            if self.text:
                sink(self.take(1))
            elif self.end:
                return None
            else:
                yield


@functools.cache
def _possible_marker(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Returns a regex for a marker, or for the start of one at the text's end.

    With one regex for all the markers, a search reads no text beyond the first match.
    """
    ways = (
        re.escape(marker[0]) + "".join(rf"(?:{re.escape(each)}|\Z)" for each in marker[1:])
        for marker in markers
    )
    return re.compile("|".join(ways) or "(?!)")


class Trimmed:
    """A sink that holds whitespace back until more text follows it."""

    def __init__(self, sink: Sink) -> None:
        self._sink, self.held = sink, ""

    def __call__(self, text: str) -> None:
        if kept := text.rstrip():
            self._sink(self.held + kept)
            self.held = ""
        self.held += text[len(kept) :]
