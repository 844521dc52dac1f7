"""How many slots for adapters a worker takes, and their share of its memory."""

import json

import pytest

from disagg.checkpoint.config import Config
from disagg.errors import DisaggError
from disagg.worker import sizing
from tests.disagg.worker.test_image_sizing import spec_of

# Qwen3-8B and Qwen3-30B-A3B.
_QWEN3 = {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128}
DENSE = _QWEN3 | {"model_type": "qwen3", "num_hidden_layers": 36, "num_key_value_heads": 8}
DENSE |= {"hidden_size": 4096, "intermediate_size": 12288}
MIXTURE = _QWEN3 | {"model_type": "qwen3_moe", "num_hidden_layers": 48, "num_key_value_heads": 4}
MIXTURE |= {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
DENSE_FACTORS = 43_646_976  # PEFT's trainable parameters for all-linear of rank 16


def config_of(folder, options):
    (folder / "config.json").write_text(json.dumps(options))
    return Config(folder)


@pytest.mark.parametrize(
    ("model", "options", "limits"),
    [
        (DENSE, {}, None),
        (DENSE, {"enable_lora": True}, (8, 16)),
        (DENSE, {"enable_lora": True, "max_lora_rank": 64}, (3, 64)),
        (MIXTURE, {"enable_lora": True}, (2, 16)),
        (MIXTURE, {"enable_lora": True, "max_lora_rank": 256}, (1, 256)),
        (MIXTURE, {"enable_lora": True, "max_loras": 20}, (20, 16)),
    ],
)
def test_large_adapters_get_fewer_slots_by_default(tmp_path, model, options, limits):
    assert sizing.adapter_limits(spec_of(tmp_path, **options), config_of(tmp_path, model)) == limits


def test_slots_count_as_weights(tmp_path, monkeypatch):
    config, spec = config_of(tmp_path, DENSE), spec_of(tmp_path, enable_lora=True, max_loras=100)
    plain = sizing.weight_bytes(spec_of(tmp_path), config)
    assert 1 < (sizing.weight_bytes(spec, config) - plain) / (100 * 2 * DENSE_FACTORS) < 1.5
    monkeypatch.setattr(sizing, "memory_limit", lambda: plain + (2 << 30))
    with pytest.raises(DisaggError, match="--max-loras and --max-lora-rank"):
        sizing.host_room(spec, config)


def test_the_triton_kernels_slots_are_counted_at_their_padded_rank(tmp_path):
    config = config_of(tmp_path, DENSE)
    least, padded, more = (
        sizing.weight_bytes(
            spec_of(tmp_path, enable_lora=True, kernels="triton", max_lora_rank=rank, max_loras=2), config
        )
        for rank in (1, 16, 17)
    )
    assert least == padded
    assert more > padded
