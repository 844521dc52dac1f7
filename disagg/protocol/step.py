"""What the engine asks of a runner in one forward pass, and what it gets back. Plain values only.

A runner keeps each sequence's page table, sampling rules, length and last draw between steps. So a step
carries only changes, and its size does not depend on the contexts. A sequence gets its rows in one of two
ways. An input brings tokens that the runner does not have. A stream goes on from its own last draw, so the
engine can plan it before it has read that draw.
"""

from collections.abc import Iterator

import msgspec

from disagg.protocol.images import Image, TowerWork
from disagg.protocol.sampling_params import SamplingParams
from disagg.protocol.wire import Message, Value

# In a step with drafts, the streams have at most this many rows. Recurrent layers keep those rows' inputs.
DRAFT_ROWS = 128
# Stands for a draft that the previous step is still proposing. The runner puts its own draft in that place.
PROPOSED = -1


class SeqSetup(Value):
    """Introduces a sequence to the runner, which keeps it until a step releases it."""

    # The parameters, or the id of a sequence of the same request that is already set up with them.
    params: SamplingParams | int
    num_prompt: int
    # Every token known so far, if penalties or a proposer will read them. If `params` is an id, only the
    # output.
    history: list[int] = []
    # All of the prompt's images, cached or not, since they decide later tokens' rotary positions.
    images: list[Image] = []
    adapter: int = 0  # the slot of the sequence's adapter, which stays loaded until its release; 0 for none


class SampleRequest(Value):
    """Asks for the logits of one row of an input: to draw the next token, or to score a given one.

    A draw's random number is a pure function of the seed, `sample` and the position.
    """

    row: int
    sample: int = 0
    token: int | None = None
    mask: bytes | None = None  # a bit for each token id, lowest first: set if the token may be drawn


class SeqInput(Value):
    """Known tokens of one sequence for a step to compute: all a prompt's, or all an answer's.

    If the input ends with one draw, the sequence may be a stream from the next step on. Penalties count the
    setup's `history` and a stream's rows, and never an input's tokens.
    """

    sequence: int  # the sequence's id, which is the same in every step
    start: int  # the position of the first token; at 0 the slot's contents are ignored
    tokens: list[int]
    # Page ids for the end of the sequence's page table, up to `end`. With `setup`, the whole table;
    # afterwards only the pages that this step writes.
    pages: list[int]
    slot: int | None
    requests: list[SampleRequest] = []  # in the order of their rows
    setup: SeqSetup | None = None
    # Like `pages`, for each windowed group. With `setup`, only the pages that the window still needs.
    windows: list[list[int]] = []

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Growth(Value):
    """More room for a stream: its slot, and the last pages of each of its tables up to position `end`."""

    sequence: int
    end: int
    pages: list[int]
    slot: int | None
    windows: list[list[int]] = []


class Streams(Value):
    """The sequences that go on from their last draw. Each dict is keyed by sequence, and lists only some.

    A stream has a row for its last draw and one for each draft, and each row draws. A draft is accepted if it
    equals the draw of the row before it, and all earlier drafts were accepted. A proposer may write as many
    positions beyond the stream's rows as it was asked for drafts.
    """

    sequences: list[int] = []
    context: int = 0  # about how many cached tokens the streams have in all, to predict the step's time
    masks: dict[int, list[bytes]] = {}  # a mask for each of a stream's rows; an empty one allows every token
    drafts: dict[int, list[int]] = {}  # the drafts to verify: all of a stream's are tokens, or all `PROPOSED`
    asked: dict[int, int] = {}  # how many drafts to propose after this step's last draw
    catch_up_seconds: float = 0.0  # the time that a proposer may spend on reading a sequence's history


class Step(Message):
    """One forward pass over a batch. The streams' rows and outputs come before those of the inputs.

    Before any row runs, the runner forgets the `released` sequences, makes the (source, destination) copies
    in order, and gives the streams their `growth`.
    """

    inputs: list[SeqInput]
    copies: list[list[tuple[int, int]]] = []  # a list for each group of the cache, or none at all
    released: list[int] = []
    streams: Streams = msgspec.field(default_factory=Streams)
    growth: list[Growth] = []
    # Before any row runs, the runner also drops these images' embeddings, and then does the tower's work. An
    # input may hold an image's tokens only if the runner then has its embeddings.
    dropped_images: list[bytes] = []
    tower: list[TowerWork] = []
    # The adapters to load before the tower's work and the rows, as (slot, digest of the adapter's bundle).
    adapter_loads: list[tuple[int, str]] = []

    @property
    def num_sequences(self) -> int:
        return len(self.streams.sequences) + len(self.inputs)

    def new_blocks(self) -> Iterator[tuple[int, list[int]]]:
        """Yields (group, blocks) pairs that cover every block that this step may be the first to write."""
        for group, copies in enumerate(self.copies):
            yield group, [destination for _, destination in copies]
        items: list[SeqInput | Growth] = [*self.inputs, *self.growth]
        for item in items:
            yield from enumerate((item.pages, [] if item.slot is None else [item.slot], *item.windows))


class Choice(Value, omit_defaults=True):
    """A token, with its logprob if that was asked for. The request's `logprobs_mode` says what that is."""

    token: int
    logprob: float | None = None
    top: list[tuple[int, float]] = []  # likeliest first
    rank: int = 0  # with a logprob: 1 for the likeliest token

    def ranked(self, top: int | None = None) -> dict[int, tuple[float, int]]:
        """Returns (logprob, rank) by token id: of this token first, and then of the `top` likeliest."""
        own = {} if self.logprob is None else {self.token: (self.logprob, self.rank)}
        return own | {token: (logprob, rank) for rank, (token, logprob) in enumerate(self.top[:top], 1)}


class SeqOutput(Value):
    """The result of an input, with a choice per request, or of a stream, with one per row that it kept."""

    computed: int  # how many of the sequence's tokens its cache now covers
    drawn: list[Choice] = []
    scored: list[Choice] = []
    drafts: list[int] = []  # the new drafts: as many as were asked for, or fewer
    draft_seconds: float = 0.0  # this sequence's share of the step's time in the proposer
