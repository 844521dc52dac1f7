"""Decides where and when a sandbox's jobs run, and whose fault it is when a fork dies.

Nothing can interrupt a job but the end of its process, and nobody knows its cost in advance. So there are a
few lanes, each a thread and a fork, with growing budgets. An account's jobs start in the first lane. When one
exceeds the budget, the kernel ends the fork, and the account moves on to the next lane, where the job starts
again. Beyond the last lane the job fails. So a cheap job never waits for more than a few small budgets.

A fork may keep state between jobs, but only what its jobs can make again in a new fork.
"""

import contextlib
import itertools
import signal
import threading
import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any

from disagg.errors import GrammarError, InvalidRequestError, OverBudgetError, UnavailableError
from disagg.sandbox.forks import Fork, ForkServer
from disagg.sandbox.inside import SLICE_SECONDS, Budget, Outcome, Service

CALL_BUDGETS = (Budget(0.05, 64 << 20), Budget(0.25, 128 << 20), Budget(3.0, 256 << 20, niceness=5))
_IDLE_SECONDS = 30.0  # a lane that is idle for this long ends its fork, to free the fork's memory
_MAX_ACCIDENTS = 3  # a job fails once its fork has died this many times for a reason other than a limit


class Account:
    """The lane and the recent cost of one request, which all of its jobs share."""

    _numbers = itertools.count()

    def __init__(self, lane: int = 0) -> None:
        self.lane, self.number = lane, next(self._numbers)
        self.seconds: float | None = None  # the processor time of the account's latest job
        self.failure: Exception | None = None  # set when the account holds too much memory for the last lane


class Job(ABC):
    """A piece of work for a sandbox. A lane's thread calls its methods, with the sandbox's lock held."""

    def __init__(self, account: Account) -> None:
        self.account = account
        # The fork died in this job's batch, so the job runs alone until it has an outcome.
        self.suspect = False
        self.accidents = 0

    @abstractmethod
    def argument(self, fork: Fork) -> Any:
        """Returns the value to send to `fork`, the child process that will run this job."""

    @abstractmethod
    def finish(self, outcome: Outcome) -> bool:
        """Takes an outcome, and returns whether the job is done. If it is not, it is queued again."""


class _Lane:
    def __init__(self, budget: Budget, lock: "threading.RLock") -> None:
        self.budget, self.has_work = budget, threading.Condition(lock)
        self.waiting: dict[Job, None] = {}  # the longest waiting first
        self.running: list[Job] = []
        self.thread: threading.Thread | None = None
        self.fork: Fork | None = None
        self.grown: Counter[Account] = Counter()  # the fork's growth in bytes, by the account that caused it
        self._cheapest_first = False

    def next_batch(self) -> list[Job]:
        """Removes and returns the next waiting jobs: as many as should fill a time slice, or one.

        Batches alternate between the cheapest accounts' jobs and the longest-waiting jobs. A new account
        counts as costly. Among equals the newest goes first, so that it does not wait behind an earlier
        burst.
        """

        def seconds(job: Job) -> float:
            known = job.account.seconds
            return self.budget.seconds if known is None or job.suspect else known

        jobs = list(self.waiting)
        self._cheapest_first = not self._cheapest_first
        if self._cheapest_first:
            counts = Counter(job.account for job in jobs)
            jobs.sort(key=lambda job: (seconds(job) * counts[job.account], -job.account.number))
        totals = itertools.accumulate(map(seconds, jobs))
        batch = jobs[: max(1, sum(total <= SLICE_SECONDS for total in totals))]
        for job in batch:
            del self.waiting[job]
        return batch


