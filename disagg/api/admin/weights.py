"""The routes that replace the weights, from a trainer's broadcast or from a folder."""

import contextlib
import functools
from typing import Any

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from disagg.api.admin.group import Endpoint, RouteGroup, parse_body
from disagg.api.intake import Intake
from disagg.bundles.transfer import Transfer
from disagg.errors import InvalidRequestError

# The max body of /update_weights: 128 bytes for each of the `MAX_TENSORS` tensors of an update.
_ANNOUNCEMENT_BYTES = 32 << 20


class _Init(BaseModel):
    init_info: dict[str, Any]


class _Update(BaseModel):
    update_info: Any = None  # `Transfer` checks it


class _Finish(BaseModel):
    weight_version: str | None = None
    partial: bool = False  # the update is meant to have only some of the tensors
    baseline: Any = None


class _FromDisk(BaseModel):
    model_path: str
    weight_version: str | None = None


class _Rename(BaseModel):
    new_version: str


class WeightRoutes(RouteGroup):
    _transfer: Transfer | None = None

    def endpoints(self) -> list[Endpoint]:
        return [
            ("POST", "/init_weight_transfer_engine", self._init),
            ("POST", "/start_weight_update", self._start),
            ("POST", "/update_weights", self._update),
            ("POST", "/finish_weight_update", self._finish),
            ("POST", "/shutdown_weight_transfer_engine", self._shut_down),
            ("POST", "/update_weights_from_disk", self._from_disk),
            ("POST", "/update_weight_version", self._rename),
        ]

    def missing_flags(self) -> str:
        on = self._keys.admin and self._options.weight_transfer_backend
        return "" if on else "--weight-transfer-config and --admin-key"

    def _transfer_of(self, request: Request) -> Transfer:
        """Returns this front end's `Transfer`.

        The API's address names the receiver process, so the front ends that share that address share it.
        """
        if not self._transfer:
            backend, name = (
                self._options.weight_transfer_backend,
                f"{self._options.host}:{request.scope['server'][1]}",
            )
            self._transfer = Transfer(self._operations.shelf, backend, name)
        return self._transfer

    @functools.cached_property
    def _announcements(self) -> Intake:
        """The `Intake` for the bodies of /update_weights.

        The list of a large mixture of experts' tensors exceeds the limit on clients' bodies.
        """
        return Intake(max(self._options.max_body_bytes or 0, _ANNOUNCEMENT_BYTES), self._options.body_timeout)

    async def _init(self, request: Request) -> Response:
        await self._transfer_of(request).init((await self._body(request, _Init)).init_info)
        return JSONResponse({"message": "Weight transfer initialized"})

    async def _start(self, request: Request) -> Response:
        await self._transfer_of(request).start()
        return JSONResponse({"message": "Weight update started"})

    async def _update(self, request: Request) -> Response:
        transfer = self._transfer_of(request)
        try:
            with contextlib.closing(self._announcements.stay(request.receive)) as stay:
                body = await self._announcements.read(request, stay, lambda data: parse_body(_Update, data))
        except Exception:
            # Otherwise a later /finish_weight_update would apply the update without this part.
            await transfer.shutdown()
            raise
        await transfer.update(body.update_info)
        return JSONResponse({"message": "Weights updated"})

    async def _finish(self, request: Request) -> Response:
        body = await self._body(request, _Finish)
        if body.baseline is not None:
            raise InvalidRequestError("unsupported field: baseline; compare logprobs instead", "baseline")
        stage = functools.partial(self._transfer_of(request).finish, partial=body.partial)
        version = await self._operations.update_weights(stage, body.weight_version, whole=not body.partial)
        return JSONResponse({"message": "Weight update finished", "weight_version": version})

    async def _shut_down(self, request: Request) -> Response:
        await self._transfer_of(request).shutdown()
        return JSONResponse({"message": "Weight transfer shut down"})

    async def _from_disk(self, request: Request) -> Response:
        body = await self._body(request, _FromDisk)
        version = await self._frontend.update_from_folder(body.model_path, body.weight_version)
        return JSONResponse({"success": True, "weight_version": version})

    async def _rename(self, request: Request) -> Response:
        version = (await self._body(request, _Rename)).new_version
        await self._operations.rename_weights(version)
        return JSONResponse({"success": True, "new_version": version})
