"""A whole server inside a program: a front end on a background thread, and the other processes beside it."""

import asyncio
import atexit
import contextlib
import dataclasses
import secrets
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from os import fspath, getpid
from typing import Any, TypeVar

from disagg import net
from disagg.api.frontend import FrontEnd
from disagg.checkpoint import hub
from disagg.errors import DisaggError
from disagg.launcher.hardware import Hardware
from disagg.launcher.local import start_local
from disagg.launcher.members import RouterMember, StoreMember, WorkerMember, wait_until_saved
from disagg.launcher.plan import Group, fit_default, plan
from disagg.launcher.server import router_spec
from disagg.launcher.supervisor import Member, Supervisor
from disagg.protocol.frontend import Attach
from disagg.router.client import RouterClient
from disagg.settings.options import EngineOptions, FileOptions, ServerOptions, StoreOptions
from disagg.settings.specs import StoreSpec, WorkerSpec
from disagg.text.template import read_template
from disagg.worker import proposer
from disagg.worker.files import fetch_for

T = TypeVar("T")

# The server's options that have a meaning without HTTP.
SETTINGS = (
    *("chat_template", "default_chat_template_kwargs", "tool_call_parser", "reasoning_parser"),
    *("seed", "served_model_name", "policy", "lora_modules", "logprobs_mode", "max_logprobs"),
    *("limit_mm_per_prompt", "max_image_bytes", "max_image_pixels", "mm_processor_cache_gb"),
    *("allowed_media_domains", "allowed_local_media_path"),
)
# These limits protect clients from each other, so an embedded server lifts them.
_BOUNDS = ("max_requests", "max_body_bytes", "max_n", "max_reply_bytes")


def _take(options: dict[str, Any], kind: Any) -> dict[str, Any]:
    """Pops the options that `kind` names (a dataclass or a tuple), and returns those that are not None."""
    names = kind if isinstance(kind, tuple) else [each.name for each in dataclasses.fields(kind)]
    return {name: value for name in names if (value := options.pop(name, None)) is not None}


class Embedded:
    """A server without HTTP, for `LLM` and `run-batch`.

    `options` are the fields of `EngineOptions`, `StoreOptions` and `FileOptions`, and the `SETTINGS`.
    """

    def __init__(
        self,
        model: str,
        revision: str | None = None,
        *,
        prefill: int | None = None,
        decode: int = 1,
        tp: int = 1,
        prefill_tp: int | None = None,
        decode_tp: int | None = None,
        **options: Any,
    ) -> None:
        """Starts the server. By default there is one prefill worker, unless it would share a GPU."""
        given: dict[str, Any] = {"served_model_name": model, **dict.fromkeys(_BOUNDS, 1 << 40)} | _take(
            options, SETTINGS
        )
        if "chat_template" in given:
            given["chat_template"] = read_template(fspath(given["chat_template"]))
        settings = ServerOptions(**given, scheduling_policy="priority")  # a script has no other clients
        store, files = (
            StoreOptions(**_take(options, StoreOptions)),
            FileOptions(**_take(options, FileOptions)),
        )
        if unknown := options.keys() - {each.name for each in dataclasses.fields(EngineOptions)}:
            raise TypeError(f"there is no option {min(unknown)!r}")
        options.setdefault("enable_lora", bool(settings.adapters))
        store.check([engine := EngineOptions(**options)])
        hardware, groups = (
            Hardware.detect(),
            [
                Group(
                    "prefill",
                    1 if prefill is None else prefill,
                    tp if prefill_tp is None else prefill_tp,
                    engine,
                ),
                Group("decode", decode, tp if decode_tp is None else decode_tp, engine),
            ],
        )
        self.checkpoint = checkpoint = hub.resolve(model, revision, files)
        specs = plan(model, fit_default(groups, hardware)[0] if prefill is None else groups, hardware)
        specs = [checkpoint.given_to(spec) for spec in specs]
        fetch_for(specs, checkpoint)
        specs = proposer.agree(specs, checkpoint)
        self._closing = contextlib.AsyncExitStack()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="disagg front end", daemon=True)
        self._thread.start()
        atexit.register(self.close)
        try:
            self.run(self._start(specs, settings, store))
        except BaseException:
            self.close()
            raise

    async def _start(self, specs: list[WorkerSpec], settings: ServerOptions, store: StoreOptions) -> None:
        key = secrets.token_bytes(32)  # without this key, other users of the host can neither join nor pull
        spec = router_spec(self.checkpoint, settings, key, specs[0].options.max_model_len, specs)
        listener, address = net.bind_control("127.0.0.1:0")
        self._closing.enter_context(listener)
        client = RouterClient(address, key, Attach("llm", spec.model, getpid()), settings.worker_wait)
        specs = [dataclasses.replace(each, router=address, key=key) for each in specs]
        workers = [WorkerMember(client, each, start_local) for each in specs]
        for worker in workers:
            self._closing.callback(worker.close)
        stores: list[Member] = []
        if store.wanted:
            transport = specs[0].options.transport
            own = StoreSpec(model="", options=store, transport=transport, router=address, key=key)
            stores.append(StoreMember(client, self.checkpoint.given_to(own)))
            spec = dataclasses.replace(spec, stores=[own.id])
        self.supervisor = Supervisor([RouterMember(client, spec, listener), *workers, *stores])
        self._closing.push_async_callback(self.supervisor.close)
        self._closing.callback(client.close)
        self.frontend = FrontEnd(self.checkpoint, client, settings)
        self._closing.callback(self.frontend.close)
        operations = self.frontend.operations
        with operations.staging():
            adapters = await operations.stage_modules(settings.adapters)
            await self.supervisor.start()
            await operations.load_modules(adapters)
        if store.store_dir:
            self._closing.push_async_callback(wait_until_saved, client)

    def close(self) -> None:
        """Stops the server's processes and its thread. A second call does nothing."""
        if self._loop.is_closed():
            return
        atexit.unregister(self.close)
        try:
            self.run(self._stop())
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    async def _stop(self) -> None:
        await self._closing.aclose()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if self._loop.is_closed():
            work.close()
            raise DisaggError("this LLM has been closed")
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        future = self.submit(work)
        try:
            return future.result()
        finally:
            future.cancel()  # on Ctrl-C
