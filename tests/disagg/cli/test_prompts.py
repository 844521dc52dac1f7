import pytest

from disagg import DisaggError, SamplingParams
from disagg.cli.prompts import read_prompts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    path = tmp_path / "prompts.jsonl"
    lines = ['{"prompt": "caf\xe9\u2028"}', "", "  ", '{"prompt": [1, 2], "id": 7}']
    path.write_bytes(newline.join(lines).encode(encoding))
    prompts = {where: line.prompt for where, line in read_prompts(str(path), SamplingParams()).items()}
    assert prompts == {f"{path}, line 1": "caf\xe9\u2028", f"{path}, line 4": [1, 2]}


def test_a_line_has_its_own_id_and_parameters(tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text(
        '{"prompt": "a", "custom_id": "x", "max_tokens": 3, "logit_bias": {"7": 1}, "seed": null}'
    )
    [line] = read_prompts(str(path), SamplingParams(seed=5)).values()
    assert line == ("a", SamplingParams(seed=5, max_tokens=3, logit_bias={7: 1}), "x")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a"', "not JSON"),
        (b'{"text": "a"}', "expected"),
        (b'{"prompt": [1, true]}', "expected"),
        (b'"a"', "expected"),
        (b'{"prompt": "a", "max_tokens": 0}', "max_tokens must be"),
        (b'{"prompt": "\xe9"}', "not UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=range(7),
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    path = tmp_path / "prompts.jsonl"
    path.write_bytes(b'{"prompt": "fine"}\n\n' + line)
    with pytest.raises(DisaggError, match=f"line 3: {cause}"):
        read_prompts(str(path), SamplingParams())
