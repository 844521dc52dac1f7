"""A model whose every output is a hash of the cache that it reads, so that any wrong byte shows.

With two forms, the hash also depends on each token's form, and a state on any chunk that ended unaligned.
"""

from dataclasses import dataclass, field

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


def _advance(state, token, chunked):
    return hash((state, token, *[1] * chunked))


def _entry(token, position, state, weights, chunked):
    return hash((token, position, state, weights, *[1] * chunked))


def mask_after(answer):
    return hash(tuple(answer)).to_bytes(8, signed=True)


def _draw(entries, state, params, sample, history, mask):
    seen = tuple(history) if params.penalized else ()
    value = hash((tuple(entries), state, params.seed, sample, seen, *(mask or ())))
    return Choice(value % VOCABULARY, logprob=-float(value % 9973))


def _score(entries, state, token):
    return Choice(token, logprob=-float(hash((tuple(entries), state, token)) % 9973))


def reference(prompt, params, sample, hybrid, forms, weights=0):
    """A sample's choices and the prompt's scores, computed with no cache manager at all."""
    tokens, entries, state, choices, scores = list(prompt), [], 0, [], []
    for position, token in enumerate(tokens):
        chunked = forms.chunked(position, len(prompt))
        if hybrid and forms.two and position == len(prompt):
            state = forms.after_chunk(state, position)
        state = _advance(state, token, chunked) if hybrid else 0
        entries.append(_entry(token, position, state, weights, chunked))
        if position + 1 < len(prompt):
            scores.append(_score(entries, state, prompt[position + 1]))
        else:
            mask = params.structured_outputs and mask_after(tokens[len(prompt) :])
            choices.append(_draw(entries, state, params, sample, tokens, mask))
            if not params.finish_reason(choices[-1].token, len(choices)):
                tokens.append(choices[-1].token)
    return choices, scores


@dataclass
class Resident:
    """What a runner keeps of a sequence between steps."""

    params: object
    num_prompt: int
    history: list
    pages: list
    drawn: int | None = None
    requests: int = 0  # of its last input
    told: list = field(default_factory=list)  # by proposals


class Memory:
    """One worker's pool and runner. A block is ("page", number) or ("slot", number)."""

    def __init__(self, num_pages, page_size, num_slots, weights, forms):
        self.page_size, self.weights, self.forms = page_size, weights, forms
        self.blocks = {("page", page): [RUBBISH] * page_size for page in range(num_pages)}
        self.blocks |= {("slot", slot): [RUBBISH] for slot in range(num_slots)}
        self.sequences = {}

    def written_by(self, step):
        blocks = {
            (kind, to)
            for kind, copies in zip(("page", "slot"), step.copies, strict=False)
            for _, to in copies
        }
        for item in step.inputs:
            count = (item.reach - 1) // self.page_size + 1 - item.start // self.page_size
            blocks.update(("page", page) for page in item.pages[-count:])
            if item.slot is not None:
                blocks.add(("slot", item.slot))
        return blocks

    def run(self, step):
        for sequence in step.released:
            del self.sequences[sequence]
        for kind, copies in zip(("page", "slot"), step.copies, strict=False):
            for source, target in copies:
                self.blocks[kind, target] = list(self.blocks[kind, source])
        return [self._compute(item) for item in step.inputs]

    def _compute(self, item):
        if setup := item.setup:
            assert item.sequence not in self.sequences, "a sequence is set up twice"
            params, history = setup.params, list(setup.history)
            if isinstance(params, int):
                sibling = self.sequences[params]
                params = sibling.params
                history[:0] = sibling.history[: setup.num_prompt] if params.penalized else []
            self.sequences[item.sequence] = Resident(params, setup.num_prompt, history, [])
        own = self.sequences[item.sequence]
        own.pages[-(-item.reach // self.page_size) - len(item.pages) :] = item.pages
        pages = [self.blocks["page", page] for page in own.pages]
        entries = [entry for page in pages for entry in page][: item.start]
        hybrid = item.slot is not None
        state = self.blocks["slot", item.slot][0] if hybrid and item.start else 0
        assert RUBBISH not in (*entries, state), "a step reads bytes that were never validly written"
        assert item.tokens or own.requests == 1, "a step runs ahead of one that has no single draw"
        chunked = self.forms.chunked(item.start, own.num_prompt)
        assert not (chunked and (item.drafts or item.proposal)), "a prompt's chunk has drafts"
        output, own.requests = SeqOutput(item.end), len(item.requests)
        for row, token in enumerate(item.tokens or [own.drawn]):
            position = item.start + row
            if item.drafts and row and (position > output.computed or token != output.drawn[-1].token):
                output.computed = min(output.computed, position)
                pages[position // self.page_size][position % self.page_size] = hash((token, "rejected"))
                continue
            state = _advance(state, token, chunked) if hybrid else 0
            entries.append(_entry(token, position, state, self.weights, chunked))
            pages[position // self.page_size][position % self.page_size] = entries[-1]
            if position == len(own.history):
                own.history.append(token)
            for request in (request for request in item.requests if request.row == row):
                if request.token is None:
                    output.drawn.append(
                        _draw(entries, state, own.params, request.sample, own.history, request.mask)
                    )
                    own.drawn = output.drawn[-1].token
                else:
                    output.scored.append(_score(entries, state, request.token))
        if hybrid:
            self.blocks["slot", item.slot] = [self.forms.after_chunk(state, item.end) if chunked else state]
        if item.proposal:
            for position in range(item.end, item.reach):  # as a prediction layer does
                pages[position // self.page_size][position % self.page_size] = RUBBISH
            output.drafts = self._propose(own, item, output, entries, state)
        return output

    def _propose(self, own, item, output, entries, state):
        """It knows the next tokens, and gets one in four wrong."""
        own.told += item.proposal.tokens
        assert own.told[item.start :] == item.tokens[:1], "a proposer has other tokens than the sequence"
        tokens, drafts = own.told + [choice.token for choice in output.drawn], []
        for _ in range(item.proposal.count):
            state = _advance(state, tokens[-1], False) if item.slot is not None else 0
            entries.append(_entry(tokens[-1], len(entries), state, self.weights, False))
            mask = own.params.structured_outputs and mask_after(tokens[own.num_prompt :])
            choice = _draw(entries, state, own.params, item.requests[0].sample, tokens, mask)
            tokens.append(choice.token)
            drafts.append(choice.token if hash((choice.logprob, item.start)) % 4 else VOCABULARY - 1)
        return drafts
