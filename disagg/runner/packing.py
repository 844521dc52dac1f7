"""The host's share of a step on a GPU: packs the step into one upload, and reads outputs from one download.

Streams are handled as numpy columns, since a step has hundreds. This module does not import Triton.
"""

import functools
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from disagg.kernels.sampling import result_width
from disagg.protocol.sampling_params import USUAL_LOGPROBS
from disagg.protocol.speculation import MAX_DRAFTS
from disagg.protocol.step import DRAFT_ROWS, PROPOSED, SeqInput, SeqOutput, Step, Streams
from disagg.runner.residents import Changes, Residents
from disagg.runner.rows import FIELDS, Fields, Shape, aligned_places
from disagg.runner.sampling.results import read_choices
from disagg.runner.shapes import Shapes

Words = NDArray[np.int32]
Columns = dict[str, Any]  # by the name of a field of the upload: its entries, as a list or an array

# A pick is a row of logits. `Picks` describes these fields, but for "picked": each pick's row of the batch.
_PICK_FIELDS = "picked", "residents", "samples", "given", "masks", "counted"
_NEGATIVE_PADDING = "positions", "last_picks", "residents", "given", "masks"


class Form(NamedTuple):
    """All that decides which kernels a step launches, and where the fields of its upload lie."""

    shape: Shape
    picks: int | None  # the number of picks, or None if every row, padding included, is its own pick
    verifies: bool = False  # whether any stream has drafts
    passes: int = 0  # of the device's proposer
    wide: bool = False  # whether any pick reports more top logprobs than the usual results have room for

    @property
    def num_picks(self) -> int:
        return self.shape.rows if self.picks is None else self.picks

    def padding(self) -> Words:
        """Returns the upload of a step without sequences, which changes no table and no cache."""
        return _layout(self)[1].copy()

    def places(self) -> dict[str, slice]:
        """Returns each field's slice of the upload. Masks and then page writes follow, from "tail" on."""
        return _layout(self)[0]


@functools.lru_cache(maxsize=64)
def _layout(form: Form) -> tuple[dict[str, slice], Words]:
    # The fields of the forward pass come first, so that their places depend on the shape alone.
    sizes = form.shape.sizes | {"header": 3} | dict.fromkeys(("asked", "last_picks"), form.shape.sequences)
    places = aligned_places(sizes | dict.fromkeys(_PICK_FIELDS, form.num_picks) | {"tail": 0})
    padding = np.zeros(places["tail"].start, np.int32)
    for name in _NEGATIVE_PADDING:
        padding[places[name]] = -1
    return places, padding


