"""A worker's side of its samples' grammars. The matchers live in a sandbox, and only masks come back."""

import functools
import hashlib
import itertools
import weakref
from collections.abc import Callable

from disagg.checkpoint.hub import Checkpoint
from disagg.protocol.sampling_params import SamplingParams
from disagg.sandbox.forks import Fork
from disagg.sandbox.inside import Budget, Outcome
from disagg.sandbox.lanes import Account, Sandbox
from disagg.text.grammar.bans import Bans, BanTable, without
from disagg.text.grammar.matching import Advance, Matchers
from disagg.text.grammar.pending import MAX_WAIT, Outbox, Pending, Place
from disagg.text.grammar.thinking import ThinkingBudget

# The last budget is larger than a front end's, so that a grammar which compiled there compiles in a worker.
BUDGETS = (
    Budget(0.05, 64 << 20),
    Budget(0.1, 128 << 20),
    Budget(0.25, 128 << 20),
    Budget(4.0, 288 << 20, niceness=5),
)
# Long answers are slow to replay, so they move to a lane whose fork no new grammar can end.
_FIRST_LANE, _PROVEN_LANE, _SLOW_LANE = 0, 1, 2
_MASKS_TO_PROVE = 64
_QUICK_SECONDS = 0.004  # a step waits only for the samples whose last masks took less
_SLOW_STEP_SECONDS = 0.1  # a request whose masks for one step usually take longer moves to the slow lane
_DECAY = 0.9  # the decay of the moving average of a request's mask times
_EARLY_STARTS = 64  # with up to this many requests, a new one is compiled before its first mask is needed
_TOKENS_AT_ONCE = 8192
_MAX_REMEMBERED = 4096  # how many slow grammars have their lane remembered


class _Request:
    """The state that the samples of a request share: its grammar, its account and the cost of its masks."""

    def __init__(self, params: SamplingParams) -> None:
        self.params, self.account = params, Account()
        self.grammar = (params.structured_outputs and params.structured_outputs.grammar) or ""
        self.digest = hashlib.blake2b(self.grammar.encode()).digest()
        self.samples = 0  # how many of the request's samples have not ended
        self.compiled = False
        self._mask_seconds = 0.0  # an exponential moving average

    @property
    def step_seconds(self) -> float:
        """The usual time to make one mask for every sample of the request."""
        return self._mask_seconds * self.samples

    def note(self, seconds: float, made: int) -> None:
        """Records the time that a sample's mask number `made` took, and chooses the request's lane."""
        self._mask_seconds = _DECAY * self._mask_seconds + (1 - _DECAY) * seconds
        if self.step_seconds > _SLOW_STEP_SECONDS:
            self.account.lane = max(self.account.lane, _SLOW_LANE)
        elif made == _MASKS_TO_PROVE:
            self.account.lane = max(self.account.lane, _PROVEN_LANE)


class Constraints(Outbox):
    """Makes a worker's constraints. `wake` is called, on any thread, when a mask may have become ready."""

    def __init__(self, checkpoint: Checkpoint, vocab_size: int, wake: Callable[[], None]) -> None:
        super().__init__(Sandbox(functools.partial(Matchers, checkpoint), BUDGETS, [_PROVEN_LANE], wake))
        self._vocab_size = vocab_size
        self._requests: weakref.WeakValueDictionary[int, _Request] = weakref.WeakValueDictionary()
        self._tables: weakref.WeakValueDictionary[int, BanTable] = weakref.WeakValueDictionary()
        self._lanes: dict[bytes, int] = {}  # by digest, the lane in which each slow grammar compiled

    def __call__(self, params: SamplingParams) -> "Constraint | Bans | ThinkingBudget":
        """Returns a new sample's constraint.

        The samples of a request have one `params` object, whose identity is the key to the state that they
        share.
        """
        grammar = self._grammar(params) if params.structured_outputs else None
        inner: Constraint | Bans | None = grammar
        if params.allowed_token_ids or params.bad_words:
            table = self._tables.get(id(params)) or BanTable(params, self._vocab_size)
            inner = Bans(self._tables.setdefault(id(params), table), grammar)
        if params.reasoning_limit:
            return ThinkingBudget(params, inner, grammar, self._vocab_size, self)
        assert inner
        return inner

    def _grammar(self, params: SamplingParams) -> "Constraint":
        if request := self._requests.get(id(params)):
            return Constraint(request, self)
        request = self._requests[id(params)] = _Request(params)
        request.account.lane = self._lanes.get(request.digest, _FIRST_LANE)
        constraint = Constraint(request, self)
        if len(self._requests) <= _EARLY_STARTS:
            constraint.expect([], 0, [])
            self.sandbox.submit([self.unsent.popitem()[0]])
        return constraint

    def remember_lane(self, request: _Request) -> None:
        """Records the lane in which a slow grammar compiled.

        The grammar's later requests start there, so that they kill no earlier lane's fork.
        """
        if request.account.lane >= _SLOW_LANE:
            self._lanes[request.digest] = request.account.lane
            if len(self._lanes) > _MAX_REMEMBERED:
                del self._lanes[next(iter(self._lanes))]

    def close(self) -> None:
        self.sandbox.close()


