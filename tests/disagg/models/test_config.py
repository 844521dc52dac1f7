import dataclasses
import json
import shutil

import pytest
import torch
import transformers

from disagg.checkpoint.config import Config
from disagg.checkpoint.model_types import FAMILIES, INERT, ONLY, SHARED
from disagg.errors import DisaggError
from disagg.models.rotary import rotary_table
from tests.checkpoints import edit_config
from tests.disagg.models.driving import start


def their_config(model_type):
    """Returns transformers' config of this type, for a config.json that leaves every option out."""
    if model_type == "mistral3":  # without a `text_config`, it would have the sizes of one published model
        return transformers.AutoConfig.for_model(model_type, text_config=transformers.MistralConfig())
    if model_type == "idefics3":  # likewise
        return transformers.AutoConfig.for_model(model_type, text_config={"model_type": "llama"})
    # Kimi K2's publisher uses DeepSeek-V3's class, and transformers has none of its own.
    return transformers.AutoConfig.for_model("deepseek_v3" if model_type == "kimi_k2" else model_type)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_defaults_are_those_of_transformers(model_type):
    family, outer = FAMILIES[model_type], their_config(model_type)
    config = outer.get_text_config().to_dict() | {"tie_word_embeddings": outer.tie_word_embeddings}
    rope = config.get("rope_parameters") or {}
    theirs = config | rope.get("full_attention", rope)
    theirs["rope_local_base_freq"] = rope.get("sliding_attention", {}).get("rope_theta")
    theirs |= {ours: theirs[other] for other, ours in family.aliases.items() if other in theirs}
    if model_type in ("qwen3_5_moe", "qwen3_vl_moe"):
        theirs["norm_topk_prob"] = True  # it has no such option, and always does
    assert family.defaults == {name: theirs[name] for name in family.defaults}
    # Every other switch is off when it is left out.
    switches = ("tie_word_embeddings", "attention_bias", "mlp_bias", "use_bias", "norm_topk_prob")
    assert not [name for name in switches if theirs.get(name) and name not in family.defaults]


@pytest.mark.parametrize("model_type", FAMILIES)
def test_each_field_of_transformers_config_is_read_ignored_or_refused(model_type):
    family, outer = FAMILIES[model_type], their_config(model_type)
    fields = set()
    for config in (outer, outer.get_text_config()):
        fields |= {field.name for field in dataclasses.fields(config)} | config.to_dict().keys()
    read = {*SHARED.split(), *family.reads.split(), *family.defaults, *family.aliases}
    ignored = {*INERT.split(), *family.ignores.split()}
    refused = {*ONLY, *family.only}
    assert "hidden_size" in fields
    assert sorted(fields - read - ignored - refused) == []


@pytest.mark.parametrize(
    ("family", "options", "named"),
    [
        ("llama", {"quantization_config": {"quant_method": "mxfp4"}}, "quantization_config"),
        ("llama", {"hidden_act": "gelu"}, 'hidden_act="gelu"'),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, 'rope_type="dynamic"'),
        ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 2, "mscale": 1}}, "mscale"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "lacks low_freq_factor"),
        ("llama", {"rope_scaling": "yarn"}, "rope_scaling must be an object"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"sliding_window": 128}, "sliding_window"),
        ("llama", {"hidden_size": None}, "lacks hidden_size"),
        ("llama", {"hidden_size": "64"}, "hidden_size must be a positive integer"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads"),
        ("llama", {"model_type": "gpt2"}, "'gpt2' is not supported"),
        ("llama", {"rope_scaling": {"full_attention": {"rope_theta": 9}}}, "each kind of layer"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ("llama", {"final_logit_softcapping": 30}, "final_logit_softcapping=30"),
        ("llama", {"per_layer_config": {"0": {"intermediate_size": 8}}}, "per_layer_config"),
        ("llama", {"quantization": {"bits": 4}}, "quantization"),
        ("qwen3", {"mlp_bias": True}, "mlp_bias"),
        ("granitemoehybrid", {"sliding_window": 128}, "sliding_window"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ("qwen3", {"num_hidden_layers": 5}, "num_hidden_layers"),
        ("qwen3_moe", {"num_experts_per_tok": 7}, "num_experts_per_tok"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ("nemotron_h", {"hybrid_override_pattern": "M-GM-"}, "'G'"),
        ("nemotron_h", {"time_step_limit": 3}, "time_step_limit"),
        ("nemotron_h_moe", {"n_group": 3}, "n_group"),
        ("granitemoehybrid", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping=50.0"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping=30.0"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"hidden_activation": "gelu"}, 'hidden_activation="gelu"'),
        ("gemma3", {"sliding_window": None}, "lacks sliding_window"),
        ("gemma3", {"sliding_window": 0}, "sliding_window must be a positive integer"),
        ("gemma3", {"rope_parameters": {"sliding_attention": {"rope_type": "yarn"}}}, "sliding layers' RoPE"),
        ("gemma3", {"rope_parameters": {"full_attention": 3}}, "full_attention must be an object"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek_v3", {"first_k_dense_replace": -1}, "first_k_dense_replace"),
        ("deepseek_v3", {"n_group": 3}, "n_group"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(checkpoint, tmp_path, family, options, named):
    shutil.copy(checkpoint(family) / "config.json", tmp_path)
    edit_config(tmp_path, **options)
    with pytest.raises(DisaggError, match=named) as raised:
        start(tmp_path, load_format="dummy")
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("rope_type", ["linear", "llama3"])
def test_a_scaling_that_lacks_an_option_is_refused_from_the_config_alone(dense_model, tmp_path, rope_type):
    shutil.copy(dense_model / "config.json", tmp_path)
    edit_config(tmp_path, rope_scaling={"rope_type": rope_type, "factor": None})
    with pytest.raises(DisaggError, match="lacks factor"):
        Config(tmp_path)


@pytest.mark.parametrize(("content", "cause"), [(None, "cannot read"), ("{", "not valid"), ("[]", "object")])
def test_an_unreadable_config_is_named(tmp_path, content, cause):
    if content:
        (tmp_path / "config.json").write_text(content)
    with pytest.raises(DisaggError, match=cause):
        Config(tmp_path)


def test_layers_follow_the_interval_where_none_are_listed(checkpoint, tmp_path):
    shutil.copy(checkpoint("qwen3_next") / "config.json", tmp_path)
    edit_config(tmp_path, layer_types=None, num_hidden_layers=4, full_attention_interval=2)
    names = [spec.name for spec in start(tmp_path, load_format="dummy").layout.states]
    assert {name.split(".")[2] for name in names} == {"0", "2"}


# As published for Gemma 3 4B, whose text_config leaves most options to transformers' defaults.
GEMMA_4B = {
    "model_type": "gemma3",
    "text_config": {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        "sliding_window": 1024,
    },
}


@pytest.mark.parametrize("published", [GEMMA_4B, {"model_type": "gemma3_text"}], ids=["4B", "all defaults"])
def test_gemmas_sparse_config_has_the_identity_of_the_one_that_transformers_saves(tmp_path, published):
    (tmp_path / "config.json").write_text(json.dumps(published))
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path / "saved")
    assert Config(tmp_path / "saved").unknown == []
    assert Config(tmp_path).computation() == Config(tmp_path / "saved").computation()


def test_a_rotary_row_does_not_depend_on_the_length_of_the_table(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5_text"}))
    short, long = (rotary_table(Config(tmp_path), 24, positions) for positions in (37, 5000))
    assert short.shape == (37, 2, 3)
    assert torch.equal(short, long[:37])
