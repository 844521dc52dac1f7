"""`disagg bench cache`: what the cache manager costs, in time and in memory."""

import gc
import sys
from collections.abc import Callable
from itertools import count
from types import FunctionType, ModuleType
from typing import Annotated

import psutil
from rich.console import Console
from rich.table import Table
from typer import Option

from cache_manager import KVCacheManager, KVPool, PageAllocation
from disagg.bench.floor import timed
from disagg.bench.presets import SMOLLM
from disagg.bench.timing import medians
from disagg.checkpoint.hub import fetch
from disagg.protocol.sampling_params import SamplingParams
from disagg.protocol.step import SampleRequest, SeqInput, SeqSetup, Step
from disagg.runner import load_runner

_POOL_SIZES = (2_000, 20_000, 200_000)
_PAGES_PER_SLOT = 20
_PROMPT = 200
_LONG_PROMPT = 32_000
_PREFILL = 1_536


def command(
    model: Annotated[str, Option(help="The model whose prefill is timed, for comparison.")] = SMOLLM,
    requests: Annotated[
        int, Option(min=10, help="The number of requests to run while measuring the manager's memory.")
    ] = 50_000,
    rounds: Annotated[int, Option(min=1, help="How often to repeat each timing. The median is shown.")] = 5,
) -> None:
    """Time the cache manager on full pools of three sizes, and on a long prompt beside a real prefill."""
    console = Console()
    kernels, prefill = _prefill_seconds(model)
    console.print(f"A prefill of {_PREFILL:,} tokens on one core ({kernels} kernels): {prefill * 1e3:.0f} ms")
    long = Table(f"Acquire, publish, release {_LONG_PROMPT:,} tokens", "ms", "Share of the prefill")
    sizes = [f"{pages:,}" for pages in _POOL_SIZES]
    title = f"Microseconds by the pool's pages, with {_PROMPT}-token prompts"
    flat = Table("Operation", *sizes, "Most / least", title=title)
    for kind, hybrid in (("dense", False), ("hybrid", True)):
        loads = [_Load(pages, hybrid) for pages in _POOL_SIZES]
        for name, operation in _OPERATIONS.items():
            times = medians([operation(load) for load in loads], rounds, calls=200)
            cells = [f"{seconds * 1e6:.1f}" for seconds in times]
            flat.add_row(f"{kind}: {name}", *cells, f"{max(times) / min(times):.2f}")
        actions = [loads[1].miss(_LONG_PROMPT), loads[1].hit(_LONG_PROMPT)]
        for name, seconds in zip(("miss, evicting", "hit"), medians(actions, rounds), strict=True):
            long.add_row(f"{kind}: {name}", f"{seconds * 1e3:.1f}", f"{seconds / prefill:.2%}")
    console.print(long, flat)

    manager = KVCacheManager(2_000, num_state_slots=100, record_events=True)
    memory = Table("Requests", "Bookkeeping, KiB")
    for tenth in range(10):
        done = requests * (tenth + 1) // 10
        churn(manager, range(requests * tenth // 10, done))
        if tenth in (0, 4, 9):
            memory.add_row(f"{done:,}", f"{footprint(manager) / 1024:,.0f}")
    console.print(memory)


def churn(manager: KVCacheManager, requests: range) -> None:
    """Runs requests that leave as much behind as possible: new salts, pages, snapshots, forks and leases."""
    for number in requests:
        tokens = [number % 7] * 2 * manager.page_size + [number % 1009] * (1 + number % 40)
        with manager.acquire(tokens, salt=str(number // 50)) as allocation:
            _run(manager, allocation)
            handle = allocation.export(deadline=number + 3)
            with allocation.fork() as sample:
                sample.extend([0])
        if number % 2:
            manager.acknowledge(handle)
        manager.expire(number)
        manager.take_events()


def footprint(manager: KVCacheManager) -> int:
    """Returns the total bytes of the objects that a manager keeps alive."""
    seen: dict[int, int] = {}
    stack: list[object] = [manager]
    while stack:
        item = stack.pop()
        if id(item) not in seen and not isinstance(item, type | ModuleType | FunctionType):
            seen[id(item)] = sys.getsizeof(item)
            stack += gc.get_referents(item)
    return sum(seen.values())


def _run(manager: KVCacheManager, allocation: PageAllocation) -> None:
    """Makes the calls to the cache manager that a scheduler makes to prefill one prompt."""
    while allocation.num_computed < len(allocation.tokens):
        manager.take_copies()
        allocation.mark_computed(allocation.next_snapshot or len(allocation.tokens))
        allocation.publish()


class _Load:
    """A cache manager whose pages all hold cached prefixes, so that whatever needs memory must evict.

    Each public method returns an operation to time.
    """

    def __init__(self, pages: int, hybrid: bool) -> None:
        self.manager = KVCacheManager(pages, num_state_slots=hybrid * pages // _PAGES_PER_SLOT)
        self._names = count()
        for _ in range(pages // (_PROMPT // self.manager.page_size) + 1):
            self._serve(self._prompt(_PROMPT))

    def miss(self, length: int = _PROMPT) -> Callable[[], None]:
        return lambda: self._serve(self._prompt(length))

    def hit(self, length: int = _PROMPT) -> Callable[[], None]:
        prompt = self._prompt(length)
        return lambda: self._serve(prompt)

    def decode(self) -> Callable[[], None]:
        allocation = self._running()

        def one_token() -> None:
            allocation.extend([0])
            self.manager.take_copies()
            start = allocation.num_computed
            SeqInput(0, start, [0], allocation.pages_between(start, start + 1), allocation.slot)
            allocation.mark_computed(len(allocation.tokens))

        return one_token

    def fork(self) -> Callable[[], None]:
        allocation = self._running()

        def one_sample() -> None:
            with allocation.fork() as sample:
                sample.extend([0])
                self.manager.take_copies()

        return one_sample

    def hand_off(self) -> Callable[[], None]:
        allocation = self._running()

        def one_pull() -> None:
            handle = allocation.export()
            with self.manager.receive(handle) as local:
                self.manager.acknowledge(handle)
                local.commit()

        return one_pull

    def _prompt(self, length: int) -> list[int]:
        return [next(self._names)] * length

    def _serve(self, prompt: list[int]) -> None:
        with self.manager.acquire(prompt) as allocation:
            _run(self.manager, allocation)

    def _running(self) -> PageAllocation:
        allocation = self.manager.acquire(self._prompt(_PROMPT))
        allocation.mark_computed(_PROMPT)
        return allocation


_OPERATIONS: dict[str, Callable[[_Load], Callable[[], None]]] = {
    "miss, evicting": _Load.miss,
    "hit": _Load.hit,
    "decode token": _Load.decode,
    "fork": _Load.fork,
    "hand-off": _Load.hand_off,
}


def _prefill_seconds(model: str) -> tuple[str, float]:
    """Returns the kernel set's name, and the seconds of the faster of two prefills on one core."""
    runner = load_runner(fetch(model), max_model_len=_PREFILL)
    runner.kernels.use_cores(psutil.Process().cpu_affinity()[:1])
    manager = KVCacheManager(_PREFILL // 16, num_state_slots=1 if runner.layout.states else 0)
    runner.attach(KVPool(runner.layout, manager.num_pages, manager.num_state_slots))
    allocation = manager.acquire([position % 100 for position in range(_PREFILL)])
    draw, setup = SampleRequest(_PREFILL - 1), SeqSetup(SamplingParams(temperature=0), _PREFILL)
    step = Step([SeqInput(0, 0, allocation.tokens, allocation.pages, allocation.slot, [draw], setup)])
    times = [timed(lambda: runner.launch(step)(), runner.kernels.device) for _ in range(2)]
    return runner.kernels.name, min(times)
