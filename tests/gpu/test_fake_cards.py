"""The launcher's real plans for several cards, on fakes that enforce CUDA's and NCCL's rules."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.checkpoints import reference_logits
from tests.disagg.models.driving import TOKENS
from tests.e2e.cluster import serve, succeed
from tests.e2e.test_reloading import FLAGS, answer, post, update
from tests.gpu.fakes import Machine
from tests.updates import trained

ROOT = Path(__file__).parents[2]
SMALL = "--num-pages 32 --num-state-slots 8 --max-num-seqs 2 --max-num-batched-tokens 15 --max-model-len 64"
EIGHT_PARALLEL, EIGHT_WORKERS = f"--config {ROOT}/launch/eight-gpus.toml", "--prefill 2 --decode 6"
PROMPTS = [TOKENS[:20], TOKENS[30:33]]


@contextlib.contextmanager
def served(machine, model, flags, **environment):
    """The torch kernels spare the interpreter's time, where the kernels are not what is tested."""
    flags = f"{SMALL} --dtype float32 --worker-timeout 120 --kernels torch {flags}"
    with serve(model, *shlex.split(flags), env=machine.environment | environment) as server:
        yield server


def worst_error(server, model, prompts=PROMPTS):
    """Of the logprobs of three tokens, from transformers'."""

    def error(prompt):
        body = {"prompt": prompt, "max_tokens": 3, "temperature": 0, "logprobs": 0, "ignore_eos": True}
        [choice] = server.call("/v1/completions", body | {"return_token_ids": True})["choices"]
        return prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"]

    with ThreadPoolExecutor(len(prompts)) as pool:
        answers = list(pool.map(error, prompts))
    return max(
        abs(row[token].item() - logprob)
        for prompt, tokens, logprobs in answers
        for row, token, logprob in zip(
            reference_logits(model, prompt + tokens[:-1])[-3:].log_softmax(1), tokens, logprobs, strict=True
        )
    )


def hand_off(machine, model, flags="", prompts=PROMPTS, tolerance=1e-3, **environment):
    """Returns the transports that were used, and the log."""
    with served(machine, model, f"--policy strict {flags}", **environment) as server:
        assert worst_error(server, model, prompts) < tolerance
        status = server.settled()
    assert machine.seen("fault") == []
    assert (status["handoffs"], status["handoff_failures"], status["recomputed_tokens"]) == (
        len(prompts),
        0,
        0,
    )
    return {worker["transport"] for worker in status["workers"]}, server.output


