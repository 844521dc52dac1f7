"""Receives request bodies, within limits on each and on their total, and parses them off the event loop."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive

from disagg.api.charges import (
    BUDGET_BYTES,
    DOWNLOAD_BYTES,
    PIXEL_BYTES,
    POOLS_OF_PROMPTS,
    PROMPT_TOKEN_BYTES,
    Charge,
    Charges,
    count_containers,
    parsed_bytes,
)
from disagg.errors import OverloadedError
from disagg.process import first_of

TEXT_BYTES, PICTURED_BYTES = 4 << 20, 32 << 20  # the default max size of a body, without and with a tower
BODIES_IN_FLIGHT = 16  # all bodies together may take this many times the max size of one body
_INLINE_BYTES = 2048  # a larger body takes over a millisecond to tokenize
_SMALL_BYTES = 64 << 10  # a body up to this size is never dropped to make room for arriving bodies
_LARGE_BYTES = 512 << 10
# Parsing holds the GIL throughout, and longest for JSON objects and arrays. So a body may have only one of
# those for every this many bytes of the max body size. Real chats and schemas spend more bytes on each.
_BYTES_A_CONTAINER = 16
# With a vision tower, the default limit on a body is larger, to hold pictures, which are a few long strings.
# A body that needs the larger limit may have only this many commas and colons, so that it parses no slower
# than one of `TEXT_BYTES`.
_MAX_SEPARATORS = 1 << 20
# The thread pools, as (max body size, threads). A body waits only behind others of its size class. Large
# bodies get fewer threads, because tokenizing takes about 100 times the memory of its text.
_LANES = ((_SMALL_BYTES, 4), (_LARGE_BYTES, 2), (float("inf"), 1))
# After a body over `_SMALL_BYTES`, parsing pauses for this many times the CPU time that the body took.
_PAUSE_FACTOR = 2

T = TypeVar("T")


class Stay:
    """One request's lifetime in a front end.

    It holds the request's memory charges, and waits for the request's work. A wait ends if the client leaves.
    """

    def __init__(
        self, receive: Receive, intake: "Intake", lanes: list[tuple[float, ThreadPoolExecutor]]
    ) -> None:
        self._receive, self._lanes = receive, lanes
        self.charge, self._prompts = Charge(intake.charges), Charge(intake.prompt_charges)
        self.downloads, self.pixels = Charge(intake.download_charges), Charge(intake.pixel_charges)
        self.size = 0  # bytes of the request's body
        self._left: asyncio.Task[None] | None = None
        self._started: list[Future[Any]] = []
        self._closed = False

    async def run(self, work: Callable[[], T], size: int = 0) -> T:
        """Runs `work`, on a thread unless its input is small, and returns its result.

        The cost of `work` must be linear in the size of the body, or in `size` if that is larger.
        """
        if (size := max(size, self.size)) <= _INLINE_BYTES:
            return work()
        return await self.wait(next(lane for limit, lane in self._lanes if size <= limit).submit(work))

    def own(self, future: Future[T]) -> Future[T]:
        """Registers a sandbox job's future, to be cancelled when the stay ends. Any thread may call it."""
        self._started.append(future)
        if self._closed:
            future.cancel()
        return future

    async def wait(self, future: Future[T] | asyncio.Future[T], seconds: float | None = None) -> T:
        """Returns the future's result.

        Cancels the future and raises if the client leaves or `seconds` pass.
        """
        if future.done():
            return future.result()
        waited = asyncio.wrap_future(future)
        self._left = self._left or asyncio.create_task(_until_left(self._receive))
        try:
            await first_of(waited, self._left, timeout=seconds)
            if not waited.done():
                raise ClientDisconnect if self._left.done() else TimeoutError
            return waited.result()
        finally:
            waited.cancel()
            del future, waited  # a future's exception would refer back to this frame, making a cycle

    def keep(self, nbytes: int) -> None:
        """Ends the request's preparation, and sets its memory charge to `nbytes`.

        The stay stops watching for a disconnect, since the reply does that from here on.
        """
        self.charge.keep(nbytes)
        if self._left:
            self._left.cancel()
        while self._started:
            self._started.pop().cancel()

    def keep_prompts(self, tokens: int) -> None:
        """Charges the request for its prompts' tokens, or refuses it."""
        self._prompts.keep(tokens * PROMPT_TOKEN_BYTES)

    def close(self) -> None:
        self._closed = True
        self.keep_prompts(0)
        self.downloads.keep(0)
        self.pixels.keep(0)
        self.keep(0)


async def _until_left(receive: Receive) -> None:
    """Returns when the client has disconnected.

    As a method of `Stay` this would make a reference cycle, because a cancelled task keeps its frame.
    """
    while (await receive())["type"] != "http.disconnect":
        pass


