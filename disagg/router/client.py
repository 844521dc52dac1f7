"""Runs a `ClientSession` on a socket and an asyncio loop."""

import asyncio
import random
import time
from collections.abc import Callable
from typing import Any

from disagg import net
from disagg.bundles import Shelf
from disagg.errors import DisaggError, InvalidRequestError, UnavailableError
from disagg.protocol import frontend as f
from disagg.protocol.link import HEARTBEAT
from disagg.router.pixels import PixelServer, listening_host
from disagg.router.session import ClientSession

_ANSWER_SECONDS = 10.0
_ABSENT_SECONDS = 1.0  # `ask_if_present` gives up once the router has been silent for this long
_MIN_WAIT = 10.0  # requests wait at least this many seconds for a router, so that its restart fails none


class RouterClient:
    """A connection to the router, for a front end or a supervisor.

    Make, use and close it on one running loop. Call `wake` after changing its session. `advertise` is the
    host at which workers reach this process for pixels, if that is not the one on which it listens.
    """

    def __init__(
        self,
        address: str,
        key: bytes,
        hello: f.Attach,
        wait: float = 0.0,
        kind: str = "front end",
        advertise: str | None = None,
    ) -> None:
        self._address, self._key, self._kind, self._advertise = address, key, kind, advertise
        self._pixel_server: PixelServer | None = None
        self._control = ""  # the router's address for which the pixel server was opened
        self._wait = wait = max(wait, _MIN_WAIT)
        self.session = ClientSession(hello, wait, random.Random(), time.monotonic(), self._pixel_source)
        self._loop = asyncio.get_running_loop()
        # Resolves to the reason why the client can no longer be used.
        self.ended: asyncio.Future[Exception] = self._loop.create_future()
        self._dealer = net.Dealer(address, key, kind)
        self._answers: dict[int, asyncio.Future[f.Answer]] = {}
        # Calls to make once all the messages that have arrived are taken, so that tokens can share a write.
        self.after_receiving: list[Callable[[], None]] = []
        self.on_state: Callable[[], None] = lambda: None  # called whenever `state` has been replaced
        self._seen_state = self.state
        self._awake = False
        self._loop.add_reader(self._dealer.socket.fileno(), self._pump)
        self._timer = self._loop.call_later(0, self._tick)

    @property
    def state(self) -> f.ServerState:
        return self.session.state

    def close(self, error: Exception | None = None) -> None:
        """Fails every request and closes the socket. A second call does nothing."""
        if not self.ended.done():
            self.ended.set_result(error or DisaggError("the server has stopped"))
            self.session.fail_all(UnavailableError(str(self.ended.result())))
            self._timer.cancel()
            self._loop.remove_reader(self._dealer.socket.fileno())
            self._dealer.close()
            self._close_pixel_server()

    def new_shelf(self) -> Shelf:
        return Shelf(self._address, self._key, self._advertise)

    @property
    def listening_host(self) -> str:
        """The host on which this process must listen, so that the router's workers can reach it."""
        return listening_host(self._address, self.state.control)

    def _pixel_source(self) -> str:
        """Returns the address at which workers pull pixels. Its socket is opened for the first image."""
        if self._control != self.state.control:  # a new router may have workers on other hosts
            self._close_pixel_server()
        if not self._pixel_server:
            self._control = self.state.control
            host = self.listening_host
            self._pixel_server = PixelServer(host, self._key, self.session.pixels, self._advertise)
        return self._pixel_server.address

    def _close_pixel_server(self) -> None:
        if self._pixel_server:
            self._pixel_server.close()
            self._pixel_server = None

    async def ask(
        self, question: Callable[[int], f.Question], seconds: float | None = _ANSWER_SECONDS
    ) -> Any:
        """Sends the router a question, and returns the answer's value.

        `question` builds the message from an id. If the router restarts meanwhile, the question is sent
        again.
        """
        number = next(self.session.ids)
        self.session.questions[number] = question(number)
        future = self._answers[number] = self._loop.create_future()
        self.wake()
        try:
            answer = await asyncio.wait_for(future, seconds)
        except TimeoutError:
            raise UnavailableError("the router does not answer") from None
        finally:
            del self._answers[number]
            self.session.questions.pop(number, None)
        if answer.refusal:
            raise (UnavailableError if answer.unavailable else InvalidRequestError)(answer.refusal)
        return answer.value

    async def ask_patiently(self, question: Callable[[int], f.Question]) -> Any:
        """Asks like `ask`, but waits for as long as there is a router. A change may take minutes."""
        asking, absent = asyncio.create_task(self.ask(question, None)), 0.0
        try:
            while not asking.done():
                if self.ended.done():
                    raise UnavailableError(str(self.ended.result()))
                absent = 0.0 if self.session.connected(time.monotonic()) else absent + HEARTBEAT
                if absent > self._wait:
                    raise UnavailableError(f"there has been no router for {self._wait:g} s")
                await asyncio.wait([asking], timeout=HEARTBEAT)
            return asking.result()
        finally:
            asking.cancel()

    async def ask_if_present(self, question: Callable[[int], f.Question]) -> Any:
        """Asks like `ask`, but returns None as soon as the router is known to be down or frozen."""
        asking = asyncio.create_task(self.ask(question))
        try:
            while not asking.done():
                self._pump()  # so that a stall of this process is not taken for the router's silence
                if not self.session.joined or self.session.silent(time.monotonic(), _ABSENT_SECONDS):
                    return None
                await asyncio.wait([asking], timeout=HEARTBEAT / 2)
            return asking.result()
        except UnavailableError:
            return None
        finally:
            asking.cancel()

    def wake(self) -> None:
        """Schedules a pass that sends what the session has queued, and reads what has arrived."""
        if not self._awake:
            self._awake = True
            self._loop.call_soon(self._pump)

    def _tick(self) -> None:
        self._timer = self._loop.call_later(HEARTBEAT if self.session.joined else HEARTBEAT / 4, self._tick)
        self._pump(handshakes=True)

    def _pump(self, handshakes: bool = False) -> None:
        if self.ended.done():
            return
        # This pass also sends what its callbacks queue, so their `wake` need schedule no other.
        self._awake = True
        try:
            if handshakes:
                self._dealer.check_handshakes()
            self._exchange(time.monotonic())
        except Exception as error:  # asyncio would only log the error, and every request would hang
            self.close(error)
            return
        self._awake = False
        # ZeroMQ's descriptor is edge-triggered, and a send may have consumed the edge.
        if self._dealer.readable:
            self.wake()

    def _exchange(self, now: float) -> None:
        session = self.session
        for data in self._dealer.receive():
            session.receive(data, now)
        for call in self.after_receiving:
            call()
        self.after_receiving.clear()
        if session.refusal:
            raise DisaggError(f"the router refused this {self._kind}: {session.refusal}")
        for answer in session.answers:
            if not (future := self._answers[answer.id]).done():
                future.set_result(answer)
        session.answers.clear()
        for frame in session.frames(now):
            self._dealer.send(frame)
        if self._seen_state is not session.state:
            self._seen_state = session.state
            self.on_state()
