"""Brings one rank to a desired state: its weights, and whether it sleeps."""

import logging
from collections.abc import Callable

from disagg import process
from disagg.bundles import find
from disagg.errors import DisaggError
from disagg.protocol.desired import DesiredState
from disagg.worker.rank import Rank

log = logging.getLogger(__name__)


class RankState:
    """One rank's side of the two phases of a change. Its methods block, and calls must not overlap.

    A process of this host must hold the state's bundles.
    """

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._applied = DesiredState()

    def prepare(self, state: DesiredState) -> None:
        """Raises whatever would make `apply` fail. It changes nothing, so steps may run meanwhile."""
        known = self._applied.bundles
        for bundle in state.bundles:
            if bundle != state.weights and bundle not in known:
                self._rank.runner.check_adapter(find(bundle.digest))
        if state.weights != self._applied.weights or state.sleep_level:
            raise DisaggError("this worker cannot change its weights or sleep")

    def apply(self, state: DesiredState) -> bytes:
        """Applies a prepared state, and returns the address of the rank's pool."""
        self._applied = state
        return self._rank.address


def refusal_of(check: Callable[[], None]) -> str | None:
    """Runs `check`, and returns the message of what it raises. A check changes nothing, so none is fatal."""
    try:
        check()
    except DisaggError as error:
        return str(error)
    except Exception as error:
        log.exception("a change could not be checked")
        return process.describe(error)
    return None
