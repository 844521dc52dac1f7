"""`disagg bench serve`, against the real HTTP API and router, with a scripted worker."""

import asyncio
import json
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest

from disagg.api.generation import Generation
from disagg.bench.floor import Machine
from disagg.bench.serve import command, workloads
from disagg.bench.serve.client import Answer, _note
from disagg.bench.serve.floor import add_floor, local_model
from disagg.bench.serve.results import Results, Run, Settings, Stream, summarize
from disagg.bench.serve.trace import read_trace
from disagg.checkpoint.config import Config
from disagg.errors import DisaggError
from disagg.models.outline import outline
from tests import templates
from tests.disagg.api.conftest import serve, server, tokenizer  # noqa: F401
from tests.disagg.api.served import lose_the_worker_at

SAMPLE = Path(__file__).with_name("serve_results_v1.json")
TRACE = [
    '{"at": 100.02, "prompt_tokens": 9, "max_tokens": 3}',
    "",
    '{"at": 100, "prompt": "café\u2028", "max_tokens": 2, "note": "ignored"}',
    '{"at": 100.01, "prompt": [5, 6], "max_tokens": 1}',
]


@pytest.fixture
def bench(server, tmp_path):  # noqa: F811
    def run(**options):
        command(**{"url": [f"a={server.url}"], "repeats": 1, "output": tmp_path / "out.json"} | options)
        return Results.load(tmp_path / "out.json")

    run.server = server
    return run


def sent(served):
    """After the warm-up."""
    return served.submitted[4:]


def sizes(served):
    return [(len(one.prompt), one.params.max_tokens) for one in sent(served)]


def test_servers_take_turns_on_prompts_that_never_repeat(bench, serve, server, tmp_path):  # noqa: F811
    other = serve(api_key="k")
    urls = [f"a={server.url}", f"b={other.url}/v1"]
    results = bench(url=urls, api_key="k", workload="single,batch", repeats=2, picture=tmp_path / "p.png")
    assert "".join(run.server for run in results.runs) == "ababbaba"
    assert sizes(bench.server) == sizes(other) == ([(128, 128)] + [(256, 64)] * 32) * 2
    both = sent(bench.server) + sent(other)
    assert len({tuple(one.prompt[:16]) for one in both}) == len(both)
    assert all(one.params.ignore_eos and one.params.temperature == 0 for one in both)
    batch = results.of("b", "batch")[0].streams
    assert {stream.lane for stream in batch} == set(range(16))
    assert [len(stream.times) for stream in batch] == [64] * 32
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_a_stall_that_outlasts_the_interference_run_counts(bench, monkeypatch):
    pushed = Counter()

    def stall(generation, *arguments, push=Generation.push):
        pushed[generation] += 1
        if pushed[generation] < 3 or generation.params.max_tokens != 256:
            push(generation, *arguments)

    monkeypatch.setattr(Generation, "push", stall)
    [run] = bench(workload="interference", duration=1.5).runs
    assert sizes(bench.server) == [(64, 256)] * 4 + [(1536, 8)]
    assert run.metrics["tokens_per_s"] == 4 * 2 / 1.5
    assert run.metrics["worst_gap_ms"] == pytest.approx(
        1000 * (1.5 - min(one.times[-1] for one in run.streams))
    )
    assert run.metrics["long_first_token_ms"] == run.streams[-1].first_token_ms


@pytest.mark.parametrize(("uncached", "percent"), [(65, 100), (129, 100 * 319 / 383)])
def test_chat_reports_the_share_of_earlier_turns_that_was_cached(bench, monkeypatch, uncached, percent):
    cached = property(lambda generation: max(0, len(generation.prompt) - uncached))
    monkeypatch.setattr(Generation, "cached_tokens", cached.setter(lambda *_: None), raising=False)
    [run] = bench(workload="chat").runs
    assert sorted(sizes(bench.server)) == [(64 + 128 * turn, 64) for turn in range(6) for _ in range(4)]
    assert run.metrics["reused_percent"] == pytest.approx(percent)


