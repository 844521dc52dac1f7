"""The fields and routes that only vLLM has."""

import json
import re
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.disagg.api.served import until

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": 3}, slice(-3, None)),
        ({"truncate_prompt_tokens": 3, "truncation_side": "right"}, slice(3)),
        ({"truncate_prompt_tokens": -1, "max_tokens": 8}, slice(-2040, None)),
        ({"truncate_prompt_tokens": -1}, slice(-2032, None)),
    ],
)
@pytest.mark.parametrize("as_text", [True, False])
def test_a_prompt_far_too_long_is_cut(server, tokenizer, fields, kept, as_text):
    text = " ".join(map(str, range(9000)))
    tokens = tokenizer.encode(text)
    _, reply = server.ask(COMPLETE, {"prompt": text if as_text else tokens, "echo": True, **fields})
    assert server.submitted[0].prompt == tokens[kept]
    assert reply["choices"][0]["text"].startswith(tokenizer.decode(tokens[kept]) + "Hello")


def test_a_chat_is_cut_to_leave_room_for_an_answer(server):
    body = {"messages": [{"role": "user", "content": "a " * 5000}], "truncate_prompt_tokens": -1}
    assert server.ask(CHAT, body | {"max_completion_tokens": 5})[1]["usage"]["total_tokens"] == 2048


def test_prompt_logprobs_have_vllms_shape(server):
    entry = {"2644": {"logprob": -1.0, "rank": 1, "decoded_token": " cat"}}
    _, reply = server.ask(COMPLETE, {"prompt": "a cat", "prompt_logprobs": 1, "n": 2})
    assert [choice["prompt_logprobs"] for choice in reply["choices"]] == [[None, entry]] * 2
    long = [{"role": "user", "content": "a cat " * 100}]
    body = {"messages": long, "prompt_logprobs": 0, "max_tokens": 1, "return_token_ids": True}
    _, reply = server.ask(CHAT, body)
    first, *rest = reply["prompt_logprobs"]
    assert (first, [int(*each) for each in rest]) == (None, reply["prompt_token_ids"][1:])


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt_logprobs": 1, "stream": True},
        {"prompt_logprobs": -1},
        {"truncate_prompt_tokens": 0},
        {"truncate_prompt_tokens": -2},
        {"allowed_token_ids": []},
        {"allowed_token_ids": [49152]},
        {"bad_words": [" "]},
        {"documents": [{"text": "which this template would drop"}]},
        {"chat_template": "{{ 1 }}"},
        {"logprob_token_ids": [1]},
        {"repetition_detection": {"max_pattern_size": 3}},
        {"vllm_xargs": {"a": 1}},
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields):
    status, reply = server.ask(CHAT, {"messages": HI, **fields})
    assert (status, reply["error"]["param"]) == (400, next(iter(fields)))


def test_special_values(serve):
    server = serve(seed=3)
    for _ in range(2):
        server.ask(COMPLETE, {"prompt": "a", "seed": -1, "logit_bias": {"5": -1000}, "stream_interval": 2})
    first, second = (each.resolved for each in server.submitted)
    assert (first.logit_bias, first.seed == second.seed) == ({5: -100}, False)
    (other := serve(seed=3)).ask(COMPLETE, {"prompt": "b"})
    assert other.submitted[0].resolved.seed == first.seed


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_echoes_the_message_that_it_continues(server, stream):
    body = {"messages": [*HI, {"role": "assistant", "content": "Well: "}], "max_tokens": 1, "stream": stream}
    body |= {"echo": True, "continue_final_message": True, "add_generation_prompt": False}
    _, reply = server.ask(CHAT, body | {"return_prompt_text": True})
    reply = reply[0] if stream else reply
    assert reply["choices"][0]["delta" if stream else "message"]["content"] == "Well: Hello"
    assert reply["prompt_text"].endswith("assistant\nWell: ")


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        ("<|im_start|>", "Hi", "stop"),
        ("i<|im_start|>user", "H", "stop"),
        ("<|im_start|>system", "Hiuser", "length"),
    ],
)
def test_a_special_token_counts_in_a_stop_string(server, tokenizer, stop, text, reason):
    server.worker.answer = tokenizer.encode("Hi<|im_start|>user")
    [choice] = server.ask(COMPLETE, {"prompt": "a", "stop": stop, "max_tokens": 3})[1]["choices"]
    assert (choice["text"], choice["finish_reason"]) == (text, reason)
    assert choice["stop_reason"] == (stop if reason == "stop" else None)


