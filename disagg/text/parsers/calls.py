"""What the formats of tool calls have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

from disagg.text.parsers.parts import Answer, Part
from disagg.text.parsers.prose import Prose
from disagg.text.parsers.reader import Reader, Reading, Trimmed
from disagg.text.parsers.tools import ToolSchemas

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_FREE_REREADING = 1 << 16  # characters


class CallParser(ABC):
    """Splits an answer into content and calls. Whitespace around calls is not content.

    With `exact`, a grammar has kept the model to the format, so no missing tag is guessed at.
    """

    openers: ClassVar[tuple[str, ...]]
    in_reasoning: ClassVar[tuple[str, ...]]  # stricter, since a model may only be thinking about the tag

    def __init__(self, reader: Reader, tools: ToolSchemas, exact: bool, emit: Callable[[Part], None]) -> None:
        self._reader, self._tools, self._exact, self._emit = reader, tools, exact, emit
        self._content = Trimmed(lambda text: emit(Part("content", text)))
        self._prose = Prose(self._content)
        self._unused = 0  # where the text begins that is in no complete call
        self._reread = 0  # characters that `pass_shown` has read and put back

    def read_answer(self, structured: bool = False) -> Reading[None]:
        """A `structured` answer is either calls or a value, in which no tag counts."""
        reader = self._reader
        self._prose((yield from reader.spaces()))
        called = yield from self._read_start()
        if structured and not (called or (yield from reader.peek(*self.in_reasoning))):
            yield from reader.until(self._content)
        while opener := (yield from reader.until(self._prose, *self.openers)):
            if not self._may_open(opener):
                self._prose(reader.take(len(opener)))
            elif not (yield from self.pass_shown(self._prose, opener)):
                yield from self.read_calls()
        self._emit(Part("content", self._content.held))

    def pass_shown(self, prose: Prose, opener: str, *last_tags: str) -> Reading[bool]:
        """If the next opener is only shown, passes it on as text and returns True.

        Models forget to close code. So valid calls in code are made if the model then stops, or writes one
        of `last_tags` and stops.
        """
        reader, calls = self._reader, Answer()
        if not (prose.in_code or prose.quotes):
            return False
        if prose.quotes or self._reread > _FREE_REREADING + reader.position:
            prose(reader.take(len(opener)))
            return True
        trial = type(self)(reader, self._tools, True, lambda part: calls.add([part]))
        start = end = reader.position
        with reader.recording() as taken:
            while (yield from reader.peek(*self.openers)) and (yield from trial.read_calls()):
                yield from reader.spaces()
                end = reader.position
            whole = reader.position == end
            yield from reader.skip(*last_tags)
            yield from reader.spaces()
            text = taken(start)
        made = whole and not reader.text and reader.end == "stop" and all(map(self._tools.allow, calls.calls))
        reader.unread(text)
        if not made:
            prose(reader.take(end - start or len(opener)))
            self._reread += start + len(text) - reader.position
        return not made

    def _read_start(self) -> Reading[bool]:
        """Reads calls that have no opener, and returns whether there were any."""
        yield from ()
        return False

    def _may_open(self, opener: str) -> bool:
        return True

    def read_calls(self, tagged: bool = True) -> Reading[bool]:
        """Reads from an opener on, and returns whether all was calls. What is no call is content."""
        reader = self._reader
        with reader.recording() as taken:
            self._unused = reader.position
            try:
                yield from self._read_calls()
            except ValueError:
                cut_off = tagged and reader.end == "length" and not reader.text
                self._prose("" if cut_off else taken(self._unused))
                return False
        return True

    @abstractmethod
    def _read_calls(self) -> Reading[None]:
        """Takes at least the opener. Raises ValueError where the text stops being a call."""

    def _begin(self, name: str) -> None:
        self._content.held = ""
        self._emit(Part("call", name))

    def _arguments(self, text: str) -> None:
        self._emit(Part("arguments", text))

    def _end(self, rest: str = "}") -> None:
        """The closing brace comes only now, so the arguments of a call that is cut off are never valid."""
        self._arguments(rest)
        self._emit(Part("end"))
        self._unused = self._reader.position
        self._prose.restart()

    def _close_block(self) -> Reading[None]:
        """The closing tag may be missing, or cut off."""
        reader = self._reader
        yield from reader.spaces()
        if not (yield from reader.skip(CLOSE)) and CLOSE.startswith(reader.text):
            reader.take(len(reader.text))
        yield from reader.spaces()
