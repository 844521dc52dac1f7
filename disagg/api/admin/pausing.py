"""The routes that stop the server for a while, end its requests, or reset its caches."""

from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from disagg.api.admin.group import ANY_TRAINING_FLAG, Endpoint, RouteGroup
from disagg.protocol.desired import PauseMode


class _Pause(BaseModel):
    mode: PauseMode = "abort"
    clear_cache: bool = True


class _Reset(BaseModel):
    reset_running_requests: bool = False


class _Abort(BaseModel):
    request_ids: list[str] = Field([], fail_fast=True)


class _Sleep(BaseModel):
    level: int = Field(1, ge=0, le=2)
    mode: PauseMode = "abort"


class PauseRoutes(RouteGroup):
    def endpoints(self) -> list[Endpoint]:
        return [
            ("POST", "/pause", self._pause),
            ("POST", "/resume", self._resume),
            ("GET", "/is_paused", self._is_paused),
            ("POST", "/abort_requests", self._abort),
            ("POST", "/reset_prefix_cache", self._reset_prefixes),
            ("POST", "/reset_encoder_cache", self._reset_images),
            ("POST", "/reset_mm_cache", self._reset_images),
        ]

    def missing_flags(self) -> str:
        return "" if self._keys.admin and self._options.training_flag else ANY_TRAINING_FLAG

    async def _pause(self, request: Request) -> Response:
        asked = self._query(request, _Pause)
        await self._operations.pause(asked.mode, clear_cache=asked.clear_cache)
        return JSONResponse({"status": "paused"})

    async def _resume(self, request: Request) -> Response:
        await self._operations.resume()
        return JSONResponse({"status": "resumed"})

    async def _is_paused(self, request: Request) -> Response:
        return JSONResponse({"is_paused": self._operations.sleeping})

    async def _abort(self, request: Request) -> Response:
        names = (await self._body(request, _Abort)).request_ids
        return JSONResponse(
            {"status": "aborted", "aborted": await self._operations.abort_requests(names or None)}
        )

    async def _reset_prefixes(self, request: Request) -> Response:
        running = self._query(request, _Reset).reset_running_requests
        return JSONResponse({"success": await self._operations.reset_caches(running=running)})

    async def _reset_images(self, request: Request) -> Response:
        """Resets all the caches, since a cached prefix may have been computed from a cached image."""
        return JSONResponse({"success": await self._operations.reset_caches(running=False)})


class SleepRoutes(RouteGroup):
    def endpoints(self) -> list[Endpoint]:
        return [
            ("POST", "/sleep", self._sleep),
            ("POST", "/wake_up", self._wake_up),
            ("GET", "/is_sleeping", self._is_sleeping),
        ]

    def missing_flags(self) -> str:
        return (
            ""
            if self._keys.admin and self._options.enable_sleep_mode
            else "--enable-sleep-mode and --admin-key"
        )

    async def _sleep(self, request: Request) -> Response:
        asked = self._query(request, _Sleep)
        await self._operations.sleep(asked.level, asked.mode)
        return JSONResponse({"status": "sleeping", "level": asked.level})

    async def _wake_up(self, request: Request) -> Response:
        tags = request.query_params.getlist("tags") or None
        awake = await self._operations.wake_up(tags)
        return JSONResponse({"status": "awake" if awake else "sleeping", "tags": tags})

    async def _is_sleeping(self, request: Request) -> Response:
        return JSONResponse({"is_sleeping": self._operations.sleeping})
