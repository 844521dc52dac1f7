"""Vision towers against transformers, and which checkpoints have one."""

import functools
import json
import shutil

import pytest
import torch
from PIL import Image, ImageDraw
from safetensors.torch import load_file, save_file

from disagg.checkpoint.config import Config, read_json
from disagg.checkpoint.facts import read_facts
from disagg.checkpoint.hub import Checkpoint, fetch
from disagg.checkpoint.identity import identify
from disagg.checkpoint.image_tokens import ImageTokens
from disagg.checkpoint.overrides import read_config
from disagg.checkpoint.vision import NoTower, UnsupportedTower, image_computation, read_vision
from disagg.images.families import processor_for
from disagg.kernels import load_kernels
from disagg.models.families import family_module
from disagg.models.loader import Formats, Loader
from disagg.models.outline import outline
from disagg.models.parallel.collectives import Collectives
from disagg.models.weights import DummyWeights, StoredWeights
from disagg.protocol.images import Pixels
from disagg.settings.options import FileOptions
from tests.tiny.vision import TOWERS, make_vision_checkpoint, random_pixels, reference_embeddings

KINDS = ["idefics3", "qwen3_vl", "gemma4", "gemma4_unified"]  # one of each module


@pytest.fixture(scope="module")
def pictured(tmp_path_factory):
    return functools.cache(lambda name: make_vision_checkpoint(name, tmp_path_factory.mktemp(name)))


def tower_of(config, kernels="native", ranks=(0, 1), formats=None, weights=None):
    config = config if isinstance(config, Config) else Config(config)
    kernel_set = load_kernels(kernels, torch.float32 if kernels == "torch" else torch.bfloat16, "cpu")
    weights = weights or StoredWeights(config.folder, config.quantization)
    load = Loader(config, weights, kernel_set, Collectives(*ranks), 16, 16, formats)
    return family_module(config).build(load).tower, kernel_set


def with_vision(folder, **options):
    content = read_json(folder / "config.json")
    return Config(folder, content | {"vision_config": content["vision_config"] | options})


@pytest.mark.parametrize(("kernels", "tolerance"), [("torch", 2e-5), ("native", 0.02)])
@pytest.mark.parametrize("name", TOWERS)
def test_embeddings_are_those_of_transformers(pictured, name, kernels, tolerance):
    tower, _ = tower_of(pictured(name), kernels)
    # transformers' Idefics3 takes only squares.
    for rows, columns in [(4, 4), (1, 1), (2, 2)] if name == "idefics3" else [(3, 5), (1, 1), (9, 2), (1, 7)]:
        pixels = random_pixels(rows * tower.token_side, columns * tower.token_side)
        ours, theirs = tower.encode(pixels), reference_embeddings(pictured(name), pixels)
        assert ours.dtype == torch.float32
        assert ours.shape == (rows * columns, tower.width)
        assert (ours - theirs).abs().max() < tolerance * theirs.abs().max()


def test_the_unified_gemma_loads_under_transformers_own_names(pictured, tmp_path):
    saved = make_vision_checkpoint("gemma4_unified", tmp_path, published=False)
    assert "model.embed_vision.pos_embedding" in load_file(saved / "model.safetensors")
    own, published = (
        tower_of(each)[0].encode(random_pixels(24, 36)) for each in (saved, pictured("gemma4_unified"))
    )
    assert torch.equal(own, published)


@pytest.mark.parametrize("name", KINDS)
def test_an_images_bits_depend_on_that_image_alone(pictured, name, monkeypatch):
    tower, kernels = tower_of(pictured(name))
    pixels, other = random_pixels(96, 120), random_pixels(24, 48, seed=1)
    alone = tower.encode(pixels)
    kernels.use_cores([0, 1])
    tower.info.band = 3
    image = tower.begin(pixels)
    for stage in range(tower.info.stages(len(alone))):
        found = tower.run(image, stage, stage + 1)
        if stage == 1:
            tower.encode(other)
    assert torch.equal(found, alone)
    assert torch.equal(tower_of(pictured(name), ranks=(1, 2))[0].encode(pixels), alone)
    assert torch.equal(tower_of(pictured(name), formats=Formats("int8"))[0].encode(pixels), alone)
    monkeypatch.setattr("disagg.models.towers.tower.PATCHES_AT_ONCE", 50)
    assert torch.equal(tower.encode(pixels), alone)


