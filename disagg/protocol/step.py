"""What the engine asks of a runner in one forward pass, and what it gets back. Plain values only.

A runner keeps each sequence's page table, sampling parameters and penalty counts between steps. So a step
carries only changes, and its size does not depend on the contexts.
"""

from dataclasses import dataclass, field

from disagg.protocol.sampling_params import SamplingParams
from disagg.protocol.wire import Message, Value

# Only a step of at most this many rows has drafts. Recurrent layers keep the inputs of that many rows.
DRAFT_ROWS = 128


class SeqSetup(Value):
    """Introduces a sequence to the runner, which keeps it until a step releases it."""

    # The parameters, or the id of a sequence of the same request that is already set up with them.
    params: SamplingParams | int
    num_prompt: int
    # For `penalized` parameters, every token known so far. If `params` is an id, only the output.
    history: list[int] = []


class SampleRequest(Value):
    """Asks for the logits of one row of an input: to draw the next token, or to score a given one.

    A draw's random number is a pure function of the seed, `sample` and the position.
    """

    row: int
    sample: int = 0
    token: int | None = None
    mask: bytes | None = None  # a bit for each token id, lowest first: set if the token may be drawn


class Proposal(Value):
    """Asks for drafts of the tokens after this step's last draw."""

    count: int
    tokens: list[int]  # the sequence's tokens that no proposal since its `SeqSetup` has carried
    seconds: float  # the time that the proposer may spend on catching up with `tokens`
    salt: str = ""  # the request's `cache_salt`, for a proposer that keeps a prefix cache


class SeqInput(Value):
    """One sequence's share of a step: a prefill chunk, or a decode token and its drafts."""

    sequence: int  # the sequence's id, which is the same in every step
    start: int  # the position of the first token; at 0 the slot's contents are ignored
    tokens: list[int]  # if empty, the input is the one token that this sequence draws in the previous step
    # Page ids for the end of the sequence's page table, up to `reach`. With `setup`, the whole table;
    # afterwards only the pages that this step writes.
    pages: list[int]
    slot: int | None
    requests: list[SampleRequest] = []  # in the order of their rows
    setup: SeqSetup | None = None
    following: int | None = None  # the token after a chunk that ends inside the prompt
    # How many of `tokens` are drafts: all but the first, or none. A draft is accepted only if it equals the
    # token that is drawn in the row before it.
    drafts: int = 0
    proposal: Proposal | None = None
    # Like `pages`, for each windowed group. With `setup`, only the pages that the window still needs.
    windows: list[list[int]] = []

    @property
    def end(self) -> int:
        return self.start + (len(self.tokens) or 1)

    @property
    def reach(self) -> int:
        """Returns the end of the positions that the step may write. A proposer may write beyond `end`."""
        return self.end + (self.proposal.count if self.proposal else 0)


class Step(Message):
    """One forward pass over a batch.

    Before any input runs, the runner forgets the `released` sequences, and then makes the (source,
    destination) copies in order.
    """

    inputs: list[SeqInput]
    copies: list[list[tuple[int, int]]] = []  # a list for each group of the cache, or none at all
    released: list[int] = []


@dataclass(slots=True)
class Choice:
    """A token, with its logprob under the unmodified logits if that was asked for."""

    token: int
    logprob: float | None = None
    top: list[tuple[int, float]] = field(default_factory=list)  # likeliest first
    rank: int = field(default=0, compare=False, repr=False)  # with a logprob: 1 for the likeliest token

    def ranked(self, top: int | None = None) -> dict[int, tuple[float, int]]:
        """Returns (logprob, rank) by token id: of this token first, and then of the `top` likeliest."""
        own = {} if self.logprob is None else {self.token: (self.logprob, self.rank)}
        return own | {token: (logprob, rank) for rank, (token, logprob) in enumerate(self.top[:top], 1)}


class SeqOutput(Value):
    """The result of one `SeqInput`, with a choice per `SampleRequest` up to the first rejected draft."""

    computed: int  # how many of the sequence's tokens its cache now covers
    drawn: list[Choice] = []
    scored: list[Choice] = []
    drafts: list[int] = []  # the new drafts: as many as the `Proposal` asked for, or fewer
    draft_seconds: float = 0.0  # this sequence's share of the step's time in the proposer
