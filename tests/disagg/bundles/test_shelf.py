"""Staging, finding and pulling, with real files, processes and sockets."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from disagg import DisaggError, net
from disagg.bundles import Shelf, files, find, folders, layout, pulling
from disagg.bundles.folders import check_same_model
from disagg.checkpoint.overrides import read_config
from disagg.protocol import wire
from disagg.settings.options import FileOptions
from tests.e2e.namespaces import needs_namespaces, two_hosts

KEY = b"a cluster key for tests"


@pytest.fixture
def shelves():
    """shelves() makes a shelf that is closed after the test."""
    with contextlib.ExitStack() as closing:
        yield lambda router="127.0.0.1:1", key=KEY: closing.enter_context(
            contextlib.closing(Shelf(router, key))
        )


@pytest.fixture
def tensors():
    random = np.random.default_rng()  # no other test's process holds an equal bundle
    return {
        "a.odd": random.random(3).astype(np.float16),
        "b.large": random.random(3_000_001, np.float32),
        "c.empty": np.zeros((0, 2), np.int64),
    }


@pytest.fixture
def folder(tmp_path, tensors):
    return saved(tmp_path / "weights", tensors)


def saved(folder, tensors):
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


def assert_holds(path, tensors):
    loaded = load_file(path)
    assert loaded.keys() == tensors.keys()
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(loaded[name], tensor, strict=True)


def take_away(shelf, bundle):
    """Returns a bundle's bytes, and leaves this host without it."""
    data = find(bundle.digest).read_bytes()
    shelf.close()
    assert not files.search(bundle.digest)
    return data


@contextlib.contextmanager
def remote(data, on_ask=lambda start: None):
    """Gives the address of a source that has `data` where no process of this host finds it."""

    def answer(question):
        _, start = wire.decode(question, tuple[str, int])
        on_ask(start)
        return [data[start : start + pulling._CHUNK_BYTES]]

    with contextlib.closing(net.Responder("127.0.0.1", KEY, pulling.PURPOSE, answer, None)) as server:
        yield server.address


def test_a_bundle_outlives_its_folder_and_ends_with_its_last_holder(
    shelves, folder, tensors, tmp_path, monkeypatch
):
    (disk := tmp_path / "disk").mkdir()
    monkeypatch.setenv("TMPDIR", str(disk))
    shelf = shelves()
    bundle = shelf.stage_weights(folder, None)
    shutil.rmtree(folder)
    assert os.readlink(find(bundle.digest)).startswith(f"{disk}/")
    assert not list(disk.iterdir())
    assert find(bundle.digest).stat().st_size == bundle.nbytes
    assert all(
        each.start % tensors[name].itemsize == 0 for name, each in layout.read(find(bundle.digest)).items()
    )

    program = f"from disagg.bundles import find; held = find('{bundle.digest}'); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        assert holder.stdout.readline()
        shelf.close()
        assert_holds(find(bundle.digest), tensors)
        holder.communicate(b"\n")
    with pytest.raises(DisaggError, match="no process on this host holds"):
        find(bundle.digest)


def test_keep_only_drops_the_others_but_not_under_a_reader(shelves, folder, tensors, tmp_path):
    shelf = shelves()
    read, kept, dropped = (
        shelf.stage_weights(each, None)
        for each in (folder, *(saved(tmp_path / name, {name: tensors["b.large"]}) for name in "xy"))
    )
    path = find(read.digest)
    shelf.keep_only([kept])
    for thread in threading.enumerate():
        if thread.name == "disagg dropper":
            thread.join()
    assert not files.search(dropped.digest)
    assert files.search(kept.digest)
    assert_holds(path, tensors)


