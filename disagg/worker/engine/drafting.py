"""Decides how many drafts each stream verifies in a step, and how many it asks the proposer for.

The aim is the most tokens a second for the whole batch. A draft may add a token, and always adds time.

The cost. `Costs` predicts the seconds of a step without drafts. Verifying a draft adds one row to the step,
and asking for a draft adds the proposer's time too. `_DraftCosts` holds those two costs for each range of
batch sizes (1, 2-3, 4-7, ...), since a row is cheap only while the step is bound by reading the weights.

The gain. Each sequence has an acceptance rate p: the probability that a draft is right if those before it
are. Its nth draft therefore adds p ** n tokens on average. A sequence with little history is assumed to be
near the worker's own rate for first drafts.

The choice. A step without drafts yields one token for each stream. Drafts are added to it, the likeliest
first, for as long as each raises the expected tokens by a larger share than it raises the seconds (by a
margin), and the step stays within the target token gap and `DRAFT_ROWS` rows. `add` chooses twice: which
drafts from the last step to verify now, at the cost of a row, and how many to ask for, at the cost of a row
and of proposing. With `tune` off, costs and the target are ignored.

Running ahead. On a GPU a step is planned while the one before it is still proposing. Its drafts are then
`PROPOSED`: the engine reserves their rows unseen, and learns a step later how many were kept. A draft that
the proposer then lacks has wasted its row, so it counts as a miss.

What is learned. Drafts are compared with the tokens that were really drawn, so even an unverified first draft
updates the acceptance rates. A step's time in the proposer updates the cost of proposing. The rest of its
time, against the prediction, updates the cost of a row. One timing cannot tell that cost from the cost of the
step itself, so `Costs` learns nothing from a step in which drafts weigh much, and after a run of such steps
one step verifies no drafts.

What fades. Older drafts count for less at each step, so the rates follow the text. A cost that was once
measured too high would stop all drafts, and so never be measured again. Hence the cost of proposing decays
towards zero, and in steps without drafts the cost of a row decays down to its first estimate.
"""

import heapq
import itertools
import math
from dataclasses import dataclass, field
from functools import partial

from disagg.protocol.costs import Costs
from disagg.protocol.speculation import Speculation
from disagg.protocol.step import DRAFT_ROWS, PROPOSED, SeqOutput, Step
from disagg.worker.engine.plan import Plan
from disagg.worker.engine.scheduler import Scheduler
from disagg.worker.engine.sequence import Sequence

# The acceptance rate that a worker assumes before it has seen any draft.
_PRIOR_ACCEPTANCE_RATE = 0.6
# The weight that a sequence's earlier drafts keep at each step. Its rate reflects about the last 7 steps,
# since a text soon changes between predictable and not.
_SEQUENCE_RATE_DECAY = 0.85
# The same for the worker's rate: about 50 steps. It is the prior of every sequence, so it should be steady.
_WORKER_RATE_DECAY = 0.98
# If a draft would need a higher acceptance rate than this to pay for its row, the batch gets no drafts.
# Few would pay, and choosing them takes the host's time.
_MAX_BREAK_EVEN_RATE = 0.75
# A draft's share of tokens must be at least this many times its share of time, since both are estimates.
_MIN_GAIN_RATIO = 1.1
# In a batch, every stream pays for one stream's rejected draft. So there a draft whose expected gain (the
# probability that it is accepted) is below this must reach a higher ratio.
_LIKELY_GAIN = 0.6
# How steeply that ratio rises: by 0.5 for each 0.1 of expected gain below `_LIKELY_GAIN`.
_GAIN_RATIO_SLOPE = 5.0
# If a draft for every stream takes the proposer less than this share of a step, each stream asks for one more
# than would pay. That keeps the acceptance rates known even while no draft is verified.
_CHEAP_PROPOSER_SHARE = 0.01
# After this many steps in a row from which `Costs` could not learn, one step verifies no drafts.
_MAX_UNMEASURED_STEPS = 24
# How far one step moves a cost towards its measurement. Step times are noisy, so not all the way.
_LEARNING_RATE = 0.3
# The factor by which a cost decays at each step (by half in about 140), so that drafts are tried again.
_COST_DECAY = 0.995


