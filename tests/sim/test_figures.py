"""The counts that front ends give the router for `/metrics`."""

from disagg.protocol.frontend import Ended, EndedSample, GetStatus, ResponseKind
from tests.sim.staging import pair

FAILED = ResponseKind("/v1/completions", "POST", 503)


def figures(world, frontend):
    world.run_for(3)
    return world.answer(frontend.ask(GetStatus)).value[1]


def responses(world, frontend):
    return {name: count for name, _, count in figures(world, frontend)["responses"]}


def test_each_front_end_sees_all_the_counts_once_also_from_a_new_router():
    world, *_ = pair(0)
    first, second = world.frontends[0], world.start_frontend()
    first.session.count_responses(FAILED, 2)
    second.session.count_responses(FAILED, 1)
    assert responses(world, first) == {first.session.name: 2, second.session.name: 1}
    world.restart_router()
    second.session.count_responses(FAILED, 4)
    assert responses(world, first) == {first.session.name: 2, second.session.name: 5}
    assert responses(world, second) == responses(world, first)
    world.kill_frontend(second)
    assert responses(world, first) == {first.session.name: 2}


def test_answers_that_fail_for_lack_of_a_router_are_counted_by_the_next():
    world, *_ = pair(0)
    [frontend] = world.frontends
    world.freeze_router()
    world.run_for(5)
    frontend.session.count_end(Ended(10, 5, 0.0, [EndedSample("error", 0, 0.0)]))
    world.run_for(1)
    world.restart_router()
    assert figures(world, frontend)["answers"]["reasons"]["error"] == 1
