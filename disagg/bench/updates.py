"""`disagg bench updates`: times an update of the weights against a restart, and measures what sleep frees."""

import contextlib
import os
import random
import secrets
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import psutil
from rich.console import Console
from rich.table import Table
from typer import Argument, Option

from disagg.bench.spawn import Spawned, spawn
from disagg.checkpoint.hub import fetch
from disagg.checkpoint.tensors import stored_tensors
from disagg.client import call
from disagg.errors import DisaggError
from disagg.process import open_files

_RESTART, _UPDATE = "A restart", "An update from a folder"
_UPDATES_EACH = 3  # the updates that each server takes
_PROMPT_TOKENS = 256
_POOL_FILE = "transfer-"  # how the name of a CPU pool's memfd begins


def command(
    model: Annotated[
        str, Argument(help="The model: a folder, or a name on the hub.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    repeats: Annotated[int, Option(min=1, help="The number of restarts. Each is followed by 3 updates.")] = 3,
    pool_mib: Annotated[int, Option(min=1, help="The size of each worker's pool, in MiB.")] = 64,
) -> None:
    """Time an update from a folder against a restart, and measure the memory that sleep gives back."""
    folder, times = fetch(model), defaultdict[str, list[float]](list)
    with tempfile.TemporaryDirectory() as scratch:
        changed = shutil.copytree(folder, Path(scratch, "weights"), copy_function=shutil.copyfile)
        for repeat in range(repeats):
            began = time.perf_counter()
            with _serving(folder, pool_mib) as server:
                server.complete(1)
                times[_RESTART].append(time.perf_counter() - began)
                for _ in range(_UPDATES_EACH):
                    _change_a_weight(changed, len(times[_UPDATE]))
                    times[_UPDATE].append(server.update(changed))
                if repeat == repeats - 1:
                    sleeps = _sleeps(server, pool_mib << 20)
    medians = {name: statistics.median(each) for name, each in times.items()}
    table = Table("", "Seconds", "Of a restart", "Pools, MiB", "Freed")
    for name, seconds in medians.items():
        table.add_row(name, f"{seconds:.3f}", f"{seconds / medians[_RESTART]:.3f}")
    for name, seconds, memory in sleeps:
        table.add_row(name, f"{seconds:.3f}", f"{seconds / medians[_RESTART]:.3f}", *memory)
    Console().print(table)


class _Server:
    def __init__(self, spawned: Spawned, key: str) -> None:
        self.spawned, self._key = spawned, key

    def post(self, path: str, **body: Any) -> Any:
        return call(self.spawned.url, path, self._key, body, timeout=None)

    def complete(self, prompt_tokens: int, max_tokens: int = 1) -> Any:
        prompt = random.choices(range(100, 500), k=prompt_tokens)
        return self.post("/v1/completions", prompt=prompt, max_tokens=max_tokens, ignore_eos=True)

    def update(self, folder: Path) -> float:
        """Returns the seconds from asking for an update to the first token of the new weights."""
        began = time.perf_counter()
        self.post("/update_weights_from_disk", model_path=str(folder))
        self.complete(1)
        return time.perf_counter() - began


@contextlib.contextmanager
def _serving(folder: Path, pool_mib: int) -> Iterator[_Server]:
    key = secrets.token_hex()
    flags = "--admin-key", key, "--weight-transfer-config", '{"backend": "gloo"}', "--enable-sleep-mode"
    pools = "--kv-cache-memory-bytes", pool_mib << 20, "--max-model-len", 2 * _PROMPT_TOKENS
    with spawn("serve", folder, *flags, *pools, "--policy", "strict") as spawned:
        children = spawned.children()
        yield _Server(spawned, key)
    # Otherwise the next server would map these processes' packed weights.
    while any(map(_is_alive, children)):
        time.sleep(0.01)


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False


def _change_a_weight(folder: Path, index: int) -> None:
    """Flips the lowest bit of one weight, so that no process holds the folder's tensors or a packed copy."""
    stored = max(stored_tensors(folder).values(), key=lambda each: each.end - each.start)
    with stored.path.open("r+b") as file:
        at = stored.start + 4 * index
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 1]), at)
    # A real save writes the index last, and the server would wait for that write.
    for shards in folder.glob("*.index.json"):
        shards.touch()


def _sleeps(server: _Server, pool_bytes: int) -> list[tuple[str, float, tuple[str, ...]]]:
    """Fills the pools, sleeps and wakes, at each level. Returns each row's name, seconds and memory."""
    rows: list[tuple[str, float, tuple[str, ...]]] = []
    for level in 1, 2:
        worker = server.spawned.status()["workers"][0]
        for _ in range(worker["num_pages"] * worker["page_size"] // _PROMPT_TOKENS + 1):
            server.complete(_PROMPT_TOKENS, max_tokens=2)  # a second token needs the decode worker's pool
        with _pool_files(server.spawned) as pools:
            filled, began = _resident(pools), time.perf_counter()
            server.post(f"/sleep?level={level}")
            seconds, left = time.perf_counter() - began, _resident(pools)
        if pools and filled < len(pools) * pool_bytes // 2:
            raise DisaggError(f"the prompts filled only {filled >> 20} MiB of the pools")
        memory = (f"{filled / 2**20:.0f}", f"{1 - left / filled:.1%}") if pools else ()
        rows.append((f"Sleep at level {level}", seconds, memory))
        began = time.perf_counter()
        server.post("/wake_up")
        server.complete(1)
        rows.append((f"Waking from level {level}", time.perf_counter() - began, ()))
    return rows


@contextlib.contextmanager
def _pool_files(server: Spawned) -> Iterator[list[int]]:
    """Yields a descriptor of each CPU pool's file.

    The descriptor keeps the file alive, as a peer that has mapped the pool does.
    """
    descriptors = [*open_files(_POOL_FILE, [child.pid for child in server.children()]).values()]
    try:
        yield descriptors
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _resident(descriptors: list[int]) -> int:
    """Returns the bytes of memory that the operating system has given these files."""
    return sum(512 * os.fstat(descriptor).st_blocks for descriptor in descriptors)
