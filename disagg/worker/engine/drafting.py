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
margin), and the step stays within the target token gap and `DRAFT_ROWS` rows. `plan` chooses twice: which
drafts from the last step to verify now, at the cost of a row, and how many to ask for, at the cost of a row
and of proposing. With `tune` off, costs and the target are ignored.

What is learned. Drafts are compared with the tokens that were really drawn, so even an unverified first draft
updates the acceptance rates. A step's time in the proposer updates the cost of proposing. The rest of its
time, against the prediction, updates the cost of a row. One timing cannot tell that cost from the cost of the
step itself, so `Costs` learns nothing from a step in which drafts weigh much, and after a run of such steps
one step verifies no drafts.

What fades. Older drafts count for less at each step, so the rates follow the text. A cost that was once
measured too high would stop all drafts, and so never be measured again. Hence the cost of proposing decays
towards zero, and in steps without drafts the cost of a row decays down to its first estimate.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from disagg.protocol.costs import Costs
from disagg.protocol.speculation import Speculation
from disagg.protocol.step import DRAFT_ROWS, SeqInput, SeqOutput
from disagg.worker.engine.sequence import Acceptance, Sequence

# The acceptance rate that a worker assumes before it has seen any draft.
_PRIOR_ACCEPTANCE_RATE = 0.6
# The weight that a sequence's earlier drafts keep at each step. Its rate reflects about the last 7 steps,
# since a text soon changes between predictable and not.
_SEQUENCE_RATE_DECAY = 0.85
# The same for the worker's rate: about 50 steps. It is the prior of every sequence, so it should be steady.
_WORKER_RATE_DECAY = 0.98
# If a draft would need a higher acceptance rate than this to pay for its row, the batch gets no drafts.
# Few would pay, and a batch without drafts can have its next step planned while this one runs.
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