@dataclass
class _DraftCosts:
    """What one draft costs in batches of one range of sizes."""

    row: float  # the cost of verifying a draft, as a share of what `Costs` gives for one more stream
    proposing: float = 0.0  # the proposer's seconds for each draft


@dataclass(slots=True)
class _Acceptance:
    """Decaying counts of the drafts that were compared with a drawn token, and of those that matched."""

    accepted: float = 0.0
    compared: float = 0.0

    def record(self, hits: list[bool], decay: float) -> None:
        """Multiplies the counts by `decay`, and then adds drafts: true for each that matched."""
        self.accepted, self.compared = decay * self.accepted + sum(hits), decay * self.compared + len(hits)

    def rate(self, prior: float) -> float:
        """Returns the acceptance rate: the probability that a draft is right if those before it are.

        The `prior` rate has the weight of two drafts.
        """
        return (self.accepted + 2 * prior) / (self.compared + 2)


@dataclass(slots=True)
class _Stream:
    """What the policy knows of one stream."""

    acceptance: _Acceptance = field(default_factory=_Acceptance)
    drafts: list[int] = field(default_factory=list)  # those that followed the last draw that has been read
    asked: int = 0  # how many drafts the stream's latest step asked for


class Drafting:
    """A worker's policy for drafts, with the costs and the acceptance rates that it has learned."""

    def __init__(self, speculation: Speculation | None, scheduler: Scheduler) -> None:
        self.drafted = self.accepted = 0
        self._scheduler = scheduler
        self._max_drafts = speculation.max_drafts if speculation else 0
        self._tune = speculation is not None and speculation.tune
        self._streams: dict[int, _Stream] = {}  # by sequence; dropped when a step sees no use for drafts
        self._first_drafts = _Acceptance()  # the record of all sequences' first drafts
        self._unmeasured_steps = 0  # steps in a row whose drafts hid the cost of a step without any
        self._draft_costs: dict[int, _DraftCosts] = {}

    def add(self, plan: Plan, costs: Costs, slack: float, beside: float = 0.0) -> float:
        """Adds drafts to a plan's streams, and asks for new ones. Returns the seconds that both will take.

        `slack` is the seconds that they may take. `beside` is the seconds that the step spends on prompts.
        """
        count, context = len(plan.streams), plan.step.streams.context
        if not (self._max_drafts and count):
            return 0.0
        per_draft, step = self._draft_costs_for(count, costs), costs.decode(count, context)
        row = per_draft.row * _row_seconds(costs, count, context)
        if count >= DRAFT_ROWS or (self._tune and row * count > _MAX_BREAK_EVEN_RATE * step):
            self._streams.clear()
            return 0.0
        records = [self._record_of(seq) for seq in plan.streams]
        worker_rate = self._first_drafts.rate(_PRIOR_ACCEPTANCE_RATE)
        rates = [record.acceptance.rate(worker_rate) for record in records]
        choose = partial(self._choose_counts, rates, seconds=step + beside, slack=slack)

        # First, which of the last step's drafts to verify.
        offered = list(map(_offered, plan.streams, records))
        verified = choose(list(map(len, offered)), draft_seconds=row)
        if self._tune and self._unmeasured_steps >= _MAX_UNMEASURED_STEPS:
            verified = [0] * count

        # Second, how many new drafts to ask for.
        rooms = (_room(seq) - used for seq, used in zip(plan.streams, verified, strict=True))
        limits = [min(self._max_drafts, room) for room in rooms]
        asked = choose(limits, draft_seconds=row + per_draft.proposing)
        if per_draft.proposing * count < _CHEAP_PROPOSER_SHARE * step:
            asked = [min(limit, paying + 1) for limit, paying in zip(limits, asked, strict=True)]

        for at, seq in enumerate(plan.streams):
            has_room = self._add_to_stream(plan, seq, offered[at][: verified[at]], asked[at])
            records[at].asked = asked[at] if has_room else 0
        streams = plan.step.streams
        streams.catch_up_seconds = slack / plan.speed
        return row * sum(map(len, streams.drafts.values())) + per_draft.proposing * sum(
            streams.asked.values()
        )

    def _record_of(self, seq: Sequence) -> _Stream:
        return self._streams.get(seq.id) or self._streams.setdefault(seq.id, _Stream())

    def _add_to_stream(self, plan: Plan, seq: Sequence, drafts: list[int], asked: int) -> bool:
        """Gives a stream rows for `drafts`, and asks for more. Returns false if there is no room for them."""
        streams, end = plan.step.streams, seq.scheduled + len(drafts) + asked
        if end > seq.room:
            if not self._scheduler.grow_if_free(seq, end):
                return False
            plan.grown[seq] = None
        if drafts and seq.constraint and drafts[0] != PROPOSED:
            masks = seq.constraint.masks_after(drafts)
            drafts = drafts[: len(masks)]
            streams.masks[seq.id] = streams.masks.get(seq.id, [b""]) + masks
        if drafts:
            streams.drafts[seq.id] = drafts
            seq.scheduled += len(drafts)
        if asked:
            streams.asked[seq.id] = asked
        return True

    def _draft_costs_for(self, streams: int, costs: Costs) -> _DraftCosts:
        if (size := streams.bit_length()) not in self._draft_costs:
            self._draft_costs[size] = _DraftCosts(_guess_row(costs, streams))
        return self._draft_costs[size]

    def _choose_counts(
        self, rates: list[float], limits: list[int], seconds: float, draft_seconds: float, slack: float
    ) -> list[int]:
        """Returns how many drafts pay for each stream, up to its limit, in a step that takes `seconds`.

        The likeliest drafts are taken first, while each adds a greater share of tokens than of time.
        """
        counts, tokens = [0] * len(limits), float(len(limits))
        slope = _GAIN_RATIO_SLOPE if len(limits) > 1 else 0.0
        next_drafts = [(-rates[at], at) for at, limit in enumerate(limits) if limit]  # the gains are negated
        heapq.heapify(next_drafts)
        for _ in range(DRAFT_ROWS - len(limits)):
            if not next_drafts:
                break
            gain, at = -next_drafts[0][0], next_drafts[0][1]
            min_ratio = _MIN_GAIN_RATIO + slope * max(0, _LIKELY_GAIN - gain)
            if self._tune and (draft_seconds > slack or gain / tokens < min_ratio * draft_seconds / seconds):
                break
            counts[at] += 1
            tokens, seconds, slack = tokens + gain, seconds + draft_seconds, slack - draft_seconds
            if counts[at] < limits[at]:
                heapq.heapreplace(next_drafts, (-gain * rates[at], at))
            else:
                heapq.heappop(next_drafts)
        return counts

    def take(self, plan: Plan, outputs: list[SeqOutput]) -> None:
        """Takes the results of a step's drafts. Call it before the sequences have taken their outputs."""
        streams = plan.step.streams
        for sequence in plan.step.released:
            self._streams.pop(sequence, None)
        if self._streams or streams.drafts:
            self._first_drafts.record([], _WORKER_RATE_DECAY)
            for seq, output in zip(plan.streams, outputs, strict=False):
                verified = len(streams.drafts.get(seq.id, ()))
                self._take_output(seq, verified, streams.asked.get(seq.id, 0), output)

    def learn(self, plan: Plan, outputs: list[SeqOutput], costs: Costs, seconds: float) -> float:
        """Updates the costs of drafts from a step that took `seconds`.

        Returns the seconds that the step would have taken without drafts, on the worker's own cores.
        """
        if not (self._max_drafts and plan.streams):
            return seconds * plan.speed
        proposing = proposed = 0.0
        for output in outputs if plan.step.streams.asked else ():
            proposing, proposed = proposing + output.draft_seconds, proposed + len(output.drafts)
        per_draft = self._draft_costs_for(len(plan.streams), costs)
        per_draft.proposing *= _COST_DECAY
        if proposed:
            measured = proposing * plan.speed / proposed
            known = per_draft.proposing or measured
            per_draft.proposing = known + _LEARNING_RATE * (min(measured, 2 * known) - known)
        return self._learn_row(
            plan.step, per_draft, costs, max(seconds - proposing, seconds / 10) * plan.speed
        )

    def _take_output(self, seq: Sequence, verified: int, asked: int, output: SeqOutput) -> None:
        """Takes back a stream's rejected rows, updates the acceptance rates, and keeps its new drafts.

        Its old drafts are compared with the drawn tokens, whether or not the step verified them.
        """
        accepted = len(output.drawn) - 1
        self.drafted += verified
        self.accepted += accepted
        seq.scheduled -= verified - accepted
        if record := self._streams.get(seq.id):
            hits = [draft == choice.token for draft, choice in zip(record.drafts, output.drawn, strict=False)]
            record.acceptance.record(hits, _SEQUENCE_RATE_DECAY)
            self._first_drafts.record(hits[:1], 1.0)
            missing = asked - len(output.drafts) if seq.steps_in_flight > 1 else 0
            record.drafts = output.drafts + [PROPOSED] * missing

    def _learn_row(self, step: Step, per_draft: _DraftCosts, costs: Costs, seconds: float) -> float:
        """Updates the cost of a row from a step's `seconds`, and returns what it would have taken without.

        If the drafts' rows are predicted to add over a tenth, the result is simply what `costs` predicts.
        """
        count = len(step.streams.sequences)
        if not (drafts := sum(map(len, step.streams.drafts.values()))):
            guess = _guess_row(costs, count)
            per_draft.row = min(per_draft.row, guess + (per_draft.row - guess) * _COST_DECAY)
            self._unmeasured_steps = 0
            return seconds
        plain = sum(costs.parts(step))
        extra = drafts * per_draft.row * _row_seconds(costs, count, step.streams.context)
        if step.inputs:  # the error may as well be the inputs', so it is left to `Costs`
            return seconds * plain / (plain + extra)
        # The error is clipped, so one stall teaches little. The more the drafts weigh in the step, the more
        # of the error is put down to their rows.
        error = math.log(min(max(seconds / (plain + extra), 0.5), 2.0))
        weight = min(2, 10 * extra / plain)
        per_draft.row = max(0.02, per_draft.row * math.exp(_LEARNING_RATE * error * weight))
        self._unmeasured_steps = self._unmeasured_steps + 1 if extra > plain / 10 else 0
        return plain if self._unmeasured_steps else seconds * plain / (plain + extra)


