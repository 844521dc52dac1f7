"""Brings one rank to a desired state: its weights, and whether it sleeps."""

import logging
import time
from collections.abc import Callable

import torch

from disagg import process
from disagg.bundles import find
from disagg.errors import DisaggError
from disagg.protocol.desired import DesiredState
from disagg.settings.specs import WorkerSpec
from disagg.worker.cgroup import memory_available
from disagg.worker.rank import Rank

log = logging.getLogger(__name__)


class RankState:
    """One rank's side of the two phases of a change. Its methods block, and calls must not overlap.

    A process of this host must hold the state's bundles. A sleeping rank takes new weights when it wakes.
    """

    def __init__(self, spec: WorkerSpec, rank: Rank) -> None:
        self._spec, self._rank, self._runner = spec, rank, rank.runner
        self._applied = DesiredState()
        self._released = False  # whether the weights' memory has been freed

    def prepare(self, state: DesiredState, *, whole: bool = False) -> None:
        """Raises whatever would make `apply` fail. It changes nothing, so steps may run meanwhile.

        With `whole`, it also raises unless the state's update has every tensor that this rank reads.
        """
        known = self._applied.bundles
        for bundle in state.bundles:
            if bundle != state.weights and bundle not in known:
                self._runner.check_adapter(find(bundle.digest))
        if whole and state.update != self._applied.update:
            self._runner.reloader.check_whole(_digest(state))
        # Check the weights before a sleep frees them too, so that none are freed that could not be loaded
        # again.
        if self._fills(state) or self._releases(state) or state.weights != self._applied.weights:
            self._runner.reloader.check(_digest(state))
        if not state.sleep_level:
            self._check_memory(state)

    def apply(self, state: DesiredState) -> bytes:
        """Applies a prepared state, and returns the address of the rank's pool."""
        rank, runner, asleep = self._rank, self._runner, bool(self._applied.sleep_level)
        fills, began = self._fills(state), time.monotonic()
        if self._spec.gpus:
            torch.cuda.set_device(runner.kernels.device)  # a new thread's current device is GPU 0
        if state.sleep_level and not asleep:
            rank.close_pool()
        if self._releases(state):
            runner.reloader.packed.release()
            self._released = True
        if fills:
            runner.refill(_digest(state))
            self._released = False
            log.info("loaded the weights of version %r in %.2f s", state.version, time.monotonic() - began)
        if self._spec.gpus and (fills or state.sleep_level):
            torch.cuda.current_stream().synchronize()
            torch.cuda.empty_cache()
        if asleep and not state.sleep_level:
            rank.reopen_pool()
        self._applied = state
        return rank.address

    def _releases(self, state: DesiredState) -> bool:
        return not self._released and state.sleep_level >= (1 if self._spec.gpus else 2)

    def _fills(self, state: DesiredState) -> bool:
        return not state.sleep_level and (self._released or self._runner.reloader.digest != _digest(state))

    def _check_memory(self, state: DesiredState) -> None:
        """Raises unless there is room for `state` in all the ranks that share this rank's memory."""
        spec, packed = self._spec, self._runner.reloader.packed
        needed = packed.refill_bytes(_digest(state), released=self._released) if self._fills(state) else 0
        if spec.gpus and self._applied.sleep_level:
            # On waking, the pool is allocated after the weights are filled, when no matrix exists twice any
            # more.
            needed = max(needed, packed.nbytes + self._rank.pool_bytes)
        if not needed:
            return
        if spec.gpus:
            where, needed = f"GPU {self._runner.kernels.device.index}", needed * spec.gpu_sharers
            free = torch.cuda.mem_get_info(self._runner.kernels.device)[0]
        else:
            where, needed, free = "this machine", needed * spec.tp * spec.host_copies, memory_available()
        if needed > free:
            what, remedy = "waking up", ""
            if not self._applied.sleep_level:
                what, remedy = "loading new weights", "; during a sleep at level 2 they need no more"
            raise DisaggError(
                f"{what} needs {needed / 2**20:,.0f} MiB more memory, and {where} has "
                f"{free / 2**20:,.0f} MiB free{remedy}"
            )


def _digest(state: DesiredState) -> str | None:
    return state.weights.digest if state.weights else None


def refusal_of(check: Callable[[], None]) -> str | None:
    """Runs `check`, and returns the message of the error that it raises, or None.

    A check changes nothing, so no error in it ends the worker.
    """
    try:
        check()
    except DisaggError as error:
        return str(error)
    except Exception as error:
        log.exception("a change could not be checked")
        return process.describe(error)
    return None
