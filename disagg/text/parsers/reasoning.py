"""The think block that begins an answer."""

from typing import Literal

from disagg.text.parsers.calls import CallParser
from disagg.text.parsers.prose import Prose
from disagg.text.parsers.reader import Reader, Reading, Sink, Trimmed

OPEN, CLOSE = "<think>", "</think>"

# Whether an answer begins inside a think block, may open one, or has none.
Thinking = Literal["open", "optional", "none"]


def thinking_after(generation_prompt: str) -> Thinking:
    opened, closed = generation_prompt.rfind(OPEN), generation_prompt.rfind(CLOSE)
    return "optional" if opened == closed else "open" if opened > closed else "none"


def read_reasoning(reader: Reader, thinking: Thinking, sink: Sink, calls: CallParser | None) -> Reading[None]:
    """Passes the block on without its tags, and leaves the answer. `calls` silently reads `reader`."""
    leading = yield from reader.spaces()
    if not (yield from reader.skip(OPEN)) and thinking == "optional":
        reader.unread(leading)
        return
    yield from reader.spaces()
    yield from _read_block(reader, Trimmed(sink), lambda _: None, calls)
    yield from reader.spaces()


def pass_reasoning(reader: Reader, thinking: Thinking, sink: Sink, calls: CallParser | None) -> Reading[None]:
    """As `read_reasoning`, but the sink gets the block as it was written, tags and all."""
    leading = yield from reader.spaces()
    if (tag := (yield from reader.skip(OPEN))) or thinking == "open":
        sink(leading + tag)
        yield from _read_block(reader, sink, sink, calls)
    else:
        reader.unread(leading)


def _read_block(reader: Reader, sink: Sink, on_close: Sink, calls: CallParser | None) -> Reading[None]:
    """Calls that end the reasoning are the answer if no other follows. Any other call here is a draft."""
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
        if not whole and CLOSE in text:  # the draft was broken off, and has run on into the answer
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
