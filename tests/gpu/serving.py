"""A real router, with rigged workers on the Triton kernels that log the inputs of their steps."""

import contextlib
import functools
import json
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil
import torch

from disagg.kernels.triton import TritonKernels
from disagg.launcher.hardware import Hardware
from disagg.runner.graph import GraphRunner
from disagg.runner.proposers import draft_model
from disagg.worker.worker import Worker
from tests.e2e.cluster import wait_for
from tests.e2e.failing import SALTS, Cluster

_FIXED = {"ignore_eos": True, "logprobs": 2, "return_token_ids": True}


class Input(NamedTuple):
    """What a step computed of one sequence."""

    start: int
    end: int
    num_prompt: int


class Served(NamedTuple):
    answers: list  # for each request, its tokens and all their logprobs
    sizes: list[int]  # the number of sequences in each step of all workers
    inputs: list[Input]  # of those steps
    counted: dict[str, int]  # by how much each counter of /status grew


class Rig:
    def __init__(self, server, model, folder, device, dtype):
        self.server, self.model = server, model
        self.trigger, self._log = folder / "trigger", folder / "steps"
        self._options = {
            "kernels": "triton",
            "runner_class": GraphRunner,
            "gpus": Hardware.detect().gpus[:1] if device.type == "cuda" else [],
            "dtype": str(dtype).removeprefix("torch."),
            "max_model_len": 128,
            "max_num_seqs": 3,
            "max_num_batched_tokens": 256,
            "num_pages": 64,
            "speculative_config": "off",  # the reference answers must have no drafts
        }
        self.workers = {}

    @contextlib.contextmanager
    def running(self, *roles, plant=(), **options):
        """Keep a new worker of each role. Each first calls the functions in `plant`."""
        prepare = functools.partial(_log_steps, self._log), *plant
        options = self._options | options
        cluster = Cluster(self.server, self.model, self.trigger, "shm", prepare=prepare, **options)
        self.workers = cluster.workers
        try:
            for role in roles:
                cluster.start(role)
            yield
        finally:
            cluster.stop()
            cluster.wait_for_members()

    def ask(self, requests, salt=None):
        """Serve the requests together, the first as the eldest. Without a salt they hit no earlier prefix."""
        before, fixed = self.server.settled(), _FIXED | {"cache_salt": salt or next(SALTS)}
        self._log.write_text("")
        workers, calls = [psutil.Process(worker.pid) for worker in self.workers.values()], []
        with ThreadPoolExecutor(len(requests)) as pool:
            # A card would end one request before the next had arrived.
            for worker in workers:
                worker.suspend()
            try:
                for body in requests:
                    calls.append(pool.submit(self.server.call, "/v1/completions", fixed | body))
                    wait_for(lambda: calls[-1].done() or self.server.status()["requests"] == len(calls))
            finally:
                for worker in workers:
                    worker.resume()
        choices = [call.result()["choices"][0] for call in calls]
        after = self.server.settled()
        steps = [*map(json.loads, self._log.read_text().splitlines())]
        return Served(
            [(choice["token_ids"], choice["logprobs"]) for choice in choices],
            [size for size, _ in steps],
            [Input(*item) for _, inputs in steps for item in inputs],
            {name: after[name] - before[name] for name in after if type(after[name]) is int},
        )


# A worker calls the functions below as it starts.


def _log_steps(path):
    prompts = {}  # each sequence's length

    def launch(worker, step, *cores, launch=Worker.launch):
        if step.num_sequences:
            prompts.update({item.sequence: item.setup.num_prompt for item in step.inputs if item.setup})
            inputs = [Input(item.start, item.end, prompts[item.sequence]) for item in step.inputs]
            with path.open("a") as log:
                log.write(json.dumps([step.num_sequences, inputs]) + "\n")
        launch(worker, step, *cores)

    Worker.launch = launch


def draft_at_once():
    """Let a draft model read a whole prompt in one step. It would take more steps than an answer has."""
    draft_model._NEAR = draft_model.CHUNK


def depend_on_the_batch():
    """Make the norms of two to four rows wrong by one rounding."""

    def rms_norm(kernels, x, *arguments, rms_norm=TritonKernels.rms_norm):
        y = rms_norm(kernels, x, *arguments)
        return y * (1 + torch.finfo(y.dtype).eps) if 2 <= len(y) <= 4 else y

    TritonKernels.rms_norm = rms_norm
