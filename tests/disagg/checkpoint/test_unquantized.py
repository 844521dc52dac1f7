"""Lists of unquantized modules, and the estimates of memory that follow from them."""

import json

import pytest

from disagg.checkpoint.config import Config
from disagg.checkpoint.unquantized import Unquantized
from disagg.settings.options import EngineOptions
from disagg.settings.specs import WorkerSpec
from disagg.worker.sizing import matrix_bytes

MODULES = GATE, GATE_PROJ, ATTENTION, TENTH = [
    "model.layers.1.mlp.gate",
    "model.layers.1.mlp.gate_proj",
    "model.layers.1.self_attn.indexer.wk",
    "model.layers.10.self_attn.o_proj",
]


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        ({"modules_to_not_convert": ["gate"]}, {GATE}),
        ({"modules_to_not_convert": ["model.layers.*.self_attn"]}, {ATTENTION, TENTH}),
        ({"quantization": {"exclude_modules": ["model.layers.1.*"]}}, {GATE, GATE_PROJ, ATTENTION}),
        ({"ignore": ["model.language_model.layers.1.self_attn*"]}, {ATTENTION}),
        ({"ignore": ["language_model.model.layers.10"]}, {TENTH}),
        ({"ignore": [r"re:.*mlp\.(gate|up)_proj", "re:self_attn"]}, {GATE_PROJ}),
        ({"ignore": ["re:(", 3, "o_proj"], "exclude_modules": "gate"}, {TENTH}),
        (None, set()),
    ],
)
def test_a_list_names_modules_and_what_lies_within_them(declared, expected):
    assert Unquantized(declared).among(MODULES) == expected


@pytest.mark.parametrize(("quantization", "listed_bytes"), [("published", 2), ("int8", 1)])
def test_a_listed_matrix_is_sized_as_a_float_one(checkpoint, tmp_path, quantization, listed_bytes):
    (tmp_path / "config.json").write_text((checkpoint("glm_moe_dsa") / "config.json").read_text())
    declared = {"quant_algo": "NVFP4", "exclude_modules": ["model.layers.3.self_attn*"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": declared}))
    options = EngineOptions(quantization=quantization, kernels="triton")
    sizes = matrix_bytes(WorkerSpec(id="", role="decode", model="", options=options), Config(tmp_path))
    each = {matrix.name: nbytes / matrix.elements for matrix, nbytes in sizes.items()}
    assert each["model.layers.3.self_attn.o_proj"] == pytest.approx(listed_bytes, abs=0.13)
    assert each["model.layers.2.self_attn.o_proj"] == pytest.approx(0.5, abs=0.13)
