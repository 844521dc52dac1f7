"""Every published format against transformers on the values that it stands for, and quantizing as we load."""

import functools
import shutil
from itertools import product

import pytest
import torch
import transformers
from safetensors.torch import save_file

from disagg.bench import accuracy
from disagg.checkpoint.quantization import read_quantization
from disagg.errors import DisaggError
from disagg.kernels import load_kernels
from disagg.kernels.weight import Weight
from disagg.models.formats import StoredMatrix
from disagg.models.loader import Formats
from disagg.models.weights import StoredWeights
from tests.checkpoints import edit_config, make_checkpoint, reference_logits
from tests.disagg.models.driving import TOKENS, forced_logits, on_ranks, start
from tests.disagg.models.test_weights import refused, rewrite
from tests.quantizing import (
    AUTO_ROUND,
    FORMATS,
    GPTQ,
    SIZES,
    W4,
    compressed,
    gptq,
    integers,
    quantize,
    spread,
    words,
)

DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    new = functools.partial(tmp_path_factory.mktemp, "quantized")
    source = functools.cache(lambda family: make_checkpoint(family, new(), **SIZES[family]))
    return functools.cache(lambda family, name: quantize(source(family), name, new()))


def typical_error(found, expected):
    """Relative, and of the median token, since rounding may change a few tokens' experts. Nonsense is 1.4."""
    return ((found - expected).norm(dim=1) / expected.norm(dim=1)).median()


@pytest.mark.parametrize(
    ("family", "name"),
    [
        *(("llama", name) for name in FORMATS),
        *(("qwen3_next", name) for name in FORMATS if name not in ("auto-round", "modelopt-blocks")),
        ("granitemoehybrid", "compressed-fp8"),  # these two stack their experts
        ("qwen3_5_moe", "block-fp8"),
        *(("qwen3_5", name) for name in ("block-fp8", "awq")),
        ("nemotron_h_moe", "modelopt-mixed"),
        ("gemma3", "compressed-w4a16"),
        *(("deepseek_v3", name) for name in ("block-fp8", "awq", "modelopt-mixed")),
        ("deepseek_v32", "modelopt-mixed"),
        ("glm_moe_dsa", "block-fp8"),
        ("qwen4", "compressed-w4a16"),
        ("qwen4_moe", "block-fp8"),
        ("deepseek_v3", "compressed-w4a16"),  # as in Kimi K2.5
        *(("minimax_m2", name) for name in ("block-fp8", "modelopt-mixed")),
        ("glm4_moe", "compressed-fp8"),
    ],
)
def test_a_format_matches_transformers_on_one_rank_and_two(quantized, tmp_path, family, name):
    folder, plain = quantized(family, name)
    expected = reference_logits(plain, TOKENS)

    def both(ranks=None):
        exact = forced_logits(start(folder, kernels="torch", dtype="float32", ranks=ranks))
        torch.testing.assert_close(exact, expected, atol=1e-3, rtol=1e-3)
        runner = start(folder, kernels="native", ranks=ranks)
        assert typical_error(found := forced_logits(runner), expected) < (0.03 if family == "llama" else 0.2)
        assert torch.equal(forced_logits(runner, chunks=[61]), found)

    both()
    if name != "gptq-reordered":
        on_ranks(2, tmp_path, both)


@pytest.mark.parametrize(
    ("name", "cause"), [("gptq-reordered", "desc_act"), ("awq", "24 inputs are no multiple of 16")]
)
def test_ranks_that_would_cut_a_group_are_refused_by_name(quantized, tmp_path, name, cause):
    folder = quantized("llama", name)[0]  # not in the ranks' threads, whose imports of transformers race

    def refusal(ranks):
        try:
            start(folder, ranks=ranks)
        except DisaggError as error:
            return str(error)

    assert any(cause in str(each) and "_proj" in each for each in on_ranks(4, tmp_path, refusal))


