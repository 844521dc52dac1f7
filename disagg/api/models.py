"""Resolves a request's `model` to the served model or to an adapter, and lists both for `/v1/models`."""

import time
from datetime import UTC, datetime
from typing import Any, NamedTuple

from disagg.api.errors import UnknownModelError
from disagg.api.frontend import FrontEnd
from disagg.errors import UnavailableError
from disagg.protocol.desired import Adapter


class Target(NamedTuple):
    """The model or the adapter that a request has named."""

    name: str  # for the reply's `model`
    adapter: str = ""  # the digest of the adapter's bundle, if there is one


class Models:
    def __init__(self, frontend: FrontEnd, names: list[str]) -> None:
        self._frontend, self._names, self._created = frontend, names, int(time.time())

    @property
    def _adapters(self) -> tuple[Adapter, ...]:
        return self._frontend.client.state.desired.adapters

    def find(self, name: str | None) -> Target:
        """Returns what a request's `model` names. Any thread may call this."""
        if not name or name in self._names:
            return Target(self._names[0])
        if adapter := self._frontend.operations.adapter(name):
            return Target(name, adapter.bundle.digest)
        if name in self._frontend.awaited_adapters:
            raise UnavailableError(f"the adapter {name} is still being loaded")
        raise UnknownModelError(name, [*self._names, *(each.name for each in self._adapters)])

    def card(self, name: str, *, anthropic: bool) -> dict[str, Any]:
        """Returns the entry of the model or of an adapter, with Anthropic's fields too if they are wanted."""
        longest = self._frontend.max_model_len
        card: dict[str, Any] = {"id": name or self._names[0], "object": "model", "created": self._created}
        card |= {"owned_by": "disagg", "max_model_len": longest}
        if self.find(name).adapter and (adapter := self._frontend.operations.adapter(name)):
            card |= {"root": adapter.path, "parent": self._names[0]}
        if anthropic:
            card |= {"type": "model", "display_name": card["id"], "lifecycle": "active"}
            card |= {"created_at": datetime.fromtimestamp(self._created, UTC).isoformat()}
            card |= {
                "max_input_tokens": longest,
                "max_tokens": self._frontend.facts.longest_answer or longest,
            }
        return card

    def page(self, *, anthropic: bool) -> dict[str, Any]:
        """Returns the body of `/v1/models`. The model comes first, since clients take the first entry."""
        names = [*self._names, *(each.name for each in self._adapters)]
        page: dict[str, Any] = {"object": "list", "data": [self.card(n, anthropic=anthropic) for n in names]}
        return page | {"has_more": False, "first_id": names[0], "last_id": names[-1]} if anthropic else page
