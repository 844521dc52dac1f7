"""The routes from which a trainer learns how the server is set up."""

from typing import Any, Literal

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from disagg.api.admin.group import ANY_TRAINING_FLAG, Endpoint, RouteGroup
from disagg.errors import UnavailableError


class _Format(BaseModel):
    config_format: Literal["text", "json"] = "text"


class InfoRoutes(RouteGroup):
    def endpoints(self) -> list[Endpoint]:
        return [
            ("GET", "/server_info", self._server_info),
            ("GET", "/get_world_size", self._world_size),
            ("GET", "/weight_info", self._weight_info),
        ]

    def missing_flags(self) -> str:
        return "" if self._keys.admin and self._options.training_flag else ANY_TRAINING_FLAG

    async def _server_info(self, request: Request) -> Response:
        as_text = self._query(request, _Format).config_format == "text"
        if not (workers := (await self._frontend.status())["workers"]):
            raise UnavailableError("no worker has joined, so the server's settings are not known yet")
        config = self._vllm_config(workers)
        return JSONResponse(
            {"vllm_config": str(config) if as_text else config, "vllm_env": {}, "system_env": {}}
        )

    def _vllm_config(self, workers: list[dict[str, Any]]) -> dict[str, Any]:
        """Returns the settings that trainers read, under the names of vLLM's config."""
        options, backend = self._options, self._options.weight_transfer_backend
        published = self._frontend.config.quantization
        model = {
            "model": options.served_names[0],
            "dtype": f"torch.{workers[-1]['dtype']}",
            "max_model_len": self._frontend.max_model_len,
            # Trainers refuse a quantized server. --quantization is not reported, because the workers apply it
            # to each update.
            "quantization": published.method if published else None,
            "logprobs_mode": options.logprobs_mode,
            "max_logprobs": options.max_logprobs,
            "return_sampling_mask": False,
            "enable_sleep_mode": options.enable_sleep_mode,
        }
        adapting = [worker for worker in workers if worker["adapter_slots"]]
        lora = {
            "max_loras": min((worker["adapter_slots"] for worker in adapting), default=0),
            "max_lora_rank": min((worker["max_lora_rank"] for worker in adapting), default=0),
        }
        return {
            "model_config": model,
            "lora_config": lora if adapting else None,
            # One call reaches every worker, so to a trainer the server is a single replica.
            "parallel_config": {"data_parallel_size": 1, "tensor_parallel_size": workers[-1]["tp"]},
            "weight_transfer_config": {"backend": backend} if backend else None,
        }

    async def _world_size(self, request: Request) -> Response:
        """Reports how many processes receive a trainer's broadcast: one, on behalf of all the workers."""
        return JSONResponse({"world_size": 1})

    async def _weight_info(self, request: Request) -> Response:
        return JSONResponse({"weight_version": self._operations.desired.version})