@pytest.mark.parametrize(
    ("name", "last", "change", "cause"),
    [
        ("block-fp8", "weight_scale_inv", None, f"lack {DOWN}.weight_scale"),
        ("block-fp8", "weight_scale_inv", lambda t: t.repeat(1, 2), "weight_scale_inv has shape .1, 4."),
        ("block-fp8", "weight_scale_inv", lambda t: t / 0, f"a scale of {DOWN} is not finite"),
        ("block-fp8", "weight", lambda t: t.bfloat16(), "weight_scale_inv has no meaning"),
        ("block-fp8", "weight", lambda t: t.to(torch.float8_e5m2), "weight in .* is F8_E5M2"),
        ("gptq", "qweight", lambda t: t[:-1], "qweight has shape .11, 64., but config.json implies .12, 64."),
        ("gptq", "qzeros", lambda t: t.float(), "qzeros is torch.float32"),
        ("gptq", "g_idx", lambda t: t * 2, "g_idx does not put 32 inputs in each group"),
        ("awq", "qzeros", None, f"lack {DOWN}.qzeros"),
        ("compressed-w4a16", "weight_zero_point", lambda t: t[1:], "weight_zero_point has shape"),
        ("compressed-w4a16", "weight_scale", lambda t: t[:1], "weight_scale has shape .1, 3."),
        ("compressed-nvfp4", "weight_scale", lambda t: t[:, :1].clone(), "weight_scale has shape .64, 1."),
        ("modelopt-mixed", "pre_quant_scale", lambda _: torch.ones(96), "pre_quant_scale has no meaning"),
    ],
)
def test_an_inconsistent_tensor_is_named(quantized, tmp_path, name, last, change, cause):
    def edit(tensors):
        old = tensors.pop(f"{DOWN}.{last}", None)
        tensors.update({f"{DOWN}.{last}": change(old)} if change else {})

    rewrite(folder := shutil.copytree(quantized("llama", name)[0], tmp_path / "model"), edit)
    refused(folder, cause)


@pytest.mark.parametrize(
    ("declared", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, 'quant_method "bitsandbytes" is not implemented; fp8, '),
        (GPTQ | {"bits": 3}, "bits 3"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 2}}}, "bits 2"),
        (GPTQ | {"group_size": 8}, "a group of 8 inputs"),
        (AUTO_ROUND | {"bits": 2}, "bits 2"),
        (AUTO_ROUND | {"extra_config": {"lm_head": {"bits": 3}}}, "bits 3"),
        (AUTO_ROUND | {"extra_config": {"lm_head": {"data_type": "mx_fp"}}}, "mx_fp"),
        (AUTO_ROUND | {"packing_format": "auto_round:llm_compressor", "data_type": "mx_fp"}, "mx_fp"),
        (AUTO_ROUND | {"packing_format": "mlx"}, "mlx"),
        (AUTO_ROUND | {"act_bits": 8}, "act_bits 8"),
        (AUTO_ROUND | {"spinquant_config": {"r1": True}}, "spinquant_config"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        (compressed("mxfp4-pack-quantized", num_bits=4), "mxfp4-pack-quantized"),
        (W4 | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (W4 | {"config_groups": [1]}, "malformed"),
        (
            {
                "quant_method": "modelopt",
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {"a": {"quant_algo": "MXFP8"}},
            },
            "MXFP8",
        ),
    ],
)
def test_another_format_is_refused_from_the_config_alone(dense_model, tmp_path, declared, cause):
    shutil.copy(dense_model / "config.json", tmp_path)
    edit_config(tmp_path, quantization_config=declared)
    refused(tmp_path, cause)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5_moe", "nemotron_h", "gemma3"])
