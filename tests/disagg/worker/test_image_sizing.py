"""The largest image of a worker, the memory that it leaves for images, and whether it loads its tower."""

import json
from dataclasses import replace

import pytest

from disagg.checkpoint.overrides import read_config
from disagg.settings.options import EngineOptions, FileOptions
from disagg.settings.specs import WorkerSpec
from disagg.worker import defaults, sizing
from disagg.worker.image_sizing import image_bytes, max_image_tokens
from disagg.worker.rank import empty_runner
from tests.tiny.vision import make_vision_checkpoint

# Qwen3.5-9B. The other sizes of its layers and of its tower are the config's defaults.
QWEN = {"model_type": "qwen3_5", "vision_config": {"out_hidden_size": 4096}}
QWEN["text_config"] = {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 12288}
QWEN["text_config"] |= {"num_attention_heads": 16, "num_key_value_heads": 4, "vocab_size": 248320}
QWEN["text_config"] |= {"linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_conv_kernel_dim": 4}
QWEN["text_config"] |= {"linear_num_value_heads": 32, "linear_value_head_dim": 128}


def spec_of(folder, **options):
    return WorkerSpec(id="", role="prefill", model=str(folder), options=EngineOptions(**options))


@pytest.mark.parametrize(("name", "tokens"), [("idefics3", 16), ("gemma4", 70), ("gemma4_unified", 70)])
def test_the_processor_and_the_context_bound_an_image(tmp_path, name, tokens):
    spec = spec_of(make_vision_checkpoint(name, tmp_path))
    config = read_config(tmp_path, spec.files)
    assert max_image_tokens(spec, config) == tokens
    assert max_image_tokens(spec_of(tmp_path, max_model_len=12), config) == 12
    assert image_bytes(spec, config) > empty_runner(spec).tower_info.capacity * config.size("hidden_size") * 4


def test_images_take_their_memory_from_the_pool_but_at_most_an_eighth(tmp_path, monkeypatch, caplog):
    spec = spec_of(make_vision_checkpoint("qwen3_vl", tmp_path))
    text_only = replace(spec, files=FileOptions(language_model_only=True))
    images = image_bytes(spec, read_config(tmp_path, spec.files))

    def pool_bytes(own, room):
        monkeypatch.setattr(sizing, "host_room", lambda *_: room)
        runner = empty_runner(own)
        return runner.layout.nbytes(*sizing.pool_size(own, runner, read_config(tmp_path, own.files)))

    assert pool_bytes(text_only, 9 * images) == pytest.approx(9 * images, rel=0.01)
    assert pool_bytes(spec, 9 * images) == pytest.approx(8 * images, rel=0.01)
    assert not caplog.text
    assert pool_bytes(spec, images) == pytest.approx(images * 7 / 8, rel=0.01)
    assert "the largest images need" in caplog.text


@pytest.fixture
def qwen(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN))
    return tmp_path


@pytest.mark.parametrize(
    ("gigabytes", "options", "kwargs", "loads"),
    [
        (24, {}, None, False),
        (24, {}, "{}", True),
        (48, {}, None, True),
        (48, {"kv_cache_memory_bytes": 20 << 30}, None, False),
    ],
)
def test_a_card_loads_the_tower_if_the_cache_can_spare_it(qwen, caplog, gigabytes, options, kwargs, loads):
    spec = replace(spec_of(qwen, **options), gpus=["0"], files=FileOptions(mm_processor_kwargs=kwargs))
    assert defaults.settle_images(spec, gigabytes * 1e9).files.language_model_only != loads
    assert ("the vision tower is not loaded" in caplog.text) != loads


@pytest.mark.parametrize(("spare_gib", "loads"), [(0.75, False), (2, False), (4, True)])
def test_a_host_loads_the_tower_if_the_cache_can_spare_it(qwen, monkeypatch, spare_gib, loads):
    spec = spec_of(qwen)
    weights = sizing.weight_bytes(spec, read_config(qwen, FileOptions(language_model_only=True)))
    monkeypatch.setattr(sizing, "memory_limit", lambda: weights + int(spare_gib * 2**30))
    assert defaults.settle_images(spec).files.language_model_only != loads


def test_a_processor_that_is_not_valid_leaves_text_served(qwen, caplog):
    (qwen / "preprocessor_config.json").write_text('{"size": 448}')
    assert defaults.settle_images(spec_of(qwen)).files.language_model_only
    assert "size must be an object" in caplog.text


def test_a_chunk_holds_an_image_that_cannot_be_split(tmp_path):
    spec = spec_of(make_vision_checkpoint("gemma4_unified", tmp_path), max_num_batched_tokens=8)
    assert defaults.settle(replace(spec, gpus=["0"]), 24e9).chunk == 70
