"""Prometheus metrics. Server-wide ones come from the router at each scrape, so all front ends agree."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import fields
from itertools import accumulate
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from disagg.router.dispatch.statistics import Counters, Figures, Histogram
from disagg.router.session import ClientSession

_HISTOGRAMS = {
    "first_token": "Time from a request's arrival to its first token.",
    "token_gap": "Time between a stream's tokens.",
    "queue": "Time that a request waited to start.",
    "transfer": "Time that a hand-off took.",
    "request": "Time from a request's arrival to its last token.",
}
_GAUGES = {
    "requests": "Requests in progress.",
    "waiting": "Requests that wait for a worker.",
    "waiting_tokens": "Tokens of the requests that wait for a worker.",
}
_UNITS = "pages", "slots", "window_pages"
_WORKER_GAUGES = {
    "running": "Sequences running.",
    "waiting": "Sequences queued.",
    "backlog": "Prompt tokens still to compute.",
    "max_num_seqs": "Sequences that a step may have.",
    "pages_in_use": "Pages held, evictable cache aside.",
    "num_pages": "Pages in the pool.",
    "slots_in_use": "State slots held, evictable cache aside.",
    "num_slots": "State slots in the pool.",
    "window_pages_in_use": "Pages of sliding windows held, evictable cache aside.",
    "num_window_pages": "Pages of sliding windows in the pool.",
    "leases": "Exports that no receiver has acknowledged yet.",
}
_STORE_GAUGES = {
    "num_pages": "Pages in the store's memory pool.",
    "num_slots": "State slots in the store's memory pool.",
    "unsaved": "Prefixes on their way to the store's memory or disk.",
    "disk_blocks": "Pages and states on the store's disk.",
    "disk_bytes": "Bytes in use on the store's disk.",
    "disk_capacity": "Bytes that the store may use on its disk.",
    "disk_errors": "Reads and writes of the store's disk that failed.",
}
# vLLM's name for a histogram, and its key in `_HISTOGRAMS`.
_VLLM_HISTOGRAMS = {
    "time_to_first_token": "first_token",
    "inter_token_latency": "token_gap",
    "request_queue_time": "queue",
    "e2e_request_latency": "request",
}
# vLLM's histograms of requests that have ended: each one's field of `Answers`, and its help text.
_VLLM_ANSWER_HISTOGRAMS = {
    "request_prompt_tokens": ("prompt_tokens", "Tokens of a sample's prompt."),
    "request_generation_tokens": ("tokens", "Tokens generated for a sample."),
    "request_max_num_generation_tokens": ("longest_sample", "Tokens of a request's longest sample."),
    "request_params_max_tokens": ("max_tokens", "Tokens that a sample was allowed."),
    "request_params_n": ("samples", "Samples of a request."),
    "request_prefill_time_seconds": ("prefill", "Time from the start on a worker to the first token."),
    "request_decode_time_seconds": ("decode", "Time from the first token to a sample's last."),
    "request_inference_time_seconds": ("inference", "Time from the start on a worker to the last token."),
    "request_time_per_output_token_seconds": ("mean_gap", "A sample's mean time between tokens."),
}


def _histogram(name: str, text: str, histogram: Histogram, labels: dict[str, str]) -> Metric:
    buckets = list(zip([*map(str, histogram.bounds), "+Inf"], accumulate(histogram.counts), strict=True))
    family = HistogramMetricFamily(name, text, labels=[*labels])
    family.add_metric([*labels.values()], buckets, histogram.total)
    return family


class FrontEndMetrics(Collector):
    """Collects a front end's own metrics, and those of `server` if the router answered this scrape."""

    def __init__(self, session: ClientSession, server: "ServerMetrics | None") -> None:
        self._session, self._server = session, server

    def collect(self) -> Iterator[Metric]:
        session, server = self._session, self._server
        yield GaugeMetricFamily("disagg_router_up", "1 if the router answered this scrape.", bool(server))
        held = GaugeMetricFamily(
            "disagg_frontend_requests", "Requests in progress in a front end.", labels=["frontend"]
        )
        for name, count in (server.held() if server else {session.name: len(session.requests)}).items():
            held.add_metric([name], count)
        yield held
        responses = CounterMetricFamily(
            "http_requests",
            "HTTP requests that have ended. A stream that failed counts with its error's status.",
            labels=["frontend", "handler", "method", "status", "code"],
        )
        own = [(session.name, kind, count) for kind, count in session.responses.items()]
        for name, (route, method, status), count in server.figures.responses if server else own:
            responses.add_metric([name, route, method, f"{status // 100}xx", str(status)], count)
        yield responses
        if server:
            yield from server.collect()


