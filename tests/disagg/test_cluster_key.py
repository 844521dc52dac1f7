"""The default cluster key's file."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from disagg import cluster_key
from disagg.errors import DisaggError

NAME = f"disagg-{os.geteuid()}.key"


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    """Where the key goes by default. The shared folders are `tmp` and `shm` in `tmp_path`."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.delenv(cluster_key.VARIABLE, raising=False)
    monkeypatch.setattr(cluster_key, "_SHARED_FOLDERS", (tmp_path / "tmp", tmp_path / "shm"))
    return tmp_path / "home/.local/state/disagg/cluster.key"


def test_commands_that_start_at_once_get_one_private_key(path):
    together = threading.Barrier(8)

    def start(_):
        together.wait()
        return cluster_key.find(None)

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(start, range(8))) == {path.read_bytes().strip()}
    assert path.stat().st_mode & 0o777 == 0o600
    assert list(path.parent.iterdir()) == [path]


def test_a_given_key_wins_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv(cluster_key.VARIABLE, "sixteen characters")
    assert cluster_key.find(None) == b"sixteen characters"
    assert not list(tmp_path.iterdir())


def test_without_a_home_the_key_is_in_a_shared_folder_and_stays_there(tmp_path):
    (tmp_path / "home").touch()
    key = cluster_key.default()
    assert (tmp_path / "tmp" / NAME).read_bytes().strip() == key
    (tmp_path / "home").unlink()
    assert cluster_key.default() == key


@pytest.mark.parametrize("planted", ["link", "pipe", "another user's file"])
def test_what_someone_else_put_in_a_shared_folder_is_no_key(tmp_path, planted):
    (tmp_path / "home").touch()
    (tmp_path / "tmp").mkdir()
    known, place = tmp_path / "known", tmp_path / "tmp" / NAME
    known.write_text("a key that another user knows")
    known.chmod(0o600)
    if planted == "link":
        place.symlink_to(known)
    elif planted == "pipe":
        os.mkfifo(place, 0o600)
    elif os.geteuid() == 0:
        os.chown(known.rename(place), 12345, 12345)
    else:
        pytest.skip("only root can give a file away")
    assert cluster_key.default() == (tmp_path / "shm" / NAME).read_bytes().strip()


def test_a_key_that_others_can_read_or_that_was_emptied_is_named(path):
    cluster_key.default()
    path.write_text("")
    with pytest.raises(DisaggError, match=r"at least 16 characters, and .*cluster\.key has 0"):
        cluster_key.default()
    path.chmod(0o644)
    with pytest.raises(DisaggError, match=r"other users can open the cluster key .*cluster\.key"):
        cluster_key.default()


def test_with_no_folder_to_write_the_error_says_what_to_set(tmp_path):
    for name in ("home", "tmp", "shm"):
        (tmp_path / name).touch()
    with pytest.raises(DisaggError, match="set DISAGG_CLUSTER_KEY"):
        cluster_key.default()
