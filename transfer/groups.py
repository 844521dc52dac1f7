"""The Gloo and NCCL links, which send messages over a two-rank torch.distributed group.

Messages go strictly in order, since NCCL ignores tags.
"""

import contextlib
import time
from collections import deque
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from transfer.channel import Channel
from transfer.cuda import CudaMemory
from transfer.errors import TransportUnavailable
from transfer.interface import Link
from transfer.memory import Memory
from transfer.nccl_group import nccl_group
from transfer.rendezvous import ChannelStore, GlooStore
from transfer.settings import shared_environment
from transfer.spans import Table
from transfer.staging import Stage, windows

_c10d: Any = dist  # torch's type stubs lack the back ends' options, and CPU builds lack NCCL
_WINDOW_BYTES = 16 << 20
_WINDOWS_IN_FLIGHT = 2
# Gloo waits five times this long for a connection. The operating system must give up on the connection first,
# because an answer that came after Gloo's timeout would crash the process.
_GLOO_DIAL = timedelta(seconds=60)
_BYTE = torch.zeros(1, dtype=torch.uint8, device="cpu")  # a one-byte signal, whose value never matters


class _Posted(NamedTuple):
    window: Table
    stage: Stage | None
    works: list[Any]


class _GroupLink(Link):
    """A link that moves ranges in windows of `_WINDOW_BYTES`, staging those that cannot move in place."""

    _group: Any
    _on_host: bool  # whether the back end needs its tensors in host memory
    _small_bytes: int  # a window whose ranges average fewer bytes is packed into one message

    def __init__(self, memory: Memory, channel: Channel, sending: bool) -> None:
        self._memory, self._channel, self._sending = memory, channel, sending
        self._rank, self._peer = (0, 1) if sending else (1, 0)
        self._stages: list[Stage] = []

    def receive(self, spans: Table) -> None:
        self._move(spans[:, 1:])

    def send(self, ranges: Table) -> None:
        self._move(ranges)

    def _move(self, ranges: Table) -> None:
        posted: deque[_Posted] = deque()
        try:
            for window in windows(ranges, _WINDOW_BYTES):
                if len(posted) == _WINDOWS_IN_FLIGHT:
                    self._finish(posted.popleft())
                posted.append(self._start(window))
            while posted:
                self._finish(posted.popleft())
        except BaseException:
            self._halt()
            raise

    def _start(self, window: Table) -> _Posted:
        nbytes = int(window[:, 1].sum())
        packed = len(window) > 1 and nbytes < len(window) * self._small_bytes
        if not packed and self._memory.on_host == self._on_host:
            pool = self._memory.tensor
            return _Posted(window, None, self._post([pool[at : at + size] for at, size in window.tolist()]))
        if not self._stages:
            self._stages.append(Stage(self._memory, _WINDOW_BYTES, on_host=self._on_host))
        stage = self._stages.pop()
        if self._sending:
            stage.gather(window)
        parts = stage.buffer.tensor[:nbytes].split_with_sizes([nbytes] if packed else window[:, 1].tolist())
        return _Posted(window, stage, self._post(list(parts)))

    def _finish(self, posted: _Posted) -> None:
        self._wait(posted.works)
        if posted.stage:
            if not self._sending:
                posted.stage.scatter(posted.window)
            self._stages.append(posted.stage)

    def _post(self, tensors: list[torch.Tensor]) -> list[Any]:
        post = self._group.send if self._sending else self._group.recv
        return [post([tensor], self._peer, 0) for tensor in tensors]

    def _wait(self, works: list[Any]) -> None:
        raise NotImplementedError

    def _halt(self) -> None:
        """Breaks the group. Once this returns, no posted send or receive touches memory."""
        raise NotImplementedError


