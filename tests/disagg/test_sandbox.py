"""A sandbox holds any job to its budget, and the job fails alone. The jobs here are Python expressions."""

import contextlib
import functools
import os
import signal

import psutil
import pytest

from disagg.errors import InvalidRequestError, UnavailableError
from disagg.sandbox.inside import Budget
from disagg.sandbox.lanes import Account, Job, Sandbox
from tests.disagg.api.served import until

ENDLESS = "sum(range(1 << 62))"  # one call, which holds the GIL and runs no signal handler
PID = "__import__('os').getpid()"


def open_sandbox(last_seconds):
    budgets = [Budget(0.05, 32 << 20), Budget(last_seconds, 64 << 20)]
    return contextlib.closing(Sandbox(functools.partial(eval, "lambda code: eval(code, {})"), budgets))


@pytest.fixture(scope="module")
def sandbox():
    with open_sandbox(0.3) as opened:
        yield opened


@pytest.fixture
def patient():
    with open_sandbox(600) as opened:
        yield opened


def run(sandbox, code):
    return sandbox.call(code, "the job failed", "field").result(60)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (ENDLESS, "too complex: it takes over 0.3 s"),
        ("len(bytes(1 << 30))", "too large: it takes over 64 MiB"),
        ("(f := lambda: f())()", "too deep"),
        ("__import__('ctypes').string_at(0)", "too deep"),
        ("__import__('os')._exit(3)", "exit code 3"),
    ],
)
def test_a_job_beyond_its_budget_fails_alone(sandbox, code, cause):
    futures = [sandbox.call(each, "the job failed") for each in ("1", code, "2")]
    with pytest.raises(InvalidRequestError, match=f"the job failed: .*{cause}"):
        futures[1].result(60)
    assert futures[0].result(60) == 1
    assert futures[2].result(60) == 2


def test_a_job_that_needs_a_later_lane_succeeds_there(sandbox):
    assert run(sandbox, "len(bytes(48 << 20))") == 48 << 20


def test_a_bug_in_a_job_is_not_the_clients_fault(sandbox):
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        run(sandbox, "1 / 0")


@pytest.mark.parametrize("victim", ["fork", "fork server"])
def test_a_process_that_is_killed_is_replaced(sandbox, victim):
    fork = psutil.Process(run(sandbox, PID))
    os.kill(fork.pid if victim == "fork" else fork.ppid(), signal.SIGKILL)
    until(lambda: not fork.is_running() or fork.status() == psutil.STATUS_ZOMBIE)
    assert run(sandbox, PID) != fork.pid


class Holding(Job):
    """Leaves some memory in its fork."""

    def __init__(self, mebibytes):
        super().__init__(Account())
        self.code, self.outcome = f"setattr(__import__('os'), 'x{id(self)}', bytes({mebibytes} << 20))", None

    def argument(self, fork):
        return self.code

    def finish(self, outcome):
        self.outcome = outcome
        return True


def test_a_full_fork_is_blamed_on_whoever_holds_the_most(patient):
    large, small = Holding(26), Holding(10)
    for job in (large, small):
        patient.submit([job])
        until(lambda job=job: job.outcome)
    assert small.outcome.error is None
    assert small.account.lane == 0
    assert large.account.lane == 1


def test_a_fork_that_many_small_jobs_have_filled_sheds_half_of_them(patient):
    jobs = [Holding(2) for _ in range(20)]
    for job in jobs:
        patient.submit([job])
        until(lambda job=job: job.outcome)
    assert not any(job.outcome.error for job in jobs)
    assert 6 <= sum(job.account.lane for job in jobs) <= 8


def test_a_cheap_job_overtakes_a_burst_of_endless_ones_and_those_end_when_cancelled(patient):
    run(patient, "0")
    with patient.news:
        endless = [patient.call(ENDLESS, "") for _ in range(40)]
        cheap, passed = patient.call("1", ""), []
        cheap.add_done_callback(lambda _: passed.append(len(patient._lanes[0].waiting)))
    until(lambda: passed)
    assert passed[0] >= 39
    last = patient._lanes[-1]
    until(lambda: last.running)
    fork = psutil.Process(last.fork.pid)
    for future in reversed(endless):
        future.cancel()
    until(lambda: not fork.is_running())
    until(lambda: not any(lane.waiting or lane.running for lane in patient._lanes))


def test_a_sandbox_that_is_started_early_has_a_fork_for_its_first_job(patient):
    patient.start()
    until(lambda: patient._lanes[0].fork)
    ready = patient._lanes[0].fork.pid
    assert run(patient, PID) == ready


def test_no_process_starts_before_the_first_job_or_outlives_the_sandbox(patient):
    assert patient._server._process is None
    server = psutil.Process(run(patient, PID)).parent()
    endless = patient.call(ENDLESS, "")
    until(lambda: patient._lanes[-1].running)
    processes = [server, *server.children()]
    patient.close()
    assert isinstance(endless.exception(60), UnavailableError)
    until(lambda: all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in processes))
