"""The models that tests share. Treat their folders as read-only."""

import functools
import os

import pytest

from disagg.checkpoint.hub import fetch
from disagg.launcher.hardware import Hardware
from tests.checkpoints import make_checkpoint

if not Hardware.detect().gpus:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it once, and transformers may import Triton early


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
