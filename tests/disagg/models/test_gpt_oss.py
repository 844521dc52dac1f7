"""gpt-oss's options, cache and MXFP4 experts, against transformers in fp32."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from disagg.checkpoint.config import Config
from disagg.checkpoint.hub import resolve
from disagg.errors import DisaggError
from disagg.kernels.native import instruction_sets
from disagg.planning import profiles
from disagg.planning.workload import Workload
from disagg.settings.options import EngineOptions
from disagg.settings.specs import WorkerSpec
from disagg.worker.files import fetch_for
from disagg.worker.sizing import matrix_bytes
from tests.checkpoints import edit_config, make_checkpoint, reference_logits
from tests.disagg.models.driving import TOKENS, forced_logits, on_ranks, start
from tests.disagg.models.test_families import EXACT, TORCH, error
from tests.disagg.models.test_quantized import typical_error

UP = "model.layers.0.mlp.experts.gate_up_proj"


def rewritten(source, folder, change):
    """Returns a copy of a checkpoint, whose tensors `change` has edited in place."""
    tensors = load_file(shutil.copytree(source, folder) / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_mxfp4(source, folder):
    """Returns a checkpoint with random MXFP4 experts, and a plain one with transformers' values for them."""
    generator, values = torch.Generator().manual_seed(0), {}

    def pack(tensors):
        for name in [name for name in sorted(tensors) if name.endswith("_proj")]:
            count, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (count, outputs, inputs // 32, 16), generator=generator).byte()
            scales = torch.randint(120, 123, blocks.shape[:3], generator=generator).byte()
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            values[name] = convert_moe_packed_tensors(blocks, scales)

    packed = rewritten(source, folder / "packed", pack)
    edit_config(packed, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    return packed, rewritten(source, folder / "plain", lambda tensors: tensors.update(values))


@pytest.fixture(scope="module")
def mxfp4(checkpoint, tmp_path_factory):
    return write_mxfp4(checkpoint("gpt_oss"), tmp_path_factory.mktemp("mxfp4"))


@pytest.mark.parametrize(
    "options",
    [
        {"published": False, "attention_bias": False, "intermediate_size": 32, "tie_word_embeddings": True},
        {"rope_parameters": None, "layer_types": ["full_attention", "sliding_attention"]},
    ],
    ids="-".join,
)
def test_options_and_spellings_match_transformers(tmp_path, options):
    folder = make_checkpoint("gpt_oss", tmp_path, **options)
    assert Config(folder).unknown == []
    assert error(forced_logits(start(folder, dtype="float32")), folder) < EXACT[2]


@pytest.mark.parametrize("lost", ["sinks", "router.bias", "gate_up_proj_bias", "down_proj_bias"])
def test_a_lost_tensor_fails_the_comparison(checkpoint, tmp_path, lost):
    def lose(tensors):
        tensors |= {name: torch.zeros_like(each) for name, each in tensors.items() if name.endswith(lost)}

    folder = rewritten(checkpoint("gpt_oss"), tmp_path / "model", lose)
    assert error(forced_logits(start(folder, dtype="float32")), checkpoint("gpt_oss")) > TORCH[2]


@pytest.mark.parametrize(
    "options", [{"swiglu_limit": 10}, {"swiglu_alpha": 1.0}, {"hidden_act": "gelu"}], ids=str
)
def test_another_activation_is_refused_by_name(checkpoint, tmp_path, options):
    shutil.copy(checkpoint("gpt_oss") / "config.json", tmp_path)
    edit_config(tmp_path, **options)
    with pytest.raises(DisaggError, match=next(iter(options))):
        Config(tmp_path)


def test_a_sparse_config_has_the_identity_of_the_one_that_transformers_saves(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt_oss"}))
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path / "saved")
    assert Config(tmp_path).computation() == Config(tmp_path / "saved").computation()


@pytest.mark.skipif(not instruction_sets(), reason="the native kernels were not built")
@pytest.mark.parametrize(("size", "whole_experts"), [(1, False), (4, False), (2, True)])
def test_mxfp4_matches_transformers_and_stays_packed(mxfp4, tmp_path, size, whole_experts):
    """A quarter of an expert's width is half a block."""
    packed, plain = mxfp4
    expected = reference_logits(plain, TOKENS)

    def check(ranks):
        assert error(forced_logits(start(packed, dtype="float32", ranks=ranks)), plain) < EXACT[2]
        runner = start(packed, kernels="native", ranks=ranks)
        assert typical_error(found := forced_logits(runner), expected) < 0.03
        assert torch.equal(forced_logits(runner, chunks=[len(TOKENS)]), found)
        assert [each.layout.kind for each in runner.model.stack.blocks[1].layers[0].experts] == ["fp4", "fp4"]

    on_ranks(size, tmp_path, check, whole_experts)


def test_the_larger_published_model_is_planned_on_one_h100(tmp_path):
    """transformers' defaults are its sizes. Only its experts are packed, at 4.5 bits a weight."""
    config = {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    spec = WorkerSpec(id="", role="decode", model=str(tmp_path), gpus=["0"], options=EngineOptions())
    sizes = matrix_bytes(spec, Config(tmp_path))
    each = {matrix.name: nbytes / matrix.elements for matrix, nbytes in sizes.items()}
    assert each[UP] == 4.5 / 8
    assert each["model.layers.0.self_attn.q_proj"] == 2
    load = Workload((99, 99), (9, 9), 0, 1, 1.0, 1.0)
    assert profiles.of_card(spec, "h100", load).cache_tokens > 32768


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop(f"{UP}_scales"), "lack .*gate_up_proj.scales"),
        (lambda tensors: tensors.pop(f"{UP}_bias"), "lack .*gate_up_proj_bias"),
        (lambda tensors: tensors[f"{UP}_scales"][3, 5].fill_(255), "scale of .*gate_up_proj is not finite"),
        (lambda tensors: tensors.update({f"{UP}_blocks": tensors[f"{UP}_blocks"].flatten(2)}), "has shape"),
    ],
)
def test_damaged_mxfp4_is_refused_by_name(mxfp4, tmp_path, change, cause):
    with pytest.raises(DisaggError, match=cause):
        start(rewritten(mxfp4[0], tmp_path / "model", change), kernels="torch")


@pytest.mark.parametrize(
    ("tp", "whole_experts", "outcome"),
    [
        (8, False, r"360 inputs .*--enable-expert-parallel"),
        (3, True, "size of 3 does not divide num_attention_heads"),
        (8, True, "model.safetensors is missing"),  # the checks passed, and the weights were looked for
        (4, False, "model.safetensors is missing"),
    ],
)
def test_ranks_that_cannot_divide_the_model_are_refused_before_its_download(
    tmp_path, tp, whole_experts, outcome
):
    config = {"model_type": "gpt_oss", "num_hidden_layers": 2, "vocab_size": 512, "num_local_experts": 8}
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}})
    )
    options = EngineOptions(enable_expert_parallel=whole_experts)
    spec = WorkerSpec(id="", role="decode", model=str(tmp_path), tp=tp, options=options)
    with pytest.raises(DisaggError, match=outcome):
        fetch_for([spec], resolve(spec.model))
