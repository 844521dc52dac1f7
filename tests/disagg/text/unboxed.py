"""A worker's real constraints, whose jobs run at once in this process: for tests of what a grammar allows."""

import threading
from collections import deque

from disagg.checkpoint.hub import Checkpoint
from disagg.errors import GrammarError
from disagg.sandbox.inside import Outcome
from disagg.text.grammar.constraints import Constraints
from disagg.text.grammar.matching import Matchers


class _Unboxed:
    """It is both the sandbox and its one fork."""

    def __init__(self, service):
        self.service, self.news, self.notes = service, threading.Condition(), deque()

    def submit(self, jobs):
        for job in jobs:
            while not job.finish(self._run(job.argument(self))):
                pass

    def start(self):
        pass

    def withdraw(self, job):
        pass

    def _run(self, argument):
        while self.notes:
            self.service(self.notes.popleft())
        try:
            return Outcome(self.service(argument), None, 0.0, 0)
        except GrammarError as error:
            return Outcome(None, error, 0.0, 0)


class Late(_Unboxed):
    """A sandbox whose jobs end only when a test says so."""

    def __init__(self, service):
        super().__init__(service)
        self.jobs = []

    def submit(self, jobs):
        self.jobs += jobs

    def withdraw(self, job):
        self.jobs = [each for each in self.jobs if each is not job]

    def end_one(self, rng):
        if self.jobs:
            super().submit([self.jobs.pop(rng.randrange(len(self.jobs)))])


def unboxed_constraints(folder, vocab_size):
    checkpoint = Checkpoint("model", folder)
    constraints = Constraints(checkpoint, vocab_size, lambda: None)
    constraints.sandbox = _Unboxed(Matchers(checkpoint))
    return constraints
