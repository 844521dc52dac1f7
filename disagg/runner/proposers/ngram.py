"""Drafts by prompt lookup: finds a sequence's last tokens earlier in it, and proposes what followed there."""

from disagg.protocol.speculation import Speculation
from disagg.runner.residents import Resident

# Once a step has read this many tokens of new prompts, the other new sequences wait for the next step.
_CATCH_UP_TOKENS = 1 << 15


class Ngram:
    """The n-gram proposer. It keeps each token as a character, so `str.rfind` searches without an index."""

    def __init__(self, speculation: Speculation) -> None:
        self._shortest, self._longest = speculation.lookup
        self._tune = speculation.tune
        self._texts: dict[Resident, str] = {}

    def forget(self, resident: Resident) -> None:
        self._texts.pop(resident, None)

    def propose(self, asked: dict[Resident, int], seconds: float) -> dict[Resident, list[int]]:
        proposed, read = {}, 0
        for resident, count in asked.items():
            if resident not in self._texts:
                if read >= _CATCH_UP_TOKENS:
                    continue
                self._texts[resident] = "".join(map(chr, resident.prompt))
                read += len(resident.prompt)
            text = self._texts[resident]
            text += "".join(map(chr, resident.output[len(text) - len(resident.prompt) :]))
            self._texts[resident] = text
            proposed[resident] = list(map(ord, self._continue(text, count)))
        return proposed

    def _continue(self, text: str, count: int) -> str:
        """Returns up to `count` tokens that follow the latest of the longest earlier matches of `text`'s end.

        A short match is weak evidence, so with `_tune` there are no more drafts than matched tokens.
        """
        end, matched, wanted = len(text), 0, self._shortest
        while matched < self._longest and (found := text.rfind(text[-wanted:], 0, end - 1)) >= 0:
            end, matched = found + wanted, wanted
            while (
                matched < min(end, max(count, self._longest))
                and text[end - matched - 1] == text[-matched - 1]
            ):
                matched += 1
            wanted = matched + 1
        if not matched:
            return ""
        count = min(count, matched) if self._tune else count
        # A match near the end means that the text is looping, so the drafts repeat the loop.
        return (text[end : end + count] * count)[:count]
