"""The base of Responses and Messages replies, in which an answer is a list of content blocks."""

import asyncio
import uuid
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from pydantic_core import to_json

from disagg.api.generation import Update
from disagg.api.reply import Reply, Submitted
from disagg.api.tools import Json
from disagg.text.parsers.parts import Answer, Part, ToolCall


@dataclass
class ReplyBlock:
    """One content block of a reply: a run of reasoning, a run of text, or a tool call."""

    kind: Literal["reasoning", "content", "call"]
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
        self._answer, self._blocks, self._count = Answer(), list[ReplyBlock](), 0
        self._open: ReplyBlock | None = None
        self._last: Update
        self._reasoning_tokens = 0

    @abstractmethod
    def _begun(self) -> Iterator[Json]: ...

    @abstractmethod
    def _opened(self, block: ReplyBlock) -> Iterator[Json]: ...

    @abstractmethod
    def _grown(self, block: ReplyBlock, text: str) -> Json: ...

    @abstractmethod
    def _closed(self, block: ReplyBlock) -> Iterator[Json]: ...

    @abstractmethod
    def _ended(self) -> Iterator[Json]: ...

    @abstractmethod
    def _whole(self) -> Json: ...

    def _event(self, event: Json) -> bytes:
        return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), to_json(event))

    def _tokens_out(self) -> int:
        return self._count

    def _ending(self) -> Iterable[bytes]:
        return map(self._event, self._ended()) if self._streamed else [to_json(self._whole())]

    def _kept(self) -> list[ReplyBlock]:
        """Returns the content blocks, except a tool call that was cut off, which a client might run."""
        return [block for block in self._blocks if block.complete or not block.call]

    async def _read(self, prompt: int) -> None:
        async for updates in self._generations[prompt]:
            events = [event for update in updates for event in self._take(update)]
            if self._streamed and events:
                async with self._writing:
                    await self._write_pieces(map(self._event, events))
            await asyncio.sleep(0)

    def _take(self, update: Update) -> Iterator[Json]:
        """Adds one token's update to the answer, and yields the stream events that it causes."""
        if not self._count:
            yield from self._begun()
        self._count, self._last = self._count + 1, update
        for part in (
            [Part("content", update.text)] * bool(update.text) if update.parts is None else update.parts
        ):
            self._answer.add([part])
            if part.kind == "reasoning":
                self._reasoning_tokens = self._count
            yield from self._add(part)
        if update.finish_reason:
            yield from self._close(complete=update.finish_reason == "stop")

    def _add(self, part: Part) -> Iterator[Json]:
        if part.kind == "end":
            assert self._open
            self._open.complete = True
            yield from self._close(complete=True)
            return
        if part.kind != "arguments" and (
            part.kind == "call" or not self._open or self._open.kind != part.kind
        ):
            yield from self._close(complete=True)
            self._open = ReplyBlock(
                part.kind, len(self._blocks), self._answer.begun[-1] if part.kind == "call" else None
            )
            self._blocks.append(self._open)
            yield from self._opened(self._open)
        if part.kind != "call":
            assert self._open
            self._open.pieces.append(part.text)
            yield self._grown(self._open, part.text)

    def _close(self, *, complete: bool) -> Iterator[Json]:
        """Closes the open content block, if any.

        `complete` is ignored for a call, which needs its "end" part.
        """
        if block := self._open:
            block.complete |= complete and not block.call
            self._open = None
            yield from self._closed(block)
