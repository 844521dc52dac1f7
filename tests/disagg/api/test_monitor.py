"""What an operator sees of requests that fail, in the metrics and in the log."""

import contextlib
import logging
import re
import threading
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.disagg.api.served import lose_the_worker_at, until

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"

# Those that the queries of vLLM 0.32's examples/observability/prometheus_grafana/grafana.json name.
DASHBOARD_SERIES = """
    e2e_request_latency_seconds_bucket e2e_request_latency_seconds_count e2e_request_latency_seconds_sum
    inter_token_latency_seconds_bucket inter_token_latency_seconds_count inter_token_latency_seconds_sum
    time_to_first_token_seconds_bucket time_to_first_token_seconds_count time_to_first_token_seconds_sum
    request_time_per_output_token_seconds_bucket request_time_per_output_token_seconds_count
    request_time_per_output_token_seconds_sum request_queue_time_seconds_sum request_prefill_time_seconds_sum
    request_decode_time_seconds_sum request_prompt_tokens_bucket request_generation_tokens_bucket
    request_max_num_generation_tokens_sum request_success_total prompt_tokens_total generation_tokens_total
    num_requests_running num_requests_waiting kv_cache_usage_perc
"""


class Scrape:
    def __init__(self, server):
        status, text = server.ask("/metrics")
        assert status == 200
        self.samples = [each for family in text_string_to_metric_families(text) for each in family.samples]

    def matching(self, name, **labels):
        return [each for each in self.samples if each.name == name and labels.items() <= each.labels.items()]

    def total(self, name, **labels):
        matching = self.matching(name, **labels)
        assert matching, f"there is no series {name} with {labels}"
        return sum(each.value for each in matching)

    @property
    def responses(self):
        counted = [each for each in self.matching("http_requests_total") if each.value]
        return {" ".join(map(each.labels.get, ("method", "handler", "code"))): each.value for each in counted}

    @property
    def reasons(self):
        counted = [each for each in self.matching("vllm:request_success_total") if each.value]
        return {each.labels["finished_reason"]: each.value for each in counted}


def test_every_series_of_vllms_dashboard_is_there_with_its_meaning(server):
    server.ask(COMPLETE, {"prompt": [5] * 30, "max_tokens": 7, "n": 2})
    scrape = Scrape(server)
    for name in DASHBOARD_SERIES.split():
        assert scrape.matching(f"vllm:{name}", model_name="tiny", engine="0"), name
    assert scrape.reasons == {"length": 2}
    assert scrape.total("vllm:request_prompt_tokens_bucket", le="20.0") == 0
    assert scrape.total("vllm:request_prompt_tokens_bucket", le="50.0") == 2
    assert scrape.total("vllm:request_generation_tokens_sum") == 14
    assert scrape.total("vllm:request_max_num_generation_tokens_sum") == 7
    assert scrape.total("vllm:request_params_n_sum") == 2
    decode = scrape.total("vllm:request_decode_time_seconds_sum")
    assert scrape.total("vllm:request_time_per_output_token_seconds_sum") == pytest.approx(decode / 6)


def test_the_alerts_ask_only_for_series_that_exist(server):
    [group] = yaml.safe_load((Path(__file__).parents[3] / "launch/alerts.yaml").read_text())["groups"]
    scrape = Scrape(server)
    for rule in group["rules"]:
        asked = set(re.findall(r"(?:disagg|http)_\w+", rule["expr"]))
        assert asked
        assert asked <= {sample.name for sample in scrape.samples}


def test_a_stop_string_is_a_stop_though_the_router_sees_an_abort(server):
    server.ask(COMPLETE, {"prompt": [5], "stop": "world"})
    assert Scrape(server).reasons == {"stop": 1}


def test_refusals_are_counted_by_route_with_no_text_of_the_clients(server):
    assert Scrape(server).total("http_requests_total", handler=CHAT, status="5xx") == 0
    server.ask(CHAT, {"messages": 3})
    for name in ("a", "b"):
        server.ask(f"/v1/models/{name}")
        server.ask(f"/{name}")
    with contextlib.closing(server.send("/health")) as connection:
        connection.getresponse().read()
        connection.request("INVENTED", COMPLETE)
        connection.getresponse().read()
    assert Scrape(server).responses == {
        f"POST {CHAT} 400": 1,
        "GET /v1/models/{model} 404": 2,
        "GET none 404": 2,
        f"other {COMPLETE} 405": 1,
    }


