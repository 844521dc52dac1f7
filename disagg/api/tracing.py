"""OpenTelemetry traces: a span for each request, and one for each of its phases. Needs the `otel` extra."""

import os
import time

from opentelemetry import propagate, trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from disagg.api.trail import Trail
from disagg.errors import DisaggError

_PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
_FLUSH_SECONDS = 2.0


def _exporter(endpoint: str) -> SpanExporter:
    """Returns an OTLP exporter. As in vLLM, an environment variable chooses between gRPC and HTTP."""
    protocol = os.environ.get(_PROTOCOL, "grpc")
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter(endpoint, timeout=_FLUSH_SECONDS)
    if protocol != "grpc":
        raise DisaggError(f"{_PROTOCOL} must be grpc or http/protobuf, not {protocol!r}")
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

    return over_grpc.OTLPSpanExporter(
        endpoint, insecure=not endpoint.startswith("https:"), timeout=_FLUSH_SECONDS
    )


class Tracing:
    def __init__(self, endpoint: str, model: str) -> None:
        resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME", "disagg")})
        self._provider = TracerProvider(resource=resource)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer, self._model = self._provider.get_tracer("disagg"), model

    def record(self, trail: Trail, end: float) -> None:
        """Records the spans of a request that has ended, under the client's `traceparent`.

        The request's span has vLLM's name and attributes.
        """
        offset = time.time_ns() - time.monotonic_ns()

        def stamp(seconds: float) -> int:
            return offset + int(seconds * 1e9)

        phases = {phase.name: phase for phase in trail.phases(end)}
        attributes: dict[str, str | float] = {
            "gen_ai.request.id": trail.name,
            "gen_ai.response.model": self._model,
            "gen_ai.usage.prompt_tokens": trail.tokens_in[0],
            "gen_ai.usage.completion_tokens": trail.tokens_out,
            "gen_ai.latency.e2e": end - trail.arrived,
            "http.response.status_code": trail.status,
        }
        if "decode" in phases:
            attributes["gen_ai.latency.time_in_queue"] = phases["queue"].end - phases["queue"].start
            attributes["gen_ai.latency.time_to_first_token"] = (
                phases.get("hand-off", phases["decode"]).start - trail.arrived
            )
        parent = propagate.extract(trail.headers)
        whole = self._tracer.start_span(
            "llm_request", parent, trace.SpanKind.SERVER, attributes, start_time=stamp(trail.arrived)
        )
        for name, start, stop, workers in phases.values():
            on = {"disagg.workers": workers} if workers else None
            context = trace.set_span_in_context(whole)
            self._tracer.start_span(name, context, attributes=on, start_time=stamp(start)).end(stamp(stop))
        if trail.status >= 500:
            whole.set_status(trace.StatusCode.ERROR)
        whole.end(stamp(end))

    def close(self) -> None:
        self._provider.shutdown()
