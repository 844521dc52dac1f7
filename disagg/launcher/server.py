"""Starts and stops a server. This process only supervises its children: router, front ends and workers."""

import asyncio
import contextlib
import dataclasses
import signal
import time
from collections.abc import Callable
from functools import partial

import msgspec

from disagg import net, process
from disagg.api.operations import Operations
from disagg.checkpoint import hub
from disagg.checkpoint.facts import read_facts
from disagg.checkpoint.identity import identify
from disagg.errors import DisaggError
from disagg.launcher.backends import Launch
from disagg.launcher.local import start_local
from disagg.launcher.members import FrontEndMember, RouterMember, StoreMember, WorkerMember, wait_until_saved
from disagg.launcher.supervisor import Member, Supervisor
from disagg.protocol.frontend import Attach, ServerState
from disagg.protocol.identity import ModelIdentity
from disagg.router.client import RouterClient
from disagg.settings.options import EngineOptions, FileOptions, FrontEndOptions, ServerOptions
from disagg.settings.specs import ApiKeys, FrontEndSpec, RouterSpec, WorkerSpec
from disagg.text import Tokenizer
from disagg.text.formats import end_ids
from disagg.text.template import read_template

_EXIT_SECONDS = 1.0  # how long a front end may take to exit after `END_NOW`, before it is killed
# How long a front end without its own router still accepts connections after SIGTERM. Kubernetes sends
# SIGTERM as it begins to take a pod out of its service, which takes a few seconds.
_LINGER_SECONDS = 10.0


def router_spec(
    checkpoint: hub.Checkpoint,
    settings: ServerOptions,
    key: bytes,
    max_model_len: int | None,
    workers: list[WorkerSpec],
) -> RouterSpec:
    positions = checkpoint.config().max_positions
    return RouterSpec(
        settings=settings,
        model=identify(checkpoint, None),
        folder=str(checkpoint.folder),
        born=time.time_ns(),
        max_model_len=EngineOptions(max_model_len=max_model_len).context_length(positions),
        workers=[worker.id for worker in workers],
        key=key,
    )


