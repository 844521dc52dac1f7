"""A folder serves workers with and without a prediction layer, whichever release and workers filled it."""

import contextlib
import json
import queue
from types import SimpleNamespace

import pytest
import torch

from cache_manager.groups import PAGES, SLOTS
from disagg.protocol.identity import ModelIdentity
from disagg.protocol.peers import CacheForm, PoolMap
from disagg.protocol.step import Step
from disagg.store.catalog import Catalog
from disagg.store.disk import ThreadedDisk
from disagg.store.folder import Folder
from disagg.store.keeper import Move
from disagg.store.store import open_folder
from tests.disagg.models.driving import TOKENS, pages_of, setup, start, step_logits, work
from tests.disagg.runner.test_prediction import MTP, begin, draft_logits

PREFIX = TOKENS[:20]
PLACES = [[(PAGES, pages_of(1)[0])], [(PAGES, pages_of(1)[1]), (SLOTS, 1)]]  # a page, and a state with a tail
# What the first release wrote into store.json for the tiny Qwen3.5, after the config.
_COMMON = {"weights": "0123", "kv_dtype": "bfloat16", "state_dtype": "bfloat16+float32", "page_size": "16"}
RELEASED = {
    "plain": _COMMON | {"layout": "packed, 5e8885dc30fc", "page_bytes": "4096", "slot_bytes": "14208"},
    "mtp": _COMMON
    | {"prediction layer": "the one of mtp in its pages", "layout": "packed, f8a2b4e8e16d"}
    | {"page_bytes": "8192", "slot_bytes": "14208"},
}


@pytest.fixture
def runner_of(hybrid_model):
    return lambda kind: start(hybrid_model, kernels="native", speculation=MTP if kind == "mtp" else None)


def prefilled(runner):
    runner.launch(Step([work(1, PREFIX, setup=setup(30))]))()
    return runner


def form_of(runner):
    model, layout = ModelIdentity("tiny", None, {}, None, "0123"), runner.layout
    return CacheForm(model, runner.fingerprint, layout.groups, runner.runs, False, 128, runner.base_runs)


def pool_of(runner):
    """Returns the runner's pool as a store's: its bytes, and their map."""
    sizes, offsets = [*runner.layout.block_bytes], runner.layout.offsets(*runner.pool.counts)
    return runner.pool.buffer.numpy().data, PoolMap([b""], sizes, offsets)


@contextlib.contextmanager
def disk_of(path, runner):
    """Yields the folder's catalog, a disk that moves the runner's blocks, and the ends of the disk's jobs."""
    (memory, pool), ended = pool_of(runner), queue.SimpleQueue()
    with contextlib.closing(Folder(path)) as folder:
        catalog, conversion = open_folder(folder, form_of(runner), pool.block_bytes, None)
        disk = ThreadedDisk(folder, memory, pool, lambda call: call(), conversion)
        report = lambda job, result, *_, **__: ended.put(result)  # noqa: E731
        disk.keeper = SimpleNamespace(read_ended=report, write_ended=report)
        with contextlib.closing(disk):
            yield catalog, disk, ended


def write(path, runner):
    with disk_of(path, prefilled(runner)) as (catalog, disk, ended):
        blocks, _ = catalog.add(PREFIX, "")
        disk.write(0, [*map(Move, blocks, PLACES)], blocks, [])
        assert ended.get(timeout=10) == 2


def read(path, runner):
    with disk_of(path, runner) as (catalog, disk, ended):
        length, blocks = catalog.find(TOKENS, "")
        assert length == len(PREFIX)
        disk.read(0, [*map(Move, blocks, PLACES)])
        assert ended.get(timeout=10) == []
    return runner


def released(path, kind):
    (path / "store.json").write_text(json.dumps({"format": 1, "model": RELEASED[kind]}))


def write_as_released(path, kind, runner):
    """Writes the first release's blocks, with NaN for any prediction layer, whose entries lay elsewhere."""
    memory, pool = pool_of(prefilled(runner))
    if kind == "mtp":
        runner.pool.layer(1).fill_(torch.nan)
    model = dict(RELEASED[kind])
    sizes = [int(model.pop(name)) for name in ("page_bytes", "slot_bytes")]
    with contextlib.closing(Folder(path)) as folder:
        folder.open(model, runner.layout.groups, sizes, None)
        blocks, _ = Catalog(folder.geometry, folder.blocks()).add(PREFIX, "")
        for block, places in zip(blocks, PLACES, strict=True):
            starts = [
                (pool.offsets[group] + n * pool.block_bytes[group], sizes[group]) for group, n in places
            ]
            folder.write(block, [memory[at : at + size] for at, size in starts])
        folder.record(blocks, [])


def assert_goes_on_as_if_computed(runner, cold):
    found, expected = (step_logits(each, [work(1, TOKENS[20:24], 20)]) for each in (runner, prefilled(cold)))
    assert torch.equal(found, expected)


def first_draft(runner):
    begin(runner, 1, TOKENS[:21], 20)
    return draft_logits(runner, 1)


@pytest.mark.parametrize("writer", ["plain", "mtp"])
@pytest.mark.parametrize("reader", ["plain", "mtp"])
def test_the_first_releases_folder_hits(runner_of, tmp_path, writer, reader):
    write_as_released(tmp_path, writer, runner_of(writer))
    assert_goes_on_as_if_computed(read(tmp_path, runner_of(reader)), runner_of(reader))
    assert first_draft(read(tmp_path, runner_of("mtp"))).isfinite().all()


@pytest.mark.parametrize("maker", ["plain", "mtp", "released plain", "released mtp"])
@pytest.mark.parametrize(("writer", "reader"), [("plain", "mtp"), ("mtp", "plain"), ("mtp", "mtp")])
def test_a_folder_is_written_and_read_with_the_layer_on_or_off(runner_of, tmp_path, maker, writer, reader):
    if maker.startswith("released"):
        released(tmp_path, maker.split()[1])
    else:
        with disk_of(tmp_path, runner_of(maker)):
            pass
    manifest = (tmp_path / "store.json").read_bytes()
    write(tmp_path, runner_of(writer))
    assert_goes_on_as_if_computed(read(tmp_path, runner_of(reader)), runner_of(reader))
    assert first_draft(read(tmp_path, runner_of("mtp"))).isfinite().all()
    assert (tmp_path / "store.json").read_bytes() == manifest


def test_a_folder_that_was_made_with_the_layer_keeps_its_drafts(runner_of, tmp_path):
    write(tmp_path, runner_of("mtp"))
    expected = first_draft(prefilled(runner_of("mtp")))
    assert torch.equal(first_draft(read(tmp_path, runner_of("mtp"))), expected)


@pytest.mark.parametrize("kind", ["plain", "mtp"])
@pytest.mark.parametrize(
    "change",
    [{"weights": "4567"}, {"layout": "plain, 5e8885dc30fc"}, {"page_bytes": "2048"}, {"slot_bytes": "many"}],
    ids=str,
)
def test_a_folder_that_differs_in_more_than_the_layer_is_refused(runner_of, tmp_path, caplog, kind, change):
    (tmp_path / "store.json").write_text(json.dumps({"format": 1, "model": RELEASED[kind] | change}))
    runner = runner_of("mtp")
    with contextlib.closing(Folder(tmp_path)) as folder:
        assert open_folder(folder, form_of(runner), [*runner.layout.block_bytes], None) is None
    assert "is of another model" in caplog.text
