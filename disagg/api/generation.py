"""`Generation`: one submitted prompt, whose results its client reads as they arrive."""

import asyncio
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal, Self

import msgspec

from disagg.errors import DisaggError, InvalidRequestError
from disagg.protocol import wire
from disagg.protocol.images import PicturedPrompt
from disagg.protocol.sampling_params import FinishReason, SamplingParams
from disagg.protocol.step import Choice
from disagg.router.client import RouterClient
from disagg.router.session import Submission
from disagg.sandbox.forks import pack
from disagg.sandbox.lanes import Sandbox
from disagg.text import TextStream, Tokenizer, guard
from disagg.text.answer import AnswerForm, AnswerStream, schema_of
from disagg.text.parsers.parts import Part
from disagg.text.schema.document import TooComplexError

MAX_UNREAD_TOKENS = 1024  # for each sample
MAX_UNREAD_ENTRIES = 1 << 18  # for each prompt: its samples' tokens, and their logprobs' alternatives

SampleEnd = Literal[FinishReason, "abort"]


@dataclass(frozen=True)
class Checked:
    """A prompt and its parameters, after `FrontEnd.check` has accepted them."""

    prompt: list[int]  # as a client may see it: with the model's placeholder for each token of an image
    params: SamplingParams  # as the client gave them
    # The parameters for the workers: with a seed, `max_tokens` and every end token, and with no strings to
    # stop at or to ban.
    resolved: SamplingParams
    fills_context: bool  # whether the resolved `max_tokens` reaches the end of the context
    form: AnswerForm
    marks: list[int]  # token counts at which a hybrid model takes snapshots, and windows stay cached
    pictured: PicturedPrompt | None = None

    @property
    def grammar(self) -> str:
        wanted = self.resolved.structured_outputs
        return (wanted and wanted.grammar) or ""

    @property
    def max_tokens(self) -> int:
        assert self.resolved.max_tokens
        return self.resolved.max_tokens

    def limited(self, max_tokens: int) -> "Checked":
        return dataclasses.replace(self, resolved=dataclasses.replace(self.resolved, max_tokens=max_tokens))


@dataclass(frozen=True)
class WeightVersionSpan:
    """A sample's tokens from `start` up to `end`, which one version of the weights drew."""

    version: str
    start: int
    end: int


class Update(msgspec.Struct, gc=False):
    """One new token of one sample, with the text that it adds."""

    sample: int
    choice: Choice | None  # None if the finish reason is "abort", which comes without a token
    text: str
    offset: int  # where the token starts in its sample's text
    finish_reason: SampleEnd | None
    stop_reason: str | int | None  # the client's stop string or stop token; None for the model's EOS
    parts: list[Part] | None  # None unless the answer is parsed
    weight_versions: list[WeightVersionSpan] | None = None  # of the whole sample; set with a finish reason


def drawn(updates: Iterable[Update]) -> list[Choice]:
    """Returns the tokens of these updates."""
    return [update.choice for update in updates if update.choice]