class _Masks(Pending):
    """The job that makes the mask after an answer's first `count` tokens, and the masks after its drafts."""

    def __init__(self, constraint: "Constraint", count: int, drafts: list[int]) -> None:
        super().__init__(constraint.request.account, constraint.place)
        self._grammar, self._answer = constraint.request.grammar, constraint.answer
        self.count, self.drafts, self.expected_seconds = count, drafts, constraint.seconds
        self.quick = constraint.seconds < _QUICK_SECONDS and constraint.request.step_seconds < MAX_WAIT
        self.masks: list[bytes] = []
        self.seconds = 0.0

    def argument(self, fork: Fork) -> Advance:
        place = self.place
        place.enter(fork)
        end = min(self.count, place.consumed + _TOKENS_AT_ONCE)
        # A new matcher gets no drafts, since a draft's mask may be what ended the last fork.
        drafts = self.drafts if place.started and place.rewinds else []
        grammar, tokens = None if place.started else self._grammar, self._answer[place.consumed : end]
        return Advance(place.number, grammar, tokens, drafts if end == self.count else None)

    def finish(self, outcome: Outcome) -> bool:
        self.error, self.seconds = outcome.error, outcome.seconds
        if not self.error:
            consumed, self.masks, spoiled = outcome.value
            self.place.started = True
            self.place.consumed += consumed
            if spoiled:
                self.place.rewinds = False
                self.place.leave()
        self.done = bool(self.error or self.masks)
        return self.done


class Constraint:
    """One sample's position in its grammar, which gives its masks. It has at most one job in the sandbox."""

    def __init__(self, request: _Request, constraints: Constraints) -> None:
        self.request, self._constraints, self.place = request, constraints, Place()
        self.answer: list[int] = []
        self.seconds = 0.0  # the time that the sample's last masks took
        self._job: _Masks | None = None
        self._made = 0
        request.samples += 1

    def is_free(self, count: int) -> bool:
        """Returns whether an answer of `count` tokens needs no mask, which under a grammar it always does."""
        return False

    def expect(self, tokens: list[int], start: int, drafts: list[int]) -> None:
        """Queues the job for the masks that the next step will ask for, and lets that step wait for it."""
        self._constraints.renew_patience()
        self._ask(tokens, start, drafts)

    def _ask(self, tokens: list[int], start: int, drafts: list[int]) -> None:
        """Queues a job for the masks after `tokens`, unless the last job is pending, failed or has them."""
        job, request = self._job, self.request
        if job and (not job.done or job.error or job.count == len(tokens) - start):
            return
        if job:
            self._made += 1
            self.seconds = job.seconds if self._made > 1 else 0.0  # the first job's time included compiling
            if not (job.count or request.compiled):
                self._constraints.remember_lane(request)
            request.compiled = True
            request.note(self.seconds, self._made)
        self.answer += tokens[start + len(self.answer) :]
        # Drafts are cut before a stop token, which a matcher cannot roll back.
        stops = request.params.stop_token_ids
        self._job = _Masks(self, len(self.answer), [*itertools.takewhile(lambda t: t not in stops, drafts)])
        self._constraints.unsent[self._job] = None

    def mask(self, tokens: list[int], start: int) -> bytes | None:
        """Returns a bit for each token that may follow the answer `tokens[start:]`, or None until known."""
        self._ask(tokens, start, [])
        job = self._job
        assert job
        if not self._constraints.has_ended(job):
            return None
        if job.count != len(tokens) - start:  # the job was for a shorter answer, and has only just ended
            return self.mask(tokens, start)
        return self._unless_too_early(job.masks[0], job.count)

    def masks_after(self, drafts: list[int]) -> list[bytes]:
        """Returns the mask after each draft that `expect` was given, or after only the first few.

        Call `mask` first.
        """
        job = self._job
        assert job
        masks: list[bytes] = []
        for draft, expected, mask in zip(drafts, job.drafts, job.masks[1:], strict=False):
            if draft != expected:
                break
            masks.append(self._unless_too_early(mask, job.count + len(masks) + 1))
        return masks

    def close(self) -> None:
        self.request.samples -= 1
        if self._job:
            self._constraints.drop(self._job)

    def _unless_too_early(self, mask: bytes, count: int) -> bytes:
        """Returns the mask without the stop tokens before `min_tokens`, unless no other token is allowed."""
        params = self.request.params
        return (count < params.min_tokens and without(mask, params.stop_token_ids)) or mask
