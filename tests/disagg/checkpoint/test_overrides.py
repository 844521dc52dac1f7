import json
import shutil

import pytest

from disagg import DisaggError
from disagg.checkpoint.config import Config
from disagg.checkpoint.facts import read_facts
from disagg.checkpoint.hub import resolve
from disagg.checkpoint.identity import identify
from disagg.settings.options import FileOptions
from disagg.text import Tokenizer
from tests.checkpoints import make_checkpoint

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.fixture
def edited(tmp_path):
    return lambda model, **options: resolve(str(model), None, FileOptions(download_dir=tmp_path, **options))


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    "changes", [{"rope_scaling": YARN}, {"rope_parameters": YARN}, {"text_config": {"rope_parameters": YARN}}]
)
def test_an_override_reaches_the_text_model_however_it_is_spelled(
    hybrid_model, tmp_path, edited, changes, nested
):
    model = shutil.copytree(hybrid_model, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config = config.get("text_config", config)
    (model / "config.json").write_text(
        json.dumps({"model_type": "qwen3_5", "text_config": config} if nested else config)
    )
    checkpoint = edited(model, hf_overrides=changes | {"max_position_embeddings": 100})
    before, after = Config(model), checkpoint.config()
    assert (after.max_positions, after.get("rope_type")) == (256, "yarn")
    assert after.get("rope_theta") == before.get("rope_theta")
    assert checkpoint.folder == model
    assert identify(checkpoint, None).config != identify(edited(model), None).config


@pytest.mark.parametrize("published", [False, True])
@pytest.mark.parametrize(
    ("changes", "changed"),
    [
        ({"rope_theta": 70.0}, {"rope_theta": 70.0}),
        ({"rope_local_base_freq": 70.0}, {"rope_local_base_freq": 70.0}),
        ({"rope_parameters": {"full_attention": {"factor": 3.0}}}, {"factor": 3.0}),
        ({"rope_parameters": {"sliding_attention": {"rope_theta": 70.0}}}, {"rope_local_base_freq": 70.0}),
        ({"rope_scaling": None}, {"rope_type": "default", "factor": None}),
    ],
    ids=str,
)
def test_an_override_of_gemmas_rope_changes_just_what_it_names(tmp_path, edited, published, changes, changed):
    model = make_checkpoint("gemma3", tmp_path / "model", published=published)
    before = {"rope_theta": 5000.0, "rope_local_base_freq": 300.0, "rope_type": "linear", "factor": 2.0}
    after = edited(model, hf_overrides=changes).config()
    assert {name: after.get(name) for name in before} == before | changed


def test_sampling_defaults_change_and_end_tokens_stay(dense_model, tmp_path, edited):
    model = shutil.copytree(dense_model, tmp_path / "model")
    (model / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 5, "eos_token_id": 77}')
    for options, expected in [
        ({"generation_config": "vllm"}, {}),
        ({"override_generation_config": {"top_k": 9}}, {"temperature": 0.6, "top_k": 9}),
        ({"generation_config": model, "override_generation_config": '{"top_k": null}'}, {"temperature": 0.6}),
    ]:
        facts = read_facts(edited(model, **options))
        assert (facts.sampling_defaults, 77 in facts.eos_token_ids) == (expected, True)


def test_another_tokenizer(dense_model, smollm, edited):
    assert Tokenizer.load(edited(dense_model, tokenizer=smollm).tokenizer).encode("a cat") == [81, 2644]
    assert edited(dense_model).tokenizer == dense_model


def test_only_the_operators_max_new_tokens_limits_every_request(dense_model, tmp_path, edited):
    model = shutil.copytree(dense_model, tmp_path / "model")
    (model / "generation_config.json").write_text('{"max_new_tokens": 5}')
    assert read_facts(edited(model)).longest_answer is None
    assert read_facts(edited(model, generation_config=model)).longest_answer == 5
    assert read_facts(edited(model, override_generation_config={"max_tokens": 7})).longest_answer == 7


def test_a_change_of_directory_loses_no_folder(dense_model, tmp_path, edited, monkeypatch):
    own = shutil.copytree(dense_model, tmp_path / "own")
    (own / "generation_config.json").write_text('{"top_k": 3}')
    monkeypatch.chdir(tmp_path)
    checkpoint = edited(dense_model, tokenizer="own", generation_config="own")
    monkeypatch.chdir("/")
    assert checkpoint.tokenizer == own
    assert read_facts(checkpoint).sampling_defaults == {"top_k": 3}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tokenizer": "/"}, "no tokenizer.json"),
        ({"generation_config": "/nowhere"}, "cannot read /nowhere"),
        ({"override_generation_config": {"temprature": 1}}, "not temprature"),
        ({"override_generation_config": {"top_p": 7}}, "top_p must be"),
        ({"hf_overrides": "[1]"}, "hf_overrides must be a JSON object"),
        ({"hf_overrides": {"hidden_act": "gelu"}}, "hidden_act"),
    ],
)
def test_a_mistake_is_named(dense_model, edited, options, cause):
    with pytest.raises(DisaggError, match=cause):
        edited(dense_model, **options)