class ServerMetrics(Collector):
    """Collects the server-wide metrics from the router's status, under disagg's names and under vLLM's."""

    def __init__(self, model: str, status: dict[str, Any], figures: Figures) -> None:
        self._model, self._status, self.figures = model, status, figures

    def held(self) -> Counter[str]:
        """Returns how many requests the router has from each front end."""
        counts = Counter[str]()
        for frontend in self._status["frontends"]:
            counts[frontend["id"]] += frontend["requests"]
        return counts

    def collect(self) -> Iterator[Metric]:
        yield from self._own()
        yield from self._of_vllm()
        yield from self._desired()

    def _desired(self) -> Iterator[Metric]:
        """Yields what the operator has asked for: the pause, the sleep, the version and the adapters."""
        status = self._status
        yield GaugeMetricFamily("disagg_paused", "1 while the server is paused.", bool(status["paused"]))
        yield GaugeMetricFamily("disagg_sleep_level", "0 while the workers are awake.", status["sleep_level"])
        yield GaugeMetricFamily(
            "disagg_adapters", "Adapters that requests may name.", len(status["adapters"])
        )
        version = GaugeMetricFamily(
            "disagg_weight_version_info", "The version of the weights.", labels=["version"]
        )
        version.add_metric([status["version"]], 1)
        yield version
        labels = ["model_name", "engine", "sleep_state"]
        sleep = GaugeMetricFamily(
            "vllm:engine_sleep_state", "1 for the workers' level of sleep.", labels=labels
        )
        for level, name in enumerate(("awake", "weights_offloaded", "discard_all")):
            sleep.add_metric([self._model, "0", name], level == status["sleep_level"])
        yield sleep
        if slots := max((worker["adapter_slots"] for worker in status["workers"]), default=0):
            # Gateways read these labels. The gauge's value is a time, and they use the series with the
            # latest.
            labels = ["max_lora", "running_lora_adapters", "waiting_lora_adapters"]
            used = GaugeMetricFamily(
                "vllm:lora_requests_info", "The adapters that requests use.", labels=labels
            )
            names = (",".join(status[f"{kind}_adapters"]) for kind in ("running", "waiting"))
            used.add_metric([str(slots), *names], time.time())
            yield used

    def _timing(self, name: str, timing: str, labels: dict[str, str]) -> Metric:
        histogram = getattr(self.figures.timings, timing)
        return _histogram(f"{name}_seconds", _HISTOGRAMS[timing], histogram, labels)

    def _of_vllm(self) -> Iterator[Metric]:
        """Yields the metrics that have vLLM's names.

        The whole server appears as one engine, whose KV cache is that of the decode workers.
        """
        status, labels = self._status, {"model_name": self._model, "engine": "0"}
        for name, own in _VLLM_HISTOGRAMS.items():
            yield self._timing(f"vllm:{name}", own, labels)
        for name, (own, text) in _VLLM_ANSWER_HISTOGRAMS.items():
            yield _histogram(f"vllm:{name}", text, getattr(self.figures.answers, own), labels)
        ended = CounterMetricFamily(
            "vllm:request_success",
            "Samples that have ended, in any way.",
            labels=[*labels, "finished_reason"],
        )
        for reason, count in self.figures.answers.reasons.items():
            ended.add_metric([*labels.values(), reason], count)
        yield ended
        for each in fields(Counters):
            for name in each.metadata["vllm"]:
                counter = CounterMetricFamily(f"vllm:{name}", each.metadata["help"], labels=[*labels])
                counter.add_metric([*labels.values()], status[each.name])
                yield counter
        workers = status["workers"]
        decoders = [each for each in workers if each["role"] == "decode"] or workers

        def total(name: str) -> int:
            return sum(each[name] for each in decoders)

        waiting = min(status["requests"], status["waiting"] + sum(each["waiting"] for each in workers))
        used = max(total(f"{unit}_in_use") / (total(f"num_{unit}") or 1) for unit in _UNITS)
        page_size = decoders[0]["page_size"] if decoders else 0
        sizes = {"block_size": str(page_size), "num_gpu_blocks": str(total("num_pages")), "engine": "0"}
        for name, text, value, own_labels in (
            (
                "num_requests_running",
                "Requests that workers are computing.",
                status["requests"] - waiting,
                labels,
            ),
            ("num_requests_waiting", "Requests in the router's queue or a worker's.", waiting, labels),
            ("kv_cache_usage_perc", "The fullest group of the cache; 1 is full.", used, labels),
            ("cache_config_info", "The size of a page, and their number.", 1, sizes),
        ):
            gauge = GaugeMetricFamily(f"vllm:{name}", text, labels=[*own_labels])
            gauge.add_metric([*own_labels.values()], value)
            yield gauge

    def _own(self) -> Iterator[Metric]:
        status = self._status
        for name in _HISTOGRAMS:
            yield self._timing(f"disagg_{name}", name, {})
        for each in fields(Counters):
            yield CounterMetricFamily(f"disagg_{each.name}", each.metadata["help"], status[each.name])
        for name, text in _GAUGES.items():
            yield GaugeMetricFamily(f"disagg_{name}", text, status[name])
        for name, text in _WORKER_GAUGES.items():
            gauge = GaugeMetricFamily(f"disagg_worker_{name}", text, labels=["worker", "role"])
            for worker in status["workers"]:
                gauge.add_metric([str(worker["id"]), worker["role"]], worker[name])
            yield gauge
        outdated = GaugeMetricFamily(
            "disagg_worker_outdated",
            "0 if a worker has the newest weights, and 1 if not.",
            labels=["worker", "role", "weights"],
        )
        for worker in status["workers"]:
            outdated.add_metric([worker["id"], worker["role"], str(worker["weights"])], worker["outdated"])
        yield outdated
        for name, text in _STORE_GAUGES.items():
            gauge = GaugeMetricFamily(f"disagg_store_{name}", text, labels=["store"])
            for store in status["stores"]:
                gauge.add_metric([store["id"]], store[name])
            yield gauge