def test_a_layer_is_two_passes_and_stages_run_in_order(pictured):
    tower, _ = tower_of(pictured("qwen3_vl"))
    assert tower.info.passes == 6
    assert tower.deepstack == 2
    with pytest.raises(ValueError, match="stages 1 to 2 cannot follow 0 of 6"):
        tower.run(tower.begin(random_pixels(8, 8)), 1, 2)


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (random_pixels(12, 16), "no whole tokens"),
        (Pixels(0, 12, b""), "no whole tokens"),
        (Pixels(12, 12, b"abc"), "cannot have 3 bytes"),
        (random_pixels(12, 4104), "longer than the tower's 1024 positions"),
    ],
    ids=["ragged", "empty", "short", "long"],
)
def test_pixels_that_do_not_fit_are_refused(pictured, pixels, message):
    with pytest.raises(ValueError, match=message):
        tower_of(pictured("gemma4"))[0].begin(pixels)


@pytest.mark.parametrize("name", KINDS)
def test_a_dummy_tower_gives_finite_embeddings(pictured, name):
    tower, _ = tower_of(pictured(name), weights=DummyWeights())
    assert tower.encode(random_pixels(24, 48)).isfinite().all()


@pytest.mark.parametrize("name", KINDS)
def test_the_outline_counts_the_towers_weights_but_not_in_a_step_of_text(pictured, name):
    folder = pictured(name)
    whole, text = (
        outline(read_config(folder, FileOptions(language_model_only=off))) for off in (False, True)
    )
    stored = load_file(folder / "model.safetensors").items()
    of_tower = [each for key, each in stored if any(word in key for word in ("vis", "connector"))]
    assert whole.weights - text.weights == sum(each.numel() for each in of_tower if each.ndim > 1)
    assert whole.token_products == text.token_products
    assert {each.share_read(100) for each in {*whole.matrices} - {*text.matrices}} == {0}


def test_language_model_only_skips_the_tower_and_keeps_the_models_identity(pictured):
    config = read_config(pictured("qwen3_5"), FileOptions(language_model_only=True))
    assert tower_of(config)[0] is None
    assert config.computation() == Config(pictured("qwen3_5")).computation()
    assert image_computation(config) == image_computation(Config(pictured("qwen3_5")))
    with pytest.raises(NoTower, match="--language-model-only"):
        read_vision(config)


@pytest.mark.parametrize(
    ("family", "message"), [("llama", "has no vision tower"), ("qwen3_5", "weights lack model.visual")]
)
def test_a_checkpoint_without_a_tower_serves_text(checkpoint, family, message):
    assert tower_of(checkpoint(family))[0] is None
    with pytest.raises(NoTower, match=message):
        read_vision(Config(checkpoint(family)))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("qwen3_5", {"hidden_act": "relu"}, 'hidden_act="relu" is not implemented'),
        ("qwen3_5", {"deepstack_visual_indexes": [1]}, "deepstack_visual_indexes"),
        ("qwen3_5", {"rope_parameters": {"rope_type": "yarn"}}, 'rope_type="yarn"'),
        ("qwen3_5", {"rope_parameters": 3}, "must be objects"),
        ("qwen3_5", {"num_heads": 8}, r"hidden_size \(48\) must be a multiple of 32"),
        ("qwen3_5", {"out_hidden_size": 80}, "out_hidden_size"),
        ("qwen3_5", {"num_position_embeddings": 24}, "must be a square"),
        ("qwen3_vl", {"deepstack_visual_indexes": "all"}, "must be a list of layers"),
        ("idefics3", {"patch_size": [4, 4]}, "patch_size must be a positive integer"),
        ("idefics3", {"num_channels": 1}, "num_channels=1"),
        ("gemma4", {"num_key_value_heads": 3}, "must divide the 4 heads"),
    ],
)
def test_an_option_that_we_lack_is_named_and_the_model_serves_text(pictured, name, options, message):
    config = with_vision(pictured(name), **options)
    with pytest.raises(UnsupportedTower, match=message):
        read_vision(config)
    assert tower_of(config)[0] is None


@pytest.mark.parametrize("name", TOWERS)
def test_every_option_that_transformers_saves_is_known(pictured, name):
    assert read_vision(Config(pictured(name))).unknown == []
    assert read_vision(with_vision(pictured(name), novelty=1)).unknown == ["novelty"]


def test_a_tower_that_does_not_fit_its_config_is_left_out(pictured, caplog):
    assert tower_of(with_vision(pictured("qwen3_5"), intermediate_size=64))[0] is None
    assert "linear_fc1" in caplog.text


def test_sections_that_are_not_valid_leave_text_served(pictured):
    config = read_config(pictured("qwen3_5"), FileOptions(hf_overrides={"mrope_section": [2, 2]}))
    with pytest.raises(UnsupportedTower, match="mrope_section"):
        read_vision(config)
    assert tower_of(config)[0] is None


