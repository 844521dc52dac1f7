"""Gemma 4's options, spellings and cache, against transformers in fp32."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from disagg.checkpoint.config import Config
from disagg.errors import DisaggError
from disagg.kernels.native import instruction_sets
from disagg.models.outline import outline
from tests.checkpoints import FAMILIES, edit_config, make_checkpoint, reference_logits
from tests.disagg.kernels.batches import make_batch
from tests.disagg.models.driving import TOKENS, forced_logits, pages_of, start, window_pages_of
from tests.disagg.models.test_families import EXACT, TORCH, error
from tests.quantizing import quantize

SLIDING, FULL = "sliding_attention", "full_attention"


def rope(**full):
    own = FAMILIES["gemma4"][1]["rope_parameters"]
    return {"rope_parameters": own | {FULL: own[FULL] | full}}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma4", {"published": False, "tie_word_embeddings": True, "attention_bias": True}),
        ("gemma4", {"rope_parameters": None, "final_logit_softcapping": None, "rms_norm_eps": 0.01}),
        ("gemma4", {"hidden_size_per_layer_input": 0, "num_global_key_value_heads": 1} | rope(factor=2.0)),
        ("gemma4_moe", {"published": False, "layer_types": [SLIDING] * 2} | rope(rope_type="default")),
        ("gemma4_moe", {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 512}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else value,
)
def test_options_and_spellings_match_transformers(tmp_path, family, options):
    folder = make_checkpoint(family, tmp_path, **options)
    assert Config(folder).unknown == []
    assert error(forced_logits(start(folder, dtype="float32")), folder) < EXACT[2]


def test_the_unified_model_type_matches_transformers(tmp_path, monkeypatch):
    options = FAMILIES["gemma4"][1] | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    options = {name: value for name, value in options.items() if "per_layer_input" not in name}
    monkeypatch.setitem(FAMILIES, "gemma4", ("gemma4_unified_text", options))
    folder = make_checkpoint("gemma4", tmp_path, published=False)
    assert error(forced_logits(start(folder, dtype="float32")), folder) < EXACT[2]


def test_a_layer_that_shares_k_and_v_caches_nothing(checkpoint):
    assert sum(part.num_layers for part in outline(Config(checkpoint("gemma4"))).layout.parts) == 3


@pytest.mark.parametrize(
    "mistake",
    [{"sliding_window": 23}, {"final_logit_softcapping": None}, rope(partial_rotary_factor=0.125)],
    ids=lambda mistake: next(iter(mistake)),
)
def test_a_small_mistake_fails_the_comparison(checkpoint, tmp_path, mistake):
    folder = shutil.copytree(checkpoint("gemma4"), tmp_path / "model")
    edit_config(folder, **mistake)
    assert error(forced_logits(start(folder, dtype="float32")), checkpoint("gemma4")) > TORCH[2]


@pytest.mark.skipif(not instruction_sets(), reason="the native kernels were not built")
def test_layers_that_share_compute_only_the_wanted_rows_with_the_same_bits(checkpoint, monkeypatch):
    runner = start(checkpoint("gemma4"), kernels="native")
    tables = {"tables": [*map(pages_of, (1, 2))], "windows": {24: [*map(window_pages_of, (1, 2))]}}
    batch, rows = make_batch([(0, 50), (0, 11)], tokens=TOKENS, **tables), torch.tensor([3, 49, 60])
    every_row, attention, counts = runner.model.forward(batch), runner.kernels.attention, []
    monkeypatch.setattr(
        runner.kernels, "attention", lambda q, *rest: counts.append(len(q)) or attention(q, *rest)
    )
    assert torch.equal(runner.model.forward(batch, rows.int()), every_row[rows])
    assert counts == [61, 61, 61, 3, 3]


def test_nvfp4_experts_with_a_module_each_are_read(tmp_path):
    """NVIDIA's checkpoints have this layout, which transformers does not read."""
    folder = make_checkpoint("gemma4_moe", tmp_path / "source", moe_intermediate_size=32)
    expected, tensors = reference_logits(folder, TOKENS), load_file(folder / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        prefix, _, last = name.rpartition(".")
        parts = last.split("_")[:-1]
        for expert, matrix in enumerate(tensors.pop(name)):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                tensors[f"{prefix}.{expert}.{part}_proj.weight"] = rows.clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert (forced_logits(start(folder, dtype="float32")) - expected).abs().max() < EXACT[2]

    packed, plain = (
        forced_logits(start(each, dtype="float32")) for each in quantize(folder, "modelopt-mixed", tmp_path)
    )
    assert (packed - plain).abs().max() < EXACT[2]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"hidden_activation": "relu"}, "hidden_activation"),
        ({"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ({"final_logit_softcapping": -1}, "final_logit_softcapping must be a positive"),
        ({"num_kv_shared_layers": 4}, "leaves no full_attention"),
        ({"num_kv_shared_layers": 9}, "num_kv_shared_layers"),
        ({"vocab_size_per_layer_input": 256}, "vocab_size_per_layer_input"),
        ({"per_layer_config": {"1": {"head_dim": 32}}}, "per_layer_config"),
        ({"per_layer_config": {layer: {"intermediate_size": 8} for layer in "14"}}, "per_layer_config"),
        ({"per_layer_config": [1]}, "per_layer_config"),
        ({"enable_moe_block": True}, "lacks num_experts"),
        (rope(rope_type="yarn"), "rope_type"),
        (rope(partial_rotary_factor=2), "partial_rotary_factor"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(checkpoint, tmp_path, options, named):
    shutil.copy(checkpoint("gemma4") / "config.json", tmp_path)
    edit_config(tmp_path, **options)
    with pytest.raises(DisaggError, match=named):
        outline(Config(tmp_path))


@pytest.mark.parametrize("family", ["gemma4", "gemma4_moe", None])
def test_the_publishers_config_has_the_identity_of_the_one_that_transformers_saves(
    checkpoint, tmp_path, family
):
    sparse = json.dumps({"model_type": "gemma4_text"})
    (tmp_path / "config.json").write_text(
        (checkpoint(family) / "config.json").read_text() if family else sparse
    )
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path / "saved")
    assert Config(tmp_path).computation() == Config(tmp_path / "saved").computation()
