"""DeepSeek-V3.2 and GLM-5: their indexers against transformers, their configs, and what an outline counts."""

import json
import shutil

import pytest
import transformers

from disagg.checkpoint.config import Config
from disagg.errors import DisaggError
from disagg.models.loader import Formats
from disagg.models.outline import outline
from disagg.settings.options import EngineOptions
from disagg.settings.specs import WorkerSpec
from disagg.worker.sizing import weight_bytes
from tests.checkpoints import edit_config, make_checkpoint
from tests.disagg.models.driving import forced_logits, pages_of, start
from tests.disagg.models.test_families import EXACT, TORCH, error


@pytest.mark.parametrize(("family", "parts"), [("deepseek_v32", 3 + 3), ("glm_moe_dsa", 4 + 2)])
def test_a_lost_page_of_any_latents_or_indexers_keys_fails_the_comparison(checkpoint, family, parts):
    runner = start(checkpoint(family), dtype="float32")
    assert sum(part.num_layers for part in runner.layout.parts) == parts
    for part in range(parts):
        logits = forced_logits(runner, chunks=(40, 21), between=runner.pool.layer(part)[pages_of(1)[1]].zero_)
        assert error(logits, checkpoint(family)) > TORCH[2]


@pytest.mark.parametrize(
    ("family", "mistake"),
    [
        ("deepseek_v32", {"index_topk": 19}),
        ("deepseek_v32", {"index_topk": 21}),
        ("deepseek_v32", {"model_type": "glm_moe_dsa"}),  # whose indexer rotates other pairs
        ("glm_moe_dsa", {"indexer_types": ["full", "shared", "shared", "shared"]}),
    ],
    ids=str,
)
def test_a_small_mistake_fails_the_comparison(checkpoint, tmp_path, family, mistake):
    folder = shutil.copytree(checkpoint(family), tmp_path / "model")
    edit_config(folder, **mistake)
    assert error(forced_logits(start(folder, dtype="float32")), checkpoint(family)) > TORCH[2]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("deepseek_v32", {"published": False, "attention_bias": True, "index_head_dim": 16}),
        ("glm_moe_dsa", {"index_topk_pattern": "FFSS", "mlp_layer_types": ["sparse", "dense"] * 2}),
    ],
)
def test_options_and_spellings_match_transformers(tmp_path, family, options):
    folder = make_checkpoint(family, tmp_path, **options)
    assert error(forced_logits(start(folder, dtype="float32")), folder) < EXACT[2]


@pytest.mark.parametrize(
    "options",
    [
        {"head_dim": 192},
        {"index_topk_freq": 4},
        {"index_topk_freq": 4, "index_skip_topk_offset": 3},
        {"index_topk_freq": 4, "index_topk_pattern": "FSSFFSSSS"},
        {"index_topk_pattern": ["full", "shared", "full"] * 3, "first_k_dense_replace": 0},
        {"layer_types": ["deepseek_sparse_attention"] * 9, "num_experts": 16},
    ],
    ids=lambda options: "-".join(options),
)
def test_a_config_has_the_identity_of_the_one_that_transformers_saves(tmp_path, options):
    sizes = {"num_hidden_layers": 9, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 4}
    sizes |= {"vocab_size": 8, "intermediate_size": 8, "moe_intermediate_size": 8, "num_experts_per_tok": 2}
    given = {"model_type": "glm_moe_dsa", "n_routed_experts": 8} | sizes | options
    (tmp_path / "config.json").write_text(json.dumps(given))
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path / "saved")
    assert Config(tmp_path / "saved").unknown == []
    assert Config(tmp_path).computation() == Config(tmp_path / "saved").computation()


@pytest.mark.parametrize(
    ("family", "options", "named"),
    [
        ("deepseek_v32", {"index_topk_freq": 2}, "index_topk_freq.* not implemented for deepseek_v32"),
        ("deepseek_v32", {"indexer_rope_interleave": True}, "indexer_rope_interleave=true"),
        ("deepseek_v32", {"index_head_dim": 8}, r"exceeds index_head_dim \(8\)"),
        ("deepseek_v32", {"index_topk": 0}, "index_topk must be a positive integer"),
        ("deepseek_v32", {"q_lora_rank": 0}, "q_lora_rank must be a positive integer"),
        ("deepseek_v32", {"mlp_layer_types": ["dense"]}, "mlp_layer_types must be"),
        ("glm_moe_dsa", {"indexer_rope_interleave": False}, "indexer_rope_interleave=false"),
        ("glm_moe_dsa", {"rope_interleave": False}, "rope_interleave=false"),
        ("glm_moe_dsa", {"moe_router_dtype": "bfloat16"}, "moe_router_dtype"),
        ("glm_moe_dsa", {"indexer_types": ["shared"] * 4}, "indexer_types gives the first layer no indexer"),
        ("glm_moe_dsa", {"indexer_types": None, "index_topk_pattern": "FSXS"}, "index_topk_pattern must be"),
        ("glm_moe_dsa", {"indexer_types": None, "index_topk_freq": "4"}, "index_topk_freq must be"),
        ("glm_moe_dsa", {"layer_types": ["sliding_attention"] * 4}, "sliding_attention"),
    ],
)
def test_what_cannot_be_built_is_refused_by_name(checkpoint, tmp_path, family, options, named):
    shutil.copy(checkpoint(family) / "config.json", tmp_path)
    edit_config(tmp_path, **options)
    with pytest.raises(DisaggError, match=named):
        outline(Config(tmp_path))


def test_fp8_pages_leave_the_indexers_keys_in_the_models_dtype(checkpoint):
    parts = start(checkpoint("glm_moe_dsa"), formats=Formats(fp8_pages=True)).layout.parts
    assert [(part.head_dim, part.dtype) for part in parts] == [(48, "float8_e4m3fn"), (28, "bfloat16")]


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    """The config of GLM-5.2, in which 21 of 78 layers have an indexer."""
    folder = tmp_path_factory.mktemp("glm")
    transformers.GlmMoeDsaConfig(index_topk_freq=4, index_skip_topk_offset=3).save_pretrained(folder)
    return Config(folder)


@pytest.mark.parametrize("tp", [1, 8])
def test_the_outline_counts_the_chosen_latents_and_the_keys_of_each_indexer(glm, tp):
    found = outline(glm, tp=tp)
    assert found.layout.prefix_bytes(1024) == 1024 * (78 * 576 + 21 * 128) * 2
    assert found.decode_bytes(2047, 2048) == 2048 * 78 * 576 * 2
    assert found.decode_bytes(9999, 10000) == (2048 * 78 * 576 + 10000 * 21 * 128) * 2
    assert found.attention_products(9999, 10000) == 2048 * 78 * 64 * 1088 + tp * 10000 * 21 * 32 * 128


def test_every_rank_is_charged_for_the_indexers_the_routers_and_the_projections_to_the_latents(glm):
    def held(tp):
        return weight_bytes(WorkerSpec(id="", role="decode", model="", tp=tp, options=EngineOptions()), glm)

    indexer = 32 * 128 * 2048 + (128 + 32) * 6144
    assert held(8) - held(1) == 7 * 2 * (21 * indexer + (75 * 256 + 78 * (2048 + 576)) * 6144)
