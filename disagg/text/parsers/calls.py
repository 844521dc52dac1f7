"""What the formats of tool calls have in common."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

from disagg.text.lark.calls import CallGrammar
from disagg.text.parsers.parts import Answer, Part, ToolCall
from disagg.text.parsers.prose import Prose
from disagg.text.parsers.reader import Reader, Reading, Trimmed
from disagg.text.parsers.tools import ToolSchemas

# A tag, and then a line that is neither indented nor quoted.
_GOES_ON_AT_MARGIN = re.compile(r"<[^<>\n]*>\n[^\s>]")
# `pass_shown` may reread this many characters, plus the length of the answer so far.
_FREE_REREADING = 1 << 16


class CallParser(ABC):
    """Splits an answer into content and calls. Whitespace around calls is not content.

    With `exact`, a grammar has kept the model to the format, so no missing tag is guessed at.
    """

    grammar: ClassVar[type[CallGrammar]]
    # The markup that a tokenizer may have as special tokens. The first tag identifies such a vocabulary.
    tags: ClassVar[tuple[str, ...]]
    end_tokens: ClassVar[tuple[str, ...]] = ()  # these end an answer, even if the checkpoint lists none
    openers: ClassVar[tuple[str, ...]]  # the tags that begin a call
    # The openers inside the reasoning: stricter, since a model may only be thinking about the tag.
    in_reasoning: ClassVar[tuple[str, ...]]
    parallel: ClassVar[bool] = True  # whether a turn may have several calls

    def __init__(self, reader: Reader, tools: ToolSchemas, exact: bool, emit: Callable[[Part], None]) -> None:
        self._reader, self._tools, self._exact, self._emit = reader, tools, exact, emit
        self._content = Trimmed(lambda text: emit(Part("content", text)))
        self._prose = Prose(self._content)
        self._unused = 0  # the position from which the text belongs to no complete call
        self._reread = 0  # characters that `pass_shown` has read and put back

    @staticmethod
    @abstractmethod
    def recognizes(template: str) -> bool:
        """Returns whether a chat template's source is that of a model which writes this format."""

    @staticmethod
    def fit_chat(messages: list[dict[str, Any]], variables: dict[str, Any], template: str) -> None:
        """Changes a chat's messages and its template's variables, in place, to what the model expects."""
        return

    def read_answer(self, structured: bool = False) -> Reading[None]:
        """Reads the whole answer, and emits its parts.

        A `structured` answer is either calls or a value, and a tag inside the value is plain text.
        """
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
        """Passes the next opener on as text, and returns True, if the model only shows a call there.

        A call is shown, not made, if it lies in Markdown code or a quotation, or if its tag is misplaced. But
        models forget to close code, and misplace tags. So valid calls count as made if they are the answer's
        last, and either their code is never closed or they go on at the margin of the next line. `closing` is
        the tag that ends the reasoning, if the opener lies there.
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
        """Reads whole blocks of calls, and emits nothing.

        Returns the length read after each, and the calls.
        """
        reader, answer = self._reader, Answer()
        probe = type(self)(reader, self._tools, True, lambda part: answer.add([part]))
        start, lengths = reader.position, []
        while (yield from reader.peek(*self.openers)) and (yield from probe.read_calls()):
            yield from reader.spaces()
            lengths.append(reader.position - start)
        return lengths, answer.calls

    def _read_start(self) -> Reading[bool]:
        """Reads calls that have no opener, and returns whether there were any."""
        yield from ()
        return False

    def _may_open(self, opener: str) -> bool:
        """Returns whether this opener can begin a call at the current place in the text."""
        return True

    def read_calls(self, tagged: bool = True) -> Reading[bool]:
        """Reads calls from an opener on, and returns whether all were well formed. The rest is content."""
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
        """Reads one block of calls, or at least its opener. Raises ValueError where it stops being a call."""

    def _expect(self, *marks: str) -> Reading[str]:
        """Takes whitespace and one of the marks, and returns that mark. Raises ValueError if none follows."""
        reader = self._reader
        yield from reader.spaces()
        if mark := (yield from reader.skip(*marks)):
            return mark
        if any(each.startswith(reader.text) for each in marks):  # the answer ends within a mark
            reader.take(len(reader.text))
        raise ValueError("no call")

    def _name_before(self, character: re.Pattern[str]) -> Reading[str]:
        """Takes and returns a tool's name, up to a character that matches. Raises ValueError if empty."""
        if not (name := (yield from self._reader.before(character))):
            raise ValueError("no name")
        return name

    def _read_section(self, call: str, close: str, read_call: Callable[[], Reading[None]]) -> Reading[None]:
        """Reads one or more calls, each after the tag `call`, and then `close`, which may be missing."""
        reader = self._reader
        yield from self._expect(call)
        while True:
            yield from read_call()
            yield from reader.spaces()
            if not (yield from reader.skip(call)):
                break
        if reader.end == "length" and call.startswith(reader.text):
            reader.take(len(reader.text))
        yield from self._close_block(close)

    def _begin(self, name: str, label: str | None = None) -> None:
        self._content.held = ""
        self._emit(Part("call", name, label=label))

    def _arguments(self, text: str) -> None:
        self._emit(Part("arguments", text))

    def _end(self, rest: str = "}") -> None:
        """Emits the `rest` of a call's arguments, and its end.

        The closing brace is held back until now, so the arguments of a call that is cut off are never valid
        JSON.
        """
        self._arguments(rest)
        self._emit(Part("end"))
        self._unused = self._reader.position
        self._prose.restart()

    def _close_block(self, tag: str) -> Reading[None]:
        """Takes the tag that closes a block of calls, and the whitespace around it.

        The tag may be missing, or cut off.
        """
        reader = self._reader
        yield from reader.spaces()
        if not (yield from reader.skip(tag)) and tag.startswith(reader.text):
            reader.take(len(reader.text))
        yield from reader.spaces()
