import asyncio
import re
from types import SimpleNamespace

from disagg.launcher import supervisor


class Fake:
    """A member whose process joins as it starts, unless it `hangs`."""

    name, cheap, frozen_seconds = "worker decode-0", False, 0

    def __init__(self):
        self.present, self.started = False, asyncio.Queue()
        self.hangs, self.failures = False, 0

    def joined(self):
        return self.present

    def awaited(self):
        return True

    def exited(self):
        self.present = False

    def start(self):
        if self.failures:
            self.failures -= 1
            raise OSError(24, "Too many open files")
        ended, self.present = asyncio.Future(), not self.hangs
        self.started.put_nowait(ended)
        return SimpleNamespace(ended=ended, kill=lambda: ended.done() or ended.set_result("it was killed"))


def supervise(scenario):
    async def main():
        fake = Fake()
        keeper = supervisor.Supervisor([fake])
        await keeper.start()
        result = await asyncio.wait_for(scenario(fake), 30)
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


def test_a_worker_that_stays_frozen_is_killed_and_replaced():
    async def scenario(fake):
        frozen, fake.present = await fake.started.get(), False
        await fake.started.get()
        return frozen.result()

    assert supervise(scenario) == "it was killed"


def test_a_restarted_worker_that_hangs_before_it_joins_is_killed_and_retried(monkeypatch):
    monkeypatch.setattr(supervisor, "JOIN_SECONDS", 0.05)

    async def scenario(fake):
        fake.hangs = True
        (await fake.started.get()).set_result(None)
        hung, fake.hangs = await fake.started.get(), False
        await fake.started.get()
        return hung.result(), fake.present

    assert supervise(scenario) == ("it was killed", True)


def test_a_failed_spawn_is_retried(caplog):
    async def scenario(fake):
        fake.failures = 1
        (await fake.started.get()).set_result(None)
        await fake.started.get()

    supervise(scenario)
    assert "it could not be spawned: Too many open files" in caplog.text
