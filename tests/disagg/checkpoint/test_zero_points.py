"""Which checkpoints an earlier release read wrongly. Only their stores' folders may be given up."""

import pytest
import torch
from safetensors.torch import save_file

from disagg.checkpoint.quantization import read_quantization
from disagg.checkpoint.tensors import stored_tensors
from disagg.checkpoint.zero_points import has_misleading_zero_points
from tests.quantizing import FORMATS, GPTQ, compressed, words

V2 = GPTQ | {"checkpoint_format": "gptq_v2"}
AWQ = FORMATS["awq"][1]
PACKED = compressed("pack-quantized", num_bits=4, group_size=32, symmetric=True)


def uniform(code, bits=4):
    return words(torch.full((2, 16), code), bits)


@pytest.mark.parametrize(
    ("declared", "zeros", "misleads"),
    [
        (GPTQ | {"sym": True}, uniform(7), False),
        (GPTQ | {"sym": True}, uniform(8), True),
        (GPTQ | {"sym": True}, uniform(0), True),
        (GPTQ | {"sym": True, "bits": 8}, uniform(127, 8), False),
        (GPTQ | {"sym": True, "bits": 8}, uniform(128, 8), True),
        (GPTQ | {"sym": False}, uniform(8), False),
        (GPTQ | {"sym": None}, uniform(7), False),
        (GPTQ | {"sym": None}, uniform(8), True),
        (GPTQ | {"sym": None}, words(torch.tensor([[8] * 15 + [3]]), 4), False),
        (V2 | {"sym": True}, uniform(8), False),
        (V2 | {"sym": True}, uniform(7), True),
        (AWQ, uniform(7), False),
        (AWQ | {"zero_point": False}, uniform(0), True),
        (PACKED, uniform(8), False),
        (PACKED, uniform(0), True),
        (compressed("int-quantized", num_bits=8, symmetric=True), torch.zeros(16, dtype=torch.int8), False),
    ],
)
def test_zero_points_mislead_only_if_obeying_them_gives_other_weights(tmp_path, declared, zeros, misleads):
    last = "weight_zero_point" if declared["quant_method"] == "compressed-tensors" else "qzeros"
    save_file({f"model.up.{last}": zeros, "model.up.scales": torch.ones(2)}, tmp_path / "model.safetensors")
    assert has_misleading_zero_points(read_quantization(declared, None), stored_tensors(tmp_path)) == misleads
