"""Turns exceptions into HTTP statuses, and into error bodies in OpenAI's and Anthropic's formats."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from disagg.errors import (
    ContextLengthError,
    DisaggError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
)

log = logging.getLogger(__name__)

_STATUSES = {InvalidRequestError: 400, OverloadedError: 429, ClientDisconnect: 499, UnavailableError: 503}
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


class UnknownModelError(HTTPException):
    def __init__(self, name: str, known: Sequence[str]) -> None:
        super().__init__(404, f"the model {name} does not exist; this server has {', '.join(known)}")


class WrongKeyError(HTTPException):
    def __init__(self) -> None:
        super().__init__(401, "the API key is missing or wrong", {"www-authenticate": "Bearer"})


# OpenAI's codes, which clients look for. The code of any other failure is its status, as a string.
_CODES = {
    ContextLengthError: "context_length_exceeded",
    UnknownModelError: "model_not_found",
    WrongKeyError: "invalid_api_key",
}


class Failure(NamedTuple):
    """An error as the client is told it. `field` names the request's field at fault, if known."""

    status: int
    message: str
    field: str | None
    code: str

    def _type(self, of_servers: str) -> str:
        return _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else of_servers)

    def for_openai(self) -> dict[str, Any]:
        kind = self._type("server_error")
        return {"error": {"message": self.message, "type": kind, "param": self.field, "code": self.code}}

    def for_anthropic(self, request_id: str) -> dict[str, Any]:
        kind = {413: "request_too_large", 503: "overloaded_error"}.get(self.status) or self._type("api_error")
        error: dict[str, Any] = {"type": kind, "message": self.message}
        if self.field == "thread":  # on this error code, the SDK's tool runner resends the whole history
            error["details"] = {"error_code": "thread_unsupported_request"}
        return {"type": "error", "error": error, "request_id": request_id}


def report(error: Exception, name: str) -> Failure:
    """Converts an exception to a `Failure`.

    Logs the traceback of an unexpected one, with the request's id.
    """
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:
        status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
        message = str(error) if isinstance(error, DisaggError) else "internal error; see the server's log"
    field = error.field if isinstance(error, InvalidRequestError) else None
    if status == 500 and not isinstance(error, DisaggError):
        log.error("%s: internal error", name, exc_info=error)
    code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), str(status))
    return Failure(status, message, field, code)
