"""A vLLM user's command lines, script and batch file, and what an operator then sees."""

import http.server
import json
import re
import shutil
import threading

import numpy as np
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from disagg import LLM, InvalidRequestError, RequestOutput, SamplingParams, TokensPrompt
from disagg.api.generation import Generation
from tests.disagg.models.test_weights import rewrite
from tests.e2e.cluster import Server, run, serve, wait_for

HI = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    "line",
    [
        "M --tensor-parallel-size 1 --max-model-len 8k --reasoning-parser qwen3 --enable-auto-tool-choice "
        "--tool-call-parser qwen3_coder",
        "--model M --served-model-name a b --trust-remote-code --async-scheduling --kv-cache-dtype auto "
        "--block-size 32",
    ],
    ids=["tools", "names"],
)
def test_a_recipes_line_starts_and_answers(smollm, line):
    with Server("serve", *(smollm if word == "M" else word for word in line.split())) as server:
        cards = server.call("/v1/models")["data"]
        assert [(card["id"], card["max_model_len"]) for card in cards] in (
            [(str(smollm), 8000)],
            [("a", 8192), ("b", 8192)],
        )
        question = [{"role": "user", "content": "What is the capital of France?"}]
        body = {"model": cards[-1]["id"], "messages": question, "temperature": 0, "max_tokens": 12}
        assert "Paris" in server.call("/v1/chat/completions", body)["choices"][0]["message"]["content"]
        assert server.status()["workers"][0]["page_size"] == (32 if "block-size" in line else 16)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--max-model-len 1M", "above the model's"),
        ("-tp 3", "does not divide"),
        ("--spec-method mtp", "mtp is implemented for"),
        ("--kernels native --dtype half", "run bfloat16"),
        ("--kv-cache-memory-bytes 10", "budget is too small"),
        ("--quantization awq", "is not quantized"),
        ("--ssl-certfile /nowhere", "cannot use ssl_certfile"),
    ],
)
def test_a_dry_run_fails_where_a_start_would(dense_model, flags, cause):
    done = run("serve", dense_model, "--dry-run", "--port", 0, *flags.split())
    assert (done.returncode, cause in done.stderr) == (1, True), done.stderr


@pytest.fixture(scope="module")
def llm(smollm, tmp_path_factory):
    options = {"trust_remote_code": True, "gpu_memory_utilization": 0.8, "swap_space": 4, "seed": 0}
    options |= {
        "hf_overrides": {"max_position_embeddings": 512},
        "download_dir": tmp_path_factory.mktemp("hub"),
    }
    options["override_generation_config"] = {"max_new_tokens": 20}
    with LLM(model=str(smollm), tensor_parallel_size=1, dtype="bfloat16", **options) as llm:
        yield llm


@pytest.mark.real_start
def test_a_vllm_script(llm):
    params = SamplingParams(temperature=0, max_tokens=6, logprobs=2, prompt_logprobs=0, stop=None)
    text = llm.get_tokenizer().apply_chat_template(HI, tokenize=False, add_generation_prompt=True)
    ids = llm.tokenizer.encode(text)
    prompts = [text, {"prompt": text}, TokensPrompt(prompt_token_ids=ids), np.array(ids), [*np.array(ids)]]
    outputs = llm.generate(prompts, sampling_params=params, use_tqdm=False)
    outputs += llm.generate(np.array(ids), params) + llm.chat(HI, sampling_params=params, tools=None)
    assert [output.prompt for output in outputs] == [text, text, None, None, None, None, text]
    assert len({output.request_id for output in outputs}) == 7
    assert all(isinstance(each, RequestOutput) and each.outputs == outputs[0].outputs for each in outputs)
    [sample] = outputs[0].outputs
    entries = [own[token] for token, own in zip(sample.token_ids, sample.logprobs, strict=True)]
    assert "".join(entry.decoded_token for entry in entries) == sample.text
    assert sum(entry.logprob for entry in entries) == sample.cumulative_logprob
    assert [[each.rank for each in own.values()] for own in sample.logprobs] == [[1, 2]] * 6
    assert max(own[own.token].rank for own in outputs[0].prompt_logprobs[1:]) > 2
    with pytest.raises(InvalidRequestError, match="512 tokens"):
        llm.generate([5] * 600)
    with pytest.raises(InvalidRequestError, match="no vision tower"):
        llm.generate({"prompt": "a", "multi_modal_data": {"image": b""}})


