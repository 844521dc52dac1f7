"""The default proposer: mtp on a GPU where every worker can have the layer, and otherwise ngram."""

import json
import logging
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from disagg.checkpoint import hub
from disagg.checkpoint.config import Config
from disagg.checkpoint.tensors import INDEX, SINGLE, stored_tensors, weight_files
from disagg.settings.options import EngineOptions
from disagg.settings.specs import WorkerSpec
from disagg.worker import proposer
from disagg.worker.files import ModelFiles, fetch_for
from disagg.worker.rehearsal import worker_outline
from disagg.worker.sizing import room_on_card, weight_bytes
from tests.checkpoints import edit_config, make_checkpoint
from tests.quantizing import SIZES, quantize

GIB = 1 << 30


def worker(folder, role="decode", tp=1, gpus=True, **options):
    options = EngineOptions(**options)
    return WorkerSpec(id=role, role=role, model=str(folder), options=options, tp=tp, gpus=["0"] * tp * gpus)


def method(spec, card_bytes=80 * GIB):
    speculation = proposer.settle(spec, card_bytes).options.speculation()
    return speculation and speculation.method


def test_the_fallback_to_the_torch_kernels_has_no_default(dense_model, monkeypatch):
    monkeypatch.setattr("disagg.kernels.load.instruction_sets", list)
    assert method(worker(dense_model, gpus=False)) is None


def edit_tensors(source, folder, edit):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    for path in weight_files(folder):
        save_file(edit({name: tensor.clone() for name, tensor in load_file(path).items()}), path)
    return folder


def without_weights(source, folder, names=None):
    """Returns a copy of the config, with an index that lists `names` if there are any."""
    shutil.copy(source / "config.json", folder)
    if names:
        (folder / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(names, SINGLE)}))
    return folder


@pytest.mark.parametrize(
    ("family", "options", "expected"),
    [
        ("qwen3_5", {}, "mtp"),
        ("qwen3_next", {"tp": 2}, "mtp"),
        ("qwen3_5_moe", {"load_format": "dummy"}, "mtp"),
        ("llama", {}, "ngram"),
        ("nemotron_h_moe", {}, "ngram"),
        ("qwen3_5", {"gpus": False}, "ngram"),
        ("qwen3_5", {"kernels": "torch"}, None),
        ("qwen3_5", {"speculative_config": "off"}, None),
        ("qwen3_5", {"speculative_config": {"method": "ngram"}}, "ngram"),
    ],
)
def test_the_default_follows_the_kernels_and_the_checkpoint(checkpoint, family, options, expected):
    assert method(worker(checkpoint(family), **options)) == expected


def test_nemotron_3_has_the_layer_by_default(tmp_path):
    assert method(worker(make_checkpoint("nemotron_h_moe", tmp_path, num_nextn_predict_layers=1))) == "mtp"


def test_a_worker_is_sized_for_its_default_and_names_it(hybrid_model, caplog):
    with caplog.at_level(logging.INFO):
        files, off = ModelFiles(worker(hybrid_model)), worker(hybrid_model, speculative_config="off")
    assert "speculative decoding: mtp" in caplog.text
    assert weight_bytes(files.spec, files.config) > weight_bytes(off, files.config)
    assert worker_outline(files.spec).layout.page_bytes == 2 * worker_outline(off).layout.page_bytes


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (
            lambda every: {name: t for name, t in every.items() if "mtp" not in name},
            "has no prediction layer",
        ),
        (lambda every: {name: t for name, t in every.items() if "mtp.fc" not in name}, "lack mtp.fc.weight"),
        (
            lambda every: {
                name: t.to(torch.int8) if "mtp.layers.0.mlp.experts" in name else t
                for name, t in every.items()
            },
            "declares no quantization",
        ),
    ],
    ids=["dropped", "incomplete", "unreadable"],
)
def test_a_copy_whose_layer_cannot_be_loaded_gets_ngram(checkpoint, tmp_path, caplog, edit, cause):
    folder = edit_tensors(checkpoint("qwen3_next"), tmp_path, edit)
    with caplog.at_level(logging.INFO):
        assert method(worker(folder)) == "ngram"
    assert cause in caplog.text


