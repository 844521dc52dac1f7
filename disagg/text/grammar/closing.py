"""Decides which token must come next, so that an answer's reasoning ends at its budget.

It reads the answer with the front end's own parser, so a forced tag falls only where that parser takes it
for the end of the reasoning. A client chooses what the parser costs, so this runs in a sandbox.
"""

import codecs
import sys
from collections.abc import Callable
from typing import NamedTuple

from disagg.protocol.sampling_params import ReasoningLimit
from disagg.text.formats import PARSERS, REASONING
from disagg.text.parsers.reader import Reader
from disagg.text.parsers.tools import ToolSchemas


class Follow(NamedTuple):
    """A message to the sandbox: a sample's next tokens, for which it wants a `Verdict`."""

    sample: int
    limit: ReasoningLimit | None  # given if the sample is to start afresh
    tokens: list[int]


class Verdict(NamedTuple):
    """What a reasoning limit requires of an answer's next token."""

    free_until: int  # the limit forces nothing while the answer has fewer tokens
    forced: int | None = None  # the token that must come next, if any


class Closer:
    """Follows one sample's reasoning, and decides when to force the tag that closes it.

    `piece` returns a token's bytes, and `spell` returns a text's tokens.
    """

    def __init__(
        self, limit: ReasoningLimit, piece: Callable[[int], bytes], spell: Callable[[str], list[int]]
    ) -> None:
        self._limit, self._piece, self._spell = limit, piece, spell
        self._reader, self._decoder = Reader(), codecs.getincrementaldecoder("utf-8")("replace")
        self._format, calls = REASONING[limit.reasoning], None
        if limit.parser:  # always exact: the loose parser may look ahead to the end of the answer
            calls = PARSERS[limit.parser](self._reader, ToolSchemas({}), True, lambda _: None)
        # While the parser holds a text that begins with one of these, it is reading a call or a header.
        self._openers = (
            (self._format.close,) if self._format.messages else calls.in_reasoning if calls else ()
        )
        self._parsing = self._format.pass_on(
            self._reader, "open" if limit.open else "optional", self._pass, calls
        )
        self._count, self._over = 0, False
        self._opened_at = 0 if limit.open else None  # how many tokens come before the reasoning
        self._held = ""  # the text that the parser has not yet passed on as reasoning
        self._tail = ""  # the last characters of the text

    def _pass(self, text: str) -> None:
        self._held = self._held[len(text) :]
        if self._opened_at is None:
            self._opened_at = self._count

    def follow(self, tokens: list[int]) -> Verdict:
        """Reads the answer's next tokens, and returns the verdict on what may follow them."""
        start = 0
        while start < len(tokens) and not self._over:
            end = start + 1 if self._opened_at is None else len(tokens)
            self._read(tokens[start:end])
            start = end
        if self._over:
            return Verdict(sys.maxsize)
        if self._opened_at is None:
            return Verdict(self._count + 1)
        if (deadline := self._opened_at + self._limit.tokens) > self._count:
            return Verdict(deadline)
        if self._in_character or self._held.lstrip().startswith(self._openers):
            return Verdict(self._count + 1)  # a tag here would spoil the character or the call
        return Verdict(self._count, self._spell(self._rest_of_close())[0])

    def _read(self, tokens: list[int]) -> None:
        text = self._decoder.decode(b"".join(map(self._piece, tokens)))
        self._count += len(tokens)
        self._held += text
        # With no grammar a call may be malformed, and then even a tag within it ends the reasoning.
        close = self._format.close
        closed = not (self._limit.exact or self._format.messages) and close in self._tail + text
        self._tail = (self._tail + text)[-len(close) :]
        self._reader.feed(text, None)
        self._over = closed or next(self._parsing, "over") == "over"

    @property
    def _in_character(self) -> bool:
        """Whether the bytes end inside a character.

        It is False just after an invalid character, so that invalid bytes cannot put the tag off for ever.
        """
        return bool(self._decoder.getstate()[0]) and not self._tail.endswith("\N{REPLACEMENT CHARACTER}")

    def _rest_of_close(self) -> str:
        """Returns the text to force. The tag follows the whitespace that templates write before it."""
        if self._decoder.getstate()[0]:
            return "\n"
        close, before = self._format.close, self._format.before_close
        for size in range(len(close) - 1, 0, -1):
            if self._tail.endswith(close[:size]):
                return close[size:]
        return close if self._tail.endswith(before) else before
