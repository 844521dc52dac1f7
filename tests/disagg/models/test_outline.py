"""A model's outline, beside transformers' model and the tensors of a checkpoint."""

import fnmatch
import json
import math
import re
from collections import Counter

import pytest
import torch
import transformers

from cache_manager import KVCacheManager
from disagg.checkpoint.config import Config, read_json
from disagg.checkpoint.tensors import stored_tensors
from disagg.checkpoint.vision import find_vision
from disagg.kernels.torch_set import TorchKernels
from disagg.models.families import family_module
from disagg.models.loader import Loader
from disagg.models.outline import outline
from disagg.models.parallel.collectives import Collectives
from disagg.models.weights import DummyWeights, StoredWeights
from disagg.runner.eager import EagerRunner
from tests.checkpoints import FAMILIES, make_checkpoint

_TOWER = re.compile("visual|vision_|embed_vision|connector")


def their_weights(folder):
    """The elements of the matrices of transformers' model, which is built on the meta device."""
    content = json.loads((folder / "config.json").read_text())
    # Kimi K2's publisher uses DeepSeek-V3's class, and transformers has none of its own.
    reader = transformers.DeepseekV3Config if content["model_type"] == "kimi_k2" else transformers.AutoConfig
    config = reader.from_pretrained(folder, trust_remote_code=False)
    text = config.get_text_config()
    with torch.device("meta"):
        if type(text) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            model = transformers.AutoModelForCausalLM.from_config(text, trust_remote_code=False)
        else:
            whole = transformers.AutoModelForImageTextToText.from_config(config)
            model = torch.nn.ModuleList([whole.model.language_model, whole.lm_head])
        of_tower = 0
        if find_vision(Config(folder)):
            parts = transformers.AutoModelForImageTextToText.from_config(config).model.named_parameters()
            of_tower = sum(each.numel() for name, each in parts if each.ndim > 1 and _TOWER.match(name))
    # A convolution's taps are [channels, 1, width], and Kimi's A_log is [1, 1, heads, 1].
    return of_tower + sum(
        each.numel()
        for name, each in model.named_parameters()
        if not name.endswith("bias") and (each.ndim == 2 or (each.ndim > 2 and each.shape[1] > 1))
    )


