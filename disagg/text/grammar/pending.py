"""The jobs that a worker's samples have in its sandbox, and how long a step waits for them."""

import itertools
import logging
import time

from disagg.errors import DisaggError, GrammarError
from disagg.sandbox.forks import Fork
from disagg.sandbox.lanes import Account, Job, Sandbox

MAX_WAIT, _MIN_WAIT = 0.03, 0.005

log = logging.getLogger(__name__)


class Place:
    """Which fork holds a sample's state, and how many tokens it has read. The sandbox's lock guards it."""

    _numbers = itertools.count()

    def __init__(self) -> None:
        self.number, self.consumed = next(self._numbers), 0
        self.fork: Fork | None = None
        # The fork has the sample's state; only an outcome proves that, as a fork may not reach every job of a
        # batch.
        self.started = False
        self.rewinds = True  # False once the grammar has failed to roll a draft back

    def enter(self, fork: Fork) -> None:
        if fork is not self.fork:
            self.leave()
            self.fork = fork

    def leave(self) -> None:
        """Tells the current fork to forget the sample, whose tokens must then be replayed."""
        if self.fork:
            self.fork.notes.append(self.number)
        self.fork, self.consumed, self.started = None, 0, False


class Pending(Job):
    """A job that a sample's next draw needs. A step waits for it only if it is `quick`."""

    def __init__(self, account: Account, place: Place) -> None:
        super().__init__(account)
        self.place = place
        self.quick, self.expected_seconds = True, 0.0
        self.done = False
        self.error: Exception | None = None


class Outbox:
    """Collects the jobs of one step, so that they go to the sandbox together."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self.unsent: dict[Pending, None] = {}
        self._patience = MAX_WAIT  # the seconds that the next step may still wait, for all its jobs together
        self._max_wait = MAX_WAIT

    def limit_wait(self, seconds: float) -> None:
        """Lets later steps wait at most this long for their jobs, and never longer than `MAX_WAIT`."""
        self._max_wait = min(seconds, MAX_WAIT)

    def renew_patience(self) -> None:
        self._patience = self._max_wait

    def send(self) -> None:
        """Submits all the unsent jobs, and waits briefly for those that should be quick."""
        jobs, self.unsent = self.unsent, {}
        quick = [job for job in jobs if job.quick]
        self.sandbox.submit(jobs)
        if quick and self._patience > 0:
            seconds = min(self._patience, _MIN_WAIT + 2 * sum(job.expected_seconds for job in quick))
            began = time.monotonic()
            with self.sandbox.news:
                self.sandbox.news.wait_for(lambda: all(job.done for job in quick), seconds)
            self._patience -= time.monotonic() - began

    def has_ended(self, job: Pending) -> bool:
        """Returns whether a job has its result, after sending it if need be. Raises if the job failed."""
        if job in self.unsent:
            self.send()
        if not job.done:
            return False
        if isinstance(job.error, DisaggError):
            raise GrammarError(str(job.error))
        if job.error:
            log.warning("%s", job.error)
            raise GrammarError("the matcher crashed; see the worker's log")
        return True

    def drop(self, job: Pending) -> None:
        """Withdraws a sample's last job, and tells its fork to forget the sample."""
        with self.sandbox.news:
            self.unsent.pop(job, None)
            self.sandbox.withdraw(job)
            job.place.leave()
