import json
import shutil
import subprocess
import sys

import huggingface_hub
import pytest

from disagg.errors import DisaggError
from disagg.hub import ModelFacts, fetch, read_facts
from tests.checkpoints import edit_config


@pytest.fixture
def hub(dense_model, tmp_path, monkeypatch):
    """A copy of a model that stands in for any download, and the patterns of each one asked for."""
    folder, requests = shutil.copytree(dense_model, tmp_path / "model"), []

    def download(model, allow_patterns):
        requests.append(allow_patterns)
        return str(folder)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return folder, requests


def test_a_folder_or_a_cached_model_costs_no_request(smollm, hub):
    folder, requests = hub
    assert fetch(str(folder)) == folder
    assert fetch("HuggingFaceTB/SmolLM2-135M-Instruct") == smollm
    assert not requests


def test_weights_are_downloaded_last_and_only_if_they_can_run(hub):
    folder, requests = hub

    def weights_asked_for():
        asked = [any("safetensors" in pattern for pattern in patterns) for patterns in requests]
        requests.clear()
        return asked

    assert fetch("some/model") == folder
    assert weights_asked_for() == [False, True]
    fetch("some/model", weights=False)
    assert weights_asked_for() == [False]
    edit_config(folder, model_type="bert")
    with pytest.raises(DisaggError, match="'bert' is not supported"):
        fetch("some/model")
    assert weights_asked_for() == [False]


@pytest.mark.parametrize("model", ["nobody/nothing", "a/b/c", "/no/such/folder", "not a name", "", __file__])
def test_an_unknown_model_is_one_line(model, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(DisaggError, match="folder") as raised:
        fetch(model)
    assert model in str(raised.value)
    assert "\n" not in str(raised.value)


def test_facts_come_from_both_configs(hybrid_model, tmp_path):
    shutil.copy(hybrid_model / "config.json", tmp_path)
    assert read_facts(tmp_path) == ModelFacts(512, 2048, (2,), {})
    generation = {"eos_token_id": [7, 2], "temperature": 0.6, "top_k": 20, "top_p": None, "max_new_tokens": 9}
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    edit_config(tmp_path, rope_parameters={"rope_type": "yarn", "factor": 4})
    assert read_facts(tmp_path) == ModelFacts(
        512, 8192, (7, 2), {"temperature": 0.6, "top_k": 20, "max_tokens": 9}
    )


def test_facts_need_neither_torch_nor_transformers(dense_model):
    script = "import sys, disagg.hub as hub; hub.read_facts(hub.fetch(sys.argv[1])); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, dense_model], text=True).split()
    assert "disagg.hub" in modules
    assert not {"torch", "transformers"} & set(modules)


def test_loading_a_model_needs_no_transformers(hybrid_model):
    load = "disagg.runner.Runner.load(sys.argv[1], max_model_len=16)"
    script = f"import sys, disagg.runner; {load}; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, hybrid_model], check=True)
