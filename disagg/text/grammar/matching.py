"""Compiles grammars against a model's vocabulary, and gives the tokens that may come next.

A grammar can make llguidance take any time or memory, or crash, so all of this runs in a sandbox.
"""

import contextlib
import dataclasses
import functools
import json
import pickle
import time
from typing import NamedTuple

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from disagg.checkpoint.facts import read_facts
from disagg.checkpoint.hub import Checkpoint
from disagg.errors import GrammarError, InvalidRequestError
from disagg.protocol.sampling_params import StructuredOutputsParams
from disagg.sandbox.inside import SLICE_SECONDS
from disagg.text.answer import AnswerForm
from disagg.text.formats import end_ids, marker_ids
from disagg.text.grammar.closing import Closer, Follow, Verdict
from disagg.text.grammar.writing import answer_grammar
from disagg.text.tokenizer import Tokenizer

# An optional property takes 2.5 items of a row of llguidance's parser, so the default limit of 2,000 would
# end an answer whose schema has 800 of them. Free text in which Kimi's long tag may begin a call
# takes up to twice the default lexer fuel for one mask.
_LIMITS = llguidance.LLParserLimits(verbose_errors=False, max_items_in_row=10_000, step_lexer_fuel=800_000)
_DRAFT_SECONDS = 0.002  # after this long, a sample's further drafts get no masks
_TOKENS_AT_ONCE = 16
_COMMON_CLASSES = {"type": "string", "pattern": r"^\w\s\S\d.[a-z][A-Z][0-9]$"}


class _Vocabulary:
    """A tokenizer in the form that llguidance wants. Its own loader would make every added token special."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, end: int) -> None:
        special = tokenizer.special_ids - marker_ids(tokenizer)
        self.tokens = [b"\xff" * (token in special) + tokenizer.piece(token) for token in range(size)]
        self.eos_token_id, self._tokenizer = end, tokenizer

    def piece(self, token: int) -> bytes:
        """Returns the bytes that a token adds to an answer's text: none for a special one."""
        piece = self.tokens[token]
        return b"" if len(piece) > 1 and piece[0] == 0xFF else piece

    def __call__(self, text: str) -> list[int]:
        """Returns the tokens of a text that the grammar forces, encoded as in the middle of an answer."""
        tokens = self._tokenizer.encode(text, False)
        if b"".join(map(self.tokens.__getitem__, tokens)) == text.encode():
            return tokens
        # The tokenizer has added a space, normalized the text or found a special token in it.
        return [self._bytes[byte] for byte in text.encode()]

    @functools.cached_property
    def _bytes(self) -> dict[int, int]:
        return {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}


class Compiler:
    """Compiles grammars into llguidance matchers for one model's vocabulary, and caches them."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        tokenizer = Tokenizer.load(checkpoint.tokenizer)
        facts = read_facts(checkpoint, end_ids(tokenizer))
        if not (facts.eos_token_ids and tokenizer.piece(0)):
            raise GrammarError("the model needs a tokenizer.json and an end token")
        self.spellings = _Vocabulary(tokenizer, facts.vocab_size, facts.eos_token_ids[0])
        wrapper = llguidance.TokenizerWrapper(self.spellings)
        self._vocabulary = llguidance.LLTokenizer(wrapper, eos_token=list(facts.eos_token_ids))
        self.mask_bytes = -(-facts.vocab_size // 8)
        self.compiled = functools.lru_cache(32)(self._compile)

    def matcher(self, grammar: str) -> llguidance.LLMatcher:
        return self.compiled(grammar).deep_copy()

    def _compile(self, grammar: str) -> llguidance.LLMatcher:
        parts = json.loads(grammar)["grammars"]
        for part in parts:
            if "regex" in part:
                part["lark_grammar"] = f"start: /{llguidance.regex_to_lark(part.pop('regex'), 'dw')}/"
            elif "grammar" in part:
                try:
                    part["lark_grammar"] = any_to_lark(part.pop("grammar"))
                except MemoryError:
                    raise
                except Exception as error:  # `any_to_lark` raises no narrower type
                    raise GrammarError(f"it is neither Lark nor GBNF: {error}") from None
        matcher = llguidance.LLMatcher(
            self._vocabulary, json.dumps({"grammars": parts}), log_level=0, limits=_LIMITS
        )
        matcher.compute_bitmask()
        _check(matcher)
        return matcher


def _check(matcher: llguidance.LLMatcher) -> None:
    if matcher.is_error():  # llguidance never raises
        raise GrammarError(" ".join(matcher.get_error().partition("<state>")[0].split())[:500])


class Advance(NamedTuple):
    """A message to the sandbox: a sample's next tokens, for which it wants masks."""

    sample: int
    grammar: str | None  # given if the sample is to start afresh
    tokens: list[int]
    drafts: list[int] | None  # None if more tokens follow, so that no mask is wanted yet