@pytest.mark.parametrize(
    ("options", "expected"), [({}, True), ({"use_bidirectional_attention": None}, False)]
)
def test_the_unified_gemma_is_bidirectional_unless_it_says_otherwise(pictured, options, expected):
    content = read_json(pictured("gemma4_unified") / "config.json")
    del content["text_config"]["use_bidirectional_attention"]
    content["text_config"] |= options
    assert ImageTokens.of(Config(pictured("gemma4_unified"), content)).bidirectional == expected


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("qwen3_5", {"vision_config": {"depth": 1}}),
        ("qwen3_5", {"mrope_section": [1, 2, 1]}),
        ("qwen4", {"image_token_id": 7}),
        ("idefics3", {"scale_factor": 4}),
        ("gemma4", {"pad_token_id": 7}),
        ("gemma4", {"use_bidirectional_attention": "vision"}),
    ],
)
def test_an_option_for_images_changes_their_tokens_and_not_the_identity_of_text(pictured, name, overrides):
    plain, changed = (
        Checkpoint("tiny", pictured(name), files=FileOptions(hf_overrides=each)) for each in (None, overrides)
    )
    ours, theirs = identify(plain, None), identify(changed, None)
    assert ours.config == theirs.config
    assert len(ours.images.items() - theirs.images.items()) == 1
    assert processor_for(plain).salt != processor_for(changed).salt


def test_the_processors_nested_config_sets_the_normalization(pictured, tmp_path):
    folder = shutil.copytree(pictured("idefics3"), tmp_path / "copy")
    nested = {"image_mean": 0.25, "image_std": [1, 2, 4], "rescale_factor": 0.5}
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": nested}))
    assert read_vision(Config(folder)).scale == (0.5, 0.25, 0.125)
    assert read_vision(Config(folder)).shift == (-0.25, -0.125, -0.0625)
    assert image_computation(Config(folder)) != image_computation(Config(pictured("idefics3")))
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": {"image_std": 0}}))
    with pytest.raises(UnsupportedTower, match="image_std cannot be 0"):
        read_vision(Config(folder))


def test_a_copy_without_the_processors_files_is_normalized_as_published(pictured, tmp_path):
    shutil.copy(pictured("qwen3_5") / "config.json", tmp_path)
    assert read_vision(Config(tmp_path)).shift == (-1, -1, -1)


@pytest.mark.parametrize("in_tower", [False, True])
def test_a_quantized_checkpoints_tower_loads_as_it_is_stored(pictured, tmp_path, in_tower):
    folder = shutil.copytree(pictured("qwen3_5"), tmp_path / "fp8")
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if ".mlp." in name and name.endswith(".weight")]:
        if in_tower or "visual" not in name:
            scale = tensors[name].float().abs().max() / 448
            tensors |= {name: (tensors[name] / scale).to(torch.float8_e4m3fn), f"{name}_scale": scale}
    save_file(tensors, folder / "model.safetensors")
    config = Config(
        folder, read_json(folder / "config.json") | {"quantization_config": {"quant_method": "fp8"}}
    )
    quantized, plain = (
        tower_of(each)[0].encode(random_pixels(24, 40)) for each in (config, pictured("qwen3_5"))
    )
    assert torch.equal(quantized, plain) != in_tower
    assert (quantized - plain).norm() < 0.05 * plain.norm()


def test_a_tower_in_a_format_that_we_lack_is_left_out(pictured):
    def config(module):
        layers = {"model.layers.0.mlp.up_proj": {"quant_algo": "FP8"}, module: {"quant_algo": "MXFP8"}}
        declared = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
        return Config(folder, read_json(folder / "config.json") | {"quantization_config": declared})

    folder = pictured("qwen3_5")
    assert read_vision(config("mtp.fc")) == read_vision(Config(folder))
    with pytest.raises(UnsupportedTower, match=r"blocks.0.attn.qkv: .*MXFP8"):
        read_vision(config("model.visual.blocks.0.attn.qkv"))


def test_the_start_warns_of_a_tower_that_is_not_loaded(pictured, caplog):
    overrides = json.dumps({"vision_config": {"hidden_act": "relu"}})
    read_facts(Checkpoint("tiny", pictured("qwen3_5"), files=FileOptions(hf_overrides=overrides)))
    assert 'hidden_act="relu" is not implemented. The model serves only text.' in caplog.text


def test_smolvlms_trained_tower_gives_the_embeddings_of_transformers():
    folder = fetch("HuggingFaceTB/SmolVLM-256M-Instruct")
    assert Config(folder).unknown == []
    assert read_vision(Config(folder)).unknown == []
    ImageDraw.Draw(picture := Image.new("RGB", (64, 64), "white")).text((10, 25), "Harbour", fill="red")
    pixels = Pixels(256, 256, picture.resize((256, 256)).tobytes())
    ours, theirs = tower_of(folder)[0].encode(pixels), reference_embeddings(folder, pixels)
    assert (ours - theirs).norm() < 0.01 * theirs.norm()
