import shutil

import pytest

from disagg.checkpoint.hub import resolve
from disagg.cli.run_batch import _origin
from disagg.settings.options import FileOptions


def origin(model, **flags):
    return _origin(resolve(str(model), None, FileOptions(**flags)), flags)


@pytest.mark.parametrize(
    ("flag", "one", "other"),
    [
        ("hf_overrides", '{"rope_theta": 5}', '{"rope_theta": 6}'),
        ("override_generation_config", '{"top_k": 5}', '{"top_k": 6}'),
    ],
)
def test_a_run_resumes_only_with_the_same_overrides(dense_model, flag, one, other):
    assert origin(dense_model, **{flag: one}) == origin(dense_model, **{flag: one})
    assert origin(dense_model, **{flag: one}) != origin(dense_model, **{flag: other})


@pytest.mark.parametrize(
    ("flag", "name"),
    [("tokenizer", "tokenizer_config.json"), ("generation_config", "generation_config.json")],
)
def test_a_run_resumes_only_if_a_named_folder_is_unchanged(dense_model, tmp_path, flag, name):
    folder = shutil.copytree(dense_model, tmp_path / "own")
    before = origin(dense_model, **{flag: folder})
    (folder / name).write_text('{"top_k": 6}')
    assert origin(dense_model, **{flag: folder}) != before
