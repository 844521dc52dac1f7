"""The folder of format 1, on a real disk."""

import contextlib
import json
import os
import shutil
import sqlite3
from pathlib import Path

import pytest

from cache_manager import Groups
from disagg.errors import DisaggError
from disagg.protocol.peers import Numerics
from disagg.store.catalog import Catalog
from disagg.store.folder import Folder, UnusableFolder

FIXTURE = Path(__file__).with_name("format_1")
MODEL = {"model_type": '"qwen3_5"', "weights": "0123", "page_size": "4"}
PAGE, SLOT = 64, 5000
TOKENS = list(range(1000, 1010))


@contextlib.contextmanager
def opened(path, model=MODEL, budget=2 << 20):
    with contextlib.closing(Folder(path)) as folder:
        folder.open(model, Groups(4, stateful=True), [PAGE, SLOT], budget)
        yield folder, Catalog(folder.geometry, folder.blocks())


def contents(number, block):
    return [bytes([number + 1]) * PAGE] * (not block.after or block.tail > 0) + [b"state" * 1000] * bool(
        block.after
    )


def fill(path, tokens=TOKENS, **options):
    with opened(path, **options) as (folder, catalog):
        blocks, new = catalog.add(tokens, "tenant")
        for number in new:
            folder.write(blocks[number], contents(number, blocks[number]))
        folder.record(blocks, catalog.dropped)


def read(path, tokens=TOKENS, **options):
    """The length of the hit, once its bytes have been compared."""
    with opened(path, **options) as (folder, catalog):
        length, blocks = catalog.find([*tokens, 7], "tenant")
        for number, block in enumerate(blocks):
            parts = [memoryview(bytearray(len(part))) for part in contents(number, block)]
            folder.read(block, parts)
            assert parts == contents(number, block)
        return length


def snapshot(path):
    return {file.name: (file.read_bytes(), file.stat().st_mtime_ns) for file in path.iterdir()}


@pytest.fixture
def path(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "store")


def test_a_folder_of_format_1_opens_whole(path):
    assert read(path) == 10


def test_only_its_owner_can_read_a_new_folder(tmp_path):
    fill(path := tmp_path / "new")
    with opened(path):
        assert {each.stat().st_mode & 0o777 for each in path.iterdir()} == {0o600}
    assert (path.stat().st_mode & 0o777, read(path)) == (0o700, 10)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:5000],
        lambda data: data[:20] + b"\xff" + data[21:],
        lambda data: data[4096:8192] + data[4096:],
    ],
    ids=["torn", "flipped", "misplaced"],
)
def test_a_damaged_block_is_noticed(path, damage):
    (path / "store.blocks").write_bytes(damage((path / "store.blocks").read_bytes()))
    with pytest.raises(ValueError, match="checksum"):
        read(path)


@pytest.mark.parametrize(
    "change", [None, "cells = 7", "cells = x'ffffffff'", "used = 'x'", "key = 1 WHERE tail"]
)
def test_a_damaged_index_costs_only_its_blocks(path, change):
    if change:
        with contextlib.closing(sqlite3.connect(path / "store.sqlite")) as index, index:
            index.execute(f"UPDATE blocks SET {change}")
    else:
        (path / "store.sqlite").write_bytes(b"x" * 9000)
    assert read(path) == 0
    fill(path)
    assert read(path) == 10


@pytest.mark.parametrize(
    ("manifest", "error", "cause"),
    [
        (
            lambda text: text.replace("0123", "4567"),
            UnusableFolder,
            "of another model: its weights is 4567, and ours 0123",
        ),
        (lambda text: text[:40], UnusableFolder, "store.json is damaged"),
        (lambda text: json.dumps({"format": 2}), DisaggError, "of format 2, and this release reads format 1"),
        (lambda text: "", UnusableFolder, "store.json is empty or missing"),
        (lambda text: "\0" * 200, UnusableFolder, "store.json is damaged"),
        (lambda text: "[" * 100_000, UnusableFolder, "store.json is damaged"),
        (lambda text: "null", UnusableFolder, "store.json is damaged"),
        (lambda text: text.replace('"format": 1', '"format": "x"'), UnusableFolder, "store.json is damaged"),
    ],
)
def test_a_folder_that_is_not_ours_is_left_untouched(path, manifest, error, cause):
    (path / "store.json").write_text(manifest((path / "store.json").read_text()))
    before = snapshot(path)
    with pytest.raises(DisaggError, match=cause) as raised:
        read(path)
    assert (raised.type, snapshot(path)) == (error, before)


