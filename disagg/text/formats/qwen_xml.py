"""The XML tool calls of Qwen3-Coder, Qwen3.5 and Nemotron 3. Values are bare, so the schema gives types.

<tool_call>
<function=NAME>
<parameter=KEY>
VALUE
</parameter>
</function>
</tool_call>
"""

import functools
import json
from collections.abc import Callable

from disagg.text.formats.hermes import CLOSE, OPEN, TaggedGrammar
from disagg.text.lark.rules import quoted, without
from disagg.text.lark.tagged_values import Layout, TaggedValuesGrammar
from disagg.text.parsers.reader import Reading, Sink
from disagg.text.parsers.tagged_values import TaggedValuesCalls

FUNCTION, END_FUNCTION = "<function=", "</function>"
PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"

_CLOSERS = [newline + tag for tag in (END_PARAMETER, END_FUNCTION, CLOSE) for newline in ("\n", "")]
_MAX_OPEN = 32  # a value that shows parameter tags as text may have this many open at once

_END_VALUE = "\n" + END_PARAMETER
_END_FUNCTION, _END_PARAMETER = (tag.replace("/", r"\/") for tag in (END_FUNCTION, END_PARAMETER))
# A text may hold the tags of parameters only within a whole call that it shows. The last regex keeps a
# model from closing its own call while the value is open.
_PLAIN = without(_END_PARAMETER, rf"\n{PARAMETER}", rf"[^>]\n{_END_FUNCTION}")
_SHOWN = rf"/{FUNCTION}[^<>\n]*>\n{PARAMETER}/ {without(_END_FUNCTION)} {quoted(END_FUNCTION)}"
_TEXT = f"{_PLAIN} ({_SHOWN} {_PLAIN})* {quoted(_END_VALUE)}"
_LAYOUT = Layout(PARAMETER, (">\n",), _END_VALUE, r'"\n"', END_FUNCTION, ">\n", _TEXT, ("\n" + PARAMETER,))


class _Grammar(TaggedGrammar, TaggedValuesGrammar):
    line_opener, layout = FUNCTION, _LAYOUT

    def calls(self, arguments: dict[str, str], parallel: bool) -> str:
        tails = (f"{self._rules.literal(name + '>' + chr(10))} {rule}" for name, rule in arguments.items())
        return self._blocks(f"{quoted(FUNCTION)} {self._rules.rule(*tails)}", parallel)