class Sandbox:
    """Runs jobs on the service that `load` returns. No process starts before `start` or the first job.

    Accounts skip the `reserved` lanes, unless their owner puts them there. After each batch, the condition
    `news` is notified and `on_news` is called on the lane's thread. Any thread may call the methods.
    """

    def __init__(
        self,
        load: Callable[[], Service],
        budgets: Sequence[Budget] = CALL_BUDGETS,
        reserved: Iterable[int] = (),
        on_news: Callable[[], None] = lambda: None,
    ) -> None:
        lock = threading.RLock()
        self.news = threading.Condition(lock)
        self._server, self._on_news = ForkServer(load), on_news
        self._lanes, self._reserved = [_Lane(budget, lock) for budget in budgets], set(reserved)
        self._jobs: set[Job] = set()  # waiting or running, and still wanted
        self._closed = False

    def call(self, argument: Any, what: str, field: str | None = None, lane: int = 0) -> "Future[Any]":
        """Submits one job on a new account, and returns its future. Cancelling the future ends the job.

        An error about the budget or a grammar begins with `what`, and names the request's `field`. A job
        that is known to be costly may start in a later `lane`.
        """
        job = _Call(argument, what, field, lane)
        # A reference cycle would keep `argument` alive until the next garbage collection.
        known = weakref.ref(job)

        def withdraw(_: object) -> None:
            if live := known():
                self.withdraw(live)

        job.future.add_done_callback(withdraw)
        self.submit([job])
        return job.future

    def start(self) -> None:
        """Loads the service in the background, so that the first job need not wait for it."""
        with self.news:
            if not self._closed:
                self._open(self._lanes[0])

    def submit(self, jobs: Iterable[Job]) -> None:
        with self.news:
            for job in jobs:
                self._jobs.add(job)
                self._queue(job)

    def withdraw(self, job: Job) -> None:
        """Drops a job. If it is running alone in the last lane, also kills that lane's fork."""
        with self.news:
            self._jobs.discard(job)
            for lane in self._lanes:
                lane.waiting.pop(job, None)
            last = self._lanes[-1]
            if last.running == [job] and last.fork:
                last.fork.kill()

    def close(self) -> None:
        """Fails every job, and ends the processes. It is safe to call twice."""
        with self.news:
            self._closed = True
            for job in list(self._jobs):
                self._queue(job)
            for lane in self._lanes:
                lane.has_work.notify()
        self._server.kill()
        for lane in self._lanes:
            if lane.thread:
                lane.thread.join()
        self._server.close()

    def _queue(self, job: Job) -> None:
        """Puts a job that is still wanted in its account's lane, or fails it if it can no longer run."""
        if failure := UnavailableError("the server is stopping") if self._closed else job.account.failure:
            self._fail(job, failure)
        elif job in self._jobs:
            lane = self._lanes[job.account.lane]
            lane.waiting[job] = None
            lane.has_work.notify()
            self._open(lane)

    def _open(self, lane: _Lane) -> None:
        if not lane.thread:
            lane.thread = threading.Thread(None, self._serve, "disagg sandbox", [lane], daemon=True)
            lane.thread.start()

    def _fail(self, job: Job, error: Exception) -> None:
        if job in self._jobs:
            self._jobs.remove(job)
            job.finish(Outcome(None, error, 0.0, 0))

    def _serve(self, lane: _Lane) -> None:
        self._run_batch(lane)  # makes the fork, even if no job has come yet
        self._on_news()
        while not self._closed:
            with self.news:
                busy = lane.has_work.wait_for(lambda: lane.waiting or self._closed, _IDLE_SECONDS)
            if busy and not self._closed:
                self._run_batch(lane)
                self._on_news()
            else:
                self._end_fork(lane)
        self._end_fork(lane)

    def _run_batch(self, lane: _Lane) -> None:
        try:
            fork = lane.fork = lane.fork or self._server.fork(lane.budget)
        except Exception as error:
            with self.news:
                while lane.waiting:
                    self._fail(lane.waiting.popitem()[0], error)
            return
        with self.news:
            batch = lane.running = lane.next_batch()
            arguments = [job.argument(fork) for job in batch]
        if not batch:
            return
        if outcomes := fork.run(arguments):
            self._record(lane, batch, outcomes)
            return
        grown, code = lane.grown, self._end_fork(lane)
        with self.news:
            lane.running = []
            self._blame(lane, batch, code, grown)
            again, lane.waiting = [*lane.waiting, *batch], {}  # an account that moves takes all of its jobs
            for job in again:
                self._queue(job)

    def _record(self, lane: _Lane, batch: list[Job], outcomes: list[Outcome]) -> None:
        with self.news:
            lane.running = []
            for job in batch[len(outcomes) :]:
                self._queue(job)
            for job, outcome in zip(batch, outcomes, strict=False):
                job.account.seconds, job.suspect, job.accidents = outcome.seconds, False, 0
                if outcome.grown:
                    lane.grown[job.account] += outcome.grown
                if job in self._jobs and job.finish(outcome):
                    self._jobs.discard(job)
                else:
                    self._queue(job)
            self.news.notify_all()

    def _end_fork(self, lane: _Lane) -> int:
        with self.news:
            fork, lane.fork, lane.grown = lane.fork, None, Counter()
        return self._server.end(fork) if fork else 0

    def _blame(self, lane: _Lane, batch: list[Job], code: int, grown: Counter[Account]) -> None:
        """Handles the death of a lane's fork: by the exit `code`, moves, isolates or fails the culprit."""
        job, budget = batch[0], lane.budget
        too_large = OverBudgetError(f"it is too large: it takes over {budget.nbytes >> 20} MiB of memory")
        unexplained = budget.nbytes - grown.total()  # an upper bound on the bytes that the batch itself took
        if code == -signal.SIGABRT and grown and max(grown.values()) > unexplained:
            self._make_room(lane, grown, too_large)
        elif len(batch) > 1:
            for each in batch:
                each.suspect = True
        elif code == -signal.SIGSEGV:
            self._fail(job, OverBudgetError("it is too deep: its parts or references nest too far"))
        elif code not in (-signal.SIGPROF, -signal.SIGABRT):
            job.accidents += 1
            if job.accidents >= _MAX_ACCIDENTS:
                self._fail(job, OverBudgetError(f"its process keeps ending, with exit code {code}"))
        elif not self._move_on(job.account, lane):
            too_slow = OverBudgetError(f"it is too complex: it takes over {budget.seconds:g} s")
            self._fail(job, too_slow if code == -signal.SIGPROF else too_large)

    def _make_room(self, lane: _Lane, grown: Counter[Account], too_large: Exception) -> None:
        """Moves the largest accounts of a full fork to a later lane, until half of its growth is freed.

        In the last lane, fails the largest account instead.

        If only one of many small accounts moved, the next fork would fill again at once.
        """
        to_free = grown.total() / 2
        for account, nbytes in grown.most_common():
            if not self._move_on(account, lane):
                account.failure = too_large
                return
            if (to_free := to_free - nbytes) <= 0:
                return

    def _move_on(self, account: Account, lane: _Lane) -> bool:
        """Moves the account to a lane after `lane`. Returns False if there is no unreserved one."""
        later = set(range(self._lanes.index(lane) + 1, len(self._lanes))) - self._reserved
        if later:
            account.lane, account.seconds = max(account.lane, min(later)), None
        return bool(later)


class _Call(Job):
    def __init__(self, argument: Any, what: str, field: str | None, lane: int) -> None:
        super().__init__(Account(lane))
        self._argument, self._what, self._field = argument, what, field
        self.future: Future[Any] = Future()

    def argument(self, fork: Fork) -> Any:
        return self._argument

    def finish(self, outcome: Outcome) -> bool:
        with contextlib.suppress(InvalidStateError):  # the future has just been cancelled
            if isinstance(outcome.error, GrammarError | OverBudgetError):
                self.future.set_exception(InvalidRequestError(f"{self._what}: {outcome.error}", self._field))
            elif outcome.error:
                self.future.set_exception(outcome.error)
            else:
                self.future.set_result(outcome.value)
        return True