class GlooLink(_GroupLink):
    """A link over Gloo, in which one-byte signals follow each window so that a broken connection is noticed.

    When its connection breaks, Gloo does not wake a thread that waits for a partly transmitted message. So
    the source ends each window with one byte, the puller answers with another, and both wait for those bytes
    first. The puller never waits for its own answer, whose write may be the one that finds the connection
    broken.
    """

    _on_host = True
    _small_bytes = 64 << 10

    def __init__(self, memory: Memory, channel: Channel, sending: bool, timeout: float, device: Any) -> None:
        super().__init__(memory, channel, sending)
        options = _c10d.ProcessGroupGloo._Options()
        options._devices, options._timeout, options._threads = [device], _GLOO_DIAL, 1
        self._timeout = timedelta(seconds=timeout)
        # The works of the puller's answers: Gloo sends a message only while its work object lives.
        self._answers: list[Any] = []
        self._store = GlooStore(channel)
        self._group = _c10d.ProcessGroupGloo(self._store, self._rank, 2, options)
        self._store.finish()

    def receive(self, spans: Table) -> None:
        self._answers.clear()  # the source's reply to the last read shows that the answers arrived
        super().receive(spans)

    def abort(self) -> None:
        self._halt()

    def _post(self, tensors: list[torch.Tensor]) -> list[Any]:
        works = super()._post([*tensors, _BYTE])
        return [*works, self._group.recv([_BYTE], self._peer, 0)] if self._sending else works

    def _wait(self, works: list[Any]) -> None:
        try:
            for work in reversed(works):
                work.wait(self._timeout)
            if not self._sending:
                self._answers.append(self._group.send([_BYTE], self._peer, 0))
        except RuntimeError as error:
            if "Timed out" in str(error):
                raise TimeoutError from error
            raise

    def _halt(self) -> None:
        # Gloo's own abort() does nothing, but any wait that times out closes the connection.
        with contextlib.suppress(RuntimeError):
            self._group.recv([_BYTE], self._peer, 1).wait(timedelta(milliseconds=1))


class NcclLink(_GroupLink):
    """A link over NCCL, which sends each message as a broadcast with `asyncOp` off.

    Only then does torch use the current stream. A send or a receive would go to one of torch's 32 pooled
    streams, and might wait there behind another link's messages.
    """

    _on_host = False
    _small_bytes = 4 << 20  # each message costs a kernel launch; packing is only a copy within the GPU

    def __init__(self, memory: Memory, channel: Channel, sending: bool, timeout: float) -> None:
        super().__init__(memory, channel, sending)
        assert isinstance(memory, CudaMemory)
        self._timeout, self._store = timeout, ChannelStore(channel)
        self._broadcast = _c10d.BroadcastOptions()
        self._broadcast.rootRank, self._broadcast.asyncOp = 0, False
        options = _c10d.ProcessGroupNCCL.Options()
        options._timeout = timedelta(seconds=timeout)
        # In NCCL's blocking mode, a peer that dies while the communicator forms would hang this side.
        options.config.blocking = 0
        self._group = None
        # This thread serves only this peer, so the stream can stay current until `close`.
        self._held = contextlib.ExitStack()
        self._stream = self._held.enter_context(memory.stream())
        try:
            # With blocking waits, torch starts no watchdog thread. The watchdog ends the process on an error,
            # or in its mildest mode sleeps for a minute before it aborts the communicator. It would also poll
            # the store.
            with shared_environment(TORCH_NCCL_BLOCKING_WAIT="1"):
                self._group = nccl_group(self._store, self._rank, 2, options, memory.device)
            # Move a first message, so that the communicator finishes forming while the store still has the
            # channel to itself.
            self._wait(self._post([torch.empty(1, dtype=torch.uint8, device=memory.device)]))
            self._store.finish()
        except Exception as error:
            self.close()
            # From torch 2.16, NCCL's errors have no class of their own.
            if isinstance(error, _c10d.DistBackendError) or (
                type(error) is RuntimeError and "NCCL" in str(error)
            ):
                raise TransportUnavailable(f"nccl cannot join the pair: {error}") from error
            raise

    def close(self) -> None:
        with self._held:
            self._halt()

    def _post(self, tensors: list[torch.Tensor]) -> list[Any]:
        for tensor in tensors:
            self._group.broadcast([tensor], self._broadcast)
        posted = torch.cuda.Event()
        posted.record()
        return [posted]

    def _wait(self, works: list[Any]) -> None:
        began = time.monotonic()
        while not works[0].query():
            waited = time.monotonic() - began
            if self._channel.hung_up():
                raise ConnectionError("the connection closed")
            if waited > self._timeout:
                raise TimeoutError
            time.sleep(min(0.02, max(2e-5, waited / 32)))

    def _halt(self) -> None:
        if self._group is not None:
            self._group.abort()
        self._stream.wait()
