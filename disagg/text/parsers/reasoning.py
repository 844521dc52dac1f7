"""Parses the block of reasoning that begins an answer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

from disagg.text.lark.calls import Messages
from disagg.text.parsers.calls import CallParser
from disagg.text.parsers.parts import Part
from disagg.text.parsers.prose import Prose
from disagg.text.parsers.reader import Reader, Reading, Sink, Trimmed

# Whether an answer begins inside a block of reasoning, may open one, or has none.
Thinking = Literal["open", "optional", "none"]


@dataclass(frozen=True)
class ReasoningFormat:
    """The tags between which a model reasons, and the parser of that block."""

    open: str
    close: str
    lead: str = ""  # whitespace that the model may write before its answer's first tag
    before_close: str = "\n"  # whitespace that templates write before the closing tag
    special: bool = False  # the tags are special tokens, which an answer that is not parsed would lose

    # The grammar of a format whose answers are a series of messages. Such an answer may reason again after
    # `close`, and its reasoning is always split from its content.
    messages: ClassVar[type[Messages] | None] = None

    def appears_in(self, template: str) -> bool:
        return self.open in template or self.close in template

    def thinking_after(self, generation_prompt: str) -> Thinking:
        """Returns how an answer begins, judging by the tags in its generation prompt."""
        opened, closed = generation_prompt.rfind(self.open), generation_prompt.rfind(self.close)
        return "optional" if opened == closed else "open" if opened > closed else "none"

    def read(self, reader: Reader, thinking: Thinking, sink: Sink, calls: CallParser | None) -> Reading[None]:
        """Passes the block to `sink` without its tags, and leaves the rest of the answer in `reader`.

        `calls` is a parser on the same `reader` that emits nothing. It finds the tool calls inside the block.
        """
        leading = yield from reader.spaces()
        if not (yield from reader.skip(self.open)) and thinking == "optional":
            reader.unread(leading)
            return
        yield from reader.spaces()
        yield from self._read_block(reader, Trimmed(sink), lambda _: None, calls)
        yield from reader.spaces()

    def pass_on(
        self, reader: Reader, thinking: Thinking, sink: Sink, calls: CallParser | None
    ) -> Reading[None]:
        """Reads like `read`, but passes the block to `sink` as it was written, with its tags."""
        leading = yield from reader.spaces()
        if (tag := (yield from reader.skip(self.open))) or thinking == "open":
            sink(leading + tag)
            yield from self._read_block(reader, sink, sink, calls)
        else:
            reader.unread(leading)

    def read_rest(self, reader: Reader, emit: Callable[[Part], None], structured: bool) -> Reading[None]:
        """Reads what follows the reasoning, in an answer whose calls are not parsed."""
        yield from reader.until(lambda text: emit(Part("content", text)))

    def _read_block(
        self, reader: Reader, sink: Sink, on_close: Sink, calls: CallParser | None
    ) -> Reading[None]:
        """Reads the block to its end, and passes the closing tag to `on_close`.

        Calls at the end of the reasoning are the answer if nothing follows them, so they are left in
        `reader`. Any other call in the block is only reasoning.
        """
        prose, markers, tag = Prose(sink), calls.in_reasoning if calls else (), self.close
        while (marker := (yield from reader.until(prose, tag, *markers))) not in (tag, None):
            assert calls
            assert marker
            if (yield from calls.pass_shown(prose, marker, tag)):
                continue
            start, whole = reader.position, True
            with reader.recording() as taken:
                while whole and (yield from reader.peek(*markers)):
                    whole = yield from calls.read_calls()
                text = taken(start)
            if not whole and tag in text:  # a call was broken off, and its parser read on into the answer
                reader.unread(text[text.index(tag) :])
                prose(text[: text.index(tag)])
                continue
            close = yield from reader.skip(tag)
            gap = yield from reader.spaces()
            if not reader.text and (whole or not close):
                on_close(close)
                reader.unread(text)
                return
            prose(text)
            if whole:
                prose.restart()
            reader.unread(close + gap)
        on_close((yield from reader.skip(tag)))


THINK = ReasoningFormat("<think>", "</think>")
