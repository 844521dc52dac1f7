"""Computes the desired state that each of the operator's questions asks for, without changing anything."""

from typing import NamedTuple

from msgspec.structs import replace

from disagg.errors import InvalidRequestError
from disagg.protocol import frontend as f
from disagg.protocol.desired import Adapter, DesiredState, PauseMode
from disagg.router.dispatch.state import WorkerState

MAX_ADAPTERS = 1024  # every change sends the whole state to every process, and each holds every bundle open
_VERSION_DIGITS = 12


class Proposal(NamedTuple):
    state: DesiredState
    value: str | bool | None = None  # the `value` of the `Answer` to the question
    running: PauseMode = "keep"  # what becomes of the live requests


def propose(state: DesiredState, question: f.Change, workers: list[WorkerState], epoch: str) -> Proposal:
    """Returns the state that a question asks for, or raises `InvalidRequestError`.

    `epoch` is a new value for `DesiredState.epoch`, in case the question resets the caches.
    """
    match question:
        case f.LoadAdapter():
            return Proposal(_load(state, question, workers))
        case f.UnloadAdapter(_, name):
            others = [adapter for adapter in state.adapters if adapter.name != name]
            if len(others) == len(state.adapters):
                raise InvalidRequestError(f"no adapter is named {name!r}")
            return Proposal(_with_adapters(state, others))
        case f.SetWeights():
            state = _with_weights(state, question, workers)
            return Proposal(state, state.version)
        case f.Pause(_, mode, clear_cache):
            return Proposal(
                replace(state, paused=mode, epoch=epoch if clear_cache else state.epoch), None, mode
            )
        case f.Resume():
            return Proposal(replace(state, paused=None))
        case f.Sleep(_, 0, mode):
            return Proposal(replace(state, paused=state.paused or "keep"), None, mode)
        case f.Sleep(_, level, mode):
            if level not in (1, 2):
                raise InvalidRequestError(f"the level of sleep must be 0, 1 or 2, not {level}")
            return Proposal(replace(state, sleep_level=max(level, state.sleep_level)), None, mode)
        case f.WakeUp():
            return Proposal(replace(state, sleep_level=0))
        case f.ResetCaches(_, running):
            if not running and any(worker.jobs for worker in workers):
                return Proposal(state, False)
            return Proposal(replace(state, epoch=epoch), True)


def _load(state: DesiredState, question: f.LoadAdapter, workers: list[WorkerState]) -> DesiredState:
    name = question.adapter.name
    others = [adapter for adapter in state.adapters if adapter.name != name]
    taken = len(others) < len(state.adapters)
    if question.at_start:
        if name in state.started:
            return state
        state = replace(state, started=(*state.started, name))
        if taken:
            return state
    if taken and not question.replace:
        raise InvalidRequestError(f"an adapter named {name!r} has already been loaded")
    if len(others) >= MAX_ADAPTERS:
        raise InvalidRequestError(f"the server holds at most {MAX_ADAPTERS:,} adapters: unload one first")
    if workers and not any(worker.info.adapter_slots for worker in workers):
        raise InvalidRequestError("no worker has room for adapters: start the workers with --enable-lora")
    return _with_adapters(state, [*others, question.adapter])


def _with_adapters(state: DesiredState, adapters: list[Adapter]) -> DesiredState:
    """Returns a state with these adapters. An earlier bundle that none of them has becomes `unloading`."""
    named = {adapter.bundle for adapter in adapters}
    unloading = tuple(bundle for bundle in state.adapter_bundles.values() if bundle not in named)
    return replace(state, adapters=tuple(adapters), unloading=unloading)


def _with_weights(state: DesiredState, question: f.SetWeights, workers: list[WorkerState]) -> DesiredState:
    if question.over != state.weights:
        raise InvalidRequestError("another update has replaced the weights meanwhile: send this one again")
    if question.bundle is None:
        return replace(state, version=question.version or state.version)
    # The workers' checkpoints differ only during a rollout, and the update is laid over the newest. The
    # outdated workers then refuse an update that lacks a tensor.
    newest = min(workers, key=lambda worker: worker.outdated)
    return replace(
        state,
        weights=question.bundle,
        checkpoint=newest.checkpoint,
        version=question.version or question.bundle.digest[:_VERSION_DIGITS],
    )
