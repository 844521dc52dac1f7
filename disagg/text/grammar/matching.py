"""Compiles grammars against a model's vocabulary, and gives the tokens that may come next."""

import contextlib
import functools
import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import llguidance
import numpy as np
from llguidance.gbnf_to_lark import any_to_lark

from disagg.checkpoint.facts import read_facts
from disagg.errors import GrammarError
from disagg.protocol.sampling_params import SamplingParams
from disagg.text.answer import MARKERS
from disagg.text.grammar.bans import Bans
from disagg.text.tokenizer import Tokenizer

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_SLOW_SECONDS = 0.002  # a sequence whose mask took longer has its next one made on a thread
_TOKENS_INLINE = 256  # to catch up on


class _Vocabulary:
    """As llguidance wants a tokenizer. Its own reader would make every added token special."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, end: int) -> None:
        special = tokenizer.special_ids - tokenizer.ids_of(MARKERS)
        self.tokens = [b"\xff" * (token in special) + tokenizer.piece(token) for token in range(size)]
        self.eos_token_id, self._tokenizer = end, tokenizer

    def __call__(self, text: str) -> list[int]:
        """The tokens of a text that the grammar forces, as in the middle of an answer."""
        tokens = self._tokenizer.encode(text, False)
        if b"".join(map(self.tokens.__getitem__, tokens)) == text.encode():
            return tokens
        # The tokenizer has added a space, normalized the text or found a special token in it.
        return [self._bytes[byte] for byte in text.encode()]

    @functools.cached_property
    def _bytes(self) -> dict[int, int]:
        return {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}


class Compiler:
    """Any thread may call it. It reads the tokenizer at the first call."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._loading = folder, threading.Lock()
        self._vocabulary: llguidance.LLTokenizer | None = None
        self._compiled = functools.lru_cache(32)(self._compile)

    def load(self) -> llguidance.LLTokenizer:
        with self._loading:
            if self._vocabulary is None:
                tokenizer = Tokenizer.load(self._folder)
                facts = read_facts(self._folder, tokenizer.eos_id)
                if not (facts.eos_token_ids and tokenizer.piece(0)):
                    raise GrammarError("the model needs a tokenizer.json and an end token")
                wrapper = llguidance.TokenizerWrapper(
                    _Vocabulary(tokenizer, facts.vocab_size, facts.eos_token_ids[0])
                )
                self._vocabulary = llguidance.LLTokenizer(wrapper, eos_token=list(facts.eos_token_ids))
            return self._vocabulary

    def matcher(self, grammar: str) -> llguidance.LLMatcher:
        return self._compiled(grammar).deep_copy()

    def _compile(self, grammar: str) -> llguidance.LLMatcher:
        parts = json.loads(grammar)["grammars"]
        for part in parts:
            if "regex" in part:
                part["lark_grammar"] = f"start: /{llguidance.regex_to_lark(part.pop('regex'), 'dw')}/"
            elif "grammar" in part:
                try:
                    part["lark_grammar"] = any_to_lark(part.pop("grammar"))
                except Exception as error:  # it raises no narrower type
                    raise GrammarError(f"it is neither Lark nor GBNF: {error}") from None
        matcher = llguidance.LLMatcher(
            self.load(), json.dumps({"grammars": parts}), log_level=0, limits=_LIMITS
        )
        matcher.compute_bitmask()
        _check(matcher)
        return matcher


def _check(matcher: llguidance.LLMatcher) -> None:
    if matcher.is_error():  # llguidance never raises
        raise GrammarError(" ".join(matcher.get_error().partition("<state>")[0].split())[:500])


class Constraints:
    """A worker's. `wake` is called, on any thread, when a constraint that was not ready has become so."""

    def __init__(self, folder: Path, vocab_size: int, wake: Callable[[], None]) -> None:
        self._compiler, self._vocab_size, self._wake = Compiler(folder), vocab_size, wake
        self._threads = ThreadPoolExecutor(4, "disagg grammar")

    def __call__(self, params: SamplingParams) -> "Constraint | Bans":
        if not params.structured_outputs:
            return Bans(params, self._vocab_size, None)
        grammar = Constraint(params, self._compiler, self._later)
        return (
            Bans(params, self._vocab_size, grammar)
            if params.allowed_token_ids or params.bad_words
            else grammar
        )

    def _later(self, work: Callable[[], None]) -> Future[None]:
        future = self._threads.submit(work)
        future.add_done_callback(lambda _: self._wake())
        return future

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)


class Constraint:
    """One sample's place in its grammar. What may take long happens on a thread, so no step waits for it."""

    def __init__(
        self, params: SamplingParams, compiler: Compiler, later: Callable[[Callable[[], None]], Future[None]]
    ):
        self._params, self._compiler, self._later = params, compiler, later
        self._rewinds = True
        self._start()

    def _start(self) -> None:
        self._consumed, self._slow = 0, False
        self._mask: tuple[int, bytes] = -1, b""  # after so many tokens

        def start() -> None:
            assert self._params.structured_outputs
            self._matcher = self._compiler.matcher(str(self._params.structured_outputs.grammar))

        self._job: Future[None] | None = self._later(start)

    def mask(self, tokens: list[int], start: int) -> bytes | None:
        """A bit for each token that may follow the answer `tokens[start:]`; None until that is known."""
        if self._job:
            if not self._job.done():
                return None
            self._job.result()
            self._job = None
        if self._mask[0] != len(tokens) - start:
            new = tokens[start + self._consumed :]
            if self._slow or len(new) > _TOKENS_INLINE:
                self._job = self._later(lambda: self._advance(new))
                return None
            self._advance(new)
        return self._mask[1]

    def masks_after(self, drafts: list[int]) -> list[bytes]:
        """After a `mask`: the mask after each draft, up to one that it rules out, or for fewer."""
        masks, deadline = [self._mask[1]], time.thread_time() + _SLOW_SECONDS
        with contextlib.suppress(GrammarError):
            for token in drafts if self._rewinds and not self._slow else ():
                if not masks[-1][token >> 3] >> (token & 7) & 1 or time.thread_time() > deadline:
                    break
                self._matcher.consume_token(token)
                masks.append(self._allowed(self._consumed + len(masks)))
        self._matcher.rollback(len(masks) - 1)
        if self._matcher.is_error():  # some grammars cannot go back, and a draft's error is not the answer's
            self._rewinds = False
            self._start()
        return masks[1:]

    def _advance(self, new: list[int]) -> None:
        began = time.thread_time()
        self._matcher.consume_tokens(new)
        self._consumed += len(new)
        self._mask = self._consumed, self._allowed(self._consumed)
        self._slow = time.thread_time() - began > _SLOW_SECONDS

    def _allowed(self, count: int) -> bytes:
        """`min_tokens` keeps an answer from ending only while the grammar lets it go on."""
        mask = self._matcher.compute_bitmask()[
            : -(-self._compiler.load().vocab_size // 8)
        ]  # as wide as any other
        _check(self._matcher)
        if count >= self._params.min_tokens:
            return mask
        bits = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
        bits[self._params.stop_token_ids] = 0
        return np.packbits(bits, bitorder="little").tobytes() if bits.any() else mask