def test_parameters_can_be_changed_and_the_operator_caps_answers(llm):
    params = llm.get_default_sampling_params()
    params.max_tokens, params.ignore_eos = 400, True
    assert len(llm.generate("a", params)[0].token_ids) == 20
    params.top_p = 7
    with pytest.raises(InvalidRequestError, match="top_p"):
        llm.generate("a", params)


def test_an_answer_that_reaches_the_end_of_the_context_ends_with_length(llm):
    params = SamplingParams(max_tokens=8, min_tokens=8, ignore_eos=True)
    outputs = llm.generate([[5] * 509, [5]], params)
    assert [len(output.token_ids) for output in outputs] == [3, 8]
    assert outputs[0].finish_reason == "length"


def test_a_prompt_that_fails_as_it_runs_loses_no_other_answer(llm, monkeypatch):
    push = Generation.push

    def failing(self, *arguments):
        push(self, *arguments)
        if self.prompt == [6]:
            self.cancel()
            self.fail(InvalidRequestError("its grammar met a limit"))

    monkeypatch.setattr(Generation, "push", failing)
    params = SamplingParams(max_tokens=4, ignore_eos=True)
    outputs = llm.generate([[5], [6], [7]], params)
    assert [output.finish_reason for output in outputs] == ["length", "error", "length"]
    assert "met a limit" in str(outputs[1].error)
    with pytest.raises(InvalidRequestError, match="met a limit"):
        llm.generate([6], params)


def test_bans_hold_through_a_hand_off_drafts_and_a_grammar(llm):
    def answer(**fields):
        [output] = llm.generate("red green blue " * 6 + "red", SamplingParams(temperature=0, **fields))
        assert output.handoff
        return output

    assert "green blue" in answer().text
    assert llm.status()["accepted_tokens"] or llm.status()["workers"][0]["kernels"] != "native"
    banned = answer(bad_words=["green blue"]).text
    assert (banned.startswith(" green"), "green blue" in banned) == (True, False)
    assert set(answer(allowed_token_ids=[300, 301]).token_ids) <= {300, 301}
    colours = {"regex": "( green| pink){3}"}
    assert answer(structured_outputs=colours).text.startswith(" green")
    assert answer(structured_outputs=colours, bad_words=["green"]).token_ids[0] != answer().token_ids[0]


