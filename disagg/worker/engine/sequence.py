"""All that a worker knows about one sequence: a single sample, or a prompt that several samples share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from cache_manager import RemoteHandle
from disagg.peer.phases import Event
from disagg.peer.pulls import Receiver
from disagg.protocol.messages import Order, Outputs, age_of
from disagg.protocol.sampling_params import SamplingParams
from disagg.protocol.step import Choice, SampleRequest, SeqInput

Drawn = list[tuple[int, int, Choice]]  # (ticket, sample, choice)


@dataclass(slots=True)
class Acceptance:
    """Decaying counts of the drafts that were compared with a drawn token, and of those that matched."""

    accepted: float = 0.0
    compared: float = 0.0

    def record(self, hits: list[bool], decay: float) -> None:
        """Multiplies the counts by `decay`, and then adds drafts: true for each that matched."""
        self.accepted, self.compared = decay * self.accepted + sum(hits), decay * self.compared + len(hits)

    def rate(self, prior: float) -> float:
        """Returns the acceptance rate: the probability that a draft is right if those before it are.

        The `prior` rate has the weight of two drafts.
        """
        return (self.accepted + 2 * prior) / (self.compared + 2)


class Constraint(Protocol):
    """A sample's grammar, banned words and budget for reasoning.

    A constraint's state follows from the sample's tokens, so each worker that gets the sample builds its own.
    An empty mask allows every token.
    """

    def is_free(self, count: int) -> bool:
        """Returns whether any token may follow an answer of `count` tokens, whatever its last token is."""

    def mask(self, tokens: list[int], start: int) -> bytes | None:
        """Returns the mask of the tokens that may follow the answer `tokens[start:]`.

        It returns None while the mask is not ready, and raises `GrammarError` if the grammar fails.
        """

    def masks_after(self, drafts: list[int]) -> list[bytes]:
        """Returns the mask after each draft. Call `mask` first.

        The list ends before the first draft that the constraint rules out, and may end sooner.
        """

    def expect(self, tokens: list[int], start: int, drafts: list[int]) -> None:
        """Announces the next calls of `mask` and `masks_after`, so that a step's masks are made together."""

    def close(self) -> None:
        """Stops the work on masks, once the sequence has ended."""


Constrain = Callable[[SamplingParams], Constraint]


class Sequence(Receiver, ABC):
    """One list of tokens in the engine, with its phase and its memory."""

    def __init__(self, sequence_id: int, order: Order, constrain: Constrain, shareable: int | None) -> None:
        super().__init__(sequence_id, order.ticket, order.source)
        self.params = order.params
        self.request_age, self.first_sample = order.age, min(order.outputs)
        self.age = order.source.age if order.source else age_of(order.age, self.first_sample)
        self.tokens = list(order.prompt)  # the tokens that its cache is to cover
        self.num_prompt = len(order.prompt)
        self.shareable = shareable  # how many leading tokens it may share through a cache; None for all
        self.marks = order.marks
        self.constraint = constrain(order.params) if order.params.masked else None
        self.samples = list(order.outputs)  # the samples that have not ended
        self.hands_off = order.stop == "prefill"  # the sequence is exported as soon as it could decode
        self.exported = False  # the sequence has ended here, and continues on another worker
        self.outbound: RemoteHandle | None = None  # the lease that grows while the prompt is computed
        self.scheduled = 0  # tokens that the cache will cover when the launched steps have ended
        self.steps_in_flight = 0
        self.drafts: list[int] = []  # the proposer's guesses at the tokens after `tokens`
        self.acceptance = Acceptance()
        self.proposed_from = 0  # how many of its tokens the runner's proposer has
        self.set_outputs(order.outputs)

    @property
    def scoring(self) -> bool:
        """Whether the prompt's logprobs are still to be reported.

        If so, the whole prompt must be computed.
        """
        return self.params.prompt_logprobs is not None and not self.has_output

    @property
    @abstractmethod
    def has_output(self) -> bool: ...

    @abstractmethod
    def set_outputs(self, outputs: Outputs) -> None:
        """Sets each sample's output to the tokens that were drawn on other workers."""

    @abstractmethod
    def draws(self, row: int, mask: bytes | None) -> list[SampleRequest]:
        """Returns the draws to request from `row`, the row of the last token or of a draft."""

    @abstractmethod
    def take(self, item: SeqInput, choices: list[Choice], drawn: Drawn) -> None:
        """Appends a step's choices to the output, and adds those that the router still wants to `drawn`."""


class Sample(Sequence):
    """The sequence of one sample. Its tokens are the prompt and then the sample's output."""

    @property
    def has_output(self) -> bool:
        return len(self.tokens) > self.num_prompt

    def set_outputs(self, outputs: Outputs) -> None:
        self.tokens[self.num_prompt :] = outputs[self.first_sample]

    def draws(self, row: int, mask: bytes | None) -> list[SampleRequest]:
        return [SampleRequest(row, self.first_sample, mask=mask)]

    def take(self, item: SeqInput, choices: list[Choice], drawn: Drawn) -> None:
        for choice in choices:
            self.tokens.append(choice.token)
            if self.steps_in_flight:  # the next step is already computing this token
                self.allocation.extend([choice.token])
            if self.samples:
                drawn.append((self.ticket, self.first_sample, choice))
                if self.params.finish_reason(choice.token, len(self.tokens) - self.num_prompt):
                    self.samples.clear()


class SharedPrompt(Sequence):
    """The sequence of a prompt that several samples share.

    Its tokens are the prompt alone. It draws each sample's first token, and then forks into a `Sample` for
    each.
    """

    @property
    def has_output(self) -> bool:
        return any(self.outputs.values())

    def set_outputs(self, outputs: Outputs) -> None:
        self.outputs = outputs

    def draws(self, row: int, mask: bytes | None) -> list[SampleRequest]:
        return [SampleRequest(row, sample, mask=mask) for sample in self.samples if not self.outputs[sample]]

    def take(self, item: SeqInput, choices: list[Choice], drawn: Drawn) -> None:
        asked = (request.sample for request in item.requests if request.token is None)
        for sample, choice in zip(asked, choices, strict=True):
            if sample in self.samples:
                self.outputs[sample].append(choice.token)
                drawn.append((self.ticket, sample, choice))
                if self.params.finish_reason(choice.token, 1):
                    self.samples.remove(sample)

    def fork(self, sequence_id: int, sample: int, constrain: Constrain) -> Sample:
        """Returns a running sequence for one sample, which shares the prompt's pages."""
        outputs = {sample: self.outputs[sample]}
        order = Order(self.ticket, self.request_age, self.tokens, outputs, self.params, "never", None)
        seq = Sample(sequence_id, order, constrain, self.shareable)
        seq.on(Event.ADMIT)
        seq.allocation, seq.scheduled = self.allocation.fork(), self.scheduled
        return seq
