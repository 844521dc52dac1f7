"""A store's process. It learns the layout of pages and slots from the router, once a worker has joined."""

import asyncio
import contextlib
import functools
import logging
import os
import signal
import socket
import sqlite3
import time
from pathlib import Path

import transfer
from cache_manager import KVCacheManager
from disagg.checkpoint import hub
from disagg.checkpoint.identity import identify
from disagg.errors import DisaggError
from disagg.protocol.frontend import Attach
from disagg.protocol.identity import ModelIdentity
from disagg.protocol.messages import CacheForm, PoolMap, WorkerInfo
from disagg.protocol.step import Step
from disagg.router.client import RouterClient
from disagg.settings.options import StoreOptions, StoreSpec
from disagg.store.catalog import Catalog
from disagg.store.disk import ThreadedDisk
from disagg.store.folder import Folder, UnusableFolder
from disagg.store.keeper import Keeper
from disagg.worker.cgroup import memory_limit
from disagg.worker.engine.actions import Action, StartPull
from disagg.worker.exchange import Exchange, when_all_end
from disagg.worker.loop import WorkerLoop
from transfer.memory import host_memory

_TOKENS_FOR_EACH_STATE = 1024
_ALIGNMENT = 64
_POLL_SECONDS = 0.02

log = logging.getLogger(__name__)


def folder_of(options: StoreOptions) -> Path | None:
    """Returns the store's folder, if it has one. Raises if the host lacks the memory or the path's home."""
    if options.memory > memory_limit():
        raise DisaggError(f"store_memory is more than the {memory_limit() / 2**30:.1f} GiB of this machine")
    if (path := os.path.expanduser(options.store_dir or "")).startswith("~"):
        raise DisaggError(f"store_dir begins with the home of no user: {path}")
    return Path(path) if path else None


def serve(spec: StoreSpec) -> None:
    """Runs a store until SIGTERM. If the workers change to another model, the store starts afresh."""
    path = folder_of(spec.options)
    model = identify(hub.resolve(spec.model, spec.revision, spec.files), None)
    while True:
        with contextlib.ExitStack() as stack:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            folder = stack.enter_context(contextlib.closing(Folder(path))) if path else None
            store = Store(spec, asyncio.run(_cache_form(spec, model)), folder, stack)
            signal.signal(signal.SIGTERM, store.on_signal)
            store.run(store.keeper, spec.router, spec.key)
        if store.signalled:
            return


async def _cache_form(spec: StoreSpec, model: ModelIdentity) -> CacheForm:
    """Waits until the router knows the layout of the workers' caches, and returns that layout."""
    client = RouterClient(spec.router, spec.key, Attach("", model, store=spec.id), kind="store")
    try:
        while not client.state.cache:
            if (await asyncio.wait([client.ended], timeout=_POLL_SECONDS))[0]:
                raise client.ended.result()
        return client.state.cache
    finally:
        client.close()


class Store(WorkerLoop):
    """A store's I/O: the pool, transfer endpoint and disk that carry out the `Keeper`'s decisions."""

    def __init__(
        self, spec: StoreSpec, form: CacheForm, folder: Folder | None, stack: contextlib.ExitStack
    ) -> None:
        super().__init__()
        self.signalled = False
        stack.callback(self.inbox.close)
        page_bytes, slot_bytes = (
            sum(heads * each for heads, each in runs) for runs in (form.page_runs, form.slot_runs)
        )
        pages, slots = _divide(spec.options.memory, form.page_size, page_bytes, _aligned(slot_bytes))
        offset = _aligned(pages * page_bytes)
        try:
            memory = host_memory(offset + slots * _aligned(slot_bytes))
            endpoint = transfer.Endpoint(
                memory,
                spec.transport,
                host=spec.host,
                advertise=spec.advertise,
                key=spec.key or None,
                verify=form.verifies,
            )
            stack.enter_context(endpoint)
        except transfer.TransferError as error:
            raise DisaggError(str(error)) from None
        pool = PoolMap([endpoint.address], page_bytes, _aligned(slot_bytes), offset)
        self._exchange = Exchange(endpoint, pool, (form.page_runs, form.slot_runs))
        info = WorkerInfo(
            id=spec.id,
            role="store",
            host=socket.gethostname(),
            pid=os.getpid(),
            kernels="",
            transport=endpoint.transports[0],
            pool=pool,
            model=form.model,
            fingerprint=form.fingerprint,
            vocab_size=0,
            page_size=form.page_size,
            num_pages=pages,
            num_slots=slots,
            max_model_len=0,
            max_num_seqs=0,
            chunk=1,
        )
        manager = KVCacheManager(pages, form.page_size, slots, record_events=True)
        if folder and (catalog := _open(folder, form, pool, spec.options.store_disk)) is not None:
            info.filled_by = [*folder.filled_by]
            disk = ThreadedDisk(folder, memory.array.data, pool, self.inbox.post)
            stack.callback(disk.close)
            disk.keeper = self.keeper = Keeper(info, manager, (catalog, disk))
            log.info("%s holds %d blocks", folder.path, len(catalog))
        else:
            self.keeper = Keeper(info, manager, None)
        log.info("ready, with memory for %s; joining %s", info.cache_size, spec.router)

    def on_signal(self, *_: object) -> None:
        self.signalled = True
        self.leave()

    def launch(self, step: Step) -> None:
        raise AssertionError("a store computes nothing")

    def perform(self, action: Action) -> None:
        started = self._exchange.perform(action)
        if isinstance(action, StartPull):
            when_all_end(started, functools.partial(self._pull_ended, action))

    def _pull_ended(self, pull: StartPull, error: str | None) -> None:
        self.inbox.post(lambda: self.keeper.pull_ended(pull.id, error, time.monotonic()))


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT


def _divide(budget: int, page_size: int, page_bytes: int, slot_bytes: int) -> tuple[int, int]:
    """Returns how many pages and state slots to make of `budget` bytes."""
    pages_each = -(-_TOKENS_FOR_EACH_STATE // page_size)
    slots = slot_bytes and max(1, budget // (slot_bytes + pages_each * page_bytes))
    pages = (budget - slots * slot_bytes) // page_bytes if page_bytes else 4 * slots * pages_each
    if pages < 1 or slot_bytes > budget:
        raise DisaggError(
            f"store_memory holds no prefix: one page and state take {page_bytes + slot_bytes:,} bytes"
        )
    return pages, slots


def _open(folder: Folder, form: CacheForm, pool: PoolMap, budget: int | None) -> Catalog | None:
    """Opens the folder for the workers' model. Returns its catalog, or None if the folder is unusable."""
    described = form.model.config | {"weights": form.model.weights or ""} | form.fingerprint
    try:
        model = {name: value for name, value in described.items() if value}
        folder.open(model, form.page_size, pool.page_bytes, pool.slot_bytes, budget)
        catalog = Catalog(folder.geometry, folder.blocks())
        folder.record([], catalog.dropped)
        catalog.dropped.clear()
    except (UnusableFolder, OSError, sqlite3.Error) as error:
        log.error("the store keeps prefixes in memory alone, and leaves its folder as it is: %s", error)
        return None
    return catalog