def test_a_request_id_stays_text(server):
    assert server.ask(COMPLETE, {"prompt": "a", "request_id": "job-1"})[1]["id"] == "cmpl-job-1"
    assert server.ask(COMPLETE, {"prompt": "a", "request_id": "é\r\nx"})[1]["id"] == "cmpl-%C3%A9%0D%0Ax"
    assert (
        server.ask(COMPLETE, {"prompt": "a", "request_id": "a"}, {"x-request-id": "b"})[1]["id"] == "cmpl-b"
    )


def test_several_names_the_version_and_the_tokenizer(serve):
    server = serve(served_model_name=["a", "b"], chat_template="{{ messages[0].content }}")
    assert [card["id"] for card in server.ask("/v1/models")[1]["data"]] == ["a", "b"]
    assert [server.ask(COMPLETE, {"prompt": "x", "model": name})[0] for name in "abc"] == [200, 200, 404]
    assert server.ask("/version")[1]["version"][0].isdigit()
    info = server.ask("/tokenizer_info")[1]
    assert (info["eos_token"], info["tokenizer_class"]) == ("<|im_end|>", "GPT2Tokenizer")
    assert info["chat_template"] == "{{ messages[0].content }}"


def test_the_metrics_that_autoscalers_read(serve, hold):
    server = serve(served_model_name='a "b"\n')

    def scrape():
        families = text_string_to_metric_families(server.ask("/metrics")[1])
        return {one.name[5:]: one for family in families for one in family.samples if one.name[:5] == "vllm:"}

    release = hold(server, 2)
    connection = server.send(COMPLETE, {"prompt": [5] * 100})
    until(lambda: scrape()["generation_tokens_total"].value == 1)
    busy = scrape()
    assert busy["num_requests_running"][1:3] == ({"model_name": 'a "b"\n', "engine": "0"}, 1)
    assert busy["num_requests_waiting"].value == 0
    assert busy["kv_cache_usage_perc"].value == 101 / 2**19
    assert busy["cache_config_info"].labels == {
        "block_size": "1",
        "num_gpu_blocks": str(2**19),
        "engine": "0",
    }
    release.set()
    connection.getresponse().read()
    connection.close()
    names = "num_requests_running", "prompt_tokens_total", "e2e_request_latency_seconds_count"
    assert [scrape()[name].value for name in names] == [0, 100, 1]


def test_the_dashboard_and_the_autoscalers_ask_only_for_metrics_that_exist(server):
    launch = Path(__file__).parents[3] / "launch"
    panels = json.loads((launch / "grafana.json").read_text())["panels"]
    scalers = [*yaml.safe_load_all((launch / "keda.yaml").read_text())]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    queries += [trigger["metadata"]["query"] for each in scalers for trigger in each["spec"]["triggers"]]
    families = text_string_to_metric_families(server.ask("/metrics")[1])
    asked = set(re.findall(r"(?:disagg_|vllm:)\w+", " ".join(queries)))
    assert len(asked) > 15
    assert asked <= {sample.name for family in families for sample in family.samples}
    objects = yaml.safe_load_all((launch / "kubernetes.yaml").read_text())
    deployments = {each["metadata"]["name"] for each in objects if each["kind"] == "Deployment"}
    assert {each["spec"]["scaleTargetRef"]["name"] for each in scalers} <= deployments
