"""The base of Responses and Messages replies, in which an answer is a list of content blocks."""

import uuid
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from pydantic_core import to_json

from disagg.api.event_templates import encode, template_of
from disagg.api.generation import Update
from disagg.api.reply import Reply, Submitted
from disagg.api.tools import Json
from disagg.text.parsers.parts import Answer, Part, ToolCall

BlockKind = Literal["reasoning", "content", "call"]


@dataclass
class ReplyBlock:
    """One content block of a reply: a run of reasoning, a run of text, or a tool call."""

    kind: BlockKind
    index: int
    call: ToolCall | None
    pieces: list[str] = field(default_factory=list)  # pieces of the text, or of a call's arguments
    complete: bool = False
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlocksReply(Reply):
    """A reply that groups one answer's parts into content blocks.

    A subclass supplies the stream's events: `_begun` and `_ended` for the reply, and `_opened`, `_grown` and
    `_closed` for each content block. `_whole` returns the reply as one object.
    """

    def __init__(self, submitted: Submitted, stream: bool) -> None:
        super().__init__(submitted, stream)
        self._blocks, self._count = list[ReplyBlock](), 0
        self._answer = Answer()  # follows the calls; the text is in the blocks
        self._open: ReplyBlock | None = None
        self._template = b""  # of the open block's `_grown` event
        self._queued: list[bytes] = []  # a stream's events for the updates that are being taken
        self._last: Update
        self._reasoning_tokens = 0

    @abstractmethod
    def _begun(self) -> Iterator[Json]: ...

    @abstractmethod
    def _opened(self, block: ReplyBlock) -> Iterator[Json]: ...

    @abstractmethod
    def _grown(self, block: ReplyBlock) -> Json:
        """Returns the event that adds text to a content block, with `BLANK` for the text."""

    @abstractmethod
    def _closed(self, block: ReplyBlock) -> Iterator[Json]: ...

    @abstractmethod
    def _ended(self) -> Iterator[Json]: ...

    @abstractmethod
    def _whole(self) -> Json: ...

    def _event(self, event: Json) -> bytes:
        return _encoded(event)

    def _delta_event(self, text: str) -> bytes:
        return self._template % encode(text)

    def _tokens_out(self) -> int:
        return self._count

    def _ending(self) -> Iterable[bytes]:
        return map(self._event, self._ended()) if self._streamed else [to_json(self._whole())]

    def _kept(self) -> list[ReplyBlock]:
        """Returns the content blocks, except a tool call that was cut off, which a client might run."""
        return [block for block in self._blocks if block.complete or not block.call]

    async def _read(self, prompt: int) -> None:
        async for updates in self._generations[prompt]:
            if events := self._events(prompt, updates):
                async with self._writing:
                    await self._write_pieces(events)
                self._open_shortcut(prompt)

    def _events(self, prompt: int, updates: list[Update]) -> list[bytes]:
        for update in updates:
            self._take(update)
        events, self._queued = self._queued, []
        return events

    def _queue(self, events: Iterator[Json]) -> None:
        if self._streamed:
            self._queued += map(self._event, events)

    def _take(self, update: Update) -> None:
        """Adds one token's update to the answer, and queues the stream events that it causes."""
        if not self._count:
            self._queue(self._begun())
        self._count, self._last = self._count + bool(update.choice), update
        if update.parts is None and update.text:
            self._add(Part("content", update.text))
        for part in update.parts or ():
            if part.kind == "reasoning":
                self._reasoning_tokens = self._count
            self._add(part)
        if update.finish_reason:
            self._close(complete=update.finish_reason == "stop")

    def _add(self, part: Part) -> None:
        block = self._open
        if part.kind == "call":
            self._answer.add([part])
            self._open_block("call", self._answer.begun[-1])
        elif part.kind == "end":
            assert block
            self._answer.add([part])
            block.complete = True
            self._close(complete=True)
        else:
            if part.kind != "arguments" and not (block and block.kind == part.kind):
                block = self._open_block(part.kind, None)
            assert block
            block.pieces.append(part.text)
            if self._streamed:
                self._queued.append(self._delta_event(part.text))

    def _open_block(self, kind: BlockKind, call: ToolCall | None) -> ReplyBlock:
        self._close(complete=True)
        self._open = block = ReplyBlock(kind, len(self._blocks), call)
        self._blocks.append(block)
        self._queue(self._opened(block))
        self._template = template_of(_encoded(self._grown(block)))
        return block

    def _close(self, *, complete: bool) -> None:
        """Closes the open content block, if any.

        `complete` is ignored for a call, which needs its "end" part.
        """
        if block := self._open:
            block.complete |= complete and not block.call
            self._open = None
            self._queue(self._closed(block))


def _encoded(event: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), to_json(event))
