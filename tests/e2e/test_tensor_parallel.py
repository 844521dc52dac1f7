"""Hand-offs between workers of unlike tensor-parallel sizes, and the death of one rank."""

import contextlib
import itertools
import os
from http.client import HTTPConnection
from pathlib import Path

import psutil
import pytest

from disagg.kernels.native import instruction_sets
from tests import forking
from tests.checkpoints import reference_logits
from tests.disagg.models.driving import random_tokens
from tests.e2e import cluster

pytestmark = pytest.mark.skipif(not instruction_sets(), reason="the native kernels were not built")

POOL = ("--num-pages", 512, "--num-state-slots", 16)
SAMPLED = {"temperature": 1, "seed": 0, "ignore_eos": True, "return_token_ids": True}


def start(folder, *flags):
    return cluster.serve(folder, "--policy", "strict", "--prefill-tp", 2, "--decode-tp", 2, *POOL, *flags)


def assign(server, roles):
    """Gives each worker the role for its size."""
    for worker in server.status()["workers"]:
        server.call(f"/workers/{worker['id']}/role", {"role": roles[worker["tp"]]})


def check_hand_offs(server, folder, tolerance, seed=0):
    """Hands off a short prompt and one of two chunks, and compares what follows with transformers."""
    before = server.settled()
    prompts = [random_tokens(length, seed) for length in (21, 270)]
    body = {"prompt": prompts, "max_tokens": 8, "logprobs": 20, "return_tokens_as_token_ids": True}
    for prompt, choice in zip(
        prompts, server.call("/v1/completions", body | SAMPLED)["choices"], strict=True
    ):
        rows = reference_logits(folder, prompt + choice["token_ids"])[len(prompt) - 1 : -1].log_softmax(1)
        for row, top in zip(rows, choice["logprobs"]["top_logprobs"], strict=True):
            expected = {name: row[int(name.removeprefix("token_id:"))].item() for name in top}
            assert top == pytest.approx(expected, abs=tolerance)
    after = server.settled()
    counters = "handoffs", "handoff_failures", "recomputed_tokens"
    assert [after[name] - before[name] for name in counters] == [2, 0, 0]


# Granite has one Mamba group for both ranks, and experts, whose choice flips in bfloat16.
@pytest.mark.parametrize(
    ("family", "dtype", "tolerance"),
    [
        ("llama", "bfloat16", 0.2),
        ("qwen3_5", "bfloat16", 0.2),
        ("granitemoehybrid", "float32", 2e-4),
        ("qwen4_moe", "float32", 2e-4),
    ],
)
def test_every_pair_of_sizes_matches_transformers(checkpoint, family, dtype, tolerance):
    folder = checkpoint(family)
    with start(folder, "--dtype", dtype, "--control", "127.0.0.1:0") as server:
        assert [(w["role"], w["tp"]) for w in server.workers(2)] == [("prefill", 2), ("decode", 2)]
        check_hand_offs(server, folder, tolerance)
        with cluster.worker("prefill", folder, server.control, "--dtype", dtype, *POOL):
            server.workers(3)
            assign(server, {1: "prefill", 2: "decode"})
            check_hand_offs(server, folder, tolerance, seed=1)
            assign(server, {2: "prefill", 1: "decode"})
            check_hand_offs(server, folder, tolerance, seed=2)


def test_killing_one_rank_loses_no_request(mamba_model):
    prompts = [random_tokens(length, seed=length) for length in (5, 40, 100)]
    with start(mamba_model) as server, contextlib.ExitStack() as stack:
        leader = psutil.Process(server.workers(2)[1]["pid"])
        (follower,) = forking.children(leader.pid)
        streams = [server.stream(prompt=prompt, max_tokens=1900, **SAMPLED) for prompt in prompts]
        chunks = [list(itertools.islice(stack.enter_context(contextlib.closing(s)), 3)) for s in streams]
        follower.kill()
        cluster.wait_for(lambda: server.status()["failovers"] == len(prompts), "three failovers")
        count = server.status()["generated_tokens"] + 10  # past the point where any was interrupted
        for read, stream in zip(chunks, streams, strict=True):
            read += itertools.islice(stream, count - len(read))
        stack.close()
        cluster.wait_for(lambda: cluster.gone(leader), "the other rank to end")

        server.expect("restarting worker decode-0")
        assert [worker["tp"] for worker in server.workers(2)] == [2, 2]
        undisturbed = {"prompt": prompts, "max_tokens": count, "cache_salt": "new"} | SAMPLED
        for read, choice in zip(chunks, server.call("/v1/completions", undisturbed)["choices"], strict=True):
            assert [chunk["choices"][0]["token_ids"][0] for chunk in read] == choice["token_ids"]
        check_hand_offs(server, mamba_model, 0.2)


# Once the trigger exists, the second rank takes no more steps, and the first has no patience.
HANGING_RANK = """
import os
from disagg.worker import followers, watchdog

class Hanging(followers.Stepper):
    def submit(self, step, cores):
        if not os.path.exists(os.environ["TRIGGER"]):
            super().submit(step, cores)

def patience(*arguments, usual=watchdog.patience, **options):
    return 0 if os.path.exists(os.environ["TRIGGER"]) else usual(*arguments, **options)

followers.Stepper, watchdog.patience = Hanging, patience
"""


def test_a_step_that_never_returns_on_the_second_rank_ends_both(dense_model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HANGING_RANK)
    paths = os.pathsep.join([str(tmp_path), str(Path(__file__).parents[2])])
    env = {"PYTHONPATH": paths, "TRIGGER": str(tmp_path / "trigger")}
    with (
        cluster.router(dense_model) as server,
        cluster.worker("decode", dense_model, server.control, "--decode-tp", 2, *POOL, env=env) as worker,
    ):
        server.workers(1)
        (follower,) = worker.children()
        (tmp_path / "trigger").touch()
        with contextlib.closing(HTTPConnection(server.url.removeprefix("http://"))) as client:
            client.request("POST", "/v1/completions", '{"prompt": [5, 6, 7]}')
            assert worker.wait() == 1
            assert "error: a step has not returned" in worker.output
            cluster.wait_for(lambda: server.status()["failovers"] == 1, "the request to fail over")
        cluster.wait_for(lambda: cluster.gone(follower), "the other rank to end")