@pytest.mark.parametrize(
    ("formats", "least", "most"),
    [
        (Formats("int8"), 0.005, 0.12),
        (Formats("fp8"), 0.04, 0.3),
        (Formats("int4"), 0.12, 0.8),
        (Formats(None, True), 0.005, 0.07),
    ],
    ids=["int8", "fp8", "int4", "fp8 pages"],
)
def test_quantizing_as_we_load_stays_near_and_alike_on_both_kernel_sets(
    checkpoint, family, formats, least, most
):
    folder = checkpoint(family)
    widened = forced_logits(start(folder, kernels="torch", dtype="float32", formats=formats))
    assert least < typical_error(widened, reference_logits(folder, TOKENS)) < most
    runner = start(folder, kernels="native", formats=formats)
    assert typical_error(found := forced_logits(runner), widened) < 0.15
    assert torch.equal(forced_logits(runner, chunks=[61]), found)


def test_fp8_pages_round_a_latent_and_its_rotary_key_and_nothing_else(checkpoint, monkeypatch):
    folder, formats = checkpoint("deepseek_v3"), Formats(None, True)
    attention = transformers.models.deepseek_v3.modeling_deepseek_v3.DeepseekV3Attention
    expand = attention.expand_kv

    def expand_rounded(self, *entry):
        return expand(self, *(each.to(torch.float8_e4m3fn).float() for each in entry))

    monkeypatch.setattr(attention, "expand_kv", expand_rounded)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = model(torch.tensor([TOKENS]), use_cache=False).logits[0].detach()
    widened = forced_logits(start(folder, kernels="torch", dtype="float32", formats=formats))
    assert typical_error(widened, expected) < 0.005
    runner = start(folder, kernels="native", formats=formats)
    assert typical_error(found := forced_logits(runner), widened) < 0.15
    assert torch.equal(forced_logits(runner, chunks=[61]), found)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e8m0fnu])
def test_deepseeks_scales_that_are_powers_of_two_are_read_as_floats_or_as_exponents(tmp_path, dtype):
    declared = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    codes = torch.linspace(-400, 400, 192 * 256).view(192, 256).to(torch.float8_e4m3fn)
    scales = 2.0 ** torch.tensor([[-13, -9], [0, 3]])
    save_file({"m.weight": codes, "m.weight_scale_inv": scales.to(dtype)}, tmp_path / "model.safetensors")
    weight = StoredWeights(tmp_path, read_quantization(declared, None)).matrix("m", 192, 256)
    assert torch.equal(weight.values(), codes.float() * spread(scales, codes.shape, 128, 128))


def test_zero_points_that_are_declared_must_be_there(quantized, tmp_path):
    folder = shutil.copytree(quantized("llama", "compressed-w4a16")[0], tmp_path / "model")
    edit_config(
        folder, quantization_config=compressed("pack-quantized", num_bits=4, group_size=32, symmetric=False)
    )
    refused(folder, "lack .*weight_zero_point")


def values_of(tensors, declared):
    return StoredMatrix(DOWN, tensors, (16, 64), read_quantization(declared, None)).read().values().float()


MIXED = {"sym": False, "dynamic": {r"+:.*down_proj": {"sym": True}}}


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
@pytest.mark.parametrize(
    ("declared", "below_middle"),
    [*product([{"sym": True}, MIXED, {}], [0, 1]), ({"sym": True}, 8), ({"sym": True}, None)],
    ids=str,
)
def test_symmetric_gptq_has_the_middle_code_whatever_it_stores(bits, version, declared, below_middle):
    codes, scales, zeros, _, values = integers((16, 64), bits, symmetric=True)
    tensors = {"qweight": words(codes, bits).T, "scales": scales.T}
    if below_middle is not None:
        tensors["qzeros"] = words(zeros.T - below_middle, bits)
    found = values_of(tensors, GPTQ | {"bits": bits, "checkpoint_format": version} | declared)
    torch.testing.assert_close(found, values)


def test_an_asymmetric_exception_in_symmetric_gptq_keeps_its_zero_points():
    tensors, values = gptq((16, 64))
    declared = GPTQ | {"sym": True, "dynamic": {r"+:.*down_proj": {"sym": False}}}
    torch.testing.assert_close(values_of(tensors, declared), values)


