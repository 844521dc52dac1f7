"""Qwen4: its options, the parts of its cache, and its n-gram tables."""

import json
import queue
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from disagg.checkpoint.config import Config
from disagg.checkpoint.tensors import stored_tensors
from disagg.errors import DisaggError
from disagg.kernels.native import instruction_sets
from disagg.models.outline import outline
from disagg.models.weights import DummyWeights
from disagg.protocol.step import Step
from disagg.settings.options import EngineOptions
from disagg.settings.specs import WorkerSpec
from disagg.worker import sizing
from disagg.worker.rank import Stepper
from tests.checkpoints import END_OF_TEXT, edit_config, make_checkpoint, reference_logits
from tests.disagg.models.driving import TOKENS, forced_logits, start, work
from tests.disagg.models.test_outline import their_weights

GIB = 1 << 30
TABLE = "model.layers.0.ple.ple_embedding"
# Texts end at the start, twice in a row, on both sides of a chunk's edge, and within the decoded tokens.
WITH_ENDS = [END_OF_TEXT if at in (0, 9, 10, 13, 36, 39, 56) else token for at, token in enumerate(TOKENS)]


def error(runner, folder, tokens=TOKENS, **how):
    return (forced_logits(runner, tokens, **how) - reference_logits(folder, tokens)).abs().max().item()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen4", {"published": False, "hc_count": 2, "attention_bias": True, "tie_word_embeddings": True}),
        ("qwen4_moe", {}),
        ("qwen4_moe", {"published": False, "norm_topk_prob": False, "output_gate_type": None, "seed": 5}),
        ("qwen4_moe", {"ngram_size": 2, "ple_conv_kernel_size": 2, "ple_layer_ids": [3]}),
        ("qwen4_moe", {"ngram_size": 5, "eos_token_id": [TOKENS[20], END_OF_TEXT], "rms_norm_eps": 0.1}),
        ("qwen4_moe", {"ple_layer_ids": None}),
    ],
    ids=str,
)
def test_options_and_ends_of_texts_match_transformers(tmp_path, family, options):
    folder = make_checkpoint(family, tmp_path, **options)
    assert error(start(folder, dtype="float32"), folder, WITH_ENDS) < 2e-4


def test_the_experimental_type_matches_transformers(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen4_moe"), tmp_path / "model")
    (folder / "config.json").write_text(
        (folder / "config.json").read_text().replace("qwen4_moe", "qwen4_exp")
    )
    assert Config(folder).model_type == "qwen4_exp"
    assert error(start(folder, dtype="float32"), folder) < 2e-4


@pytest.mark.parametrize("kind", ["indexed_attention", "qwen_sparse_attention"])
def test_each_name_that_transformers_has_saved_for_a_sparse_layer_is_read(checkpoint, kind):
    folder = checkpoint("qwen4_moe")
    saved = json.loads((folder / "config.json").read_text())
    saved["text_config"]["layer_types"][1] = kind
    assert Config(folder, saved).computation() == Config(folder).computation()


@pytest.mark.parametrize("family", ["qwen4", "qwen4_moe"])
def test_any_lost_part_of_the_cache_fails_the_comparison(checkpoint, family):
    runner = start(checkpoint(family), dtype="float32")
    for part in (
        part for block in runner.model.stack.blocks for layer in block.cached for part in layer.parts
    ):
        assert error(runner, checkpoint(family), chunks=(23, 8, 8, 22), between=part.tensor.zero_) > 0.3, (
            part.name
        )


@pytest.fixture
def default_config(tmp_path):
    def write(model_type, **options):
        transformers.AutoConfig.for_model(model_type, text_config=options).save_pretrained(tmp_path)
        return Config(tmp_path)

    return write


NGRAMS = {"ple_layer_ids": [2], "ple_embed_dim": 2560, "eos_token_id": 248044}  # a table of 95 GiB
INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256}
INDEXER |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}


@pytest.mark.parametrize(
    ("model_type", "options"), [("qwen4", {}), ("qwen4_moe", {}), ("qwen4_exp", NGRAMS | INDEXER)]
)
def test_a_default_config_has_the_weights_of_transformers(default_config, model_type, options):
    config = default_config(model_type, **options)
    assert config.unknown == []
    assert outline(config).weights == their_weights(config.folder)


