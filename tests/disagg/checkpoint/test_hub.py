"""Hugging Face's real client, against a hub of our own."""

import json
import shutil
import socket
import subprocess
import sys

import huggingface_hub
import pytest

from disagg.checkpoint.hub import fetch, resolve
from disagg.checkpoint.tensors import INDEX, weight_files
from disagg.errors import DisaggError
from tests.disagg.checkpoint.fake_hub import FakeHub, files_of

REPO = "owner/model"


def point_at(url, monkeypatch):
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", url)
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = FakeHub()
    point_at(hub.url, monkeypatch)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    yield hub
    hub.close()


@pytest.fixture
def files(dense_model):
    return files_of(dense_model)


def refusal(model, revision=None):
    with pytest.raises(DisaggError) as raised:
        resolve(model, revision).fetch_weights()
    assert "\n" not in str(raised.value)
    return str(raised.value)


def test_a_folder_is_taken_as_it_is(hub, dense_model):
    assert fetch(str(dense_model)) == dense_model


def test_a_cache_with_only_the_config_and_the_tokenizer_is_completed(hub, files):
    hub.publish(REPO, files)
    huggingface_hub.snapshot_download(REPO, allow_patterns=["config.json", "tokenizer*"])
    assert (fetch(REPO, weights=False) / "generation_config.json").exists()
    assert files_of(fetch(REPO)) == files
    assert sorted(hub.downloads) == sorted(files)


def test_a_later_commit_is_taken_and_a_revision_pins_an_earlier_one(hub, files):
    first = hub.publish(REPO, files)
    hub.publish(REPO, files, "v1")
    assert resolve(REPO).commit == first
    later = hub.publish(REPO, files | {"generation_config.json": b'{"eos_token_id": 9}'})
    assert [resolve(REPO, revision).commit for revision in (None, "v1", first)] == [later, first, first]
    assert "9" in (fetch(REPO) / "generation_config.json").read_text()


def test_a_commit_during_the_download_is_not_mixed_in(hub, files):
    hub.publish(REPO, files)
    hub.on_download = lambda _: hub.publish(REPO, dict.fromkeys(files, b"{}"))
    assert files_of(fetch(REPO)) == files


def test_a_mirror_that_names_a_commit_it_lacks_serves_the_one_it_holds(hub, files, monkeypatch):
    held = hub.publish(REPO, files)
    hub.announced = "f" * 40
    assert resolve(REPO).commit == held
    assert files_of(fetch(REPO)) == files
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert resolve(REPO).commit == held


@pytest.mark.parametrize("how", ["offline mode", "refusing", "silent"])
def test_a_cached_model_starts_without_the_hub(hub, files, monkeypatch, how):
    hub.publish(REPO, files)
    folder = fetch(REPO)
    shutil.rmtree(folder.parents[1] / "trees", ignore_errors=True)  # as transformers leaves a cache
    with socket.socket() as elsewhere:
        elsewhere.bind(("127.0.0.1", 0))
        if how == "silent":
            elsewhere.listen()
        point_at(f"http://127.0.0.1:{elsewhere.getsockname()[1]}", monkeypatch)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", how == "offline mode")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
        assert fetch(REPO) == folder


def test_the_index_says_which_files_to_fetch(hub, hybrid_model):
    files = files_of(hybrid_model)
    index = json.loads(files[INDEX])
    names = {
        old: f"layers-[{number}].safetensors" for number, old in enumerate(set(index["weight_map"].values()))
    }
    index["weight_map"] = {tensor: names[old] for tensor, old in index["weight_map"].items()}
    files = {names.get(name, name): data for name, data in files.items()} | {
        INDEX: json.dumps(index).encode()
    }
    hub.publish(REPO, files | {"consolidated.safetensors": b"another copy"})
    assert {path.name for path in weight_files(fetch(REPO))} == set(names.values())
    assert "consolidated.safetensors" not in hub.downloads


def test_weights_are_downloaded_last_and_only_if_they_can_run(hub, files):
    hub.publish(REPO, files)
    fetch(REPO, weights=False)
    hub.publish(REPO, files | {"config.json": b'{"model_type": "bert"}'})
    assert "'bert' is not supported" in refusal(REPO)
    hub.publish(REPO, files | {"hf_quant_config.json": b'{"quantization": {"quant_algo": "INT4_AWQ"}}'})
    assert "INT4_AWQ" in refusal(REPO)
    hub.publish(
        REPO, files | {"config.json": b'{"model_type": "qwen3", "layer_types": ["sliding_attention"]}'}
    )
    assert "sliding_attention" in refusal(REPO)
    assert "model.safetensors" not in hub.downloads


def test_each_refusal_gives_the_cause_and_what_to_do(hub, files, tmp_path):
    config = {"config.json": files["config.json"]}
    hub.publish(REPO, files)
    hub.publish("owner/gguf", {"model-Q4_K_M.gguf": b""})
    hub.publish("owner/gguf-with-config", config | {"model-Q4_K_M.gguf": b""})
    hub.publish("owner/pickled", config | {"pytorch_model.bin": b""})
    hub.publish("owner/adapter", {"adapter_model.safetensors": b""})
    hub.gated.add("owner/gated")
    (tmp_path / "model.gguf").touch()
    for model in ("owner/gguf", "owner/gguf-with-config", str(tmp_path), str(tmp_path / "model.gguf")):
        assert "GGUF, and only safetensors are read; name the model" in refusal(model)
    assert "pickled" in refusal("owner/pickled")
    assert "no config.json" in refusal("owner/adapter")
    assert "accept its terms" in refusal("owner/gated")
    assert "for a private one run `hf auth login`" in refusal("owner/private")
    assert "no branch, tag or commit 'v9'" in refusal(REPO, "v9")


@pytest.mark.parametrize("model", ["nobody/nothing", "a/b/c", "/no/such/folder", "not a name", "", __file__])
def test_an_unknown_model_is_one_line(model, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert "folder" in refusal(model)
    assert model in refusal(model)


def test_loading_a_model_needs_no_transformers(hybrid_model):
    load = "disagg.runner.load_runner(sys.argv[1], max_model_len=16)"
    script = f"import sys, disagg.runner; {load}; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, hybrid_model], check=True)