def test_other_symmetric_formats_ignore_stored_zero_points():
    codes, scales, zeros, _, values = integers((16, 64), 4, symmetric=True)
    unset = words(0 * zeros.T, 4)
    packed = {"weight_packed": words(codes, 4), "weight_scale": scales, "weight_zero_point": unset.T}
    declared = compressed("pack-quantized", num_bits=4, group_size=32, symmetric=True)
    torch.testing.assert_close(values_of(packed, declared), values)
    awq = {"qweight": words(codes.T, 4, (0, 2, 4, 6, 1, 3, 5, 7)), "scales": scales.T, "qzeros": unset}
    torch.testing.assert_close(values_of(awq, FORMATS["awq"][1] | {"zero_point": False}), values)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gptq-8-v2", {"packing_format": "auto_round", "bits": 8}),
        ("gptq-8-v2", {"packing_format": "auto_round:gptqmodel", "bits": 8}),
        ("gptq", {"packing_format": None}),
        ("gptq", {"group_size": 128, "sym": True, "extra_config": {DOWN: {"group_size": 32, "sym": False}}}),
        ("awq", {"packing_format": "auto_round:auto_awq"}),
        ("modelopt-fp8", {"packing_format": None, "data_type": "fp", "bits": 8, "group_size": 0}),
        (
            "block-fp8",
            {"packing_format": "auto_round:fp8", "data_type": "fp", "bits": 8, "group_size": [64, 64]},
        ),
        ("compressed-nvfp4", {"packing_format": "auto_round:llm_compressor", "data_type": "nv_fp"}),
    ],
    ids=str,
)
def test_each_packing_of_auto_round_is_read_as_the_format_that_it_borrows(name, options):
    tensors, values = FORMATS[name][0]((16, 64))
    torch.testing.assert_close(values_of(tensors, AUTO_ROUND | options), values)


@pytest.mark.parametrize(
    ("declared", "table", "scheme"),
    [
        (GPTQ, "dynamic", {}),
        (AUTO_ROUND, "extra_config", {}),
        (
            {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"},
            "quantized_layers",
            {"quant_algo": "INT8_PB_WO"},
        ),
    ],
    ids=["gptq", "auto-round", "modelopt"],
)
def test_only_a_module_that_is_not_served_may_have_odd_groups(declared, table, scheme):
    def read(module):
        return read_quantization(declared | {table: {module: scheme | {"group_size": 72}}}, None)

    assert read("model.visual.blocks.0.attn.qkv") == read_quantization(declared, None)
    with pytest.raises(DisaggError, match="a group of 72 inputs"):
        read(DOWN)


@pytest.mark.parametrize("last", ["k_bias", "v_bias", "k_scale", "k_zero_point"])
def test_what_a_quantized_cache_stores_beside_a_projection_is_ignored(last):
    weight = torch.randn(16, 64)
    found = values_of({"weight": weight, last: torch.ones(1, 2, 1, 8)}, FORMATS["block-fp8"][1])
    assert torch.equal(found, weight)


def test_a_stack_of_scales_that_lacks_an_expert_is_named(quantized, tmp_path):
    name = "model.layers.0.block_sparse_moe.input_linear.weight_scale"
    folder = shutil.copytree(quantized("granitemoehybrid", "compressed-fp8")[0], tmp_path / "model")
    rewrite(folder, lambda tensors: tensors.update({name: tensors[name][1:].clone()}))
    refused(folder, f"{name} has shape .5, 128, 1., but config.json implies 6 experts")


def test_a_pruned_fp8_group_stays_zero():
    kernels = load_kernels("native", torch.bfloat16, "cpu")
    pruned = Weight(torch.zeros(16, 256, dtype=torch.uint8), "fp8", torch.ones(16, 2), None, 128)
    assert kernels.linear(torch.ones(1, 256), kernels.matrix(pruned)).abs().max() < 1e-20


def test_int8_stays_near_a_published_model(smollm, capsys):
    accuracy.command(str(smollm), quantization="int8", max_tokens=16)
    assert 0 < float(capsys.readouterr().out.split()[3]) < 0.006
