"""Real worker processes that signal a victim at an exact point of a request.

They are forked from a server that has imported torch, so that one starts in a fraction of a second.
"""

import collections
import contextlib
import dataclasses
import json
import multiprocessing
import os
import threading

from disagg import cluster_key, process
from disagg.protocol.costs import Costs
from disagg.runner.eager import EagerRunner
from disagg.settings.options import EngineOptions
from disagg.settings.specs import WorkerSpec
from disagg.worker import watchdog
from disagg.worker import worker as workers
from transfer import Endpoint

CHUNK = 32
HANG = 0  # in place of a signal: the step that strikes never returns
# A real model's. A tiny one computes a prefix about as fast as it pulls one, so load would decide which.
COSTS = Costs(step=1e-2, token=1e-3, sequence=1e-4, context=1e-6, pair=1e-7)

_CONTEXT = multiprocessing.get_context("forkserver")  # tests/conftest.py names what it imports


def arm(trigger, phase, pid, number):
    """The next worker to reach `phase` sends the signal, and removes the file."""
    draft = trigger.with_suffix(".draft")
    draft.write_text(json.dumps([phase, pid, number]))
    draft.rename(trigger)


def start(role, model, control, trigger, *, runner_class=EagerRunner, gpus=(), prepare=(), **options):
    """Start a worker. It first calls each function in `prepare`."""
    usual = {"kernels": "native", "num_pages": 256, "num_state_slots": 16, "max_num_batched_tokens": CHUNK}
    engine = EngineOptions(**usual | options)
    joining = {"router": control, "key": cluster_key.find(None)}
    spec = WorkerSpec(id=role, role=role, model=str(model), options=engine, gpus=[*gpus], **joining)
    worker = _CONTEXT.Process(target=_run, args=(spec, trigger, runner_class, prepare), daemon=True)
    worker.start()
    return worker


def _run(spec, trigger, runner_class, prepare):
    for function in prepare:
        function()
    drawn = collections.Counter()  # in how many steps each sequence has been a stream

    def strike(phase, wanted=lambda pid: True):
        with contextlib.suppress(FileNotFoundError):
            armed, pid, number = json.loads(trigger.read_text())
            if armed == phase and wanted(pid):
                trigger.unlink()
                if number == HANG:
                    watchdog.MIN_SECONDS = watchdog.SLOWDOWN = 0
                    threading.Event().wait()
                os.kill(pid, number)

    def launch(runner, step, launch=runner_class.launch):
        if any(len(item.tokens) > 1 and item.start >= 2 * CHUNK for item in step.inputs):
            strike("prefill")
        drawn.update(step.streams.sequences)
        if any(drawn[sequence] > 4 for sequence in step.streams.sequences):
            strike("decode")
        return launch(runner, step)

    def pull(endpoint, *arguments, pull=Endpoint.pull):
        # The source goes just before it is read, and the receiver just after it has begun to read.
        strike("transfer", lambda pid: pid != os.getpid())
        started = pull(endpoint, *arguments)
        strike("transfer")
        return started

    runner_class.launch, Endpoint.pull = launch, pull
    workers.calibrate = Costs.updated = lambda *_: COSTS
    workers.serve(dataclasses.replace(spec, id=f"{spec.role}-{os.getpid()}"), lambda _: process.exit_now(1))
    process.exit_now(0)
