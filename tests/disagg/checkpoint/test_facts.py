"""What is known of a model without loading it: its end tokens and its identity."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from disagg.checkpoint.config import Config
from disagg.checkpoint.facts import ModelFacts, read_facts
from disagg.checkpoint.hub import resolve
from disagg.checkpoint.identity import hash_weights, identify
from disagg.checkpoint.tensors import INDEX
from disagg.errors import DisaggError
from disagg.settings.options import EngineOptions
from disagg.settings.specs import WorkerSpec
from disagg.text import Tokenizer
from disagg.worker.files import ModelFiles
from tests.checkpoints import END_OF_TEXT, EOS, FAMILIES, edit_config, make_checkpoint


@pytest.fixture
def folder(dense_model, tmp_path):
    return shutil.copytree(dense_model, tmp_path / "model")


def test_facts_come_from_the_tokenizer_and_both_configs(hybrid_model, tmp_path):
    shutil.copy(hybrid_model / "config.json", tmp_path)
    eos = [Tokenizer.load(hybrid_model).eos_id]
    assert read_facts(resolve(str(tmp_path)), eos) == ModelFacts(512, 2048, (END_OF_TEXT, EOS), {})
    generation = {"eos_token_id": [7, 2], "temperature": 0.6, "top_k": 20, "top_p": None, "max_new_tokens": 9}
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    edit_config(tmp_path, rope_parameters={"rope_type": "yarn", "factor": 4})
    outer = json.loads((tmp_path / "config.json").read_text()) | {"eos_token_id": [8, 512]}
    (tmp_path / "config.json").write_text(json.dumps(outer))
    assert read_facts(resolve(str(tmp_path)), eos) == ModelFacts(
        512, 8192, (7, 2, 8, 0), {"temperature": 0.6, "top_k": 20, "max_tokens": 9}
    )


def test_facts_need_neither_torch_nor_transformers(dense_model):
    script = (
        "import sys; from disagg.checkpoint import facts, hub, identity; found = hub.resolve(sys.argv[1]);"
        "facts.read_facts(found); identity.identify(found, identity.hash_weights(found.folder));"
        "print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script, dense_model], text=True).split()
    assert "disagg.checkpoint.hub" in modules
    assert not {"torch", "transformers"} & set(modules)


def test_an_unknown_option_warns(folder, smollm, caplog):
    read_facts(resolve(str(smollm)))
    assert not caplog.records
    edit_config(
        folder, embedding_multiplier=2, rope_scaling={"type": "yarn", "factor": 2, "attn_factor": 0.9}
    )
    read_facts(resolve(str(folder)))
    assert "['attn_factor', 'embedding_multiplier']" in caplog.text


@pytest.mark.parametrize("family", FAMILIES)
def test_both_spellings_of_a_config_are_known_and_have_one_identity(checkpoint, tmp_path, family):
    published, saved = Config(checkpoint(family)), Config(make_checkpoint(family, tmp_path, published=False))
    assert published.unknown == saved.unknown == []
    assert published.computation() == saved.computation()


def test_an_identity_follows_content_and_not_place(folder, dense_model):
    def flat(folder):
        identity = identify(resolve(str(folder)), hash_weights(folder))
        return identity.config | {"tokenizer": identity.tokenizer, "weights": identity.weights}

    def changed():
        ours, theirs = flat(dense_model), flat(folder)
        return {name for name in ours | theirs if ours.get(name) != theirs.get(name)}

    edit_config(folder, transformers_version="0", _name_or_path="elsewhere", rope_theta=5000, head_dim=None)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["merges"] = [" ".join(merge) for merge in tokenizer["model"]["merges"]]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer, sort_keys=True))
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    for name, tensor in tensors.items():
        save_file({name: tensor}, folder / name)
    (folder / INDEX).write_text(json.dumps({"weight_map": {name: name for name in tensors}}))
    assert changed() == set()

    edit_config(folder, rope_theta=777, attention_bias=True)
    assert changed() == {"rope_theta", "attention_bias"}
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert changed() == {"rope_theta", "attention_bias", "tokenizer"}


def test_any_one_bit_of_the_weights_changes_their_digest(tmp_path):
    table = torch.zeros(3 << 20, dtype=torch.uint8)
    digests = set()
    for place in (None, 0, 2049, (1 << 20) - 1, 1 << 20, len(table) - 1):
        changed = table.clone() if place is None else table.index_fill(0, torch.tensor(place), 1)
        save_file({"table": changed, "other": table[:8].clone()}, tmp_path / "model.safetensors")
        digests.add(hash_weights(tmp_path))
    assert len(digests) == 6


def test_the_digest_is_the_one_that_stored_folders_have(tmp_path):
    save_file({"b": torch.arange(6.0).view(2, 3), "a": torch.arange(3)}, tmp_path / "model.safetensors")
    assert hash_weights(tmp_path) == "a3ba9bad24a46b044d39ec805066f9c6"


def test_weights_that_are_replaced_while_they_load_are_not_served(folder, tmp_path):
    files = ModelFiles(WorkerSpec(id="", role="decode", model=str(folder), options=EngineOptions()))
    assert files.identity(None).weights == hash_weights(folder)
    (make_checkpoint("llama", tmp_path / "new", seed=1) / "model.safetensors").rename(
        folder / "model.safetensors"
    )
    with pytest.raises(DisaggError, match="replaced while they were being loaded"):
        files.identity(None)
