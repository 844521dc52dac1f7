"""The benchmarks run to their end, at small sizes. No test looks at a speed."""

import random
import re
import subprocess
import sys

import psutil
import pytest

from disagg.bench.chaos import report
from disagg.bench.chaos.run import Fault, Record
from disagg.bench.isolation import search
from disagg.bench.isolation.bystander import Observed
from disagg.bench.isolation.cli import problems
from disagg.bench.isolation.memory import Growth
from disagg.bench.serve.results import Stream
from tests.e2e.cluster import run, succeed
from tests.tiny.vision import make_vision_checkpoint, with_special_image_tokens

TOO_SLOW = r"[^:\n]+: [\w/ ]+ (took|stalled for) [\d.]+ s"


def output_of(*arguments):
    return " ".join(succeed("bench", *arguments).stdout.split())


def test_step(hybrid_model):
    table = output_of("step", hybrid_model, "--cases", "2/20,+24", "--seconds", 0)
    assert len(re.findall(r"[\d.]+ \([\d.]+x\)", table)) == 4  # ours and torch, for each case


def test_a_profile_needs_a_gpu():
    done = run("bench", "step", "tiny", "--profile")
    assert done.returncode == 1
    assert "give --device cuda" in done.stderr


def test_the_hosts_share_of_a_step_sends_no_more_for_a_longer_context():
    table = output_of("step", "--host", "--cases", "4/70000,4/280000")
    short, long = map(int, re.findall(r"4/\d+ │ [\d.]+ │ (\d+)", table))
    assert 0 < long < 1.2 * short


def test_router(dense_model):
    sizes = "--streams", 4, "--requests", 6, "--max-tokens", 5
    assert "30 tokens to 4 clients" in output_of("router", dense_model, *sizes)


def test_chaos(tmp_path):
    model = with_special_image_tokens(make_vision_checkpoint("qwen3_5", tmp_path))
    table = output_of("chaos", model, "--duration", 4.5, "--interval", 0.5, "--policy", "strict")
    assert "lost 0 with a different token 0 held at the end 0" in table
    for fault in ("kill (2)", "freeze (1)", "router kill (1)", "router freeze (1)", "store kill (1)"):
        assert f"pause for a {fault}" in table
    assert re.search("answers about a picture [1-9]", table)
    assert re.search("answers from an adapter [1-9]", table)
    assert int(re.search(r"changes of an adapter (\d+), and 0 failed", table)[1]) > 5
    assert re.search("cut with their front end [1-5] ", table)


def test_images():
    one_tile = "--mm-processor-kwargs", '{"do_image_splitting": false}'
    table = output_of("images", *one_tile, "--repeats", 1, "--photographs", 1)
    for row in ("First token", "second question", "decompression bomb", "beside 1 photographs"):
        assert re.search(rf"{row} │ [\d.]+ │", table), table


def test_updates(dense_model):
    table = output_of("updates", dense_model, "--repeats", 1, "--pool-mib", 1)
    assert re.search(r"An update from a folder │ [\d.]+ │ [\d.]+ │", table), table
    assert len(re.findall(r"│ 2 │ 100.0% │", table)) == 2, table


def test_adapters(dense_model):
    sizes = "--adapters", 2, "--rank", 3, "--streams", 3, "--max-tokens", 4, "--prompt-tokens", 20
    table = output_of("adapters", dense_model, *sizes, "--repeats", 1)
    for row in ("3 streams over 2 adapters", "One stream", "A prompt of 20 tokens"):
        assert re.search(rf"{row} │ \d+ │ \d+ │ [\d.]+ │", table), table


@pytest.mark.real_start
def test_isolation():
    """A busy machine may miss a target for speed, but the run may fail for no other reason."""
    done = run("bench", "isolation", "--only", "streamed 128 times", "--cases", 1)
    missed = done.stderr.removeprefix("error: ").removesuffix("\n").split("; ") if done.stderr else []
    assert [each for each in missed if not re.fullmatch(TOO_SLOW, each)] == []
    assert done.returncode == (1 if missed else 0)
    rows = done.stdout.splitlines()
    assert len(rows) == 6, done.stderr
    assert "1 x 400" in rows[1]
    assert "1 x 400" in rows[2]
    assert re.search("1 x (200|left)", rows[3])
    assert rows[5].startswith("The worst case")


