"""Which steps count as stuck, on a clock that the test turns."""

import pytest

from disagg.protocol.costs import Costs
from disagg.protocol.step import SeqInput, Step
from disagg.worker.watchdog import Watchdog, patience

COSTS = Costs(step=0.01, token=0.01, sequence=1e-4, context=1e-6, pair=1e-7)


def step(tokens=1):
    return Step([SeqInput(0, 0, [5] * tokens, [0], None)])


def seconds_until_it_ends(watched, costs=COSTS, *, on_gpu=False, elapsed=1, starved=0, excused=False):
    """Returns the number of periods, or None if the worker outlives an hour of them."""
    failures = []
    watchdog = Watchdog(lambda each: patience(each, costs, on_gpu=on_gpu), lambda: excused, failures.append)
    watchdog.step_began(watched)
    for period in range(3600):
        watchdog.count(elapsed, starved)
        if failures:
            return period
    return None


@pytest.mark.parametrize(
    ("watched", "circumstances", "seconds"),
    [
        (step(), {}, 120),
        (step(1000), {}, 1000),
        (step(), {"on_gpu": True}, 600),
        (step(), {"costs": None}, 1800),
        (step(), {"starved": 0.9}, 1200),
        (step(), {"elapsed": 10_000}, 120),
    ],
    ids=["short", "long", "may compile", "first", "loaded machine", "a freeze counts as one period"],
)
def test_a_step_is_stuck_only_far_beyond_its_expected_time(watched, circumstances, seconds):
    assert seconds_until_it_ends(watched, **circumstances) == pytest.approx(seconds, rel=0.02)


def test_a_step_that_waits_for_a_frozen_rank_is_not_stuck():
    assert seconds_until_it_ends(step(), excused=True) is None


def test_neither_overlapping_steps_nor_idleness_add_up():
    watchdog = Watchdog(lambda _: 5, lambda: False, pytest.fail)
    watchdog.step_began(step())
    for _ in range(10):
        watchdog.step_began(step())
        for _ in range(4):
            watchdog.count(1, 0)
        watchdog.step_ended()
    watchdog.step_ended()
    for _ in range(10):
        watchdog.count(1, 0)