def test_two_cards_hand_off_by_ipc_and_replay_graphs_through_an_update_and_a_sleep(tmp_path, hybrid_model):
    """With `expandable_segments`, torch's own allocator would give a pool that cannot be shared."""
    machine, new = Machine(tmp_path, 2), trained(hybrid_model, tmp_path / "new")
    flags, short = f"--policy strict --kernels triton {shlex.join(FLAGS)}", PROMPTS[1:]
    with served(machine, hybrid_model, flags, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True") as server:
        assert worst_error(server, hybrid_model) < 1e-3
        assert machine.seen("opened") == [[0, 1]]
        assert min(machine.seen("replayed")) > 20
        first = answer(server, *short)
        update(server, new)
        replays = len(machine.seen("replayed"))
        assert worst_error(server, new, short) < 1e-3
        assert len(machine.seen("replayed")) > replays
        post(server, "/sleep?level=1")
        update(server, hybrid_model)
        post(server, "/wake_up")
        assert answer(server, *short) == first
        status = server.settled()
    assert {worker["transport"] for worker in status["workers"]} == {"shm"}
    assert status["handoffs"] == 5
    assert status["handoff_failures"] == 0
    assert status["recomputed_tokens"] == 0
    assert machine.seen("fault") == []
    assert sorted(machine.seen("pool on")) == [0, 0, 1, 1]
    assert "still has the pool mapped" not in server.output


def test_four_cards_with_tensor_parallelism_reduce_in_bf16_on_loopback(tmp_path, checkpoint):
    machine, flags = Machine(tmp_path, 4), "--kernels triton --dtype bfloat16 --prefill-tp 2 --decode-tp 2"
    flags += " --spec-method mtp --spec-tokens 1"  # more drafts mean more graphs, and a slow start
    hand_off(machine, checkpoint("qwen3_next"), flags, tolerance=0.2)
    assert sorted(machine.seen("opened")) == [[0, 2], [1, 3]]
    assert machine.seen("NCCL listens on") == ["=lo"] * 4
    assert set(machine.seen("all-reduce of")) == {"torch.bfloat16"}


@pytest.mark.parametrize(
    ("cards", "flags"),
    [
        (2, "--prefill 0 --decode-tp 2"),
        (4, f"--config {ROOT}/launch/four-gpus.toml"),
        pytest.param(8, EIGHT_PARALLEL, marks=pytest.mark.slow),
        pytest.param(8, EIGHT_WORKERS, marks=pytest.mark.slow),
    ],
    ids=["2-parallel", "4", "8-parallel", "8"],
)
def test_a_plan_starts_on_all_its_cards_and_answers(tmp_path, hybrid_model, cards, flags):
    machine = Machine(tmp_path, cards)
    with served(machine, hybrid_model, f"--policy strict {flags}") as server:
        assert worst_error(server, hybrid_model, [TOKENS[n : n + 20] for n in range(6)]) < 1e-3
        status = server.settled()
    assert (status["handoffs"], status["handoff_failures"]) == (0 if cards == 2 else 6, 0)
    assert (machine.seen("fault"), sorted(machine.seen("pool on"))) == ([], list(range(cards)))
    assert {worker["transport"] for worker in status["workers"]} == {"shm"}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (EIGHT_PARALLEL, {"prefill-0": "0,1,2,3", "decode-0": "4,5", "decode-1": "6,7"}),
        (EIGHT_WORKERS, {"prefill-0": "0", "prefill-1": "1"} | {f"decode-{n}": str(2 + n) for n in range(6)}),
    ],
    ids=["parallel", "workers"],
)
def test_a_plan_for_eight_cards_gives_each_to_one_worker(tmp_path, hybrid_model, flags, expected):
    environment = os.environ | Machine(tmp_path, 8).environment
    plan = succeed("serve", hybrid_model, "--dry-run", *shlex.split(f"{SMALL} {flags}"), env=environment)
    assert dict(re.findall(r"^(\w+-\d) .*GPU (\d(?:,\d)*)", plan.stdout, re.MULTILINE)) == expected


@pytest.mark.real_start
def test_cards_that_are_not_peers_use_tcp_and_say_why(tmp_path, hybrid_model):
    used, log = hand_off(Machine(tmp_path, 2, peer_access=False), hybrid_model)
    assert used == {"tcp"}
    assert "cuIpcOpenMemHandle_v2 failed: CUDA_ERROR_PEER_ACCESS_UNSUPPORTED" in log


def test_a_broken_triton_only_slows_the_copies(tmp_path, dense_model):
    plant = "import transfer.blocks; transfer.blocks.copy_blocks = lambda *_: open('/no/Python.h')"
    used, log = hand_off(Machine(tmp_path, 2, plant=plant), dense_model)
    assert (used, "since Triton does not work" in log) == ({"shm"}, True)


def test_nccl_hands_off_from_ranks_that_use_it_too(tmp_path, hybrid_model):
    machine = Machine(tmp_path, 3)
    assert hand_off(machine, hybrid_model, "--transport nccl --prefill-tp 2")[0] == {"nccl"}
    assert machine.seen("NCCL listens on") == ["=lo"] * 3