def test_the_digest_follows_the_content_and_not_the_sharding(shelves, folder, tensors, tmp_path):
    shelf = shelves()
    whole = shelf.stage_weights(folder, None)
    (sharded := tmp_path / "sharded").mkdir()
    shards = {name: f"{9 - number}.safetensors" for number, name in enumerate(tensors)}
    for name, file in shards.items():
        save_file({name: tensors[name]}, sharded / file, {"format": "pt"})
    (sharded / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert shelf.stage_weights(str(sharded), None) == whole

    last = tensors["b.large"].copy()
    last[-1] += 1
    changes = [last, tensors["b.large"].view(np.int32), tensors["b.large"][None]]
    for number, changed in enumerate(changes):
        other = saved(tmp_path / str(number), tensors | {"b.large": changed})
        assert shelf.stage_weights(other, None).digest != whole.digest


def test_a_partial_update_is_merged_over_the_last(shelves, folder, tensors, tmp_path):
    shelf, news = shelves(), {"a.odd": np.ones(3, np.float32), "backbone.new": np.ones(1)}
    merged = shelf.stage_weights(saved(tmp_path / "part", news), shelf.stage_weights(folder, None))
    assert_holds(find(merged.digest), tensors | {"a.odd": news["a.odd"], "model.new": news["backbone.new"]})


def test_an_adapters_digest_covers_its_config(shelves, tmp_path):
    shelf, prefix = shelves(), "base_model.model.model.layers.0.self_attn.q_proj"
    matrices = {
        f"{prefix}.lora_A.weight": np.ones((2, 8), np.float32),
        f"{prefix}.lora_B.weight": np.ones((8, 2), np.float32),
    }
    save_file(matrices, tmp_path / "adapter_model.safetensors")

    def stage(**changes):
        config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["q_proj"]}
        (tmp_path / "adapter_config.json").write_text(json.dumps(config | changes))
        return shelf.stage_adapter(str(tmp_path))

    bundle = stage()
    assert_holds(find(bundle.digest), matrices)
    with safe_open(find(bundle.digest), "numpy") as file:
        assert json.loads(file.metadata()["adapter_config"])["lora_alpha"] == 4
    assert stage(base_model_name_or_path="elsewhere") == bundle
    assert stage(lora_alpha=8) != bundle


@pytest.mark.parametrize(
    "path",
    ["/no/such/folder", "/dev/null", "./a\0b", "/" + "x" * 5000, "/\ud800"],
    ids=lambda path: ascii(path[:20]),
)
def test_what_is_no_folder_is_refused(shelves, path):
    with pytest.raises(DisaggError, match="is not a folder"):
        shelves().stage_weights(path, None)
    with pytest.raises(DisaggError, match="is not a folder"):
        shelves().stage_adapter(path)


def test_a_truncated_or_empty_folder_is_refused(shelves, folder, tmp_path):
    os.truncate(f"{folder}/model.safetensors", 5_000_000)
    with pytest.raises(DisaggError, match="truncated or damaged"):
        shelves().stage_weights(folder, None)
    with pytest.raises(DisaggError, match="no tensors"):
        shelves().stage_weights(saved(tmp_path / "empty", {}), None)


@pytest.mark.parametrize("change", ["written", "truncated", "replaced"])
def test_a_folder_that_changes_during_the_copy_is_refused(shelves, folder, monkeypatch, change):
    path, create = f"{folder}/model.safetensors", files.create

    def change_and_create(nbytes):
        if change == "replaced":
            os.replace(shutil.copy(path, f"{folder}/next"), path)
        else:
            with open(path, "r+b") as file:
                file.seek(5_000_000)
                file.write(b"x") if change == "written" else file.truncate()
        return create(nbytes)

    monkeypatch.setattr(files, "create", change_and_create)
    with pytest.raises(DisaggError, match=r"model\.safetensors (is being written|was truncated)"):
        shelves().stage_weights(folder, None)


@pytest.mark.parametrize("goes_on", [True, False])
def test_a_folder_between_two_shards_of_a_save_is_refused(shelves, tmp_path, monkeypatch, goes_on):
    def save(number, value):
        save_file({str(number): np.array([value])}, tmp_path / f"{number}.safetensors")

    save(1, 1)
    save(2, 0)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {each: f"{each}.safetensors" for each in "12"}}))
    for old in (tmp_path / "2.safetensors", index):
        os.utime(old, (1, 1))
    if goes_on:
        monkeypatch.setattr(folders.time, "sleep", lambda _: save(2, 1))
        with pytest.raises(DisaggError, match=r"2\.safetensors is being written"):
            shelves().stage_weights(str(tmp_path), None)
    else:
        monkeypatch.setattr(folders, "QUIET_SECONDS", 0.1)
        assert shelves().stage_weights(str(tmp_path), None).nbytes


def test_a_file_that_a_writer_has_open_is_refused(shelves, folder):
    with open(f"{folder}/model.safetensors", "r+b"), pytest.raises(DisaggError, match="is being written"):
        shelves().stage_weights(folder, None)


