"""A simulation's work hardly grows with its requests' lengths, and its scale hardly changes its results."""

from collections import Counter
from dataclasses import replace

import pytest

from cache_manager import CacheLayout
from disagg.planning import search
from disagg.planning.profiles import Profile
from disagg.planning.scale import Scale
from disagg.planning.simulation import Cluster
from disagg.planning.worker import Worker
from disagg.planning.workload import Workload
from disagg.protocol.costs import Costs
from disagg.settings.options import ServerOptions

COSTS = Costs(step=0.008, token=3e-5, sequence=6e-5, context=1.3e-8, pair=2.6e-10)  # a 9B model on an H100
PROFILE = Profile(COSTS, COSTS, CacheLayout(8, 4, 256), 70_000, 0, 8192, 256, 1, "made up")
UNSPLIT = Cluster(PROFILE, 0, 1, ServerOptions(itl_target_ms=42), 1e10)
SPLIT = replace(UNSPLIT, prefill=1)
LOAD = Workload((1000, 1000), (256, 256), 0, 4, 60.0, 0.05)
both_shapes = pytest.mark.parametrize("cluster", [UNSPLIT, SPLIT], ids=["unsplit", "split"])


@both_shapes
@pytest.mark.parametrize(
    "change",
    [
        {"prompt": (20_000, 60_000)},
        {"prompt": (200_000, 200_000)},
        {"output": (8000, 32_000)},
        {"prefix": 100_000, "turns": 50, "conversations": 4},
    ],
    ids=["long", "longest", "answers", "history"],
)
def test_a_requests_work_is_bounded(monkeypatch, cluster, change):
    work, launch = Counter(), Worker.launch

    def counted(worker, step):
        work["steps"] += 1
        for item in step.inputs:
            if item.setup:
                work["tokens"] = max(work["tokens"], item.setup.num_prompt)
                work["pages"] = max(work["pages"], item.setup.num_prompt // worker.info.page_size)
        launch(worker, step)

    monkeypatch.setattr(Worker, "launch", counted)
    search._simulate.cache_clear()
    search.predict(cluster, replace(LOAD, **change))
    assert 0 < work["steps"] / (2 * LOAD.streams) < 60
    assert work["tokens"] < 5000
    assert work["pages"] < 400


@both_shapes
def test_the_scale_hardly_changes_a_prediction(monkeypatch, cluster):
    load = replace(LOAD, prompt=(10_000, 30_000), output=(200, 400))
    scaled = search.predict(cluster, load)
    monkeypatch.setattr(Scale, "choose", lambda **_: Scale(1, 16))
    exact = search.predict(cluster, load)
    assert scaled.tokens_per_s == pytest.approx(exact.tokens_per_s, rel=0.05)
    assert scaled.first_token == pytest.approx(exact.first_token, rel=0.1)
    assert scaled.gap == pytest.approx(exact.gap, rel=0.1)