class Advanced(NamedTuple):
    """The sandbox's reply to an `Advance`."""

    consumed: int  # how many of the tokens were consumed: fewer than all if they took long
    # Once all tokens are consumed: the next mask, and the mask after each of the first drafts.
    masks: list[bytes]
    spoiled: bool = False  # the drafts could not be rolled back, so the sample must start afresh


class Matchers:
    """The service of a worker's sandbox. It holds each sample's grammar matcher and reasoning `Closer`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.compiler = Compiler(checkpoint)
        self._matchers: dict[int, llguidance.LLMatcher] = {}
        self._closers: dict[int, Closer] = {}

    def __call__(self, asked: Advance | Follow | int) -> Advanced | Verdict | None:
        """Answers an `Advance` or a `Follow`. Given a bare number, forgets that sample."""
        if isinstance(asked, int):
            self._matchers.pop(asked, None)
            self._closers.pop(asked, None)
            return None
        if isinstance(asked, Follow):
            if asked.limit:
                spellings = self.compiler.spellings
                self._closers[asked.sample] = Closer(asked.limit, spellings.piece, spellings)
            return self._closers[asked.sample].follow(asked.tokens)
        if asked.grammar is not None:
            self._matchers[asked.sample] = self.compiler.matcher(asked.grammar)
        matcher, deadline = self._matchers[asked.sample], time.thread_time() + SLICE_SECONDS
        for start in range(0, len(asked.tokens), _TOKENS_AT_ONCE):
            if start and time.thread_time() > deadline:
                return Advanced(start, [])
            matcher.consume_tokens(asked.tokens[start : start + _TOKENS_AT_ONCE])
        masks = [] if asked.drafts is None else self._masks(matcher, asked.drafts)
        return Advanced(len(asked.tokens), masks, bool(masks) and matcher.is_error())

    def _masks(self, matcher: llguidance.LLMatcher, drafts: list[int]) -> list[bytes]:
        """Returns the next mask and one after each draft, until a draft is forbidden or time runs out."""
        deadline = time.thread_time() + _DRAFT_SECONDS
        masks = [self._mask(matcher)]
        with contextlib.suppress(GrammarError):  # a draft's error is not the answer's
            for token in drafts:
                if not masks[-1][token >> 3] >> (token & 7) & 1 or time.thread_time() > deadline:
                    break
                matcher.consume_token(token)
                masks.append(self._mask(matcher))
        if len(masks) > 1:
            matcher.rollback(len(masks) - 1)
        return masks

    def _mask(self, matcher: llguidance.LLMatcher) -> bytes:
        mask = matcher.compute_bitmask()[: self.compiler.mask_bytes]  # cut to the width of every other mask
        _check(matcher)
        return mask


class GrammarCompiler:
    """The service of a front end's sandbox: it writes a request's grammar, and proves that it compiles."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._compiler = Compiler(checkpoint)
        # Build the grammar writer's character tables once, before forking, outside any job's budget.
        answer_grammar(StructuredOutputsParams(json=_COMMON_CLASSES), AnswerForm())

    def __call__(self, pickled: bytes) -> str:
        """Returns the grammar for the pickled arguments of `answer_grammar`, or "" if the answer is free.

        A tool that is not strict, and does not compile, may have any arguments.
        """
        wanted, form = pickle.loads(pickled)
        try:
            return self._proven(wanted, form)
        except (InvalidRequestError, GrammarError):
            if not (faulty := [name for name in form.lenient_tools if not self._compiles(form, name)]):
                raise
            return self._proven(wanted, form.loosened(faulty))

    def _compiles(self, form: AnswerForm, name: str) -> bool:
        """Returns whether the form's tool `name` compiles on its own."""
        tools = {name: form.tools[name]}
        try:
            self._proven(None, dataclasses.replace(form, thinking="none", tools=tools, must_call=True))
        except (InvalidRequestError, GrammarError):
            return False
        return True

    def _proven(self, wanted: StructuredOutputsParams | None, form: AnswerForm) -> str:
        if grammar := answer_grammar(wanted, form):
            self._compiler.compiled(grammar)
        return grammar or ""
