"""What a rank refuses before it changes anything."""

import contextlib
import os
import shutil

import pytest

from disagg.bundles import Shelf
from disagg.errors import DisaggError
from disagg.protocol.desired import DesiredState
from disagg.settings.options import EngineOptions
from disagg.settings.specs import WorkerSpec
from disagg.worker import rank_state
from disagg.worker.rank import Rank
from disagg.worker.rank_state import RankState
from tests.updates import tensors_of, trained, write_tensors


@pytest.fixture
def folder(dense_model, tmp_path):
    return shutil.copytree(dense_model, tmp_path / "model")


@pytest.fixture
def state(folder):
    spec = WorkerSpec(id="", role="decode", model=str(folder), options=EngineOptions(max_model_len=128))
    rank = Rank(spec, 0, store := os.memfd_create("ranks"))
    rank.open(8, 0)
    yield RankState(spec, rank)
    rank.exchange.endpoint.close()
    os.close(store)


def test_new_weights_and_waking_need_memory(state, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(rank_state, "memory_available", lambda: 1000)
    with contextlib.closing(Shelf("tcp://127.0.0.1:1", b"")) as shelf:
        weights = shelf.stage_weights(str(trained(folder, tmp_path / "new")), None)
        with pytest.raises(DisaggError, match=r"loading new weights needs .* this machine has 0 MiB free"):
            state.prepare(DesiredState(weights=weights))
        state.prepare(asleep := DesiredState(weights=weights, sleep_level=2))
        state.apply(asleep)
        with pytest.raises(DisaggError, match="waking up needs"):
            state.prepare(DesiredState(weights=weights))


def test_a_rank_on_other_files_takes_only_an_update_with_every_tensor(state, folder, tmp_path):
    tensors = tensors_of(folder)
    norm = {"model.norm.weight": tensors.pop("model.norm.weight")}
    with contextlib.closing(Shelf("tcp://127.0.0.1:1", b"")) as shelf:
        partial = shelf.stage_weights(str(write_tensors(tensors, tmp_path / "most")), None)
        with pytest.raises(DisaggError, match=r"no update has brought model\.norm\.weight"):
            state.prepare(DesiredState(weights=partial), whole=True)
        whole = shelf.stage_weights(str(write_tensors(norm, tmp_path / "rest")), partial)
        state.prepare(DesiredState(weights=whole), whole=True)


def test_weights_that_could_not_be_restored_are_not_freed(state, folder):
    os.truncate(folder / "model.safetensors", 100)
    state.prepare(DesiredState(sleep_level=1))
    with pytest.raises(DisaggError, match="has been overwritten"):
        state.prepare(DesiredState(sleep_level=2))
