"""Writes the batcher's decisions down as a `Step`, and tracks which sequences the runner keeps."""

from disagg.protocol.images import Piece
from disagg.protocol.step import Growth, SampleRequest, SeqInput, SeqSetup, Step
from disagg.worker.engine.sequence import Sample, Sequence


class Plan:
    """A step, with the sequences of its streams and of its inputs, in the step's order.

    `speed` is the worker's number of cores for this step, borrowed ones included, divided by its own.
    """

    def __init__(self, speed: float) -> None:
        self.step, self.speed = Step([]), speed
        self.streams: list[Sequence] = []
        self.inputs: list[Sequence] = []
        self.grown: dict[Sequence, None] = {}  # the streams that have got more room for this step
        self.images: set[bytes] = set()  # the embeddings that the step reads or writes, and so must not drop
        self.tower_pieces: list[Piece] = []  # the tower's work in the step

    def __len__(self) -> int:
        return len(self.streams) + len(self.inputs)

    def add_streams(self, streams: list[Sequence]) -> None:
        """Gives each stream a row for its last draw, and counts that row as scheduled."""
        context = 0
        for seq in streams:
            seq.steps_in_flight += 1
            seq.scheduled += 1
            context += seq.scheduled
        self.streams = streams
        self.step.streams.sequences, self.step.streams.context = [seq.id for seq in streams], context

    def add_input(self, seq: Sequence, count: int, mask: bytes) -> None:
        """Adds an input of a sequence's next `count` tokens, and counts them as scheduled."""
        start, end, allocation = seq.scheduled, seq.scheduled + count, seq.allocation
        requests = seq.draws(count - 1, mask or None) if end == len(seq.tokens) else []
        seq.streaming = bool(requests) and type(seq) is Sample and not seq.hands_off
        if start < seq.num_prompt and seq.scoring:
            following = seq.tokens[start + 1 : end + 1]
            requests[:0] = [SampleRequest(row, token=token) for row, token in enumerate(following)]
        seq.steps_in_flight += 1
        seq.scheduled, seq.room = end, 0
        first = start if seq.resident else 0
        pages, windows = allocation.pages_between(first, end), allocation.windows_between(first, end)
        item = SeqInput(seq.id, start, seq.tokens[start:end], pages, allocation.slot, requests, None, windows)
        self.inputs.append(seq)
        self.step.inputs.append(item)

    def list_growth(self) -> None:
        """Lists the pages and the slot of each stream that has grown. Call it once all rows are added."""
        for seq in self.grown:
            allocation, span = seq.allocation, (seq.computed, seq.room)
            pages, windows = allocation.pages_between(*span), allocation.windows_between(*span)
            self.step.growth.append(Growth(seq.id, seq.room, pages, allocation.slot, windows))


class Roster:
    """The sequences that the runner keeps: at most `max_num_seqs`.

    With `histories`, the runner is given every sequence's tokens, and not only those that penalties need.
    """

    def __init__(self, max_num_seqs: int, *, histories: bool) -> None:
        self._max_num_seqs, self._histories = max_num_seqs, histories
        self.kept: dict[int, Sequence] = {}

    def update(self, plan: Plan, freed: list[int]) -> None:
        """Makes a step release the sequences whose memory was `freed`, and set up its new ones.

        If the runner would then have too many, the step also releases all that have no rows in it.
        """
        step = plan.step
        step.released = [sequence for sequence in freed if self.kept.pop(sequence, None)]
        new = [(seq, item) for seq, item in zip(plan.inputs, step.inputs, strict=True) if not seq.resident]
        if len(self.kept) + len(new) > self._max_num_seqs:
            planned = {*plan.streams, *plan.inputs}
            for idle in [seq for seq in self.kept.values() if seq not in planned]:
                idle.resident = idle.streaming = False
                step.released.append(self.kept.pop(idle.id).id)
        if new:
            self._set_up(new)

    def _set_up(self, new: list[tuple[Sequence, SeqInput]]) -> None:
        """Gives each input a `SeqSetup`. Only a request's first sample brings its parameters and prompt."""
        holders = {id(seq.params): seq.id for seq in self.kept.values()}
        for seq, item in new:
            holder = holders.setdefault(id(seq.params), seq.id)
            params, first = (seq.params, 0) if holder == seq.id else (holder, seq.num_prompt)
            history = seq.tokens[first:] if self._histories or seq.params.penalized else []
            images = seq.images.images if seq.images else []
            item.setup = SeqSetup(params, seq.num_prompt, history, images, seq.adapter_slot)
            seq.resident, self.kept[seq.id] = True, seq