def mask_words(vocab_size: int) -> int:
    """Returns the int32 words that a mask takes in an upload: a multiple of 16 bytes."""
    return -(-vocab_size // 128) * 4


class Packed(NamedTuple):
    """A step as the device takes it, and what the host needs to read the result."""

    form: Form
    padded: bool  # whether the form's shape is one of those that graphs have
    upload: Words
    inputs: list[SeqInput]
    streams: Columns

    def outputs(self, download: Words, pass_seconds: float) -> list[SeqOutput]:
        """Returns the step's outputs. `pass_seconds` is the time of one pass of the device's proposer.

        The download has the sampler's results, and then for each sequence how many rows it kept, and its new
        length. After a proposer's pass, the counts of the new drafts follow, and those drafts.
        """
        form, streams = self.form, self.streams
        count, rows, sequences = len(streams["indices"]), len(streams["tokens"]), form.shape.sequences
        width = result_width(form.wide)
        results, rest = download[: form.num_picks * width], download[form.num_picks * width :]
        picks = rows + sum(len(item.requests) for item in self.inputs)
        choices = read_choices(results.reshape(-1, width)[:picks])
        kept, computed = rest[:count], rest[sequences : sequences + count]
        if (computed - kept > streams["last_start"]).any():
            raise ValueError("a stream's rows did not fit the positions that it had")
        if form.verifies:
            firsts = streams["starts"]
            drawn = [
                choices[first:end]
                for first, end in zip(firsts.tolist(), (firsts + kept).tolist(), strict=True)
            ]
        else:
            drawn = [[choice] for choice in choices[:count]]
        outputs = list(map(SeqOutput, computed.tolist(), drawn))
        if form.passes:
            (asked,) = streams["asked"].nonzero()
            counts, drafts = rest[2 * sequences :][asked], rest[3 * sequences :].reshape(sequences, -1)
            share, proposed = pass_seconds * form.passes / len(asked), drafts[asked, : counts.max()].tolist()
            for place, own, length in zip(asked.tolist(), proposed, counts.tolist(), strict=True):
                output = outputs[place]
                output.drafts, output.draft_seconds = own[:length], share
        of_inputs = iter(choices[rows:])
        for item in self.inputs:
            outputs.append(output := SeqOutput(item.end))
            for request in item.requests:
                (output.drawn if request.token is None else output.scored).append(next(of_inputs))
        return outputs


class Packer:
    def __init__(self, residents: Residents, vocab_size: int, shapes: Shapes | None, max_passes: int) -> None:
        """Without `shapes`, no step is padded. `max_passes` is the device proposer's, or 0 without one."""
        self._residents, self._shapes, self._max_passes = residents, shapes, max_passes
        self._mask_bytes = 4 * mask_words(vocab_size)
        # Copies of the residents' fields: the indices by sequence, and the others by index.
        self._indices: dict[int, int] = {}
        self._slots, self._samples, self._rooms = np.zeros((3, residents.table_shape[1]), np.int32)
        self._wide_draws: set[int] = set()  # the sequences whose draws need wide results

    def pack(self, step: Step, changes: Changes) -> Packed:
        """Packs a step whose `changes` the residents have taken. It must be given every step."""
        self._follow(step, changes)
        masks: list[bytes] = []
        streams = self._stream_columns(step.streams, masks)
        count, rows = len(streams["indices"]), len(streams["tokens"])
        exact, picks, every_row = Shape(streams["longest"], rows, count, rows, False), rows, True
        inputs: Columns = {}
        if step.inputs:
            inputs, own = self._input_columns(step.inputs, count, rows, masks)
            stepwise_rows = rows + own.stepwise_rows
            exact = Shape(
                max(exact.longest, own.longest),
                rows + own.rows,
                count + own.sequences,
                stepwise_rows,
                own.chunked,
            )
            picks += len(inputs["picked"])
            every_row = picks == exact.rows and inputs["picked"] == [*range(rows, picks)]
        padded = self._shapes.padded(exact) if self._shapes and exact.rows else None
        shape, passes = padded or exact, min(self._max_passes, max(step.streams.asked.values(), default=0))
        form = Form(
            shape,
            None if every_row and not shape.chunked else picks,
            rows > count,
            passes,
            self._is_wide(step),
        )

        places, upload = form.places(), form.padding()
        upload[places["starts"]] = exact.rows
        for name, place in places.items():
            first = place.start
            for values in (streams.get(name), inputs.get(name)):
                if values is not None:
                    upload[first : first + len(values)] = values
                    first += len(values)
        size, writes = self._mask_bytes, changes.page_writes
        mask_rows = np.frombuffer(b"".join([mask[:size].ljust(size, b"\0") for mask in masks]), np.int32)
        upload[places["header"]] = count, writes.shape[1], len(upload) + len(mask_rows)
        upload = np.concatenate([upload, mask_rows, writes.ravel()])
        return Packed(form, padded is not None, upload, step.inputs, streams)

    def _is_wide(self, step: Step) -> bool:
        """Returns whether any pick of a step reports more than `USUAL_LOGPROBS` top logprobs."""
        if self._wide_draws and not self._wide_draws.isdisjoint(step.streams.sequences):
            return True
        return any(
            item.sequence in self._wide_draws
            or self._residents[item.sequence].rules.prompt_logprobs > USUAL_LOGPROBS
            for item in step.inputs
            if item.requests
        )

    def _follow(self, step: Step, changes: Changes) -> None:
        for resident in changes.ended:
            del self._indices[resident.sequence]
            self._wide_draws.discard(resident.sequence)
        for resident in changes.started:
            self._indices[resident.sequence] = resident.index
            if (resident.rules.logprobs or 0) > USUAL_LOGPROBS:
                self._wide_draws.add(resident.sequence)
        for sequence in [each.sequence for each in step.growth] + [item.sequence for item in step.inputs]:
            resident = self._residents[sequence]
            index = resident.index
            self._slots[index], self._samples[index] = resident.slot, resident.sample
            self._rooms[index] = resident.room

    def _stream_columns(self, streams: Streams, masks: list[bytes]) -> Columns:
        """Returns the streams' fields, with positions and lengths counted from 0, and adds to `masks`."""
        sequences, count = streams.sequences, len(streams.sequences)
        drafts = [*map(streams.drafts.get, sequences, repeat(()))] if streams.drafts else []
        columns = _stream_rows(tuple(map(len, drafts)) or (0,) * count).copy()
        indices = np.fromiter(map(self._indices.__getitem__, sequences), np.intp, count)
        residents = indices[columns["sequences"]]
        columns.update(indices=indices, slots=self._slots[indices])
        columns.update(residents=residents, samples=self._samples[residents])
        if columns["longest"] > 1:
            columns["tokens"] = tokens = columns["tokens"].copy()
            tokens[columns["positions"] > 0] = [*chain.from_iterable(drafts)]
        if streams.asked:
            asked = np.fromiter(map(streams.asked.get, sequences, repeat(0)), np.int32, count)
            columns["asked"] = np.minimum(asked, MAX_DRAFTS)
        if streams.masks:
            columns["masks"] = numbers = columns["masks"].copy()
            first_rows = dict(zip(sequences, columns["starts"].tolist(), strict=True))
            for sequence, own in streams.masks.items():
                for row, mask in enumerate(own, first_rows[sequence]):
                    numbers[row] = _number(mask, masks)
        # The max position of each stream's first row. It stays on the host, which learns that position later.
        columns["last_start"] = self._rooms[indices] - columns["lengths"] - columns["asked"]
        return columns

    def _input_columns(
        self, inputs: list[SeqInput], streams: int, stream_rows: int, masks: list[bytes]
    ) -> tuple[Columns, Shape]:
        """Returns the inputs' fields, which follow the streams', and their own shape. It adds to `masks`."""
        fields, last_picks = Fields(), []
        picks: list[tuple[int, ...]] = []
        for item in inputs:
            resident, first = self._residents[item.sequence], stream_rows + len(fields.tokens)
            fields.add(
                resident.index,
                resident.slot,
                item.start,
                item.tokens,
                answer=item.start >= resident.num_prompt,
            )
            for request in item.requests:
                given, mask = -1 if request.token is None else request.token, _number(request.mask, masks)
                picks.append((first + request.row, resident.index, request.sample, given, mask, 0))
            last_picks.append(stream_rows + len(picks) - 1 if item.requests else -1)
        columns: Columns = dict(zip(FIELDS, fields.columns, strict=True))
        columns["sequences"] = np.add(columns["sequences"], streams)
        columns["starts"] = np.add(fields.starts, stream_rows)
        columns |= {name: [pick[field] for pick in picks] for field, name in enumerate(_PICK_FIELDS)}
        return columns | {"last_picks": last_picks}, fields.shape


@functools.lru_cache(maxsize=16)
def _stream_rows(num_drafts: tuple[int, ...]) -> Columns:
    """Returns the streams' fields that follow from each one's number of drafts. Callers share the arrays."""
    lengths = np.array(num_drafts, np.int32) + 1
    ends, of_row = lengths.cumsum(), np.arange(len(lengths)).repeat(lengths)
    rows, longest = np.arange(len(of_row)), int(lengths.max(initial=1))
    if longest > 1 and len(rows) > DRAFT_ROWS:
        raise ValueError(f"the streams of a step with drafts have more than {DRAFT_ROWS} rows")
    if longest > 1 + MAX_DRAFTS:
        raise ValueError(f"a stream has more than {MAX_DRAFTS} drafts")
    offsets, zeros, none = rows - (ends - lengths)[of_row], np.zeros_like(lengths), np.full(len(rows), -1)
    return {
        "tokens": np.full(len(rows), PROPOSED),  # the device's table has the last draw too
        "positions": offsets,
        "sequences": of_row,
        "starts": ends - lengths,
        "lengths": lengths,
        "fresh": zeros,
        "trial": lengths > 1,
        "stepwise": zeros + 1,
        "asked": zeros,
        "last_picks": ends - 1,
        "picked": rows,
        "given": none,
        "masks": none,
        "counted": offsets + 1,
        "longest": longest,  # not a field of the upload
    }


def _number(mask: bytes | None, masks: list[bytes]) -> int:
    """Adds a mask to `masks`, and returns its number there, or -1 if it allows every token."""
    if not mask:
        return -1
    masks.append(mask)
    return len(masks) - 1
