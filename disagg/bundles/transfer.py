"""A front end's side of a trainer's broadcast: it starts the receiver, and passes the trainer's calls to it.

The receiver (`receiver.py`) is a child process that lives from one `init` to the next, or until its trainer
leaves. It listens on an abstract Unix socket, so every front end on its host reaches it. Each call is one
connection, with a line of JSON in each direction.
"""

import asyncio
import contextlib
import logging
import os
import socket
import struct
import subprocess
import threading
from collections.abc import AsyncIterator
from dataclasses import dataclass
from multiprocessing.connection import Connection

import msgspec
import xxhash

from disagg import process
from disagg.bundles.broadcasts import BACKENDS, STALL_SECONDS, InitInfo, UpdateInfo, parse
from disagg.bundles.shelf import Shelf
from disagg.errors import DisaggError, InvalidRequestError
from disagg.protocol.desired import Bundle

MUST_INIT = "call /init_weight_transfer_engine to connect again"
_EXIT_SECONDS, _POLL_SECONDS = 30.0, 0.02  # a process that holds a GPU is slow to end

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReceiverSpec:
    backend: str
    stall_seconds: float


class Begin(msgspec.Struct, tag=True):
    pass


class Finish(msgspec.Struct, tag=True):
    over: Bundle | None
    partial: bool


class Shutdown(msgspec.Struct, tag=True):
    pass


Call = InitInfo | Begin | UpdateInfo | Finish | Shutdown


class Reply(msgspec.Struct):
    error: str | None = None
    invalid: bool = False  # whether the call itself was wrong, so that repeating it cannot help
    bundle: Bundle | None = None  # the receiver holds it until the caller closes the connection


def is_own_user(connection: socket.socket) -> bool:
    """Returns whether this user runs the process at the other end. Any user can reach an abstract socket."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())


class Transfer:
    """Receives a trainer's tensors into a bundle on `shelf`. Use it on one event loop.

    The front ends of one host that give the same `name` share one receiver. A call that is malformed or out
    of order raises `InvalidRequestError`, and one that fails raises `DisaggError`.
    """

    def __init__(self, shelf: Shelf, backend: str, name: str, stall_seconds: float = STALL_SECONDS) -> None:
        if backend not in BACKENDS:
            raise DisaggError(f"the backend for weights must be {' or '.join(BACKENDS)}, not {backend!r}")
        self._shelf, self._spec = shelf, ReceiverSpec(backend, stall_seconds)
        self._address = f"\0disagg-receiver-{os.geteuid()}-{xxhash.xxh3_64_hexdigest(name.encode())}"
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None

    async def init(self, info: object) -> None:
        """Joins the group of the trainer that `info` describes, in place of any earlier trainer's."""
        checked = parse(info, InitInfo)
        if checked.nccl_unique_id_b64 and self._spec.backend != "nccl":
            raise InvalidRequestError(f"nccl_unique_id_b64 needs the backend nccl, not {self._spec.backend}")
        with await self._take_address() as listener:
            # torch would log a backtrace whenever a trainer leaves.
            quiet = {"TORCH_CPP_LOG_LEVEL": os.environ.get("TORCH_CPP_LOG_LEVEL", "ERROR")}
            start = process.Start(self._spec, listener.fileno(), log.getEffectiveLevel())
            self._child = process.spawn("disagg.bundles.receiver", start, quiet)
        threading.Thread(target=self._child[0].wait, name="disagg receiver", daemon=True).start()
        await self._call(checked)

    async def start(self) -> None:
        """Begins an update, and drops what an unfinished one has received."""
        await self._call(Begin())

    async def update(self, info: object) -> None:
        """Receives the tensors that `info` announces."""
        try:
            checked = parse(info, UpdateInfo)
        except InvalidRequestError as error:
            # The trainer may be broadcasting already, and a later update must not take those bytes.
            await self.shutdown()
            raise InvalidRequestError(f"{error}; the update is dropped: {MUST_INIT}", error.field) from None
        await self._call(checked)

    async def finish(self, over: Bundle | None, *, partial: bool = False) -> Bundle:
        """Ends the update, and returns a bundle of its tensors and of those of `over` that it lacks.

        A process of this host must hold `over`. An update is refused if any part of it has failed. Unless it
        is `partial`, it is also refused if it lacks a tensor of the trainer's last whole update.
        """
        async with self._calling(Finish(over, partial)) as reply:
            assert reply.bundle
            await asyncio.to_thread(self._shelf.obtain, reply.bundle, [])
            return reply.bundle

    async def shutdown(self) -> None:
        """Ends the receiver, whichever front end started it."""
        with contextlib.suppress(DisaggError, TimeoutError):
            await asyncio.wait_for(self._call(Shutdown()), _EXIT_SECONDS)

    def close(self) -> None:
        """Ends the receiver, if this front end started it."""
        if self._child:
            child, connection = self._child
            child.kill()
            connection.close()
        self._child = None

    async def _take_address(self) -> socket.socket:
        """Ends any receiver, and returns a socket that listens at its address."""
        with contextlib.ExitStack() as closing, contextlib.suppress(TimeoutError):
            listener = closing.enter_context(socket.socket(socket.AF_UNIX))
            self.close()
            async with asyncio.timeout(_EXIT_SECONDS):
                while True:
                    with contextlib.suppress(OSError):
                        listener.bind(self._address)
                        listener.listen()
                        closing.pop_all()
                        return listener
                    await self.shutdown()
                    await asyncio.sleep(_POLL_SECONDS)
        raise DisaggError(f"another process does not give up the receiver's socket @{self._address[1:]}")

    async def _call(self, call: Call) -> None:
        async with self._calling(call):
            pass

    @contextlib.asynccontextmanager
    async def _calling(self, call: Call) -> AsyncIterator[Reply]:
        """Sends a call to the receiver and yields the reply. The connection stays open during the block."""
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            connection.connect(self._address)  # uvloop cannot connect to an abstract address itself
        except OSError:
            connection.close()
            raise InvalidRequestError(
                "no trainer is connected to this host: none has come, it has left, or its last update has "
                "failed and was dropped; call /init_weight_transfer_engine"
            ) from None
        trusted = is_own_user(connection)
        reader, writer = await asyncio.open_unix_connection(sock=connection)
        with contextlib.closing(writer):
            if not trusted:
                raise DisaggError(f"another user has taken the receiver's socket @{self._address[1:]}")
            try:
                writer.write(msgspec.json.encode(call) + b"\n")
                reply = msgspec.json.decode(await reader.readline(), type=Reply)
            except (OSError, msgspec.DecodeError):
                raise DisaggError(f"the receiver has ended, and its update is dropped: {MUST_INIT}") from None
            if reply.error:
                raise (InvalidRequestError if reply.invalid else DisaggError)(reply.error)
            yield reply
