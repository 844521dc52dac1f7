"""`allowed_token_ids` and `bad_words`, as masks. A request that has a grammar too must satisfy both."""

from collections import defaultdict
from typing import Protocol

import numpy as np

from disagg.errors import GrammarError
from disagg.protocol.sampling_params import SamplingParams


class _Grammar(Protocol):
    def mask(self, tokens: list[int], start: int) -> bytes | None: ...

    def masks_after(self, drafts: list[int]) -> list[bytes]: ...


class Bans:
    """A bad word's last token is banned wherever the answer ends in its other tokens."""

    def __init__(self, params: SamplingParams, vocab_size: int, grammar: _Grammar | None) -> None:
        self._params, self._grammar = params, grammar
        bits = np.zeros(vocab_size, np.bool_)
        bits[params.allowed_token_ids or slice(None)] = True
        self._allowed = np.packbits(bits, bitorder="little")
        self._banned_after: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in params.bad_words:
            assert isinstance(word, list), "a front end tokenizes them"
            self._banned_after[tuple(word[:-1])].append(word[-1])
        self._ban(self._allowed, self._banned_after.pop((), []))
        self._lengths = {len(start) for start in self._banned_after}
        self._count, self._end = 0, list[int]()  # the answer's length and last tokens, at the latest `mask`

    def mask(self, tokens: list[int], start: int) -> bytes | None:
        self._count = len(tokens) - start
        self._end = tokens[max(start, len(tokens) - max(self._lengths, default=0)) :]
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

    def _after(self, drafts: list[int], grammatical: bytes) -> bytes:
        """Empty if no token is left."""
        mask, end = self._allowed.copy(), self._end + drafts
        if grammatical:
            mask &= np.frombuffer(grammatical, np.uint8)
        elif self._count + len(drafts) < self._params.min_tokens:
            self._ban(mask, self._params.stop_token_ids)
        for length in self._lengths:
            self._ban(mask, self._banned_after.get(tuple(end[-length:]), []))
        return mask.tobytes() if mask.any() else b""

    @staticmethod
    def _ban(mask: np.ndarray, tokens: list[int]) -> None:
        for token in tokens:
            mask[token >> 3] &= 0xFF ^ 1 << (token & 7)
