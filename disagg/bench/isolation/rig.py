"""The server under test, and the process that sends it loads."""

import asyncio
import contextlib
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from disagg.bench.isolation import memory
from disagg.bench.isolation.bystander import Bystander, Observed, ask_small
from disagg.bench.isolation.sender import Sent
from disagg.bench.serve.client import Client, open_session
from disagg.bench.spawn import Spawned, spawn
from disagg.process import die_with_parent
from disagg.protocol.sampling_params import MAX_LOGPROBS

_SECONDS_BEFORE_DRAIN = 2.0
_WARMING_REQUESTS = 4
# The tokenizer's own chat template has no tools. This template has, and shows the XML format of tool calls.
_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% if tools %}Call one so: <tool_call><function=NAME><parameter=KEY>\n{% endif %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
)


def _become_sender() -> None:
    die_with_parent()
    os.nice(10)  # the sender yields the cores, as if it ran on another host


class Rig:
    """Owns the server under test and the sender's process.

    It starts a server when one is needed, and replaces a server that a load has drained or harmed.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._server: Spawned | None = None
        self._running = contextlib.ExitStack()
        self._sender = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _become_sender)

    def close(self) -> None:
        self._running.close()
        self._sender.shutdown()

    async def observe(self, send: Callable[[str], Sent], *, drain: bool = False) -> Observed:
        """Calls `send` with the server's URL in the sender's process, and returns what a bystander saw.

        With `drain`, it also drains the decode worker while the load runs.
        """
        server = self._server = self._server or await self._start()
        async with open_session(None) as session:

            async def load() -> Sent:
                sent = asyncio.get_running_loop().run_in_executor(self._sender, send, server.url)
                if drain:
                    await asyncio.sleep(_SECONDS_BEFORE_DRAIN)
                    await session.post(f"{server.url}/workers/decode-0/drain", raise_for_status=True)
                return await sent

            seen = await Bystander(server, session, str(self._folder)).watch(load, drained=int(drain))
        if drain or any(not error.startswith("429") for error in seen.errors):
            self._running.close()
            self._server = None
        return seen

    async def _start(self) -> Spawned:
        flags = "--load-format", "dummy", "--chat-template", _TEMPLATE, "--max-logprobs", str(MAX_LOGPROBS)
        server = self._running.enter_context(spawn("serve", self._folder, *flags))
        for process in server.children():
            memory.cap(process)
        # Warm up with schemas, because the first grammar makes each process read the tokenizer.
        async with open_session(None) as session:
            client = Client(session, server.url, str(self._folder), 1000)
            for _ in range(_WARMING_REQUESTS):
                await ask_small(client, schema=True)
        await asyncio.wrap_future(self._sender.submit(os.getpid))  # starts the sender's process
        return server