def test_a_quantized_layer_is_the_default_too(tmp_path):
    source = make_checkpoint("qwen3_next", tmp_path / "source", **SIZES["qwen3_next"])
    assert method(worker(quantize(source, "block-fp8", tmp_path, prediction_layer=True)[0])) == "mtp"


@pytest.mark.parametrize(
    ("declared", "listed", "expected"),
    [(1, None, "mtp"), (0, None, "ngram"), (1, "model.", "ngram"), (0, "", "mtp")],
)
def test_without_weights_the_index_decides_or_else_the_config(
    hybrid_model, tmp_path, declared, listed, expected
):
    names = (
        None if listed is None else [name for name in stored_tensors(hybrid_model) if name.startswith(listed)]
    )
    edit_config(without_weights(hybrid_model, tmp_path, names), mtp_num_hidden_layers=declared)
    assert method(worker(tmp_path)) == expected


def test_a_dry_run_downloads_only_the_index(hybrid_model, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(hub, "_download", lambda name, commit, patterns, *_: asked.extend(patterns))
    checkpoint = hub.Checkpoint("owner/model", without_weights(hybrid_model, tmp_path), commit="0" * 40)
    fetch_for([worker("owner/model")], checkpoint, download=False)
    assert asked == [INDEX]


def card_with_room(spec, layers):
    """Returns the size of a card that leaves the cache `layers` times the prediction layer's bytes."""
    config = Config(spec_folder := hub.resolve(spec.model).folder)
    with_layer = weight_bytes(worker(spec_folder, speculative_config={"method": "mtp"}), config)
    room = layers * (with_layer - weight_bytes(spec, config))
    return (room - room_on_card(spec, config, 0)) / spec.options.gpu_memory_utilization


@pytest.mark.parametrize(
    ("layers", "options", "expected"),
    [
        (-1, {}, "ngram"),
        (1.9, {}, "ngram"),
        (2.1, {}, "mtp"),
        (3, {"kv_cache_memory_bytes": "1M"}, "ngram"),
        (3, {"num_pages": 1000}, "ngram"),
        (3, {"max_model_len": 2048}, "ngram"),
    ],
)
def test_the_layer_must_leave_room_for_the_cache(hybrid_model, layers, options, expected):
    spec = worker(hybrid_model, **options)
    assert method(spec, card_with_room(spec, layers)) == expected


def test_a_server_has_the_layer_only_if_it_fits_every_worker(hybrid_model):
    specs, checkpoint = (
        [worker(hybrid_model, "prefill"), worker(hybrid_model, tp=2)],
        hub.resolve(str(hybrid_model)),
    )
    tight = card_with_room(specs[0], 1)
    assert [method(spec, tight) for spec in specs] == ["ngram", "mtp"]
    assert [method(spec, tight) for spec in proposer.agree(specs, checkpoint, tight)] == ["ngram", "ngram"]
    assert proposer.agree(specs, checkpoint, 80 * GIB) == specs


@pytest.mark.parametrize(
    ("prefill", "expected"),
    [
        ({"speculative_config": "off"}, [None, "ngram"]),
        ({"kernels": "torch"}, [None, "ngram"]),
        ({"speculative_config": {"method": "mtp"}}, ["mtp", "mtp"]),
    ],
)
def test_a_role_with_the_default_follows_the_other(hybrid_model, prefill, expected):
    specs = [worker(hybrid_model, "prefill", **prefill), worker(hybrid_model)]
    assert [*map(method, proposer.agree(specs, hub.resolve(str(hybrid_model)), 80 * GIB))] == expected


def test_a_running_server_may_have_either_layout(hybrid_model):
    spec = worker(hybrid_model)
    assert len({worker_outline(each).layout for each in proposer.outcomes(spec)}) == 2
    assert proposer.outcomes(on_cpu := replace(spec, gpus=[])) == [on_cpu]
