"""How tests start processes, and the models that they share. Treat the models' folders as read-only."""

import functools
import gc
import multiprocessing
import os
import signal

import pytest

from disagg.checkpoint.hub import fetch
from disagg.launcher.hardware import Hardware
from tests.checkpoints import make_checkpoint
from tests.forking import client

_HAS_GPUS = bool(Hardware.detect().gpus)
if not _HAS_GPUS:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it once, and transformers may import Triton early

# The tests' processes share a few cores, where a thread that spins only delays the one that it waits for.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# multiprocessing has one fork server, so one list names what all its users need. A missing module is skipped.
multiprocessing.set_forkserver_preload(
    ["tests.e2e.rigged", "disagg.runner.graph", "tests.transfer.peers", "transfer.groups", "nixl_cu13"]
)
_FORKS = client.Forks(os.environ)


def pytest_configure():
    client.install(_FORKS)
    # A shell starts its background jobs with SIGINT ignored, and children would inherit that.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_unconfigure():
    _FORKS.close()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Chooses how the test and its fixtures start processes. tests/compat stands for a user's program."""
    is_real = item.get_closest_marker("real_start") or item.path.parent.name == "compat"
    _FORKS.enabled = not (is_real or _HAS_GPUS)


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Keeps the garbage collector from walking the millions of objects of torch and transformers again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def state_home(tmp_path_factory):
    """The commands that tests start keep their default cluster key here, and not in the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint(family) is the folder of a tiny random model of `checkpoints.FAMILIES`, made once."""
    return functools.cache(lambda family: make_checkpoint(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def dense_model(checkpoint):
    return checkpoint("llama")


@pytest.fixture(scope="session")
def hybrid_model(checkpoint):
    return checkpoint("qwen3_5")


@pytest.fixture(scope="session")
def mamba_model(checkpoint):
    return checkpoint("nemotron_h")


@pytest.fixture(scope="session")
def smollm():
    return fetch("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def smolvlm_files():
    """SmolVLM's folder, perhaps without its weights."""
    return fetch("HuggingFaceTB/SmolVLM-256M-Instruct", weights=False)
