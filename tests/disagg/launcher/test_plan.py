import pytest

from disagg import DisaggError
from disagg.launcher.hardware import Hardware, visible_gpus
from disagg.launcher.plan import Group, describe, plan
from disagg.launcher.ray_plan import Node, plan_cluster
from disagg.settings.options import EngineOptions
from disagg.worker.affinity import environment

CARDS = [f"GPU-{letter * 8}" for letter in "abcd"]


def groups(prefill=1, decode=1, prefill_tp=1, decode_tp=1, **options):
    engine = EngineOptions(**options)
    return [Group("prefill", prefill, prefill_tp, engine), Group("decode", decode, decode_tp, engine)]


@pytest.mark.parametrize(
    ("visible", "sizes", "seen", "sharers"),
    [
        (None, (1, 1), ["0", "1"], [1, 1]),
        (None, (1, 2, 2), ["0,1", "2", "3"], [1, 1, 1]),
        ("3,1", (1, 1), ["3", "1"], [1, 1]),
        ("3, 1", (1, 2), ["3", "1", "3"], [2, 1, 2]),
        ("2", (1, 1), ["2", "2"], [2, 2]),
        ("GPU-cc,GPU-aaaa", (1, 1), ["GPU-cc", "GPU-aaaa"], [1, 1]),
        ("1,9,2", (1, 1), ["1", "1"], [2, 2]),
        ("", (1, 1), ["", ""], [1, 1]),
        ("-1", (0, 1), [""], [1]),
    ],
)
def test_which_worker_sees_which_gpu(visible, sizes, seen, sharers):
    gpus = visible_gpus(CARDS, {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    specs = plan("model", groups(*sizes), Hardware([0, 1, 2, 3], gpus))
    assert [environment(spec, 0)["CUDA_VISIBLE_DEVICES"] for spec in specs] == seen
    assert [spec.gpu_sharers for spec in specs] == sharers


def test_native_kernels_take_no_gpu():
    assert [spec.gpus for spec in plan("model", groups(kernels="native"), Hardware([0], ["0"]))] == [[], []]


def test_ranks_of_one_worker_never_share_a_gpu():
    with pytest.raises(DisaggError, match="decode_tp 4 needs as many GPUs, and 2 are visible"):
        plan("model", groups(decode_tp=4), Hardware([0], ["0", "1"]))


@pytest.mark.parametrize(
    ("cores", "sizes", "expected"),
    [
        ([4, 5, 6, 7, 8], (1, 1), [[4, 5], [6, 7, 8]]),
        ([0, 1, 2], (1, 1, 2), [[0, 1], [2]]),
        ([0, 1], (2, 1), [[0], [1], [0]]),
        ([0, 1], (0, 1), [[0, 1]]),
    ],
)
def test_cores_are_divided_or_else_shared(cores, sizes, expected):
    specs = plan("model", groups(*sizes), Hardware(cores, []))
    assert [spec.cores for spec in specs] == expected
    assert ("(shared)" in describe(specs)) == (sum(map(len, expected)) > len(cores))


def seats(nodes, *sizes):
    made = plan_cluster("model", groups(*sizes), [Node(name, "", *size) for name, size in nodes.items()])
    return {seat.spec.id: (seat.node.id, len(seat.spec.cores), len(seat.spec.gpus)) for seat in made}


def test_a_cluster_is_filled_by_gpu_with_the_widest_first():
    placed = seats({"head": (64, 0), "a": (8, 4), "b": (8, 2)}, 2, 1, 1, 4)
    assert placed == {"decode-0": ("a", 0, 4), "prefill-0": ("b", 0, 1), "prefill-1": ("b", 0, 1)}


def test_a_cluster_without_gpus_gives_each_rank_the_most_cores_that_fit():
    placed = seats({"a": (8, 0), "b": (8, 0)}, 1, 2)
    assert placed == {"prefill-0": ("a", 4, 0), "decode-0": ("b", 4, 0), "decode-1": ("a", 4, 0)}


def test_a_cluster_that_is_too_small_is_named():
    with pytest.raises(DisaggError, match=r"1 decode workers of 4 GPUs each do not fit nodes with \[2, 2\]"):
        seats({"a": (8, 2), "b": (8, 2)}, 0, 1, 1, 4)
