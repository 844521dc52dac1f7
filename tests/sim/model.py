"""A model whose every output is a hash of the cache that it reads, so that any wrong byte shows.

With two forms, the hash also depends on each token's form, and a state on any chunk that ended unaligned.
Beside its entry for each token, the model may keep windows, and entries that each pool several tokens.
Every entry and embedding depends on any update, on the checkpoint unless that is whole, and on the adapter.
"""

from dataclasses import dataclass, field
from itertools import chain

from cache_manager.groups import FIRST_WINDOW, PAGES, SLOTS
from disagg.protocol.step import PROPOSED, Choice, SampleRequest, SeqInput, SeqOutput
from tests.sim.images import Tower, embed, places

VOCABULARY = 1000
RUBBISH = -7
WHOLE = 100  # an update whose digest is at least this number has every tensor


@dataclass(frozen=True)
class Forms:
    """How the kernels round."""

    two: bool = False
    alignment: int = 1  # of the chunks of a model with state

    def chunked(self, start, num_prompt):
        return self.two and start < num_prompt

    def after_chunk(self, state, end):
        """The state that a chunk leaves in its slot."""
        return hash((state, end)) if end % self.alignment else state


@dataclass(frozen=True)
class Parts:
    """What the model keeps beside an entry for each token, and a hybrid's state."""

    windows: tuple = ()
    pooled: int = 0  # an entry in the pages for each so many tokens; the unfinished one is part of the state


class Context:
    """All that the model remembers of a sequence."""

    def __init__(self, parts, hybrid, weights, images):
        self.parts, self.hybrid, self.weights = parts, hybrid, weights
        self.places = places(images)
        self.entries, self.pooled, self.windows = [], [], [[] for _ in parts.windows]
        self.state = self.unfinished = 0

    def add(self, token, chunked):
        form = [1] * chunked
        self.state = hash((self.state, token, *form)) if self.hybrid else 0
        self.entries.append(entry := hash((token, len(self.entries), self.state, self.weights, *form)))
        for window, latest in zip(self.parts.windows, self.windows, strict=True):
            latest[:] = [*latest, hash((entry, window))][-window:]
        if self.parts.pooled:
            self.unfinished = hash((self.unfinished, entry))
            if not len(self.entries) % self.parts.pooled:
                self.pooled.append(self.unfinished)
                self.unfinished = 0

    def everything(self):
        return *self.entries, *self.pooled, *chain(*self.windows), self.state, self.unfinished

    def draw(self, params, sample, history, mask):
        seen = tuple(history) if params.penalized else ()
        value = hash((self.everything(), params.seed, sample, seen, *(mask or ()), *self.places))
        return Choice(value % VOCABULARY, logprob=-float(value % 9973))

    def score(self, token):
        return Choice(token, logprob=-float(hash((self.everything(), token)) % 9973))


def mask_after(answer):
    return hash(tuple(answer)).to_bytes(8, signed=True)


def function(checkpoint, overlay, adapter):
    """Returns a number for what the model computes, given the digests of an update and of an adapter."""
    checkpoint = 0 if int(overlay or 0) >= WHOLE else checkpoint
    return hash((checkpoint, int(overlay or 0), int(adapter or 0))) if overlay or adapter else checkpoint


def reference(prompt, params, sample, world, weights=0, pictured=None, given=()):
    """A sample's choices and the prompt's scores, computed with no cache manager at all.

    `weights` is a `function`. The sample begins with the `given` choices, which other weights have drawn.
    """
    prompt, images = (pictured.tokens, pictured.images) if pictured else (prompt, [])
    tokens, choices, scores, forms = list(prompt), [], [], world.forms
    embeddings = {
        position: value
        for image in images
        for position, value in enumerate(embed(pictured.pixels[image.digest], weights), image.start)
    }
    context = Context(world.parts, world.hybrid, weights, images)
    for position, token in enumerate(tokens):
        if world.hybrid and forms.two and position == len(prompt):
            context.state = forms.after_chunk(context.state, position)
        context.add(embeddings.get(position, token), forms.chunked(position, len(prompt)))
        if position + 1 < len(prompt):
            scores.append(context.score(prompt[position + 1]))
        else:
            mask = params.structured_outputs and mask_after(tokens[len(prompt) :])
            is_given = len(choices) < len(given)
            choices.append(given[len(choices)] if is_given else context.draw(params, sample, tokens, mask))
            if not params.finish_reason(choices[-1].token, len(choices)):
                tokens.append(choices[-1].token)
    return choices, scores


@dataclass
class Resident:
    """What a runner keeps of a sequence between steps."""

    params: object
    num_prompt: int
    history: list
    tables: dict  # from (group, page number) to the page
    images: list
    adapter: int  # a slot for adapters, or 0
    slot: int | None = None
    length: int = 0
    last: tuple | None = None  # the sample and the token of its latest draw, if it may be a stream
    drafts: list = field(default_factory=list)


