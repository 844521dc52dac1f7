"""Chooses how many rows each sequence gets in a step.

Every decoding sequence gets one. The time that the step has to spare then goes to the streams' drafts, and to
chunks of prompts, with the tower's work on their images. The same step may hold all of these.
"""

import math

from disagg.errors import GrammarError
from disagg.peer.phases import Phase
from disagg.protocol.costs import SMALLEST_SHARE, Costs
from disagg.protocol.messages import PrefillBudget
from disagg.protocol.peers import WorkerInfo
from disagg.worker.engine.drafting import Drafting
from disagg.worker.engine.embeddings import Embeddings
from disagg.worker.engine.plan import Plan
from disagg.worker.engine.scheduler import Scheduler
from disagg.worker.engine.sequence import Sequence

# Drafts may lengthen a step that prefills a full chunk by this share. Such steps are long, so each draft
# saves its stream much.
_UNPACED_DRAFT_SHARE = 1 / 8


class Batcher:
    def __init__(
        self, scheduler: Scheduler, info: WorkerInfo, drafting: Drafting, embeddings: Embeddings
    ) -> None:
        self._scheduler, self._info, self._drafting = scheduler, info, drafting
        self._embeddings = embeddings
        self._short_first = False

    def plan(self, costs: Costs, budget: PrefillBudget, speed: float) -> Plan:
        """Returns the next step's plan, and admits the waiting sequences that fit."""
        self._scheduler.free_a_slot()
        self._scheduler.blocked = None
        self._scheduler.admit_elders()
        plan = Plan(speed)
        prompts = self._add_decoding(plan)
        self._alternate_short_prompts(prompts)

        context = plan.step.streams.context + sum(seq.scheduled for seq in plan.inputs)
        slack = costs.slack(len(plan), context, budget.target, speed)
        paced = budget.enabled and (len(plan) > 0 or budget.expecting)
        # An image can take as long as many chunks. So the tower's work is limited to keep the streams' gap
        # between tokens, even when chunks are not paced.
        tower_seconds = min(self._info.chunk * costs.token, slack if plan else math.inf)
        if not self._has_prompt(plan, prompts):
            self._drafting.add(plan, costs, slack)
        elif paced:
            slack -= self._drafting.add(plan, costs, slack / 2)
            self._add_chunks(plan, prompts, costs, slack, tower_seconds)
        else:
            prefill = self._full_chunk_seconds(prompts, costs)
            self._drafting.add(plan, costs, max(slack, prefill * _UNPACED_DRAFT_SHARE), beside=prefill)
            self._add_chunks(plan, prompts, costs, math.inf, tower_seconds)
        self._embeddings.drop_abandoned(plan)
        plan.list_growth()
        return plan

    def all_need_masks(self) -> bool:
        """Returns whether every running sequence is a stream whose next draw needs a mask.

        None of them can run ahead. Planning beside a step in flight would only split them between two steps.
        """
        return all(
            seq.streaming
            and seq.constraint
            and not seq.constraint.is_free(seq.scheduled + 1 - seq.num_prompt)
            for seq in self._scheduler.running
            if seq.phase is Phase.RUNNING
        )

    def _add_decoding(self, plan: Plan) -> list[Sequence]:
        """Adds a row for each sequence that has one token of text to compute, and returns those with more.

        It makes room for them all, oldest first. A sequence that lacks room or its mask sits the step out.
        A stream keeps its place meanwhile, or the runner would swap it for another sequence at every step.
        """
        scheduler, free, running = self._scheduler, self._info.max_num_seqs, Phase.RUNNING
        streams: list[Sequence] = []
        prompts: list[Sequence] = []
        for seq in list(scheduler.running):
            if not free:
                break
            if seq.phase is not running:
                continue
            if seq.streaming:
                if (seq.scheduled < seq.room and not seq.constraint) or self._prepare_stream(plan, seq):
                    streams.append(seq)
                free -= seq.phase is running  # a grammar that fails has ended it
            elif seq.scheduled >= len(seq.tokens) or seq.awaits_snapshot or not scheduler.grow(seq):
                continue
            elif seq.scheduled + 1 < len(seq.tokens) or (seq.images and seq.scheduled < seq.images.end):
                prompts.append(seq)
                free -= 1
            elif (mask := self._mask(seq)) is not None:
                plan.add_input(seq, 1, mask)
                free -= 1
        plan.add_streams(streams)
        return prompts

    def _prepare_stream(self, plan: Plan, seq: Sequence) -> bool:
        """Gets a stream the mask and the room for its next row. Returns whether it could."""
        if (mask := self._mask(seq)) is None:
            return False
        if seq.scheduled >= seq.room:
            if seq.scheduled >= seq.limit or seq.awaits_snapshot or seq.scoring:
                return False  # the step in flight ends the answer, or has a result that must be read first
            if not self._scheduler.grow_stream(seq):
                return False
            plan.grown[seq] = None
        if mask:
            plan.step.streams.masks[seq.id] = [mask]
        return True

    def _add_chunks(
        self, plan: Plan, prompts: list[Sequence], costs: Costs, seconds: float, tower_seconds: float
    ) -> None:
        """Adds chunks of prompts, within the step's tokens and its spare `seconds`.

        The tower may take `tower_seconds` of those seconds. So that no prompt starves, the first prompt that
        can advance always gets a chunk of the smallest size, or as much time in the tower as that chunk
        takes.
        """
        tokens, max_draws = self._info.chunk, self._info.max_num_seqs
        min_tokens = max(math.ceil(tokens * SMALLEST_SHARE), self._info.chunk_alignment)
        while tokens > 0 and max_draws > 0 and (min_tokens or seconds > costs.token):
            if not self._has_prompt(plan, prompts):
                return
            seq = prompts.pop(0)
            token_seconds = costs.prefill_token(seq.scheduled)
            fixed_seconds = costs.sequence + costs.context * seq.scheduled
            smallest = min_tokens and max(min_tokens, self._inseparable(seq))
            affordable = max(smallest, (seconds - fixed_seconds) / token_seconds)
            count = self._chunk_size(seq, int(min(tokens, affordable)))
            if count < 1:
                return
            if seq.images:
                end = seq.scheduled + count
                allowed = max(min(seconds, tower_seconds), min_tokens * costs.token)
                if spent := self._embeddings.encode(plan, seq, end, allowed, insist=min_tokens > 0):
                    seconds -= spent
                    tower_seconds -= spent
                    min_tokens = 0
                    affordable = max(0, (seconds - fixed_seconds) / token_seconds)
                ready = self._embeddings.ready_until(seq, end) - seq.scheduled
                if (count := self._chunk_size(seq, int(min(ready, affordable)))) < 1:
                    continue
                self._embeddings.read(plan, seq, seq.scheduled + count)
            seconds -= fixed_seconds
            draws = seq.scheduled + count == len(seq.tokens)
            if (mask := self._mask(seq) if draws else b"") is None:
                continue
            plan.add_input(seq, count, mask)
            max_draws -= len(seq.samples) if draws else 0  # a shared prompt draws for each of its samples
            tokens -= count
            seconds -= count * token_seconds
            min_tokens = 0

    def _full_chunk_seconds(self, prompts: list[Sequence], costs: Costs) -> float:
        """Returns about how long these prompts will take of a step that has no limit on its time."""
        tokens = sum(len(seq.tokens) - seq.scheduled for seq in prompts)
        return min(tokens, self._info.chunk) * costs.prefill_token(prompts[0].scheduled)

    def _has_prompt(self, plan: Plan, prompts: list[Sequence]) -> bool:
        """Returns whether the step can take a prompt. If `prompts` is empty, it admits one into it."""
        if len(plan) >= self._info.max_num_seqs:
            return False
        while not prompts and (seq := self._scheduler.admit(Phase.WAITING, Phase.WAITING_TO_PULL)):
            if seq.phase is Phase.RUNNING:
                prompts.append(seq)
        return bool(prompts)

    def _inseparable(self, seq: Sequence) -> int:
        """Returns how many tokens are left of the bidirectional image that a sequence is at, or else 0."""
        image = seq.images.at(seq.scheduled) if seq.images and self._embeddings.tower.bidirectional else None
        return image.end - seq.scheduled if image else 0

    def _chunk_size(self, seq: Sequence, budget: int) -> int:
        """Returns how many tokens to compute next, up to `budget`: less than 1 if no chunk fits it.

        A chunk stops at a wanted snapshot and, with two forms, at the prompt's end. If the budget cuts a
        prompt's chunk short, the chunk ends at a multiple of the alignment, and before a bidirectional image
        that it would split.
        """
        start, end = seq.scheduled, seq.allocation.next_snapshot or len(seq.tokens)
        chunked = self._info.two_forms and start < seq.num_prompt
        if chunked:
            end = min(end, seq.num_prompt)
        if end > start + budget:
            end = start + budget
            if chunked:
                end -= end % self._info.chunk_alignment
        if seq.images and self._embeddings.tower.bidirectional and (split := seq.images.at(end)):
            end = split.start
        return end - start

    def _alternate_short_prompts(self, prompts: list[Sequence]) -> None:
        """Puts the prompts that fit one step first, in every other step while the oldest needs several.

        A prompt that waits for the tower counts as needing several.
        """
        chunk = self._info.chunk

        def is_long(seq: Sequence) -> bool:
            end = len(seq.tokens)
            return end - seq.scheduled > chunk or self._embeddings.ready_until(seq, end) < end

        self._short_first = not self._short_first and bool(prompts) and is_long(prompts[0])
        if self._short_first:
            while admitted := self._scheduler.admit(Phase.WAITING, max_uncached=chunk):
                prompts.append(admitted)
            prompts.sort(key=is_long)

    def _mask(self, seq: Sequence) -> bytes | None:
        """Returns the mask for a sequence's next draw: empty if any token will do, or None if not yet known.

        A mask depends on the last draw, and is made in a sandbox. A grammar that fails ends the sequence.
        """
        if not seq.constraint:
            return b""
        if seq.scheduled >= len(seq.tokens):  # a step in flight is still drawing
            return b"" if seq.constraint.is_free(seq.scheduled + 1 - seq.num_prompt) else None
        try:
            return seq.constraint.mask(seq.tokens, seq.num_prompt)
        except GrammarError as error:
            self._scheduler.refuse(seq, f"its grammar failed: {error}")
            return None
