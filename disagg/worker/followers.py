"""The other ranks of a tensor-parallel worker. Rank 0 makes every decision, and they repeat it.

Each follower is a child of rank 0, joined to it by a socket pair. When either end closes, the other
exits, so the ranks fail together.
"""

import contextlib
import functools
import queue
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Connection

import msgspec

from disagg import process
from disagg.errors import DisaggError
from disagg.peer.actions import Action, Grant, StartPull
from disagg.peer.exchange import when_all_end
from disagg.protocol import wire
from disagg.protocol.desired import DesiredState
from disagg.protocol.link import HEARTBEAT
from disagg.protocol.step import Step
from disagg.settings.specs import WorkerSpec
from disagg.worker import affinity
from disagg.worker.rank import Rank, Stepper
from disagg.worker.rank_state import RankState, refusal_of

_SILENT_SECONDS = 5 * HEARTBEAT


class Open(wire.Message):
    """Tells a follower to allocate its pool. It replies with `Opened`."""

    counts: tuple[int, ...]  # the number of blocks in each group


class Prepare(wire.Message):
    """Tells a follower to check that it can apply a state. It replies with `Prepared`."""

    state: DesiredState
    whole: bool  # as for `RankState.prepare`


class Apply(wire.Message):
    """Tells a follower to apply the state that it has prepared. It replies with `Opened`."""

    state: DesiredState


class Opened(wire.Message):
    address: bytes  # of the rank's pool


class Prepared(wire.Message):
    refusal: str | None


class Stepped(wire.Message):
    pass


class Granted(wire.Message):
    pass


class PullEnded(wire.Message):
    id: int
    error: str | None


class Crashed(wire.Message):
    error: str


Command = Open | Prepare | Apply | Step | Action
Reply = Opened | Prepared | Stepped | Granted | PullEnded | Crashed | None  # None is a heartbeat
_decode_command: Callable[[bytes], Command] = msgspec.msgpack.Decoder(Command).decode
_decode_reply: Callable[[bytes], Reply] = msgspec.msgpack.Decoder(Reply).decode


class Follower:
    """Rank 0's handle on another rank."""

    def __init__(self, spec: WorkerSpec, index: int, store: int, died: Callable[[str], None]) -> None:
        start, variables = process.Start(spec, store, rank=index), affinity.environment(spec, index)
        self._process, self._connection = process.spawn("disagg.worker", start, variables)
        self._sending = threading.Lock()  # the thread of a change of the desired state also sends commands
        # The rank replies to each `Open` and `Apply` with its transfer endpoint's address.
        self.addresses: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.refusals: queue.SimpleQueue[str | None] = queue.SimpleQueue()  # one for each `Prepare`
        self.steps_done = threading.Semaphore(0)
        self._granted = threading.Semaphore(0)
        self._pulls: dict[int, Future[None]] = {}
        self._heard_at = time.monotonic()
        self._closed = False
        threading.Thread(target=self._listen, args=(index, died), daemon=True).start()

    @property
    def silent(self) -> bool:
        return time.monotonic() - self._heard_at > _SILENT_SECONDS

    def send(self, body: Command) -> list[Future[None]]:
        """Sends the rank a command.

        For a pull, returns a list with the future of that rank's transfer. For a grant, it waits until the
        grant is in force.
        """
        started = [self._pulls.setdefault(body.id, Future())] if isinstance(body, StartPull) else []
        with self._sending, contextlib.suppress(ConnectionError):  # `_listen` reports the rank's death
            self._connection.send_bytes(wire.encode(body))
        if isinstance(body, Grant):
            self._granted.acquire()  # or else a quick receiver could be refused by this rank
        return started

    def close(self) -> None:
        self._closed = True
        self._process.kill()
        self._process.wait()

    def _listen(self, index: int, died: Callable[[str], None]) -> None:
        why = "its process ended"
        try:
            while True:
                reply = _decode_reply(self._connection.recv_bytes())
                self._heard_at = time.monotonic()
                match reply:
                    case Opened(address):
                        self.addresses.put(address)
                    case Prepared(refusal):
                        self.refusals.put(refusal)
                    case Stepped():
                        self.steps_done.release()
                    case Granted():
                        self._granted.release()
                    case PullEnded(pull, None):
                        self._pulls.pop(pull).set_result(None)
                    case PullEnded(pull, error):
                        self._pulls.pop(pull).set_exception(DisaggError(error))
                    case Crashed(error):
                        why = error
        except (EOFError, OSError):
            if not self._closed:
                died(f"rank {index}: {why}")


def follow(start: process.Start[WorkerSpec], leader: Connection) -> None:
    """Runs a follower rank: it carries out rank 0's commands until the process exits."""
    lock = threading.Lock()
    # A terminal or a service manager signals every rank, and only rank 0 knows when the worker has drained.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)

    def reply(body: Reply) -> None:
        with lock, contextlib.suppress(ConnectionError):  # the loop below notices that rank 0 has gone
            leader.send_bytes(wire.encode(body))

    def pull_ended(pull: int, error: str | None) -> None:
        reply(PullEnded(pull, error))

    def crash(error: BaseException) -> None:
        reply(Crashed(process.describe(error)))
        process.exit_now(1)

    def beat() -> None:
        while True:
            reply(None)
            time.sleep(HEARTBEAT)

    def change(command: Prepare | Apply) -> None:
        try:
            if isinstance(command, Prepare):
                reply(Prepared(refusal_of(lambda: state.prepare(command.state, whole=command.whole))))
            else:
                reply(Opened(state.apply(command.state)))
        except Exception as error:
            crash(error)

    try:
        threading.Thread(target=beat, daemon=True).start()
        rank = Rank(start.spec, start.rank, start.descriptor)
        state = RankState(start.spec, rank)
        stepper = Stepper(rank, lambda *_: reply(Stepped()), crash)
        cores = affinity.rank_cores(start.spec, start.rank)
        while True:
            match _decode_command(leader.recv_bytes()):
                case Open(counts):
                    rank.open(*counts)
                    reply(Opened(rank.address))
                case Prepare() | Apply() as command:
                    threading.Thread(target=change, args=(command,), daemon=True).start()
                case Step() as step:
                    stepper.submit(step, cores)
                case StartPull(id=pull) as action:
                    when_all_end(rank.exchange.perform(action), functools.partial(pull_ended, pull))
                case Grant() as action:
                    rank.exchange.perform(action)
                    reply(Granted())
                case action:
                    rank.exchange.perform(action)
    except (EOFError, ConnectionError):
        process.exit_now(0)
    except Exception as error:
        crash(error)
