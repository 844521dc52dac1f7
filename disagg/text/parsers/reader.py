"""Lets a parser be plain code: it is a generator that reads text, and yields when it must wait for more."""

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
    def __init__(self) -> None:
        self.text = ""  # arrived, and not yet taken
        self.end: str | None = None  # the finish reason, once no more will arrive
        self._fed = 0
        self._recordings: list[list[str]] = []

    @property
    def position(self) -> int:
        """How many characters have been taken."""
        return self._fed - len(self.text)

    @contextlib.contextmanager
    def recording(self) -> Iterator[Callable[[int], str]]:
        """Gives a function that returns the text taken since a position, which must not lie before now."""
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
        """The first of these with which the text goes on."""
        for choice in choices:
            while not self.end and len(self.text) < len(choice) and choice.startswith(self.text):
                yield
            if self.text.startswith(choice):
                return choice
        return None

    def skip(self, *choices: str) -> Reading[str]:
        """As `peek`, and takes it; "" for none."""
        return self.take(len((yield from self.peek(*choices)) or ""))

    def spaces(self) -> Reading[str]:
        """Takes whitespace. After that, no text means the end."""
        taken = ""
        while True:
            taken += self.take(len(self.text) - len(self.text.lstrip(SPACES)))
            if self.text or self.end:
                return taken
            yield

    def until(self, sink: Sink, *markers: str) -> Reading[str | None]:
        """Passes text on up to the first marker, which it leaves and returns; None at the end."""
        while True:
            found = _possible_marker(markers).search(self.text)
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
    """Matches a marker, or the start of one at the text's end. One search reads no text beyond the first."""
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
