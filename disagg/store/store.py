"""A store's process. It learns the layout of the cache from the router, once a worker has joined."""

import asyncio
import contextlib
import functools
import logging
import os
import random
import signal
import socket
import sqlite3
import time
from pathlib import Path

import transfer
from cache_manager.groups import PAGES, SLOTS
from cache_manager.layout import aligned, block_offsets, split_budget
from disagg.checkpoint import hub
from disagg.checkpoint.identity import identify
from disagg.errors import DisaggError
from disagg.peer.actions import Action, StartPull
from disagg.peer.exchange import Exchange, when_all_end
from disagg.peer.loop import PeerLoop
from disagg.protocol.frontend import Attach
from disagg.protocol.identity import ModelIdentity
from disagg.protocol.peers import CacheForm, PoolMap, StoreInfo
from disagg.router.client import RouterClient
from disagg.settings.options import StoreOptions
from disagg.settings.specs import StoreSpec
from disagg.store.catalog import Catalog
from disagg.store.conversion import Conversion, find_conversion
from disagg.store.disk import ThreadedDisk
from disagg.store.folder import Folder, UnusableFolder
from disagg.store.keeper import Keeper
from disagg.store.session import StoreSession
from disagg.worker.cgroup import memory_limit
from transfer.memory import host_memory

# Memory is divided for prefixes of this many tokens, or of this many windows if the context holds more.
_TYPICAL_TOKENS, _TYPICAL_WINDOWS = 2048, 8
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
            store.run(
                StoreSession(store.keeper, store, random.Random(), time.monotonic()), spec.router, spec.key
            )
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


class Store(PeerLoop):
    """A store's I/O: the pool, transfer endpoint and disk that carry out the `Keeper`'s decisions."""

    def __init__(
        self, spec: StoreSpec, form: CacheForm, folder: Folder | None, stack: contextlib.ExitStack
    ) -> None:
        super().__init__()
        self.signalled = False
        stack.callback(self.inbox.close)
        block_bytes = [sum(heads * each for heads, each in runs) for runs in form.runs]
        block_bytes[SLOTS] = aligned(block_bytes[SLOTS])
        pages, slots, *window_pages = counts = _divide(spec.options.memory, form, block_bytes)
        offsets = block_offsets(block_bytes, counts)
        try:
            memory = host_memory(offsets[-1])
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
        pool = PoolMap([endpoint.address], block_bytes, offsets)
        self._exchange = Exchange(endpoint, pool, form.runs)
        info = StoreInfo(
            id=spec.id,
            host=socket.gethostname(),
            pid=os.getpid(),
            transport=endpoint.transports[0],
            pool=pool,
            model=form.model,
            fingerprint=form.fingerprint,
            page_size=form.groups.page_size,
            num_pages=pages,
            num_slots=slots,
            windows=dict(zip(form.groups.windows, window_pages, strict=True)),
        )
        manager = info.manager()
        if folder and (opened := open_folder(folder, form, block_bytes, spec.options.store_disk)):
            catalog, conversion = opened
            info.filled_by = [*folder.filled_by]
            disk = ThreadedDisk(folder, memory.array.data, pool, self.inbox.post, conversion)
            stack.callback(disk.close)
            disk.keeper = self.keeper = Keeper(info, manager, (catalog, disk))
            log.info("%s holds %d blocks", folder.path, len(catalog))
        else:
            self.keeper = Keeper(info, manager, None)
        log.info("ready, with memory for %s; joining %s", info.cache_size, spec.router)

    def on_signal(self, *_: object) -> None:
        self.signalled = True
        self.leave()

    def perform(self, action: Action) -> None:
        started = self._exchange.perform(action)
        if isinstance(action, StartPull):
            when_all_end(started, functools.partial(self._pull_ended, action))

    def _pull_ended(self, pull: StartPull, error: str | None) -> None:
        self.inbox.post(lambda: self.keeper.pull_ended(pull.id, error, time.monotonic()))


def _divide(budget: int, form: CacheForm, block_bytes: list[int]) -> tuple[int, ...]:
    """Returns how many blocks of each group to make of `budget` bytes."""
    longest_window = max(form.groups.windows, default=0)
    typical = max(_TYPICAL_TOKENS, min(form.max_model_len, _TYPICAL_WINDOWS * longest_window))
    try:
        pages, *others = split_budget(form.groups, block_bytes, budget, typical)
    except ValueError:
        raise DisaggError(
            f"store_memory holds no prefix: the shortest takes {sum(block_bytes):,} bytes"
        ) from None
    # If no layer keeps every token, pages take no memory. Extra ones then let longer prefixes be stored.
    return pages if block_bytes[PAGES] else 2 * pages, *others


def open_folder(
    folder: Folder, form: CacheForm, block_bytes: list[int], budget: int | None
) -> tuple[Catalog, Conversion | None] | None:
    """Opens the folder for the workers' model. Returns None if the folder is unusable.

    Otherwise it returns the folder's catalog, and the conversion that its blocks need, if any.
    """
    described = form.model.config | {"weights": form.model.weights or ""} | form.fingerprint
    model = {name: value for name, value in described.items() if value}
    if conversion := find_conversion(form, model, folder.model):
        model, block_bytes = conversion.model, conversion.block_bytes
        if form.runs != form.base_runs:
            log.info(
                "%s was not made for this prediction layer, so mtp guesses worse after a hit", folder.path
            )
    try:
        folder.open(model, form.groups, block_bytes, budget)
        catalog = Catalog(folder.geometry, folder.blocks())
        folder.record([], catalog.dropped)
        catalog.dropped.clear()
    except (UnusableFolder, OSError, sqlite3.Error) as error:
        log.error("the store keeps prefixes in memory alone, and leaves its folder as it is: %s", error)
        return None
    return catalog, conversion
