"""A worker with the real engine and loop, whose steps draw random tokens and whose pulls move nothing."""

import queue
import random
import threading
import time
from functools import partial

from disagg.peer.actions import StartPull
from disagg.peer.loop import PeerLoop
from disagg.process import die_with_parent
from disagg.protocol.identity import ModelIdentity
from disagg.protocol.peers import Role
from disagg.protocol.step import Choice, SeqOutput, Step
from disagg.simulation.engines import fake_engine
from disagg.simulation.host import FakeHost
from disagg.worker.engine.engine import Engine
from disagg.worker.engine.session import WorkerSession


class FakeWorker(FakeHost, PeerLoop):
    """A worker whose steps sleep and then draw random tokens, and whose pulls succeed at once."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._step_seconds = engine.costs.step
        self._started: queue.SimpleQueue[Step | None] = queue.SimpleQueue()
        self._lengths: dict[int, int] = {}  # how many tokens each sequence has computed

    @property
    def now(self) -> float:
        return time.monotonic()

    def serve(self, router: str, key: bytes) -> None:
        threading.Thread(target=self._run_steps, daemon=True).start()
        try:
            self.run(WorkerSession(self.engine, self, random.Random(), self.now), router, key)
        finally:
            self._started.put(None)
            self.inbox.close()

    def compute(self, step: Step) -> list[SeqOutput]:
        lengths, outputs = self._lengths, []
        for sequence in step.released:
            del lengths[sequence]
        for sequence in step.streams.sequences:
            lengths[sequence] = length = lengths[sequence] + 1
            outputs.append(SeqOutput(length, [self.draw(sequence, length)]))
        for item in step.inputs:
            lengths[item.sequence] = item.end
            drawn = [self.draw(item.sequence, item.end) for each in item.requests if each.token is None]
            outputs.append(SeqOutput(item.end, drawn))
        return outputs

    def draw(self, sequence: int, position: int) -> Choice:
        return Choice(int(random.random() * self.engine.info.vocab_size))

    def start_step(self, step: Step) -> None:
        self._started.put(step)

    def start_pull(self, pull: StartPull) -> None:
        self.inbox.post(partial(self.finish_pull, pull.id))

    def _run_steps(self) -> None:
        while step := self._started.get():
            time.sleep(self._step_seconds)
            self.inbox.post(partial(self.finish_step, self.compute(step), self._step_seconds))


def run_fake_worker(
    role: Role, control: str, key: bytes, model: ModelIdentity, vocab_size: int, step_seconds: float
) -> None:
    """Runs a fake worker that joins the router at `control`, until this process is ended."""
    die_with_parent()
    FakeWorker(fake_engine(role, model, vocab_size, step_seconds)).serve(control, key)
