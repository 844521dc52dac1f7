"""The routes that replace the weights, from a trainer's broadcast or from a folder."""

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from disagg.api.admin.group import Endpoint, RouteGroup


class _FromDisk(BaseModel):
    model_path: str
    weight_version: str | None = None


class _Rename(BaseModel):
    new_version: str


class WeightRoutes(RouteGroup):
    def endpoints(self) -> list[Endpoint]:
        return [
            ("POST", "/update_weights_from_disk", self._from_disk),
            ("POST", "/update_weight_version", self._rename),
        ]

    def missing_flags(self) -> str:
        on = self._keys.admin and self._options.weight_transfer_backend
        return "" if on else "--weight-transfer-config and --admin-key"

    async def _from_disk(self, request: Request) -> Response:
        body, served = await self._body(request, _FromDisk), self._frontend.checkpoint
        version = await self._operations.update_from_folder(body.model_path, body.weight_version, served)
        return JSONResponse({"success": True, "weight_version": version})

    async def _rename(self, request: Request) -> Response:
        version = (await self._body(request, _Rename)).new_version
        await self._operations.rename_weights(version)
        return JSONResponse({"success": True, "new_version": version})