def test_a_text_chat_sends_its_answers_back(bench):
    bench(workload="chat-text")
    assert (
        bench.server.frontend.tokenizer.decode(sent(bench.server)[-1].prompt).count("assistant\nHello 🦩")
        == 5
    )


def test_each_turn_of_the_agent_extends_the_last_despite_its_billing_line_and_reminders(serve, tmp_path):  # noqa: F811
    served = serve(chat_template=templates.XML, tool_call_parser="qwen3_xml", max_model_len=8192)
    command(url=[served.url], repeats=1, conversations=1, workload="agent", output=tmp_path / "out.json")
    [run] = Results.load(tmp_path / "out.json").runs
    turns = [each.prompt for each in sent(served)]
    assert [stream.prompt_tokens for stream in run.streams] == list(map(len, turns))
    assert [len(stream.times) for stream in run.streams] == [32] * 6
    for before, turn in pairwise(turns):
        assert turn[: len(before) - 4] == before[:-4]


def test_poisson_arrivals_keep_their_rate_and_spread_their_lengths(bench):
    [run] = bench(workload="poisson", rate=[40], duration=0.25, ttft_target_ms=0).runs
    assert sorted(sizes(bench.server)) == [(length, 64) for length in range(112, 1024, 96)]
    assert (run.loads[0].requests, run.metrics["met_percent"]) == (10, 0)


@pytest.mark.parametrize(
    ("rates", "tried", "goodput"), [((), [4, 2, 3, 2.5], 2.5), ((3, 1, 5), [1, 3, 5], 1)]
)
def test_goodput_is_the_highest_rate_below_the_first_miss(monkeypatch, rates, tried, goodput):
    async def saturate(*_):
        return [Stream(0, 0, [4.0])] * 32

    async def offer(trial, rate):
        streams = [Stream(0, 0, [1.0 if rate < 2.7 or rate == 5 else 3.0])]
        trial.run.loads.append(workloads.judge(streams, rate, trial.settings))
        return streams

    monkeypatch.setattr(workloads, "closed_loop", saturate)
    monkeypatch.setattr(workloads, "_offer", offer)
    run = Run("a", "goodput")
    asyncio.run(workloads.WORKLOADS["goodput"](workloads.Trial(run, Settings(rates=rates), 0, lambda: None)))
    assert [load.rate for load in run.loads] == tried
    assert run.metrics == {"goodput_per_s": goodput, "saturated_per_s": 8}


def test_a_request_must_succeed_and_meet_both_targets():
    good, late, jerky = Stream(0, 0, [1, 1.01]), Stream(0, 0, [2.1, 2.11]), Stream(0, 0, [1, 1.06])
    failed = Stream(0, 0, [1, 1.01], error="500")
    assert workloads.judge([good, late, jerky, failed], 1, Settings()).met_percent == 25


def test_the_figures_of_a_run():
    metrics = summarize(
        [Stream(0, 0, [1, 1.1, 1.4]), Stream(1, 0.5, [2]), Stream(0, 1, [5, 9], intruder=True)]
    )
    expected = {"tokens_per_s": 2, "first_token_p50_ms": 1250, "first_token_p99_ms": 1495, "gap_p50_ms": 200}
    expected["decode_tokens_per_s"] = 5
    assert metrics == pytest.approx(
        expected | {"gap_p99_ms": 298, "worst_gap_ms": 300, "long_first_token_ms": 4000}
    )


def test_tokens_are_counted_when_a_server_merges_them_or_gives_no_running_count():
    answer = Answer(Stream(0, 0))
    _note({"choices": [{"delta": {"role": "assistant"}}]}, 1, answer)
    _note({"choices": [{"text": "a"}]}, 2, answer)
    _note({"choices": [{"text": "bc"}], "usage": {"completion_tokens": 3}}, 3, answer)
    assert answer.stream.times == [2, 3, 3]


def test_failed_requests_fail_the_command(bench, serve):  # noqa: F811
    lose_the_worker_at(failing := serve(worker_wait=0), 100)
    with pytest.raises(DisaggError, match=r"single on a: 1 of 1 requests failed.*no worker"):
        bench(url=[f"a={failing.url}"], workload="single")


