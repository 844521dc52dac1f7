"""All that a worker knows about one sequence: a single sample, or a prompt that several samples share."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from cache_manager import RemoteHandle
from disagg.peer.phases import Event
from disagg.peer.pulls import Receiver
from disagg.protocol.constraint import Constraint
from disagg.protocol.messages import Order, Outputs, age_of
from disagg.protocol.peers import WorkerInfo
from disagg.protocol.sampling_params import SamplingParams
from disagg.protocol.step import Choice, SampleRequest
from disagg.worker.engine.images import SeqImages

Drawn = list[tuple[int, int, Choice]]  # (ticket, sample, choice)


Constrain = Callable[[SamplingParams], Constraint]


class Sequence(Receiver, ABC):
    """One list of tokens in the engine, with its phase and its memory."""

    def __init__(self, sequence_id: int, order: Order, constrain: Constrain, info: WorkerInfo) -> None:
        super().__init__(sequence_id, order.ticket, order.source)
        self.params = order.params
        self.request_age, self.first_sample = order.age, min(order.outputs)
        self.age = order.source.age if order.source else age_of(order.age, self.first_sample)
        self.tokens = list(order.prompt)  # the tokens that its cache is to cover
        self.num_prompt = len(order.prompt)
        # How many leading tokens it may share through a cache; None for all.
        self.shareable = info.shareable(self.num_prompt)
        # How many positions a stream may come to compute here. An answer's last token is never computed.
        self.limit = min(info.capacity, self.num_prompt + (order.params.max_tokens or info.capacity) - 1)
        self.marks = order.marks
        self.adapter_slot = 0  # the runner's slot with its adapter, while it has memory
        self.images: SeqImages | None = None
        self.constraint = constrain(order.params) if order.params.masked else None
        self.samples = list(order.outputs)  # the samples that have not ended
        self.hands_off = order.stop == "prefill"  # the sequence is exported as soon as it could decode
        self.exported = False  # the sequence has ended here, and continues on another worker
        self.outbound: RemoteHandle | None = None  # the lease that grows while the prompt is computed
        self.computed = 0  # tokens that the cache covers, as of the last step that has ended
        self.scheduled = 0  # the most tokens that the cache can cover when the launched steps have ended
        self.steps_in_flight = 0
        self.resident = False  # the runner has been set up with the sequence
        self.streaming = False  # the runner has its last draw, or will have, so its next rows need no input
        self.room = 0  # how many positions a stream has pages for, of which the runner knows
        self.set_outputs(order.outputs)

    @property
    def scoring(self) -> bool:
        """Whether the prompt's logprobs are still to be reported.

        If so, the whole prompt must be computed.
        """
        return self.params.prompt_logprobs is not None and not self.has_output

    @property
    def awaits_snapshot(self) -> bool:
        """Whether a step in flight ends where a snapshot is wanted. The state must stay until it is taken."""
        return self.steps_in_flight > 0 and self.scheduled == self.allocation.next_snapshot

    @property
    @abstractmethod
    def has_output(self) -> bool: ...

    @abstractmethod
    def set_outputs(self, outputs: Outputs) -> None:
        """Sets each sample's output to the tokens that were drawn on other workers."""

    @abstractmethod
    def draws(self, row: int, mask: bytes | None) -> list[SampleRequest]:
        """Returns the draws to request from `row`, the row of the last token."""

    @abstractmethod
    def take(self, choices: list[Choice], drawn: Drawn) -> None:
        """Appends a step's choices to the output, and adds those that the router still wants to `drawn`."""

    def sync(self) -> None:
        """Tells the allocation what a stream has computed, and publishes the pages that it has filled.

        A stream's steps skip that, for speed. So call this before using its allocation.
        """
        allocation = self.allocation
        if self.computed > allocation.num_computed:
            allocation.extend(self.tokens[len(allocation.tokens) : self.computed])
            allocation.mark_computed(self.computed)
            allocation.publish(snapshot=False)


class Sample(Sequence):
    """The sequence of one sample. Its tokens are the prompt and then the sample's output."""

    @property
    def has_output(self) -> bool:
        return len(self.tokens) > self.num_prompt

    def set_outputs(self, outputs: Outputs) -> None:
        self.tokens[self.num_prompt :] = outputs[self.first_sample]

    def draws(self, row: int, mask: bytes | None) -> list[SampleRequest]:
        return [SampleRequest(row, self.first_sample, mask=mask)]

    def take(self, choices: list[Choice], drawn: Drawn) -> None:
        for choice in choices:
            self.tokens.append(choice.token)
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
        self._drawing = [sample for sample in self.samples if not self.outputs[sample]]
        return [SampleRequest(row, sample, mask=mask) for sample in self._drawing]

    def take(self, choices: list[Choice], drawn: Drawn) -> None:
        if not choices:
            return
        for sample, choice in zip(self._drawing, choices, strict=True):
            if sample in self.samples:
                self.outputs[sample].append(choice.token)
                drawn.append((self.ticket, sample, choice))
                if self.params.finish_reason(choice.token, 1):
                    self.samples.remove(sample)

    def fork(self, sequence_id: int, sample: int, constrain: Constrain, info: WorkerInfo) -> Sample:
        """Returns a running sequence for one sample, which shares the prompt's pages."""
        outputs = {sample: self.outputs[sample]}
        order = Order(self.ticket, self.request_age, self.tokens, outputs, self.params, "never", None)
        seq = Sample(sequence_id, order, constrain, info)
        seq.images = self.images and self.images.fork()
        seq.on(Event.ADMIT)
        seq.allocation = self.allocation.fork()
        seq.computed = seq.scheduled = self.computed
        return seq
