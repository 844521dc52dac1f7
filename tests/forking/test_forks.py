"""A fork behaves as a process that was really started. Each test runs both ways."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from disagg.launcher.hardware import Hardware
from tests.e2e.cluster import gone, router, run, wait_for
from tests.gpu.fakes import Machine

HAS_TORCH = "import sys; print('torch' in sys.modules)"
REPORT = """if True:
    import json, os, signal, sys
    print(json.dumps({
        "forked": "torch" in sys.modules,
        "parent": os.getppid(),
        "leads a session": os.getsid(0) == os.getpid(),
        "cores": sorted(os.sched_getaffinity(0)),
        "variable": os.environ["GIVEN"],
        "read": [input(), os.read(int(sys.argv[1]), 9).decode()],
        "descriptors": len(os.listdir("/proc/self/fd")),
        "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
    }))
    sys.exit(7)
"""


@pytest.fixture(autouse=True, params=["forked", pytest.param("real", marks=pytest.mark.real_start)])
def forked(request):
    if request.param == "forked" and Hardware.detect().gpus:
        pytest.skip("nothing is forked on a machine with a GPU")
    return request.param == "forked"


def test_a_child_inherits_what_it_is_given_and_no_more(tmp_path, forked):
    environment = os.environ | Machine(tmp_path, 1).environment | {"GIVEN": "é"}
    (tmp_path / "file").write_text("kept")
    cores = os.sched_getaffinity(0)
    with (tmp_path / "file").open() as file:
        command = [sys.executable, "-c", REPORT, str(file.fileno())]
        options = {"env": environment, "pass_fds": [file.fileno()], "start_new_session": True}
        os.sched_setaffinity(0, [max(cores)])
        try:
            done = subprocess.run(command, input=b"typed\n", stdout=subprocess.PIPE, **options)
        finally:
            os.sched_setaffinity(0, cores)
    assert done.returncode == 7
    assert json.loads(done.stdout) == {
        "forked": forked,
        "parent": os.getpid(),
        "leads a session": True,
        "cores": [max(cores)],
        "variable": "é",
        "read": ["typed", "kept"],
        "descriptors": 5,  # the three streams, the file, and the listing's own
        "blocked": [],
    }


def test_an_error_is_printed_and_gives_status_1():
    done = run("serve")
    assert done.returncode == 1
    assert done.stderr.startswith("error: no model is named")


@pytest.mark.parametrize("variable", ["PYTHONHASHSEED", "HF_HUB_OFFLINE"])
def test_a_variable_that_is_read_early_gets_a_real_start(tmp_path, variable):
    environment = os.environ | Machine(tmp_path, 1).environment
    environment[variable] = "0" if os.environ.get(variable) == "1" else "1"
    assert subprocess.check_output([sys.executable, "-c", HAS_TORCH], env=environment) == b"False\n"


def test_nothing_outlives_a_killed_command(dense_model, forked):
    with router(dense_model) as server:
        assert [child.ppid() for child in server.children()] == [server.pid] * 2
        everything = psutil.Process(server.pid).children(recursive=True)
        assert len(everything) == 2 + forked
        server.process.kill()
        assert server.wait() == -signal.SIGKILL
        wait_for(lambda: all(map(gone, everything)), "its children to end")
