"""The routes that drain a worker or change its role."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from disagg.api.admin.group import Endpoint, RouteGroup
from disagg.api.openai.bodies import Role
from disagg.protocol.frontend import Drain, SetRole


class WorkerRoutes(RouteGroup):
    def endpoints(self) -> list[Endpoint]:
        return [
            ("POST", "/workers/{worker}/drain", self._drain),
            ("POST", "/workers/{worker}/role", self._role),
        ]

    def missing_flags(self) -> str:
        return ""

    async def _drain(self, request: Request) -> Response:
        worker = request.path_params["worker"]
        await self._frontend.client.ask(lambda number: Drain(number, worker))
        return JSONResponse({"id": worker, "draining": True})

    async def _role(self, request: Request) -> Response:
        role, worker = (await self._body(request, Role)).role, request.path_params["worker"]
        await self._frontend.client.ask(lambda number: SetRole(number, worker, role))
        return JSONResponse({"id": worker, "role": role})
