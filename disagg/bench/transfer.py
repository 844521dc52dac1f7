"""`disagg bench transfer`: each transport between two processes, beside memcpy and its bare library."""

import ctypes
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import Annotated

import numpy as np
import torch
from rich.console import Console
from rich.table import Table
from typer import Option

from disagg.bench.bare_links import bare_link
from disagg.bench.timing import medians
from disagg.errors import DisaggError
from transfer import Endpoint, Memory, TransferError, TransportUnavailable, allocate
from transfer.spans import Table as Spans

_SCATTERED_BYTES = 128 << 20
_POOL_BYTES = 2 * _SCATTERED_BYTES
# Qwen3.5-0.8B: 6 attention layers with 2 KV heads of 256; 18 DeltaNet layers with their convolution windows.
_QWEN_PAGE = 16 * 6 * 2 * 2 * 256 * 2
_QWEN_STATE = 18 * (16 * 128 * 128 * 4 + 3 * 6144 * 2)
_QWEN_PAGES = 1536 // 16
_ROWS = ("shm", "tcp", "ucx", "ucx-tcp", "gloo", "nccl")
_IDLE_SECONDS = 1.0


def command(
    transport: Annotated[
        list[str] | None,
        Option(help=f"A transport to time: {', '.join(_ROWS)}. Repeatable. Default: all that are available."),
    ] = None,
    device: Annotated[str, Option(help="The device of the puller's pool: cpu, cuda or cuda:N.")] = "cpu",
    source_device: Annotated[
        str | None,
        Option(
            help="The device of the source's pool, by default that of --device. nccl needs the two to differ."
        ),
    ] = None,
    page_kib: Annotated[int, Option(min=1, max=65536, help="The size of each scattered page, in KiB.")] = 192,
    repeats: Annotated[int, Option(min=1, help="How often to repeat each timing. The median is shown.")] = 9,
) -> None:
    """Time each transport beside memcpy, and beside its bare library on one contiguous buffer."""
    if unknown := set(transport or ()) - set(_ROWS):
        raise DisaggError(f"unknown transport {unknown.pop()!r}: use {', '.join(_ROWS)}")
    page = page_kib << 10
    workloads = {
        f"128 MiB in scattered pages of {page_kib} KiB": _scattered(_SCATTERED_BYTES // page, page),
        "Qwen3.5-0.8B hand-off of 1,536 tokens": _scattered(_QWEN_PAGES, _QWEN_PAGE, _QWEN_STATE),
    }
    columns = ("transport", "ms", "GB/s", "memcpy ms", "of memcpy", "bare ms", "of bare", "idle CPU")
    tables = [Table(*columns, title=f"{title}, on {device}", box=None) for title in workloads]
    console = Console()
    try:
        memory = allocate(_POOL_BYTES, device)
        with _source(source_device or device) as source, tempfile.TemporaryDirectory() as folder:
            for row in transport or _ROWS:
                try:
                    results = _measure(row, memory, source, list(workloads.values()), repeats, folder)
                except TransportUnavailable as error:
                    if transport:
                        raise
                    console.print(f"{row} left out: {error}", markup=False, highlight=False)
                    continue
                for table, cells in zip(tables, results, strict=True):
                    table.add_row(row, *cells)
    except TransferError as error:
        raise DisaggError(str(error)) from error
    except (EOFError, ConnectionError) as error:
        raise DisaggError("the source process ended") from error
    console.print(*tables)


def _scattered(count: int, page: int, state: int = 0) -> Spans:
    """Returns the spans of `count` pages at random places in both pools, then of a state at their ends."""
    random = np.random.default_rng(0)
    remote, local = (random.permutation((_POOL_BYTES - state) // page)[:count] * page for _ in range(2))
    pages = np.stack([remote, local, np.full(count, page)], axis=1)
    return np.vstack([pages, [[_POOL_BYTES - state, _POOL_BYTES - state, state]]])


def _pattern(device: str) -> torch.Tensor:
    return torch.arange(_POOL_BYTES // 4, dtype=torch.int32, device=device).view(torch.uint8)


def _settle(memory: Memory) -> None:
    """Waits until the device has finished its queued work on `memory`."""
    if not memory.on_host:
        torch.cuda.synchronize(memory.device)


@contextmanager
def _endpoint(row: str, memory: Memory) -> Iterator[Endpoint]:
    before = dict(os.environ)
    if row == "ucx-tcp":
        os.environ["UCX_TLS"] = "tcp" if memory.on_host else "tcp,cuda_copy"
    try:
        with Endpoint(memory, row.removesuffix("-tcp")) as endpoint:
            yield endpoint
    finally:
        os.environ.pop("UCX_TLS", None)
        os.environ.update(before)


@contextmanager
def _source(device: str) -> Iterator[Connection]:
    """Starts the source process, and yields the pipe to it."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, device), daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


def _serve(puller: Connection, device: str) -> None:
    """Runs the source process.

    For each row of the table it sends its endpoint's address and then its idle CPU share. Then it makes a
    bare move for each byte count that the puller sends, until that count is 0.
    """
    memory = allocate(_POOL_BYTES, device)
    memory.tensor.copy_(_pattern(device))
    _settle(memory)
    while True:
        row, store_path = puller.recv()
        with _endpoint(row, memory) as endpoint:
            endpoint.grant(0, [[0, _POOL_BYTES]])
            puller.send(endpoint.address)
            if puller.recv():
                puller.send(_idle_share())
                bare = bare_link(endpoint.transports[0], memory, 0, puller, store_path)
                while (nbytes := puller.recv()) and bare:
                    bare(nbytes)
                del bare


def _measure(
    row: str, memory: Memory, source: Connection, workloads: list[Spans], repeats: int, folder: str
) -> list[list[str]]:
    """Checks and times one transport as the puller, and returns its table cells for each workload."""
    with _endpoint(row, memory) as endpoint:
        source.send((row, f"{folder}/{row}"))
        address = source.recv()
        try:
            name = endpoint.choose(address)
        except TransferError as error:
            source.send(False)
            raise TransportUnavailable("it cannot work between these two devices") from error
        expected = _pattern(memory.device)
        for spans in workloads:
            memory.tensor.zero_()
            _settle(memory)
            endpoint.pull(address, 0, spans).result()
            for remote, local, nbytes in spans.tolist():
                if not torch.equal(memory.tensor[local : local + nbytes], expected[remote : remote + nbytes]):
                    raise DisaggError(f"{row} delivered wrong bytes")
        source.send(True)
        idle = max(_idle_share(), source.recv())
        bare = bare_link(name, memory, 1, source, f"{folder}/{row}")

        def memcpy(nbytes: int) -> None:
            if memory.on_host:  # torch's copy would use every core
                ctypes.memmove(memory.pointer, expected.data_ptr(), nbytes)
            else:
                memory.tensor[:nbytes].copy_(expected[:nbytes])
                _settle(memory)

        def move_bare(nbytes: int) -> None:
            if bare:
                source.send(nbytes)
                bare(nbytes)

        def cells(spans: Spans) -> list[str]:
            nbytes = int(spans[:, 2].sum())
            peers = partial(memcpy, nbytes), partial(move_bare, nbytes)
            ours, *others = medians([lambda: endpoint.pull(address, 0, spans).result(), *peers], repeats)
            copied, library = ([f"{other * 1e3:.2f}", f"{other / ours:.2f}"] for other in others)
            own = [f"{ours * 1e3:.2f}", f"{nbytes / ours / 1e9:.1f}"]
            return [*own, *copied, *(library if bare else ["", ""]), f"{idle:.1%}"]

        results = [cells(spans) for spans in workloads]
        source.send(0)
        return results


def _idle_share() -> float:
    """Returns the share of a core that this process uses while it does nothing."""
    time.sleep(0.1)  # torch's own threads spin for a moment after their last job
    before = time.process_time()
    time.sleep(_IDLE_SECONDS)
    return (time.process_time() - before) / _IDLE_SECONDS
