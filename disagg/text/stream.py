"""One sample's tokens as text, a token at a time, in constant time a token."""

import bisect
import codecs
import functools

from disagg.protocol.sampling_params import FinishReason, SamplingParams
from disagg.text.parsers.parts import Part
from disagg.text.tokenizer import Tokenizer

_LONGEST_PARTIAL_CHARACTER = 3  # bytes, and so at most as many tokens
_MARKS = range(0xD800, 0xE000)  # surrogates, which no decoded text has
_WITHOUT_MARKS = dict.fromkeys(_MARKS)


@functools.lru_cache(16)
def _with_marks(tokenizer: Tokenizer, stops: tuple[str, ...]) -> tuple[dict[int, str], dict[str, str]]:
    """A special token that is left out of the text still counts in a stop string, as one character.

    Returns that mark for each such token, and each stop string under all its spellings.
    """
    marks: dict[int, str] = {}
    marked = list(stops)
    for token in sorted(tokenizer.special_ids):
        spelling = tokenizer.spelling(token)
        if len(marks) < len(_MARKS) and any(spelling in stop for stop in marked):
            marks[token] = chr(_MARKS[len(marks)])
            marked = [stop.replace(spelling, marks[token]) for stop in marked]
    return marks, dict(zip((*marked, *stops), stops * 2, strict=True))


class TextStream:
    """Holds back what may be the start of a character or of a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], params: SamplingParams) -> None:
        self.stop_string: str | None = None
        self.parts: list[Part] = []  # of an `AnswerStream`
        self.length = 0  # the characters so far, with those that are held back
        self._piece = tokenizer.piece
        self._params = params
        stops = tuple(params.stop_strings)
        self._marks, self._spellings = _with_marks(tokenizer, stops) if stops else ({}, {})
        self._stops, self._mark = sorted(self._spellings), ""
        self._skipped = tokenizer.special_ids if params.skip_special_tokens else set()
        self._count = 0
        self._held = ""
        # A prompt given as ids may end inside a character, which the output then completes.
        # A structured answer never does: its grammar starts with a whole character.
        last = [] if params.structured_outputs else prompt[-_LONGEST_PARTIAL_CHARACTER:]
        tail = b"".join(map(self._piece, last))
        self._bytes = tail[codecs.utf_8_decode(tail, "replace", False)[1] :]

    def push(self, token: int, finish_reason: FinishReason | None) -> str:
        """The text that is now certain. Push nothing more once `stop_string` is set."""
        self._count += 1
        last = finish_reason is not None
        data, self._mark = self._bytes, ""
        if token not in self._skipped and (
            finish_reason != "stop" or self._params.include_stop_str_in_output
        ):
            data += self._piece(token)
        elif self._marks and finish_reason != "stop":
            self._mark = self._marks.get(token, "")
        text, used = codecs.utf_8_decode(data, "replace", last)
        self._bytes = data[used:]
        self.length += len(text)
        return self._release(text, finish_reason)

    def _release(self, text: str, finish_reason: FinishReason | None) -> str:
        if self._stops:
            text = self._watch_for_stops(text + self._mark, finish_reason is not None)
        return text.translate(_WITHOUT_MARKS) if self._marks else text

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
        """Where the longest end of `text` that begins a stop string starts.

        What lies before it is released, so over a whole answer each character is ruled out only once.
        """
        for start in range(len(text)):
            end = text[start:]
            place = bisect.bisect_left(self._stops, end)
            if place < len(self._stops) and self._stops[place].startswith(end):
                return start
        return len(text)
