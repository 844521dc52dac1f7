import asyncio
import re
from types import SimpleNamespace

from disagg.launcher import supervisor
from disagg.options import EngineOptions, WorkerSpec

SPEC = WorkerSpec(id="decode-0", role="decode", model="model", options=EngineOptions())


class Fake:
    """The router and the workers that a supervisor sees. A worker joins as it starts."""

    def __init__(self):
        self.joined, self.started = False, asyncio.Queue()
        self.dispatcher = SimpleNamespace(membership=SimpleNamespace(by_id=lambda _: self.joined or None))

    def worker_exited(self, _):
        self.joined = False

    def start(self, _):
        ended, self.joined = asyncio.Future(), True
        self.started.put_nowait(ended)
        return SimpleNamespace(ended=ended, kill=lambda: ended.done() or ended.set_result("it was killed"))


def supervise(scenario):
    async def main():
        fake = Fake()
        keeper = supervisor.Supervisor(fake, [SPEC], fake.start)
        await keeper.start()
        result = await scenario(fake)
        await keeper.close()
        return result

    return asyncio.run(main())


def test_the_back_off_doubles_up_to_a_limit_and_a_drain_resets_it(monkeypatch, caplog):
    monkeypatch.setattr(supervisor, "_FIRST_BACKOFF", 0.001)
    monkeypatch.setattr(supervisor, "_LONGEST_BACKOFF", 0.008)
    caplog.set_level("INFO", "disagg")

    async def scenario(fake):
        for error in ["crashed"] * 4 + [None]:
            (await fake.started.get()).set_result(error)
        await fake.started.get()

    supervise(scenario)
    assert re.findall(r"in (\S+) s", caplog.text) == ["0.002", "0.004", "0.008", "0.008", "0.001"]


def test_a_worker_that_stays_frozen_is_killed_and_replaced(monkeypatch):
    monkeypatch.setattr(supervisor, "FROZEN_SECONDS", 0)

    async def scenario(fake):
        frozen, fake.joined = await fake.started.get(), False
        await fake.started.get()
        return frozen.result()

    assert supervise(scenario) == "it was killed"
