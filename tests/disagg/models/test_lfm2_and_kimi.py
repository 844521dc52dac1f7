"""What is particular to LFM2 and Kimi Linear: their configs, their tensors' names and their caches."""

import json
import shutil

import pytest
import transformers

from disagg.checkpoint.config import Config
from disagg.errors import DisaggError
from disagg.models.outline import outline
from tests.checkpoints import edit_config, make_checkpoint
from tests.disagg.models.driving import forced_logits, start
from tests.disagg.models.test_families import EXACT, TORCH, error


@pytest.mark.parametrize(("family", "states"), [("lfm2", 2), ("lfm2_moe", 2), ("kimi_linear", 4)])
def test_losing_any_part_of_the_cache_fails_the_comparison(checkpoint, family, states):
    runner = start(checkpoint(family), dtype="float32")
    parts = [runner.pool.state(spec.name) for spec in runner.layout.states]
    assert len(parts) == states
    for part in [*parts, runner.pool.layer(0)]:
        logits = forced_logits(runner, chunks=(40, 21), between=part.zero_)
        assert error(logits, checkpoint(family)) > TORCH[2]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("lfm2", {"published": False, "conv_bias": True, "conv_L_cache": 4, "norm_eps": 0.1}),
        ("lfm2", {"block_auto_adjust_ff_dim": False, "tie_word_embeddings": True}),
        ("lfm2_moe", {"published": False, "use_expert_bias": False, "norm_topk_prob": False}),
        ("lfm2_moe", {"num_dense_layers": 0}),
        ("kimi_linear", {"published": False, "q_lora_rank": 48, "attention_bias": True, "rms_norm_eps": 0.1}),
        ("kimi_linear", {"linear_conv_kernel_dim": 3, "norm_topk_prob": False, "n_shared_experts": 2}),
        ("kimi_linear", {"n_group": 4, "topk_group": 2, "first_k_dense_replace": 0}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else value,
)
def test_options_and_spellings_match_transformers(tmp_path, family, options):
    folder = make_checkpoint(family, tmp_path, **options)
    assert error(forced_logits(start(folder, dtype="float32")), folder) < EXACT[2]


def test_kimi_is_read_as_transformers_saves_it_by_default(checkpoint, tmp_path):
    transformers.AutoModelForCausalLM.from_pretrained(checkpoint("kimi_linear")).save_pretrained(tmp_path)
    assert error(forced_logits(start(tmp_path, dtype="float32")), checkpoint("kimi_linear")) < EXACT[2]


@pytest.mark.parametrize(
    ("family", "options", "named"),
    [
        ("lfm2", {"block_use_swiglu": False}, "block_use_swiglu"),
        ("lfm2", {"use_pos_enc": False}, "use_pos_enc"),
        ("lfm2", {"full_attn_idxs": [3]}, "full_attn_idxs must list layers from 0 to 2"),
        ("lfm2", {"block_multiple_of": 0}, "block_multiple_of must be a positive integer"),
        ("lfm2", {"conv_L_cache": 1}, "convolution of width 1"),
        ("lfm2_moe", {"layer_types": ["conv", "mamba", "conv"]}, "linear_attention"),
        ("kimi_linear", {"mla_use_nope": False}, "mla_use_nope"),
        ("kimi_linear", {"moe_router_activation_func": "softmax"}, "moe_router_activation_func"),
        ("kimi_linear", {"attn_res_block_size": 12}, "attn_res_block_size"),
        ("kimi_linear", {"linear_attn_config": {"gate_lower_bound": -5.0}}, "gate_lower_bound"),
        ("kimi_linear", {"linear_attn_config": 3}, "linear_attn_config must be an object"),
        ("kimi_linear", {"linear_attn_config": {"full_attn_layers": [2]}}, "kda_layers must list"),
        ("kimi_linear", {"linear_attn_config": {"full_attn_layers": [2], "kda_layers": [1]}}, "each layer"),
        ("kimi_linear", {"mlp_layer_types": ["dense"]}, "mlp_layer_types"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(checkpoint, tmp_path, family, options, named):
    shutil.copy(checkpoint(family) / "config.json", tmp_path)
    edit_config(tmp_path, **options)
    with pytest.raises(DisaggError, match=named):
        start(tmp_path, load_format="dummy")


def test_the_sizes_of_lfm2_350m_give_its_number_of_weights(tmp_path):
    sizes = {"vocab_size": 65536, "hidden_size": 1024, "num_attention_heads": 16, "num_hidden_layers": 16}
    sizes |= {"block_ff_dim": 6656, "full_attn_idxs": [2, 5, 8, 10, 12, 14]}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "lfm2"} | sizes))
    assert Config(tmp_path).size("intermediate_size") == 4608
    assert outline(Config(tmp_path)).weights == pytest.approx(354e6, rel=0.002)


def test_kimis_default_layers_are_those_of_transformers(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "kimi_linear", "num_hidden_layers": 9}))
    theirs = transformers.AutoConfig.from_pretrained(tmp_path)
    assert Config(tmp_path).layer_types() == theirs.layer_types
    assert Config(tmp_path).get("mlp_layer_types") == theirs.mlp_layer_types
