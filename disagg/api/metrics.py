"""Prometheus metrics, from what the router answers when they are scraped."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from disagg.router.dispatch.statistics import BOUNDS

_HISTOGRAMS = {
    "first_token": "Time from a request's arrival to its first token.",
    "token_gap": "Time between a stream's tokens.",
    "queue": "Time that a request waited to start.",
    "transfer": "Time that a hand-off took.",
    "request": "Time from a request's arrival to its last token.",
}
_COUNTERS = {
    "prompt_tokens": "Prompt tokens received.",
    "cached_tokens": "Prompt tokens found in a prefix cache.",
    "generated_tokens": "Tokens generated.",
    "drafted_tokens": "Draft tokens verified.",
    "accepted_tokens": "Draft tokens that equalled the draw.",
    "store_hit_tokens": "Tokens read from a store.",
    "store_failures": "Reads and writes of a store that failed, or took too long.",
    "bytes_stored": "Bytes of pages and state that went to a store.",
    "recomputed_tokens": "Tokens computed a second time.",
    "handoffs": "Hand-offs committed.",
    "handoff_failures": "Hand-offs that failed.",
    "bytes_transferred": "Bytes of pages and state handed off.",
    "failovers": "Requests continued after their worker was lost.",
    "migrations": "Running requests moved to another worker.",
    "preemptions": "Requests paused for lack of memory.",
    "stale_messages": "Control messages dropped because they crossed the end of what they concern.",
}
_GAUGES = {
    "requests": "Requests in progress.",
    "waiting": "Requests that wait for a worker.",
    "waiting_tokens": "The tokens of those.",
}
_WORKER_GAUGES = {
    "running": "Sequences running.",
    "waiting": "Sequences queued.",
    "backlog": "Prompt tokens still to compute.",
    "max_num_seqs": "Sequences that a step may have.",
    "pages_in_use": "Pages held, evictable cache aside.",
    "num_pages": "Pages in the pool.",
    "slots_in_use": "State slots held, evictable cache aside.",
    "num_slots": "State slots in the pool.",
    "leases": "Exports that no receiver has acknowledged yet.",
}
_STORE_GAUGES = {
    "num_pages": "Pages in its memory pool.",
    "num_slots": "State slots in its memory pool.",
    "unsaved": "Prefixes on their way to its memory or its disk.",
    "disk_blocks": "Pages and states on its disk.",
    "disk_bytes": "Bytes that they take.",
    "disk_capacity": "Bytes that they may take.",
    "disk_errors": "Reads and writes of its disk that failed, since it started.",
}
# vLLM's names for ours.
_VLLM_HISTOGRAMS = {
    "time_to_first_token": "first_token",
    "inter_token_latency": "token_gap",
    "request_queue_time": "queue",
    "e2e_request_latency": "request",
}
_VLLM_COUNTERS = {
    "prompt_tokens": "prompt_tokens",
    "generation_tokens": "generated_tokens",
    "prefix_cache_queries": "prompt_tokens",
    "prefix_cache_hits": "cached_tokens",
    "num_preemptions": "preemptions",
    "spec_decode_num_draft_tokens": "drafted_tokens",
    "spec_decode_num_accepted_tokens": "accepted_tokens",
}


class Metrics(Collector):
    def __init__(self, model: str, status: dict[str, Any], timings: dict[str, Any]) -> None:
        self._model, self._status, self._timings = model, status, timings

    def collect(self) -> Iterator[Metric]:
        yield from self._own()
        yield from self._of_vllm()

    def _histogram(self, name: str, timing: str, labels: dict[str, str]) -> Metric:
        counts, total = self._timings[timing]["counts"], self._timings[timing]["total"]
        buckets = list(zip([*map(str, BOUNDS), "+Inf"], accumulate(counts), strict=True))
        family = HistogramMetricFamily(f"{name}_seconds", _HISTOGRAMS[timing], labels=[*labels])
        family.add_metric([*labels.values()], buckets, total)
        return family

    def _of_vllm(self) -> Iterator[Metric]:
        """The whole server is one engine, whose cache is that of the decode workers."""
        status, labels = self._status, {"model_name": self._model, "engine": "0"}
        for name, own in _VLLM_HISTOGRAMS.items():
            yield self._histogram(f"vllm:{name}", own, labels)
        for name, own in _VLLM_COUNTERS.items():
            counter = CounterMetricFamily(f"vllm:{name}", _COUNTERS[own], labels=[*labels])
            counter.add_metric([*labels.values()], status[own])
            yield counter
        workers = status["workers"]
        decoders = [each for each in workers if each["role"] == "decode"] or workers

        def total(name: str) -> int:
            return sum(each[name] for each in decoders)

        waiting = min(status["requests"], status["waiting"] + sum(each["waiting"] for each in workers))
        used = max(total(f"{unit}_in_use") / (total(f"num_{unit}") or 1) for unit in ("pages", "slots"))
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
            ("kv_cache_usage_perc", "The fuller of the pages and the state slots; 1 is full.", used, labels),
            ("cache_config_info", "The size of a page, and their number.", 1, sizes),
        ):
            gauge = GaugeMetricFamily(f"vllm:{name}", text, labels=[*own_labels])
            gauge.add_metric([*own_labels.values()], value)
            yield gauge

    def _own(self) -> Iterator[Metric]:
        status = self._status
        for name in _HISTOGRAMS:
            yield self._histogram(f"disagg_{name}", name, {})
        for name, text in _COUNTERS.items():
            yield CounterMetricFamily(f"disagg_{name}", text, status[name])
        for name, text in _GAUGES.items():
            yield GaugeMetricFamily(f"disagg_{name}", text, status[name])
        for name, text in _WORKER_GAUGES.items():
            gauge = GaugeMetricFamily(f"disagg_worker_{name}", text, labels=["worker", "role"])
            for worker in status["workers"]:
                gauge.add_metric([str(worker["id"]), worker["role"]], worker[name])
            yield gauge
        for name, text in _STORE_GAUGES.items():
            gauge = GaugeMetricFamily(f"disagg_store_{name}", text, labels=["store"])
            for store in status["stores"]:
                gauge.add_metric([store["id"]], store[name])
            yield gauge
