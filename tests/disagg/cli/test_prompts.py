import pytest

from disagg import DisaggError
from disagg.cli.prompts import read_prompts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    path = tmp_path / "prompts.jsonl"
    lines = ['{"prompt": "caf\xe9\u2028"}', "", "  ", '{"prompt": [1, 2], "id": 7}']
    path.write_bytes(newline.join(lines).encode(encoding))
    assert read_prompts(str(path)) == {f"{path}, line 1": "caf\xe9\u2028", f"{path}, line 4": [1, 2]}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a"', "not JSON"),
        (b'{"text": "a"}', "expected"),
        (b'{"prompt": [1, true]}', "expected"),
        (b'"a"', "expected"),
        (b'{"prompt": "\xe9"}', "not UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=range(6),
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    path = tmp_path / "prompts.jsonl"
    path.write_bytes(b'{"prompt": "fine"}\n\n' + line)
    with pytest.raises(DisaggError, match=f"line 3: {cause}"):
        read_prompts(str(path))
