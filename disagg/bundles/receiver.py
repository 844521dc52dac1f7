"""The receiver: a front end's child process, which makes bundles of one trainer's broadcasts.

A collective cannot be interrupted, and after one has failed the two sides no longer agree on what comes next.
So the receiver exits whenever a transfer goes wrong, and the unfinished update is lost.
"""

import contextlib
import logging
import math
import re
import socket
import threading
import time
from typing import TYPE_CHECKING, Any, NoReturn

import msgspec

from disagg import process
from disagg.bundles.broadcasts import InitInfo, UpdateInfo
from disagg.bundles.files import OpenFile
from disagg.bundles.transfer import MUST_INIT, Begin, Call, Finish, ReceiverSpec, Reply, Shutdown, is_own_user
from disagg.errors import DisaggError, InvalidRequestError

if TYPE_CHECKING:
    from disagg.bundles.updates import Updates

_POLL_SECONDS = 0.25

log = logging.getLogger("disagg.bundles.receiver")


class Receiver:
    """Answers the front ends' calls, each on its own thread, and exits if the trainer fails."""

    def __init__(self, spec: ReceiverSpec) -> None:
        self._spec = spec
        self._updates: Updates | None = None  # set once the trainer's group has formed
        self._busy, self._ending = threading.Lock(), threading.Lock()
        self._callers: set[socket.socket] = set()  # the connections that wait for a reply
        self._deadline = math.inf  # the time by which the trainer must make progress

    def serve(self, listener: socket.socket) -> NoReturn:
        listener.settimeout(_POLL_SECONDS)
        while time.monotonic() < self._deadline:
            with contextlib.suppress(TimeoutError):
                caller, _ = listener.accept()
                threading.Thread(target=self._answer, args=(caller,), daemon=True).start()
        late = "sent nothing" if self._updates else "did not join"
        self._end(f"the trainer {late} for {self._spec.stall_seconds:g} s")

    def _answer(self, caller: socket.socket) -> None:
        with caller, caller.makefile("rb") as lines, contextlib.suppress(OSError, msgspec.DecodeError):
            if not is_own_user(caller):
                return
            call: Call = msgspec.json.decode(lines.readline(), type=Call)
            if isinstance(call, Shutdown):
                self._end("the transfer was shut down")
            self._callers.add(caller)
            if self._ending.locked() or not self._busy.acquire(blocking=False):
                self._end("a call came before the last one was answered", invalid=True)
            reply, _held = self._perform(call)
            self._deadline = math.inf
            self._callers.discard(caller)
            self._busy.release()
            caller.sendall(msgspec.json.encode(reply) + b"\n")
            lines.read()  # `_held` stays open until the caller has opened it too

    def _perform(self, call: Call) -> tuple[Reply, OpenFile | None]:
        try:
            if isinstance(call, InitInfo):
                self._join(call)
            elif not self._updates:
                raise InvalidRequestError("the trainer has not joined yet")
            elif isinstance(call, UpdateInfo):
                return Reply(self._updates.receive(call, self._expect_progress)), None
            elif isinstance(call, Begin):
                self._updates.begin()
            elif isinstance(call, Finish):
                bundle, file = self._updates.finish(call.over, partial=call.partial)
                return Reply(bundle=bundle), file
        except DisaggError as error:
            if isinstance(call, InitInfo | UpdateInfo):
                self._end(str(error), invalid=isinstance(error, InvalidRequestError))
            return Reply(str(error), isinstance(error, InvalidRequestError)), None
        except (RuntimeError, OSError) as error:  # torch reports the faults of networks and memory as these
            self._end(f"the transfer has failed: {_first_sentence(error)}")
        except Exception as error:
            self._end(process.describe(error))
        return Reply(), None

    def _join(self, info: InitInfo) -> None:
        with process.importing():
            from disagg.bundles import groups
            from disagg.bundles.updates import Updates

        self._expect_progress()
        # torch gets twice our timeout, so that ours, which has the clearer message, expires first.
        group, store = groups.join(self._spec.backend, info, 2 * self._spec.stall_seconds)
        self._updates = Updates(group, info)
        if store:
            threading.Thread(target=self._watch, args=(store,), daemon=True).start()
        log.info("joined a trainer over %s", self._spec.backend)

    def _watch(self, store: Any) -> None:
        """Ends the process when the trainer's store closes. A collective may never notice a dead peer."""
        with contextlib.suppress(RuntimeError):
            while True:
                store.num_keys()
                time.sleep(_POLL_SECONDS)
        self._end("the trainer has left")

    def _expect_progress(self) -> None:
        self._deadline = time.monotonic() + self._spec.stall_seconds

    def _end(self, why: str, *, invalid: bool = False) -> NoReturn:
        self._ending.acquire()  # only the first cause is reported
        callers = list(self._callers)
        log.log(logging.WARNING if callers else logging.INFO, "%s", why)
        reply = Reply(f"{why}; no weights have changed: {MUST_INIT}", invalid)
        for caller in callers:
            with contextlib.suppress(OSError):
                caller.sendall(msgspec.json.encode(reply) + b"\n")
        process.exit_now(0)


def _first_sentence(error: Exception) -> str:
    """Returns an error's first sentence, without the file name and line number that Gloo puts before it."""
    return re.split(r"\. |\n", re.sub(r"^\[\S+\] ", "", str(error).strip()))[0]


def main() -> NoReturn:
    parent, start = process.meet_parent(process.Start[ReceiverSpec], lambda _: "receiver")
    process.run_for(parent, lambda _: Receiver(start.spec).serve(socket.socket(fileno=start.descriptor)))


if __name__ == "__main__":
    main()
