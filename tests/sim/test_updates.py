"""New weights in place: they reach every worker or none, whatever dies meanwhile."""

import dataclasses
import itertools

import pytest

from disagg.protocol import frontend as f
from disagg.router.dispatch.catch_up import APPLY_SECONDS, PREPARE_SECONDS
from disagg.router.dispatch.changes import INHERIT_SECONDS
from tests.sim.frontend import FrontEnd
from tests.sim.model import WHOLE
from tests.sim.operator import bundle, load, update
from tests.sim.staging import cut_off, pair, prompt, restart_on_exit, stream
from tests.sim.worker import MODEL, Shape
from tests.sim.world import World


def overlays(world):
    return {worker.memory.overlay for worker in world.workers.values()}


def updated(world, number, **options):
    answer = world.answer(update(world.frontends[0], number, **options))
    assert answer.refusal is None
    return answer.value


@pytest.mark.parametrize("slots", [0, 8], ids=["dense", "hybrid"])
def test_a_running_request_goes_on_under_the_new_weights_and_says_from_which_token(slots):
    world, _, _ = pair(slots, num_pages=64)
    client = stream(world, n=2, prompt_logprobs=0)
    assert updated(world, 7, version="7-step") == "7-step"
    assert overlays(world) == {"7"}
    drawn = {sample: len(tokens) for sample, tokens in client.received.items()}
    world.finish()
    assert client.complete
    assert client.versions == {sample: [("default", 0), ("7-step", count)] for sample, count in drawn.items()}


def test_a_prompt_that_is_half_scored_is_scored_again_under_the_new_weights():
    world, _, _ = pair(0, num_pages=64)
    client = world.submit(prompt(100), prompt_logprobs=0)
    world.run_until(lambda: client.scores)
    updated(world, 7)
    world.finish()
    assert client.complete
    assert client.versions == {0: [("7", 0)]}


def test_no_worker_or_store_has_a_hit_across_versions():
    world = World([Shape("prefill"), Shape("decode"), Shape("store", 64)])
    world.serve(prompt(21))
    world.run_until(world.idle)
    updated(world, 7)
    assert not any(worker.cached for worker in world.dispatcher.workers)
    assert world.serve(prompt(21)).cached_tokens == 0
    assert world.serve(prompt(21)).cached_tokens == 20


def test_a_new_name_for_the_weights_keeps_the_caches():
    world, _, _ = pair(0)
    world.serve(prompt(21))
    world.change(f.SetWeights, None, None, "default-2", "")
    client = world.serve(prompt(21))
    assert client.cached_tokens == 20
    assert client.versions == {0: [("default-2", 0)]}


def test_one_workers_refusal_changes_nothing_anywhere():
    world = World([Shape("prefill"), Shape("decode", max_bundle=50)])
    client = stream(world)
    answer = world.answer(update(world.frontends[0], 7))
    assert answer.refusal == "worker decode-1 has refused the change: bundle 7 does not fit the model"
    assert world.finish().recomputed_tokens == 0
    assert client.versions == {0: [("default", 0)]}
    assert not any(worker.shelf for worker in world.workers.values())


def test_of_two_updates_over_the_same_weights_the_second_is_refused():
    world, _, _ = pair(0)
    first, second = (update(world.frontends[0], number) for number in (7, 8))
    assert "another update" in world.answer(second).refusal
    assert first.answer.value == "7"


def kill_the_router_and_the_asker(world):
    world.kill_frontend(world.frontends[0])
    world.restart_router()


def kill_the_router_and_hide_a_worker(world):
    world.after(2.5, cut_off(world, world.workers["decode-1"]))
    world.restart_router()


