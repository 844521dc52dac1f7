import pytest

from disagg import DisaggError
from disagg.text_files import read_lines, read_text

TEXT = "caf\xe9\n\u4e0a\u2028\n"  # in UTF-16, \u4e0a has the byte of a newline


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")],
)
def test_a_file_as_people_save_it_gives_the_clean_text(tmp_path, mark, encoding, newline):
    (path := tmp_path / "file").write_text(mark + TEXT, encoding, newline=newline)
    assert read_text(path) == TEXT


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_another_encoding_is_refused_as_a_whole(tmp_path, encoding):
    (path := tmp_path / "file").write_text("{}\n{}\n", encoding)
    with pytest.raises(DisaggError, match="file: not UTF-8, nor UTF-16 with a byte-order mark"):
        read_lines(path)


@pytest.mark.parametrize("data", [TEXT.encode() + b"\xe9", TEXT.encode("utf-16") + b"a"])
def test_bytes_that_do_not_decode_are_named_by_file_and_line(tmp_path, data):
    (path := tmp_path / "file").write_bytes(data)
    with pytest.raises(DisaggError, match="file: line 3: not UTF-8"):
        read_text(path)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(DisaggError, match="absent: No such file"):
        read_text(tmp_path / "absent")


def test_files_that_were_joined_lose_every_mark(tmp_path):
    (path := tmp_path / "file").write_bytes("a\n\n".encode("utf-8-sig") + "b\n".encode("utf-8-sig"))
    assert read_lines(path) == {1: "a", 3: "b"}
