"""`allowed_token_ids` and `bad_words`, as masks. A request that has a grammar too must satisfy both."""

from dataclasses import dataclass, field

import numpy as np

from disagg.errors import GrammarError
from disagg.protocol.constraint import Constraint
from disagg.protocol.sampling_params import SamplingParams


@dataclass(slots=True)
class _Ending:
    """A node in a trie of bad words: one suffix of the answer, read backwards from its last token."""

    banned: list[int] = field(default_factory=list)  # the tokens that would complete a bad word
    # The longer suffixes, by the token that each adds in front.
    longer: dict[int, "_Ending"] = field(default_factory=dict)


class BanTable:
    """A request's bans, which its samples share."""

    def __init__(self, params: SamplingParams, vocab_size: int) -> None:
        self.params = params
        bits = np.zeros(vocab_size, np.bool_)
        bits[params.allowed_token_ids or slice(None)] = True
        self._endings, self.longest = _Ending(), max(map(len, params.bad_words), default=0)
        for word in params.bad_words:
            assert isinstance(word, list), "a front end tokenizes them"
            ending = self._endings
            for token in reversed(word[:-1]):
                ending = ending.longer.setdefault(token, _Ending())
            ending.banned.append(word[-1])
        bits[self._endings.banned] = False
        self.allowed = np.packbits(bits, bitorder="little")

    def banned_after(self, tokens: list[int]) -> list[int]:
        """Returns the tokens that would complete a bad word of several tokens, if they followed `tokens`."""
        banned, ending = [], self._endings
        for token in reversed(tokens):
            if token not in ending.longer:
                break
            ending = ending.longer[token]
            banned += ending.banned
        return banned


class Bans:
    """One sample's bans. A bad word's last token is banned wherever the answer ends in its other tokens."""

    def __init__(self, table: BanTable, grammar: Constraint | None) -> None:
        self._table, self._grammar = table, grammar
        self._count, self._end = 0, list[int]()  # the answer's length and last tokens, at the latest `mask`

    def is_free(self, count: int) -> bool:
        return False

    def mask(self, tokens: list[int], start: int) -> bytes | None:
        self._count = len(tokens) - start
        self._end = tokens[max(start, len(tokens) - self._table.longest) :]
        grammatical = self._grammar.mask(tokens, start) if self._grammar else b""
        if grammatical is None:
            return None
        if not (mask := self._after([], grammatical)):
            raise GrammarError("bad_words and allowed_token_ids leave no token that could come next")
        return mask

    def masks_after(self, drafts: list[int]) -> list[bytes]:
        masks: list[bytes] = []
        for grammatical in self._grammar.masks_after(drafts) if self._grammar else [b""] * len(drafts):
            if not (mask := self._after(drafts[: len(masks) + 1], grammatical)):
                break
            masks.append(mask)
        return masks

    def expect(self, tokens: list[int], start: int, drafts: list[int]) -> None:
        if self._grammar:
            self._grammar.expect(tokens, start, drafts)

    def close(self) -> None:
        if self._grammar:
            self._grammar.close()

    def _after(self, drafts: list[int], grammatical: bytes) -> bytes:
        """Returns the mask after these drafts, or b"" if no token is left.

        `grammatical` is the grammar's mask at that place, or b"" if there is no grammar.
        """
        mask, params = self._table.allowed, self._table.params
        banned = self._table.banned_after(self._end + drafts)
        if grammatical:
            mask = mask & np.frombuffer(grammatical, np.uint8)
        elif self._count + len(drafts) < params.min_tokens:
            banned += params.stop_token_ids
        return without(mask.tobytes(), banned)


def without(mask: bytes, tokens: list[int]) -> bytes:
    """Returns the mask with these tokens' bits cleared, or b"" if no token is left."""
    left, ids = np.frombuffer(mask, np.uint8).copy(), np.array(tokens, np.int64)
    np.bitwise_and.at(left, ids >> 3, ~(1 << (ids & 7)).astype(np.uint8))
    return left.tobytes() if left.any() else b""