def test_a_table_takes_no_memory_of_a_worker_and_no_time_of_a_step(default_config):
    spec = WorkerSpec(id="", role="decode", model="", options=EngineOptions())
    plain, with_table = default_config("qwen4_moe"), default_config("qwen4_moe", **NGRAMS)
    projections = 5 * 2048 * 2560
    assert outline(with_table).weights - outline(plain).weights > 47 * GIB
    assert outline(with_table).token_products - outline(plain).token_products == projections
    assert sizing.weight_bytes(spec, with_table) - sizing.weight_bytes(spec, plain) == 2 * projections


def test_every_rank_is_charged_for_the_mixers_the_indexers_the_routers_and_the_tower(default_config):
    config = default_config("qwen4_moe")
    whole = [each for each in outline(config).matrices if "_mix_" in each.name or "_inject_" in each.name]
    whole += [each for each in outline(config).matrices if ".indexer." in each.name]
    whole += [each for each in outline(config).matrices if each.name.endswith("gate")]
    whole += [each for each in outline(config).matrices if ".visual." in each.name]
    one, four = (WorkerSpec(id="", role="decode", model="", tp=tp, options=EngineOptions()) for tp in (1, 4))
    added = sizing.weight_bytes(four, config) - sizing.weight_bytes(one, config)
    assert added == 3 * 2 * sum(each.elements for each in whole) > GIB


def test_a_gpus_table_must_fit_the_hosts_memory(default_config, monkeypatch):
    config = default_config("qwen4_moe", **NGRAMS)
    spec = WorkerSpec(id="", role="decode", model="", options=EngineOptions(), gpus=["0"])
    monkeypatch.setattr(sizing, "card_sizes", lambda: [180 * GIB])
    monkeypatch.setattr(sizing, "memory_limit", lambda: 128 * GIB)
    sizing.check_fits_largest_card(spec, config)
    monkeypatch.setattr(sizing, "memory_limit", lambda: 64 * GIB)
    with pytest.raises(DisaggError, match=r"n-gram tables take 95\.4 GiB of host memory"):
        sizing.check_fits_largest_card(spec, config)


def test_a_dummy_table_has_all_its_rows_in_little_memory():
    table = DummyWeights().host_table("table", 320_001_536, 160)
    assert sum(map(len, table.shards)) == 320_001_536
    assert sum(region.nbytes for region in table.regions) < 32 << 20
    assert len(set(table.addresses())) == 1


@pytest.mark.skipif(not instruction_sets(), reason="the native kernels were not built")
def test_a_table_is_read_from_one_shared_mapping_of_each_file(checkpoint, tmp_path):
    runner = start(shutil.copytree(checkpoint("qwen4_moe"), tmp_path / "model"), kernels="native")
    mappings = [
        line.split() for line in Path("/proc/self/maps").read_text().splitlines() if str(tmp_path) in line
    ]
    assert [fields[1] for fields in mappings] == ["r--s"] * 4  # two tables, each in both files
    spans = [range(*(int(edge, 16) for edge in fields[0].split("-"))) for fields in mappings]
    for address in runner.model.stack.blocks[0].embedding.table.rows.addresses():
        assert any(address in span for span in spans)


def worker_step(runner):
    """Returns what a worker gets from a step: its outputs, or the error that ends the worker."""
    results = queue.SimpleQueue()
    rank = SimpleNamespace(runner=runner, prepare_pool=lambda step: None)
    stepper = Stepper(rank, lambda outputs, *_: results.put(outputs), results.put)
    stepper.submit(Step([work(1, TOKENS, samples=[0])]), [])
    stepper.close()
    [result] = [results.get() for _ in range(results.qsize())]
    return result


