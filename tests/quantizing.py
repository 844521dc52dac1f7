"""Writes a checkpoint in each published format, from the format's description and with none of our code.

Codes and scales are random. Each writer returns a module's tensors, and the matrix that they stand for.
"""

import json
import re
import shutil
from functools import partial

import torch
from safetensors.torch import load_file, save_file

from disagg.checkpoint.tensors import weight_files

GROUP = 32
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def spread(scales, shape, rows=1, columns=GROUP):
    return scales.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: shape[0], : shape[1]]


def random_scales(shape, spread_of_codes, rows=1, columns=GROUP, dtype=torch.float16):
    size = -(-shape[0] // rows), -(-shape[1] // columns)
    return ((0.5 + torch.rand(size)) / spread_of_codes * shape[1] ** -0.5).to(dtype)


def words(codes, bits, order=None):
    """Along the last dimension, the first in the lowest bits unless `order` says which goes where."""
    each = 32 // bits
    codes = torch.nn.functional.pad(codes.long(), (0, -codes.shape[1] % each)).unflatten(1, (-1, each))
    return sum(codes[:, :, at] << bits * place for place, at in enumerate(order or range(each))).int()


def e4m3(shape, name, rows, columns, **more):
    codes = (torch.randn(shape) * 40).to(torch.float8_e4m3fn)
    scales = random_scales(shape, 40, rows, columns, torch.float32)
    stored = scales.squeeze() if scales.numel() == 1 else scales
    return {"weight": codes, name: stored, **more}, codes.float() * spread(scales, shape, rows, columns)


def int8(shape):
    codes, scales = (
        torch.randint(-128, 128, shape),
        random_scales(shape, 74, columns=4096, dtype=torch.bfloat16),
    )
    return {"weight": codes.to(torch.int8), "weight_scale": scales}, codes * scales.float()


def integers(shape, bits, symmetric=False, shuffled=False):
    codes, scales = torch.randint(2**bits, shape), random_scales(shape, 2**bits * 0.3)
    zeros = 2 ** (bits - 1) + torch.randint(-2, 2, scales.shape) * (not symmetric)
    zeros[0, 0] *= symmetric
    groups = (torch.randperm(shape[1]) if shuffled else torch.arange(shape[1])) // GROUP
    return codes, scales, zeros, groups.int(), (codes - zeros[:, groups]) * scales[:, groups].float()


def packed(shape, symmetric):
    codes, scales, zeros, _, values = integers(shape, 4, symmetric)
    tensors = {"weight_packed": words(codes, 4), "weight_scale": scales, "weight_shape": torch.tensor(shape)}
    return tensors | ({} if symmetric else {"weight_zero_point": words(zeros.T, 4).T}), values


def gptq(shape, bits=4, version=1, shuffled=False):
    codes, scales, zeros, groups, values = integers(shape, bits, shuffled=shuffled)
    zeros = words(zeros.T - int(version == 1), bits)  # where one is 0, it borrows from the next
    return {"qweight": words(codes, bits).T, "qzeros": zeros, "scales": scales.T, "g_idx": groups}, values


def awq(shape):
    codes, scales, zeros, _, values = integers(shape, 4)
    order = 0, 2, 4, 6, 1, 3, 5, 7
    return {
        "qweight": words(codes.T, 4, order),
        "qzeros": words(zeros.T, 4, order),
        "scales": scales.T,
    }, values


def nvfp4(shape, modelopt):
    codes, overall = torch.randint(16, shape), (0.5 + torch.rand(())) / 300 * shape[1] ** -0.5
    scales = (50 + 100 * torch.rand(shape[0], shape[1] // 16)).to(torch.float8_e4m3fn)
    values = E2M1[codes % 8] * (1 - codes // 8 * 2) * spread(scales, shape, columns=16) * overall
    pairs = (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8)
    if modelopt:
        return {
            "weight": pairs,
            "weight_scale": scales,
            "weight_scale_2": overall,
            "input_scale": torch.ones(()),
        }, values
    return {"weight_packed": pairs, "weight_scale": scales, "weight_global_scale": 1 / overall[None]}, values


def compressed(form, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}


def modelopt_fp8(shape):
    return e4m3(shape, "weight_scale", 4096, 4096, input_scale=torch.ones(()))


def modelopt_blocks(shape):
    """The scales have four dimensions. The offset of a quantized cache lies beside them."""
    tensors, values = e4m3(shape, "weight_scale", 32, 32, v_bias=torch.ones(1, 2, 1, 16))
    scales = tensors["weight_scale"].view(-(-shape[0] // 32), 1, -1, 1)
    return tensors | {"weight_scale": scales}, values


def modelopt_int8(shape):
    codes, scales = torch.randint(-128, 128, shape), random_scales(shape, 74)
    return {"weight": codes.to(torch.int8), "weight_scale": scales}, codes * spread(scales, shape)


def each_expert(write, shape):
    """Quantizes a stack of experts' matrices. Each of the module's tensors is then a stack too."""
    experts, values = zip(*(write(shape[1:]) for _ in range(shape[0])), strict=True)
    return {last: torch.stack([each[last] for each in experts]) for last in experts[0]}, torch.stack(values)


W4 = compressed("pack-quantized", num_bits=4, group_size=GROUP)
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP}
AUTO_ROUND = GPTQ | {
    "quant_method": "auto-round",
    "packing_format": "auto_round:auto_gptq",
    "block_name_to_quantize": "model.layers",
    "data_type": "int",
    "sym": False,
}
MIXED_LAYERS = {
    "model.layers.0.mlp.up_proj": {"quant_algo": "fp8_pb_wo", "group_size": 32},
    "model.layers.0.mlp.down_proj": {"quant_algo": "INT8_PB_WO", "group_size": GROUP},
    "model.visual.blocks.0.mlp.linear_fc1": {"quant_algo": "MXFP8"},
    "mtp.layers.0.mlp.experts": {"quant_algo": "W4A8_AWQ"},
}
# Name: (the writer, or several that take turns; the declaration). No ignore list is true.
FORMATS = {
    "block-fp8": (
        partial(e4m3, name="weight_scale_inv", rows=64, columns=64),
        {"quant_method": "fp8", "weight_block_size": [64, 64], "modules_to_not_convert": ["q_proj"]},
    ),
    "compressed-fp8": (
        partial(e4m3, name="weight_scale", rows=1, columns=4096),
        compressed("float-quantized", num_bits=8),
    ),
    "compressed-w8a8": (int8, compressed("int-quantized", num_bits=8)),
    "compressed-w4a16": ([partial(packed, symmetric=True), partial(packed, symmetric=False)], W4),
    "compressed-nvfp4": (
        partial(nvfp4, modelopt=False),
        compressed("nvfp4-pack-quantized", num_bits=4, group_size=16),
    ),
    "gptq": (gptq, GPTQ),
    "gptq-8-v2": (partial(gptq, bits=8, version=2), GPTQ | {"bits": 8, "checkpoint_format": "gptq_v2"}),
    "gptq-reordered": (partial(gptq, shuffled=True), GPTQ | {"desc_act": True}),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}),
    "modelopt-fp8": (modelopt_fp8, {"quant_algo": "FP8"}),
    "modelopt-mixed": (
        [partial(nvfp4, modelopt=True), modelopt_fp8],
        {"quant_algo": "NVFP4", "group_size": 16},
    ),
    "modelopt-blocks": (
        [modelopt_blocks, modelopt_int8],
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED_LAYERS},
    ),
    "auto-round": (
        [gptq, partial(gptq, bits=8)],
        AUTO_ROUND
        | {"extra_config": {".*down_proj": {"bits": 8}, ".*k_proj": {"bits": 16, "data_type": "float"}}},
    ),
}
# The sizes with which a tiny model's matrices hold whole groups, and two ranks can divide them.
SIZES = {
    "llama": {},
    "qwen3_5": {},
    "qwen3_5_moe": {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 96},
    "granitemoehybrid": {"intermediate_size": 64, "shared_intermediate_size": 96},
    "qwen3_next": {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 96},
    "nemotron_h_moe": {"moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 96},
    "gemma3": {},
    "deepseek_v3": {"moe_intermediate_size": 64, "q_lora_rank": 96, "kv_lora_rank": 96, "v_head_dim": 48},
    "deepseek_v32": {"moe_intermediate_size": 64, "q_lora_rank": 96, "kv_lora_rank": 96, "v_head_dim": 48},
    "glm_moe_dsa": {"moe_intermediate_size": 64, "q_lora_rank": 96, "kv_lora_rank": 96, "v_head_dim": 48},
    "qwen4": {},
    "qwen4_moe": {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 96, "ple_embed_dim": 64},
    "minimax_m2": {"intermediate_size": 64},
    "glm4_moe": {"moe_intermediate_size": 64},
}
_QUANTIZED = re.compile(r"_proj|lm_head|put_linear|\.w[123]\.|\.wq_b\.|\.wk\.")
_LEFT_OUT = ("in_proj_a.", "in_proj_b.", "in_proj_ba.", "k_proj", "weights_proj")


def _name(key, last):
    """transformers' stacks are parameters, such as `down_proj` with `down_proj_scale_inv`."""
    return key.removesuffix("weight") + last if key.endswith(".weight") else key + last.removeprefix("weight")


def quantize(source, name, folder, *, prediction_layer=False):
    """Returns two folders: the quantized checkpoint, and a plain one with the values that it stands for."""
    writers, declaration = FORMATS[name]
    writers = writers if isinstance(writers, list) else [writers]
    quantized, plain = (shutil.copytree(source, folder / each) for each in ("quantized", "plain"))
    torch.manual_seed(0)
    left_out = _LEFT_OUT if prediction_layer else (*_LEFT_OUT, "mtp.")
    for path in weight_files(source):
        tensors = load_file(path)
        values = dict(tensors)
        for key, tensor in sorted(tensors.items()):
            if not _QUANTIZED.search(key) or tensor.ndim < 2 or any(map(key.__contains__, left_out)):
                continue
            write = writers[("down" in key or "out" in key) % len(writers)]
            shape = tuple(tensors.pop(key).shape)
            own, values[key] = write(shape) if tensor.ndim == 2 else each_expert(write, shape)
            tensors |= {_name(key, last): each.contiguous() for last, each in own.items()}
        save_file(tensors, quantized / path.name, {"format": "pt"})
        values = {key: each.float() if each.is_floating_point() else each for key, each in values.items()}
        save_file(values, plain / path.name, {"format": "pt"})
    if "quant_algo" in declaration:
        (quantized / "hf_quant_config.json").write_text(json.dumps({"quantization": declaration}))
    else:
        config = json.loads((source / "config.json").read_text())
        (quantized / "config.json").write_text(json.dumps(config | {"quantization_config": declaration}))
    return quantized, plain
