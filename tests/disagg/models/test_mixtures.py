"""What is particular to Mistral, Mixtral, MiniMax-M2, GLM-4's mixture, Kimi K2, and their towers."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from disagg.checkpoint.config import Config
from disagg.checkpoint.hub import TOKENIZER_FILES
from disagg.checkpoint.quantization import read_quantization
from disagg.checkpoint.tensors import stored_tensors
from disagg.errors import DisaggError
from disagg.models.weights import StoredWeights
from disagg.text import Tokenizer
from tests.checkpoints import CHAT_TEMPLATE, edit_config, make_checkpoint
from tests.disagg.models.driving import TOKENS, forced_logits, start
from tests.disagg.models.test_families import EXACT, YARN, error
from tests.disagg.models.test_weights import rewrite


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mistral", {"sliding_window": None, "rope_parameters": YARN, "tie_word_embeddings": True}),
        ("mixtral", {"published": False, "sliding_window": 5}),
        ("minimax_m2", {"published": False, "partial_rotary_factor": 1.0, "rms_norm_eps": 0.1}),
        ("glm4_moe", {"published": False, "use_qk_norm": False, "attention_bias": False}),
        ("glm4_moe", {"first_k_dense_replace": 0, "n_group": 4, "topk_group": 2, "norm_topk_prob": False}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else value,
)
def test_options_and_spellings_match_transformers(tmp_path, family, options):
    folder = make_checkpoint(family, tmp_path, **options)
    assert error(forced_logits(start(folder, dtype="float32")), folder) < EXACT[2]


def test_kimi_k2_is_deepseek_v3_under_another_name(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("deepseek_v3"), tmp_path / "model")
    edit_config(folder, model_type="kimi_k2")
    assert error(forced_logits(start(folder, dtype="float32")), checkpoint("deepseek_v3")) < EXACT[2]


_TOWER = {"hidden_size": 16, "intermediate_size": 8, "patch_size": 2}
_QWEN_TOWER = _TOWER | {"depth": 1, "num_heads": 1, "out_hidden_size": 64, "deepstack_visual_indexes": [0]}
_OTHER_TOWER = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 1}
# By model type: the family of its text model, and its tower's config.
TOWERS = {
    "qwen3_vl": ("qwen3", _QWEN_TOWER),
    "qwen3_vl_moe": ("qwen3_moe", _QWEN_TOWER),
    "mistral3": ("mistral", _OTHER_TOWER),
    "kimi_k25": ("deepseek_v3", _OTHER_TOWER),
}


def with_tower(model_type, text_folder):
    """Returns transformers' whole model, whose text model has the sizes and weights of `text_folder`."""
    text = transformers.AutoModelForCausalLM.from_pretrained(text_folder, dtype=torch.float32)
    options = text.config.to_dict()
    if model_type.startswith("qwen"):
        options["model_type"] = f"{model_type}_text"
        options["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [4, 2, 2]}
        options.pop("norm_topk_prob", None)
    config = transformers.AutoConfig.for_model(
        model_type, text_config=options, vision_config=dict(TOWERS[model_type][1]), tie_word_embeddings=False
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config).eval()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    return whole


def publish(tensors):
    """Undoes what transformers saves otherwise than the publishers of Qwen3-VL and Kimi K2.5 do."""
    for name in list(tensors):
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            tensors[name] = tensors[name].mT.contiguous()
        tensors[name.replace("model.blocks.", "model.layers.")] = tensors.pop(name)


@pytest.mark.parametrize("layout", ["published", "saved", "saved as in memory"])
@pytest.mark.parametrize("model_type", TOWERS)
def test_a_text_model_is_found_beside_its_vision_tower(checkpoint, tmp_path, model_type, layout):
    whole = with_tower(model_type, checkpoint(TOWERS[model_type][0]))
    whole.save_pretrained(tmp_path, save_original_format=layout != "saved as in memory")
    if layout == "published":
        rewrite(tmp_path, publish)
    if layout == "published" and model_type == "qwen3_vl_moe":
        assert stored_tensors(tmp_path)["model.layers.0.mlp.experts.down_proj"].shape == (6, 40, 64)
    with torch.no_grad():
        expected = whole(input_ids=torch.tensor([TOKENS]), use_cache=False).logits[0]
    assert Config(tmp_path).unknown == []
    assert (forced_logits(start(tmp_path, dtype="float32")) - expected).abs().max() < EXACT[2]


def test_qwen3_vls_fp8_experts_are_transposed_with_their_scales(tmp_path):
    generator, name = torch.Generator().manual_seed(0), "model.layers.0.mlp.experts.gate_up_proj"
    codes = torch.randn(2, 96, 64, generator=generator).to(torch.float8_e4m3fn)  # [experts, inputs, outputs]
    scales = torch.rand(2, 3, 2, generator=generator)
    save_file({name: codes, f"{name}_scale_inv": scales}, tmp_path / "model.safetensors")
    declared = read_quantization({"quant_method": "fp8", "weight_block_size": [32, 32]}, None)
    readers = StoredWeights(tmp_path, declared).stacked(name, 2, 64, 96)
    expected = codes.float() * scales.repeat_interleave(32, 1).repeat_interleave(32, 2)
    assert torch.equal(torch.stack([read().values() for read in readers]), expected.mT)


@pytest.mark.parametrize("model_type", ["mistral3", "kimi_k25"])
def test_a_text_config_need_not_name_its_type(tmp_path, model_type):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": model_type, "text_config": {"hidden_size": 8}})
    )
    assert Config(tmp_path).size("hidden_size") == 8


def test_a_template_that_only_the_processor_has_is_fetched_and_used(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("mistral"), tmp_path / "model")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "the processor's"}))
    assert [each.source for each in Tokenizer.load(folder).templates] == [CHAT_TEMPLATE]
    (folder / "tokenizer_config.json").write_text("{}")
    assert [each.source for each in Tokenizer.load(folder).templates] == ["the processor's"]
    assert "chat_template.json" in TOKENIZER_FILES


@pytest.mark.parametrize(
    ("model_type", "options", "named"),
    [
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("mistral3", {"text_config": {"model_type": "ministral3"}}, 'model_type="ministral3"'),
        ("kimi_k25", {"text_config": {"model_type": "kimi_linear"}}, 'model_type="kimi_linear"'),
        ("minimax_m2", {"attn_type_list": [1, 0]}, "attn_type_list"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type"),
        ("minimax_m2", {"shared_intermediate_size": 8}, "shared_intermediate_size"),
        ("minimax_m2", {"rotary_dim": "64"}, "rotary_dim must be a positive integer"),
        ("minimax_m2", {"rotary_dim": 256}, "partial_rotary_factor"),
        ("qwen3_vl_moe", {"text_config": {"norm_topk_prob": False}}, "norm_topk_prob"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, model_type, options, named):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type} | options))
    with pytest.raises(DisaggError, match=named):
        Config(tmp_path)