def test_a_write_to_a_tables_file_ends_the_worker_before_it_sends_a_token(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen4_moe"), tmp_path / "model")
    runner = start(folder, kernels="torch")
    assert len(worker_step(runner)) == 1
    shard = stored_tensors(folder)[f"{TABLE}.ngram_embedding.shard_0.weight"]
    with shard.path.open("r+b") as file:
        file.seek(shard.start)
        file.write(bytes(shard.end - shard.start))
    ended = worker_step(runner)
    assert isinstance(ended, DisaggError)
    assert str(ended).startswith(f"{shard.path} was changed")


@pytest.mark.parametrize("family", ["qwen4", "qwen4_moe"])
def test_files_may_be_replaced_and_without_a_table_overwritten(checkpoint, tmp_path, family):
    folder = shutil.copytree(checkpoint(family), tmp_path / "model")
    runner = start(folder, kernels="torch")
    [before] = worker_step(runner)
    for path in [*folder.glob("*.safetensors")]:
        if family == "qwen4_moe":
            path.unlink()
        path.write_bytes(b"other weights")
    assert worker_step(runner) == [before]


def test_an_fp8_table_gives_the_logits_of_its_scaled_values(checkpoint, tmp_path):
    def convert(name, change):
        folder = shutil.copytree(checkpoint("qwen4_moe"), tmp_path / name)
        for path in folder.glob("*.safetensors"):
            tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
            for key in [key for key in tensors if ".shard_" in key]:
                tensors[key] = change((tensors[key] * 8).to(torch.float8_e4m3fn))
                if tensors[key].itemsize == 1 and ".shard_0." in key:
                    tensors[key.replace("shard_0.weight", "weight_scale")] = torch.tensor([0.125]).bfloat16()
            save_file(tensors, path, {"format": "pt"})
        return folder

    narrow, wide = convert("narrow", torch.clone), convert("wide", lambda codes: codes.bfloat16() / 8)
    assert error(start(narrow, dtype="float32"), wide) < 2e-4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ple_layer_ids": [0]}, "ple_layer_ids must list layers from 1 to 3"),
        ({"ple_layer_ids": 1}, "ple_layer_ids must list layers"),
        ({"eos_token_id": None}, "need a token as eos_token_id"),
        ({"ngram_size": 1}, "ngram_size must be at least 2"),
        ({"ple_embed_dim": 42}, r"4 n-gram heads do not divide ple_embed_dim \(42\)"),
        ({"ple_embed_dim": 44}, r"shard_0.weight has shape \[180, 10\], but config.json implies \[180, 11\]"),
        ({"ngram_vocab_size_base": 300}, "ngram_heads_vocab_sizes are not the"),
        ({"ple_conv_kernel_size": 1}, "ple_conv_kernel_size=1 is not implemented"),
        ({"ple_embedding_dtype": "nvfp4"}, 'ple_embedding_dtype="nvfp4" is not implemented'),
        ({"output_gate_type": "tanh"}, 'output_gate_type="tanh" is not implemented'),
    ],
    ids=str,
)
def test_a_bad_config_is_refused_by_name(checkpoint, tmp_path, options, message):
    folder = shutil.copytree(checkpoint("qwen4_moe"), tmp_path / "model")
    edit_config(folder, **options)
    with pytest.raises(DisaggError, match=message):
        start(folder, kernels="torch")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("ngram_embedding.shard_3.weight", None, "ends with .*shard_2.weight, 356 rows short"),
        ("ngram_embedding.shard_0.weight", None, "lack .*shard_0.weight"),
        ("ngram_embedding.shard_1.weight", lambda t: t[1:].clone(), r"has shape \[179, 10\]"),
        ("ngram_embedding.shard_1.weight", lambda t: t.half(), "is F16"),
        ("layer_multipliers", torch.neg, "layer_multipliers must be from 1 to"),
        ("layer_multipliers", None, "lack .*layer_multipliers"),
    ],
)
def test_a_bad_table_is_refused_by_name(checkpoint, tmp_path, name, change, message):
    folder = shutil.copytree(checkpoint("qwen4_moe"), tmp_path / "model")
    name = f"{TABLE}.{name}".replace("model.", "model.language_model.", 1)
    path = folder / json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][name]
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    tensor = tensors.pop(name)
    if change:
        tensors[name] = change(tensor)
    save_file(tensors, path)
    with pytest.raises(DisaggError, match=message):
        start(folder, kernels="torch")
