"""Chooses a step's inputs: a token for each stream, then prefill chunks within the budget, or else drafts."""

import math

from disagg.errors import GrammarError
from disagg.peer.phases import Phase
from disagg.protocol.costs import SMALLEST_SHARE, Costs
from disagg.protocol.messages import PrefillBudget
from disagg.protocol.peers import WorkerInfo
from disagg.protocol.sampling_params import SamplingParams
from disagg.protocol.step import DRAFT_ROWS, Proposal, SampleRequest, SeqInput, SeqSetup
from disagg.worker.engine.drafting import Drafting
from disagg.worker.engine.scheduler import Scheduler
from disagg.worker.engine.sequence import Sample, Sequence

Planned = list[tuple[Sequence, SeqInput]]

_Masks = dict[Sequence, bytes | None]
_NOT_READY = b""
_WAITING = Phase.WAITING, Phase.WAITING_TO_PULL
# Once a step has given the proposer this many tokens, other sequences that it has yet to read must wait.
_CATCH_UP_TOKENS = 1 << 15


class Batcher:
    """Plans each step's inputs, and tracks which sequences the runner has been set up with."""

    def __init__(self, scheduler: Scheduler, info: WorkerInfo, drafting: Drafting | None) -> None:
        self._scheduler = scheduler
        self._drafting = drafting
        self._info = info
        self._capacity = info.capacity
        self.resident: dict[int, SamplingParams] = {}  # the sequences that the runner has been set up with
        self._released: list[int] = []
        self._short_first = False

    def plan(self, costs: Costs, budget: PrefillBudget, speed: float) -> Planned:
        """Returns the next step's sequences with their inputs, and admits waiting sequences that fit.

        `speed` is the worker's current number of cores, borrowed ones included, divided by its own.
        """
        scheduler, max_seqs = self._scheduler, self._info.max_num_seqs
        scheduler.blocked = None
        scheduler.admit_elders()
        streams, prompts = self._ready()
        self._alternate_short_prompts(prompts)
        if self._drafting and streams:
            while not prompts and len(streams) < max_seqs and (first := scheduler.admit(*_WAITING)):
                prompts += [first] if first.phase is Phase.RUNNING else []
            self._drafting.active = False
            if not prompts and (drafted := self._draft(self._drafting, streams, costs, budget, speed)):
                return drafted
        planned = [(seq, self._schedule(seq, 1, mask)) for seq, mask in streams.items()]
        seconds = math.inf
        if budget.enabled and (planned or budget.expecting):
            seconds = costs.slack(
                len(planned), sum(seq.scheduled for seq, _ in planned), budget.target, speed
            )
        tokens = self._info.chunk
        min_tokens = max(math.ceil(tokens * SMALLEST_SHARE), self._info.chunk_alignment)
        draws = 0  # the prompts' draws in this step: a shared prompt draws once for each of its samples
        while (
            len(planned) < max_seqs
            and draws < max_seqs
            and tokens > 0
            and (min_tokens or seconds > costs.token)
        ):
            prompt = prompts.pop(0) if prompts else scheduler.admit(*_WAITING)
            if prompt is None:
                break
            if prompt.phase is Phase.RECEIVING:
                continue
            token_seconds = costs.prefill_token(prompt.scheduled)
            seconds -= costs.sequence + costs.context * prompt.scheduled
            affordable = int(min(tokens, max(min_tokens, seconds / token_seconds)))
            count = self._chunk_size(prompt, affordable)
            if count < 1:
                break
            mask = None
            if prompt.scheduled + count == len(prompt.tokens) and (mask := self._mask(prompt)) == _NOT_READY:
                continue
            planned.append((prompt, item := self._schedule(prompt, count, mask)))
            draws += len(prompt.samples) if item.end == len(prompt.tokens) else 0
            tokens, seconds, min_tokens = tokens - count, seconds - count * token_seconds, 0
        return planned

    def _chunk_size(self, seq: Sequence, budget: int) -> int:
        """Returns how many tokens to compute next, up to `budget`: less than 1 if no chunk fits it.

        A chunk stops at a wanted snapshot and, with two forms, at the prompt's end. If the budget cuts a
        prompt's chunk short, the chunk ends at a multiple of the alignment.
        """
        start, end = seq.scheduled, seq.allocation.next_snapshot or len(seq.tokens)
        chunked = self._info.two_forms and start < seq.num_prompt
        if chunked:
            end = min(end, seq.num_prompt)
        if end > start + budget:
            end = start + budget
            if chunked:
                end -= end % self._info.chunk_alignment
        return end - start

    def _alternate_short_prompts(self, prompts: list[Sequence]) -> None:
        """Puts the prompts that fit one step first, in every other step while the oldest needs several."""
        chunk = self._info.chunk

        def is_long(seq: Sequence) -> bool:
            return len(seq.tokens) - seq.scheduled > chunk

        self._short_first = not self._short_first and bool(prompts) and is_long(prompts[0])
        if self._short_first:
            while admitted := self._scheduler.admit(Phase.WAITING, max_uncached=chunk):
                prompts.append(admitted)
            prompts.sort(key=is_long)

    def take_released(self, planned: Planned) -> list[int]:
        """Returns the ids of the sequences that the runner must forget before this step.

        The runner keeps at most `max_num_seqs` sequences.
        """
        self._forget_freed()
        if len(self.resident) > self._info.max_num_seqs:
            self._forget(self.resident.keys() - {seq.id for seq, _ in planned})
        released, self._released = self._released, []
        return released

    def share_params(self, planned: Planned) -> None:
        """Replaces a new `SeqSetup`'s parameters and prompt with the id of a sequence that has the same.

        That sequence must be one that the runner keeps. So call this after `take_released`, since a released
        sequence has nothing to share.
        """
        if not (new := {seq.id: item.setup for seq, item in planned if item.setup}):
            return
        holders = {id(params): each for each, params in self.resident.items() if each not in new}
        for sequence, setup in new.items():
            if (holder := holders.setdefault(id(setup.params), sequence)) != sequence:
                setup.params, setup.history = holder, setup.history[setup.num_prompt :]

    def _forget_freed(self) -> None:
        self._forget(self.resident.keys() & self._scheduler.freed)
        self._scheduler.freed.clear()

    def _forget(self, sequences: set[int]) -> None:
        for sequence in sequences:
            del self.resident[sequence]
        self._released += sequences

    def _ready(self) -> tuple[_Masks, list[Sequence]]:
        """Returns the streams, with their masks, and the prompts that can run, after making room for them.

        A stream is a running sequence with one token to compute. A prompt has more.
        """
        streams: _Masks = {}
        prompts: list[Sequence] = []
        grow, max_seqs, running = self._scheduler.grow, self._info.max_num_seqs, Phase.RUNNING
        for seq in list(self._scheduler.running):
            if len(streams) + len(prompts) == max_seqs:
                break
            # The recurrent state must stay at a snapshot's position until the snapshot has been taken.
            if seq.phase is not running or (
                seq.steps_in_flight and seq.scheduled == seq.allocation.next_snapshot
            ):
                continue
            pending = len(seq.tokens) - seq.scheduled
            if pending > 1:
                if grow(seq, ahead=False):
                    prompts.append(seq)
            elif (pending == 1 or self._can_run_ahead(seq)) and grow(seq, ahead=not pending):
                mask = self._mask(seq)
                if mask != _NOT_READY:
                    streams[seq] = mask
        return streams, prompts

    def _draft(
        self, drafting: Drafting, streams: _Masks, costs: Costs, budget: PrefillBudget, speed: float
    ) -> Planned:
        """Schedules the streams with their drafts.

        Returns an empty list if the batch is too large for any.
        """
        slack = costs.slack(len(streams), sum(seq.scheduled for seq in streams), budget.target, speed)
        counts = drafting.plan([*streams], self._draft_room, costs, slack)
        planned: Planned = []
        given = 0  # the tokens that this step gives the proposer to read
        for (seq, mask), (verified, wanted) in zip(streams.items(), counts, strict=False):
            unread = len(seq.tokens) - seq.proposed_from * (seq.id in self.resident)
            asked = wanted if given < _CATCH_UP_TOKENS or unread <= DRAFT_ROWS else 0
            if not (verified + asked and self._scheduler.reserve(seq, verified + asked)):
                planned.append((seq, self._schedule(seq, 1, mask)))
                continue
            # Drafts are cut before a stop token, which must be drawn: a grammar could not roll it back.
            stops = [at for at, token in enumerate(seq.drafts) if token in seq.params.stop_token_ids]
            drafts = seq.drafts[: min([verified, *stops])]
            masks = seq.constraint.masks_after(drafts) if seq.constraint else [None] * len(drafts)
            item = self._schedule(seq, 1, mask, ahead=len(masks) + asked)
            for row, (token, after) in enumerate(zip(drafts, masks, strict=False), 1):
                item.tokens.append(token)
                item.requests += seq.draws(row, after or None)
            item.drafts = len(masks)
            seq.scheduled = item.end
            if asked:
                item.proposal = Proposal(
                    asked, seq.tokens[seq.proposed_from :], slack / speed, seq.params.cache_salt
                )
                seq.proposed_from, given = len(seq.tokens), given + unread
            planned.append((seq, item))
        return planned

    def _draft_room(self, seq: Sequence) -> int:
        """Returns how many positions after a sequence's last token may hold drafts.

        Drafts stop short of the token limit, since only a step's last draw may end a sequence.
        """
        if type(seq) is not Sample or seq.hands_off or seq.scoring or seq.steps_in_flight:
            return 0
        if seq.allocation.next_snapshot or (self._info.two_forms and not seq.has_output):
            return 0
        limit = seq.num_prompt + seq.params.max_tokens - 1 if seq.params.max_tokens else self._capacity
        return min(limit, self._capacity) - len(seq.tokens)

    def _mask(self, seq: Sequence) -> bytes | None:
        """Returns the mask for a sequence's next draw, None if any token will do, or `_NOT_READY`.

        While the sandbox makes the mask, steps go on without the sequence. If its grammar fails, the sequence
        is ended.
        """
        if not seq.constraint:
            return None
        try:
            mask = seq.constraint.mask(seq.tokens, seq.num_prompt)
        except GrammarError as error:
            self._scheduler.refuse(seq, f"its grammar failed: {error}")
            return _NOT_READY
        return _NOT_READY if mask is None else mask or None

    def _can_run_ahead(self, seq: Sequence) -> bool:
        """Returns whether the next step may compute the token that the running step is still drawing."""
        length = len(seq.tokens)
        last = length + 1 - seq.num_prompt == seq.params.max_tokens or length == self._capacity
        stays = type(seq) is Sample and not (seq.hands_off or last)
        free = not seq.constraint or seq.constraint.is_free(length + 1 - seq.num_prompt)
        return seq.scheduled == length and stays and free and not seq.scoring

    def _schedule(self, seq: Sequence, count: int, mask: bytes | None, ahead: int = 0) -> SeqInput:
        """Returns the input for a sequence's next `count` tokens, and counts them as scheduled.

        The input also lists the pages of `ahead` further positions.
        """
        start, end = seq.scheduled, seq.scheduled + count
        requests = seq.draws(count - 1, mask) if end >= len(seq.tokens) else []
        if start < seq.num_prompt and seq.scoring:
            requests[:0] = [
                SampleRequest(row, token=token) for row, token in enumerate(seq.tokens[start + 1 : end + 1])
            ]
        if self._scheduler.freed:
            self._forget_freed()
        setup, listed_from = None, start
        if seq.id not in self.resident:
            self.resident[seq.id] = seq.params
            history = list(seq.tokens) if seq.params.penalized else []
            setup, listed_from = SeqSetup(seq.params, seq.num_prompt, history), 0
            seq.proposed_from = 0
        seq.scheduled = end
        seq.steps_in_flight += 1
        allocation = seq.allocation
        pages = allocation.pages_between(listed_from, end + ahead)
        following = seq.tokens[end] if end < len(seq.tokens) else None
        item = SeqInput(
            seq.id, start, seq.tokens[start:end], pages, allocation.slot, requests, setup, following
        )
        if self._info.windows:
            item.windows = allocation.windows_between(listed_from, end + ahead)
        return item