@pytest.mark.parametrize(
    ("family", "options"),
    [*((family, {}) for family in FAMILIES), ("nemotron_h_moe", {"moe_latent_size": 32})],
)
def test_the_weights_are_those_of_transformers(checkpoint, tmp_path, family, options):
    folder = make_checkpoint(family, tmp_path, **options) if options else checkpoint(family)
    assert outline(Config(folder)).weights == their_weights(folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_loaded_matrix_has_the_name_and_shape_of_the_checkpoints(checkpoint, family):
    config, stored = Config(checkpoint(family)), stored_tensors(checkpoint(family))
    load = Loader(config, StoredWeights(config.folder), TorchKernels(), Collectives(1, 2), 16, 16)
    EagerRunner(load, 1)
    for name, matrix in load.matrices.items():
        if matrix.mapped:
            shapes = [stored[each].shape for each in fnmatch.filter(stored, f"{name}.shard_*.weight")]
            assert sum(rows for rows, _ in shapes) == matrix.outputs
            assert {width for _, width in shapes} == {matrix.inputs}
            continue
        found = [stored[each] for each in fnmatch.filter(stored, f"{name}.weight") or [name]]
        shape, transposed = (matrix.outputs, matrix.inputs), family == "gpt_oss" and matrix.count > 1
        assert {each.shape[-2:] for each in found} == {shape[::-1] if transposed else shape}
        assert sum(math.prod(each.shape) for each in found) == matrix.elements


@pytest.mark.parametrize(
    ("family", "options"),
    [*((family, {}) for family in FAMILIES), ("nemotron_h_moe", {"moe_latent_size": 32})],
)
def test_a_matrix_that_a_rank_holds_whole_counts_for_each_rank(checkpoint, family, options):
    content, held = read_json(checkpoint(family) / "config.json"), Counter()

    class Counting(Loader):
        def matrix(self, parts, *_, **__):
            for part in parts:
                held[part.spec] += part.read().codes.numel()

    config = Config(checkpoint(family), content | options)
    family_module(config).build(Counting(config, DummyWeights(), TorchKernels(), Collectives(1, 2), 16, 16))
    whole = {matrix.name for matrix, elements in held.items() if elements >= matrix.elements}
    # KV heads are replicated only where there are fewer than ranks, which `replicated` does not describe.
    assert {name for name in whole if not name.endswith((".k_proj", ".v_proj"))} == {
        matrix.name for matrix in held if matrix.replicated
    }


def test_a_matrix_says_how_it_is_used(checkpoint):
    matrices = {each.name: each for each in outline(Config(checkpoint("qwen3_moe"))).matrices}
    experts = matrices["model.layers.0.mlp.experts.down_proj"]
    assert experts.count == 6
    assert experts.share_read(1) == pytest.approx(2 / 6)
    assert experts.share_read(2) == pytest.approx(1 - (4 / 6) ** 2)
    assert matrices["model.layers.0.mlp.gate"].exact
    assert not matrices["model.layers.0.self_attn.q_proj"].exact
    assert matrices["model.embed_tokens"].share_read(100) == 0
    assert matrices["lm_head"].share_read(1) == 1


def test_a_prediction_layer_adds_its_matrices_and_its_cache(hybrid_model):
    plain, predicting = (outline(Config(hybrid_model), predicts=each) for each in (False, True))
    assert {each.name.split(".")[0] for each in {*predicting.matrices} - {*plain.matrices}} == {"mtp"}
    assert predicting.layout.page_bytes == 2 * plain.layout.page_bytes


def test_ranks_divide_only_the_layout(dense_model):
    whole, divided = (outline(Config(dense_model), tp=tp) for tp in (1, 2))
    assert divided.matrices == whole.matrices
    assert divided.attention_products(0, 9) == whole.attention_products(0, 9)
    assert divided.layout.page_bytes == whole.layout.page_bytes // 2


@pytest.fixture(scope="module")
def default(tmp_path_factory):
    """Gives a folder with nothing but transformers' default config of a model type."""

    def default(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        transformers.AutoConfig.for_model(model_type).save_pretrained(folder)
        return folder

    return default


@pytest.mark.parametrize("model_type", ["gemma3_text", "deepseek_v3"])
def test_a_whole_model_is_outlined_from_its_config_without_a_large_tensor(default, model_type):
    folder = default(model_type)
    with torch.profiler.profile(profile_memory=True) as profile:
        found = outline(Config(folder))
    assert found.weights == their_weights(folder)
    assert max(event.cpu_memory_usage for event in profile.events()) < 1 << 16


def test_gemma_3_holds_little_more_than_its_windows_need(default):
    layout, token_bytes = outline(Config(default("gemma3_text"))).layout, 2 * 4 * 256 * 2
    needed = token_bytes * (4 * 32768 + 22 * 4096)  # 4 layers keep every token, and 22 a window
    assert needed <= layout.prefix_bytes(32768) < 1.15 * needed
    assert needed <= layout.prefix_bytes(32768 + 15) < 1.15 * needed

    manager, peak = KVCacheManager(4096, windows={4096: 4096}, max_chunk=512), 0
    with manager.acquire(range(32768)) as allocation:
        for end in range(512, 32768 + 1, 512):
            allocation.slide_windows(end)
            peak = max(peak, layout.nbytes(*manager.blocks_in_use))
            allocation.mark_computed(end)
            allocation.publish()
        sent = layout.nbytes(*map(len, allocation.export().by_group))
    assert needed <= peak < 1.15 * needed
    assert sent == needed


@pytest.mark.parametrize("tp", [1, 8])
def test_deepseek_v3_holds_576_values_a_token_and_layer(default, tp):
    found = outline(Config(default("deepseek_v3")), tp=tp)
    assert found.layout.prefix_bytes(1024) == 1024 * 61 * 576 * 2
    assert found.attention_products(99, 100) == 100 * 61 * 128 * (576 + 512)
    # Every rank computes the two projections to the latents, and the routers.
    repeated = (tp - 1) * (61 * (1536 + 576) + 58 * 256) * 7168
    assert found.token_products + found.head_products - repeated == pytest.approx(36.6e9, rel=0.01)


@pytest.mark.parametrize(("start", "end"), [(0, 100), (4000, 4200), (9000, 9001), (0, 9000)])
def test_a_windows_work_stops_growing_at_its_length(default, start, end):
    found = outline(Config(default("gemma3_text")))
    keys = sum(4 * (at + 1) + 22 * min(at + 1, 4096) for at in range(start, end))
    assert found.attention_products(start, end) == keys * 8 * 2 * 256
    assert found.decode_bytes(start, end) == keys * 4096
    assert found.chunk_bytes(start, end) == (4 * end + 22 * (end - max(0, start - 4095))) * 4096
