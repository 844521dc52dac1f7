"""`disagg tune`. Without a card its kernels run in the interpreter, and its clock is made up."""

import json
import logging

import pytest
import torch

from disagg import cli
from disagg.errors import DisaggError
from disagg.kernels.triton import TritonKernels, tiles, tuning
from tests.gpu.comparing import MARKS

pytestmark = MARKS

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
EXPERTS = {"num_experts_per_tok": 1, "moe_intermediate_size": 16}
CONFIG = SIZES | EXPERTS | {"model_type": "qwen3_moe", "num_experts": 2}
LATENTS = EXPERTS | {
    "model_type": "deepseek_v3",
    "intermediate_size": 16,
    "q_lora_rank": None,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 16,
    "v_head_dim": 8,
}
HEAD = "64 x 32 bfloat16"


@pytest.fixture
def tune(device, tmp_path, monkeypatch, capsys):
    """Runs the command, and returns its output. On the made-up clock, a tile of fewer rows is faster."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tuning, "MAX_PAIRS", 16)
    if device.type == "cpu":
        monkeypatch.setattr(
            "disagg.cli.tune.load_tunable_kernels", lambda dtype, _: TritonKernels(dtype, device)
        )
        monkeypatch.setattr(tuning, "do_bench", lambda action, **_: getattr(action.args[0], "rows", 1))

    def run(config=CONFIG):
        (tmp_path / "config.json").write_text(json.dumps(config))
        arguments = ["tune", str(tmp_path), "--load-format", "dummy"]
        cli.build(arguments)(arguments, standalone_mode=False)
        return capsys.readouterr().out

    return run


def tile_of_the_head(device):
    kernels = TritonKernels(torch.bfloat16, device)
    return kernels.tiles.choose(kernels.matrix(torch.zeros(64, 32)), 1)


def test_a_later_start_uses_the_tile_that_was_fastest(tune, device):
    output = tune()
    path = tiles.Card.of(device).tiles_file
    kept = json.loads(path.read_text())
    assert str(path) in output
    assert "cuBLAS" in output
    assert {HEAD, "2 x 32 x 32 bfloat16 swiglu"} <= kept.keys()
    assert list(tile_of_the_head(device)) == kept[HEAD]["16"]
    if device.type == "cpu":
        assert tile_of_the_head(device).rows == 16


@pytest.mark.parametrize(
    ("config", "forms"),
    [
        ({"model_type": "gemma3_text", "intermediate_size": 16}, {"32 x 32 bfloat16 geglu"}),
        (LATENTS, {"2 x 24 x 16 bfloat16 by head", "2 x 8 x 24 bfloat16 by head"}),
    ],
    ids=["gemma3", "deepseek_v3"],
)
def test_geglu_and_the_heads_matrices_are_tuned(tune, device, config, forms):
    tune(SIZES | config)
    assert forms <= json.loads(tiles.Card.of(device).tiles_file.read_text()).keys()


def test_a_tile_that_changes_a_bit_is_not_kept(tune, device, monkeypatch):
    def product(out, x, matrix, tile, choices, **options):
        real(out, x, matrix, tile, choices, **options)
        if tile.rows == 16 and matrix.form == HEAD:
            out[0, 0] = out[0, 0].float().nextafter(out.new_tensor(1e9).float())
        return out

    real = tuning.product
    monkeypatch.setattr(tuning, "product", product)
    tune()
    assert tile_of_the_head(device).rows > 16


@pytest.mark.parametrize(("text", "warned"), [("", True), (json.dumps({HEAD: {16: [3, 5, 7, 9, 0]}}), False)])
def test_a_damaged_file_gives_the_built_in_tiles(device, tmp_path, monkeypatch, caplog, text, warned):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    built_in, path = tile_of_the_head(device), tiles.Card.of(device).tiles_file
    path.parent.mkdir(parents=True)
    path.write_text(text)
    with caplog.at_level(logging.WARNING):
        assert tile_of_the_head(device) == built_in
    assert (str(path) in caplog.text) == warned


@pytest.mark.parametrize(
    ("name", "cause"), [("cpu", "only a GPU has tiles"), ("cuda:99", "is not available")]
)
def test_a_device_that_cannot_be_tuned_is_refused(name, cause):
    arguments = ["tune", "hybrid", "--device", name]
    with pytest.raises(DisaggError, match=cause):
        cli.build(arguments)(arguments, standalone_mode=False)
