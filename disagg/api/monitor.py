"""What a front end tells its operator about requests: log lines, traces and metrics."""

import time
from typing import TYPE_CHECKING

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Scope

from disagg.api.frontend import FrontEnd
from disagg.api.metrics import Metrics
from disagg.api.trail import Trail
from disagg.errors import DisaggError
from disagg.options import FrontEndOptions
from disagg.protocol.frontend import GetStatus

if TYPE_CHECKING:
    from disagg.api.tracing import Tracing


def open_tracing(options: FrontEndOptions) -> "Tracing | None":
    if not options.otlp_traces_endpoint:
        return None
    try:
        from disagg.api.tracing import Tracing

        return Tracing(options.otlp_traces_endpoint, options.served_names[0])
    except ImportError as error:
        raise DisaggError(f"traces need {error.name}: in the clone, pip install '.[otel]'") from None


class Monitor:
    def __init__(self, frontend: FrontEnd, options: FrontEndOptions) -> None:
        self._frontend, self._model = frontend, options.served_names[0]
        self._tracing = open_tracing(options)

    def close(self) -> None:
        if self._tracing:
            self._tracing.close()

    def record(self, scope: Scope, trail: Trail) -> None:
        """Note a request that has ended, in whatever way."""
        end = time.monotonic()
        if trail.generations or trail.status != 200:
            trail.log(end)
        if trail.generations and self._tracing:
            self._tracing.record(trail, end)

    async def scrape(self, request: Request) -> Response:
        metrics = Metrics(self._model, *await self._frontend.client.ask(GetStatus))
        return Response(generate_latest(metrics), media_type=CONTENT_TYPE_LATEST)
