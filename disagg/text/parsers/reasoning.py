"""Parses the think block that begins an answer."""

from typing import Literal

from disagg.text.parsers.calls import CallParser
from disagg.text.parsers.prose import Prose
from disagg.text.parsers.reader import Reader, Reading, Sink, Trimmed

OPEN, CLOSE = "<think>", "</think>"

# Whether an answer begins inside a think block, may open one, or has none.
Thinking = Literal["open", "optional", "none"]


def thinking_after(generation_prompt: str) -> Thinking:
    """Returns how an answer begins, judging by the think tags in its generation prompt."""
    opened, closed = generation_prompt.rfind(OPEN), generation_prompt.rfind(CLOSE)
    return "optional" if opened == closed else "open" if opened > closed else "none"


def read_reasoning(reader: Reader, thinking: Thinking, sink: Sink, calls: CallParser | None) -> Reading[None]:
    """Passes the think block to `sink` without its tags, and leaves the rest of the answer in `reader`.

    `calls` is a parser on the same `reader` that emits nothing. It finds the tool calls inside the block.
    """
    leading = yield from reader.spaces()
    if not (yield from reader.skip(OPEN)) and thinking == "optional":
        reader.unread(leading)
        return
    yield from reader.spaces()
    yield from _read_block(reader, Trimmed(sink), lambda _: None, calls)
    yield from reader.spaces()


def pass_reasoning(reader: Reader, thinking: Thinking, sink: Sink, calls: CallParser | None) -> Reading[None]:
    """Reads like `read_reasoning`, but passes the block to `sink` as it was written, with its tags."""
    leading = yield from reader.spaces()
    if (tag := (yield from reader.skip(OPEN))) or thinking == "open":
        sink(leading + tag)
        yield from _read_block(reader, sink, sink, calls)
    else:
        reader.unread(leading)


def _read_block(reader: Reader, sink: Sink, on_close: Sink, calls: CallParser | None) -> Reading[None]:
    """Reads the think block to its end, and passes the closing tag to `on_close`.

    Calls at the end of the reasoning are the answer if nothing follows them, so they are left in `reader`.
    Any other call in the block is only reasoning.
    """
    prose, markers = Prose(sink), calls.in_reasoning if calls else ()
    while (marker := (yield from reader.until(prose, CLOSE, *markers))) not in (CLOSE, None):
        assert calls
        if (yield from calls.pass_shown(prose, marker, CLOSE)):
            continue
        start, whole = reader.position, True
        with reader.recording() as taken:
            while whole and (yield from reader.peek(*markers)):
                whole = yield from calls.read_calls()
            text = taken(start)
        if not whole and CLOSE in text:  # a call was broken off, and its parser read on into the answer
            reader.unread(text[text.index(CLOSE) :])
            prose(text[: text.index(CLOSE)])
            continue
        close = yield from reader.skip(CLOSE)
        gap = yield from reader.spaces()
        if not reader.text and (whole or not close):
            on_close(close)
            reader.unread(text)
            return
        prose(text)
        if whole:
            prose.restart()
        reader.unread(close + gap)
    on_close((yield from reader.skip(CLOSE)))
