"""The largest image of a worker, and the host memory that it leaves for images."""

from dataclasses import replace

import pytest

from disagg.checkpoint.overrides import read_config
from disagg.settings.options import EngineOptions, FileOptions, WorkerSpec
from disagg.worker import sizing
from disagg.worker.image_sizing import image_bytes, max_image_tokens
from disagg.worker.rank import empty_runner
from tests.tiny.vision import make_vision_checkpoint


def spec_of(folder, **options):
    return WorkerSpec(id="", role="prefill", model=str(folder), options=EngineOptions(**options))


@pytest.mark.parametrize(("name", "tokens"), [("idefics3", 16), ("gemma4", 70), ("gemma4_unified", 70)])
def test_the_processor_and_the_context_bound_an_image(tmp_path, name, tokens):
    spec = spec_of(make_vision_checkpoint(name, tmp_path))
    config = read_config(tmp_path, spec.files)
    assert max_image_tokens(spec, config) == tokens
    assert max_image_tokens(spec_of(tmp_path, max_model_len=12), config) == 12
    assert image_bytes(spec, config) > empty_runner(spec).tower_info.capacity * config.size("hidden_size") * 4


def test_images_take_their_memory_from_the_pool_but_never_most_of_it(tmp_path, monkeypatch, caplog):
    spec = spec_of(make_vision_checkpoint("qwen3_vl", tmp_path))
    text_only = replace(spec, files=FileOptions(language_model_only=True))
    images = image_bytes(spec, read_config(tmp_path, spec.files))

    def pool_bytes(own, room):
        monkeypatch.setattr(sizing, "host_room", lambda *_: room)
        runner = empty_runner(own)
        return runner.layout.nbytes(*sizing.pool_size(own, runner, read_config(tmp_path, own.files)))

    assert pool_bytes(text_only, 3 * images) == pytest.approx(3 * images, rel=0.01)
    assert pool_bytes(spec, 3 * images) == pytest.approx(2 * images, rel=0.01)
    assert not caplog.text
    assert pool_bytes(spec, images) == pytest.approx(images / 2, rel=0.01)
    assert "the largest images need" in caplog.text
