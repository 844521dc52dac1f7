"""Drafts by prompt lookup: finds a sequence's last tokens earlier in it, and proposes what followed there."""

from torch import Tensor

from disagg.protocol.speculation import Speculation
from disagg.protocol.step import SeqOutput
from disagg.runner.rows import Rows


class Ngram:
    """The n-gram proposer. It keeps each token as a character, so `str.rfind` searches without an index."""

    reads_hidden = False

    def __init__(self, speculation: Speculation) -> None:
        self._shortest, self._longest = speculation.lookup
        self._tune = speculation.tune
        self._texts: dict[int, str] = {}

    def forget(self, sequence: int) -> None:
        self._texts.pop(sequence, None)

    def propose(self, rows: Rows, outputs: list[SeqOutput], hidden: Tensor) -> None:
        for item, output in zip(rows.inputs, outputs, strict=True):
            if proposal := item.proposal:
                known = self._texts.get(item.sequence, "") + "".join(map(chr, proposal.tokens))
                self._texts[item.sequence] = known
                text = known + "".join(chr(choice.token) for choice in output.drawn)
                output.drafts = list(map(ord, self._continue(text, proposal.count)))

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