@pytest.mark.parametrize(
    ("options", "reason"), [("size=1m", "bytes are free"), ("ro", "Read-only file system")]
)
def test_a_full_or_read_only_disk_is_named(folder, tmp_path, options, reason):
    (disk := tmp_path / "disk").mkdir()
    mounted = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        f'mount -t tmpfs -o {options} x "$0" && exec "$@"',
        disk,
    ]
    if subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    program = f"from disagg.bundles import Shelf; Shelf('', b'').stage_weights({folder!r}, None)"
    command = [*mounted, sys.executable, "-c", program]
    error = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"TMPDIR": str(disk)}
    ).stderr
    assert f"bytes of tensors in {disk}" in error
    assert f"{reason}; make room there, or set TMPDIR" in error


def test_the_config_of_another_model_is_refused(dense_model, tmp_path):
    served, config = (
        read_config(dense_model, FileOptions()),
        json.loads((dense_model / "config.json").read_text()),
    )
    check_same_model(str(tmp_path), served, FileOptions())  # a folder may have only tensors
    (tmp_path / "config.json").write_text(json.dumps(config | {"use_cache": False, "dtype": "float16"}))
    check_same_model(str(tmp_path), served, FileOptions())
    (tmp_path / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    with pytest.raises(DisaggError, match=r"another model: its rms_norm_eps is 0\.5"):
        check_same_model(str(tmp_path), served, FileOptions())
    overrides = FileOptions(hf_overrides='{"rms_norm_eps": 0.25}')
    check_same_model(str(tmp_path), read_config(dense_model, overrides), overrides)


@needs_namespaces
def test_another_host_pulls_a_bundle_only_with_the_key(shelves, folder, tensors, monkeypatch):
    with two_hosts() as (first, second):
        holder, router = shelves(f"{second.address}:1"), f"{second.address}:1"
        with first.entered():
            bundle, source = holder.stage_weights(folder, None), holder.address()
        assert source.startswith(first.address)
        monkeypatch.setattr(files, "search", lambda digest: None)
        monkeypatch.setattr(files, "_open_bundles", {})
        with second.entered():
            pulled = shelves(router).obtain(bundle, [source])
            monkeypatch.setattr(pulling, "SILENCE_SECONDS", 0.3)
            with pytest.raises(DisaggError, match="does not answer"):
                shelves(router, b"another cluster key").obtain(bundle, [source])
    assert pulled is not holder._held[bundle.digest]
    assert_holds(pulled, tensors)


def test_each_source_is_tried_and_what_it_sends_is_verified(shelves, folder, tensors, monkeypatch):
    shelf = shelves()
    data = take_away(shelf, bundle := shelf.stage_weights(folder, None))
    ended = (gone := shelves()).address()
    gone.close()
    damaged = data[:-1] + bytes([data[-1] ^ 1])
    with (
        net.bind("127.0.0.1", 0) as mute,
        remote(damaged) as wrong,
        remote(data[:-9]) as short,
        remote(data) as good,
    ):
        bad = [f"127.0.0.1:{mute.getsockname()[1]}", ended, shelves().address(), wrong, short]
        monkeypatch.setattr(pulling, "SILENCE_SECONDS", 1.0)
        with pytest.raises(DisaggError, match=r"not answer.*refused.*not hold.*other bytes.*other bytes"):
            shelf.obtain(bundle, bad)
        assert not files.search(bundle.digest)
        monkeypatch.undo()
        assert_holds(shelf.obtain(bundle, [*bad[1:], good]), tensors)


def test_one_host_pulls_a_bundle_once(shelves, folder, tensors, monkeypatch):
    shelf = shelves()
    data = take_away(shelf, bundle := shelf.stage_weights(folder, None))
    asked, began, waits, is_active = [], threading.Event(), threading.Event(), pulling._is_active
    monkeypatch.setattr(pulling, "_is_active", lambda claim: waits.set() or is_active(claim))

    def hold_back(start):
        asked.append(start)
        began.set()
        waits.wait(30)

    with remote(data, hold_back) as source, ThreadPoolExecutor() as threads:
        first = threads.submit(shelves().obtain, bundle, [source])
        assert began.wait(30)
        assert_holds(shelves().obtain(bundle, [source]), tensors)
        assert_holds(first.result(), tensors)
    assert asked.count(0) == 1