def test_a_batch_file_as_people_save_it(dense_model, tmp_path):
    def request(name, url="/v1/completions", **body):
        body = {"prompt": "café", "max_tokens": 4, "seed": 1, "return_token_ids": True} | body
        return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body}, ensure_ascii=False)

    good = [
        request("a"),
        request("b", seed=2),
        request("c", "/v1/chat/completions", prompt=None, messages=HI),
    ]
    bad = ['{"custom_id": "cut', request("d", top_p=7), request("e", "/workers/decode-0/drain"), "[]"]
    clean, messy = tmp_path / "clean.jsonl", tmp_path / "messy.jsonl"
    clean.write_text("\n".join(good) + "\n")
    messy.write_bytes("\r\n\r\n".join(good[:1] + bad + good[1:]).encode("utf-8-sig").replace(b"[]", b"\xe9"))
    results = []
    for source in (clean, messy):
        target = source.with_suffix(".out")
        done = run("run-batch", "-i", source, "-o", target, "--model", dense_model)
        assert done.returncode == 0, done.stderr
        results.append([json.loads(line) for line in target.read_text().splitlines()])
    answers = [
        [(each["custom_id"], each["response"]["body"]["choices"]) for each in result if not each["error"]]
        for result in results
    ]
    assert answers[0] == answers[1]
    assert [(name, len(choices[0]["token_ids"])) for name, choices in answers[0]] == [
        (name, 4) for name in "abc"
    ]
    errors = [(each["custom_id"], each["error"]["message"][:14]) for each in results[1][1:5]]
    assert errors == [
        (None, "line 3: not JS"),
        ("d", "line 5: top_p "),
        ("e", "line 7: url mu"),
        (None, "line 9: not UT"),
    ]
    assert "would overwrite" in run("run-batch", "-i", clean, "-o", clean, "--model", dense_model).stderr
    assert run("run-batch", "-i", clean, "-o", messy, "--model", tmp_path / "none").returncode == 1
    assert messy.stat().st_size

    target = clean.with_suffix(".out")
    first, second, _ = target.read_text().splitlines()
    target.write_text(f"{second}\n{first[:50]}")
    assert "from the 1 answers" in run("run-batch", "-i", clean, "-o", target, "--model", dense_model).stderr
    resumed = [json.loads(line) for line in target.read_text().splitlines()]
    assert resumed[1] == results[0][1]  # with its random request id, so it was not answered again
    assert [(each["custom_id"], each["response"]["body"]["choices"]) for each in resumed] == answers[0]
    refusal = run("run-batch", "-i", clean, "-o", target, "--model", dense_model, "--quantization", "int8")
    assert "another model or other settings" in refusal.stderr

    retrained = shutil.copytree(dense_model, tmp_path / "retrained")
    again = "run-batch", "-i", clean, "-o", target, "--model", retrained
    assert "has every answer already" in run(*again).stderr
    rewrite(retrained, lambda tensors: tensors["model.norm.weight"].neg_())
    assert "another model or other settings" in run(*again).stderr


@pytest.fixture
def collector():
    """The address of an OTLP collector, and its spans by name."""
    spans = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            sent = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            spans.update({span.name: span for span in sent.resource_spans[0].scope_spans[0].spans})
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1/traces", spans
        server.shutdown()


def test_a_request_leaves_a_line_and_a_trace_and_a_drain_awaits_the_replacement(dense_model, collector):
    endpoint, spans = collector
    env = {
        "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf",
        "OTEL_BSP_SCHEDULE_DELAY": "50",
        "no_proxy": "*",
    }
    flags = "--policy", "strict", "--otlp-traces-endpoint", endpoint, "--admin-key", "root"
    with serve(dense_model, *flags, env=env) as server:
        headers = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
        server.request(
            "/v1/completions", {"prompt": "secret", "request_id": "7", "ignore_eos": True}, headers
        ).read()
        line = re.sub(r"[\d.]+ (m?s)", r"N \1", server.expect(r"cmpl-7: (.*)\n")[1])
        assert line.partition("16 out, N s; ")[2] == (
            "read N ms, queue N ms, prefill N ms on prefill-0, hand-off N ms, decode N ms on decode-0"
        )
        wait_for(lambda: len(spans) == 6)
        whole = spans.pop("llm_request")
        assert (whole.trace_id.hex(), whole.parent_span_id.hex()) == ("ab" * 16, "cd" * 8)
        assert {span.parent_span_id for span in spans.values()} == {whole.span_id}
        assert spans["prefill"].end_time_unix_nano <= spans["decode"].start_time_unix_nano
        assert "secret" not in server.output + str(whole) + str(spans)

        assert "403" in run("drain", "decode-0", "--url", server.url).stderr
        before = server.workers(2)[1]["pid"]
        assert (
            run("drain", "decode-0", "--replaced", "--url", server.url, "--admin-key", "root").returncode == 0
        )
        assert server.status()["workers"][1]["pid"] != before