class Drafting:
    """A worker's policy for drafts, with the costs and the acceptance rate that it has learned."""

    def __init__(self, speculation: Speculation) -> None:
        self.drafted = self.accepted = 0
        self.active = False  # whether the latest batch of streams could have drafts
        self._max_drafts, self._tune = speculation.max_drafts, speculation.tune
        self._first_drafts = Acceptance()  # the record of all sequences' first drafts
        self._unmeasured_steps = 0  # steps in a row whose drafts hid the cost of a step without any
        self._draft_costs: dict[int, _DraftCosts] = {}

    def plan(
        self, streams: list[Sequence], room: Callable[[Sequence], int], costs: Costs, slack: float
    ) -> list[tuple[int, int]]:
        """Returns, for each stream, how many of its drafts to verify and how many new ones to ask for.

        The two together stay within the stream's `room`. `slack` is the seconds that drafts may add to the
        step. The list is empty if the batch is too large for drafts.
        """
        count, context = len(streams), sum(seq.scheduled for seq in streams)
        per_draft, step = self._draft_costs_for(count, costs), costs.decode(count, context)
        row = per_draft.row * _row_seconds(costs, count, context)
        self.active = count < DRAFT_ROWS and not (self._tune and row * count > _MAX_BREAK_EVEN_RATE * step)
        if not self.active:
            return []
        worker_rate = self._first_drafts.rate(_PRIOR_ACCEPTANCE_RATE)
        rates, rooms = [seq.acceptance.rate(worker_rate) for seq in streams], list(map(room, streams))
        offered = [min(len(seq.drafts), limit) for seq, limit in zip(streams, rooms, strict=True)]
        verified = self._choose_counts(rates, offered, step, row, slack)
        if self._tune and self._unmeasured_steps >= _MAX_UNMEASURED_STEPS:
            verified = [0] * count
        wanted = [min(self._max_drafts, limit - used) for limit, used in zip(rooms, verified, strict=True)]
        asked = self._choose_counts(rates, wanted, step, row + per_draft.proposing, slack)
        if per_draft.proposing * count < _CHEAP_PROPOSER_SHARE * step:
            asked = [min(limit, paying + 1) for limit, paying in zip(wanted, asked, strict=True)]
        return list(zip(verified, asked, strict=True))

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
        drafts = [(rates[at] ** n, at) for at, limit in enumerate(limits) for n in range(1, limit + 1)]
        for gain, at in sorted(drafts, reverse=True)[: DRAFT_ROWS - len(limits)]:
            min_ratio = _MIN_GAIN_RATIO + _GAIN_RATIO_SLOPE * max(0, _LIKELY_GAIN - gain) * (len(limits) > 1)
            if self._tune and (draft_seconds > slack or gain / tokens < min_ratio * draft_seconds / seconds):
                break
            counts[at] += 1
            tokens, seconds, slack = tokens + gain, seconds + draft_seconds, slack - draft_seconds
        return counts

    def take(self, seq: Sequence, item: SeqInput, output: SeqOutput) -> None:
        """Updates the acceptance rates from a sequence's output, and keeps its new drafts.

        Its old drafts are compared with the drawn tokens, whether or not the step verified them.
        """
        self.drafted += item.drafts
        self.accepted += item.drafts - (item.end - output.computed)
        hits = [draft == choice.token for draft, choice in zip(seq.drafts, output.drawn, strict=False)]
        seq.acceptance.record(hits, _SEQUENCE_RATE_DECAY)
        self._first_drafts.record(hits[:1], 1.0)
        seq.drafts = [] if seq.steps_in_flight else output.drafts

    def learn(
        self, inputs: list[SeqInput], outputs: list[SeqOutput], costs: Costs, seconds: float, speed: float
    ) -> float:
        """Updates the costs of drafts from a step, and returns the seconds that it would have taken without.

        If the drafts' rows are predicted to add over a tenth, the result is simply what `costs` predicts.
        """
        self._first_drafts.record([], _WORKER_RATE_DECAY)
        per_draft = self._draft_costs_for(len(inputs), costs)
        proposing = sum(out.draft_seconds for out in outputs)
        seconds = max(seconds - proposing, seconds / 10) * speed
        per_draft.proposing *= _COST_DECAY
        if proposed := sum(len(output.drafts) for output in outputs):
            measured = proposing * speed / proposed
            known = per_draft.proposing or measured
            per_draft.proposing = known + _LEARNING_RATE * (min(measured, 2 * known) - known)
        if not (drafts := sum(item.drafts for item in inputs)):
            guess = _guess_row(costs, len(inputs))
            per_draft.row = min(per_draft.row, guess + (per_draft.row - guess) * _COST_DECAY)
            self._unmeasured_steps = 0
            return seconds
        plain = sum(costs.parts(inputs))
        extra = drafts * per_draft.row * _row_seconds(costs, len(inputs), sum(item.start for item in inputs))
        # The error is clipped, so one stall teaches little. The more the drafts weigh in the step, the more
        # of the error is put down to their rows.
        error = math.log(min(max(seconds / (plain + extra), 0.5), 2.0))
        per_draft.row = max(
            0.02, per_draft.row * math.exp(_LEARNING_RATE * error * min(2, 10 * extra / plain))
        )
        self._unmeasured_steps = self._unmeasured_steps + 1 if extra > plain / 10 else 0
        return plain if self._unmeasured_steps else seconds * plain / (plain + extra)


def _guess_row(costs: Costs, streams: int) -> float:
    """Returns the first estimate of `_DraftCosts.row`.

    It is lower the more of a step goes on reading the weights, since a row's arithmetic hides behind that.
    """
    return 1 - 0.6 * costs.step / costs.decode(streams, 0)


def _row_seconds(costs: Costs, streams: int, context: int) -> float:
    """Returns the seconds that `costs` gives for one more row with logits, at the batch's mean context."""
    return costs.sequence + costs.prefill_token(context / streams)
