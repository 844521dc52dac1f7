"""The fake host of an engine. A subclass brings a clock, a model of steps and pulls, and any faults."""

import random
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable

from disagg.peer.actions import Action, StartPull
from disagg.protocol.desired import DesiredState
from disagg.protocol.step import SeqOutput, Step
from disagg.worker.engine.engine import Engine
from disagg.worker.engine.session import WorkerSession


class FakeHost(ABC):
    """A session's `Host` without a runner or a transport. It runs steps one at a time, as a device does."""

    depth = 1

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self.engine = engine
        self.steps: deque[Step] = deque()  # the steps in flight, of which the first is running

    @property
    @abstractmethod
    def now(self) -> float:
        """The time that the engine is told."""

    @abstractmethod
    def start_step(self, step: Step) -> None:
        """Starts to run a step. The subclass calls `finish_step` when the step ends."""

    @abstractmethod
    def start_pull(self, pull: StartPull) -> None:
        """Starts a pull. The subclass calls `finish_pull` when the pull ends."""

    def launch(self, step: Step) -> None:
        self.steps.append(step)
        if len(self.steps) == 1:
            self.start_step(step)

    def finish_step(self, outputs: list[SeqOutput], seconds: float) -> None:
        """Gives the engine the running step's outputs and duration, and starts the next step in flight."""
        self.steps.popleft()
        self.engine.finish(outputs, seconds, self.now)
        self.step_finished()
        if self.steps:
            self.start_step(self.steps[0])

    def step_finished(self) -> None:  # noqa: B027
        """Lets a subclass inspect the engine after a step has finished, and before the next one starts."""

    def perform(self, action: Action) -> None:
        """Starts a pull. Other actions are ignored, since only a real transport or tokenizer needs them."""
        if isinstance(action, StartPull):
            self.start_pull(action)

    def prepare(self, state: DesiredState, sources: list[str], done: Callable[[str | None], None]) -> None:
        done(None)

    def apply(self, state: DesiredState, done: Callable[[], None]) -> None:
        done()

    def bundle_address(self) -> str:
        return self.engine.info.id

    def finish_pull(self, pull: int, error: str | None = None, transport: str = "") -> None:
        self.engine.pull_ended(pull, error, self.now, transport)


class SimulatedHost(FakeHost):
    """A fake host in simulated time. No loop runs its session, so every event must go through `post`."""

    session_class = WorkerSession

    def __init__(self, engine: Engine, rng: random.Random) -> None:
        super().__init__(engine)
        self.session = self.session_class(engine, self, rng, self.now)

    @abstractmethod
    def transmit(self, frame: bytes) -> None:
        """Sends a frame to the router, whose frames come back to `receive`."""

    def receive(self, frame: bytes) -> None:
        self.post(lambda: self.session.receive(frame, self.now))

    def post(self, event: Callable[[], None]) -> None:
        """Calls `event` and then runs the session, like one pass of a real worker's loop."""
        event()
        self.run_session()

    def run_session(self) -> None:
        self.session.run_once(self.now)
