"""A worker's side of a budget for reasoning. A sample needs no mask or job until it reaches the budget."""

from disagg.protocol.constraint import Constraint
from disagg.protocol.sampling_params import ReasoningLimit, SamplingParams
from disagg.sandbox.forks import Fork
from disagg.sandbox.inside import Outcome
from disagg.sandbox.lanes import Account
from disagg.text.grammar.closing import Follow, Verdict
from disagg.text.grammar.pending import Outbox, Pending, Place

_TOKENS_AT_ONCE = 2048
_PRELOAD_TOKENS = 1024  # the sandbox starts to load this many tokens before a budget's end


class _Judging(Pending):
    """The job that gets the `Verdict` on what may follow an answer's tokens."""

    def __init__(self, account: Account, place: Place, limit: ReasoningLimit, answer: list[int]) -> None:
        super().__init__(account, place)
        self._limit, self._answer, self._end = limit, answer, 0
        self.count, self.verdict = len(answer), Verdict(0)

    def argument(self, fork: Fork) -> Follow:
        place = self.place
        place.enter(fork)
        self._end = min(self.count, place.consumed + _TOKENS_AT_ONCE)
        tokens = self._answer[place.consumed : self._end]
        return Follow(place.number, None if place.started else self._limit, tokens)

    def finish(self, outcome: Outcome) -> bool:
        self.error = outcome.error
        if not self.error:
            self.verdict, self.place.started, self.place.consumed = outcome.value, True, self._end
        self.done = bool(self.error) or max(self._end, self.verdict.free_until - 1) >= self.count
        return self.done


class ThinkingBudget:
    """The constraint that enforces one sample's budget for reasoning, and wraps its other constraints.

    A forced token overrides the bans, but not the grammar. `others` holds the bans and the grammar together.
    An empty mask allows every token.
    """

    def __init__(
        self,
        params: SamplingParams,
        others: Constraint | None,
        grammar: Constraint | None,
        vocab_size: int,
        outbox: Outbox,
    ) -> None:
        assert params.reasoning_limit
        self._params, self._limit = params, params.reasoning_limit
        self._others, self._grammar = others, grammar
        self._mask_bytes, self._outbox = -(-vocab_size // 8), outbox
        self._account, self._place = Account(), Place()
        self._job: _Judging | None = None
        self._answer: list[int] = []
        self._free_until = self._limit.tokens
        self._count = 0  # the answer's length at the latest `mask`
        self._preloading = False

    def is_free(self, count: int) -> bool:
        """Returns whether an answer of `count` tokens needs no mask for its next token."""
        return not self._others and count < self._free_until

    def expect(self, tokens: list[int], start: int, drafts: list[int]) -> None:
        if self._others:
            self._others.expect(tokens, start, drafts)
        if not self._preloading and len(tokens) - start + _PRELOAD_TOKENS >= self._free_until:
            self._preloading = True
            self._outbox.sandbox.start()
        if self._ask(tokens, start):
            self._outbox.renew_patience()

    def _ask(self, tokens: list[int], start: int) -> _Judging | None:
        """Returns the job for the verdict after these tokens, or None if the next token is surely free."""
        count, job = len(tokens) - start, self._job
        if count < self._free_until:
            return None
        if not job or (job.done and not job.error and job.count != count):
            self._answer += tokens[start + len(self._answer) :]
            self._job = job = _Judging(self._account, self._place, self._limit, self._answer)
            self._outbox.unsent[job] = None
        return job

    def mask(self, tokens: list[int], start: int) -> bytes | None:
        self._count, forced = len(tokens) - start, None
        if job := self._ask(tokens, start):
            if not self._outbox.has_ended(job):
                return None
            if job.count != self._count:  # the job was for a shorter answer, and has only just ended
                return self.mask(tokens, start)
            self._free_until, forced = job.verdict
        too_early = self._count < self._params.min_tokens and forced in self._params.stop_token_ids
        if forced is not None and not too_early:
            byte, bit = forced >> 3, 1 << (forced & 7)
            grammatical = self._grammar.mask(tokens, start) if self._grammar else b""
            if grammatical is None:
                return None
            if not grammatical or grammatical[byte] & bit:
                return (bytes(byte) + bytes([bit])).ljust(self._mask_bytes, b"\0")
        return self._others.mask(tokens, start) if self._others else b""

    def masks_after(self, drafts: list[int]) -> list[bytes]:
        drafts = drafts[: max(0, self._free_until - self._count - 1)]
        return self._others.masks_after(drafts) if self._others and drafts else [b""] * len(drafts)

    def close(self) -> None:
        if self._others:
            self._others.close()
        if self._job:
            self._outbox.drop(self._job)
