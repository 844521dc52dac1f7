"""A model whose every output is a hash of the cache that it reads, so that any wrong byte shows.

With two forms, the hash also depends on each token's form, and a state on any chunk that ended unaligned.
Beside its entry for each token, the model may keep windows, and entries that each pool several tokens.
"""

from dataclasses import dataclass, field
from itertools import chain

from cache_manager.groups import FIRST_WINDOW, PAGES, SLOTS
from disagg.protocol.step import Choice, SeqOutput

VOCABULARY = 1000
RUBBISH = -7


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

    def __init__(self, parts, hybrid, weights):
        self.parts, self.hybrid, self.weights = parts, hybrid, weights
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
        value = hash((self.everything(), params.seed, sample, seen, *(mask or ())))
        return Choice(value % VOCABULARY, logprob=-float(value % 9973))

    def score(self, token):
        return Choice(token, logprob=-float(hash((self.everything(), token)) % 9973))


def mask_after(answer):
    return hash(tuple(answer)).to_bytes(8, signed=True)


def reference(prompt, params, sample, world, weights=0):
    """A sample's choices and the prompt's scores, computed with no cache manager at all."""
    tokens, choices, scores, forms = list(prompt), [], [], world.forms
    context = Context(world.parts, world.hybrid, weights)
    for position, token in enumerate(tokens):
        if world.hybrid and forms.two and position == len(prompt):
            context.state = forms.after_chunk(context.state, position)
        context.add(token, forms.chunked(position, len(prompt)))
        if position + 1 < len(prompt):
            scores.append(context.score(prompt[position + 1]))
        else:
            mask = params.structured_outputs and mask_after(tokens[len(prompt) :])
            choices.append(context.draw(params, sample, tokens, mask))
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
    drawn: int | None = None
    requests: int = 0  # of its last input
    told: list = field(default_factory=list)  # by proposals


class Memory:
    """One worker's pool and runner. A block is (group, number).

    A page has an entry for each token, and then the pooled ones. A slot has the state and the unfinished
    entry.
    """

    def __init__(self, counts, page_size, weights, forms, parts):
        self.page_size, self.weights, self.forms, self.parts = page_size, weights, forms, parts
        self.blocks = {(group, n): self.rubbish() for group, count in enumerate(counts) for n in range(count)}
        self.sequences = {}

    def rubbish(self):
        return [RUBBISH] * 2 * self.page_size

    def written_by(self, step):
        blocks = {(group, to) for group, copies in enumerate(step.copies) for _, to in copies}
        for item in step.inputs:
            count = (item.reach - 1) // self.page_size + 1 - item.start // self.page_size
            blocks.update((group, page) for group, pages in _tables(item) for page in pages[-count:])
            if item.slot is not None:
                blocks.add((SLOTS, item.slot))
        return blocks

    def run(self, step):
        for sequence in step.released:
            del self.sequences[sequence]
        for group, copies in enumerate(step.copies):
            for source, target in copies:
                self.blocks[group, target] = list(self.blocks[group, source])
        return [self._compute(item) for item in step.inputs]

    def _page(self, own, group, position):
        page = own.tables.get((group, position // self.page_size))
        return self.rubbish() if page is None else self.blocks[group, page]

    def _read(self, own, item):
        """The context that the pool has for the tokens before an input."""
        context, size, start = (
            Context(self.parts, item.slot is not None, self.weights),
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

    def _compute(self, item):
        if setup := item.setup:
            assert item.sequence not in self.sequences, "a sequence is set up twice"
            params, history = setup.params, list(setup.history)
            if isinstance(params, int):
                sibling = self.sequences[params]
                params = sibling.params
                history[:0] = sibling.history[: setup.num_prompt] if params.penalized else []
            self.sequences[item.sequence] = Resident(params, setup.num_prompt, history, {})
        own = self.sequences[item.sequence]
        last = -(-item.reach // self.page_size)
        for group, pages in _tables(item):
            own.tables |= {(group, number): page for number, page in enumerate(pages, last - len(pages))}
        context = self._read(own, item)
        assert item.tokens or own.requests == 1, "a step runs ahead of one that has no single draw"
        chunked = self.forms.chunked(item.start, own.num_prompt)
        assert not (chunked and (item.drafts or item.proposal)), "a prompt's chunk has drafts"
        output, own.requests = SeqOutput(item.end), len(item.requests)
        for row, token in enumerate(item.tokens or [own.drawn]):
            position = item.start + row
            if item.drafts and row and (position > output.computed or token != output.drawn[-1].token):
                output.computed = min(output.computed, position)
                self._spoil(own, position, hash((token, -1)))
                continue
            before = len(context.pooled)
            context.add(token, chunked)
            pooled = context.pooled[-1] if len(context.pooled) > before else RUBBISH
            self._write(
                own, position, context.entries[-1], pooled, [latest[-1] for latest in context.windows]
            )
            if position == len(own.history):
                own.history.append(token)
            for request in (request for request in item.requests if request.row == row):
                if request.token is None:
                    output.drawn.append(context.draw(own.params, request.sample, own.history, request.mask))
                    own.drawn = output.drawn[-1].token
                else:
                    output.scored.append(context.score(request.token))
        if context.hybrid:
            state = self.forms.after_chunk(context.state, item.end) if chunked else context.state
            self.blocks[SLOTS, item.slot] = [state, context.unfinished]
        if item.proposal:
            for position in range(item.end, item.reach):  # as a prediction layer does
                self._spoil(own, position, RUBBISH)
            output.drafts = self._propose(own, item, output, context)
        return output

    def _propose(self, own, item, output, context):
        """It knows the next tokens, and gets one in four wrong."""
        own.told += item.proposal.tokens
        assert own.told[item.start :] == item.tokens[:1], "a proposer has other tokens than the sequence"
        tokens, drafts = own.told + [choice.token for choice in output.drawn], []
        for _ in range(item.proposal.count):
            context.add(tokens[-1], False)
            mask = own.params.structured_outputs and mask_after(tokens[own.num_prompt :])
            choice = context.draw(own.params, item.requests[0].sample, tokens, mask)
            tokens.append(choice.token)
            drafts.append(choice.token if hash((choice.logprob, item.start)) % 4 else VOCABULARY - 1)
        return drafts


def _tables(item):
    return [(PAGES, item.pages), *enumerate(item.windows, FIRST_WINDOW)]
