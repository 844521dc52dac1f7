"""What the formats of tool calls have in common."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

from disagg.text.parsers.parts import Answer, Part, ToolCall
from disagg.text.parsers.prose import Prose
from disagg.text.parsers.reader import Reader, Reading, Trimmed
from disagg.text.parsers.tools import ToolSchemas

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_GOES_ON_AT_MARGIN = re.compile(r"<[^<>\n]*>\n[^\s>]")  # a tag, and then a line neither indented nor quoted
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
            if not (yield from self.pass_shown(self._prose, opener)):
                yield from self.read_calls()
        self._emit(Part("content", self._content.held))

    def pass_shown(self, prose: Prose, opener: str, closing: str = "") -> Reading[bool]:
        """If the next opener is only shown, passes it on as text and returns True.

        Models forget to close code, or misplace a tag. So valid calls are made after all if they are the
        answer's last, and either their code is never closed or they go on at the margin of the next line.
        `closing` is the tag that ends the reasoning, if the opener lies there.
        """
        reader, misplaced = self._reader, prose.quotes or not self._may_open(opener)
        if not (misplaced or prose.code_closers):
            return False
        if self._reread > _FREE_REREADING + reader.position:
            prose(reader.take(len(opener)))
            return True
        start = reader.position
        with reader.recording() as taken:
            lengths, calls = yield from self._try_calls()
            made = bool(lengths) and reader.position == start + lengths[-1]
            if made and not (misplaced or closing):
                yield from reader.until(lambda _: None, *prose.code_closers, *self.openers)
            yield from reader.skip(closing)
            yield from reader.spaces()
            text = taken(start)
        made &= not reader.text and reader.end == "stop"
        reader.unread(text)
        first = text[: lengths[0]] if lengths else ""
        # A call shown in another layout may seem to run on, past the end of its code, into a real one.
        runs_on = any(tag in first.partition(mark)[2] for mark in prose.code_closers for tag in self.openers)
        if runs_on or (misplaced and not _GOES_ON_AT_MARGIN.match(first)):
            first = ""
        if first and made and all(map(self._tools.allow, calls)):
            return False
        prose(reader.take(len(first or opener)))
        self._reread += start + len(text) - reader.position
        return True

    def _try_calls(self) -> Reading[tuple[list[int], list[ToolCall]]]:
        """Reads whole blocks of calls silently. Returns the length read after each, and the calls."""
        reader, answer = self._reader, Answer()
        trial = type(self)(reader, self._tools, True, lambda part: answer.add([part]))
        start, lengths = reader.position, []
        while (yield from reader.peek(*self.openers)) and (yield from trial.read_calls()):
            yield from reader.spaces()
            lengths.append(reader.position - start)
        return lengths, answer.calls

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
