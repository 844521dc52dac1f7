"""The memory of a published model's largest images, on meta tensors."""

import pytest

from cache_manager import KVPool
from disagg.protocol.images import MAX_BEGUN_IMAGES, Image, Pixels, TowerWork
from disagg.protocol.sampling_params import SamplingParams
from disagg.protocol.step import Step
from disagg.runner.cuda import DeviceQueue
from disagg.runner.graph import GraphRunner
from disagg.worker import image_sizing
from disagg.worker.sizing import pool_size
from tests.gpu.published import META, loader, step
from tests.gpu.test_sizes import CARD, Meter, launches, peak_of, worker  # noqa: F401  # `launches` is a fixture

pytestmark = pytest.mark.triton

SIDE = 128  # in tokens, of the largest image that Qwen's processor makes
# Qwen3-VL-8B, with 3 of its tower's 27 layers. The tower's other sizes are the config's defaults.
CONFIG = {
    "model_type": "qwen3_vl",
    "text_config": {
        "num_hidden_layers": 36,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 151936,
    },
    "vision_config": {"out_hidden_size": 4096, "depth": 3, "deepstack_visual_indexes": [0, 1, 2]},
}


def test_the_largest_images_fit_beside_the_pool(monkeypatch, tmp_path):
    monkeypatch.setattr(DeviceQueue, "peak_bytes", lambda _, action: peak_of(action))
    monkeypatch.setattr(image_sizing, "max_image_tokens", lambda *_: SIDE**2)
    with Meter() as meter:
        load = loader(CONFIG, max_model_len=65536)
        load.config.folder, load.max_image_tokens = tmp_path, SIDE**2
        runner = GraphRunner(load, 256, graphs=False, max_prefill_tokens=8192)
        runner.attach(KVPool(runner.layout, *pool_size(worker(1), runner, load.config), device=META))
        meter.peak = meter.live

        pixels, stages = (
            Pixels(32 * SIDE, 32 * SIDE, bytes(3 * (32 * SIDE) ** 2)),
            runner.tower_info.stages(SIDE**2),
        )
        names = [bytes([number]) for number in range(MAX_BEGUN_IMAGES)]
        runner.launch(Step([], tower=[TowerWork(name, 0, stages - 1, pixels) for name in names]))
        work = step([8192], SamplingParams())
        work.tower = [TowerWork(name, stages - 1, stages) for name in names]
        work.inputs[0].setup.images = [Image(names[0], 0, SIDE, SIDE)]
        runner.launch(work)
    assert 0.8 * CARD < meter.peak < 0.9 * CARD - 2**30
    assert image_sizing.image_bytes(worker(1), load.config) == pytest.approx(runner._image_bytes, rel=0.5)