class XmlCalls(TaggedValuesCalls):
    grammar, layout = _Grammar, _LAYOUT
    tags = (OPEN, CLOSE)
    openers = (OPEN, FUNCTION)
    in_reasoning = (OPEN + FUNCTION, f"{OPEN}\n{FUNCTION}")
    _value_goes_on_to = 0  # the position of a closing tag that `_ends_the_value` has seen ahead

    @staticmethod
    def recognizes(template: str) -> bool:
        return FUNCTION in template and PARAMETER in template

    def _may_open(self, opener: str) -> bool:
        """Returns whether the opener counts here. Without `<tool_call>`, `<function=` must begin a line."""
        return opener == OPEN or self._prose.at_line_start

    def _read_calls(self) -> Reading[None]:
        reader = self._reader
        tagged = yield from reader.skip(OPEN)
        yield from reader.spaces()
        if not (yield from reader.peek(FUNCTION)):
            if reader.end == "length" and FUNCTION.startswith(reader.text):
                reader.take(len(reader.text))
            raise ValueError("no function")
        while (yield from reader.peek(FUNCTION)):
            name = yield from self._read_name(FUNCTION)
            if not (tagged or name in self._tools):
                raise ValueError("no such tool")
            yield from self._read_function(name)
            yield from reader.spaces()
        yield from self._close_block(CLOSE)

    def _read_name(self, tag: str) -> Reading[str]:
        pieces: list[str] = []
        self._reader.take(len(tag))
        end = yield from self._reader.until(pieces.append, ">", "\n")
        if end != ">" or not (name := "".join(pieces).strip()):
            raise ValueError("no name")
        self._reader.take(1)
        return name

    def _next_tag(self) -> Reading[str]:
        reader, tags = self._reader, (PARAMETER, END_FUNCTION, CLOSE)
        yield from reader.spaces()
        if tag := (yield from reader.peek(*tags)):
            return tag
        if any(tag.startswith(reader.text) for tag in tags):  # the answer ends within a tag
            reader.take(len(reader.text))
        raise ValueError("no tag")

    def _read_function(self, name: str) -> Reading[None]:
        tag, separator = (yield from self._next_tag()), ""
        self._begin(name)
        self._arguments("{")
        while tag == PARAMETER:
            key = yield from self._read_name(PARAMETER)
            self._arguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            yield from self._read_value(*self._tools.parameter(name, key))
            tag, separator = (yield from self._next_tag()), ", "
        yield from self._reader.skip(END_FUNCTION)
        self._end()

    def _read_text(self, sink: Sink, in_string: Callable[[], bool]) -> Reading[None]:
        yield from self._reader.skip("\n")
        yield from self._read_exact(sink) if self._exact else self._read_loose(sink, in_string)

    def _read_exact(self, sink: Sink) -> Reading[None]:
        """Reads a value as the grammar writes it: a parameter's tag inside it belongs to a call it shows."""
        reader, close = self._reader, "\n" + END_PARAMETER
        while (yield from reader.until(sink, close, "\n" + PARAMETER)) not in (close, None):
            yield from reader.until(sink, END_FUNCTION)
        yield from reader.skip(close)

    def _read_loose(self, sink: Sink, in_string: Callable[[], bool]) -> Reading[None]:
        """Reads a value with no grammar, without its last newline. The closing tag may be missing.

        `in_string` returns whether the value so far ends inside a JSON string.
        """
        reader = self._reader
        while marker := (yield from reader.until(sink, *_CLOSERS, "\n" + PARAMETER, PARAMETER)):
            if marker[0] != "\n" and in_string():
                sink(reader.take(len(marker)))
            elif marker not in _CLOSERS:
                if shown := (yield from self._read_shown()):
                    sink(shown)
                elif marker[0] == "\n":
                    return
                else:
                    sink(reader.take(len(marker)))
            else:
                reader.take(len(marker))
                if (yield from self._ends_the_value(marker.endswith(CLOSE))):
                    reader.unread("" if marker.endswith(END_PARAMETER) else marker)
                    return
                sink(marker)

    def _read_shown(self) -> Reading[str]:
        """Takes and returns the rest of a value that shows parameter tags, up to an unmatched closing tag.

        With no such tag it takes nothing. It also gives up if many parameters are left open, as by a model in
        a loop, because all the text that was read ahead must then be read again in one step.
        """
        reader, pieces, depth = self._reader, list[str](), 0
        if reader.position + reader.text.startswith("\n") in self._unclosed:
            return ""
        tags = []  # each tag's position, and the depth before it
        while tag := (yield from reader.until(pieces.append, PARAMETER, "\n" + END_PARAMETER, END_PARAMETER)):
            tags.append((reader.position, depth))
            depth += 1 if tag == PARAMETER else -1
            if depth < 0:
                return "".join(pieces)
            pieces.append(reader.take(len(tag)))
            if depth == 2 * _MAX_OPEN:
                depth = _MAX_OPEN  # a parameter that was opened above this depth may yet be closed
                break
        for position, before in reversed(tags):
            if (depth := min(depth, before)) == before:
                self._unclosed.add(position)
        reader.unread("".join(pieces))
        return ""

    @functools.cached_property
    def _unclosed(self) -> set[int]:
        """The positions from which `_read_shown` is known to find nothing, so that it looks only once."""
        return set()

    def _ends_the_value(self, last: bool) -> Reading[bool]:
        """Returns whether the closing tag that was just taken ends the value.

        The tag is part of the value if text follows it, or if the parameter is closed further on. But text
        may follow the `last` tag of a call.
        """
        reader = self._reader
        ahead = [(yield from reader.spaces())]
        tag = yield from reader.peek(PARAMETER, FUNCTION, END_FUNCTION, OPEN, CLOSE)
        if tag in (PARAMETER, FUNCTION):
            ends = True
        elif (tag or last) and reader.position < self._value_goes_on_to:
            ends = False
        elif tag or last:
            openers = PARAMETER, "\n" + FUNCTION, ">" + FUNCTION
            ends = (yield from reader.until(ahead.append, END_PARAMETER, *openers)) != END_PARAMETER
            self._value_goes_on_to = 0 if ends else reader.position
        else:
            ends = not reader.text
        reader.unread("".join(ahead))
        return ends
