"""Turns a step's inputs into the rows of a flat batch, and keeps the runner's record of each sequence."""

import operator
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from cache_manager import Groups
from disagg.kernels.interface import Batch
from disagg.protocol.step import DRAFT_ROWS, Choice, SeqInput, SeqOutput, Step
from disagg.runner.sampling.rules import Pick, Rules

_FIELDS = (
    "tokens",
    "positions",
    "sequences",
    "starts",
    "lengths",
    "slots",
    "fresh",
    "trial",
    "stepwise",
    "indices",
)


class PageTables(NamedTuple):
    """The page tables of a runner's sequences: first those of the pages, and then those of each window."""

    windows: tuple[int, ...]
    tensor: Tensor  # [1 + windows, sequences, pages]

    def narrowed(self, pages: int) -> "PageTables":
        return PageTables(self.windows, self.tensor[:, :, :pages])


class Shape(NamedTuple):
    """The sizes of a batch, which fix where each of the `_FIELDS` lies in one flat buffer.

    `Batch` describes `longest`, `stepwise_rows` and `chunked`.
    """

    longest: int
    rows: int
    sequences: int
    stepwise_rows: int
    chunked: bool

    def holds(self, other: "Shape") -> bool:
        return all(map(operator.ge, self, other))

    def pack(self, rows: "Fields | None") -> NDArray[np.int32]:
        """Returns the flat buffer of `rows`, padded to this shape. With None, the buffer is all padding."""
        places = self._places()
        flat = np.zeros(places["indices"].stop, np.int32)
        flat[places["positions"]] = -1
        if rows:
            flat[places["starts"]] = len(rows.tokens)
            for place, values in zip(places.values(), rows.columns, strict=True):
                flat[place.start : place.start + len(values)] = values
        return flat

    def view(self, flat: Tensor, tables: PageTables, *, drafts: bool) -> Batch:
        """Returns the `Batch` whose fields are views of `flat`, a buffer from `pack` on the device."""
        fields = {name: flat[place] for name, place in self._places().items()}
        page_table, *of_windows = tables.tensor.index_select(1, fields.pop("indices")).unbind()
        trial = fields.pop("trial")
        return Batch(
            **fields,
            page_table=page_table,
            window_tables=dict(zip(tables.windows, of_windows, strict=True)),
            longest=self.longest,
            stepwise_rows=self.stepwise_rows,
            chunked=self.chunked,
            trial=trial if drafts else None,
        )

    def _places(self) -> dict[str, slice]:
        """Returns each field's slice of the buffer.

        Each starts at a multiple of 16 bytes, since Triton compiles a kernel anew for an unaligned pointer.
        """
        sizes = [self.rows] * 3 + [self.sequences + 1] + [self.sequences] * 6
        firsts = accumulate((-(-size // 4) * 4 for size in sizes), initial=0)
        return {name: slice(at, at + size) for name, at, size in zip(_FIELDS, firsts, sizes, strict=False)}


class Fields:
    """The `_FIELDS` of a batch, as lists. `indices` has each sequence's row in the runner's page tables."""

    def __init__(self) -> None:
        self.columns: tuple[list[int], ...] = [], [], [], [0], [], [], [], [], [], []
        self.tokens, self.starts = self.columns[0], self.columns[3]
        self.longest, self.length, self.drafts = 1, 0, False
        self._stepwise_rows, self._chunked = 0, False

    def add(
        self,
        index: int,
        slot: int | None,
        start: int,
        own: list[int],
        *,
        answer: bool = True,
        drafts: bool = False,
    ) -> None:
        """Adds a row for each of a sequence's tokens in `own`. All are an answer's, or all a prompt's."""
        tokens, positions, sequences, starts, lengths, slots, fresh, trial, stepwise, indices = self.columns
        end = start + len(own)
        tokens += own
        positions += range(start, end)
        sequences += [len(lengths)] * len(own)
        starts.append(len(tokens))
        lengths.append(end)
        slots.append(slot or 0)
        fresh.append(not start)
        trial.append(drafts)
        stepwise.append(answer)
        indices.append(index)
        if answer:
            self._stepwise_rows = len(tokens)
        else:
            self._chunked = True
        self.longest, self.length = max(self.longest, len(own)), max(self.length, end)
        self.drafts |= drafts

    @property
    def shape(self) -> Shape:
        return Shape(self.longest, len(self.tokens), len(self.starts) - 1, self._stepwise_rows, self._chunked)


class Rows(NamedTuple):
    """One step as the runner computes it: the batch, the page table updates, and what to sample."""

    inputs: list[SeqInput]
    fields: Fields
    page_writes: NDArray[np.int32]  # [2, changes]: places in the flat page tables, and their new pages
    started: list[tuple[int, Rules]]  # the index and rules of each sequence that this step sets up
    picks: list[Pick]
    picked_rows: list[int]  # the row of the batch that each pick reads

    def blocks(self, max_picks: int) -> list[slice]:
        """Splits the picks into runs of at most `max_picks`, each of which can be sampled in one call.

        A pick that adds to its sequence's penalty counts starts a new run if the current one has a pick of
        that sequence. Otherwise the earlier draw would be penalized for tokens that come after it.
        """
        edges = [0]
        counting: set[int] = set()
        for number, pick in enumerate(self.picks):
            if number - edges[-1] == max_picks or (pick.uncounted and pick.index in counting):
                edges.append(number)
                counting.clear()
            counting.add(pick.index)
        return list(map(slice, edges, [*edges[1:], len(self.picks)])) if self.picks else []

    def outputs(self, choices: list[Choice]) -> list[SeqOutput]:
        """Returns each input's output, given a choice for each pick. Drops draws after a rejected draft."""
        outputs, remaining = [], iter(choices)
        for item in self.inputs:
            outputs.append(output := SeqOutput(item.end))
            for request in item.requests:
                (output.drawn if request.token is None else output.scored).append(next(remaining))
            for row in range(1, item.drafts + 1):
                if output.drawn[row - 1].token != item.tokens[row]:
                    output.computed, output.drawn = item.start + row, output.drawn[:row]
                    break
        return outputs


@dataclass(slots=True)
class _Resident:
    """The runner's record of a sequence, from its set-up until its release."""

    index: int
    rules: Rules
    num_prompt: int
    counted: int  # how many of the sequence's tokens its penalty counts include
    pages: int = 0


class RowBuilder:
    """Builds each step's `Rows`, and gives each sequence an index for its page table and penalty counts.

    An input with no tokens continues from its sequence's latest draw, `latest[index]`. The eager runner
    stores the drawn token there. Otherwise the entry stays `vocab_size + index`, which `DeviceSampler.tokens`
    maps to the token on the device.
    """

    def __init__(self, groups: Groups, vocab_size: int, max_num_seqs: int, max_model_len: int) -> None:
        self._page_size, self._vocab_size, self._max_model_len = groups.page_size, vocab_size, max_model_len
        self.table_shape = 1 + len(groups.windows), max_num_seqs, groups.pages_for(max_model_len)
        self.latest = list(range(vocab_size, vocab_size + max_num_seqs))
        self._free = list(reversed(range(max_num_seqs)))
        self._residents: dict[int, _Resident] = {}

    def build(self, step: Step) -> Rows:
        for sequence in step.released:
            self._free.append(self._residents.pop(sequence).index)
        started = [self._set_up(item) for item in step.inputs if item.setup]
        fields = Fields()
        places: list[int] = []
        pages: list[int] = []
        picks, picked_rows = [], []
        tables, height, width = self.table_shape
        for item in step.inputs:
            resident = self._residents[item.sequence]
            index, start, first_row = resident.index, item.start, len(fields.tokens)
            own, end = item.tokens or [self.latest[index]], item.reach
            fields.add(
                index, item.slot, start, own, answer=start >= resident.num_prompt, drafts=item.drafts > 0
            )

            needed = -(-end // self._page_size)
            if end > self._max_model_len:
                raise ValueError(
                    f"a sequence is longer than the {self._max_model_len} tokens that were loaded for"
                )
            if not 0 <= needed - len(item.pages) <= resident.pages:
                raise ValueError(f"{end} tokens do not fit {resident.pages} pages and {len(item.pages)} more")
            resident.pages, last = needed, index * width + needed
            places += range(last - len(item.pages), last)
            pages += item.pages
            if len(item.windows) != tables - 1:
                raise ValueError(
                    f"an input lists {len(item.windows)} windows, and the model has {tables - 1}"
                )
            for window in item.windows:
                last += height * width
                places += range(last - len(window), last)
                pages += window

            for request in item.requests:
                pick = Pick(resident.rules, index, start + request.row + 1, request.sample, request.token)
                pick.mask = request.mask
                if request.row < item.drafts:
                    pick.draft = own[request.row + 1]
                if resident.rules.penalties and resident.counted < pick.position and request.token is None:
                    assert resident.counted >= start, "a penalized sequence computed tokens without a draw"
                    pick.uncounted = own[resident.counted - start : request.row + 1]
                    resident.counted = pick.position
                picks.append(pick)
                picked_rows.append(first_row + request.row)
        if fields.drafts and len(fields.tokens) > DRAFT_ROWS:
            raise ValueError(f"a step with drafts has more than {DRAFT_ROWS} rows")
        return Rows(step.inputs, fields, np.array([places, pages], np.int32), started, picks, picked_rows)

    def index(self, item: SeqInput) -> int:
        return self._residents[item.sequence].index

    def in_answer(self, item: SeqInput) -> bool:
        """Returns whether an input's rows are an answer's, and not a prompt's."""
        return item.start >= self._residents[item.sequence].num_prompt

    def reject(self, item: SeqInput, computed: int) -> list[tuple[int, int]]:
        """Takes back an input's drafts from position `computed` on, which were rejected.

        Returns (sequence's index, token) for each such draft if the sequence has penalties, so that the
        sampler can subtract them from its counts.
        """
        resident = self._residents[item.sequence]
        if not resident.rules.penalties:
            return []
        resident.counted = computed
        return [(resident.index, token) for token in item.tokens[computed - item.start :]]

    def _set_up(self, item: SeqInput) -> tuple[int, Rules]:
        """Registers a sequence, and returns its index and rules. A second set-up replaces the first."""
        assert item.setup
        if earlier := self._residents.get(item.sequence):
            self._free.append(earlier.index)
        if not self._free:
            raise ValueError(f"a step has more than the {len(self.latest)} sequences that were loaded for")
        counted = len(item.setup.history)
        if isinstance(sibling := item.setup.params, int):
            rules = self._residents[sibling].rules.for_sibling(item.setup.history)
            counted += item.setup.num_prompt
        else:
            rules = Rules(item.setup, self._vocab_size)
        index = self._free.pop()
        self._residents[item.sequence] = _Resident(index, rules, item.setup.num_prompt, counted)
        return index, rules
