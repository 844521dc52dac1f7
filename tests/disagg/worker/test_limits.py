"""A container's limits, from files laid out as the kernel shows them."""

import math
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from cache_manager import CacheLayout, PartSpec
from disagg import LLM, DisaggError
from disagg.checkpoint.config import Config
from disagg.checkpoint.hub import resolve
from disagg.launcher.hardware import Hardware
from disagg.launcher.plan import Group, plan
from disagg.settings.options import EngineOptions
from disagg.settings.specs import WorkerSpec
from disagg.worker import cgroup
from disagg.worker.files import ModelFiles, fetch_for
from disagg.worker.sizing import block_counts, check_fits_card, pool_size

GIB = 2**30
V1 = "cgroup cgroup rw,memory", "cgroup cgroup rw,cpu,cpuacct"


@pytest.fixture
def contain(tmp_path, monkeypatch):
    def contain(memberships, mounts, files):
        lines = [f"1 0 0:1 {root} {tmp_path}/{point} rw shared:1 - {kind}" for root, point, kind in mounts]
        for name, text in (files | {"cgroup": "\n".join(memberships), "mountinfo": "\n".join(lines)}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))
        monkeypatch.setattr(cgroup, "PROC", tmp_path)

    return contain


def v2(memory, cpu="100000 100000"):
    return ["0::/"], [("/", "v2", "cgroup2 cgroup2 rw")], {"v2/memory.max": memory, "v2/cpu.max": cpu}


def v1(root, inner, memory, quota):
    files = {f"memory{inner}/memory.limit_in_bytes": memory}
    files |= {f"cpu{inner}/cpu.cfs_quota_us": quota, f"cpu{inner}/cpu.cfs_period_us": 100000}
    return (
        ["4:memory:/docker/a", "3:cpu,cpuacct:/docker/a"],
        [(root, "memory", V1[0]), (root, "cpu", V1[1])],
        files,
    )


NESTED = {"v 2/pod/memory.max": 2 * GIB, "v 2/pod/cpu.max": "50000 50000", "v 2/pod/own/memory.max": 3 * GIB}


@pytest.mark.parametrize(
    "layout",
    [
        v2(2 * GIB),
        (
            ["0::/pod/own"],
            [("/", r"v\0402", "cgroup2 cgroup2 rw")],
            NESTED | {"v 2/pod/own/cpu.max": "max 100000"},
        ),
        v1("/docker/a", "", 2 * GIB, 100000),
        v1("/", "/docker/a", 2 * GIB, 100000),
    ],
    ids=["v2 in a container", "v2 under a tighter parent", "v1 in a container", "v1 on the host"],
)
def test_two_gib_and_one_cpu_size_the_pools_and_the_cores(contain, smollm, layout):
    contain(*layout)
    assert (cgroup.memory_limit(), cgroup.cpu_limit()) == (2 * GIB, 1)
    specs = plan("model", [Group("prefill"), Group("decode")], Hardware([*Hardware.detect().cores], []))
    assert len({core for spec in specs for core in spec.cores}) == 1
    runner = SimpleNamespace(layout=CacheLayout(30, 3, 64), max_model_len=8192)
    for spec in specs:
        assert 2 * GIB / 9 < runner.layout.nbytes(*pool_size(spec, runner, Config(smollm))) <= 2 * GIB / 8


@pytest.mark.parametrize(
    "layout", [v2("max", "max 100000"), v1("/", "/docker/a", 2**63 - 4096, -1), ([], [], {})]
)
def test_without_a_limit_the_host_counts(contain, layout):
    contain(*layout)
    assert (cgroup.memory_limit(), cgroup.cpu_limit()) == (psutil.virtual_memory().total, math.inf)
    assert set(Hardware.detect().cores) == os.sched_getaffinity(0)


@pytest.mark.parametrize(
    ("layout", "files"),
    [
        (v2(1000), {"v2/memory.current": 900, "v2/memory.stat": "active_file 20\ninactive_file 30"}),
        (
            v1("/docker/a", "", 1000, -1),
            {
                "memory/memory.usage_in_bytes": 900,
                "memory/memory.stat": "active_file 1\ntotal_active_file 20\ntotal_inactive_file 30",
            },
        ),
    ],
)
def test_the_page_cache_counts_as_available(contain, layout, files):
    contain(*layout[:2], layout[2] | files)
    assert cgroup.memory_available() == 150


def test_a_pool_gets_only_what_the_weights_leave(contain, smollm, caplog):
    contain(*v2(1200 << 20))
    runner = SimpleNamespace(layout=CacheLayout(30, 3, 64), max_model_len=8192)

    def size(**options):
        groups = [Group(role, options=EngineOptions(**options)) for role in ("prefill", "decode")]
        return runner.layout.nbytes(
            *pool_size(plan("", groups, Hardware([0], []))[0], runner, Config(smollm))
        )

    assert 0 < size(kernels="torch") < 30 << 20
    assert 140 << 20 < size() < 160 << 20  # the native kernels' workers share the weights
    assert not caplog.records
    assert size(kv_cache_memory_bytes=GIB) > GIB * 0.99
    assert "may be killed" in caplog.text
    with pytest.raises(DisaggError, match=r"need 2\.0 GiB"):
        size(kv_cache_memory_bytes=2 * GIB)


