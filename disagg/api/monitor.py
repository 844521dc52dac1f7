"""Reports a front end's requests to the operator, as log lines, traces and metrics."""

import time
from http import HTTPMethod
from itertools import product
from typing import TYPE_CHECKING

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Scope

from disagg.api.frontend import FrontEnd
from disagg.api.metrics import FrontEndMetrics, ServerMetrics
from disagg.api.trail import Trail
from disagg.errors import DisaggError
from disagg.extras import install_command
from disagg.protocol.frontend import GetStatus, ResponseKind
from disagg.router.dispatch.statistics import Figures
from disagg.settings.options import FrontEndOptions

if TYPE_CHECKING:
    from disagg.api.tracing import Tracing

_UNCOUNTED_ROUTES = ("/health", "/metrics", "/version")  # as in vLLM
# The response counts for these routes and statuses start at 0, since Prometheus sees no increase in a series
# that first appears with a 1.
_ANSWERING_ROUTES = (
    *("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"),
    "/inference/v1/generate",
)
_USUAL_STATUSES = (200, 400, 401, 404, 408, 413, 429, 499, 500, 503)


def open_tracing(options: FrontEndOptions) -> "Tracing | None":
    if not options.otlp_traces_endpoint:
        return None
    try:
        from disagg.api.tracing import Tracing

        return Tracing(options.otlp_traces_endpoint, options.served_names[0])
    except ImportError as error:
        raise DisaggError(f"traces need {error.name}: {install_command('otel')}") from None


class Monitor:
    def __init__(self, frontend: FrontEnd, options: FrontEndOptions) -> None:
        self._client, self._model = frontend.client, options.served_names[0]
        self._tracing = open_tracing(options)
        for route, status in product(_ANSWERING_ROUTES, _USUAL_STATUSES):
            self._client.session.count_responses(ResponseKind(route, "POST", status), 0)

    def close(self) -> None:
        if self._tracing:
            self._tracing.close()

    def record(self, scope: Scope, trail: Trail) -> None:
        """Logs, traces and counts a request that has ended, whether or not it succeeded."""
        end = time.monotonic()
        if trail.generations or trail.status != 200:
            trail.log(f"{scope['method']} {scope['path']}", end)
        if trail.generations and self._tracing:
            self._tracing.record(trail, end)
        route = scope["route"].path_format if scope.get("route") else "none"
        if route not in _UNCOUNTED_ROUTES:
            method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
            self._client.session.count_responses(ResponseKind(route, method, trail.status), 1)
            for ended in trail.ends():
                self._client.session.count_end(ended)
            self._client.wake()

    async def scrape(self, request: Request) -> Response:
        """Serves `/metrics`: the whole server's metrics, or only this front end's if there is no router."""
        answer = await self._client.ask_if_present(GetStatus)
        server = answer and ServerMetrics(self._model, answer[0], msgspec.convert(answer[1], Figures))
        metrics = FrontEndMetrics(self._client.session, server)
        return Response(generate_latest(metrics), media_type=CONTENT_TYPE_LATEST)