class ParsingShare:
    """Limits the parsing of bodies to a share of the GIL's time, so the event loop catches up after each.

    Bodies are parsed one at a time, so the event loop never stalls for longer than one body takes.
    """

    def __init__(self) -> None:
        self._lock, self._pause_ends = threading.Lock(), 0.0

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        """Waits for the previous body and the pause after it, and then lets the caller parse alone."""
        with self._lock:
            time.sleep(max(0.0, self._pause_ends - time.monotonic()))
            began = time.thread_time()
            try:
                yield
            finally:
                self._pause_ends = time.monotonic() + _PAUSE_FACTOR * (time.thread_time() - began)


class Intake:
    """Receives and parses all of a front end's request bodies, and owns their memory budgets."""

    def __init__(self, max_bytes: int | None, seconds: float, *, pictured: bool = False) -> None:
        """`max_bytes` limits a body. Its default is larger with `pictured`, for a model with a tower."""
        self._max_bytes, self._seconds = max_bytes or (PICTURED_BYTES if pictured else TEXT_BYTES), seconds
        self._budget = BODIES_IN_FLIGHT * max(self._max_bytes, TEXT_BYTES)
        self._text_bytes = max(max_bytes or 0, TEXT_BYTES)
        self._max_containers = self._text_bytes // _BYTES_A_CONTAINER
        self.held = 0  # bytes of the raw bodies now in memory
        self._arriving: dict[asyncio.Timeout, bytearray] = {}  # bodies being received, oldest first
        self.charges, self.prompt_charges = Charges(), Charges()
        self.download_charges, self.pixel_charges = Charges(DOWNLOAD_BYTES), Charges(PIXEL_BYTES)
        self._lanes = [(limit, ThreadPoolExecutor(threads, "disagg body")) for limit, threads in _LANES]
        self._parsing = ParsingShare()

    def stay(self, receive: Receive) -> Stay:
        """Begins a request's stay. The caller must close the stay when the response has ended."""
        return Stay(receive, self, self._lanes)

    def fit_pools(self, tokens: int) -> None:
        """Sizes the memory budget for prompts, given the `tokens` that all the workers' pools hold."""
        self.prompt_charges.budget = max(BUDGET_BYTES, POOLS_OF_PROMPTS * tokens * PROMPT_TOKEN_BYTES)

    async def read(self, request: Request, stay: Stay, interpret: Callable[[bytes], T]) -> T:
        """Receives a body, waits for room to parse it, and returns `interpret` of its bytes."""
        data = bytearray()
        try:
            await self._receive(request, data)
            stay.size = len(data)
            admitted = self.charges.admit(stay.charge, parsed_bytes(data))
            try:
                await stay.wait(admitted, self._seconds)
            except TimeoutError:
                raise OverloadedError("the server has no room for so large a body; try again later") from None
            return await stay.run(lambda: self._parse(bytes(data), interpret))
        finally:
            self._free(data)

    async def _receive(self, request: Request, data: bytearray) -> None:
        self._check_size(int(request.headers.get("content-length", 0)))
        deadline = asyncio.timeout(self._seconds)
        self._arriving[deadline] = data
        try:
            async with deadline:
                async for chunk in request.stream():
                    data += chunk
                    self.held += len(chunk)
                    self._check_size(len(data))
                    self._make_room()
                    if deadline not in self._arriving:
                        raise TimeoutError
        except TimeoutError:
            if deadline not in self._arriving:
                raise OverloadedError("too many large bodies are arriving at once; try again later") from None
            message = f"the body did not arrive within {self._seconds:g} s"
            raise HTTPException(408, message, {"connection": "close"}) from None
        finally:
            self._arriving.pop(deadline, None)

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise HTTPException(
                413, f"the body is over the limit of {self._max_bytes} bytes (--max-body-bytes)"
            )

    def _parse(self, body: bytes, interpret: Callable[[bytes], T]) -> T:
        """Returns `interpret(body)`. A large body first waits for its `ParsingShare`.

        A body with so many objects and arrays that parsing it would stall other requests is refused.
        """
        if len(body) <= _SMALL_BYTES:
            return interpret(body)
        with self._parsing.taken():
            if len(body) > self._text_bytes and body.count(b",") + body.count(b":") > _MAX_SEPARATORS:
                problem = (
                    f"a body of over {self._text_bytes} bytes may have {_MAX_SEPARATORS:,} commas and colons"
                )
                raise HTTPException(413, problem)
            limit = self._max_containers
            if body.count(b"{") + body.count(b"[") > limit and count_containers(body) > limit:
                raise HTTPException(413, f"the body has more than {limit:,} JSON objects and arrays")
            return interpret(body)

    def _make_room(self) -> None:
        """If over budget, drops the oldest large bodies still arriving, so stalled uploads block nobody."""
        for deadline, data in list(self._arriving.items()) if self.held > self._budget else ():
            if self.held > self._budget and len(data) > _SMALL_BYTES and not deadline.expired():
                del self._arriving[deadline]
                self._free(data)
                deadline.reschedule(0)

    def _free(self, data: bytearray) -> None:
        self.held -= len(data)
        data.clear()