def test_a_model_too_large_is_refused_before_its_weights_are_looked_for(contain, smollm, tmp_path):
    contain(*v2(GIB))
    (tmp_path / "config.json").write_bytes((smollm / "config.json").read_bytes())
    with pytest.raises(DisaggError) as raised:
        LLM(tmp_path, kernels="torch")
    assert str(raised.value) == (
        "the model is too large: 0.3 GiB of weights in each of 2 workers need 1.1 GiB before any cache, "
        "and this machine allows 1.0 GiB; --prefill 0 runs one worker"
    )
    with pytest.raises(DisaggError, match="is missing"):  # the native kernels hold them once
        LLM(tmp_path, kernels="native")
    contain(*v2(int(0.8 * GIB)))
    with pytest.raises(DisaggError, match=r"0.3 GiB of weights need 0.9 GiB .* --quantization int8 halves"):
        LLM(tmp_path, kernels="native")


def test_a_model_too_large_for_its_share_of_a_card_is_refused(smollm, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2 * GIB, 2 * GIB))
    for spec in plan("", [Group("prefill"), Group("decode")], Hardware([0], ["0", "1"])):
        check_fits_card(spec, Config(smollm), "cuda:0")
    shared, _ = plan("", [Group("prefill"), Group("decode")], Hardware([0], ["0"]))
    with pytest.raises(DisaggError, match=r"a rank needs 1\.3 GiB .* gives it 0\.9 GiB"):
        check_fits_card(shared, Config(smollm), "cuda:0")


@pytest.mark.parametrize(
    ("mebibytes", "outcome"),
    [
        ("512 1024", r"too large: a rank needs 1\.3 GiB .* 0\.9 GiB of the largest GPU"),
        ("512 2048", "model.safetensors is missing"),  # the check passed, and the weights were looked for
        ("N/A", "model.safetensors is missing"),
    ],
)
def test_a_model_too_large_for_every_card_is_refused_before_its_download(
    smollm, tmp_path, monkeypatch, mebibytes, outcome
):
    shutil.copy(smollm / "config.json", tmp_path)
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '%s\\n' {mebibytes}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    specs = plan("", [Group("decode")], Hardware([0], ["0"]))
    with pytest.raises(DisaggError, match=outcome):
        fetch_for(specs, resolve(str(tmp_path)))


def test_the_launcher_needs_no_torch_for_weights_that_are_there(dense_model):
    code = (
        "import sys; from disagg.checkpoint import hub; from disagg.worker.files import fetch_for;"
        "from disagg.settings.options import EngineOptions; from disagg.settings.specs import WorkerSpec;"
        "spec = WorkerSpec(id='', role='decode', model=sys.argv[1], options=EngineOptions());"
        "fetch_for([spec], hub.resolve(spec.model)); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code, dense_model], check=False).returncode == 0


def test_a_worker_refuses_weights_that_are_there_and_too_large(contain, smollm):
    contain(*v2(GIB // 2))
    with pytest.raises(DisaggError, match="the model is too large"):
        ModelFiles(WorkerSpec(id="", role="decode", model=str(smollm), options=EngineOptions()))


# The cache of Gemma 3 27B: 10 layers keep every token, and 52 a window of 1,024.
WINDOWED = CacheLayout(10, 16, 128, parts=(PartSpec(52, 16, 128, window=1024),))
LONGEST, CHUNK = 131072, 256
PEAK = WINDOWED.groups.peak_pages(1024, CHUNK)


def blocks(budget, **options):
    spec = WorkerSpec(id="", role="decode", model="", options=EngineOptions(**options))
    return block_counts(spec, WINDOWED, LONGEST, lambda: budget)


def test_a_windowed_pool_serves_many_short_sequences_and_a_few_long_ones():
    pages, _, window_pages = counts = blocks(60 * GIB)
    assert 0.99 * 60 * GIB < WINDOWED.nbytes(*counts) <= 60 * GIB
    assert window_pages // 64 > 0.6 * 60 * GIB / WINDOWED.prefix_bytes(1024)
    assert pages * 16 / LONGEST > 0.4 * 60 * GIB / WINDOWED.prefix_bytes(LONGEST)


@pytest.mark.parametrize("spare", [0, 1, GIB, 10 * GIB])
def test_the_longest_sequence_fits_if_the_budget_can_hold_it(spare):
    budget = WINDOWED.nbytes(LONGEST // 16, 0, PEAK) + spare
    pages, _, window_pages = counts = blocks(budget)
    assert pages * 16 >= LONGEST
    assert window_pages >= PEAK
    assert 0.99 * budget < WINDOWED.nbytes(*counts) <= budget


def test_a_small_budget_still_gives_a_window_its_peak():
    pages, _, window_pages = counts = blocks(GIB)
    assert window_pages >= PEAK
    assert pages > PEAK
    assert WINDOWED.nbytes(*counts) <= GIB


def test_num_pages_gives_each_window_as_many():
    assert blocks(GIB, num_pages=70) == (70, 0, 70)
