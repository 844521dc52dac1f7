"""Drafts with a smaller model, which has a runner and a small cache of its own.

The draft model's cache is rebuilt from the tokens on whichever worker has the sequence, a little in each
step. So that cache is never handed off, and a worker that does not draft never runs the draft model.
"""

import math
import time
from dataclasses import dataclass

from cache_manager import KVCacheManager, KVPool, OutOfPages, PageAllocation
from disagg.protocol.sampling_params import SamplingParams
from disagg.protocol.speculation import DRAFT_CACHE_BYTES
from disagg.protocol.step import Choice, SampleRequest, SeqInput, SeqSetup, Step
from disagg.runner.residents import Resident
from disagg.runner.runner import Runner

SEQUENCES = 16  # the max sequences that get drafts in one step
CHUNK = 512  # the max tokens that the draft model catches up on in one step

_NEAR = 16  # a sequence gets drafts in this step if the draft cache lacks at most this many of its tokens
_GREEDY = SamplingParams(temperature=0, logprobs=0)


@dataclass
class _Follower:
    """The draft model's copy of one sequence."""

    salt: str
    tokens: list[int]  # the sequence's tokens as of its latest drafts, within the draft model's vocabulary
    allocation: PageAllocation | None = None
    verified: int = 0  # how many of the allocation's first tokens are the sequence's own, and not drafts


class DraftModel:
    def __init__(self, runner: Runner, vocab_size: int, confidence: float) -> None:
        """Gives `runner`, the draft model's, a pool. `vocab_size` is the target model's.

        Drafting stops after a token whose probability under the draft model is below `confidence`.
        """
        self._runner, self._vocab_size, self._confidence = runner, vocab_size, confidence
        layout, longest = runner.layout, runner.max_model_len
        pages, slots, *window_pages = layout.split(
            DRAFT_CACHE_BYTES, tokens_per_sequence=4096, max_slots=3 * SEQUENCES, chunk=CHUNK
        )
        pages, *window_pages = (
            min(n, SEQUENCES * layout.groups.pages_for(longest)) for n in (pages, *window_pages)
        )
        runner.attach(KVPool(layout, pages, slots, *window_pages, device=runner.kernels.device))
        windows = dict(zip(layout.groups.windows, window_pages, strict=True))
        self._manager = KVCacheManager(pages, layout.page_size, slots, windows=windows, max_chunk=CHUNK)
        self._followers: dict[Resident, _Follower] = {}
        self._token_seconds = math.inf  # the time per token of the latest catch-up
        self._caught_up = False  # whether the latest step caught up; catching up and drafting alternate

    def forget(self, resident: Resident) -> None:
        follower = self._followers.pop(resident, None)
        if follower and follower.allocation:
            follower.allocation.publish()
            follower.allocation.release()

    def propose(self, asked: dict[Resident, int], seconds: float) -> dict[Resident, list[int]]:
        proposed: dict[Resident, list[int]] = {}
        near: list[tuple[PageAllocation, list[int], int]] = []
        behind = None
        for resident, count in asked.items():
            if len(near) == SEQUENCES or resident.length + 1 + count > self._runner.max_model_len:
                continue
            if not (follower := self._followers.get(resident)):
                if behind and resident.length > CHUNK:  # a step catches up on only one long history
                    continue
                follower = _Follower(resident.salt, [*map(self._known, resident.prompt)])
                self._followers[resident] = follower
            follower.tokens += map(self._known, resident.output[len(follower.tokens) - resident.num_prompt :])
            try:
                allocation = self._follow(follower)
            except OutOfPages:
                continue
            if len(follower.tokens) - allocation.num_computed <= _NEAR:
                near.append((allocation, proposed.setdefault(resident, []), count))
            elif behind is None:
                behind = allocation
        self._caught_up = bool(behind) and not (near and self._caught_up)
        if behind and self._caught_up:
            self._catch_up(behind, seconds)
        elif near:
            self._draft(near)
        return proposed

    def _known(self, token: int) -> int:
        """Clamps a token to the draft model's vocabulary, which may be padded less than the target's."""
        return min(token, self._runner.model.vocab_size - 1)

    def _follow(self, follower: _Follower) -> PageAllocation:
        """Makes the follower's allocation hold its tokens, and returns it.

        The cache of drafts that were accepted is kept. The last token is always left to compute, since the
        first draft needs its logits.
        """
        tokens = follower.tokens
        if (allocation := follower.allocation) is None:
            follower.allocation = allocation = self._manager.acquire(tokens, salt=follower.salt)
        else:
            if self._manager.groups.windows:  # a window's unpublished pages are lost as it slides
                allocation.publish(snapshot=False)
            same, limit = follower.verified, min(len(allocation.tokens), len(tokens) - 1)
            while same < limit and allocation.tokens[same] == tokens[same]:
                same += 1
            allocation.pop_n(len(allocation.tokens) - same)
            follower.verified = same
            allocation.extend(tokens[same:])
        follower.verified = len(tokens)
        allocation.slide_windows(min(len(tokens), allocation.num_computed + CHUNK))
        return allocation

    def _catch_up(self, allocation: PageAllocation, seconds: float) -> None:
        """Computes about `seconds`' worth of an allocation's uncomputed tokens, but never its last."""
        count = int(min(CHUNK, max(_NEAR, seconds / self._token_seconds)))
        count, began = min(count, len(allocation.tokens) - allocation.num_computed - 1), time.perf_counter()
        self._run([allocation], count)
        self._token_seconds = (time.perf_counter() - began) / count

    def _draft(self, going: list[tuple[PageAllocation, list[int], int]]) -> None:
        """Appends drafts to the list in each (allocation, drafts, max count), one in each forward pass.

        A draft model with state or windows drafts on a fork, since its cache cannot be rolled back.
        """
        forks: list[PageAllocation] = []
        while going:
            choices, current, going = self._run([each[0] for each in going]), going, []
            for (allocation, drafts, count), choice in zip(current, choices, strict=True):
                if choice.token >= self._vocab_size:
                    continue
                drafts.append(choice.token)
                if len(drafts) == count or math.exp(choice.logprob or 0) < self._confidence:
                    continue
                try:
                    ahead = allocation
                    if len(drafts) == 1 and not self._manager.groups.resumes_anywhere:
                        forks.append(ahead := allocation.fork())
                    ahead.extend([choice.token])
                except OutOfPages:
                    continue
                going.append((ahead, drafts, count))
        for fork in forks:
            fork.release()

    def _run(self, allocations: list[PageAllocation], count: int | None = None) -> list[Choice]:
        """Runs one step of the draft model, which computes `count` more tokens of each allocation.

        Without `count`, the step computes all their remaining tokens, and returns the next token of each.
        """
        inputs = []
        for number, allocation in enumerate(allocations):
            start = allocation.num_computed
            tokens = allocation.tokens[start:][:count]
            end = start + len(tokens)
            pages, windows = allocation.pages_between(0, end), allocation.windows_between(0, end)
            requests = [] if count else [SampleRequest(len(tokens) - 1)]
            # A catch-up is declared a prompt, since the kernels' chunked form is quickest.
            setup = SeqSetup(_GREEDY, start + (count or 0))
            inputs.append(
                SeqInput(number, start, tokens, pages, allocation.slot, requests, setup, windows=windows)
            )
            allocation.mark_computed(end)
        outputs = self._runner.launch(Step(inputs, self._manager.take_copies().by_group))()
        return [choice for output in outputs for choice in output.drawn]
