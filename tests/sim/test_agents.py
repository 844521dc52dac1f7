"""A hybrid's cache under an agent's traffic, and requests with priorities."""

import pytest

from tests.sim.staging import prompt
from tests.sim.test_policy import cluster, next_turn
from tests.sim.worker import Shape
from tests.sim.world import World

POLICIES = pytest.mark.parametrize("policy", ["strict", "adaptive"])


@POLICIES
def test_a_system_prompt_hits_from_its_second_use(policy):
    world, system = cluster(policy=policy), prompt(200)
    world.serve(system + prompt(40, 1), marks=[200, 236])
    assert world.serve(system + prompt(40, 2), marks=[200, 236]).cached_tokens == 200
    world.finish()


@POLICIES
@pytest.mark.parametrize("length", range(100, 104))
def test_a_turn_hits_although_the_template_rewrote_the_short_answer_before_it(policy, length):
    """The decode worker's snapshot lies in the last page that matches, but after other tokens."""
    world = cluster(policy=policy)
    history = prompt(length)
    world.serve([*history, 7], 2, marks=[length])
    assert world.serve([*history, 8, 9, 10], marks=[length + 2]).cached_tokens == 100
    world.finish()


def test_a_tool_loop_keeps_the_snapshot_before_its_reasoning_however_long_it_runs():
    world = cluster(slots=6, policy="strict")
    history = question = prompt(200) + prompt(40, 1)
    for step in range(30):
        turn = world.serve(history, 3, marks=[200, 240, len(history)])
        history = next_turn(turn, prompt(20, step + 2))
    assert world.serve(question + prompt(50, 99)).cached_tokens >= 236
    world.finish()


def test_long_tool_loops_that_take_turns_each_keep_their_latest_snapshot():
    world = cluster(slots=8, policy="strict")
    histories, marked = [prompt(40, number) for number in range(5)], [0] * 5
    for step in range(20):
        for number, history in enumerate(histories):
            turn = world.serve(history, 2, marks=[len(history) - 2])
            assert turn.cached_tokens >= marked[number]
            marked[number] = (len(history) - 2) // 4 * 4
            histories[number] = [*history[:-1], *prompt(20, 5 * step + number + 5)]
    world.finish()


def test_the_lowest_priority_is_served_first():
    world = World([Shape("decode", max_num_seqs=1)])
    busy = world.submit(prompt(8), 40, priority=-9)
    world.run_until(lambda: busy.times)
    priorities = [3, 0, 7, -2, 0]
    clients = [
        world.submit(prompt(3, number + 1), 5, priority=each) for number, each in enumerate(priorities)
    ]
    world.finish()
    assert sorted(range(5), key=lambda number: clients[number].times[0]) == [3, 1, 4, 0, 2]


def test_an_urgent_request_takes_the_memory_of_a_running_one_which_then_goes_on():
    world = World([Shape("decode", 16)])
    background = world.submit(prompt(40), 20, priority=1)
    world.run_until(lambda: len(background.times) > 2)
    urgent = world.submit(prompt(40, 1), 5)
    assert world.finish().preemptions == 1
    assert urgent.times[-1] < background.times[-1]


def test_a_waiting_request_of_low_priority_does_not_hold_back_the_turns_of_the_others():
    world = World([Shape("decode", max_num_seqs=2)])
    world.submit(prompt(4), 200, n=4, priority=5)
    many = world.submit(prompt(4, 1), 10, n=12)
    world.run_until(lambda: len(many.open) <= 6)
    late = world.submit(prompt(4, 2), 2)
    world.run_until(lambda: late.times)
    turns = {request.name: request.age[1] for request in world.dispatcher.requests}
    assert turns[late.name] >= 5
    world.finish()


@pytest.mark.parametrize("length", [4, 30])
def test_an_urgent_request_does_not_wait_in_the_router_for_a_workers_backlog_of_others(length):
    world = World([Shape("decode", 200, max_num_seqs=2)])
    background = [world.submit(prompt(length, number), 60, priority=1) for number in range(16)]
    world.run_until(lambda: len(background[0].times) > 20)
    urgent = world.submit(prompt(length, 77), 5)
    world.run_until(lambda: not urgent.open)
    assert all(each.open for each in background)
    world.finish()
