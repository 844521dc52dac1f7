"""Reads request bodies, within bounds on each and on all together, and interprets them off the event loop."""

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
    POOLS_OF_PROMPTS,
    PROMPT_TOKEN_BYTES,
    Charge,
    Charges,
    count_containers,
    parsed_bytes,
)
from disagg.errors import OverloadedError
from disagg.process import first_of

BODIES_IN_FLIGHT = 16  # all bodies together may take the bytes of this many of the largest
_INLINE_BYTES = 2048  # a larger body takes over a millisecond to tokenize
_SMALL_BYTES = 64 << 10  # such a body is never refused for want of room
_LARGE_BYTES = 512 << 10
# Parsing holds the GIL throughout, and longest for objects and arrays. A body may have one for every so many
# bytes of the largest body. Chats and schemas spend more bytes than this on each.
_BYTES_A_CONTAINER = 16
# (Largest body, threads). A body waits only behind others of its class, and tokenizing takes about 100 times
# the memory of its text.
_LANES = ((_SMALL_BYTES, 4), (_LARGE_BYTES, 2), (float("inf"), 1))
_REST = 2  # after a body that is not small, parsing rests for so many times the time that the body took

T = TypeVar("T")


class Stay:
    """One request's time in a front end: its charge, and its waits, which end if its client leaves."""

    def __init__(
        self, receive: Receive, charge: Charge, prompts: Charge, lanes: list[tuple[float, ThreadPoolExecutor]]
    ) -> None:
        self._receive, self.charge, self._lanes = receive, charge, lanes
        self._prompts = prompts
        self.size = 0  # of its body
        self._left: asyncio.Task[None] | None = None
        self._started: list[Future[Any]] = []
        self._closed = False

    async def run(self, work: Callable[[], T], size: int = 0) -> T:
        """Do work that is linear in the body, or in a text of `size`, on a thread if that is large."""
        if (size := max(size, self.size)) <= _INLINE_BYTES:
            return work()
        return await self.wait(next(lane for most, lane in self._lanes if size <= most).submit(work))

    def own(self, future: Future[T]) -> Future[T]:
        """Have a sandbox's job ended with this stay. Any thread may call it."""
        self._started.append(future)
        if self._closed:
            future.cancel()
        return future

    async def wait(self, future: Future[T] | asyncio.Future[T], seconds: float | None = None) -> T:
        """Return the future's result. Cancel it, and raise, if the client leaves or the time passes."""
        if future.done():
            return future.result()
        waited = asyncio.wrap_future(future)
        self._left = self._left or asyncio.create_task(self._until_left())
        try:
            await first_of(waited, self._left, timeout=seconds)
            if not waited.done():
                raise ClientDisconnect if self._left.done() else TimeoutError
            return waited.result()
        finally:
            waited.cancel()
            del future, waited  # an exception that they hold would refer back to this frame

    def keep(self, nbytes: int) -> None:
        """End the preparation: the request now holds these bytes, and its reply watches the client."""
        self.charge.keep(nbytes)
        if self._left:
            self._left.cancel()
        while self._started:
            self._started.pop().cancel()

    def keep_prompts(self, tokens: int) -> None:
        """Charge the request for its prompts' tokens, or refuse it."""
        self._prompts.keep(tokens * PROMPT_TOKEN_BYTES)

    def close(self) -> None:
        self._closed = True
        self.keep_prompts(0)
        self.keep(0)

    async def _until_left(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass


class ParsingShare:
    """Keeps the parsing of bodies to a share of the GIL, so that the event loop catches up after each.

    Bodies are parsed one at a time, and the loop stalls for no longer than one takes.
    """

    def __init__(self) -> None:
        self._lock, self._rested = threading.Lock(), 0.0

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        with self._lock:
            time.sleep(max(0.0, self._rested - time.monotonic()))
            began = time.thread_time()
            try:
                yield
            finally:
                self._rested = time.monotonic() + _REST * (time.thread_time() - began)


class Intake:
    def __init__(self, max_bytes: int, seconds: float) -> None:
        self._max_bytes, self._seconds = max_bytes, seconds
        self._budget = BODIES_IN_FLIGHT * max(max_bytes, 4 << 20)
        self._max_containers = max(max_bytes, 4 << 20) // _BYTES_A_CONTAINER
        self.held = 0  # bytes
        self._arriving: dict[asyncio.Timeout, bytearray] = {}  # eldest first
        self.charges, self.prompt_charges = Charges(), Charges()
        self._lanes = [(most, ThreadPoolExecutor(threads, "disagg body")) for most, threads in _LANES]
        self._parsing = ParsingShare()

    def stay(self, receive: Receive) -> Stay:
        """Begin a request's stay. Close it when the response has ended."""
        return Stay(receive, Charge(self.charges), Charge(self.prompt_charges), self._lanes)

    def fit_pools(self, tokens: int) -> None:
        """Size the budget of prompts for workers whose pools hold this many tokens."""
        self.prompt_charges.budget = max(BUDGET_BYTES, POOLS_OF_PROMPTS * tokens * PROMPT_TOKEN_BYTES)

    async def read(self, request: Request, stay: Stay, interpret: Callable[[bytes], T]) -> T:
        """Receive a body, wait for room to parse it, and interpret it."""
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
            raise HTTPException(413, f"the body is over the limit of {self._max_bytes} bytes")

    def _parse(self, body: bytes, interpret: Callable[[bytes], T]) -> T:
        """Interpret a body in its turn. Refuse one that would stall the other requests."""
        if len(body) <= _SMALL_BYTES:
            return interpret(body)
        with self._parsing.taken():
            most = self._max_containers
            if body.count(b"{") + body.count(b"[") > most and count_containers(body) > most:
                raise HTTPException(413, f"the body has more than {most:,} JSON objects and arrays")
            return interpret(body)

    def _make_room(self) -> None:
        """Drop the large bodies that have been arriving for longest, so stalled ones keep nobody out."""
        for deadline, data in list(self._arriving.items()) if self.held > self._budget else ():
            if self.held > self._budget and len(data) > _SMALL_BYTES and not deadline.expired():
                del self._arriving[deadline]
                self._free(data)
                deadline.reschedule(0)

    def _free(self, data: bytearray) -> None:
        self.held -= len(data)
        data.clear()