def test_a_request_without_the_key_is_counted_under_its_route(serve):
    server = serve(api_key="secret")
    server.ask(COMPLETE, {"prompt": [5]})
    assert Scrape(server).responses == {f"POST {COMPLETE} 401": 1}


def test_a_stream_that_fails_after_its_200_counts_as_failed(serve, caplog):
    caplog.set_level(logging.INFO, "disagg")
    server = serve(worker_wait=0.01)
    lose_the_worker_at(server, 3)
    with contextlib.closing(server.send(COMPLETE, {"prompt": [5], "stream": True})) as connection:
        response = connection.getresponse()
        response.read()
    assert response.status == 200
    scrape = Scrape(server)
    assert scrape.responses == {f"POST {COMPLETE} 503": 1}
    assert scrape.reasons == {"error": 1}
    assert "failed with 503: no worker could serve the request" in caplog.text


def test_a_client_that_left_is_counted(server, hold):
    hold(server, 2)
    with contextlib.closing(server.send(COMPLETE, {"prompt": [5]})):
        until(lambda: server.live)
    until(lambda: Scrape(server).reasons == {"abort": 1})
    assert Scrape(server).responses == {f"POST {COMPLETE} 499": 1}


def test_a_front_end_shows_its_own_series_while_the_router_is_frozen(server):
    server.ask(COMPLETE, {"prompt": [5]})
    thawed, frames = threading.Event(), server.dispatcher.frames
    server.dispatcher.frames = lambda now: thawed.wait() and frames(now)
    try:
        server.ask(COMPLETE, {"prompt": []})
        frozen = Scrape(server)
    finally:
        thawed.set()
    assert frozen.total("disagg_router_up") == 0
    assert frozen.responses == {f"POST {COMPLETE} 200": 1, f"POST {COMPLETE} 400": 1}
    assert not frozen.matching("disagg_handoffs_total")
    until(lambda: Scrape(server).total("disagg_router_up") == 1)
    assert Scrape(server).responses == frozen.responses


def test_the_log_gives_each_reason_on_one_short_line_without_the_requests_text(serve, caplog):
    caplog.set_level(logging.INFO, "disagg")
    server = serve(chat_template="{{ raise_exception(messages[0].content) }}")
    expected = [
        ({"prompt": "secret", "n": 500}, "400: n must be at most 128, not 500; POST /v1/completions"),
        ({"prompt": "secret " * 3000}, "400: the prompt is too long: it has "),
        ({"messages": [{"role": "user", "content": "secret"}]}, "400: the chat template failed (messages)"),
        ({"prompt": "a", "structured_outputs": {"regex": "secret("}}, "refused with 400: "),
        ({"prompt": "a", "structured_outputs": {"json": {"type": "secret"}}}, "refused with 400: "),
        ({"prompt": "a", "structured_outputs": "secret"}, "400: structured_outputs"),
        ({"prompt": "a", "model": "a\nb\x1b\u2028" + "c" * 9000}, r"404: the model a\nb\x1b\u2028ccc"),
    ]
    for number, (body, reason) in enumerate(expected):
        server.ask(CHAT if "messages" in body else COMPLETE, body, {"X-Request-Id": f"r{number}"})
        until(lambda number=number: f"-r{number}: " in caplog.text)
        [line] = [each for each in caplog.messages if f"-r{number}: " in each]
        assert reason in line
        assert line.isprintable()
        assert len(line) < 300
    assert "secret" not in caplog.text


def test_the_status_and_the_metrics_show_who_has_which_weights(server):
    [worker] = Scrape(server).matching("disagg_worker_outdated")
    assert worker.labels == {"worker": "decode-0", "role": "decode", "weights": "dummy"}
    assert worker.value == 0
    server.dispatcher.membership.end_reading("retrained")
    assert Scrape(server).total("disagg_worker_outdated") == 1
    status = server.ask("/status")[1]
    assert status["weights"] == "retrained"
    assert status["workers"][0]["outdated"]