@pytest.mark.parametrize("replace", [lambda file: None, Path.mkdir], ids=["missing", "unreadable"])
def test_a_manifest_that_cannot_be_read_only_makes_the_folder_unusable(path, replace):
    (path / "store.json").unlink()
    replace(path / "store.json")
    before = sorted(path.iterdir())
    with pytest.raises(UnusableFolder, match=r"store\.json is"):
        read(path)
    assert sorted(path.iterdir()) == before


def test_a_folder_remembers_the_numerics_that_filled_it_and_that_some_are_unknown(path, tmp_path):
    native, manifest = Numerics("native", "avx2", 2), (path / "store.json").read_bytes()
    for folder_path, earlier in ((path, [Numerics()]), (tmp_path / "new", [])):
        with opened(folder_path) as (folder, catalog):
            assert folder.filled_by == earlier
            folder.note_numerics(native)
            folder.record(catalog.add(range(4), "")[0], [])
        with opened(folder_path) as (folder, _):
            assert folder.filled_by == [*earlier, native]
    assert read(path) == 10
    assert (path / "store.json").read_bytes() == manifest


def test_if_the_index_missed_an_eviction_the_newer_blocks_keep_their_cells(path):
    with opened(path) as (folder, catalog):
        for block in catalog.find(TOKENS, "tenant")[1]:
            catalog.drop(block)
        blocks, _ = catalog.add(range(10), "tenant")
        for number, block in enumerate(blocks):
            folder.write(block, contents(number, block))
        folder.record(blocks, [])
    assert read(path, range(10)) == 10


def test_no_flipped_bit_in_the_index_stops_a_store(path):
    sound = (path / "store.sqlite").read_bytes()
    for at in (at for at, byte in enumerate(sound) if byte):
        (path / "store.sqlite").write_bytes(sound[:at] + bytes([sound[at] ^ 128]) + sound[at + 1 :])
        with opened(path) as (_, catalog):
            assert len(catalog) <= 3


def test_an_index_that_is_only_busy_is_kept(path):
    with contextlib.closing(sqlite3.connect(path / "store.sqlite")) as index:
        index.execute("SELECT * FROM blocks").fetchall()
        with pytest.raises(sqlite3.OperationalError, match="locked"):
            read(path)
    assert read(path) == 10


def test_a_size_without_its_unit_or_no_size_at_all_loses_nothing(path, monkeypatch):
    with pytest.raises(DisaggError, match="store_disk is 100 bytes, and the shortest prefix takes"):
        read(path, budget=100)
    monkeypatch.setattr("disagg.store.folder._DEFAULT_BYTES", 100)
    assert read(path, budget=None) == 10


def test_a_second_store_is_refused(path):
    with opened(path):
        before = snapshot(path)
        with pytest.raises(DisaggError, match=r"another store has .* open"):
            Folder(path)
        assert snapshot(path) == before


def test_it_keeps_within_its_size_even_a_smaller_one_and_leaves_other_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for budget in (2 << 20, 1200 << 10):
        for first in range(12):
            fill(tmp_path, range(first, first + 120), budget=budget)
            assert sum(each.stat().st_size for each in tmp_path.iterdir()) <= budget
        assert (read(tmp_path, range(11, 131), budget=budget), read(tmp_path, range(120), budget=budget)) == (
            120,
            0,
        )
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_disk_that_stays_full_however_much_is_cut_keeps_most_blocks(tmp_path):
    fill(tmp_path, budget=64 << 20)
    os.truncate(tmp_path / "store.blocks", 60 << 20)

    def full():
        error = sqlite3.OperationalError("database or disk is full")
        error.sqlite_errorname = "SQLITE_FULL"
        raise error

    with opened(tmp_path, budget=64 << 20) as (folder, _):
        for _ in range(10):
            with pytest.raises(sqlite3.OperationalError):
                folder._with_room(full)
    assert (tmp_path / "store.blocks").stat().st_size > 48 << 20
    assert read(tmp_path, budget=64 << 20) == len(TOKENS)
