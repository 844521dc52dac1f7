"""`disagg generate`, as a user runs it."""

import json
import os
import re
import shutil
import signal

import pytest

from tests.e2e.cluster import Command, gone, run, succeed, wait_for

POOL = ("--num-pages", 256, "--num-state-slots", 8)


def test_a_real_model_answers_through_two_processes(smollm):
    done = run("generate", smollm, "--chat", "--max-tokens", 24, *POOL, "What is the capital of France?")
    assert done.returncode == 0, done.stderr
    assert "Paris" in done.stdout
    source, receiver = re.search(r"prefill \(pid (\d+)\) to decode \(pid (\d+)\)", done.stderr).groups()
    assert source != receiver


def test_json_lines_come_in_the_order_of_the_input(hybrid_model):
    lengths = 300, 1, 40
    lines = "\ufeff" + "\r\n\r\n".join(json.dumps({"prompt": [5] * length}) for length in lengths)
    flags = "--input", "-", "--json", "--ignore-eos", "--max-tokens", 3
    done = succeed("generate", hybrid_model, *flags, *POOL, input=lines)
    records = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(len(r["token_ids"]), r["finish_reason"]) for r in records] == [(3, "length")] * 3
    assert [record["handoff"]["pages"] for record in records] == [19, 1, 3]
    assert list(records[0]["handoff"]) == ["prefill_pid", "decode_pid", "pages", "bytes", "ms"]


def assert_one_line(done, cause):
    assert (done.returncode, done.stdout) == (1, "")
    assert re.fullmatch(f"error: .*{cause}.*\n", done.stderr), done.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([""], "prompt 1: the prompt is empty"),
        (["a b " * 3000, "--prefill", 0], "maximum context length is 2048"),
        (["a b " * 100, "--prefill", 0, "--num-pages", 2], "the pool holds 32"),
    ],
    ids=["empty", "context", "pool"],
)
def test_a_bad_prompt_is_one_line(dense_model, arguments, cause):
    assert_one_line(run("generate", dense_model, *arguments), cause)


def test_an_unknown_model_is_one_line():
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    assert_one_line(run("generate", "nobody/nothing", "hello", env=offline), "nobody/nothing")


def test_a_truncated_weight_file_is_one_line(dense_model, tmp_path):
    weights = shutil.copytree(dense_model, tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert_one_line(run("generate", weights.parent, "hello"), "model.safetensors")


@pytest.mark.parametrize("moment", ["starting", "answering"])
@pytest.mark.real_start
def test_ctrl_c_leaves_no_process(dense_model, moment):
    flags = "--json", "--ignore-eos", "--max-tokens", 400, "--max-num-seqs", 1
    with Command("generate", dense_model, *flags, *POOL, *["One"] * 2000) as command:
        children = wait_for(lambda: len(found := command.children()) == 3 and found)
        if moment == "answering":
            command.expect("token_ids")
        command.process.send_signal(signal.SIGINT)
        assert command.wait() == 130
        assert all(map(gone, children))
        assert "Traceback" not in command.output