def test_loopback_gives_each_worker_its_own_card(tmp_path, hybrid_model):
    machine = Machine(tmp_path, 4)
    hand_off(machine, hybrid_model, "--transport loopback --page-size 2", CUDA_VISIBLE_DEVICES="3,1")
    assert sorted(machine.seen("pool on")) == [1, 3]


def test_one_card_gets_one_worker_and_is_told_of_a_second(tmp_path, dense_model):
    environment = os.environ | Machine(tmp_path, 1).environment
    plan, asked = (
        succeed("serve", dense_model, "--dry-run", *more, env=environment).stdout
        for more in ([], ["--prefill", 1])
    )
    assert ("prefill-0" in plan, "decode-0    GPU 0," in plan, "With 2 GPUs" in " ".join(plan.split())) == (
        False,
        True,
        True,
    )
    assert asked.count("GPU 0 (shared)") == 2


@pytest.mark.parametrize(("peers", "best"), [(True, "shm"), (False, "tcp")])
def test_the_doctor_probes_from_one_workers_card_to_anothers(tmp_path, peers, best):
    machine = Machine(tmp_path, 2, peer_access=peers)
    report = " ".join(
        succeed("doctor", env=os.environ | machine.environment | {"COLUMNS": "200"}).stdout.split()
    )
    assert f" auto yes takes {best} from GPU 0 to GPU 1" in report
    assert (" shm yes " in report, "PEER_ACCESS_UNSUPPORTED" in report) == (peers, not peers)
    assert all(f" {name} yes " in report for name in ("cuda", "triton", "tcp", "nccl", "gloo"))
    assert machine.seen("fault") == []


def test_a_step_that_is_not_waited_for_fails_the_transfer(tmp_path, dense_model):
    plant = "from tests.gpu.fakes import cards; cards.Stream.synchronize = lambda _: None"
    machine = Machine(tmp_path, 2, plant=plant)
    with served(machine, dense_model, "--policy strict") as server:
        assert worst_error(server, dense_model) < 1e-3  # the prompts were computed again
        assert server.settled()["handoff_failures"] == len(PROMPTS)
    assert set(machine.seen("fault")) == {"a transfer read a pool before its write was waited for"}


def test_a_copy_that_is_not_waited_for_gives_wrong_logprobs(tmp_path, dense_model):
    plant = "import transfer.driver; transfer.driver.Stream.wait = lambda _: None"
    machine = Machine(tmp_path, 2, plant=plant)
    with served(machine, dense_model, "--policy strict") as server:
        assert worst_error(server, dense_model) > 0.1
        assert server.settled()["handoffs"] == len(PROMPTS)
    assert machine.seen("opened")
    assert machine.seen("fault") == []


@pytest.mark.parametrize(
    ("program", "fault"),
    [
        ("x = torch.ones(2, device='cuda:1')", "invalid device ordinal 1"),
        ("torch.ones(2, device='cuda') + torch.ones(2)", "several devices"),
        (
            "x = torch.ones(2, device='cuda')\nwith torch.cuda.stream(torch.cuda.Stream()): x + 1",
            "not ordered",
        ),
        ("Cuda('cuda').download(torch.ones(2, device='cuda')).tolist()", "read a copy before its end"),
        ("x = torch.ones(2, device='cuda'); Cuda('cuda').record(x.tolist)", "waited during a capture"),
    ],
    ids=["hidden card", "devices", "streams", "download", "capture"],
)
def test_a_broken_rule_fails(tmp_path, program, fault):
    machine = Machine(tmp_path, 2)
    command = [sys.executable, "-c", f"import torch; from disagg.runner.cuda import Cuda\n{program}"]
    done = subprocess.run(
        command, env=os.environ | machine.environment | {"CUDA_VISIBLE_DEVICES": "1"}, capture_output=True
    )
    assert done.returncode == 1
    [logged] = machine.seen("fault")
    assert fault in logged
    assert f"RuntimeError: fake CUDA: {logged}" in done.stderr.decode()
