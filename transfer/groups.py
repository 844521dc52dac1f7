"""Messages over a two-rank torch.distributed group, strictly in order, since NCCL ignores tags."""

import contextlib
import time
from collections import deque
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from transfer.channel import Channel
from transfer.errors import TransferError, TransportUnavailable
from transfer.interface import Link
from transfer.memory import Memory
from transfer.settings import environment
from transfer.spans import Table
from transfer.staging import Stage, messages

_c10d: Any = dist  # its stubs lack the back ends' options, and CPU builds lack NCCL
_cuda: Any = torch.cuda
_IN_FLIGHT = 32
_STAGES = 3


class _ChannelStore(dist.Store):
    """The rendezvous, over the authenticated channel. A TCPStore would listen on every interface."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        self._values[key] = bytes(value)
        self._channel.send("ok", key, bytes(value))

    def get(self, key: str) -> bytes:
        while key not in self._values:
            if not self._take():
                raise TransferError("the peer left the rendezvous early")
        return self._values[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def finish(self) -> None:
        """Reads past the keys that this side never asked for."""
        self._channel.send("ok")
        while self._take():
            pass

    def _take(self) -> bool:
        match self._channel.reply():
            case []:
                return False
            case [str(key), bytes(value)] if len(self._values) < 64:
                self._values[key] = value
                return True
        raise TransferError("malformed rendezvous")


class _GroupLink(Link):
    _group: Any
    _on_host: bool  # where the library wants its tensors

    def __init__(self, memory: Memory, channel: Channel, rank: int) -> None:
        self._memory, self._channel, self._peer = memory, channel, 1 - rank
        self._store = _ChannelStore(channel)  # the group holds only its C++ half
        self._stages: list[Stage] = []

    def receive(self, spans: Table) -> None:
        self._move(spans[:, 1:], sending=False)

    def send(self, ranges: Table) -> None:
        self._move(ranges, sending=True)

    def _move(self, ranges: Table, *, sending: bool) -> None:
        post = self._group.send if sending else self._group.recv
        posted: deque[tuple[Any, Stage | None, Table]] = deque()

        def finish_oldest() -> None:
            work, stage, message = posted[0]
            self._wait(work)
            posted.popleft()
            if stage:
                if not sending:
                    stage.scatter(message)
                self._stages.append(stage)

        try:
            for message in messages(ranges):
                direct = len(message) == 1 and self._memory.on_host == self._on_host
                while len(posted) >= (_IN_FLIGHT if direct else _STAGES):
                    finish_oldest()
                if direct:
                    offset, nbytes = message[0].tolist()
                    stage, tensor = None, self._memory.tensor[offset : offset + nbytes]
                else:
                    stage = self._stages.pop() if self._stages else Stage(self._memory, on_host=self._on_host)
                    tensor = stage.buffer.tensor[: int(message[:, 1].sum())]
                    if sending:
                        stage.gather(message)
                posted.append((post([tensor], self._peer, 0), stage, message))
            while posted:
                finish_oldest()
        except BaseException:
            self._halt()
            raise

    def _wait(self, work: Any) -> None:
        raise NotImplementedError

    def _halt(self) -> None:
        """Breaks the group; once this returns, nothing that was posted touches memory."""
        raise NotImplementedError


class GlooLink(_GroupLink):
    _on_host = True

    def __init__(self, memory: Memory, channel: Channel, rank: int, timeout: float, host: str) -> None:
        super().__init__(memory, channel, rank)
        options = _c10d.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=host, lazy_init=False)]
        options._timeout, options._threads = timedelta(seconds=timeout), 1
        self._group = _c10d.ProcessGroupGloo(self._store, rank, 2, options)
        self._store.finish()

    def abort(self) -> None:
        self._halt()

    def _wait(self, work: Any) -> None:
        try:
            work.wait()
        except RuntimeError as error:
            if "Timed out" in str(error):
                raise TimeoutError from error
            raise

    def _halt(self) -> None:
        # Gloo's own abort() does nothing, but any wait that times out closes the pair.
        with contextlib.suppress(RuntimeError):
            self._group.recv([torch.empty(1)], self._peer, 1).wait(timedelta(milliseconds=1))


class NcclLink(_GroupLink):
    _on_host = False

    def __init__(self, memory: Memory, channel: Channel, rank: int, timeout: float) -> None:
        super().__init__(memory, channel, rank)
        self._timeout = timeout
        # NCCL's stream waits for the current one, which must not be the one that computes. This thread
        # belongs to this peer, so the setting can stay.
        memory.enter()
        torch.cuda.set_stream(_cuda.Stream(memory.device))
        options = _c10d.ProcessGroupNCCL.Options()
        options._timeout = timedelta(seconds=timeout)
        options.config.blocking = 0  # or a peer that dies while the communicator forms hangs this side
        # In this mode torch starts no watchdog. That thread ends the process on an error, or in its mildest
        # mode sleeps for a minute before it aborts the communicator; and it would poll the store.
        with environment(TORCH_NCCL_BLOCKING_WAIT="1"):
            self._group = _c10d.ProcessGroupNCCL(self._store, rank, 2, options)
        try:
            # The communicator forms on the first message, which must come while the channel is the store's.
            post = self._group.recv if rank else self._group.send
            self._wait(post([torch.empty(1, dtype=torch.uint8, device=memory.device)], self._peer, 0))
            self._store.finish()
        except Exception as error:
            self._halt()
            if isinstance(error, _c10d.DistBackendError) and not channel.readable(wait=False):
                raise TransportUnavailable(f"nccl cannot join the pair: {error}") from error
            raise

    def close(self) -> None:
        self._halt()

    def _wait(self, work: Any) -> None:
        began = time.monotonic()
        while not work.is_completed():  # also true after an error
            waited = time.monotonic() - began
            if waited > self._timeout or self._channel.aborted:
                raise TimeoutError
            time.sleep(min(0.02, max(2e-5, waited / 32)))
        work.wait()  # raises that error

    def _halt(self) -> None:
        self._group.abort()