FAULTS = {
    "a worker": lambda world: world.kill(world.workers["decode-1"]),
    "both workers": lambda world: [world.kill(worker) for worker in list(world.workers.values())],
    "the router": lambda world: world.restart_router(),
    "the router, and a worker is late": kill_the_router_and_hide_a_worker,
    "the asker": lambda world: world.kill_frontend(world.frontends[0]),
    "the router and the asker": kill_the_router_and_the_asker,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_an_update_reaches_every_worker_or_none_whenever_a_process_dies(fault):
    outcomes = set()
    for moment in itertools.count():
        world, p, d = pair(4)
        world.start_supervisor()
        restart_on_exit(world)
        world.delays = lambda peer, frame, d=d: [0.004 if peer is d else 0.002]
        world.prepare_seconds = world.apply_seconds = lambda worker, p=p: 0.004 if worker is p else 0.008
        client = stream(world, 12, frontend=world.start_frontend())
        asked = update(world.frontends[0], 7)
        world.run_for(0.003 * moment)
        if asked.answer:
            break
        FAULTS[fault](world)
        world.run_for(0.2)
        world.run_until(world.agrees)
        world.finish()
        assert client.complete
        assert len(overlays(world)) == 1
        outcomes |= overlays(world)
        if "asker" not in fault:
            assert asked.answer == f.Answer(asked.question.id, "7")
            assert world.dispatcher.changes.state.serial <= 2
    assert moment > 8
    assert outcomes == ({"", "7"} if "asker" in fault else {"7"})


def test_a_question_that_is_sent_to_a_second_router_is_not_applied_twice():
    world, _, _ = pair(0, adapter_slots=1)
    asker, other = world.frontends[0], world.start_frontend()
    asked = load(asker, "a", 1)
    world.run_until(lambda: world.dispatcher.changes.state.adapters)
    reconnect = cut_off(world, asker)
    world.answer(other.ask(f.UnloadAdapter, "a"))
    world.restart_router()
    reconnect()
    assert world.answer(asked).refusal is None
    assert world.dispatcher.status()["adapters"] == []


def with_a_hidden_update():
    """Returns a world whose new router knows nothing of the updates that a hidden worker has applied."""
    world, p, d = pair(0, num_pages=64)
    updated(world, 6)
    updated(world, 7)
    reconnect = cut_off(world, d)
    world.kill(p)
    world.kill_frontend(world.frontends[0])
    world.restart_router()
    world.start(p.name, p.shape)
    world.start_frontend()
    return world, reconnect


def test_a_new_router_takes_the_newer_state_of_a_late_worker():
    world, reconnect = with_a_hidden_update()
    client = stream(world, 200)
    reconnect()
    world.finish()
    assert overlays(world) == {"7"}
    assert [version for version, _ in client.versions[0]] == ["default", "7"]


def test_a_new_routers_own_change_outranks_the_state_of_a_late_worker():
    world, reconnect = with_a_hidden_update()
    updated(world, 8)
    reconnect()
    world.run_until(lambda: len(world.dispatcher.workers) == 2)
    world.restart_router()  # before the late worker has caught up
    world.run_until(world.agrees)
    assert overlays(world) == {"8"}


def test_a_new_server_takes_no_state_from_the_processes_of_an_old_one():
    world, p, _ = pair(0)
    updated(world, 7)
    world.change(f.Pause, "keep", False)
    world.restart_router(MODEL, workers=[p.name])
    world.run_until(world.agrees)
    assert overlays(world) == {""}
    assert world.serve(prompt(9)).versions == {0: [("default", 0)]}


@pytest.mark.parametrize("own_update", [False, True])
@pytest.mark.parametrize("since", ["a restart of its router", "a while"])
@pytest.mark.parametrize("own_workers", [False, True])
def test_a_stray_worker_of_an_old_server_changes_nothing(own_workers, since, own_update):
    world, p, d = pair(0)
    for number in (5, 6, 7):
        updated(world, number)
        world.restart_router()
        world.run_until(world.agrees)
    reconnect = cut_off(world, d)
    world.kill(p)
    world.kill_frontend(world.frontends[0])
    world.restart_router(MODEL, workers=[p.name] * own_workers)
    world.start(p.name, p.shape)
    world.start_frontend()
    world.supervisor = FrontEnd(world, "", 60)
    world.run_until(lambda: world.supervisor.session.state.workers)
    if own_update:
        updated(world, 8)
    if since == "a while":
        world.run_for(INHERIT_SECONDS + 1)
    else:
        world.restart_router()
    reconnect()
    world.run_until(world.agrees)
    assert overlays(world) == {"8" if own_update else ""}


@pytest.mark.parametrize(("weights", "adapters"), [("other", []), ("same", ["a"])])
def test_a_router_for_another_model_takes_a_state_only_if_it_has_the_same_checkpoint(weights, adapters):
    world, _, _ = pair(0, adapter_slots=1)
    world.answer(load(world.frontends[0], "a", 1))
    world.router_weights = weights
    world.restart_router(dataclasses.replace(MODEL, name="elsewhere", weights=weights))
    world.run_until(lambda: world.dispatcher.frontends)
    assert world.dispatcher.status()["adapters"] == adapters


@pytest.mark.parametrize(("phase", "seconds"), [("prepare", PREPARE_SECONDS), ("apply", APPLY_SECONDS)])
def test_a_worker_that_never_answers_is_ended_and_the_change_goes_on(monkeypatch, phase, seconds):
    monkeypatch.setattr(f"disagg.router.dispatch.catch_up.{phase.upper()}_SECONDS", seconds / 100)
    world, p, d = pair(0)
    setattr(world, f"{phase}_seconds", lambda worker: 1e9 if worker is d else 0.01)
    updated(world, 7)
    world.run_until(lambda: not d.alive)
    assert f"took too long to {phase}" in d.session.refusal
    assert p.memory.overlay == "7"


def test_an_update_that_ends_every_worker_which_prepares_it_is_refused():
    world, _, _ = pair(0)
    restart_on_exit(world)
    world.prepare_seconds = lambda worker: world.after(0, world.kill, worker) or 1
    answer = world.answer(update(world.frontends[0], 7))
    assert "every worker ended" in answer.refusal
    world.finish()
    assert overlays(world) == {""}


def test_an_update_waits_for_a_worker_only_as_long_as_a_request_would():
    world, p, d = pair(0, worker_wait=2)
    world.kill(p)
    world.kill(d)
    world.run_for(0.1)
    assert world.answer(update(world.frontends[0], 7), limit=3).unavailable


def test_requests_wait_for_a_slow_update_without_a_timeout():
    world, _, _ = pair(0, worker_wait=1)
    world.apply_seconds = lambda _: 5
    client = stream(world)
    updated(world, 7)
    world.finish()
    assert client.complete


def test_a_worker_waits_for_a_source_of_the_weights_that_comes_late():
    world, p, d = pair(0)
    updated(world, 7)
    reconnect = cut_off(world, d)
    world.kill(p)
    world.kill_frontend(world.frontends[0])
    world.start_frontend()
    world.run_until(lambda: not world.dispatcher.workers)
    new = world.start(p.name, p.shape)
    world.run_for(20)
    assert world.dispatcher.status()["workers"][0]["state"] == "stuck"
    reconnect()
    world.run_until(world.agrees)
    assert new.shelf == {bundle(7)}


def restart_on_saved_files(world, worker, saved):
    """Replaces a worker with one that starts on what a trainer has saved into the model's folder."""
    world.kill(worker)
    new = world.start(worker.name, dataclasses.replace(worker.shape, differs_in="weights", other=saved))
    world.run_until(lambda: world.member(new))
    return new


@pytest.mark.parametrize("folder", ["step 1", "step 2", None], ids=["as loaded", "later", "half written"])
@pytest.mark.parametrize("meanwhile", ["nothing", "a sleep", "a new router"])
def test_a_whole_update_outlives_workers_that_restart_on_a_trainers_files(folder, meanwhile):
    world = World([Shape("prefill", 64), Shape("decode", 64), Shape("store", 64)])
    p, d, store = world.workers.values()
    updated(world, WHOLE)
    world.serve(prompt(21, 1))
    world.run_until(world.idle)
    client = stream(world, 200)
    world.router_weights = folder
    if meanwhile == "a sleep":
        world.change(f.Sleep, 2, "keep")
    restart_on_saved_files(world, d, "step 1")
    restart_on_saved_files(world, p, "step 0")
    if meanwhile == "a new router":
        world.restart_router()
    assert client.open
    world.change(f.WakeUp)
    world.finish()
    assert client.complete
    assert client.versions == {0: [(str(WHOLE), 0)]}
    assert not any(worker.outdated for worker in world.dispatcher.workers)
    assert store.alive
    assert world.serve(prompt(21, 1)).cached_tokens == 20
    assert world.frontends[0].session.state.cache.model.weights == MODEL.weights  # for a store that restarts
    updated(world, WHOLE + 1)
    assert world.serve(prompt(21, 1)).cached_tokens == 0


def test_a_worker_on_other_files_is_stuck_under_a_partial_update_until_a_whole_one():
    world, _, d = pair(0)
    updated(world, 7)
    world.router_weights = "step 1"
    new = restart_on_saved_files(world, d, "step 1")
    world.run_for(30)
    assert world.member(new).sync.refusal == "the update lacks a tensor"
    assert world.serve(prompt(9)).versions == {0: [("7", 0)]}
    assert not new.computed
    updated(world, WHOLE)
    assert overlays(world) == {str(WHOLE)}


def test_only_a_whole_update_ends_a_rollout_and_answers_on_the_old_checkpoint_go_on():
    world, _, d = pair(0, num_pages=64)
    client = stream(world, 200)
    world.router_weights = "step 1"
    restart_on_saved_files(world, d, "step 1")
    world.run_until(world.agrees)
    assert "prefill-0 has refused" in world.answer(update(world.frontends[0], 7)).refusal
    updated(world, WHOLE)
    world.finish()
    assert client.complete
    assert [version for version, _ in client.versions[0]] == ["default", str(WHOLE)]
    assert not any(worker.outdated for worker in world.dispatcher.workers)