def _room(seq: Sequence) -> int:
    """Returns how many positions after a stream's row may hold drafts. They stop short of its token limit."""
    return seq.limit - seq.scheduled


def _offered(seq: Sequence, record: _Stream) -> list[int]:
    """Returns the drafts that a stream could verify in the step that is being planned."""
    if seq.steps_in_flight == 1:
        # Drafts that the engine has read are cut before a stop token. A grammar could not roll that token
        # back, and a hybrid's state would pass the answer's end.
        stops, drafts = seq.params.stop_token_ids, record.drafts[: _room(seq)]
        return drafts and [*itertools.takewhile(lambda token: token not in stops, drafts)]
    if seq.constraint and not seq.constraint.is_free(seq.scheduled + record.asked - seq.num_prompt):
        return []
    return [PROPOSED] * min(record.asked, _room(seq))


def _guess_row(costs: Costs, streams: int) -> float:
    """Returns the first estimate of `_DraftCosts.row`.

    It is lower the more of a step goes on reading the weights, since a row's arithmetic hides behind that.
    """
    return 1 - 0.6 * costs.step / costs.decode(streams, 0)


def _row_seconds(costs: Costs, streams: int, context: int) -> float:
    """Returns the seconds that `costs` gives for one more row with logits, at the batch's mean context."""
    return costs.sequence + costs.prefill_token(context / streams)