class Generation(Submission):
    """An async iterator over one prompt's results. Each item is the list of updates since the last read.

    While too many updates are unread, the prompt is paused, and no worker computes it. An update that
    completes a structured answer, or a call of a strict or custom tool, is yielded only if that answer or
    call is valid.
    """

    def __init__(
        self,
        name: str,
        checked: Checked,
        place: int,
        tokenizer: Tokenizer,
        client: RouterClient,
        checks: Sandbox,
    ):
        super().__init__(name, checked.prompt, checked.resolved, checked.fills_context, place)
        self._client, self._own_stops = client, checked.params.stop_token_ids
        self._checks = checks  # the sandbox for `guard.objection` checks too slow for the event loop
        self.pictured = checked.pictured
        self.marks, self._parsed = checked.marks, not checked.form.plain
        stream = partial(AnswerStream, form=checked.form) if self._parsed else TextStream
        self._texts = [stream(tokenizer, self.prompt, checked.params) for _ in self.outputs]
        schema, self._piece = schema_of(checked.params.structured_outputs), tokenizer.piece
        guarded = schema is not None or checked.form.constrains_calls
        self._claims = [guard.Claims(checked.form, schema) for _ in self.outputs if guarded]
        self._updates: list[Update] = []
        self.finished: dict[int, SampleEnd] = {}  # the finish reason of each sample that has ended
        entries = 1 + (checked.params.logprobs or 0)
        self._max_unread = min(MAX_UNREAD_TOKENS * len(self._texts), MAX_UNREAD_ENTRIES // entries)
        self.paused = False
        self._error: DisaggError | None = None
        self._news: asyncio.Future[None] | None = None  # the future on which the reader last waited
        # While the reader waits, new updates are first offered to this function, which saves waking a task.
        # If it returns True, the reader never sees them. If it raises, the reader does.
        self.shortcut: Callable[[list[Update]], bool] | None = None

    def prompt_logprobs(self) -> Iterator[Choice]:
        """Yields the logprobs of every prompt token but the first.

        If the request asked for them, all have arrived by the first update.
        """
        for block in self.scores:
            yield from wire.decode(block, list[Choice])

    def cancel(self) -> None:
        if self.outputs:
            self._client.session.cancel(self)
            self._client.wake()

    def push(self, sample: int, choice: Choice, reason: FinishReason | None) -> None:
        """Detokenizes a sample's new token, checks for a stop string, and queues the `Update`."""
        stream = self._texts[sample]
        offset, text = stream.length, stream.push(choice.token, reason)
        stop: str | int | None = choice.token if reason and choice.token in self._own_stops else None
        if stream.stop_string is not None:
            reason, stop = "stop", stream.stop_string
            self._client.session.cancel(self, sample)
        self._queue(
            Update(sample, choice, text, offset, reason, stop, stream.parts if self._parsed else None)
        )
        if len(self._updates) >= self._max_unread:
            self.paused = True
            self._client.session.pause(self)

    def abort(self, samples: list[int]) -> None:
        for sample in samples:
            stream = self._texts[sample]
            offset, text = stream.length, stream.flush()
            parts = stream.parts if self._parsed else None
            self._queue(Update(sample, None, text, offset, "abort", None, parts))
        self._deliver()

    def _queue(self, update: Update) -> None:
        if update.finish_reason:
            self.finished[update.sample] = update.finish_reason
            update.weight_versions = self._spans(update.sample)
        if not self._updates:
            self._client.after_receiving.append(self._deliver)
        self._updates.append(update)

    def _spans(self, sample: int) -> list[WeightVersionSpan]:
        end, _ = self.timeline.latest.get(sample, (0, 0.0))
        spans = []
        for version, start in reversed(self.versions.get(sample, [])):
            spans.append(WeightVersionSpan(version, start, end))
            end = start
        return spans[::-1]

    def fail(self, error: DisaggError) -> None:
        self._error = error
        self._deliver()

    def _deliver(self) -> None:
        """Passes the new updates to `shortcut`, or else wakes the reader. A busy reader finds them later."""
        if not self._news or self._news.done():
            return
        # Only the reader can end the stream, resume it or check a claim.
        routine = self.outputs and not (self.paused or self._claims)
        try:
            if routine and self.shortcut and self.shortcut(self._updates):
                self._updates = []
            else:
                self._news.set_result(None)
        except Exception as error:
            self._news.set_exception(error)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Update]:
        while not self._updates:
            if not self.outputs:
                raise self._error or StopAsyncIteration
            self._news = asyncio.get_running_loop().create_future()
            await self._news
        if self.paused and self.outputs:
            self.paused = False
            self._client.session.submit(self)
            self._client.wake()
        updates, self._updates = self._updates, []
        for update in updates if self._claims else ():
            await self._check(update)
        return updates

    async def _check(self, update: Update) -> None:
        """Raises if the update completes a structured answer or a tool call that is invalid."""
        follower = self._claims[update.sample]
        claims = list(
            follower.of_calls([Part("content", update.text)] if update.parts is None else update.parts)
        )
        if update.choice and update.finish_reason == "stop":
            end_token = self._piece(update.choice.token).decode(errors="replace")
            claims += follower.at_stop("" if isinstance(update.stop_reason, str) else end_token)
        for claim in claims:
            try:
                objection = guard.objection(claim, guard.QUICK_STEPS)
                await asyncio.sleep(0)  # many samples may end at once
            except TooComplexError:
                checking = self._checks.call(pack(claim), f"{claim.subject} cannot be checked")
                objection = await asyncio.wrap_future(checking)
            if objection:
                self.cancel()
                cause = "" if update.stop_reason is None else ": a stop string or stop token ended it"
                raise InvalidRequestError(objection + cause)
