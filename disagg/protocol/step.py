"""What the engine asks of a runner in one forward pass, and what it gets back. Plain values only.

A runner keeps each sequence's page table, sampling parameters and penalty counts between steps. So a step
carries only changes, and its size does not depend on the contexts.
"""

from dataclasses import dataclass, field

from disagg.protocol.sampling_params import SamplingParams
from disagg.protocol.wire import Message, Value

# Only a step of at most so many rows has drafts. Recurrent layers keep the inputs of that many.
DRAFT_ROWS = 128


class SeqSetup(Value):
    """Introduces a sequence to the runner, which keeps it until a step releases it."""

    params: SamplingParams | int  # or a sample of the same request that is set up already, and has them
    num_prompt: int
    # For `penalized` parameters, every token known so far. If `params` names a sample, only the output.
    history: list[int] = []


class SampleRequest(Value):
    """Asks for the logits of one row of an input: to draw the next token, or to score a given one.

    A draw's random number is a pure function of the seed, `sample` and the position.
    """

    row: int
    sample: int = 0
    token: int | None = None
    mask: bytes | None = None  # a bit for each token that may be drawn, the lowest first


class Proposal(Value):
    """Asks for drafts of the tokens after this step's last draw."""

    count: int
    tokens: list[int]  # the sequence's, from where its last proposal since its set-up ended
    seconds: float  # that a proposer may spend on catching up with them
    salt: str = ""  # of a cache that the proposer keeps


class SeqInput(Value):
    """One sequence's share of a step: a prefill chunk, or a decode token and its drafts."""

    sequence: int  # the same in every step of one sequence
    start: int  # the position of the first token; at 0 the slot's contents are ignored
    tokens: list[int]  # empty: the one token that this sequence draws in the step before
    pages: list[int]  # the last entries of its page table to `reach`: all with `setup`, later those written
    slot: int | None
    requests: list[SampleRequest] = []  # in the order of their rows
    setup: SeqSetup | None = None
    following: int | None = None  # the token after a chunk that ends inside the prompt
    drafts: int = 0  # all but the first of its tokens, or none. Each counts only if the draw before equals it
    proposal: Proposal | None = None

    @property
    def end(self) -> int:
        return self.start + (len(self.tokens) or 1)

    @property
    def reach(self) -> int:
        """A proposer may write the positions after `end` too."""
        return self.end + (self.proposal.count if self.proposal else 0)


class Step(Message):
    """The releases, and then the (source, destination) copies in order, come before any input runs."""

    inputs: list[SeqInput]
    page_copies: list[tuple[int, int]] = []
    slot_copies: list[tuple[int, int]] = []
    released: list[int] = []


@dataclass(slots=True)
class Choice:
    """A token, with its logprob under the unmodified logits if that was asked for."""

    token: int
    logprob: float | None = None
    top: list[tuple[int, float]] = field(default_factory=list)  # likeliest first
    rank: int = field(default=0, compare=False, repr=False)  # with a logprob: 1 for the likeliest token

    def ranked(self, top: int | None = None) -> dict[int, tuple[float, int]]:
        """The logprob and rank of its token, and then of the `top` likeliest."""
        own = {} if self.logprob is None else {self.token: (self.logprob, self.rank)}
        return own | {token: (logprob, rank) for rank, (token, logprob) in enumerate(self.top[:top], 1)}


class SeqOutput(Value):
    """The result of one `SeqInput`, with a choice for each request up to the first rejected draft."""

    computed: int  # how many of the sequence's tokens its cache now covers
    drawn: list[Choice] = []
    scored: list[Choice] = []
    drafts: list[int] = []  # as many as were asked for, or fewer
    draft_seconds: float = 0.0  # its share of the step's time in the proposer
