import dataclasses
import json
import re

import pytest

from cache_manager import CacheLayout
from disagg import DisaggError
from disagg.bench.presets import write_preset
from disagg.checkpoint.config import Config
from disagg.launcher.topology import read_topology, resolve
from disagg.planning import search
from disagg.planning.profiles import Profile
from disagg.planning.search import choices, predict
from disagg.planning.simulation import Cluster
from disagg.planning.workload import Workload
from disagg.protocol.costs import Costs
from disagg.settings.options import ServerOptions
from tests.e2e.cluster import refusal, succeed

COSTS = Costs(step=0.02, token=0.001, sequence=0.001, context=1e-9, pair=1e-9)
PROFILE = Profile(COSTS, COSTS, CacheLayout(1, 1, 2), 4096, 0, 256, 64, 1, "made up")
BASE = Cluster(PROFILE, 1, 1, ServerOptions(itl_target_ms=40), 1e9)
LOAD = Workload((100, 300), (16, 16), 12.0, 0, 1.0, 0.05)


def test_a_lone_stream_takes_what_its_steps_cost():
    found = predict(BASE, dataclasses.replace(LOAD, prompt=(200, 200), rate=0, streams=1))
    assert found.first_token[0] == pytest.approx(0.221, abs=0.005)
    assert found.gap[0] == pytest.approx(0.022, abs=0.001)
    assert found.tokens_per_s == pytest.approx(16 / (0.221 + 15 * 0.022), rel=0.03)


def test_the_choice_meets_the_targets_and_half_of_it_does_not():
    best = min((each for each in choices(BASE, LOAD) if each.met >= 0.9), key=lambda each: each.workers)
    assert 3 <= best.workers <= 6  # the prompts alone keep 2.6 busy
    assert predict(BASE, LOAD).met < 0.5


def test_a_few_workers_stand_for_many(monkeypatch):
    cluster = dataclasses.replace(BASE, prefill=4, decode=2, settings=ServerOptions(policy="strict"))
    whole = predict(cluster, LOAD)
    monkeypatch.setattr(search, "_WHOLE_WORKERS", 3)
    parts = predict(cluster, LOAD)
    assert (whole.whole, parts.whole) == (True, False)
    assert parts.gap[0] == pytest.approx(whole.gap[0], rel=0.15)
    assert parts.first_token[0] == pytest.approx(whole.first_token[0], rel=0.3)


@pytest.mark.parametrize(
    ("target", "named"), [({"gap": 0.01}, "gap target"), ({"first_token": 0.1}, "first-token")]
)
def test_a_target_that_no_cluster_meets_is_named(target, named):
    with pytest.raises(DisaggError, match=named):
        next(choices(BASE, dataclasses.replace(LOAD, **target)))


def test_a_card_gives_estimates_a_picture_and_a_topology(tmp_path):
    model, output, picture = write_preset("hybrid", tmp_path), tmp_path / "plan.toml", tmp_path / "plan.svg"
    load = "--rate", 40000, "--prompt-tokens", "500-1500", "--output-tokens", 4, "--kv-cache-dtype", "fp8"
    done = succeed("plan", model, "--card", "L4", *load, "--output", output, "--picture", picture)
    assert "ESTIMATES" in done.stdout, done.stderr
    counts = [*map(int, re.search(r"Take (\d+) prefill and (\d+) decode", done.stdout).groups())]
    topology = resolve(read_topology(output), {})
    assert ([group.count for group in topology.groups], topology.backend) == (counts, "ray")
    assert (sum(counts) > 100, topology.groups[1].options.kv_cache_dtype) == (True, "fp8")
    assert "<svg" in picture.read_text()


def test_costs_come_from_a_status_or_from_this_machine(dense_model, tmp_path):
    worker = {"role": "decode", "costs": {name: getattr(COSTS, name) for name in Costs.__struct_fields__}}
    worker |= {"tp": 1, "page_size": 16, "num_pages": 99, "num_slots": 0, "chunk": 256, "max_num_seqs": 8}
    config = Config(dense_model)
    worker["page_bytes"] = (
        64 * config.head_dim * config.size("num_key_value_heads") * len(config.layer_types())
    )
    (path := tmp_path / "status.json").write_text(json.dumps({"workers": [worker]}), "utf-16")
    load = "--decode", 1, "--streams", 1, "--prompt-tokens", 100, "--output-tokens", 16
    assert re.search(r"12\d / 12\d +22 / 2\d", succeed("plan", dense_model, "--costs", path, *load).stdout)
    assert "timed here" in succeed("plan", dense_model, *load).stdout
    assert "another model" in refusal("plan", dense_model, "--costs", path, *load, "--kv-cache-dtype", "fp8")
    path.write_text(json.dumps({"workers": [worker | {"cores": 1, "core_group": "a"}] * 2}))
    borrowing = succeed("plan", dense_model, "--costs", path, "--prefill", 1, *load).stdout
    assert re.search(r"6\d / 6\d +1\d / 1\d", borrowing)
    path.write_text('{"workers": []}')
    assert "not the status of a server" in refusal("plan", dense_model, "--costs", path, *load)
