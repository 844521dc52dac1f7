"""The routes that load and unload adapters."""

from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from disagg.api.admin.group import Endpoint, RouteGroup


class _Unload(BaseModel):
    lora_name: str


class _Load(_Unload):
    lora_path: str
    load_inplace: bool = False


class AdapterRoutes(RouteGroup):
    def endpoints(self) -> list[Endpoint]:
        return [
            ("POST", "/v1/load_lora_adapter", self._load),
            ("POST", "/v1/unload_lora_adapter", self._unload),
        ]

    def missing_flags(self) -> str:
        return "" if self._keys.admin else "--admin-key"

    async def _load(self, request: Request) -> Response:
        body = await self._body(request, _Load)
        await self._operations.load_adapter(body.lora_name, body.lora_path, replace=body.load_inplace)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    async def _unload(self, request: Request) -> Response:
        name = (await self._body(request, _Unload)).lora_name
        if not self._operations.adapter(name):
            raise HTTPException(404, f"no adapter named {name} is loaded")
        await self._operations.unload_adapter(name)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")
