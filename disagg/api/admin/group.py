"""What all the groups of admin routes share: the check of access, and the reading of arguments."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from disagg.api.access import require_admin
from disagg.api.frontend import FrontEnd
from disagg.api.intake import Intake
from disagg.api.openai.bodies import read_fields
from disagg.api.problems import explain
from disagg.settings.specs import ApiKeys

ANY_TRAINING_FLAG = (
    "--admin-key and one of --weight-transfer-config, --enable-sleep-mode and VLLM_SERVER_DEV_MODE=1"
)

Handler = Callable[[Request], Awaitable[Response]]
Endpoint = tuple[str, str, Handler]  # (method, path, handler)
_B = TypeVar("_B", bound=BaseModel)


class RouteGroup(ABC):
    """A group of routes that the same options turn on. If the server has an admin key, they need it."""

    def __init__(self, frontend: FrontEnd, intake: Intake, keys: ApiKeys) -> None:
        self._frontend, self._operations, self._options = frontend, frontend.operations, frontend.options
        self._intake, self._keys = intake, keys

    @abstractmethod
    def endpoints(self) -> list[Endpoint]: ...

    @abstractmethod
    def missing_flags(self) -> str:
        """Returns the flags that would turn the routes on, or "" if they are on."""

    def guarded(self) -> list[Endpoint]:
        """Returns the endpoints, each behind the check of access. A route that is off gives a 404."""
        missing = self.missing_flags()

        def guard(handler: Handler) -> Handler:
            async def checked(request: Request) -> Response:
                if missing:
                    raise HTTPException(404, f"this route is off: start the server with {missing}")
                require_admin(request.headers, self._keys)
                return await handler(request)

            return checked

        return [(method, path, guard(handler)) for method, path, handler in self.endpoints()]

    async def _body(self, request: Request, kind: type[_B]) -> _B:
        return await self._intake.read(request, request.scope["stay"], lambda data: parse_body(kind, data))

    def _query(self, request: Request, kind: type[_B]) -> _B:
        return _validated(kind, dict(request.query_params))


def parse_body(kind: type[_B], data: bytes) -> _B:
    """Returns a JSON body as a `kind`. An empty body stands for an empty object."""
    return _validated(kind, read_fields(data or b"{}"))


def _validated(kind: type[_B], fields: dict[str, Any]) -> _B:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise explain(error, fields) from None