def test_failed_handoffs_fail_the_command(bench):
    def fail(count):
        bench.server.dispatcher.counters.handoff_failures += count == 1

    bench.server.worker.before_token = fail
    with pytest.raises(DisaggError, match="single on a: 1 hand-offs failed"):
        bench(workload="single")


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_trace_is_replayed_in_order_of_time(bench, tmp_path, encoding, newline):
    (path := tmp_path / "trace.jsonl").write_bytes(newline.join([*TRACE, ""]).encode(encoding))
    assert [arrival.at for arrival in read_trace(path)] == pytest.approx([0, 0.01, 0.02])
    bench(trace=path, repeats=2)
    first = bench.server.frontend.tokenizer.encode("café\u2028")
    assert sorted(sizes(bench.server)) == sorted([(len(first), 2), (2, 1), (9, 3)] * 2)
    assert len({one.params.cache_salt for one in sent(bench.server) if one.prompt == first}) == 2


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"at": 1, "max_tokens": 1', "Invalid JSON"),
        (b'{"at": 1, "prompt": "a"}', "max_tokens: Field required"),
        (b'{"at": 1, "max_tokens": 1, "promt": "a"}', "give either prompt or prompt_tokens"),
        (b'{"at": 1, "max_tokens": 1, "prompt": "\xe9"}', "not UTF-8"),
    ],
)
def test_a_traces_bad_line_is_named(tmp_path, line, problem):
    (path := tmp_path / "trace.jsonl").write_bytes("\r\n".join(TRACE).encode() + b"\r\n" + line)
    with pytest.raises(DisaggError, match=f"line 5: {problem}"):
        read_trace(path)


def test_version_1_results_still_load_and_draw(tmp_path, capsys):
    command(load=[SAMPLE], picture=tmp_path / "p.svg")
    assert "interference tokens/s 6 (2x) 3" in " ".join(capsys.readouterr().out.split())
    assert "requests a second" in (tmp_path / "p.svg").read_text()


def test_other_versions_are_refused(tmp_path):
    (path := tmp_path / "next.json").write_text(json.dumps(json.loads(SAMPLE.read_text()) | {"version": 2}))
    with pytest.raises(DisaggError, match="version 2; this build reads 1"):
        command(load=[path])


def test_the_floor_counts_the_weights_the_arithmetic_and_the_cache(smollm):
    def floor(bandwidth, peak, *long_first_tokens):
        run = Run("a", "batch", {"tokens_per_s": 1.0}, [Stream(n, 0, [1.0] * 11, 100) for n in range(4)])
        run.streams += [Stream(9, 0, [at], 1000, intruder=True) for at in long_first_tokens]
        add_floor(run, outline(Config(smollm)), Machine(bandwidth, peak, ""))
        return 44 / run.metrics["floor_tokens_per_s"]

    weights, body, token_bytes = 134.5e6, 106.2e6, 23040
    assert floor(1e9, 1e18) == pytest.approx(
        (14 * 2 * weights + (400 + 40 * 105) * token_bytes) / 1e9, rel=0.01
    )
    assert floor(1e18, 1e9) == pytest.approx(2 * (400 * body + 40 * weights) / 1e9, rel=0.03)
    assert floor(1e9, 1e9, 43) > floor(1e9, 1e9, 45) == floor(1e9, 1e9)
    assert local_model("http://127.0.0.1:1", str(smollm)) == smollm
    assert local_model("http://example.org", str(smollm)) is local_model("http://localhost", "a b") is None


def test_a_floor_is_shown_only_where_it_means_something(bench, smollm, tmp_path):
    results = bench(workload="single,poisson", rate=[20], duration=0.2, floor=str(smollm))
    assert {run.workload: "over_floor" in run.metrics for run in results.runs} == {
        "single": True,
        "poisson": False,
    }
    (tmp_path / "config.json").write_text('{"model_type": "unheard_of"}')
    with pytest.raises(DisaggError, match="unheard_of"):
        bench(workload="single", floor=str(tmp_path))