def test_the_search_reaches_every_limit_and_lowers_any_case_to_the_smallest():
    cases = [search.draw_case(random.Random(seed)) for seed in range(30)]
    for name, levels in search.LEVELS.items():
        assert any(case[name] == levels[-1] for case in cases), name
    for case in cases:
        for _ in range(sum(search.LEVELS[name].index(level) for name, level in case.items())):
            case = search.lowered(case, random.Random(0))
        assert search.raised(case) == []


def test_a_process_that_starts_during_a_load_counts_as_growth():
    growth = Growth(psutil.Process())
    code = "held = b'x' * (200 << 20); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        growth.sample()
        child.communicate(b"\n")
    assert growth.max_bytes > 200 << 20


@pytest.mark.parametrize(
    ("plain", "large", "problem"),
    [
        ({"health": 0.3}, {}, "/health took 0.30 s"),
        ({"gap": 0.6}, {}, "a stream stalled for 0.60 s"),
        ({"small_request": 2.5}, {}, "a small request took 2.50 s"),
        ({"small_schema": 2.5}, {}, "a small schema took 2.50 s"),
        ({"outcomes": {"late": 1}}, {}, "a client got no answer"),
        ({"growth": 6e8}, {}, "a process grew by 600 MB"),
        ({}, {"outcomes": {"cut": 1}}, "a client got no answer"),
        ({"seconds": 0.2}, {"seconds": 2.5}, "10 times its size took 2.5 s"),
        ({}, {"errors": ["429: full", "503: none"]}, "503: none"),
    ],
)
def test_isolation_reports_each_kind_of_problem(plain, large, problem):
    assert problems(Observed(**plain), Observed(**large)) == [problem]


CLEAN = {
    "requests": 0,
    "stores": [],
    "workers": [{"pages_in_use": 0, "slots_in_use": 0, "window_pages_in_use": 0, "leases": 0}],
}


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"streams": [Stream(0, 0, error="503")]}, "1 requests were lost; the first: 503"),
        ({"handoffs": {7: (0, 0)}}, "nothing was handed off"),
        ({"different": 2}, "2 answers differ"),
        ({"refused_changes": ["400: no"]}, "1 changes of an adapter failed; the first: 400: no"),
        ({"status": CLEAN | {"requests": 1}}, "memory is still held"),
        ({"footprints": {"router": [(n << 24, 9) for n in range(9)]}}, "the memory of router grows"),
        ({"footprints": {"router": [(1, 2 * n) for n in range(9)]}}, "the descriptors of router grow"),
    ],
)
def test_chaos_reports_each_kind_of_problem(fields, problem):
    assert report.problems(Record(**{"status": CLEAN, "handoffs": {7: (1, 0)}} | fields)) == [problem]


def test_a_pause_ends_where_recomputation_begins():
    record = Record([Stream(0, 0, [0.0, 5.0, 5.5, 8.0, 8.5])])
    assert report.pause(record, Fault("kill", 6.0, 6.25)) == 2.5
    assert report.pause(record, Fault("kill", 6.0, 6.25, recomputing_at=6.5)) == 0.5


def test_a_fault_that_met_no_running_stream_is_no_pause_of_zero():
    faults = [Fault("kill", 1.0, 1.5), Fault("kill", 9.0, 9.5), Fault("freeze", 9.0, 9.5)]
    record = Record([Stream(0, 0, [0.0, 2.0])], handoffs={7: (1, 0)}, faults=faults)
    record.status = CLEAN | {"workers": []}
    rows = report.figures(record)
    assert rows["pause for a kill (2)"] == "median 2.00 s, worst 2.00 s"
    assert rows["pause for a freeze (1)"] == "not measured: no stream was running"
