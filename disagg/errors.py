"""Errors that a user can act on. The command line prints each as one line."""


class DisaggError(Exception):
    """Something is wrong with the model, the options, a request or the deployment."""


class InvalidRequestError(DisaggError, ValueError):
    """A request can never be served as it stands."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextLengthError(InvalidRequestError):
    """The prompt and its answer do not fit the context."""


class GrammarError(DisaggError):
    """A grammar cannot be compiled, or has hit a limit in the middle of an answer."""


class OverBudgetError(DisaggError):
    """Work that a request asked for took more time or memory than its sandbox allows."""


class OverloadedError(DisaggError):
    """The queue is full; the same request may succeed later."""


class UnavailableError(DisaggError):
    """No worker could serve the request in time."""


def overloaded(max_requests: int) -> OverloadedError:
    return OverloadedError(
        f"the server holds at most {max_requests} requests, and has no room now; try again later"
    )
