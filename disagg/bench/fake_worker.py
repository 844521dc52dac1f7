"""A worker with the real engine and loop, whose steps draw random tokens and whose pulls move nothing."""

import os
import queue
import random
import threading
import time
from functools import partial
from typing import Any, NoReturn

from cache_manager import KVCacheManager
from disagg.process import die_with_parent
from disagg.protocol.costs import Costs
from disagg.protocol.identity import ModelIdentity
from disagg.protocol.messages import PoolMap, Role, WorkerInfo
from disagg.protocol.sampling_params import SamplingParams
from disagg.protocol.step import Choice, SeqInput, SeqOutput, Step
from disagg.worker.engine.actions import Action, StartPull
from disagg.worker.engine.engine import Engine
from disagg.worker.engine.sequence import Constrain
from disagg.worker.loop import WorkerLoop

_SIZES: dict[str, Any] = {
    "page_size": 16,
    "num_pages": 1 << 16,
    "max_model_len": 1 << 20,
    "max_num_seqs": 4096,
    "chunk": 8192,
}


def no_grammars(params: SamplingParams) -> NoReturn:
    raise NotImplementedError("a fake worker has no tokenizer")


def fake_info(role: Role, model: ModelIdentity, vocab_size: int, **fields: Any) -> WorkerInfo:
    """Returns a fake worker's `WorkerInfo`. `fields` override the defaults."""
    names: dict[str, Any] = {"id": f"fake-{role}", "pid": os.getpid(), "kernels": "fake", "transport": "fake"}
    names["pool"] = PoolMap([random.randbytes(8)], 1, 0, 0)
    return WorkerInfo(role=role, model=model, vocab_size=vocab_size, **names | _SIZES | fields)


def fake_engine(
    role: Role,
    model: ModelIdentity,
    vocab_size: int,
    step_seconds: float,
    constrain: Constrain = no_grammars,
    **fields: Any,
) -> Engine:
    """Returns a real engine for a fake worker. `fields` override the defaults of its `WorkerInfo`."""
    info = fake_info(role, model, vocab_size, **fields)
    manager = KVCacheManager(
        info.num_pages,
        info.page_size,
        info.num_slots,
        record_events=True,
        snapshot_alignment=info.chunk_alignment,
    )
    return Engine(info, manager, Costs(step_seconds, 1e-7, 1e-7, 1e-9, 1e-9), constrain)


class FakeWorker(WorkerLoop):
    """A worker whose steps sleep and then draw random tokens, and whose pulls succeed at once."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self.engine = engine
        self._step_seconds = engine.costs.step
        self._steps: queue.SimpleQueue[Step | None] = queue.SimpleQueue()

    def serve(self, router: str, key: bytes) -> None:
        threading.Thread(target=self._run_steps, daemon=True).start()
        try:
            self.run(self.engine, router, key)
        finally:
            self._steps.put(None)
            self.inbox.close()

    def compute(self, item: SeqInput) -> SeqOutput:
        size = self.engine.info.vocab_size
        drawn = [Choice(random.randrange(size)) for request in item.requests if request.token is None]
        return SeqOutput(item.end, drawn)

    def launch(self, step: Step) -> None:
        self._steps.put(step)

    def perform(self, action: Action) -> None:
        if isinstance(action, StartPull):
            self.inbox.post(lambda: self.engine.pull_ended(action.id, None, time.monotonic()))

    def _run_steps(self) -> None:
        while step := self._steps.get():
            time.sleep(self._step_seconds)
            outputs = [self.compute(item) for item in step.inputs]
            self.inbox.post(partial(self.engine.finish, outputs, self._step_seconds, time.monotonic()))


def run_fake_worker(
    role: Role, control: str, key: bytes, model: ModelIdentity, vocab_size: int, step_seconds: float
) -> None:
    """Runs a fake worker that joins the router at `control`, until this process is ended."""
    die_with_parent()
    FakeWorker(fake_engine(role, model, vocab_size, step_seconds)).serve(control, key)
