"""What the desired state means for requests: which may enter, wait or end, and how prefixes are named."""

from disagg.errors import InvalidRequestError, UnavailableError
from disagg.protocol import frontend as f
from disagg.protocol.desired import DesiredState
from disagg.router.dispatch.jobs import Jobs
from disagg.router.dispatch.membership import Membership
from disagg.router.dispatch.requests import Requests
from disagg.router.dispatch.state import FrontEndState, Request

_PAUSED = "generation is paused; try again once it has been resumed"


class Gate:
    def __init__(self, membership: Membership, requests: Requests, jobs: Jobs) -> None:
        self._membership, self._requests, self._jobs = membership, requests, jobs
        self._closed_by: f.Change | None = None

    def submit(self, frontend: FrontEndState, message: f.Submit, state: DesiredState, now: float) -> None:
        """Queues a request, unless a pause forbids it.

        As in vLLM, the pause modes "abort" and "wait" refuse new requests, and "keep" queues them.
        """
        refusing = state.paused in ("abort", "wait") or isinstance(self._closed_by, f.Pause)
        if message.resumed and state.paused == "abort":
            frontend.send(f.Aborted(message.id))
        elif refusing and not message.resumed:
            frontend.fail(message.id, UnavailableError(_PAUSED))
        elif request := self._requests.submit(frontend, message, now):
            request.held = self._closed_by is not None and not message.resumed
            self._subject(request, state)

    def _subject(self, request: Request, state: DesiredState) -> None:
        """Sets a request's cache salt for `state`, or fails the request if `state` lacks its adapter."""
        if (adapter := request.params.adapter) and adapter not in state.adapter_bundles:
            problem = f"the adapter {request.adapter_name!r} has been unloaded or replaced"
            self._requests.fail(request, InvalidRequestError(problem))
        else:
            request.name_prefixes(state.prefix_name(request.salt, adapter))
            if state.weights:
                request.move_to_checkpoint(state.checkpoint)

    def close(self, question: f.Change) -> None:
        """Keeps new requests from the workers, so that the live ones can end before `question` is applied."""
        self._closed_by = question

    @property
    def drained(self) -> bool:
        """Whether every request from before `close` has ended. An open gate waits for none."""
        return self._closed_by is None or all(request.held for request in self._requests.live)

    def open(self) -> None:
        if self._closed_by is not None:
            self._closed_by = None
            for request in self._requests.live:
                request.held = False

    def abort(self, names: list[str] | None) -> int:
        """Ends the named requests, or all, with the tokens that they have. Returns how many there were."""
        wanted = None if names is None else set(names)
        chosen = [request for request in self._requests.live if wanted is None or request.name in wanted]
        for request in chosen:
            request.frontend.send(f.Aborted(request.id))
            self._requests.end(request)
        for frontend in self._membership.frontends:
            frontend.send(f.AbortUnread(names))
        return len(chosen)

    def move_to(self, state: DesiredState, earlier: DesiredState) -> None:
        """Applies a new state to the live requests. If it halts work or empties caches, requeues them."""
        if withdrawn := state.halted or state.empties_caches(earlier):
            self._withdraw_all()
        for request in list(self._requests.live):
            if withdrawn:
                self._jobs.forget_orders(request)
                request.start_again()
            self._subject(request, state)

    def _withdraw_all(self) -> None:
        peers = (*self._membership.workers, *self._membership.stores)
        for peer in peers:
            while peer.jobs:
                self._jobs.requeue(next(iter(peer.jobs.values())))
        for peer in peers:
            for handoff in list(peer.leases.values()):
                self._jobs.close(handoff)

    def unused_adapters(self, state: DesiredState) -> set[str]:
        """Returns the digests of the unloading adapters that no request uses, here or in a front end."""
        unused = {bundle.digest for bundle in state.unloading}
        for frontend in self._membership.frontends:
            if frontend.uses is None or frontend.uses.serial != state.serial:
                return set()
            unused.difference_update(frontend.uses.adapters)
        return unused.difference(request.params.adapter for request in self._requests.live)