class Server:
    """A server's supervising process.

    It binds the API's port at once, so that a clash is reported before a model is downloaded.
    """

    def __init__(
        self,
        model: str,
        revision: str | None,
        files: FileOptions,
        options: FrontEndOptions,
        key: bytes,
        keys: ApiKeys,
        advertise: str | None,
    ) -> None:
        if options.training_flag and not keys.admin:
            problem = "turns on routes that can stop the server or change its weights"
            raise DisaggError(f"{options.training_flag} {problem}, so it needs --admin-key")
        self._resolve = partial(hub.resolve, model, revision, files)
        self._key, self._keys, self._advertise = key, keys, advertise
        own = msgspec.convert(options, FrontEndOptions, from_attributes=True)
        template = options.chat_template and read_template(options.chat_template)
        self._options = dataclasses.replace(
            own, served_model_name=options.served_model_name or [model], chat_template=template
        )
        scheme = "https" if options.ssl_certfile else "http"
        self._socket = net.bind(options.host, options.port)
        self.url = f"{scheme}://{net.join_address(options.host, self._socket.getsockname()[1])}"

    def rehearse(self, settings: ServerOptions, launch: Launch, max_model_len: int | None) -> None:
        """Raises the errors that `run` would, without downloading or loading the weights (`--dry-run`)."""
        from disagg.api.access import tls_context
        from disagg.api.monitor import open_tracing
        from disagg.store.folder import Folder
        from disagg.store.store import folder_of

        with self._socket, net.bind_control(settings.control or "127.0.0.1:0")[0]:
            checkpoint = self._resolve()
            router_spec(checkpoint, settings, self._key, max_model_len, [])
            read_facts(checkpoint, end_ids(Tokenizer.load(checkpoint.tokenizer)))
            tls_context(settings)
            open_tracing(settings)
            launch.rehearse(checkpoint, self._key)
            if launch.store and (path := folder_of(launch.store.options)) and path.exists():
                Folder(path).close()

    def run(
        self,
        settings: ServerOptions,
        launch: Launch | None,
        ready: Callable[[ServerState, str], None],
        max_model_len: int | None,
    ) -> None:
        """Runs a router, its front ends and the workers of `launch`, until a signal ends them.

        Once they have joined, `ready` is called with the server's state and the router's address.
        """
        launch = launch or Launch("", lambda _: [], start_local)
        listener, address = net.bind_control(settings.control or "127.0.0.1:0")
        with self._socket, listener:
            checkpoint = self._resolve()
            remote = net.reachable(address, launch.router_host)
            specs = [dataclasses.replace(s, router=remote, key=self._key) for s in launch.prepare(checkpoint)]
            spec = router_spec(checkpoint, settings, self._key, max_model_len, specs)
            if launch.store:
                spec = dataclasses.replace(spec, stores=[launch.store.id])

            def members(client: RouterClient) -> list[Member]:
                workers = [WorkerMember(client, each, launch.start) for each in specs]
                store = launch.store and dataclasses.replace(launch.store, router=remote, key=self._key)
                stores = [StoreMember(client, checkpoint.given_to(store))] if store else []
                return [RouterMember(client, spec, listener), *workers, *stores]

            frontend = self._frontend(checkpoint, spec.model, net.reachable(address))
            asyncio.run(self._run(frontend, members, lambda state: ready(state, address)))

    def join(self, router: str, ready: Callable[[ServerState], None]) -> None:
        """Runs only front ends, which join the router at `router`.

        A load balancer stands before such front ends, so they go on accepting connections briefly after
        SIGTERM.
        """
        with self._socket:
            checkpoint = self._resolve()
            frontend = self._frontend(checkpoint, identify(checkpoint, None), router)
            linger = min(_LINGER_SECONDS, self._options.shutdown_timeout)
            asyncio.run(self._run(dataclasses.replace(frontend, linger=linger), lambda _: [], ready))

    def _frontend(self, checkpoint: hub.Checkpoint, model: ModelIdentity, router: str) -> FrontEndSpec:
        return FrontEndSpec(
            options=self._options,
            model=model,
            folder=str(checkpoint.folder),
            files=checkpoint.files,
            router=router,
            key=self._key,
            keys=self._keys,
            advertise=self._advertise,
        )

    async def _run(
        self,
        spec: FrontEndSpec,
        others: Callable[[RouterClient], list[Member]],
        ready: Callable[[ServerState], None],
    ) -> None:
        """Serves until SIGTERM or SIGINT, then lets accepted requests finish. A second signal ends them."""
        client = RouterClient(spec.router, spec.key, Attach("", None), advertise=spec.advertise)
        operations = Operations(client, spec.options.served_names)
        frontends = [
            FrontEndMember(client, spec, self._socket, n) for n in range(spec.options.api_server_count)
        ]
        supervisor = Supervisor([*others(client), *frontends])

        async def start() -> None:
            with operations.staging():
                adapters = await operations.stage_modules(spec.options.adapters)
                await supervisor.start()
                # Loading the adapters waits for a worker. If none has joined, report the start first, because
                # whoever starts a worker by hand needs the router's address.
                if early := not client.state.workers:
                    started()
                await operations.load_modules(adapters)
            if not early:
                started()

        def started() -> None:
            serving.set()
            ready(client.state)

        starting, signals, serving = asyncio.create_task(start()), asyncio.Queue[int](), asyncio.Event()

        def on_signal(number: int) -> None:
            supervisor.closing = True
            starting.cancel()
            signals.put_nowait(number)

        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
        try:
            with contextlib.suppress(asyncio.CancelledError):
                await starting
            if serving.is_set():
                first = asyncio.create_task(signals.get())
                await process.first_of(first, client.ended)
                if not first.done():
                    raise client.ended.result()
                self._socket.close()
                seconds = spec.options.shutdown_timeout + spec.linger * (first.result() == signal.SIGTERM)
                await _shut_down(frontends, first.result(), signals, seconds)
                if client.state.stores:
                    await wait_until_saved(client)
        finally:
            await supervisor.close()
            client.close()


async def _shut_down(
    frontends: list[FrontEndMember], first: int, signals: asyncio.Queue[int], seconds: float
) -> None:
    """Forwards the `first` signal to the front ends, and ends them after `seconds` or at a second signal."""
    children = [each.child for each in frontends if each.child]
    ended = asyncio.gather(*(asyncio.shield(child.ended) for child in children))
    for child in children:
        child.signal(first)
    second = asyncio.create_task(signals.get())
    await process.first_of(ended, second, timeout=seconds)
    for child in children:
        child.signal(process.END_NOW)
    await asyncio.wait([ended], timeout=_EXIT_SECONDS)
