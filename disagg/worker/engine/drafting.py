"""How many drafts a step verifies and asks for: as many as raise its tokens a second."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from disagg.protocol.costs import Costs
from disagg.protocol.speculation import Speculation
from disagg.protocol.step import DRAFT_ROWS, SeqInput, SeqOutput
from disagg.worker.engine.sequence import Acceptance, Sequence

_FIRST_GUESS = 0.6  # of a draft's chance
_SEQUENCE_MEMORY, _WORKER_MEMORY = 0.85, 0.98  # the weight that earlier drafts keep at each step
_HOPELESS = 0.75  # a batch in which a draft would need this chance to pay gets none
_MARGIN = 1.1  # by which a draft must beat its cost
# In a batch every stream pays for one's miss, so there the margin grows with each point below this chance.
_SURE, _WARINESS = 0.6, 5.0
_NEGLIGIBLE = 0.01  # of a step: a proposer that is this quick is always asked, so its chances stay known
_MEASURE_EVERY = 24  # steps
_LEARNING_RATE = 0.3
_FADING = 0.995  # a cost that is no longer measured fades, until it is tried again


@dataclass
class _Prices:
    """For the batches of one size."""

    row: float  # a draft's row, as a share of what `Costs` gives for one more stream
    proposing: float = 0.0  # seconds a draft


class Drafting:
    def __init__(self, speculation: Speculation) -> None:
        self.drafted = self.accepted = 0
        self.active = False  # whether the latest batch of streams could have drafts
        self._most, self._tune = speculation.most, speculation.tune
        self._first_drafts = Acceptance()  # of all sequences
        self._unmeasured = 0  # steps in a row whose drafts hid the cost of a step without any
        self._prices: dict[int, _Prices] = {}

    def plan(
        self, streams: list[Sequence], room: Callable[[Sequence], int], costs: Costs, slack: float
    ) -> list[tuple[int, int]]:
        """For each stream, how many of its drafts to verify and how many to ask for, within its `room`."""
        count, context = len(streams), sum(seq.scheduled for seq in streams)
        prices, step = self._prices_for(count, costs), costs.decode(count, context)
        row = prices.row * _row_seconds(costs, count, context)
        self.active = count < DRAFT_ROWS and not (self._tune and row * count > _HOPELESS * step)
        if not self.active:
            return []
        usual = self._first_drafts.chance(_FIRST_GUESS)
        chances, rooms = [seq.acceptance.chance(usual) for seq in streams], list(map(room, streams))
        offered = [min(len(seq.drafts), most) for seq, most in zip(streams, rooms, strict=True)]
        verified = self._worthwhile(chances, offered, step, row, slack)
        if self._tune and self._unmeasured >= _MEASURE_EVERY:
            verified = [0] * count
        wanted = [min(self._most, most - used) for most, used in zip(rooms, verified, strict=True)]
        asked = self._worthwhile(chances, wanted, step, row + prices.proposing, slack)
        if prices.proposing * count < _NEGLIGIBLE * step:
            asked = [min(most, some + 1) for most, some in zip(wanted, asked, strict=True)]
        return list(zip(verified, asked, strict=True))

    def _prices_for(self, streams: int, costs: Costs) -> _Prices:
        if (size := streams.bit_length()) not in self._prices:
            self._prices[size] = _Prices(_guess_row(costs, streams))
        return self._prices[size]

    def _worthwhile(
        self, chances: list[float], limits: list[int], seconds: float, each: float, slack: float
    ) -> list[int]:
        """Take the likeliest drafts first, while each adds a greater share of tokens than of time."""
        counts, tokens = [0] * len(limits), float(len(limits))
        drafts = [(chances[at] ** n, at) for at, most in enumerate(limits) for n in range(1, most + 1)]
        for chance, at in sorted(drafts, reverse=True)[: DRAFT_ROWS - len(limits)]:
            margin = _MARGIN + _WARINESS * max(0, _SURE - chance) * (len(limits) > 1)
            if self._tune and (each > slack or chance / tokens < margin * each / seconds):
                break
            counts[at] += 1
            tokens, seconds, slack = tokens + chance, seconds + each, slack - each
        return counts

    def take(self, seq: Sequence, item: SeqInput, output: SeqOutput) -> None:
        """Keep a sequence's new drafts. Its old ones are scored against the draws, verified or not."""
        self.drafted += item.drafts
        self.accepted += item.drafts - (item.end - output.computed)
        hits = [draft == choice.token for draft, choice in zip(seq.drafts, output.drawn, strict=False)]
        seq.acceptance.note(hits, _SEQUENCE_MEMORY)
        self._first_drafts.note(hits[:1], 1.0)
        seq.drafts = [] if seq.steps_in_flight else output.drafts

    def learn(
        self, inputs: list[SeqInput], outputs: list[SeqOutput], costs: Costs, seconds: float, speed: float
    ) -> float:
        """Update the prices from a step. Returns the seconds that it would have taken without drafts."""
        self._first_drafts.note([], _WORKER_MEMORY)
        prices, proposing = self._prices_for(len(inputs), costs), sum(out.draft_seconds for out in outputs)
        seconds = max(seconds - proposing, seconds / 10) * speed
        prices.proposing *= _FADING
        if proposed := sum(len(output.drafts) for output in outputs):
            measured = proposing * speed / proposed
            known = prices.proposing or measured
            prices.proposing = known + _LEARNING_RATE * (min(measured, 2 * known) - known)
        if not (drafts := sum(item.drafts for item in inputs)):
            guess = _guess_row(costs, len(inputs))
            prices.row = min(prices.row, guess + (prices.row - guess) * _FADING)
            self._unmeasured = 0
            return seconds
        plain = sum(costs.parts(inputs))
        extra = drafts * prices.row * _row_seconds(costs, len(inputs), sum(item.start for item in inputs))
        error = math.log(min(max(seconds / (plain + extra), 0.5), 2.0))
        prices.row = max(0.02, prices.row * math.exp(_LEARNING_RATE * error * min(2, 10 * extra / plain)))
        self._unmeasured = self._unmeasured + 1 if extra > plain / 10 else 0
        return plain if self._unmeasured else seconds * plain / (plain + extra)


def _guess_row(costs: Costs, streams: int) -> float:
    """A row costs little while the step waits for the weights anyway."""
    return 1 - 0.6 * costs.step / costs.decode(streams, 0)


def _row_seconds(costs: Costs, streams: int, context: int) -> float:
    return costs.sequence + costs.prefill_token(context / streams)
