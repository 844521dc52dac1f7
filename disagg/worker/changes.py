"""Carries out a change of the desired state in a worker: obtains the bundles, and directs every rank."""

import threading
from collections.abc import Callable, Sequence

from disagg.bundles import Shelf
from disagg.errors import DisaggError
from disagg.protocol.desired import Bundle, DesiredState
from disagg.settings.specs import WorkerSpec
from disagg.worker.followers import Apply, Follower, Prepare
from disagg.worker.rank_state import RankState, refusal_of


class Changes:
    """Prepares and applies states on threads of their own, so that heartbeats and steps go on meanwhile.

    Calls must not overlap. The callbacks are called on those threads, and `crashed` gets a failure to apply.
    """

    def __init__(
        self,
        spec: WorkerSpec,
        checkpoint: str | None,
        own: RankState,
        followers: Sequence[Follower],
        crashed: Callable[[BaseException], None],
    ) -> None:
        self.shelf = Shelf(spec.router, spec.key, spec.advertise, spec.host)
        self._checkpoint = checkpoint  # the digest of the weights that the worker was started on
        self._own, self._followers, self._crashed = own, followers, crashed

    def prepare(self, state: DesiredState, sources: list[str], done: Callable[[str | None], None]) -> None:
        """Obtains a state's bundles, and has every rank check the state.

        Then calls `done` with the reason why the state cannot be applied, or with None.
        """

        def obtain() -> None:
            for bundle in state.bundles:
                try:
                    self.shelf.obtain(bundle, sources)
                except DisaggError as error:
                    raise DisaggError(f"{error}{_remedy(state, bundle)}") from None

        def on_all_ranks() -> str | None:
            whole = state.needs_every_tensor(self._checkpoint)
            for follower in self._followers:
                follower.send(Prepare(state, whole))
            refusals = [refusal_of(lambda: self._own.prepare(state, whole=whole))]
            refusals += [follower.refusals.get() for follower in self._followers]
            return next(filter(None, refusals), None)

        self._start(lambda: done(refusal_of(obtain) or on_all_ranks()))

    def apply(self, state: DesiredState, done: Callable[[list[bytes]], None]) -> None:
        """Has every rank apply a state, and then calls `done` with the address of each rank's pool.

        A sleeping rank gives the address that its pool last had.
        """

        def work() -> None:
            for follower in self._followers:
                follower.send(Apply(state))
            addresses = [self._own.apply(state), *(follower.addresses.get() for follower in self._followers)]
            self.shelf.keep_only(state.bundles)
            done(addresses)

        self._start(work)

    def _start(self, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except BaseException as error:
                self._crashed(error)

        threading.Thread(target=guarded, name="disagg change", daemon=True).start()


def _remedy(state: DesiredState, bundle: Bundle) -> str:
    """Returns the end of an error about a bundle that cannot be obtained: what it is, and what to do."""
    if bundle == state.weights:
        return f". They are the version {state.version!r}: if no process holds it, send whole weights again"
    names = [adapter.name for adapter in state.adapters if adapter.bundle == bundle]
    return f". They are the adapter {names[0]!r}: if no process holds it, unload it" if names else ""