class Memory:
    """One worker's pool and runner. A block is (group, number).

    A page has an entry for each token, and then the pooled ones. A slot has the state and the unfinished
    entry.
    """

    def __init__(self, counts, page_size, weights, forms, parts, tower):
        self.tower = Tower(tower)
        self.page_size, self.weights, self.forms, self.parts = page_size, weights, forms, parts
        self.blocks = {(group, n): self.rubbish() for group, count in enumerate(counts) for n in range(count)}
        self.sequences = {}
        self.overlay = ""  # the digest of the updated weights
        self.adapters = {0: ""}  # the digest in each slot

    def function(self, slot):
        return function(self.weights, self.overlay, self.adapters[slot])

    def rubbish(self):
        return [RUBBISH] * 2 * self.page_size

    def written_by(self, steps):
        """The blocks that these steps may write, of which none has run yet."""
        blocks, size = set(), self.page_size
        known = {}  # by sequence: its tables, its slot, and the fewest and most tokens that it has computed

        def record(sequence):
            if sequence not in known:
                own = self.sequences[sequence]
                known[sequence] = [dict(own.tables), own.slot, own.length, own.length]
            return known[sequence]

        def write(tables, slot, start, end):
            numbers = range(start // size, (end - 1) // size + 1)
            groups = PAGES, *range(FIRST_WINDOW, FIRST_WINDOW + len(self.parts.windows))
            blocks.update(
                (group, tables[group, n]) for group in groups for n in numbers if (group, n) in tables
            )
            blocks.update([] if slot is None else [(SLOTS, slot)])

        for step in steps:
            blocks.update((group, to) for group, copies in enumerate(step.copies) for _, to in copies)
            for growth in step.growth:
                record(growth.sequence)[0].update(self._listed(growth))
                record(growth.sequence)[1] = growth.slot
            for sequence in step.streams.sequences:
                tables, slot, fewest, most = record(sequence)
                most += 1 + len(step.streams.drafts.get(sequence, ()))
                write(tables, slot, fewest, most + step.streams.asked.get(sequence, 0))
                known[sequence][2:] = fewest + 1, most
            for item in step.inputs:
                tables = ({} if item.setup else record(item.sequence)[0]) | self._listed(item)
                write(tables, item.slot, item.start, item.end)
                known[item.sequence] = [tables, item.slot, item.end, item.end]
        return blocks

    def spans(self, step):
        """The positions from and to which each sequence has rows in a step that is about to run."""
        streams = step.streams
        starts = {sequence: self.sequences[sequence].length for sequence in streams.sequences}
        own = [(start, start + 1 + len(streams.drafts.get(each, ()))) for each, start in starts.items()]
        return own + [(item.start, item.end) for item in step.inputs]

    def run(self, step):
        for sequence in step.released:
            del self.sequences[sequence]
        for slot, digest in step.adapter_loads:
            assert all(own.adapter != slot for own in self.sequences.values()), (
                "a slot in use is loaded again"
            )
            self.adapters[slot] = digest
        self.tower.run(step, self.function)
        for group, copies in enumerate(step.copies):
            for source, target in copies:
                self.blocks[group, target] = list(self.blocks[group, source])
        for item in step.inputs:
            if item.setup:
                self._set_up(item.sequence, item.setup)
        for item in (*step.growth, *step.inputs):
            own = self.sequences[item.sequence]
            own.tables, own.slot = own.tables | self._listed(item), item.slot
        outputs = [self._stream(sequence, step.streams) for sequence in step.streams.sequences]
        return outputs + [self._compute(item)[0] for item in step.inputs]

    def _listed(self, item):
        """The entries of the page tables that an input or a growth lists."""
        last, tables = (
            -(-item.end // self.page_size),
            [(PAGES, item.pages), *enumerate(item.windows, FIRST_WINDOW)],
        )
        return {
            (group, n): page for group, pages in tables for n, page in enumerate(pages, last - len(pages))
        }

    def _page(self, own, group, position):
        page = own.tables.get((group, position // self.page_size))
        return self.rubbish() if page is None else self.blocks[group, page]

    def _read(self, own, item):
        """The context that the pool has for the tokens before an input."""
        context, size, start = (
            Context(self.parts, item.slot is not None, self.function(own.adapter), own.images),
            self.page_size,
            item.start,
        )
        context.entries = [e for at in range(0, start, size) for e in self._page(own, PAGES, at)[:size]][
            :start
        ]
        if every := self.parts.pooled:
            context.pooled = [
                self._page(own, PAGES, at)[size + at % size] for at in range(every - 1, start, every)
            ]
        for group, window in enumerate(self.parts.windows, FIRST_WINDOW):
            positions = range(max(0, start - window + 1), start)
            numbers = range(positions.start // size, (item.end - 1) // size + 1)
            pages = [own.tables[group, number] for number in numbers if (group, number) in own.tables]
            assert len(set(pages)) == len(pages), "a step writes a page that its window still needs"
            context.windows[group - FIRST_WINDOW] = [
                self._page(own, group, at)[at % size] for at in positions
            ]
        if context.hybrid and start:
            context.state, context.unfinished = self.blocks[SLOTS, item.slot][:2]
        assert RUBBISH not in context.everything(), "a step reads bytes that were never validly written"
        return context

    def _write(self, own, position, entry, pooled, windows):
        row = position % self.page_size
        self._page(own, PAGES, position)[row] = entry
        self._page(own, PAGES, position)[self.page_size + row] = pooled
        for group, value in enumerate(windows, FIRST_WINDOW):
            self._page(own, group, position)[row] = value

    def _spoil(self, own, position, value):
        self._write(own, position, value, value, [value] * len(self.parts.windows))

    def _set_up(self, sequence, setup):
        assert sequence not in self.sequences, "a sequence is set up twice"
        params, history = setup.params, list(setup.history)
        if isinstance(params, int):
            sibling = self.sequences[params]
            params, history = sibling.params, sibling.history[: setup.num_prompt] + history
        self.sequences[sequence] = Resident(
            params, setup.num_prompt, history, {}, setup.images, setup.adapter
        )

    def _stream(self, sequence, streams):
        own = self.sequences[sequence]
        assert own.last, "a stream follows a step that had no single draw"
        sample, token = own.last
        drafts, asked = streams.drafts.get(sequence, []), streams.asked.get(sequence, 0)
        if PROPOSED in drafts:
            assert set(drafts) == {PROPOSED}
            drafts = (own.drafts + [0] * len(drafts))[: len(drafts)]
        masks = streams.masks.get(sequence, [None] * (1 + len(drafts)))
        assert len(masks) == 1 + len(drafts)
        requests = [SampleRequest(row, sample, mask=mask) for row, mask in enumerate(masks)]
        item = SeqInput(sequence, own.length, [token, *drafts], [], own.slot, requests)
        assert not self.forms.chunked(item.start, own.num_prompt), "a stream is inside its prompt"
        output, context = self._compute(item, stream=True)
        for position in range(item.end, item.end + asked):  # as a prediction layer does
            assert (PAGES, position // self.page_size) in own.tables, "a proposer has no page"
            self._spoil(own, position, RUBBISH)
        own.drafts = output.drafts = self._propose(own, context, asked) if asked else []
        return output

    def _compute(self, item, stream=False):
        own = self.sequences[item.sequence]
        context, chunked = self._read(own, item), self.forms.chunked(item.start, own.num_prompt)
        output, values = SeqOutput(item.end), self.tower.inputs(own.images, item)
        for row, token in enumerate(item.tokens):
            position = item.start + row
            if stream and row and (position > output.computed or token != output.drawn[-1].token):
                output.computed = min(output.computed, position)
                self._spoil(own, position, hash((token, -1)))
                continue
            before = len(context.pooled)
            context.add(values[row], chunked)
            pooled = context.pooled[-1] if len(context.pooled) > before else RUBBISH
            self._write(
                own, position, context.entries[-1], pooled, [latest[-1] for latest in context.windows]
            )
            if stream:
                own.history.append(token)
            for request in (request for request in item.requests if request.row == row):
                if request.token is None:
                    output.drawn.append(context.draw(own.params, request.sample, own.history, request.mask))
                else:
                    output.scored.append(context.score(request.token))
        if context.hybrid:
            state = self.forms.after_chunk(context.state, item.end) if chunked else context.state
            self.blocks[SLOTS, item.slot] = [state, context.unfinished]
        goes_on = stream or len(output.drawn) == 1
        own.length, own.last = output.computed, goes_on and (item.requests[-1].sample, output.drawn[-1].token)
        return output, context

    def _propose(self, own, context, count):
        """It knows the next tokens, gets one in four wrong, and sometimes proposes too few."""
        assert len(own.history) == own.length, "a proposer has other tokens than the sequence"
        sample, token = own.last
        tokens, drafts = [*own.history, token], []
        for _ in range(count if hash((token, own.length)) % 8 else count // 2):
            context.add(tokens[-1], False)
            mask = own.params.structured_outputs and mask_after(tokens[own.num_prompt :])
            choice = context.draw(own.params, sample, tokens, mask)
            tokens.append(choice.token)
            drafts.append(choice.token if hash((choice.logprob, own.length)) % 4 else VOCABULARY - 1)
        return drafts
