"""What an operator can do to a running server: load adapters, replace the weights, pause, and sleep."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from typing import Any, TypeVar

from disagg.bundles.folders import check_same_model, has_config
from disagg.checkpoint.config import Config
from disagg.errors import DisaggError, InvalidRequestError, UnavailableError
from disagg.protocol import frontend as f
from disagg.protocol.desired import Adapter, Bundle, DesiredState, PauseMode
from disagg.router.client import RouterClient
from disagg.settings.lora_modules import LoraModule, check_adapter_name
from disagg.settings.options import FileOptions

T = TypeVar("T")

_WAKE_TAGS = ("weights", "kv_cache", "scheduling")  # the parts that vLLM wakes separately
_MAX_VERSION = 256
_FIRST_RETRY, _LONGEST_RETRY = 0.25, 30.0  # seconds until a bundle that could not be obtained is tried again

log = logging.getLogger(__name__)


class Operations:
    """Changes the server's `DesiredState`, and holds that state's bundles, whichever process staged them.

    HTTP, `LLM` and the supervisor share this class. Make and use it on the client's event loop; it ends with
    the client. A change that has begun runs to its end, even if its caller is cancelled.
    """

    def __init__(self, client: RouterClient, served_names: Sequence[str]) -> None:
        self._client, self.shelf, self._served_names = client, client.new_shelf(), served_names
        self._stagings: list[float] = []  # the time at which each open `staging` block began
        self._updating = asyncio.Lock()
        self._news = asyncio.Event()
        client.on_state = self._news.set
        self._holding = asyncio.create_task(self._hold())
        self._tasks: set[asyncio.Task[Any]] = set()  # the event loop keeps only weak references
        client.ended.add_done_callback(lambda _: self._close())

    @property
    def desired(self) -> DesiredState:
        return self._client.state.desired

    def _close(self) -> None:
        self._holding.cancel()
        self.shelf.close()

    # Adapters.

    def adapter(self, name: str) -> Adapter | None:
        return next((each for each in self.desired.adapters if each.name == name), None)

    async def load_adapter(self, name: str, path: str, *, replace: bool = False) -> Adapter:
        """Loads the adapter at `path`, and returns it once every worker can use it."""
        check_adapter_name(name, self._served_names)
        if self._client.state.workers and not self._client.state.adapter_slots:  # before any download
            raise InvalidRequestError("no worker has room for adapters: start the workers with --enable-lora")
        if not replace and self.adapter(name):
            problem = f"an adapter named {name} has already been loaded; set load_inplace to replace it"
            raise InvalidRequestError(problem, "lora_name")

        async def load() -> Adapter:
            with self.staging():
                adapter = await self._stage_adapter(name, path)
                await self._load(adapter, replace=replace)
                return adapter

        return await self._finish(load())

    async def stage_modules(self, modules: Sequence[LoraModule]) -> list[Adapter]:
        """Reads the adapters of `--lora-modules` onto the shelf.

        Call this and `load_modules` within one `staging` block.
        """
        for module in modules:
            check_adapter_name(module.name, self._served_names)
        return [await self._stage_adapter(module.name, module.path) for module in modules]

    async def load_modules(self, adapters: Sequence[Adapter]) -> None:
        """Loads the adapters that `stage_modules` returned. Waits for a worker, which must check each one."""
        for adapter in adapters:
            await self._load(adapter, at_start=True)

    async def _stage_adapter(self, name: str, path: str) -> Adapter:
        with _blaming(f"the adapter {name} cannot be loaded", "lora_path"):
            if not path:
                raise DisaggError("its path is empty")
            return Adapter(name, await asyncio.to_thread(self.shelf.stage_adapter, path), path)

    async def _load(self, adapter: Adapter, *, replace: bool = False, at_start: bool = False) -> None:
        source = self._source()
        with _blaming(f"the adapter {adapter.name} cannot be loaded", "lora_path"):
            await self._change(lambda number: f.LoadAdapter(number, adapter, source, replace, at_start))
        log.info("loaded the adapter %r from %r", adapter.name, adapter.path)

    async def unload_adapter(self, name: str) -> None:
        await self._change(lambda number: f.UnloadAdapter(number, name))
        log.info("unloaded the adapter %r", name)

    # Weights.

    async def update_from_folder(
        self, folder: str, version: str | None, served: Config, files: FileOptions
    ) -> str:
        """Replaces the weights of `served` with the tensors in `folder`, and returns the new version."""

        async def stage(over: Bundle | None) -> Bundle:
            with _blaming("the weights cannot be read", "model_path"):
                if not folder:
                    raise DisaggError("their path is empty")
                await asyncio.to_thread(check_same_model, folder, served, files)
                return await asyncio.to_thread(self.shelf.stage_weights, folder, over)

        return await self.update_weights(stage, version, whole=await asyncio.to_thread(has_config, folder))

    async def update_weights(
        self, stage: Callable[[Bundle | None], Awaitable[Bundle]], version: str | None, *, whole: bool
    ) -> str:
        """Replaces the weights, and returns the new version once every worker has them.

        `stage` takes the bundle of the earlier updates, merges the new tensors over it, and puts the result
        on the shelf. `whole` says that the update is meant to have all of the model's tensors.
        """
        _check_version(version)

        async def update() -> str:
            over = self.desired.weights
            bundle, source = await stage(over and await self._obtain_earlier(over, whole)), self._source()
            named: str = await self._change(
                lambda number: f.SetWeights(number, bundle, over, version, source)
            )
            log.info("the weights are now at version %r", named)
            return named

        async def in_turn() -> str:
            async with self._updating:
                with self.staging():
                    return await update()

        return await self._finish(in_turn())

    async def _obtain_earlier(self, weights: Bundle, replaced_whole: bool) -> Bundle | None:
        """Puts the bundle of the earlier updates on the shelf, and returns it.

        Returns None if that bundle is lost and the new update is whole, and so can do without it.
        """
        try:
            await asyncio.to_thread(self.shelf.obtain, weights, self._client.state.sources)
        except DisaggError as error:
            if not all(worker.stuck for worker in self._client.state.workers.values()):
                raise UnavailableError(f"the front end lacks the current weights: {error}") from None
            if not replaced_whole:
                raise InvalidRequestError(
                    f"the current weights are lost ({error}), so an update must be whole: a folder with a "
                    "config.json, or a broadcast that is not partial"
                ) from None
            log.warning("the version %r is lost, so this update is laid over MODEL", self.desired.version)
            return None
        return weights

    async def rename_weights(self, version: str) -> None:
        _check_version(version)
        await self._change(lambda number: f.SetWeights(number, None, self.desired.weights, version, ""))

    # Pauses, sleep and caches.

    async def pause(self, mode: PauseMode, *, clear_cache: bool) -> None:
        await self._change(lambda number: f.Pause(number, mode, clear_cache))

    async def resume(self) -> None:
        await self._change(f.Resume)

    async def sleep(self, level: int, mode: PauseMode) -> None:
        """Frees the workers' memory. As in vLLM, level 0 frees none, and only pauses."""
        await self._change(lambda number: f.Sleep(number, level, mode))

    @property
    def sleeping(self) -> bool:
        """Whether the server sleeps at any level. As in vLLM, a pause counts as level 0."""
        return bool(self.desired.sleep_level or self.desired.paused)

    async def wake_up(self, tags: Sequence[str] | None) -> bool:
        """Ends a sleep and any pause, and returns whether the server is then awake.

        Trainers wake only "weights" in order to update them, and "kv_cache" once they have freed their own
        memory. Sleeping workers accept new weights, so "weights" does nothing, and "kv_cache" wakes all.
        """
        if unknown := [tag for tag in tags or () if tag not in _WAKE_TAGS]:
            raise InvalidRequestError(
                f"tags must be among {', '.join(_WAKE_TAGS)}, not {unknown[0]!r}", "tags"
            )
        if tags and "kv_cache" not in tags and self.desired.sleep_level:
            return False

        async def wake() -> None:
            await self._change(f.WakeUp)
            if self.desired.paused:
                await self.resume()

        await self._finish(wake())
        return True

    async def reset_caches(self, *, running: bool) -> bool:
        """Makes every cached prefix and image unusable, and returns whether that was done."""
        return bool(await self._change(lambda number: f.ResetCaches(number, running)))

    async def abort_requests(self, names: list[str] | None) -> int:
        """Ends the named requests, or all, and returns how many there were."""
        return int(await self._client.ask(lambda number: f.AbortRequests(number, names)))

    async def _change(self, question: Callable[[int], f.Change]) -> Any:
        return await self._finish(self._client.ask_patiently(question))

    async def _finish(self, work: Coroutine[Any, Any, T]) -> T:
        """Returns the result of `work`, which goes on if the caller is cancelled."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return await asyncio.shield(task)

    # The shelf.

    def _source(self) -> str:
        return self.shelf.address(self._client.listening_host)

    @contextlib.contextmanager
    def staging(self) -> Iterator[None]:
        """Keeps every bundle that is put on the shelf during the block from being dropped.

        The desired state names a new bundle only once the router has accepted the change.
        """
        self._stagings.append(began := time.monotonic())
        try:
            yield
        finally:
            self._stagings.remove(began)
            self._news.set()

    async def _hold(self) -> None:
        """Keeps the bundles of each new desired state on the shelf, and drops all others.

        Every front end keeps its own hold on them, so a bundle outlives any one process.
        """
        delay = _FIRST_RETRY
        retry: asyncio.TimerHandle | None = None
        while True:
            await self._news.wait()
            self._news.clear()
            failure = None
            for bundle in self.desired.bundles:
                try:
                    if not self.shelf.holds(bundle):
                        await asyncio.to_thread(self.shelf.obtain, bundle, self._client.state.sources)
                    self._client.session.offer_bundles(self._source())
                except DisaggError as error:
                    failure = str(error)
            if not failure:
                delay = _FIRST_RETRY
            elif not self._news.is_set():
                # A newer desired state may no longer have the bundle, so warn only if none has arrived.
                log.warning("cannot keep a copy of an adapter or of the weights: %s", failure)
                if retry:
                    retry.cancel()
                retry = asyncio.get_running_loop().call_later(delay, self._news.set)
                delay = min(2 * delay, _LONGEST_RETRY)
            self.shelf.keep_only(self.desired.bundles, since=min(self._stagings, default=math.inf))


def _check_version(version: str | None) -> None:
    is_valid = isinstance(version, str) and 0 < len(version) <= _MAX_VERSION and version.isprintable()
    if version is not None and not is_valid:
        raise InvalidRequestError(
            f"a version must be a string of 1 to {_MAX_VERSION} printable characters", "weight_version"
        )


@contextlib.contextmanager
def _blaming(what: str, field: str) -> Iterator[None]:
    """Turns an error in reading the operator's files into an invalid request that names `field`."""
    try:
        yield
    except UnavailableError:
        raise
    except DisaggError as error:
        raise InvalidRequestError(f"{what}: {error}", field) from None
