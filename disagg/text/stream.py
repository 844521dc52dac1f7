"""Detokenizes one sample incrementally, in constant time for each token."""

import bisect
import codecs
import functools

from disagg.protocol.sampling_params import FinishReason, SamplingParams
from disagg.text.parsers.parts import Part
from disagg.text.tokenizer import Tokenizer

_LONGEST_PARTIAL_CHARACTER = 3  # bytes, and so at most as many tokens
_PLACEHOLDERS = range(0xD800, 0xE000)  # surrogates, which no decoded text has
_WITHOUT_PLACEHOLDERS = dict.fromkeys(_PLACEHOLDERS)


@functools.lru_cache(16)
def _with_placeholders(tokenizer: Tokenizer, stops: tuple[str, ...]) -> tuple[dict[int, str], dict[str, str]]:
    """Returns a placeholder for each special token in a stop string, and the stop strings by spelling.

    A special token that is left out of the text still counts in a stop string, as one placeholder character.
    The second dict maps each stop string, with and without placeholders, to the string that the client gave.
    """
    placeholders: dict[int, str] = {}
    respelled = list(stops)
    for token in sorted(tokenizer.special_ids):
        spelling = tokenizer.spelling(token)
        if len(placeholders) < len(_PLACEHOLDERS) and any(spelling in stop for stop in respelled):
            placeholders[token] = chr(_PLACEHOLDERS[len(placeholders)])
            respelled = [stop.replace(spelling, placeholders[token]) for stop in respelled]
    return placeholders, dict(zip((*respelled, *stops), stops * 2, strict=True))


class TextStream:
    """Turns one sample's tokens into text, and detects its stop strings.

    It holds back what may be the start of a character or of a stop string.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], params: SamplingParams) -> None:
        self.stop_string: str | None = None
        self.parts: list[Part] = []  # only an `AnswerStream` fills this
        self.length = 0  # the count of characters so far, including those that are held back
        self._piece = tokenizer.piece
        self._params = params
        stops = tuple(params.stop_strings)
        self._placeholders, self._spellings = _with_placeholders(tokenizer, stops) if stops else ({}, {})
        self._stops, self._placeholder = sorted(self._spellings), ""
        self._skipped = tokenizer.special_ids if params.skip_special_tokens else set()
        self._count = 0
        self._held = ""
        # A prompt given as ids may end inside a character, which the output then completes.
        # A structured answer never does: its grammar starts with a whole character.
        last = [] if params.structured_outputs else prompt[-_LONGEST_PARTIAL_CHARACTER:]
        tail = b"".join(map(self._piece, last))
        self._bytes = tail[codecs.utf_8_decode(tail, "replace", False)[1] :]

    def push(self, token: int, finish_reason: FinishReason | None) -> str:
        """Takes the next token, and returns the newly certain text.

        Push no more tokens once `stop_string` is set.
        """
        self._count += 1
        last = finish_reason is not None
        data, self._placeholder = self._bytes, ""
        if token not in self._skipped and (
            finish_reason != "stop" or self._params.include_stop_str_in_output
        ):
            data += self._piece(token)
        elif self._placeholders and finish_reason != "stop":
            self._placeholder = self._placeholders.get(token, "")
        text, used = codecs.utf_8_decode(data, "replace", last)
        self._bytes = data[used:]
        self.length += len(text)
        return self._release(text, finish_reason)

    def flush(self) -> str:
        """Ends the sample without a further token, and returns the text that was held back."""
        text, self._bytes, self._placeholder = self._bytes.decode(errors="replace"), b"", ""
        self.length += len(text)
        return self._release(text, "length")

    def _release(self, text: str, finish_reason: FinishReason | None) -> str:
        if self._stops:
            text = self._watch_for_stops(text + self._placeholder, finish_reason is not None)
        return text.translate(_WITHOUT_PLACEHOLDERS) if self._placeholders else text

    def _watch_for_stops(self, new: str, last: bool) -> str:
        text = self._held + new
        if self._count > self._params.min_tokens:
            # Only a match that ends in the new text counts; the one that ends first wins.
            starts = [
                (text.find(stop, max(0, len(self._held) - len(stop) + 1)), stop) for stop in self._stops
            ]
            if matches := [(start + len(stop), start, stop) for start, stop in starts if start >= 0]:
                _, start, stop = min(matches)
                self.stop_string = self._spellings[stop]
                return text[:start] + self.stop_string * self._params.include_stop_str_in_output
        certain = len(text) if last else self._partial_start(text)
        self._held = text[certain:]
        return text[:certain]

    def _partial_start(self, text: str) -> int:
        """Returns the start of the longest suffix of `text` that is a prefix of a stop string.

        The text before it is released, so over a whole answer each character is ruled out only once.
        """
        for start in range(len(text)):
            end = text[start:]
            place = bisect.bisect_left(self._stops, end)
            if place < len(self._stops) and self._stops[place].startswith(end):
                return start
        return len(text)
