"""The reply to a completion or a chat completion: a list of choices, either whole or streamed as chunks."""

import asyncio
import copy
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic_core import to_json

from disagg.api.errors import Failure
from disagg.api.event_templates import BLANK, encode, template_of
from disagg.api.generation import Update
from disagg.api.openai.formats import Format, Json
from disagg.api.reply import Reply, Submitted
from disagg.api.spliced import Spliced

_DONE = b"data: [DONE]\n\n"
_CHUNK_BYTES = 256  # max bytes that every chunk repeats besides `_head`: its field names, and the usage


class ChoicesReply(Reply):
    def __init__(self, submitted: Submitted, form: Format[Any]) -> None:
        super().__init__(submitted, form.body.stream)
        self._form, self._opening = form, form.opening()
        self._head = form.head(self._name, self._model)
        self._choices: dict[int, Spliced] = {}  # by index; used only if the reply is not streamed
        self._closing = Spliced()
        self._templates: dict[int, bytes] = {}  # by index, for a choice's chunks between its first and last
        options = form.body.stream_options
        self._counting = options.continuous_usage_stats and options.include_usage  # each chunk has `usage`
        self._size = 0  # the bytes so far, without what each choice or chunk repeats
        self._repeated = len(to_json(self._head)) + _CHUNK_BYTES

    def _count(self, more: int) -> None:
        """Adds `more` bytes to the reply's size, and raises if the reply is then too large."""
        self._size += more
        self._budget.check_size(self._size)

    def _keep(self, whole: Spliced, part: Json, copies: int = 1) -> None:
        """Adds `part` to `whole`, and charges for its memory. The reply will repeat it `copies` times."""
        grown = whole.add(part)
        self._count(grown * copies)
        self._budget.hold(self, grown)

    async def _read(self, prompt: int) -> None:
        await (self._stream if self._streamed else self._gather)(prompt)

    def _ending(self) -> Iterable[bytes]:
        if not self._streamed:
            choices = [choice for _, choice in sorted(self._choices.items())]
            fields = {**self._head, **_fingerprint(self._versions()), "usage": self._usage(), **self._opening}
            return _with_choices(fields, choices, self._closing)
        wanted = self._form.body.stream_options.include_usage
        return _event({**self._head, "choices": [], "usage": self._usage()}) if wanted else b"", _DONE

    def _failure_event(self, failure: Failure) -> bytes:
        return _event(failure.for_openai()) + _DONE

    def _tokens_out(self) -> int:
        return sum(self._form.completion_tokens)

    async def _preface(self, prompt: int) -> Spliced:
        """Returns the fields with which each choice of a prompt begins, such as the echoed prompt."""
        preface = Spliced()
        for part in self._form.preface(prompt, self._generations[prompt]):
            self._keep(preface, part, self._form.body.n)
            await asyncio.sleep(0)
        return preface

    async def _gather(self, prompt: int) -> None:
        """Collects one prompt's choices in memory, for a reply that is not streamed."""
        form, first_index, preface = self._form, prompt * self._form.body.n, None
        pending: list[list[Update]] = [[] for _ in range(form.body.n)]
        async for updates in self._generations[prompt]:
            for update in updates:
                (block := pending[update.sample]).append(update)
                if update.finish_reason or len(block) == form.tokens_at_once:
                    async with self._writing:
                        preface = preface or await self._preface(prompt)
                        if (index := first_index + update.sample) not in self._choices:
                            self._choices[index] = copy.deepcopy(preface)
                        self._keep(self._choices[index], form.choice(index, block))
                        block.clear()
                        await asyncio.sleep(0)
        for part in form.closing(self._generations[prompt]):
            self._keep(self._closing, part)
            await asyncio.sleep(0)

    async def _stream(self, prompt: int) -> None:
        """Writes one chunk for each token of one prompt's samples. Chunks that are ready share a write."""
        form, first_index, preface = self._form, prompt * self._form.body.n, None
        begun = [not form.has_preface] * form.body.n
        async for updates in self._generations[prompt]:
            async with self._writing:
                events: list[bytes] = []
                for update in updates:
                    index = first_index + update.sample
                    if begun[update.sample]:
                        events.append(self._chunk(index, update))
                        if len(events) < form.tokens_at_once:
                            continue
                        await self._write(b"".join(events))
                    else:
                        begun[update.sample], preface = True, preface or await self._preface(prompt)
                        self._count((whole := copy.deepcopy(preface)).add(form.choice(index, (update,))))
                        pieces = _with_choices(self._fields(index, update), [whole])
                        await self._write_pieces([*events, b"data: ", *pieces, b"\n\n"])
                    events.clear()
                    await asyncio.sleep(0)
                if events:
                    await self._write(b"".join(events))
            if all(begun):
                self._open_shortcut(prompt)

    def _events(self, prompt: int, updates: list[Update]) -> list[bytes]:
        first_index = prompt * self._form.body.n
        return [self._chunk(first_index + update.sample, update) for update in updates]

    def _chunk(self, index: int, update: Update) -> bytes:
        """Returns the event for the next token of choice `index`, and counts it towards the reply's size."""
        form, template = self._form, self._templates.get(index)
        if template is None or update.finish_reason:
            choice = form.choice(index, (update,))
            event = _event(self._fields(index, update) | {"choices": [choice]})
            if form.only_deltas and not update.finish_reason:
                self._templates[index] = self._template(index)
        elif self._counting:
            delta, (prompt, out) = form.delta(index, update), form.counts(index)
            event = template % (encode(out), encode(prompt + out), encode(delta))
        else:
            event = template % encode(form.delta(index, update))
        if len(event) > self._repeated:
            self._count(len(event) - self._repeated)
        return event

    def _fields(self, index: int, update: Update) -> Json:
        """Returns the fields before `choices` in an update's chunk, once its choice has been formatted."""
        fields, self._opening = self._head | self._opening, {}
        if update.weight_versions:
            fields |= _fingerprint(span.version for span in update.weight_versions)
        if self._counting:
            prompt, out = self._form.counts(index)
            fields["usage"] = _usage(prompt, out, prompt + out)
        return fields

    def _template(self, index: int) -> bytes:
        """Returns a template for choice `index`. Its blanks are the two counts, if any, and the delta."""
        prompt, _ = self._form.counts(index)
        usage = {"usage": _usage(prompt, BLANK, BLANK)} if self._counting else {}
        return template_of(_event(self._head | usage | {"choices": [self._form.blank_choice(index)]}))

    def _usage(self) -> Json:
        prompt, cached = self._trail.tokens_in
        out = self._tokens_out()
        return _usage(prompt, out, prompt + out) | {"prompt_tokens_details": {"cached_tokens": cached}}


def _with_choices(fields: Json, choices: list[Spliced], more: Spliced | None = None) -> Iterator[bytes]:
    """Yields the pieces of a JSON object that has `fields`, then `choices`, then the fields of `more`."""
    yield to_json(fields)[:-1] + b',"choices":['
    for number, choice in enumerate(choices):
        yield b"," * bool(number)
        yield from choice.pieces()
    yield b"]"
    yield from more.members(first=False) if more else ()
    yield b"}"


def _fingerprint(versions: Iterable[str]) -> Json:
    """Returns the field that names the versions of the weights. It is null if no token was drawn."""
    return {"system_fingerprint": ",".join(versions) or None}


def _usage(prompt: int, completion: int | str, total: int | str) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": total}


def _event(chunk: Json) -> bytes:
    return b"data: %b\n\n" % to_json(chunk)
