"""The state that an operator has asked of a running server: its adapters, its weights, and its pause.

The router decides every change, and sends the whole state to each worker and front end. They keep the state
and show it to the next router, which takes the newest. So a worker that joins or restarts needs no history.
"""

from functools import cached_property
from typing import Literal

from msgspec import Struct

# What a pause does with running requests: it ends them, lets them finish, or keeps them for later.
PauseMode = Literal["abort", "wait", "keep"]
FIRST_VERSION = "default"  # the version of the weights with which the server started, as in vLLM


class Bundle(Struct, array_like=True, frozen=True):
    """An immutable safetensors file that is named by its content, and that processes pull from each other."""

    digest: str
    nbytes: int


class Adapter(Struct, array_like=True, frozen=True):
    name: str  # a request's `model` names the adapter by this
    bundle: Bundle
    path: str  # where it was loaded from, as the operator gave it


class DesiredState(Struct, array_like=True, frozen=True, dict=True):
    serial: int = 0  # grows with every change
    adapters: tuple[Adapter, ...] = ()
    # Adapters that were unloaded or replaced, but that requests may still use.
    unloading: tuple[Bundle, ...] = ()
    weights: Bundle | None = None  # the tensors that take the place of the checkpoint's
    version: str = FIRST_VERSION  # the name of the weights in replies
    epoch: str = ""  # changes whenever the prefix caches are reset
    paused: PauseMode | None = None
    sleep_level: int = 0  # 0 while the workers are awake
    # The fields below are for the next router, since a router stores nothing itself.
    born: int = 0  # the `RouterSpec.born` of the server that made this state
    term: int = 0  # grows with each router's first change, so that a later router's decisions win
    model: str = ""  # the MODEL of the router that made this state
    checkpoint: str | None = None  # the digest of the workers' checkpoint; the first update fixes it
    started: tuple[str, ...] = ()  # the names that --lora-modules has loaded, even if unloaded since
    # The keys of the latest changes, with their answers, so that a change that is sent again is not applied
    # twice.
    answered: tuple[tuple[str, str | bool | None], ...] = ()

    @property
    def rank(self) -> tuple[int, int, int]:
        """The state's place in the order of states: the newer of two has the higher rank."""
        return self.born, self.term, self.serial

    @property
    def halted(self) -> bool:
        """Whether no request may be computed."""
        return bool(self.paused or self.sleep_level)

    @cached_property
    def adapter_bundles(self) -> dict[str, Bundle]:
        """The bundles of the adapters that requests may use, by digest."""
        bundles = *(adapter.bundle for adapter in self.adapters), *self.unloading
        return {bundle.digest: bundle for bundle in bundles}

    @property
    def bundles(self) -> list[Bundle]:
        """The bundles that a worker must hold."""
        return [*self.adapter_bundles.values(), *([self.weights] if self.weights else [])]

    @property
    def update(self) -> tuple[Bundle, str | None] | None:
        """The update that is in force, with the checkpoint that it is laid over."""
        return (self.weights, self.checkpoint) if self.weights else None

    def needs_every_tensor(self, checkpoint: str | None) -> bool:
        """Returns whether a worker that has loaded this checkpoint must take all its tensors from `weights`.

        A worker whose checkpoint is not the server's gives the same results as the other workers only if it
        reads no tensor from that checkpoint.
        """
        return self.weights is not None and self.checkpoint != checkpoint

    def empties_caches(self, other: "DesiredState") -> bool:
        """Returns whether a worker must stop and drop its cache to go between this state and the other."""
        return (self.update, self.epoch, self.sleep_level) != (other.update, other.epoch, other.sleep_level)

    def prefix_name(self, salt: str, adapter: str) -> str:
        """Returns the salt that names a request's prefixes, given its own salt and its adapter's digest.

        Without an adapter, an update or a reset of the caches, a request keeps its own salt, so that prefixes
        in a store's folder still match. Otherwise the name is composed, and starts with a NUL. A client's
        salt that starts with a NUL is always composed too, so it cannot equal another request's name.
        """
        parts = [adapter, self.weights.digest if self.weights else "", self.epoch]
        return "\0".join(["", *parts, salt]) if any(parts) or salt.startswith("\0") else salt
