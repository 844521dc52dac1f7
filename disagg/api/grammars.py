"""Builds and test-compiles each request's grammar in a sandbox, so that no schema can hurt other requests."""

import contextlib
import functools
import hashlib
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError

from disagg.checkpoint.hub import Checkpoint
from disagg.errors import InvalidRequestError
from disagg.protocol.sampling_params import StructuredOutputsParams
from disagg.sandbox.forks import pack
from disagg.sandbox.inside import Service
from disagg.sandbox.lanes import Sandbox
from disagg.text.answer import AnswerForm

_REMEMBERED = 1024
_REMEMBERED_CHARS = 16 << 20
_REFUSAL = "the schema or grammar cannot be enforced"


def _load_trials(checkpoint: Checkpoint) -> Service:
    from disagg.text.grammar.matching import GrammarCompiler  # only the sandbox needs llguidance

    return GrammarCompiler(checkpoint)


def _ready(grammar: str) -> Future[str]:
    future: Future[str] = Future()
    future.set_result(grammar)
    return future


def _follow(attempt: Future[str], result: Future[str], retry: Callable[[], Future[str]] | None) -> None:
    """Gives `result` the outcome of `attempt`, or that of `retry()` if the attempt is refused as invalid.

    Cancelling `result` cancels whichever of the two is running.
    """
    # A strong reference would make a cycle, and keep the retry's arguments until a garbage collection.
    known = weakref.ref(attempt)

    def cancel(_: object) -> None:
        if live := known():
            live.cancel()

    def settle(done: Future[str]) -> None:
        with contextlib.suppress(InvalidStateError, CancelledError):  # the result has been cancelled
            if not (error := done.exception()):
                result.set_result(done.result())
            elif retry and isinstance(error, InvalidRequestError):
                _follow(retry(), result, None)
            else:
                result.set_exception(error)

    result.add_done_callback(cancel)
    attempt.add_done_callback(settle)


class Grammars:
    """Builds grammars in a sandbox, and caches the recent ones. Any thread may call it."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.sandbox = Sandbox(functools.partial(_load_trials, checkpoint))
        self._known: dict[bytes, str] = {}  # grammars by the hash of their inputs, least recently used first
        self._chars, self._lock = 0, threading.Lock()

    def write(self, wanted: StructuredOutputsParams | None, form: AnswerForm) -> Future[str]:
        """Returns a future of the answer's grammar, which is done once the grammar has compiled.

        The grammar is "" if the answer is unconstrained. Cancelling the future ends the sandbox's job.

        If the schema of a non-strict tool does not compile, the grammar allows that tool any arguments. If
        the tools are too complex together, or exceed the sandbox's budget, every non-strict tool is allowed
        any arguments.
        """
        if not (wanted or form.constrains_calls):
            return _ready("")
        pickled = pack((wanted, form))
        key = hashlib.blake2b(pickled).digest()
        with self._lock:
            if key in self._known:
                self._known[key] = self._known.pop(key)
                return _ready(self._known[key])
        future = self.sandbox.call(pickled, _REFUSAL)
        if lenient := form.lenient_tools:
            exact, future, looser = future, Future(), form.loosened(lenient)
            _follow(exact, future, lambda: self.sandbox.call(pack((wanted, looser)), _REFUSAL))
        future.add_done_callback(functools.partial(self._remember, key))
        return future

    def _remember(self, key: bytes, future: Future[str]) -> None:
        if future.cancelled() or future.exception():
            return
        with self._lock:
            self._chars += len(future.result()) - len(self._known.pop(key, ""))
            self._known[key] = future.result()
            while len(self._known) > _REMEMBERED or self._chars > _REMEMBERED_CHARS:
                self._chars -= len(self._known.pop(next(iter(self._known))))
