"""Reading an adapter's folder: what is kept of its config, and what is refused before any model sees it."""

import json
import re
import shutil

import pytest
import torch

from disagg.checkpoint.adapters import read_adapter
from disagg.errors import DisaggError
from tests.adapters import edit_adapter_config, edit_adapter_tensors, make_adapter

Q = "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def saved(dense_model, tmp_path_factory):
    return make_adapter(dense_model, tmp_path_factory.mktemp("adapter"), targets=["q_proj"])


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "adapter")


def refused(folder, message):
    with pytest.raises(DisaggError, match=re.escape(message)):
        read_adapter(folder)


def test_only_options_that_change_results_are_kept(saved, folder):
    config, tensors = read_adapter(saved)
    edit_adapter_config(
        folder, lora_dropout=0.1, base_model_name_or_path="other", a_new_option=None, lora_alpha=6.0
    )
    edit_adapter_config(folder, unsloth_training_method="qlora", merge_weights=True, peft_version=None)
    assert read_adapter(folder)[0] == config
    edit_adapter_config(folder, lora_alpha=7)
    assert read_adapter(folder)[0] != config
    assert tensors[f"base_model.model.{Q}.lora_B.weight"].shape == (64, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, '"use_dora" (DoRA) is not implemented'),
        ({"modules_to_save": ["lm_head"]}, '"modules_to_save"'),
        ({"bias": "all"}, '"bias" (trained biases)'),
        ({"lora_bias": True}, '"lora_bias"'),
        ({"trainable_token_indices": [3]}, '"trainable_token_indices"'),
        ({"alora_invocation_tokens": [3]}, '"alora_invocation_tokens"'),
        ({"layer_replication": [[0, 2], [1, 2]]}, '"layer_replication"'),
        ({"a_new_option": 1}, '"a_new_option" is not implemented'),
        ({"peft_type": "IA3"}, 'peft_type is "IA3"'),
        ({"init_lora_weights": "pissa_niter_4"}, '"pissa_niter_4", which changes the base weights'),
        ({"r": 0}, "$.r"),
        ({"lora_alpha": "high"}, "$.lora_alpha"),
        ({"rank_pattern": {"(": 4}}, "is no pattern"),
        ({"target_parameters": ["experts.down_proj_bias"]}, "only matrices can be adapted"),
    ],
)
def test_what_a_config_asks_for_and_we_lack_is_refused_by_name(folder, options, message):
    edit_adapter_config(folder, **options)
    refused(folder, message)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({}, "has no LoRA factors"),
        ({f"{Q}.lora_A.weight": torch.ones(4, 64)}, f"lacks lora_B of '{Q}'"),
        ({f"{Q}.lora_A.weight": torch.ones(4, 64, dtype=torch.int8)}, "is I8 [4, 64]"),
        ({f"{Q}.lora_magnitude_vector": torch.ones(64)}, "lora_magnitude_vector' is no factor"),
        ({"model.norm.weight": torch.ones(64)}, "model.norm.weight' is no factor"),
        ({f"a.experts.lora_{half}.weight": torch.ones(4, 4) for half in "AB"}, "in target_parameters"),
        ({f"a.experts.0.w1.lora_embedding_{half}": torch.ones(4, 4) for half in "AB"}, "PEFT's layout"),
        ({f"a.experts.0.w1.lora_{half}.weight": torch.ones(4, 4, 1) for half in "AB"}, "PEFT's layout"),
    ],
)
def test_tensors_that_are_no_plain_factors_are_refused(folder, tensors, message):
    edit_adapter_tensors(folder, lambda _: tensors)
    refused(folder, message)


def test_missing_and_damaged_files_are_named(folder):
    tensors, config = folder / "adapter_model.safetensors", folder / "adapter_config.json"
    tensors.write_bytes(tensors.read_bytes()[:-1])
    refused(folder, "truncated or damaged")
    tensors.rename(folder / "adapter_model.bin")
    refused(folder, "adapter_model.bin is pickled")
    for name in ("checkpoint-500", "checkpoint-1000"):
        shutil.copytree(folder, folder.parent / "run" / name)
    refused(folder.parent / "run", "its subfolder 'checkpoint-1000' has one")
    config.write_text(json.dumps([1]))
    refused(folder, str(config))
    config.unlink()
    refused(folder, "has no adapter_config.json")
